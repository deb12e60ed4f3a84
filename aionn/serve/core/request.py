"""`Request`: an inference request in no protocol's terms, and the checks that every protocol needs."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct

from aionn import BadDataError, TensorSpec
from aionn.inputs import nearest_hint
from aionn.serve.core.datatypes import DTYPES
from aionn.serve.core.failures import quoted, too_large

MOST_AXES = 32
# What a string counts for in a size: its object, and the time to make and free it.
STRING_BYTES = 128

_Count = Annotated[float, Meta(ge=0, le=2.0**64, multiple_of=1)]


class Parameters(Struct, gc=False):
    """Others are ignored."""

    binary_data_output: bool = False
    timeout: Annotated[_Count, Meta(description="Microseconds. 0 is none.")] = 0
    priority: Annotated[_Count, Meta(description="1 is high, 2 medium, more is low. 0 is the default.")] = 0
    sequence_id: Annotated[int, Meta(ge=0)] | Annotated[str, Meta(max_length=128)] | None = 0
    sequence_start: bool | None = False
    sequence_end: bool | None = False


class TensorParameters(Struct, gc=False):
    binary_data_size: Annotated[int, Meta(ge=0)] | None = None
    binary_data: bool | None = None
    classification: Annotated[Any, Meta(description="Not supported.")] = None
    shared_memory_region: Annotated[Any, Meta(description="Not supported.")] = None

    def __post_init__(self) -> None:
        if self.classification or self.shared_memory_region:
            name = "classification" if self.classification else "shared_memory_region"
            raise ValueError(f"this server does not support the parameter {name!r}")


NO_PARAMETERS = Parameters()
NO_TENSOR_PARAMETERS = TensorParameters()


@dataclass(slots=True)
class Request:
    """`inputs` are arrays by name, or a table. `outputs` says of each wanted one if it goes as bytes."""

    inputs: Any
    outputs: dict[str, bool]
    id: str | None
    parameters: Parameters


def check_name(name: str, kind: str, known: Mapping[str, TensorSpec], seen: Container[str]) -> None:
    if name not in known:
        hint = nearest_hint(name[:80], known)
        raise BadDataError(f"the model has no {kind} {quoted(name)}.{hint} Its {kind}s are {list(known)}.")
    if name in seen:
        raise BadDataError(f"the request names {kind} {name!r} twice")


def declared_bytes(name: str, datatype: str, shape: Sequence[int], room: int) -> int:
    """What an input counts for, which may be no more than the `room` that earlier ones have left."""
    if datatype not in DTYPES:
        raise BadDataError(f"input {name!r} has the datatype {quoted(datatype)}. Use one of {list(DTYPES)}.")
    if len(shape) > MOST_AXES or (shape and min(shape) < 0):
        raise BadDataError(
            f"the shape of input {name!r} must be a list of up to {MOST_AXES} sizes, not "
            f"{quoted(list(shape[:MOST_AXES]))}. Give the sizes of its data, also where the model has -1."
        )
    size = STRING_BYTES if datatype == "BYTES" else DTYPES[datatype].itemsize
    for dimension in shape:
        # An empty tensor with a huge dimension is no smaller for the model, which may broadcast it.
        size *= dimension or 1
    if size > room:
        raise too_large(
            f"input {name!r} is declared as {datatype} {quoted(list(shape))}, which takes the inputs "
            f"over the limit: {room} bytes are left for it"
        )
    return size
