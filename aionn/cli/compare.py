"""Timing the user's model on one device after another."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import aionn
from aionn.cli.bench import measure
from aionn.cli.loading import ModelOptions, open_model
from aionn.compare import OTHER_HARDWARE, difference


@dataclass(frozen=True)
class Comparison:
    """`latency` is one caller's median, in seconds. `node_share` is the part of the nodes on the device."""

    device: str
    note: str = ""
    node_share: float = 0.0
    steps: int = 0
    load_time: float | None = None
    latency: float | None = None


async def devices_to_compare(options: ModelOptions) -> list[str]:
    """The user's list, or else all that are present. One alone needs no comparison."""
    names = list(options.devices or ())
    if not names:
        present = [device.name for device in await aionn.list_devices() if device.available]
        # A cluster is shared with others, so it gets work only on request.
        names = [name for name in present if name not in ("reference", "ray")]
    return list(dict.fromkeys(names)) if len(set(names)) > 1 else []


async def compare_devices(
    options: ModelOptions,
    names: Sequence[str],
    inputs: Mapping[str, Any],
    seconds: float,
    timeout: float | None,
) -> list[Comparison]:
    """Each takes what it supports, and the CPU the rest. Outputs are checked against the first that runs."""
    rows = []
    standard: tuple[str, dict[str, Any]] | None = None
    for name in names:
        try:
            async with open_model(dataclasses.replace(options, devices=[name], fallback=True)) as loaded:
                call = partial(loaded.model.run, inputs, timeout=timeout)
                outputs, timing = dict(await call()), await measure(call, 1, seconds)
                notes = [f"{timing.fell_back} calls fell back"] if timing.fell_back else []
                if difference(outputs, dict(await call())) is not None:
                    notes.append("not checked: the outputs are random")
                elif standard is None:
                    standard = name, outputs
                else:
                    found = difference(outputs, standard[1], OTHER_HARDWARE)
                    notes.append(
                        f"agrees with {standard[0]}" if found is None else f"against {standard[0]}, {found}"
                    )
                steps = loaded.model.plan.steps
        except aionn.AionnError as error:
            rows.append(Comparison(name, str(error)))
            continue
        own, nodes = (
            sum(len(step.nodes) for step in steps if wanted in (None, step.device)) for wanted in (name, None)
        )
        rows.append(
            Comparison(
                name,
                "; ".join(notes),
                own / max(nodes, 1),
                len(steps),
                loaded.load_time,
                timing.latency["p50"],
            )
        )
    return rows
