"""The ONNX Runtime sessions of one `cpu` program: building them, and giving them up."""

from __future__ import annotations

import contextlib
import threading
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from aionn.concurrency import machine, process
from aionn.devices import ort_masks, ort_model
from aionn.devices.cpu_upkeep import IDLE_SECONDS, Upkeep, shared
from aionn.devices.ort_arena import CappedRunner, capped_session, make_shrinkable, shrink
from aionn.devices.ort_runtime import QUIET, load_error, ort
from aionn.devices.ort_values import Runner, make_runner
from aionn.graph import Graph
from aionn.graph.cost import has_predictable_memory
from aionn.graph.settings import SessionSettings
from aionn.memory.budget import Budget
from aionn.types.errors import AionnError, BadDataError, BadStateError, WorkCancelledError

# The keys of a session with a thread pool, and of one without.
POOLED, SINGLE = True, False

# A model with fewer weights starts without a thread pool, and gets one if its runs turn out long.
_POOL_WORTHY_BYTES = 256 << 10
# The other session is built once the runs that wanted it add up to this.
_WANTED_SECONDS = 0.1
# So many programs keep their thread pools while they are idle. Any other has one only while it is in use.
_IDLE_POOLS = 4
# One that has had to get its pool back keeps it twice as long the next time, up to this.
_LONGEST_KEEP = 600.0
# This one drops an Expand to a size of 0, which changes the result's shape.
UNSOUND_OPTIMIZERS = ["ExpandElimination"]
# The CPU kernel that this one makes is slower than the two that it replaces, by 7% of an encoder's run.
_SLOWING_OPTIMIZERS = ["SkipLayerNormFusion"]
# Long enough to stay awake for a lone caller's next call, and too short to starve another model.
_SPIN_MICROSECONDS = "500"


class Session(NamedTuple):
    """`at_once` never waits for other runs, so an event loop may call it. Both raise the runtime's errors."""

    run: Runner
    at_once: Runner
    native: Any


