"""A graph in a session of one provider."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from aionn.concurrency import process
from aionn.devices.contract import DeviceTensor, Program, RunContext
from aionn.devices.ort_runtime import run_error, run_options
from aionn.devices.ort_values import make_runner, tensor_from_ort_value
from aionn.devices.providers.bounds import BoundsCheck
from aionn.devices.providers.memory import ProviderMemory, ProviderTensor, host_value
from aionn.devices.providers.provider import CPU, Provider
from aionn.graph import Graph
from aionn.types.errors import AionnError, OpFailedError
from aionn.types.tensors import TensorSpec

_HOST_MEMORIES = ("Cpu", "CudaPinned")
# Binding an array copies it to the device with the GIL held, so a larger one is uploaded first.
_BOUND_BYTES = 1 << 20


class ProviderProgram(Program):
    def __init__(self, provider: Provider, memory: ProviderMemory | None, graph: Graph, threads: int) -> None:
        self._provider = provider
        self._memory = memory
        self._bounds = BoundsCheck(graph, provider.name)
        self._outputs = {
            **graph.outputs,
            **{name: TensorSpec(name, None, None) for name in self._bounds.taps},
        }
        with self._bounds.open_tapped(graph) as model, provider.exclusive():
            try:
                session = self._session = provider.session(model, threads=threads, settings=graph._settings)
            except AionnError:
                raise
            except Exception as error:
                raise provider.failures.of_load(error, graph.name) from error
        self._run_on_host_values = make_runner(session, graph.inputs, self._outputs)
        self._read_on_device = _on_device(session.get_inputs(), session.get_input_memory_infos())
        self._made_on_device = _on_device(session.get_outputs(), session.get_output_memory_infos())
        _, left = provider.assigned(session)
        self.left_on_cpu = tuple((n.name, n.op_type) for n in left if n.name not in self._bounds.taps)

    def run(self, inputs: Mapping[str, Any], context: RunContext) -> dict[str, Any]:
        options = run_options()
        context.on_cancel(lambda: setattr(options, "terminate", True))
        with self._provider.exclusive(lambda: context.cancelled), process.native_call():
            self._provider.failures.check()
            try:
                return self._run(inputs, context, options)
            except Exception as error:
                # Its traceback holds the session and the device's values, which must be dropped here.
                error.__traceback__ = None
                if isinstance(error, AionnError):
                    raise
                explain = run_error if self._provider.name == CPU else self._provider.failures.of_run
                raise explain(error) from error

    def close(self) -> None:
        with self._provider.exclusive():
            if self._memory is not None:
                self._memory.release(self)
            del self._session, self._run_on_host_values

    def _run(self, inputs: Mapping[str, Any], context: RunContext, options: Any) -> dict[str, Any]:
        resident = {name for name, value in inputs.items() if isinstance(value, DeviceTensor)}
        staying = {
            name: self._own(to) for name, to in context.buffers.items() if isinstance(to, DeviceTensor)
        }
        indices = {name: inputs[name].read() for name in resident & self._bounds.index_inputs}
        known = {**inputs, **indices}
        self._bounds.check_before(known)
        # A tensor is copied if it is not where the session reads or writes it.
        context.transfers += len(indices) + len((self._read_on_device & inputs.keys()) ^ resident)
        if resident or staying:
            results = self._run_bound(inputs, staying, options)
        else:
            results = self._run_on_host_values(inputs, options)
        context.transfers += len(self._made_on_device ^ staying.keys())
        self._bounds.check_after(known, {name: results.pop(name) for name in self._bounds.taps})
        for name, tensor in staying.items():
            if name in resident:  # The result is that input's own buffer, which another session made.
                tensor.copy_from(inputs[name])
            else:
                tensor.hold(results[name], self)
        return results | staying

    def _run_bound(
        self, inputs: Mapping[str, Any], staying: Mapping[str, ProviderTensor], options: Any
    ) -> dict[str, Any]:
        assert self._memory is not None
        binding = self._session.io_binding()
        for name, value in inputs.items():
            if not isinstance(value, np.ndarray):
                given = self._own(value).value
            elif value.nbytes > _BOUND_BYTES and name in self._read_on_device:
                given = self._memory.upload(value)
            else:
                given = host_value(value)
            binding.bind_ortvalue_input(name, given)
        for name in self._outputs:
            binding.bind_output(name, *(self._memory.place if name in staying else ("cpu", 0)))
        # No `synchronize_inputs` or `synchronize_outputs`: they wait for the whole GPU with the GIL held.
        # Binding returns once its copy is done, and a run waits for its own stream without the GIL.
        self._session.run_with_iobinding(binding, options)
        binding.clear_binding_inputs()  # An output that stays keeps the binding alive.
        results = zip(self._outputs, binding.get_outputs(), strict=True)
        return {name: value if name in staying else tensor_from_ort_value(value) for name, value in results}

    def _own(self, tensor: object) -> ProviderTensor:
        if not (isinstance(tensor, ProviderTensor) and tensor.memory is self._memory):
            raise OpFailedError(f"memory of another device was given to {self._provider.name}")
        return tensor


def _on_device(values: list[Any], memories: list[Any]) -> set[str]:
    pairs = zip(values, memories, strict=False)
    return {value.name for value, memory in pairs if memory and memory.name not in _HOST_MEMORIES}
