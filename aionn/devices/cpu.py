"""The `cpu` device: ONNX Runtime, with the threading that suits the load of the moment."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from aionn.devices import ort_masks
from aionn.devices.contract import Device, Program, RunContext
from aionn.devices.cpu_sessions import UNSOUND_OPTIMIZERS, Sessions
from aionn.devices.cpu_support import runs_correctly
from aionn.devices.ort_arena import out_of_arena
from aionn.devices.ort_runtime import ort, run_error, run_options
from aionn.graph import Graph
from aionn.graph.weights import OWN_BLOB
from aionn.types.errors import AionnError

if TYPE_CHECKING:
    import onnx_ir as ir

# A briefer run takes little memory, and gains nothing from another session.
_LONG_RUN = 0.0003
# Outputs are copied out of the arena after a run of this length, at this many bytes for each of its seconds.
_WORTH_COPYING = 0.05
_COPIED_A_SECOND = 1e8
_FREE_COPY = 64 << 10
_SAVED_BYTES_A_NODE = 50_000
_VECTOR_EXTENSIONS = np.show_config(mode="dicts")["SIMD Extensions"]


class CpuDevice(Device):
    name = "cpu"
    speed = 1.0
    _trusted = True
    _takes_op_libraries = True

    def __init__(self, threads: int) -> None:
        self.workers = threads
        self.description = f"ONNX Runtime {ort.__version__}, {threads} threads"
        # The optimised graph has layouts for this processor's vector width.
        self.version = f"{ort.__version__} {platform.machine()} {_VECTOR_EXTENSIONS} {UNSOUND_OPTIMIZERS}"

    def supports(self, node: ir.Node) -> bool:
        return runs_correctly(node)

    def prepare(self, graph: Graph) -> CpuProgram:
        return CpuProgram(Sessions(graph, self.workers))

    def prepare_and_save(self, graph: Graph, path: Path) -> CpuProgram:
        # What is saved is the optimised graph. Where weights outweigh nodes, checking and reading
        # that would take longer than optimising again.
        worth_it = graph.weight_bytes <= _SAVED_BYTES_A_NODE * len(graph._skeleton.graph.node) + (1 << 20)
        stands_alone = graph._blobs.keys() <= {OWN_BLOB}
        return CpuProgram(Sessions(graph, self.workers, save_to=path if worth_it and stands_alone else None))

    def restore(self, graph: Graph, path: Path) -> CpuProgram:
        return CpuProgram(Sessions(graph, self.workers, saved=path))


class CpuProgram(Program):
    def __init__(self, sessions: Sessions) -> None:
        self.sessions = sessions
        self._spare_options: list[Any] = []

    def run(self, inputs: Mapping[str, Any], context: RunContext) -> dict[str, Any]:
        try:
            options = self._spare_options.pop()
        except IndexError:
            options = run_options()
        # Whoever pops them has them: a cancellation that comes late must not end the run that reuses them.
        held = [options]
        context.on_cancel(lambda: setattr(held.pop(), "terminate", True))
        sessions = self.sessions
        pooled = context.threads > 1 and sessions.threads > 1
        session, sessions.used_at = sessions.by_threading.get(pooled), (began := perf_counter())
        try:
            try:
                outputs = (session or sessions.either).run(inputs, options)
            except Exception as error:
                if not ort_masks.refuses_mask(error):
                    raise
                error.__traceback__ = None
                outputs = sessions.with_lengthened_masks().run(inputs, options)
        except AionnError:
            raise
        except Exception as error:
            # Its traceback would keep the session alive for as long as the caller keeps the error.
            raise run_error(error) from error.with_traceback(None)
        finally:
            try:  # noqa: SIM105 (contextlib.suppress costs a microsecond on every run)
                self._spare_options.append(held.pop())
            except IndexError:
                pass
            if (seconds := perf_counter() - began) >= _LONG_RUN:
                sessions.upkeep.observe(seconds * context.threads)
                if session is None:
                    sessions.note_wanted(pooled, seconds, self._budget)
            del session  # Or an error's traceback would keep it alive.
        if sessions.upkeep.is_outsized or seconds >= _WORTH_COPYING:
            most = _FREE_COPY + seconds * _COPIED_A_SECOND
            return {name: out_of_arena(value, most) for name, value in outputs.items()}
        return outputs

    def close(self) -> None:
        self.sessions.close()
