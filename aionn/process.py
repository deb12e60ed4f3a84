"""What the host process offers, and the two moments that threads do not survive: fork and exit."""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import ctypes
import functools
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from aionn.errors import WorkCancelledError

# How long exit waits for a driver that may never return.
_EXIT_GRACE = 1.0


class ThreadOwner(Protocol):
    def after_fork(self) -> None:
        """Called in the child, where none of the owner's threads exist and its locks may be held."""

    def before_exit(self) -> Callable[[float], object] | None:
        """Tell all work to stop. It may return a function that waits for that, for so many seconds."""


_owners: weakref.WeakValueDictionary[int, ThreadOwner] = weakref.WeakValueDictionary()


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    # An empty context: the thread outlives the call that happened to start it.
    thread = threading.Thread(target=contextvars.Context().run, args=(target,), name=name, daemon=True)
    thread.start()
    return thread


def scratch_prefix(pid: int) -> str:
    """Temporary folders carry their process's id, so that its parent can clean up after a crash."""
    return f"aionn-{pid}-"


_exiting = threading.Event()
# Each is held for as long as its call lasts.
_native_calls: set[threading.Lock] = set()


@contextlib.contextmanager
def native_call() -> Iterator[None]:
    """Around C++ that lets go of the GIL, and always ends. Exit waits for it, and lets none begin."""
    lasts = threading.Lock()
    with lasts:
        # Listed first and checked second, while exit does the reverse: one of the two sees the other.
        _native_calls.add(lasts)
        try:
            if _exiting.is_set():
                raise WorkCancelledError("the interpreter is exiting")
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
        with lasts:
            pass


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may use, by its CPU affinity and the quotas of its cgroups."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_cpu_quotas(root)])


@functools.cache
def _cpu_quotas(root: Path) -> list[int]:
    limits = [
        _numbers(folder / "cpu.max")
        or _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        for folder in _cgroup_folders(root, "cpu")
    ]
    return [math.ceil(limit[0] / limit[1]) for limit in limits if len(limit) == 2 and min(limit) > 0]


@functools.cache
def usable_memory(root: Path = Path("/")) -> int:
    """The bytes of memory that this process may use, or 8 GiB where the system does not say."""
    try:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        total = 8 << 30
    for folder in _cgroup_folders(root, "memory"):
        total = min([total, *_numbers(folder / "memory.max"), *_numbers(folder / "memory.limit_in_bytes")])
    return total


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it, in either version of the hierarchy."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            for level in (path, *path.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _numbers(file: Path) -> list[int]:
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):  # No such file, or "max".
        return []


def return_free_memory() -> None:
    """Hand freed heap pages back to the system, which glibc does not do by itself."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(0)


# Read now, because engines are made on the event loop, where no file should be opened.
usable_cores()
usable_memory()
