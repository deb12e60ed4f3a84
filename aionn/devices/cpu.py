"""The `cpu` device: ONNX Runtime, with the threading that suits the load of the moment."""

from __future__ import annotations

import contextlib
import platform
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from aionn.concurrency import machine, process
from aionn.devices import ort_masks, ort_model
from aionn.devices.contract import Device, Program, RunContext
from aionn.devices.cpu_support import runs_correctly
from aionn.devices.ort_arena import CappedRunner, capped_session
from aionn.devices.ort_runtime import QUIET, load_error, ort, run_error
from aionn.devices.ort_values import make_runner
from aionn.graph import Graph
from aionn.graph.cost import has_predictable_memory
from aionn.graph.settings import SessionSettings
from aionn.graph.weights import OWN_BLOB
from aionn.types.errors import AionnError, WorkCancelledError

if TYPE_CHECKING:
    import onnx_ir as ir

Runner = Callable[[Mapping[str, Any], Any], dict[str, Any]]

# A model with fewer weights starts without a thread pool, and gets one if its runs turn out long.
_POOL_WORTHY_BYTES = 256 << 10
# The other session is built once runs of at least this length, adding up to this much, have wanted it.
_LONG_RUN = 0.0003
_PATIENCE = 0.1
# This one drops an Expand to a size of 0, which changes the result's shape.
UNSOUND_OPTIMIZERS = ["ExpandElimination"]
# The CPU kernel that this one makes is slower than the two that it replaces, by 7% of an encoder's run.
_SLOWING_OPTIMIZERS = ["SkipLayerNormFusion"]
# Long enough to stay awake for a lone caller's next call, and too short to starve another model.
_SPIN_MICROSECONDS = "500"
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
        return CpuProgram(graph, self.workers)

    def prepare_and_save(self, graph: Graph, path: Path) -> CpuProgram:
        # What is saved is the optimised graph. Where weights outweigh nodes, checking and reading
        # that would take longer than optimising again.
        worth_it = graph.weight_bytes <= _SAVED_BYTES_A_NODE * len(graph._skeleton.graph.node) + (1 << 20)
        stands_alone = graph._blobs.keys() <= {OWN_BLOB}
        return CpuProgram(graph, self.workers, save_to=path if worth_it and stands_alone else None)

    def restore(self, graph: Graph, path: Path) -> CpuProgram:
        return CpuProgram(graph, self.workers, saved=path)


