"""`Loader`: loading and unloading one model, any number of times."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Coroutine, Sequence
from contextvars import Context
from time import perf_counter
from typing import Any

from aionn.batching.settings import Batching
from aionn.batching.verifier import BatchVerifier, prove_collator
from aionn.concurrency.process import noting_native_calls
from aionn.concurrency.signals import Fiber, Signal, ended, first_of, settled
from aionn.dispatch.deployment import Deployment
from aionn.dispatch.model import LoadedModel
from aionn.execution.runtime import OpenDevice
from aionn.loading.deploy import with_batcher
from aionn.loading.model_pool import ModelPool
from aionn.loading.placement import Placement
from aionn.scheduling.queue import Job
from aionn.scheduling.write_off import end_on, free_its_worker
from aionn.telemetry import log
from aionn.types.errors import BadDataError, BadStateError, ResourceExhaustedError, WorkCancelledError

# The proof for batching starts this long after a runtime has begun to build its session. Before that the load
# makes many system calls, and if the proof held the GIL, each would be followed by a wait of 5 ms.
_HEAD_START_SECONDS = 0.008
_FAILURES_TO_REPORT = 3


class Loader:
    """Loads and unloads take turns, in the order of asking. Whoever asks for the latest one shares it.

    The proof for batching and the measured placement are made once, and serve every later load.

    Attributes:
        problem: Why the model cannot be loaded, if the next try is not likely to go better.
        devices: Those that it may be placed on.
    """

    def __init__(
        self,
        model: LoadedModel,
        placement: Placement,
        batching: Batching | None,
        pool: ModelPool,
        context: Context,
    ) -> None:
        self._model, self._placement, self._batching = model, placement, batching
        self._pool, self._context = pool, context
        self.is_loaded = self._is_charged = False
        self.problem: str | None = None
        self.devices: Sequence[OpenDevice] = placement.devices
        self._failures = 0
        # The job of the load in progress, until a call gives up on it.
        self._unwatched: list[Job[Deployment]] = []
        self._stopped: Signal[None] = Signal()
        self._lock = threading.Lock()
        # Whether the latest change is a load, and its outcome.
        self._latest: tuple[bool, Signal[None]] = False, settled()

    def load(self) -> Signal[None]:
        return self._change(True, self._load)

    def unload(self, why: str) -> Signal[None]:
        """Calls that run on the present deployment finish first."""
        return self._change(False, lambda: self._unload(why))

    def note_late(self) -> None:
        """A call has given up on the load. That may be slow or hung. It goes on, but not in others' way."""
        runtime = self._model.runtime

        def report(job: Job[Deployment]) -> None:
            self.problem = f"its load has taken over {runtime.watchdog.stuck_seconds:g} s, and has not ended"
            if job.done and job.error is None:  # It has just ended, and may have cleared `problem` already.
                self.problem = None
            free_its_worker(runtime.loads, job)
            runtime.watchdog.report_trouble()

        with contextlib.suppress(IndexError):
            job = self._unwatched.pop()
            runtime.watchdog.watch(job, lambda: report(job))

    def stop(self, why: str) -> None:
        """End the load in progress and refuse later ones. Only closing does, so no caller can."""
        self._stopped.settle(error=WorkCancelledError(why))

    def _change(self, is_load: bool, work: Callable[[], Coroutine[Any, Any, None]]) -> Signal[None]:
        with self._lock:
            was_load, previous = self._latest
            if was_load == is_load and previous.error is None:
                return previous
            self._latest = is_load, (outcome := Signal[None]())

        def begin() -> None:
            fiber = Fiber(work())
            fiber.when_done(lambda: outcome.follow(fiber))

        previous.when_done(begin)
        return outcome

    async def _load(self) -> None:
        model, began = self._model, perf_counter()
        if self._stopped.done:
            self._stopped.result()
        await self._free()  # An unload may have failed half way.
        try:
            await self._pool.reserve(model, self._stopped)
            self._is_charged = True
            await self._deploy()
        except Exception as error:
            self._note_failure(error)
            await ended(Fiber(self._free()))
            if self._is_charged:  # So that the next load that needs room tries to free it again.
                self._pool.add(model)
            raise
        finally:
            self._unwatched.clear()
        self.is_loaded, self.problem, self._failures = True, None, 0
        model.used_at = perf_counter()
        self._pool.add(model)
        self._placement.start_measuring()
        devices = [step.device for step in model.deployment.plan.steps]
        fields = {"model": model.graph.name, "devices": devices, "seconds": perf_counter() - began}
        log.emit(logging.DEBUG, "model.loaded", self._context, **fields)

    def _note_failure(self, error: Exception) -> None:
        self._failures += not isinstance(error, ResourceExhaustedError | WorkCancelledError)
        is_lasting = self._failures >= _FAILURES_TO_REPORT or isinstance(error, BadDataError | BadStateError)
        self.problem = str(error) if is_lasting else None
        if is_lasting:
            self._model.runtime.watchdog.report_trouble()

    async def _deploy(self) -> None:
        model, batching = self._model, self._batching
        runtime, graph, doing = model.runtime, model.graph, f"preparing {model.graph.name}"
        building: Signal[None] = Signal()
        if not all(map(runtime.is_host, self.devices)):  # Another driver may not say when it begins.
            building.settle()

        def place() -> Deployment:
            with noting_native_calls(building.settle):
                return self._placement.best_deployment()

        placing = runtime.loads.call(place, doing)
        end_on(self._stopped, runtime.loads, placing, discard=lambda late: late.programs.close())
        self._unwatched.append(placing)
        if batching is None or model.verifier is not None:
            model.deployment = await placing
            return
        try:
            await first_of(building, placing)
            await runtime.clock.settle_at(perf_counter() + _HEAD_START_SECONDS, first_of(placing))
            if placing.error is None:
                collator = await runtime.loads.call(lambda: prove_collator(graph, batching), doing)
        except Exception:
            model.deployment = (await placing).emptied()
            raise
        deployment = await placing
        model.verifier = BatchVerifier(
            graph.name, batching, collator, deployment.has_python_ops, self._context
        )
        model.deployment = with_batcher(model, deployment)

    async def _unload(self, why: str) -> None:
        was_loaded = self.is_loaded
        await self._free()
        if was_loaded and not self._stopped.done:
            log.emit(logging.DEBUG, "model.unloaded", self._context, model=self._model.graph.name, reason=why)

    async def _free(self) -> None:
        if not self._is_charged:
            return
        model = self._model
        if self.is_loaded:  # The autotuner may be about to swap in another deployment.
            await ended(model.measured)
        old = await model.swap(model.deployment.emptied())
        probes = model.background_jobs.copy()
        for context in probes:
            context.cancel("the model was unloaded")
        await ended(*probes.values())
        await old.programs.retire()
        if model.on_unload is not None and not self._stopped.done:
            await ended(model.runtime.background.call(model.on_unload))
        self._pool.remove(model)
        self.is_loaded = self._is_charged = False
        model.runtime.budget.give_back(model.weight_bytes)
