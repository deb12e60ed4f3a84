"""Our threads, and the two moments that they do not survive: fork and exit."""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

from aionn.types.errors import BadStateError, WorkCancelledError, as_shortage

# How long exit waits for a driver that may never return.
_EXIT_GRACE = 1.0
# And for a runtime that is loading a model or computing, in case its device hangs.
_LONGEST_NATIVE_CALL = 60.0


class ThreadOwner(Protocol):
    def after_fork(self) -> None:
        """Called in the child, where none of the owner's threads exist and its locks may be held."""

    def before_exit(self) -> Callable[[float], object] | None:
        """Tell all work to stop. It may return a function that waits for that, for so many seconds."""


_owners: weakref.WeakValueDictionary[int, ThreadOwner] = weakref.WeakValueDictionary()


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    """What it raises when no thread can be had is a `RuntimeError` too."""
    # An empty context: the thread outlives the call that happened to start it.
    thread = threading.Thread(target=contextvars.Context().run, args=(target,), name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise as_shortage(error, "starting a thread") or BadStateError(str(error)) from error
    return thread


def scratch_prefix(pid: int) -> str:
    """Temporary folders carry their process's id, so that its parent can clean up after a crash."""
    return f"aionn-{pid}-"


_exiting = threading.Event()
# Each is held for as long as its call lasts.
_native_calls: set[threading.Lock] = set()


class _ThisThread(threading.local):
    on_native_call: Callable[[], object] | None = None


_this_thread = _ThisThread()


@contextlib.contextmanager
def noting_native_calls(callback: Callable[[], object]) -> Iterator[None]:
    """Call `callback` whenever this thread enters `native_call`, and is about to let go of the GIL."""
    _this_thread.on_native_call = callback
    try:
        yield
    finally:
        _this_thread.on_native_call = None


@contextlib.contextmanager
def native_call() -> Iterator[None]:
    """Around C++ that lets go of the GIL, and always ends. Exit waits for it, and lets none begin."""
    lasts = threading.Lock()
    with lasts:
        # Register before checking `_exiting`. Exit sets that before it reads these, so one sees the other.
        _native_calls.add(lasts)
        try:
            if _exiting.is_set():
                raise WorkCancelledError("the interpreter is exiting")
            if _this_thread.on_native_call is not None:
                _this_thread.on_native_call()
            yield
        finally:
            _native_calls.discard(lasts)


def watch(owner: ThreadOwner) -> None:
    _owners[id(owner)] = owner


def _watched() -> list[ThreadOwner]:
    # Unlike iteration, `valuerefs` is safe while another thread adds one.
    return [owner for reference in _owners.valuerefs() if (owner := reference()) is not None]


def _after_fork() -> None:
    for owner in _watched():
        # Never free it in the child: deleting a session joins threads that only the parent has.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
        owner.after_fork()
    _owners.clear()
    _native_calls.clear()


@atexit.register
def _before_exit() -> None:
    _exiting.set()
    # A daemon thread that comes back from native code during finalization aborts the process.
    waits = [owner.before_exit() for owner in _watched()]
    deadline = time.monotonic() + _EXIT_GRACE
    for wait in filter(None, waits):
        wait(max(0.0, deadline - time.monotonic()))
    for lasts in _native_calls.copy():
        if lasts.acquire(timeout=_LONGEST_NATIVE_CALL):
            lasts.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
