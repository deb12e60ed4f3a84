"""Signals as file descriptors, in both directions."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import socket
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from aionn.concurrency.process import start_thread
from aionn.concurrency.signals import Signal
from aionn.types.errors import BadDataError, DeadObjectError, ResourceExhaustedError


class _Bell:
    """A socket that `ring` makes readable.

    Only collection closes it, or a thread that is about to ring might write to a reused descriptor.
    """

    _ends: tuple[socket.socket, ...] = ()

    def __init__(self) -> None:
        self._ends = self.ear, self._mouth = socket.socketpair()
        self._mouth.setblocking(False)

    def ring(self) -> None:
        with contextlib.suppress(OSError):  # A full socket needs no ringing.
            self._mouth.send(b"\0")

    def __del__(self) -> None:
        for end in self._ends:
            end.close()


class Readable:
    """A descriptor that is readable from `set` on. It closes when it is collected."""

    def __init__(self) -> None:
        with _within_limits():
            if sys.platform == "linux":
                self._descriptor = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK | os.EFD_SEMAPHORE)
                weakref.finalize(self, os.close, self._descriptor).atexit = False
            else:
                self._bell = _Bell()
                self._descriptor = self._bell.ear.fileno()

    def set(self) -> None:
        if sys.platform == "linux":
            # Each read takes one off, so it stays readable for every reader.
            os.eventfd_write(self._descriptor, 2**62)
        else:
            self._bell.ring()

    def fileno(self) -> int:
        return self._descriptor


def watch(source: Any) -> Signal[None]:
    """A signal that settles when a duplicate of a descriptor is readable. Settling it ends the watch."""
    signal: Signal[None] = Signal()
    duplicate = _duplicate(source)
    try:
        with _within_limits():
            _watcher(os.getpid()).add(duplicate, signal)
    except ResourceExhaustedError:
        _close(duplicate)
        raise
    return signal


def _duplicate(source: Any) -> int:
    try:
        descriptor = source.fileno() if hasattr(source, "fileno") else source
        if isinstance(descriptor, bool):
            raise TypeError("it is a bool")
        if sys.platform == "win32":
            return socket.dup(descriptor)
        import fcntl

        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:
            raise ValueError("it is write-only, like the writing end of a pipe")
        with _within_limits():
            return os.dup(descriptor)
    except (OSError, TypeError, ValueError, OverflowError) as error:
        raise BadDataError(f"{source!r:.80} is not a file descriptor that can be read: {error}") from error


def _close(descriptor: int) -> None:
    (socket.close if sys.platform == "win32" else os.close)(descriptor)


@contextlib.contextmanager
def _within_limits() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise ResourceExhaustedError(f"the process is out of file descriptors or threads: {error}") from error


class _Watcher:
    """One thread for all descriptors, which lives while there are any."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._new: list[tuple[int, Signal[None]]] = []
        self._bell: _Bell | None = None

    def add(self, descriptor: int, signal: Signal[None]) -> None:
        with self._lock:
            if self._bell is None:
                bell = _Bell()
                start_thread("aionn-fds", lambda: self._serve(bell))
                self._bell = bell
            self._new.append((descriptor, signal))
            self._bell.ring()

    def _serve(self, bell: _Bell) -> None:
        watched: dict[int, Signal[None]] = {}
        while True:
            for descriptor in [descriptor for descriptor, signal in watched.items() if signal.done]:
                del watched[descriptor]
                _close(descriptor)
            with self._lock:
                new, self._new = self._new, []
                if not watched and not new:
                    self._bell = None
                    return
            for descriptor, signal in new:
                watched[descriptor] = signal
                signal.when_done(bell.ring)
            for descriptor, readable in _wait([bell.ear.fileno(), *watched]):
                if descriptor not in watched:
                    bell.ear.recv(4096)
                else:
                    # A producer that died must not look like one that delivered.
                    gone = DeadObjectError("the descriptor's writer closed it without writing")
                    watched[descriptor].settle(error=None if readable else gone)


@functools.cache
def _watcher(_process: int) -> _Watcher:
    return _Watcher()


def _wait(descriptors: list[int]) -> list[tuple[int, bool]]:
    if not hasattr(select, "poll"):
        return [(descriptor, True) for descriptor in select.select(descriptors, [], [])[0]]
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [(descriptor, bool(flags & select.POLLIN)) for descriptor, flags in poller.poll()]
