"""aionn behind ONNX's standard, synchronous `onnx.backend` interface.

The module itself is the backend: `onnx.backend.test.BackendTest(aionn.backend)`.
"""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import onnx
from anyio.from_thread import start_blocking_portal
from onnx import helper
from onnx.backend import base

import aionn

__all__ = ["PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

T = TypeVar("T")

# ONNX's test runner hands a test's tolerances to the backend too.
_RUNNER_OPTIONS = ("rtol", "atol")


class PreparedModel(base.BackendRep):
    """A loaded model. It is freed by `close`, at the end of a `with` block, or when it is dropped."""

    def __init__(self, model: aionn.CompiledModel) -> None:
        self._model = model
        self._result = base.namedtupledict("Outputs", list(model.outputs))

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Give the outputs, which can be indexed by position or by name.

        `inputs` is a dict by name, a list in the model's order, or the one input. `options` are those
        of `CompiledModel.run`.
        """
        outputs = _wait_for(functools.partial(self._model.run, self._named(inputs), **options))
        return self._result(*outputs.values())

    def close(self) -> None:
        """Free the model. Closing twice is harmless."""
        _wait_for(self._model.aclose)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _named(self, inputs: Any) -> Mapping[str, Any]:
        if isinstance(inputs, Mapping):
            return inputs
        values = _as_list(inputs)
        specs = self._model.inputs
        names = [name for name, spec in specs.items() if len(values) == len(specs) or not spec.has_default]
        if len(values) > len(names):
            raise aionn.BadDataError(f"The model takes the inputs {names}, but got {len(values)} values.")
        return dict(zip(names, values, strict=False))


def supports_device(device: str) -> bool:
    """Only "CPU", where inputs and outputs are. Pass `devices=[...]` to `prepare` to compute elsewhere."""
    return device in ("CPU", "CPU:0")


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Whether `prepare` would succeed. It finds out by trying."""
    try:
        prepare(model, device, **options).close()
    except aionn.AionnError:
        return False
    return True


def prepare(model: Any, device: str = "CPU", **options: Any) -> PreparedModel:
    """Load a model. `model` and `options` are what `aionn.load` takes."""
    if not supports_device(device):
        raise aionn.UnavailableDeviceError(
            f"aionn.backend has only the device 'CPU', not {device!r}. "
            "Name aionn's devices with `devices=[...]`."
        )
    options = {name: value for name, value in options.items() if name not in _RUNNER_OPTIONS}
    return PreparedModel(_wait_for(functools.partial(aionn.load, model, **options)))


def run_model(model: Any, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    """Load a model, run it once and free it."""
    with prepare(model, device, **options) as prepared:
        return prepared.run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
    *,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Run one node, by default at the newest opset of its domain. Omitted inputs take no value."""
    names = [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        values = _as_list(inputs)
        if len(values) != len(names):
            raise aionn.BadDataError(f"The node takes the inputs {names}, but got {len(values)} values.")
        inputs = {}
        for name, value in zip(names, values, strict=True):
            if inputs.setdefault(name, value) is not value:
                raise aionn.BadDataError(f"The node takes {name!r} twice, so give one array in both places.")
    declared = [helper.make_value_info(name, _type_of(name, value)) for name, value in inputs.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    for output, (dtype, shape) in zip(outputs, outputs_info or (), strict=False):
        output.type.CopyFrom(helper.make_tensor_type_proto(_element_type(np.dtype(dtype)), shape))
    newest = {domain: last for domain, (_, last) in onnx.defs.C.schema_version_map().items()}
    opsets = {"": newest[""], node.domain: opset_version or newest.get(node.domain, 1)}
    model = helper.make_model(
        helper.make_graph([node], node.name or node.op_type, declared, outputs),
        opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
    )
    return run_model(model, inputs, device, **options)


def _as_list(inputs: Any) -> Sequence[Any]:
    return inputs if isinstance(inputs, list | tuple) else [inputs]


def _type_of(name: str, value: Any) -> onnx.TypeProto:
    if isinstance(value, list) and value and all(isinstance(item, np.ndarray) for item in value):
        item = helper.make_tensor_type_proto(_element_type(value[0].dtype), None)
        return helper.make_sequence_type_proto(item)
    if not isinstance(value, np.ndarray | np.generic):
        raise aionn.BadDataError(
            f"run_node reads the type of {name!r} from its value, so that must be an array or a "
            f"non-empty list of arrays, not {value!r:.60}."
        )
    return helper.make_tensor_type_proto(_element_type(value.dtype), value.shape)


def _element_type(dtype: np.dtype[Any]) -> int:
    if dtype.kind in "OSUT":
        return onnx.TensorProto.STRING
    try:
        return helper.np_dtype_to_tensor_dtype(dtype if dtype.isnative else dtype.newbyteorder())
    except (KeyError, ValueError) as error:
        raise aionn.BadDataError(f"ONNX has no type for {dtype}.") from error


def _wait_for(function: Callable[[], Awaitable[T]]) -> T:
    # On a loop in another thread, as this thread may be running one. An interrupt cancels the work.
    with start_blocking_portal() as portal:
        return portal.call(function)
