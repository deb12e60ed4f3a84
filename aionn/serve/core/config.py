"""`ModelConfig`: the settings of Triton's that aionn follows. `pbtxt.py` reads them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from aionn.types.tensors import Array, Shape, TensorSpec

MODEL_FILE = "model.onnx"


@dataclass(frozen=True)
class TensorConfig:
    """Neither shape has the batch axis, and -1 is any size. Clients see `dims`, and the model `reshape`."""

    datatype: str
    dims: Shape
    reshape: Shape | None = None
    format: str | None = None
    is_optional: bool = False


@dataclass(frozen=True)
class Control:
    """An input that the server fills in for a sequence. A flag has the `values` for false and true."""

    kind: Literal["start", "end", "ready", "id"]
    values: tuple[float, ...] = ()


@dataclass(frozen=True)
class StateConfig:
    """`initial` has no batch axis. `data_file` fills it, from the model's folder `initial_state`."""

    output: str
    initial: Array
    data_file: str = ""

    def for_input(self, spec: TensorSpec) -> Array:
        return self.initial[None] if len(spec.shape or ()) > self.initial.ndim else self.initial


@dataclass(frozen=True, kw_only=True)
class SequenceConfig:
    idle_seconds: float
    controls: Mapping[str, Control]
    states: Mapping[str, StateConfig]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The defaults are those of a model that has no config.

    Attributes:
        latest: How many of the highest versions are served, or else `specific` says which, or else all are.
        max_batch_size: The most rows in a request. 0 is any number.
        max_wait: How long a request may wait for others to share its run.
        timeout: That of a request which gives none, and `priority` likewise.
        unused: The settings that change no answer, and that aionn does not follow.
    """

    file: str = MODEL_FILE
    latest: int | None = None
    specific: tuple[int, ...] | None = None
    max_batch_size: int = 0
    max_wait: float = 0.0
    timeout: float | None = None
    priority: int = 0
    inputs: Mapping[str, TensorConfig] = field(default_factory=dict)
    outputs: Mapping[str, TensorConfig] = field(default_factory=dict)
    sequences: SequenceConfig | None = None
    unused: tuple[str, ...] = ()

    def choose_versions(self, found: Collection[int]) -> list[int]:
        if self.specific is not None:
            return sorted(set(self.specific))
        return sorted(found)[-(self.latest or len(found)) :]


NO_CONFIG = ModelConfig()