class CpuProgram(Program):
    """One caller is fastest with all threads in one run, and many with parallel one-thread runs.

    A session's thread count is fixed, so that takes two sessions. Loading builds one; the other is
    built in the background, and only if runs keep asking for it.
    """

    def __init__(
        self, graph: Graph, threads: int, *, save_to: Path | None = None, saved: Path | None = None
    ) -> None:
        self._graph = graph
        self._threads = threads
        # Where memory can be predicted, the engine checks it before each run.
        is_predictable = graph.fixed_cost and has_predictable_memory(graph._skeleton, graph.inputs)
        self._cap = None if is_predictable else graph._settings.memory_limit
        self._spare_options: list[Any] = []
        self._closed = False
        self._building: Any = None
        self._builder: threading.Thread | None = None
        self._may_build = threading.Lock()
        self._wanted_for = 0.0
        self._runners: dict[bool, Runner] = {}
        self._for_short_masks: Runner | None = None
        self._lengthening = threading.Lock()
        process.watch(self)
        pooled = threads > 1 and graph.weight_bytes >= _POOL_WORTHY_BYTES
        options = ort.SessionOptions()
        if save_to is not None:
            options.optimized_model_filepath = str(save_to)
            options.add_session_config_entry("session.save_model_format", "ONNX")
        # What was saved has been optimised already.
        settings = graph._settings if saved is None else graph._settings._replace(level=0)
        source = (
            self._source(whole=save_to is not None) if saved is None else contextlib.nullcontext(str(saved))
        )
        self._first = self._runners[pooled] = self._build(pooled, source, options, settings)

    def run(self, inputs: Mapping[str, Any], context: RunContext) -> dict[str, Any]:
        try:
            options = self._spare_options.pop()
        except IndexError:
            options = _run_options()
        # Whoever pops them has them: a cancellation that comes late must not end the run that reuses them.
        held = [options]
        context.on_cancel(lambda: setattr(held.pop(), "terminate", True))
        pooled = context.threads > 1 and self._threads > 1
        try:
            try:
                if pooled in self._runners:
                    return self._runners[pooled](inputs, options)
                began = perf_counter()
                outputs = self._first(inputs, options)
            except Exception as error:
                if not ort_masks.refuses_mask(error):
                    raise
                error.__traceback__ = None
                return self._with_lengthened_masks()(inputs, options)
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
            self._note_wanted(pooled, seconds)
        return outputs

    def uninterrupted(self) -> tuple[Runner, Any]:
        """A runner and its options, for runs too brief to cancel. It raises the runtime's own errors."""
        return getattr(self._first, "without_waiting", self._first), _run_options()

    def close(self) -> None:
        self.before_exit()
        if self._builder is not None:
            self._builder.join()
        self._runners.clear()
        self._for_short_masks = None
        del self._first

    def after_fork(self) -> None:
        self._builder = None

    def before_exit(self) -> None:
        self._closed = True
        if (options := self._building) is not None:
            options.set_load_cancellation_flag(True)

    def _note_wanted(self, pooled: bool, seconds: float) -> None:
        self._wanted_for += seconds
        # The lock is never released: there is one try, by one of the workers that get here together.
        if self._wanted_for > _PATIENCE and self._may_build.acquire(blocking=False):
            with contextlib.suppress(RuntimeError):
                self._builder = process.start_thread("aionn-tune", lambda: self._add(pooled))

    def _add(self, pooled: bool) -> None:
        if machine.can_spare(self._graph.weight_bytes):
            # The first session goes on serving if the file has changed or memory is short.
            with contextlib.suppress(AionnError, OSError):
                self._runners[pooled] = self._build(
                    pooled, self._source(), ort.SessionOptions(), self._graph._settings
                )
                machine.return_free_memory()

    def _with_lengthened_masks(self) -> Runner:
        with self._lengthening:
            if self._for_short_masks is None:
                source = self._source(short_masks=True)
                self._for_short_masks = self._build(
                    self._threads > 1, source, ort.SessionOptions(), self._graph._settings
                )
            return self._for_short_masks

    def _source(
        self, *, whole: bool = False, short_masks: bool = False
    ) -> contextlib.AbstractContextManager[str | bytes]:
        model = ort_model.safe_copy(self._graph)
        ort_model.shorten_nan_clearing(model)
        if short_masks:
            ort_masks.lengthen_masks(model)
        return ort_model.opened(model, self._graph, whole=whole)

    def _build(
        self,
        pooled: bool,
        source: contextlib.AbstractContextManager[str | bytes],
        options: Any,
        settings: SessionSettings,
    ) -> Runner:
        self._building = options
        options.set_load_cancellation_flag(self._closed)
        options.log_severity_level = QUIET
        options.intra_op_num_threads = self._threads if pooled else 1
        entries = {"session.load_model_format": "ONNX"}
        if self._graph._is_piece:
            # Spin between the nodes of a run, but not after it: the next step needs the cores.
            entries["session.force_spinning_stop"] = "1"
        else:
            entries["session.intra_op.spin_duration_us"] = _SPIN_MICROSECONDS
        entries.update(settings.entries)
        ort_model.apply_settings(options, settings._replace(entries=tuple(entries.items())))
        limit = self._cap
        with source as model, process.native_call():

            def build() -> Any:
                return ort.InferenceSession(
                    model,
                    options,
                    providers=["CPUExecutionProvider"],
                    enable_fallback=False,
                    disabled_optimizers=UNSOUND_OPTIMIZERS + _SLOWING_OPTIMIZERS,
                )

            try:
                session = (
                    build()
                    if limit is None
                    else capped_session(build, options, limit, self._graph.weight_bytes, lambda: self._closed)
                )
            except AionnError:
                raise
            except Exception as error:
                error.__traceback__ = None  # It holds the half-made session.
                if self._closed:  # Not a refusal, or the load would go on to look for another way.
                    raise WorkCancelledError("the model was closed while it loaded") from error
                raise load_error(error, self._graph.name) from error
        run = make_runner(session, self._graph.inputs, self._graph.outputs)
        return run if limit is None else CappedRunner(run, limit)


def _run_options() -> Any:
    options = ort.RunOptions()
    options.log_severity_level = QUIET
    return options
