"""The manual's table of what batches and pads."""

import re

HEADER = "| Model | Outputs | Exported by | Batches | Pads |\n| --- | --- | --- | --- | --- |"


def row_of(entry, outcome):
    """The cells that exporters with the same outcome share, as a tuple."""
    # Where a model has no mask, there is no reason either.
    node = re.search(r"\((\w+)\)|The (\w+) node", outcome.status.reason or "")
    no = f"no: `{node[1] or node[2]}`" if node else ""
    batches = "yes" if outcome.batches else no
    pads = "yes" if outcome.pads else no if outcome.batches else ""
    return entry.architecture.rpartition("/")[2], entry.head, batches, pads


def table(outcomes):
    exporters = {}
    for entry, outcome in outcomes.items():
        exporters.setdefault(row_of(entry, outcome), []).append(entry.exporter)
    lines = [
        f"| {model} | {head} | {', '.join(names)} | {batches} | {pads} |"
        for (model, head, batches, pads), names in exporters.items()
    ]
    return "\n".join([HEADER, *lines])
