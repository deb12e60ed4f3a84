"""`memory_limit` for a graph whose sizes depend on values: its session gets an arena that cannot outgrow it.

Only the process's shared arena takes a cap, and a session keeps the one that is registered while it is built.
So each such session registers its own, and they are built one at a time.
"""

from __future__ import annotations

import contextlib
import os
import re
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from aionn.devices.ort_runtime import QUIET, ort
from aionn.devices.ort_values import Runner
from aionn.errors import WorkCancelledError, over_memory_limit

_ARENA_IS_FULL = re.compile(r"Available memory of \d+ is smaller than requested bytes of (\d+)")
_FIRST_REGION = 1 << 20
# An output is a part of the arena for as long as its caller keeps it. So it is copied out, unless that is
# costly and callers hold no more than this share of the limit.
_COSTLY_COPY = 64 << 10
_LENT_SHARE = 16
_POLL_SECONDS = 0.01

_registering = threading.Lock()


def _after_fork() -> None:
    global _registering
    _registering = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def capped_arena(options: Any, limit: int, weight_bytes: int, closed: Callable[[], bool]) -> Iterator[None]:
    """The session that is built with `options` in here gets the arena."""
    options.add_session_config_entry("session.use_env_allocators", "1")
    # Weights then take their exact size. They count against the cap, and twice while they are being packed.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    cap = limit + limit // _LENT_SHARE + 2 * weight_bytes + _FIRST_REGION
    while not _registering.acquire(timeout=_POLL_SECONDS):
        if closed():
            raise WorkCancelledError("the model was closed while it loaded")
    try:
        _register({"max_mem": min(cap, 2**62)})
        yield
    finally:
        try:
            _register({})  # Or the process would keep the arena after its session.
        finally:
            _registering.release()


def _register(settings: Mapping[str, int]) -> None:
    host = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(host, ort.OrtArenaCfg(dict(settings)))


class CappedRunner:
    """Runs share the arena. One that finds it full is refused only after a second try, alone."""

    def __init__(self, run: Runner, limit: int) -> None:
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
            if int(full[1]) <= self._limit:
                return self._alone(inputs, options)
        except Exception as error:
            if not (full := _ARENA_IS_FULL.search(str(error))):
                raise
        finally:
            self._shrink(inputs)
        raise over_memory_limit(f"there is no room for a block of {int(full[1]):,} bytes", self._limit)

    def _with_others(self, inputs: Mapping[str, Any], options: Any) -> dict[str, Any]:
        with self._changed:
            while self._reserved:
                self._wait(options)
            self._running += 1
        try:
            outputs = self._run(inputs, options)
            return {name: self._lend_or_copy(value) for name, value in outputs.items()}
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
            self._shrink(inputs)
            return {name: self._lend_or_copy(value) for name, value in self._run(inputs, options).items()}
        finally:
            with self._changed:
                self._reserved = False
                self._changed.notify_all()

    def _wait(self, options: Any) -> None:
        if options.terminate:
            raise WorkCancelledError("the run was stopped")
        self._changed.wait(_POLL_SECONDS)

    def _shrink(self, inputs: Mapping[str, Any]) -> None:
        """The runtime frees unused regions only at the end of a run, so this is one that ends at once."""
        options = ort.RunOptions()
        options.log_severity_level, options.terminate = QUIET, True
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        with contextlib.suppress(Exception):
            self._run(inputs, options)

    def _lend_or_copy(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._lend_or_copy, value))
        if not isinstance(value, np.ndarray) or value.flags.owndata:
            return value
        if value.nbytes >= _COSTLY_COPY:
            with self._changed:
                while self._returned:
                    self._lent -= self._returned.popleft()
                if self._lent + value.nbytes <= self._limit // _LENT_SHARE:
                    self._lent += value.nbytes
                    weakref.finalize(value, self._returned.append, value.nbytes).atexit = False
                    return value
        return value.copy()
