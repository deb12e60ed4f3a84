"""A session's arena: shrinking it, and capping it for a graph whose memory cannot be predicted.

Only the process's shared arena takes a cap, and a session keeps the one that is registered while it is built.
So each such session registers its own, and they are built one at a time.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from aionn.devices.ort_runtime import ort, run_options
from aionn.devices.ort_values import Runner
from aionn.types.errors import WorkCancelledError, over_memory_limit

_ARENA_IS_FULL = re.compile(
    r"Available memory of (?P<room>\d+) is smaller than requested bytes of (?P<size>\d+)"
)
_FIRST_REGION = 1 << 20
_MOST_BUILDS = 6
# An output is a part of the arena for as long as its caller keeps it, and keeps its region from being freed.
# So it is copied out, unless that is costly, the arena is roomy, and callers hold only a small share of it.
_ROOMY = 1 << 30
_COSTLY_COPY = 64 << 10
_LENT_SHARE = 16
_POLL_SECONDS = 0.01

_registering = threading.Lock()


def _after_fork() -> None:
    global _registering
    _registering = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def make_shrinkable(session: Any) -> None:
    """The first region of an arena is never freed, so a small request must be the one that makes it."""
    session.create_ortvalue_from_shape_and_type([1], np.uint8, "cpu")


def shrink(session: Any) -> None:
    """The runtime frees unused regions only at the end of a run, so this is one that ends at once."""
    options = run_options()
    options.terminate = True
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    with contextlib.suppress(Exception):
        # Past the wrapper, which would insist on inputs.
        session._sess.run([output.name for output in session.get_outputs()], {}, options)


def out_of_arena(value: Any, most_bytes: float) -> Any:
    """An output keeps its whole region from being freed. This is a copy, if that is small enough."""
    if isinstance(value, list):
        return [out_of_arena(item, most_bytes / len(value)) for item in value]
    is_in_arena = isinstance(value, np.ndarray) and not value.flags.owndata
    return value.copy() if is_in_arena and value.nbytes <= most_bytes else value


def capped_session(
    build: Callable[[], Any], options: Any, limit: int, weight_bytes: int, closed: Callable[[], bool]
) -> Any:
    """The session that `build` makes with `options`, with room for `limit` bytes beside its weights."""
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    # A pattern reserves the sizes of an earlier run with the same input shapes, which this one may not use.
    options.enable_mem_pattern = False
    wanted = min(limit + _lendable(limit) + _FIRST_REGION, 2**60)
    # Weights count against the cap, and only the built session shows what folding and packing made of them.
    allowance = 2 * weight_bytes
    for _ in range(_MOST_BUILDS):
        session = _build_capped(build, wanted + allowance, closed)
        room = _room_in(session) + _FIRST_REGION
        if wanted - limit // 20 <= room <= wanted + 2 * weight_bytes:
            return session
        del session
        allowance = 16 * (allowance + wanted) if room == math.inf else allowance + wanted - int(room)
    raise over_memory_limit("the model's weights grow too much while it loads", limit)


def _lendable(limit: int) -> int:
    return limit // _LENT_SHARE if limit >= _ROOMY else 0


def _build_capped(build: Callable[[], Any], cap: int, closed: Callable[[], bool]) -> Any:
    while not _registering.acquire(timeout=_POLL_SECONDS):
        if closed():
            raise WorkCancelledError("the model was closed while it loaded")
    try:
        # By default a tensor keeps up to 128 MB that it does not use.
        _register({"max_mem": cap, "max_dead_bytes_per_chunk": 4096})
        return build()
    finally:
        try:
            _register({})  # Or the process would keep the arena after its session.
        finally:
            _registering.release()


def _room_in(session: Any) -> float:
    """The arena tells it when it refuses a request. If the weights alone exceed its cap, it refuses none."""
    try:
        make_shrinkable(session)
        session.create_ortvalue_from_shape_and_type([2**62], np.uint8, "cpu")
    except Exception as error:
        if full := _ARENA_IS_FULL.search(str(error)):
            return int(full["room"])
    return math.inf


def _register(settings: Mapping[str, int]) -> None:
    host = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(host, ort.OrtArenaCfg(dict(settings)))


class CappedRunner:
    """Runs share the arena. One that finds it full is refused only after a second try, alone."""

    def __init__(self, session: Any, run: Runner, limit: int) -> None:
        self._session = session
        self._run = run
        self._limit = limit
        self._changed = threading.Condition(threading.Lock())
        self._running = 0
        self._reserved = False
        self._lent = 0
        # Finalizers take no lock, since they may interrupt its holder.
        self._returned: deque[int] = deque()

    def __call__(self, inputs: Mapping[str, Any], options: Any) -> dict[str, Any]:
        try:
            return self._with_others(inputs, options)
        except Exception as error:
            if not (full := _ARENA_IS_FULL.search(str(error))):
                raise
        try:
            if int(full["size"]) <= self._limit:
                return self._alone(inputs, options)
        except Exception as error:
            if not (full := _ARENA_IS_FULL.search(str(error))):
                raise
        finally:
            shrink(self._session)
        raise over_memory_limit(f"there is no room for a block of {int(full['size']):,} bytes", self._limit)

    def without_waiting(self, inputs: Mapping[str, Any], options: Any) -> dict[str, Any]:
        """One try, whatever else runs. An event loop may call it."""
        return {name: self._lend_or_copy(value) for name, value in self._run(inputs, options).items()}

    def _with_others(self, inputs: Mapping[str, Any], options: Any) -> dict[str, Any]:
        with self._changed:
            while self._reserved:
                self._wait(options)
            self._running += 1
        try:
            return self.without_waiting(inputs, options)
        finally:
            with self._changed:
                self._running -= 1
                if self._reserved:
                    self._changed.notify_all()

    def _alone(self, inputs: Mapping[str, Any], options: Any) -> dict[str, Any]:
        with self._changed:
            while self._reserved:
                self._wait(options)
            self._reserved = True
        try:
            with self._changed:
                while self._running:
                    self._wait(options)
            shrink(self._session)
            return self.without_waiting(inputs, options)
        finally:
            with self._changed:
                self._reserved = False
                self._changed.notify_all()

    def _wait(self, options: Any) -> None:
        if options.terminate:
            raise WorkCancelledError("the run was stopped")
        self._changed.wait(_POLL_SECONDS)

    def _lend_or_copy(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._lend_or_copy, value))
        if not isinstance(value, np.ndarray) or value.flags.owndata:
            return value
        if value.nbytes >= _COSTLY_COPY:
            with self._changed:
                while self._returned:
                    self._lent -= self._returned.popleft()
                if self._lent + value.nbytes <= _lendable(self._limit):
                    self._lent += value.nbytes
                    weakref.finalize(value, self._returned.append, value.nbytes).atexit = False
                    return value
        return value.copy()
