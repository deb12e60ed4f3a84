"""Every model of the zoo batches and pads where that is harmless, and always answers as it does alone."""

from pathlib import Path

import pytest

from tests.zoo.catalogue import ENTRIES
from tests.zoo.table import HEADER, row_of
from tests.zoo.trial import try_out

MANUAL = (Path(__file__).parents[2] / "docs/exports.md").read_text("utf-8")
LINES = MANUAL.partition(HEADER)[2].strip().partition("\n\n")[0].splitlines()
LISTED = [
    (exporter, (model, head, batches, pads))
    for _, model, head, exporters, batches, pads, _ in (
        [cell.strip() for cell in line.split("|")] for line in LINES
    )
    for exporter in exporters.split(", ")
]


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
async def test_model(entry):
    outcome = await try_out(entry)
    status = outcome.status
    assert (outcome.batches, outcome.pads) == (entry.batches, entry.pads), status.reason
    assert (status.enabled, status.padding) == (entry.batches, entry.pads), status.reason
    # A leak must be found by the proof. A spot check would name no node.
    assert (entry.exporter, row_of(entry, outcome)) in LISTED
    assert entry.pads or entry.kind != "text" or " node " in status.reason


def test_the_manual_lists_no_other_model():
    assert len(LISTED) == len(ENTRIES)
