"""The caller's inputs and output buffers: checked before queueing, read and filled afterwards."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from aionn.concurrency.events import PendingOutput
from aionn.execution.context import CHEAP_BYTES
from aionn.execution.profiles import Profile
from aionn.graph import Graph
from aionn.inputs import check_names, check_value, read_value
from aionn.memory.files import MAPPED, MappedFile, arrays_in, file_of, out_of_files
from aionn.memory.gaps import Gaps
from aionn.memory.memory import Allocation, Memory
from aionn.memory.tensor import DeviceValue
from aionn.types.errors import BadDataError, OpFailedError, OutputInsufficientSizeError
from aionn.types.tensors import Array, Shape, TensorSpec, dtype_name, shape_fits, shape_text, start_of

# Converting more elements than this would stall the event loop, so a worker does it.
_CHEAP_ELEMENTS = 5_000
_OVERLAP_WORK = 100_000
_TENSORS = (np.ndarray, DeviceValue)


class Bindings:
    """`buffers` are where outputs go: the caller's arrays, and the content of their allocated memory.

    `targets` are those of them that a device may write into, which a view of a mapped file is not.
    `pending` are the inputs that started work has yet to give.
    """

    def __init__(self, graph: Graph, inputs: Any, outputs: Any, profile: Profile | None = None) -> None:
        """Inputs that have a `profile` are known to be right and to need no conversion."""
        self.profile = profile
        self.specs = graph.inputs
        self.ready = ready = profile is not None and not (MAPPED and any(map(file_of, inputs.values())))
        self.costly = False
        self.pending: dict[str, PendingOutput] = {}
        self.buffers: dict[str, Any] = {}
        self.targets = self.buffers
        self._files: dict[str, MappedFile] = {}
        self._read_memory: dict[str, Allocation] = {}
        self._written_memory: dict[str, tuple[Memory, Allocation]] = {}
        self.inputs: dict[str, Any] = dict(inputs) if ready else self._check_inputs(inputs)
        if outputs is not None:
            self._check_outputs(graph.outputs, outputs)
        self.has_memory = bool(self._read_memory or self._written_memory)
        self.has_device_values = (self.has_memory or not ready) and DeviceValue in map(
            type, (*self.inputs.values(), *self.buffers.values())
        )

    def take_pending(self) -> None:
        """Their events have signalled."""
        for name, output in self.pending.items():
            spec, value = self.specs[name], output.event._signal.result()[output.spec.name]
            if type(value) is Memory:
                self._read_memory[name] = held = _allocation_of(value, name, "input")
                self.has_memory, value = True, held.lend()
            if type(value) is not DeviceValue:
                self.costly |= check_value(spec, value) > _CHEAP_ELEMENTS or bool(MAPPED and file_of(value))
            elif not shape_fits(value.shape, spec.shape):
                raise BadDataError(f"input {name!r} is a {spec}, but the earlier stage gave {value.shape}")
            else:
                value.heap.check_usable()
                self.has_device_values = True
            self.inputs[name] = value
        self.pending = {}
        _check_overlap(self.inputs, self.buffers)

    def read(self, gaps: Gaps | None = None) -> dict[str, Any]:
        """The inputs as a driver takes them. None may reach into the `gaps` that earlier stages left."""
        if gaps is not None:
            _refuse_gaps(self.inputs, gaps)
        if self.ready:
            return self.inputs
        values = {}
        for name, value in self.inputs.items():
            if name not in self._read_memory and type(value) is not DeviceValue:
                value = read_value(self.specs[name], out_of_files(value) if MAPPED else value)
                if MAPPED:  # A tensor of another library may turn out to be a view of a file.
                    value = out_of_files(value)
            elif name in self._read_memory and not self._read_memory[name].initialized:
                raise OpFailedError(
                    f"the memory for input {name!r} is uninitialised. Compute or copy into it first."
                )
            values[name] = value
        # Only now is it known what a tensor of another library is a view of.
        if converted := {name: value for name, value in values.items() if value is not self.inputs[name]}:
            _check_overlap(converted, self.buffers)
            if gaps is not None:
                _refuse_gaps(converted, gaps)
        return values

    def array_bytes(self) -> int:
        return sum([value.nbytes for value in self.inputs.values() if isinstance(value, np.ndarray)])

    def copy_inputs(self) -> None:
        """Borrow nothing but allocated memory. Only reading shows what another library's tensor holds."""
        if self.pending:
            raise BadDataError("map takes no output of an event. Await the event, or use model.execution().")
        values = self.inputs = self.read()
        for name, value in values.items():
            if name not in self._read_memory:
                values[name] = value.copy() if type(value) is np.ndarray else copy.deepcopy(value)
        self.ready, self.costly = True, False

    def is_cheap_to_deliver(self, results: Mapping[str, Any]) -> bool:
        if self.has_device_values or self._files:
            return False
        return sum([results[name].nbytes for name in self.buffers]) <= CHEAP_BYTES

    def deliver(self, results: dict[str, Any]) -> dict[str, Any]:
        """Move results into the caller's buffers: all of them, or none if one does not fit. Blocks."""
        for name, buffer in self.buffers.items():
            if type(buffer) is DeviceValue or buffer.shape != results[name].shape:
                self._check_fit(name, buffer, results)
        for name, file in self._files.items():
            file.check(start_of(self.buffers[name], results[name].shape))
        for name, buffer in self.buffers.items():
            result = results[name]
            if type(buffer) is not DeviceValue:
                results[name] = buffer if buffer.shape == result.shape else start_of(buffer, result.shape)
                if name in self._files:
                    self._files[name].write(results[name], np.asarray(result, buffer.dtype))
                else:
                    results[name][...] = result
            elif result is not buffer:
                buffer.tensor.write(result)
        for name, (memory, _) in self._written_memory.items():
            results[name] = memory
        return results

    def note_gaps(self, delivered: Mapping[str, Any], gaps: Gaps | None) -> Gaps | None:
        """Add what `deliver` wrote to a chain's `gaps`. A chain has none until an output leaves one."""
        for name, buffer in self.buffers.items():
            result = buffer if name in self._written_memory else delivered[name]
            if (gaps is not None or result is not buffer) and type(buffer) is not DeviceValue:
                gaps = gaps or Gaps()
                gaps.note(name, buffer, result.shape, result.size)
        return gaps

    def uploads(self, results: dict[str, Any]) -> int:
        """How many of `results` `deliver` has to copy to a device."""
        return sum(type(to) is DeviceValue and results[name] is not to for name, to in self.buffers.items())

    def mark_outputs(self, *, initialized: bool) -> None:
        for _, allocation in self._written_memory.values():
            allocation.initialized = initialized

    def release_memory(self, *, succeeded: bool) -> None:
        """The execution has ended, so memory that was closed can go, whatever still refers to this."""
        self.mark_outputs(initialized=succeeded)
        self._read_memory.clear()
        self._written_memory.clear()

    def _check_inputs(self, inputs: Any) -> dict[str, Any]:
        check_names(self.specs, inputs)
        checked, cost = dict(inputs), 0
        for name, value in checked.items():
            if type(value) is Memory:
                self._read_memory[name] = _check_role(self.specs[name], value, "input")
                checked[name] = self._read_memory[name].lend()
            elif type(value) is PendingOutput:
                self.pending[name] = _check_pending(self.specs[name], value)
            elif type(value) is not DeviceValue:  # That is a session's state.
                cost += check_value(self.specs[name], value)
        if MAPPED:
            cost += sum(array.size for _, array in _tensors_in(checked) if file_of(array))
        self.costly = cost > _CHEAP_ELEMENTS
        return checked

    def _check_outputs(self, specs: Mapping[str, TensorSpec], outputs: Any) -> None:
        check_names(specs, outputs, kind="output")
        for name, value in outputs.items():
            if type(value) is Memory:
                allocation = _check_role(specs[name], value, "output")
                self._written_memory[name] = value, allocation
                self.buffers[name] = allocation.lend()
            else:
                self.buffers[name] = _check_buffer(specs[name], value)
        _check_overlap(self.inputs, self.buffers)
        if MAPPED:
            self._files = {name: file for name, buffer in self.buffers.items() if (file := file_of(buffer))}
            self.targets = {name: buffer for name, buffer in self.buffers.items() if name not in self._files}

    def _check_fit(self, name: str, buffer: Any, results: Mapping[str, Any]) -> None:
        shape = results[name].shape
        if name in self._written_memory:
            declared = self._written_memory[name][1].declared
            if shape_fits(shape, declared):
                return
            conflict = (
                f"output {name!r} has shape {shape_text(shape)}, but its memory has {shape_text(declared)}"
            )
            if all(room is None or size <= room for size, room in zip(shape, declared or (), strict=False)):
                raise BadDataError(conflict)
            raise OutputInsufficientSizeError(conflict, _shapes_of(results))
        if results[name].size > buffer.size:
            raise too_small({name: buffer}, _shapes_of(results))


