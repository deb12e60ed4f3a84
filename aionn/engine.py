"""The engine: devices, their workers, and the models loaded on them."""

from __future__ import annotations

import inspect
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Self

from aionn.batching.settings import Batching, check_batching
from aionn.concurrency import loops, machine
from aionn.devices.checks import threads_or_all
from aionn.devices.contract import Device
from aionn.dispatch import allocation
from aionn.dispatch.handle import ModelHandle
from aionn.dispatch.health import HealthMonitor, is_blocked
from aionn.dispatch.model import models_of
from aionn.dispatch.tracing import Trace
from aionn.execution.options import check_priority
from aionn.execution.runtime import CustomOp, Runtime
from aionn.graph import ModelSource
from aionn.graph.settings import check_settings
from aionn.inputs import Table, check_columns
from aionn.loading.cache import check_cache_dir
from aionn.loading.load import Loading
from aionn.loading.model_pool import ModelPool
from aionn.loading.placement import Request
from aionn.memory.budget import Budget
from aionn.memory.memory import Memory
from aionn.model import CallableModel
from aionn.sequences.generator import Generator, open_generator
from aionn.types.arguments import check_count, check_duration
from aionn.types.codes import Priority
from aionn.types.errors import BadDataError, BadStateError
from aionn.types.precision import Precision, check_precision
from aionn.types.tensors import TensorSpec
from aionn.types.usage import Health, Stats, Usage

# In place of infinite seconds, which the system's timers do not take.
_NEVER = 1e6


