"""Checks that a driver gave what the model promises, so that a broken one fails its step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from aionn.memory.files import arrays_in
from aionn.memory.tensor import DeviceTensor
from aionn.types.errors import OpFailedError
from aionn.types.tensors import Shape, TensorSpec, dtype_name, shape_fits, shape_text


def read_only(value: Any) -> Any:
    """For code that is not ours, which must not change what the caller or another step will read."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    elif isinstance(value, list):
        value = [read_only(item) for item in value]
    return dict(value) if isinstance(value, dict) else value


def check_shape(device: str, spec: TensorSpec, shape: Any, expected: Shape | None) -> None:
    """`expected` is the shape that follows from the model's inputs, if one does."""
    valid = isinstance(shape, tuple) and all(isinstance(n, int | np.integer) and n >= 0 for n in shape)
    if not valid or not shape_fits(shape, spec.shape) or (expected is not None and shape != expected):
        wanted = shape_text(spec.shape if expected is None else expected)
        raise OpFailedError(
            f"device {device!r} gave {spec.name!r} the shape {shape}, but it must be {wanted}"
        )


def checked_results(
    device: str,
    specs: Mapping[str, TensorSpec],
    expected: Mapping[str, Shape],
    returned: Any,
    inputs: Mapping[str, Any],
    buffers: Mapping[str, Any],
) -> dict[str, Any]:
    """The results in the order of `specs`, each contiguous, writable and the engine's alone."""
    if not isinstance(returned, Mapping):
        raise OpFailedError(
            f"device {device!r} returned a {type(returned).__name__}, not a mapping of outputs"
        )
    taken = [array for value in inputs.values() for array in arrays_in(value)]
    results = {}
    for name, spec in specs.items():
        if name not in returned:
            raise OpFailedError(f"device {device!r} did not give the output {name!r}")
        value = returned[name]
        if isinstance(value, DeviceTensor) and value is buffers.get(name):
            check_shape(device, spec, buffers[name].shape, expected.get(name))
            results[name] = value
        else:
            results[name] = _checked(device, spec, value, expected.get(name), taken)
    return results


def _checked(device: str, spec: TensorSpec, value: Any, expected: Shape | None, taken: list[Any]) -> Any:
    if isinstance(value, np.generic) and spec.kind != "map":
        value = np.asarray(value, object if isinstance(value, str) else None)
    if spec.kind == "optional" and spec.element is not None:
        return None if value is None else _checked(device, spec.element, value, None, taken)
    if spec.kind == "sequence" and isinstance(value, list) and spec.element is not None:
        return [_checked(device, spec.element, item, None, taken) for item in value]
    if spec.kind == "map" and isinstance(value, dict):
        return value
    if spec.kind in ("tensor", "unknown") and type(value) is np.ndarray:
        if spec.dtype is not None and value.dtype != spec.dtype:
            raise OpFailedError(
                f"device {device!r} gave {spec.name!r} as {value.dtype}, not {dtype_name(spec.dtype)}"
            )
        check_shape(device, spec, value.shape, expected)
        if not value.flags.carray or any(np.may_share_memory(value, other) for other in taken):
            value = value.copy()
        taken.append(value)
        return value
    if spec.kind == "unknown" and (value is None or isinstance(value, list | dict)):
        return value
    raise OpFailedError(
        f"device {device!r} gave {spec.name!r} as a {type(value).__name__}, but it is a {spec}"
    )