def _shapes_of(results: Mapping[str, Any]) -> dict[str, Shape]:
    return {name: value.shape for name, value in results.items() if isinstance(value, _TENSORS)}


def _check_pending(spec: TensorSpec, output: PendingOutput) -> PendingOutput:
    given = output.spec
    if given.dtype is not None and spec.dtype is not None and given.dtype != spec.dtype:
        raise BadDataError(
            f"input {spec.name!r} is a {spec}, but the output {given.name!r} is a {given}. "
            "Await the event, and pass the array, which is then converted."
        )
    return output


def _allocation_of(memory: Memory, name: str, kind: str) -> Allocation:
    held = memory._open()
    if not isinstance(held, Allocation):
        raise BadDataError(
            f"the memory for {kind} {name!r} is plain bytes. Bind memory.array(dtype, shape, offset)."
        )
    return held


def _check_role(spec: TensorSpec, memory: Memory, kind: str) -> Allocation:
    held = _allocation_of(memory, spec.name, kind)
    if id(spec) in map(id, held.roles):
        return held
    raise BadDataError(
        f"this memory was not allocated for {kind} {spec.name!r} of this model. "
        f"Add model.{kind}s[{spec.name!r}] to its roles."
    )


def too_small(
    buffers: Mapping[str, Array], shapes: Mapping[str, Shape | None]
) -> OutputInsufficientSizeError:
    needs = [
        f"output {name!r} needs {'more' if shape is None else f'shape {shape_text(shape)}'}, "
        f"but its buffer holds {buffers[name].size} elements"
        for name, shape in shapes.items()
        if isinstance(buffers.get(name), np.ndarray)
        and (shape is None or np.prod(shape, dtype=np.int64) > buffers[name].size)
    ]
    return OutputInsufficientSizeError(
        f"{'; '.join(needs)}. Pass a larger buffer, or leave it out and the engine allocates one.", shapes
    )