class Engine:
    """Owns devices and their workers. It belongs to no event loop, so any number of loops may use it.

    `devices` are the candidates for automatic placement. `threads` defaults to the cores that the
    process may use. `max_pending` bounds each device's queue, and a call that would wait there for longer
    than `max_queue_seconds` is refused. With `inline=False`, not even a tiny model runs on the event loop.
    `memory_limit` is the most bytes that one run may take beside the
    weights; the default is half of the memory. `rest_seconds` is a failing device's first rest.
    `model_budget` is the most bytes of weights that loaded models hold together, and `keep_alive` the
    seconds that an idle one stays loaded. `stuck_seconds` is how long a run that was told to stop, or a
    child process that owes an answer, may stay silent before its device counts as stuck.
    """

    def __init__(
        self,
        devices: Iterable[str | Device] = (),
        *,
        threads: int | None = None,
        max_pending: int = 16384,
        max_queue_seconds: float = math.inf,
        inline: bool = True,
        memory_limit: int | None = None,
        rest_seconds: float = 1.0,
        model_budget: float | None = None,
        keep_alive: float | None = None,
        stuck_seconds: float = 10.0,
    ) -> None:
        self._candidates = _check_devices(devices)
        if not isinstance(inline, bool):
            raise BadDataError(f"inline must be True or False, not {inline!r}")
        if isinstance(model_budget, float) and model_budget.is_integer():  # Such as 250e6.
            model_budget = int(model_budget)
        if memory_limit is None:
            memory_limit = machine.usable_memory() // 2
        self._runtime = Runtime(
            threads=threads_or_all(threads),
            max_pending=check_count("max_pending", max_pending, least=0),
            max_queue_seconds=check_duration("max_queue_seconds", max_queue_seconds, may_be_zero=False),
            inline=inline,
            memory_limit=check_count("memory_limit", memory_limit, least=1),
            rest_seconds=check_duration("rest_seconds", rest_seconds),
            stuck_seconds=min(check_duration("stuck_seconds", stuck_seconds, may_be_zero=False), _NEVER),
            budget=Budget(
                math.inf if model_budget is None else check_count("model_budget", model_budget, least=1)
            ),
        )
        self._pool = ModelPool(
            self._runtime, None if keep_alive is None else check_duration("keep_alive", keep_alive)
        )
        self._monitor = HealthMonitor(self._runtime)

    @property
    def threads(self) -> int:
        """How many workers the `cpu` device has."""
        return self._runtime.threads

    @property
    def in_flight(self) -> int:
        """How many executions have begun and not ended."""
        return sum(len(model.calls) for model in models_of(self._runtime))

    def stats(self) -> Stats:
        """Queue depths, batch sizes, latencies, fallbacks and refusals, for each model and device."""
        runtime = self._runtime
        pools = [device.pool for device in runtime.open_devices()]
        return Stats(
            models=_by_name((model.graph.name, model.usage()) for model in models_of(runtime)),
            devices=_by_name(
                (pool.name, pool.counters.usage(queued=pool.pending, running=len(pool.running)))
                for pool in pools
            ),
        )

    def health(self) -> dict[str, Health]:
        """For each device, whether it works, and if not, why. It never blocks."""
        report = self._monitor.report()
        self._monitor.probe(models_of(self._runtime), was_asked=True)
        return report

    def trace(self, path: str | os.PathLike[str]) -> AbstractAsyncContextManager[None]:
        """`async with engine.trace("trace.json"):` records a timeline that Perfetto opens.

        It shows queueing, steps, fences, retries and fallbacks of the calls that begin and end inside.
        """
        return Trace(self._runtime, path)

    def register_op(self, op_type: str, function: Callable[..., Any], *, domain: str = "") -> None:
        """Compute nodes of this type with `function(*inputs, **attributes)`, in models loaded from now on.

        It returns one value, or a tuple of them. An async function runs on the event loop that calls this.
        """
        if not (isinstance(op_type, str) and isinstance(domain, str) and callable(function)):
            raise BadDataError("register_op takes an op type, a function, and optionally domain='...'")
        home = None
        if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
            try:
                home = loops.TaskStarter()
            except RuntimeError as error:
                raise BadStateError(
                    f"register the async op {op_type!r} inside the event loop that runs it"
                ) from error
        self._runtime.custom_ops["" if domain == "ai.onnx" else domain, op_type] = CustomOp(function, home)

    async def load(
        self,
        source: ModelSource,
        *,
        devices: Iterable[str | Device] | None = None,
        fallback: bool | None = None,
        batch: bool | Batching | None = None,
        priority: Priority = Priority.MEDIUM,
        cache_dir: str | os.PathLike[str] | None = None,
        samples: Mapping[str, Any] | Table | Sequence[Mapping[str, Any] | Table] | None = None,
        name: str | None = None,
        columns: Iterable[str] | None = None,
        outputs: Sequence[str] | None = None,
        session_options: Mapping[str, Any] | None = None,
        op_libraries: Iterable[str | os.PathLike[str]] | None = None,
        lazy: bool = False,
        precision: str | Precision | None = None,
        state: Mapping[str, str] | None = None,
    ) -> CompiledModel:
        """Read a model and prepare it on this engine. See `aionn.load`."""
        check_priority(priority)
        listed = None if devices is None else _check_devices(devices)
        if listed is not None:
            # A name may be that of a device object which the engine was given.
            own = {device.name: device for device in self._candidates if isinstance(device, Device)}
            listed = [own.get(device, device) if isinstance(device, str) else device for device in listed]
        if listed == []:
            raise BadDataError(
                "devices is empty. Name at least one, or leave it out for automatic placement."
            )
        if not isinstance(fallback, bool | None):
            raise BadDataError(f"fallback must be True, False or None, not {fallback!r}")
        if not isinstance(lazy, bool):
            raise BadDataError(f"lazy must be True or False, not {lazy!r}")
        if name is not None and not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise BadDataError(f"name must be one line of text, not {name!r:.60}")
        explicit = listed is not None
        request = Request(
            source,
            listed or self._candidates,
            explicit,
            not explicit if fallback is None else fallback,
            check_batching(batch),
            check_cache_dir(cache_dir),
            samples,
            name,
            check_columns(columns),
            outputs,
            check_settings(session_options, op_libraries),
            lazy,
            check_precision(precision),
            dict(state) if isinstance(state, Mapping) else state,
        )
        loading = Loading(self._runtime, self._pool, request)
        try:
            await loops.wait(loading.result)
        except BaseException:
            loading.abandon()
            raise
        return CompiledModel(self, ModelHandle(loading.result.result(), priority))

    async def load_generator(
        self,
        source: str | os.PathLike[str],
        *,
        max_streams: int = 16,
        max_length: int | None = None,
        **options: Any,
    ) -> Generator:
        """Load a model that generates tokens on this engine. See `aionn.load_generator`."""
        return await open_generator(self._runtime, self.load, source, max_streams, max_length, options)

    async def allocate(
        self, roles: Iterable[TensorSpec], shape: Sequence[int | None] | None = None
    ) -> Memory:
        """Memory for these inputs and outputs of this engine's models, on their device if they share one.

        What `roles` and `shape` know of the shape is merged. It starts uninitialised.
        """
        runtime = self._runtime
        order = allocation.check_request(runtime, roles, shape)
        # Where a role runs is known once its model is loaded, and that must last until the memory pins it.
        pin = allocation.Pin()
        try:
            for model in order.models:
                model.pins.add(pin)
                await loops.result_of(model.loader.load())
            order = allocation.check_request(runtime, order.roles, order.shape)
            if order.explicit and len(order.devices) > 1 and order.measurements:
                # This would fail now, but a model may be about to move to the others' device.
                for measured in order.measurements:
                    await loops.wait(measured)
                order = allocation.check_request(runtime, order.roles, order.shape)
            return await loops.result_of(runtime.background.call(lambda: allocation.allocate(runtime, order)))
        finally:
            for model in order.models:
                model.pins.discard(pin)

    async def aclose(self) -> None:
        """Cancel all work, close the models and devices, and end the threads."""
        if not self._runtime.forked:
            await loops.wait_to_the_end(closing := self._runtime.close())
            closing.result()

    async def __aenter__(self) -> Self:
        self._runtime.check_usable()
        try:
            for opening in [self._runtime.open(device) for device in self._candidates]:
                await loops.result_of(opening)
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