class Sessions:
    """One caller is fastest with all threads in one run, and many with parallel one-thread runs.

    A session's thread count is fixed, so that takes two sessions. Loading builds one; the other is
    built in the background, and only if runs keep asking for it. A session's threads are its own, because
    the runtime's shared pool would break every other session of the process.

    Attributes:
        by_threading: Those that exist, by whether they have a thread pool. `either` is one of them.
        at_once: That of `either`.
    """

    def __init__(
        self, graph: Graph, threads: int, *, save_to: Path | None = None, saved: Path | None = None
    ) -> None:
        self._graph = graph
        self.threads = threads
        # Where memory can be predicted, the engine checks it before each run.
        is_predictable = graph.fixed_cost and has_predictable_memory(graph._skeleton, graph.inputs)
        self._cap = None if is_predictable else graph._settings.memory_limit
        self._closed = False
        self._building: Any = None
        self._builder: threading.Thread | None = None
        self._may_build = True
        self._wanted_for = self.used_at = 0.0
        self._keep_pool_for = IDLE_SECONDS
        self._budget = Budget()
        self._for_short_masks: Session | None = None
        self._lengthening = threading.Lock()
        process.watch(self)
        # One that is too large for a second session could never get a pool later.
        may_keep_pool = len(shared().pooled) < _IDLE_POOLS or not machine.can_spare(graph.weight_bytes)
        pooled = threads > 1 and graph.weight_bytes >= _POOL_WORTHY_BYTES and may_keep_pool
        options = ort.SessionOptions()
        if save_to is not None:
            options.optimized_model_filepath = str(save_to)
            options.add_session_config_entry("session.save_model_format", "ONNX")
        # What was saved has been optimised already.
        settings = graph._settings if saved is None else graph._settings._replace(level=0)
        source = (
            self._source(whole=save_to is not None) if saved is None else contextlib.nullcontext(str(saved))
        )
        self._keep({pooled: self._build(pooled, source, options, settings)})
        self.upkeep = Upkeep(self._release_memory, self._release_pool)

    def close(self) -> None:
        self.before_exit()
        self.upkeep.close()
        if self._builder is not None:
            self._builder.join()
        self._keep({})
        self._for_short_masks = None
        del self.either, self.at_once

    def after_fork(self) -> None:
        self._builder = None

    def before_exit(self) -> None:
        self._closed = True
        if (options := self._building) is not None:
            options.set_load_cancellation_flag(True)

    def _keep(self, sessions: dict[bool, Session]) -> None:
        """Use these from now on. Another is freed when its last run ends."""
        self.by_threading = sessions
        for session in sessions.values():
            self.either, self.at_once = session, session.at_once
            break
        if POOLED in sessions:
            shared().pooled[id(self)] = self
        else:
            shared().pooled.pop(id(self), None)
        if len(sessions) < 2:
            self._budget.give_back_optional(self._drop_second)

    def _drop_second(self) -> None:
        if len(sessions := self.by_threading) > 1 and not self._closed:
            self._keep({POOLED: sessions[POOLED]})
            machine.return_free_memory()

    def note_wanted(self, pooled: bool, seconds: float, budget: Budget | None) -> None:
        self._budget = budget or self._budget
        self._wanted_for += seconds
        if self._wanted_for > _WANTED_SECONDS:
            self._wanted_for = 0.0
            self._build_in_background(pooled, keep_other=True)

    def _build_in_background(self, pooled: bool, *, keep_other: bool) -> None:
        if not (self._may_build and machine.can_spare(self._graph.weight_bytes)):
            return
        if (building := shared().building).acquire(blocking=False):
            try:
                self._builder = process.start_thread(
                    "aionn-tune", lambda: self._add(pooled, keep_other, building)
                )
            except RuntimeError:
                building.release()

    def _add(self, pooled: bool, keep_other: bool, building: threading.Lock) -> None:
        nbytes, budget = self._graph.weight_bytes, self._budget
        try:
            if pooled in self.by_threading:
                return
            # With no room for both, a lone caller's speed counts for more.
            if keep_other and not (pooled or budget.has_room(nbytes)):
                return
            session = self._build(pooled, self._source(), ort.SessionOptions(), self._graph._settings)
            self._keep((self.by_threading if keep_other else {}) | {pooled: session})
            del session
            if keep_other and not budget.try_take_optional(nbytes, self._drop_second):
                self._drop_second()
            self.upkeep.tick_in(0.0)
            machine.return_free_memory()
        except (AionnError, OSError) as error:
            # The first session goes on serving. A shortage may pass, but an overwritten file stays so.
            self._may_build = not isinstance(error, BadStateError | BadDataError)
        finally:
            building.release()

    def _release_memory(self) -> None:
        with contextlib.suppress(WorkCancelledError), process.native_call():
            for session in filter(None, (*self.by_threading.values(), self._for_short_masks)):
                shrink(session.native)
        machine.return_free_memory()

    def _release_pool(self) -> bool:
        """Give up the thread pool, if enough others have one and this is idle. True if it may do so later."""
        if POOLED not in self.by_threading or len(shared().pooled) <= _IDLE_POOLS:
            return False
        if perf_counter() - self.used_at < self._keep_pool_for:
            return True
        if SINGLE not in self.by_threading:
            self._build_in_background(SINGLE, keep_other=False)
            return self._may_build and machine.can_spare(self._graph.weight_bytes)
        self._keep({SINGLE: self.by_threading[SINGLE]})
        self._keep_pool_for = min(2 * self._keep_pool_for, _LONGEST_KEEP)
        machine.return_free_memory()
        return False

    def with_lengthened_masks(self) -> Session:
        with self._lengthening:
            if self._for_short_masks is None:
                source = self._source(short_masks=True)
                self._for_short_masks = self._build(
                    self.threads > 1, source, ort.SessionOptions(), self._graph._settings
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
    ) -> Session:
        self._building = options
        options.set_load_cancellation_flag(self._closed)
        options.log_severity_level = QUIET
        options.intra_op_num_threads = self.threads if pooled else 1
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
        if limit is None:
            make_shrinkable(session)
            return Session(run, run, session)
        capped = CappedRunner(session, run, limit)
        return Session(capped, capped.without_waiting, session)