def _check_buffer(spec: TensorSpec, buffer: Any) -> Array:
    if spec.kind != "tensor":
        raise BadDataError(
            f"output {spec.name!r} is a {spec}, so it takes no buffer. Leave it out of `outputs`."
        )
    if type(buffer) is not np.ndarray and (
        not isinstance(buffer, np.ndarray) or isinstance(buffer, np.ma.MaskedArray | np.matrix)
    ):
        fault = f"is a {type(buffer).__name__}, but must be a plain NumPy array or a Memory"
    elif buffer.dtype != spec.dtype:
        fault = f"has dtype {buffer.dtype}, but the model gives {dtype_name(spec.dtype)}"
    elif not (flags := buffer.flags).writeable:
        fault = "is read-only. Pass a writable array."
    elif not flags.c_contiguous:
        fault = "is not C-contiguous. Pass one made by np.empty, or a whole slice of rows."
    else:
        return buffer
    raise BadDataError(f"the buffer for output {spec.name!r} {fault}")


def _tensors_in(inputs: Mapping[str, Any]) -> Iterator[tuple[str, Array | DeviceValue]]:
    for name, value in inputs.items():
        if isinstance(value, _TENSORS):
            yield name, value
        else:
            yield from ((name, array) for array in arrays_in(value))


def _refuse_gaps(inputs: Mapping[str, Any], gaps: Gaps) -> None:
    for name, tensor in _tensors_in(inputs):
        if isinstance(tensor, np.ndarray):
            gaps.check(name, tensor)


def _check_overlap(inputs: Mapping[str, Any], buffers: Mapping[str, Array]) -> None:
    others = [("input", name, tensor) for name, tensor in _tensors_in(inputs)]
    for name, buffer in buffers.items():
        for kind, other, tensor in others:
            if _share_bytes(buffer, tensor):
                raise BadDataError(
                    f"the buffer for output {name!r} shares memory with {kind} {other!r}. Give it its own."
                )
        others.append(("output", name, buffer))


def _share_bytes(first: Array | DeviceValue, second: Array | DeviceValue) -> bool:
    if isinstance(first, DeviceValue) or isinstance(second, DeviceValue):
        return getattr(first, "tensor", None) is getattr(second, "tensor", None)
    if first.flags.owndata and second.flags.owndata:
        return first is second and first.size > 0
    try:
        return bool(np.shares_memory(first, second, max_work=_OVERLAP_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
