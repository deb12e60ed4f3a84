"""Making up the inputs that the user did not give.

A model declares types and shapes but not which values are legal, so the choices here are the ones that
common exports accept, guided by the names that exporters use.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from aionn.inputs.values import read_value
from aionn.types.errors import BadDataError, OutOfMemoryError
from aionn.types.tensors import TensorSpec, is_integer

_LENGTH = 16
_IMAGE_SIDE = 224
_IMAGE_CHANNELS = 3
_CONTAINER_ITEMS = 2
_WORDS = ("the", "quick", "river", "carries", "a", "small", "boat", "home")


def open_dimensions(specs: Mapping[str, TensorSpec]) -> list[str]:
    """The names of the dimensions whose sizes can be chosen."""
    return list(dict.fromkeys(label for spec in specs.values() for _, label in _open_axes(spec)))


def make_up_inputs(
    specs: Mapping[str, TensorSpec], given: Mapping[str, Any], dimensions: Mapping[str, int], seed: int
) -> dict[str, Any]:
    """A value for each input that is neither given nor has a default in the model."""
    maker = _Maker(specs, _sizes(specs, given, dimensions), seed)
    return {
        name: maker.value(spec, spec)
        for name, spec in specs.items()
        if name not in given and not spec.has_default
    }


def valid_looking_inputs(specs: Mapping[str, TensorSpec], seed: int = 0) -> dict[str, Any]:
    """Made-up inputs of a usual size, as a driver takes them."""
    return {
        name: read_value(specs[name], value) for name, value in make_up_inputs(specs, {}, {}, seed).items()
    }


def varied_inputs(
    specs: Mapping[str, TensorSpec], vocabularies: Mapping[str, int], count: int
) -> list[dict[str, Any]]:
    """So many different calls. An input in `vocabularies` gets ids from all over that many.

    Floats have both signs in every other call. In the rest they are positive, which more models accept.
    """
    calls = [valid_looking_inputs(specs, seed) for seed in range(count)]
    random = np.random.default_rng(0)
    for at, call in enumerate(calls):
        for name, value in call.items():
            if not isinstance(value, np.ndarray) or "mask" in name.lower():
                continue
            if name in vocabularies and value.dtype.kind in "iu" and value.any():
                value[...] = random.integers(
                    min(vocabularies[name], np.iinfo(value.dtype).max), size=value.shape
                )
            elif value.dtype.kind == "f" and value.size > 1 and at % 2:
                value[...] = random.standard_normal(value.shape)
            elif value.dtype.kind == "b" and value.size == 1 and at % 2:  # A switch between two branches.
                value[...] = False
    return calls


def _open_axes(spec: TensorSpec) -> Iterator[tuple[int, str]]:
    """Each axis without a fixed size, and its name; an unnamed one is called INPUT:AXIS."""
    for axis, size in enumerate(spec.shape or ()):
        if not isinstance(size, int):
            yield axis, size or f"{spec.name}:{axis}"


def _sizes(
    specs: Mapping[str, TensorSpec], given: Mapping[str, Any], dimensions: Mapping[str, int]
) -> dict[str, int]:
    """A size for every open dimension: from `dimensions`, from a given input, or else a usual one."""
    sizes = dict(dimensions)
    for name, value in given.items():
        for label, size in _sizes_of(specs[name], value).items():
            if dimensions.get(label, size) != size:
                raise BadDataError(
                    f"the size {label}={dimensions[label]} contradicts {name!r}, where {label} is {size}"
                )
            sizes.setdefault(label, size)
    axes = [(spec, axis, label) for spec in specs.values() for axis, label in _open_axes(spec)]
    # scikit-learn exports leave each column's first axis unnamed, yet all must have as many rows.
    rows = next((sizes[label] for _, axis, label in axes if axis == 0 and label in sizes), 1)
    for spec, axis, label in axes:
        if axis == 0 and spec.shape and spec.shape[0] is None:
            sizes.setdefault(label, rows)
        sizes.setdefault(label, _usual_size(spec, axis, label.lower()))
    return sizes


def _sizes_of(spec: TensorSpec, value: Any) -> dict[str, int]:
    """What a given value says of the open dimensions. The engine reports one that does not fit."""
    content = spec.element if spec.kind == "optional" and spec.element is not None else spec
    if content.kind == "sequence" and isinstance(value, list) and value:
        value = value[0]
    try:
        shape = np.shape(value)
    except ValueError:
        return {}
    if len(shape) != len(spec.shape or ()):
        return {}
    return {label: shape[axis] for axis, label in _open_axes(spec)}


def _usual_size(spec: TensorSpec, axis: int, label: str) -> int:
    shape = spec.shape or ()
    named = label if isinstance(shape[axis], str) else ""
    if "batch" in named:
        return 1
    if "past" in named and "+" not in named:
        return 0  # A decoder's first step has an empty cache.
    if "seq" in named or "token" in named:
        return _LENGTH
    if "channel" in named:
        return _IMAGE_CHANNELS
    if "height" in named or "width" in named:
        return _IMAGE_SIDE
    if axis == 0:
        return 1
    if len(shape) == 4:
        channels_last = shape[3] in (1, 3, 4)
        return _IMAGE_CHANNELS if axis == 1 and not channels_last else _IMAGE_SIDE
    return _LENGTH


class _Maker:
    def __init__(self, specs: Mapping[str, TensorSpec], sizes: Mapping[str, int], seed: int) -> None:
        self._sizes = sizes
        self._random = np.random.default_rng(seed)
        lengths = (sizes[label] for spec in specs.values() for axis, label in _open_axes(spec) if axis > 0)
        self._length = next(lengths, 1)

    def value(self, spec: TensorSpec, model_input: TensorSpec) -> Any:
        """A value for `spec`, which is `model_input` itself or an element inside it."""
        if spec.element is None:
            return self._tensor(model_input)
        if spec.kind == "optional":
            # A model may unwrap an optional without testing it, so a value is safer than None.
            return self.value(spec.element, model_input)
        items = [self.value(spec.element, model_input) for _ in range(_CONTAINER_ITEMS)]
        if spec.kind == "sequence":
            return items
        keys = range(len(items)) if spec.key_dtype is not None and is_integer(spec.key_dtype) else _WORDS
        return {
            key: item.item() if isinstance(item, np.ndarray) and item.size == 1 else item
            for key, item in zip(keys, items, strict=False)
        }

    def _tensor(self, spec: TensorSpec) -> Any:
        if spec.dtype is None:
            raise BadDataError(
                f"cannot make up input {spec.name!r}, whose type the model does not state: give it"
            )
        chosen = {axis: self._sizes[label] for axis, label in _open_axes(spec)}
        declared = (1,) if spec.shape is None else spec.shape
        shape = tuple(size if isinstance(size, int) else chosen[axis] for axis, size in enumerate(declared))
        try:
            return np.asarray(self._elements(spec.name.lower(), spec.dtype, shape), dtype=spec.dtype)
        except (MemoryError, ValueError) as error:
            raise OutOfMemoryError(
                f"input {spec.name!r} with shape {shape} does not fit in memory: choose smaller dimensions"
            ) from error

    def _elements(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
        if dtype.kind == "O":
            return np.array(_WORDS, dtype=object)[self._random.integers(len(_WORDS), size=shape)]
        if dtype.kind == "b" or "mask" in name:
            return np.ones(shape, dtype)
        if not is_integer(dtype):
            # Away from zero, so that logarithms, divisions and scale factors are all legal.
            return 0.5 + self._random.random(shape, dtype=np.float32) / 2
        if dtype.name in ("int8", "uint8"):
            return self._random.integers(1, 128, shape, dtype=dtype)
        if "type" in name or "segment" in name:
            return np.zeros(shape, dtype)
        if "length" in name or name.endswith(("_len", "_lens")):
            return np.full(shape, self._length, dtype)
        # One is legal as an index, a count and a divisor.
        return np.ones(shape, dtype)
