"""Signals as file descriptors, in both directions."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import socket
import sys
import threading
from collections import deque

from aionn.errors import BadDataError, DeadObjectError
from aionn.signals import Signal


class Readable:
    """A descriptor that is readable from `set` on. It closes when it is collected."""

    def __init__(self) -> None:
        if sys.platform == "linux":
            counter = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK | os.EFD_SEMAPHORE)
            self._file = open(counter, "r+b", buffering=0)  # noqa: SIM115
            # Each read takes one off, so it stays readable for every reader.
            self.set = functools.partial(self._file.write, (2**62).to_bytes(8, sys.byteorder))
        else:
            self._file, writer = socket.socketpair()
            self._writer = writer
            self.set = functools.partial(writer.shutdown, socket.SHUT_WR)

    def fileno(self) -> int:
        return self._file.fileno()

    def __del__(self) -> None:
        for name in ("_file", "_writer"):
            if hasattr(self, name):
                getattr(self, name).close()


def watch(descriptor: int) -> Signal[None]:
    """A signal that settles when a duplicate of `descriptor` is readable. Settling it ends the watch."""
    try:
        duplicate = socket.dup(descriptor) if sys.platform == "win32" else os.dup(descriptor)
    except (OSError, TypeError, OverflowError) as error:
        raise BadDataError(f"{descriptor!r} is not an open file descriptor: {error}") from error
    signal: Signal[None] = Signal()
    _watcher(os.getpid()).add(duplicate, signal)
    return signal


class _Watcher:
    """One thread for all descriptors, which lives while there are any."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._new: deque[tuple[int, Signal[None]]] = deque()
        self._bell: socket.socket | None = None

    def add(self, descriptor: int, signal: Signal[None]) -> None:
        with self._lock:
            self._new.append((descriptor, signal))
            if self._bell is None:
                ear, self._bell = socket.socketpair()
                self._bell.setblocking(False)
                threading.Thread(target=self._serve, args=(ear,), name="aionn-fds", daemon=True).start()
        self._ring()

    def _ring(self) -> None:
        # No lock, because a finalizer may call this. A full or closed socket needs no ringing.
        if (bell := self._bell) is not None:
            with contextlib.suppress(OSError):
                bell.send(b"\0")

    def _serve(self, ear: socket.socket) -> None:
        watched: dict[int, Signal[None]] = {}
        while True:
            while self._new:
                descriptor, signal = self._new.popleft()
                watched[descriptor] = signal
                signal.when_done(self._ring)
            for descriptor in [descriptor for descriptor, signal in watched.items() if signal.done]:
                del watched[descriptor]
                (socket.close if sys.platform == "win32" else os.close)(descriptor)
            with self._lock:
                if not watched and not self._new and self._bell is not None:
                    self._bell.close()
                    self._bell = None
                    ear.close()
                    return
            for descriptor, readable in _wait([ear.fileno(), *watched]):
                if descriptor == ear.fileno():
                    ear.recv(4096)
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
