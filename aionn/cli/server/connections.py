"""Keeping room for new clients among the connections, which granian and grpcio can only count.

Both stop accepting when they are full, so silent clients could keep out all others, probes included. On Linux
a thread therefore looks at this process's own sockets, and shuts down the idlest when few places are left.
"""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import stat
import struct
import sys
import threading
from collections.abc import Collection, Iterator

from aionn.serve.core.admission import Load
from aionn.telemetry import log

_ROUND_SECONDS = 0.25
_CROWDED_SHARE = 0.9
_KEPT_SHARE = 0.75
# A client that has been silent for less may be in the middle of a request's head.
_LEAST_IDLE_MILLISECONDS = 250
# For models, their files and child processes.
_SPARE_DESCRIPTORS = 512
# Of Linux's struct tcp_info: the milliseconds since data was last sent, and last received.
_LAST_DATA = struct.Struct("44xI4xI")


def allow_connections(wanted: int, ports: int) -> int:
    """Raise the limit on descriptors as far as need be and allowed. Gives the connections for each port."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted * ports + _SPARE_DESCRIPTORS
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    with contextlib.suppress(ValueError, OSError):
        raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return max(1, (soft - min(_SPARE_DESCRIPTORS, soft // 3)) // ports)


@contextlib.contextmanager
def evicting_idle_connections(ports: Collection[int], most: int, load: Load) -> Iterator[None]:
    """For ports that are listening, with `most` connections each."""
    stopped = threading.Event()

    def keep_room() -> None:
        while not stopped.wait(_ROUND_SECONDS):
            with contextlib.suppress(OSError):  # There is no descriptor to look with just now.
                if len(os.listdir("/proc/self/fd")) >= _CROWDED_SHARE * most:
                    _evict(ports, most, load)

    if sys.platform == "linux":
        # The kernel then drops a client that takes nothing of an answer. Connections inherit it.
        milliseconds = min(round(1000 * load.limits.transfer_seconds), 2**31 - 1)
        for _, own in _sockets_on(ports):
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        threading.Thread(target=keep_room, name="aionn-connections", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def _evict(ports: Collection[int], most: int, load: Load) -> None:
    busy = {int(ticket.port) for ticket in load.tickets.copy()}
    idle_times: dict[int, list[int]] = {port: [] for port in ports}
    for port, own in _sockets_on(ports):
        idle_times[port].append(_idle_milliseconds(own, busy))
    longest_kept = {
        port: max(_LEAST_IDLE_MILLISECONDS, sorted(times)[int(_KEPT_SHARE * len(times))])
        for port, times in idle_times.items()
        if len(times) >= _CROWDED_SHARE * most
    }
    closed = 0
    for port, own in _sockets_on(longest_kept) if longest_kept else ():
        if _idle_milliseconds(own, busy) >= longest_kept[port]:
            with contextlib.suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)
                closed += 1
    if closed:
        log.emit(logging.WARNING, "serve.connections_evicted", count=closed, limit=most)


def _sockets_on(ports: Collection[int]) -> Iterator[tuple[int, socket.socket]]:
    """Each as a duplicate, which stays the same socket even if its owner closes it and reuses the number."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            own = socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM)
        except OSError:
            continue
        with own:
            try:
                is_tcp = own.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP
                port = own.getsockname()[1] if is_tcp else 0
            except OSError:
                continue
            if port in ports:
                yield port, own


def _idle_milliseconds(own: socket.socket, busy: Collection[int]) -> int:
    """0 for a listener, and for a connection whose request is in progress."""
    try:
        if own.getpeername()[1] in busy:
            return 0
        return int(
            min(_LAST_DATA.unpack(own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA.size)))
        )
    except OSError:
        return 0
