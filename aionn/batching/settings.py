"""What a user asks of batching, and what a model's graph allows of it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from aionn.graph import Graph
from aionn.inputs import nearest_hint, read_value
from aionn.types.arguments import check_count, is_number, is_whole_number
from aionn.types.errors import BadDataError
from aionn.types.tensors import TensorSpec


@dataclass(frozen=True)
class Batching:
    """How calls that wait together share a run.

    Attributes:
        max_size: The most rows in a run. A call with more is run in parts, if the graph proves that safe.
        pad: Input names and their fill values. Calls that differ in the length of these share a run too.
            By default they are found from the model's attention mask. `{}` turns padding off.
        verify: Compare batched with single results now and then, and batch only what the graph proves
            safe. If false, only what the graph shows to be unsafe is kept from batching.
        axes: The axis of the rows in these inputs and outputs, or None for one that all calls share. The
            others are found from the graph.
        max_wait: How many seconds a call may wait for company although a worker is free.
    """

    max_size: int = 64
    pad: Mapping[str, Any] | None = None
    verify: bool = True
    axes: Mapping[str, int | None] | None = None
    max_wait: float = 0.0

    def __post_init__(self) -> None:
        check_count("max_size", self.max_size, least=1)
        if not is_number(self.max_wait) or not 0 <= self.max_wait < math.inf:
            raise BadDataError(f"max_wait must be zero or more seconds, not {self.max_wait!r}")
        if not isinstance(self.pad, Mapping | None):
            raise BadDataError(
                f"pad must map input names to fill values, such as {{'ids': 0}}, not {self.pad!r}"
            )
        if not isinstance(self.verify, bool):
            raise BadDataError(f"verify must be True or False, not {self.verify!r}")
        axes = self.axes.values() if isinstance(self.axes, Mapping) else [] if self.axes is None else [""]
        if not all(axis is None or is_whole_number(axis) for axis in axes):
            raise BadDataError(
                f"axes must map names of inputs and outputs to an axis or None, such as {{'state': 1}}, "
                f"not {self.axes!r}"
            )


@dataclass(frozen=True, kw_only=True)
class BatchingStatus:
    """Whether a model's calls share runs and are padded now.

    `reason` says why not, and what to do, if batching was asked for or the model has a mask to pad with.
    """

    enabled: bool
    padding: bool = False
    reason: str | None = None


def check_batching(batch: Any) -> Batching | None:
    if isinstance(batch, bool | None):
        return Batching() if batch else None
    if not isinstance(batch, Batching):
        raise BadDataError(
            f"batch must be True or an aionn.Batching, such as Batching(max_size=8), not {batch!r}"
        )
    return batch


def check_fills(graph: Graph, pad: Mapping[str, Any]) -> dict[str, Any]:
    """Each fill as a scalar of its input's type."""
    fills = {}
    for name, fill in pad.items():
        spec = graph.inputs.get(name)
        if spec is None:
            hint = nearest_hint(str(name), graph.inputs)
            raise BadDataError(f"pad names {name!r}, but the model's inputs are {list(graph.inputs)}.{hint}")
        if spec.kind != "tensor" or np.ndim(fill):
            raise BadDataError(
                f"pad takes one fill value for a tensor input, not {fill!r} for {name!r}, a {spec}"
            )
        try:
            fills[name] = read_value(TensorSpec(name, spec.dtype, ()), fill)[()]
        except BadDataError as error:
            raise BadDataError(f"the fill value in pad is wrong: {error}") from None
    return fills


def check_axes(graph: Graph, axes: Mapping[str, int | None]) -> dict[str, int | None]:
    """Each axis counted from the front."""
    specs, checked = {**graph.outputs, **graph.inputs}, dict(axes)
    for name, axis in axes.items():
        if (spec := specs.get(name)) is None:
            hint = nearest_hint(str(name), specs)
            raise BadDataError(
                f"axes names {name!r}, but the model's inputs and outputs are {list(specs)}.{hint}"
            )
        if axis is None:
            continue
        is_input = name in graph.inputs
        if is_input and (spec.kind != "tensor" or not spec.required):
            raise BadDataError(f"axes can join only tensors that every call gives, not {name!r}, a {spec}")
        shape = spec.shape if spec.kind == "tensor" else None
        if not (axis >= 0 if shape is None else -len(shape) <= axis < len(shape)):
            raise BadDataError(f"axes gives {name!r} the axis {axis}, but it is a {spec}")
        checked[name] = int(axis if shape is None else axis % len(shape))
        if is_input and shape is not None and isinstance(shape[axis], int):
            raise BadDataError(
                f"axes gives {name!r} the axis {axis}, which has the fixed size {shape[axis]}. "
                "Name one that varies, or export the model with a dynamic batch axis."
            )
    return checked