class CompiledModel(CallableModel):
    """A loaded model. Any number of tasks, on any number of event loops, may await it at once."""

    def __init__(self, engine: Engine, handle: ModelHandle) -> None:
        super().__init__(handle)
        self._engine = engine

    @property
    def engine(self) -> Engine:
        """The engine that loaded it."""
        return self._engine

    @property
    def alive(self) -> bool:
        """Whether it is open and can serve calls.

        It is false while a device of its plan is dead, which the next call restarts. Without fallback, it is
        also false while such a device is stuck or keeps failing. Being unloaded does not count, but
        loads that keep failing do.
        """
        model = self._loaded
        if model.refusal or model.runtime.refusal:
            return False
        is_well = not is_blocked(model)
        self._engine._monitor.probe([model], was_asked=not is_well)
        devices = model.deployment.devices.values() if model.loader.is_loaded else ()
        return is_well and all(device.driver.alive for device in devices)


def _by_name(usages: Iterable[tuple[str, Usage]]) -> dict[str, Usage]:
    named: dict[str, Usage] = {}
    for name, usage in usages:
        keys = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
        named[next(key for key in keys if key not in named)] = usage
    return named


def _check_devices(devices: Any) -> list[str | Device]:
    if isinstance(devices, str | Device):
        devices = [devices]
    if not isinstance(devices, Iterable):
        raise BadDataError(f"devices must be a list of names or Device objects, not {devices!r}")
    by_name: dict[str, str | Device] = {}
    for device in devices:
        name = getattr(device, "name", None) if isinstance(device, Device) else device
        if not isinstance(name, str):
            raise BadDataError(f"a device is a name or a Device object with a `name`, not {device!r}")
        if isinstance(device, Device) and name in ("cpu", "reference", "engine"):
            raise BadDataError(f"the name {name!r} is the engine's own. Give the device another.")
        if by_name.setdefault(name, device) != device:
            raise BadDataError(f"two different devices are named {name!r}. Give each its own name.")
    return list(by_name.values())
