"""Joining a Ray session, and never starting one.

Ray starts a cluster by itself when almost any of its functions is called without a session. So each call
into Ray is made inside a `Session`, which looks first.
"""

from __future__ import annotations

import atexit
import functools
import importlib.metadata
import importlib.util
import logging
import os
import socket
import sys
import threading
import time
import urllib.parse
from typing import Any

from aionn.errors import DeadObjectError, UnavailableDeviceError

_HOW_TO_START = (
    "aionn starts none. Call ray.init() before you load a model, or run `ray start --head` and set "
    "RAY_ADDRESS=auto."
)
_CONNECT_SECONDS = 5.0
_EXIT_SECONDS = 1.0

_joining = threading.Lock()
_exiting = threading.Event()
# One entry for each call into Ray that is in progress.
_inside: list[None] = []


class Session:
    """The Ray session that a pool lives in. Once that has been seen to end, it has ended for good."""

    def __init__(self, ray: Any) -> None:
        self.ray = ray
        self._pid = os.getpid()
        self._ended = False

    @property
    def ended(self) -> bool:
        if _exiting.is_set() or os.getpid() != self._pid or not self.ray.is_initialized():
            self._ended = True
        return self._ended

    def __enter__(self) -> Any:
        # Listed first and checked second, while exit does the reverse: one of the two sees the other.
        _inside.append(None)
        if self.ended:
            _inside.pop()
            raise DeadObjectError("the Ray session has ended. Close an engine before ray.shutdown().")
        return self.ray

    def __exit__(self, *_: object) -> None:
        _inside.pop()


def describe() -> str:
    """The session that a device would join, without importing Ray. Raises if there is none."""
    if importlib.util.find_spec("ray") is None:
        raise UnavailableDeviceError("Ray is not installed. Run: pip install 'aionn[ray]'")
    where = "in this program's session" if _is_joined() else f"at RAY_ADDRESS={_address()}"
    return f"Ray {importlib.metadata.version('ray')} {where}"


def join() -> Session:
    """A session that is joined here lasts as long as the process, since the program may come to use it."""
    with _joining:
        describe()
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        import ray

        _leave_before_ray()
        if not ray.is_initialized():
            address = _address()
            try:
                _knock(address)
                ray.init(address=address, logging_level=logging.ERROR, ignore_reinit_error=True)
            except Exception as error:
                raise UnavailableDeviceError(
                    f"cannot join a Ray cluster at RAY_ADDRESS={address}: {error}. Start one with "
                    "`ray start --head`, and run this program on one of its nodes."
                ) from error
        return Session(ray)


def _is_joined() -> bool:
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    return is_initialized is not None and is_initialized()


def _address() -> str:
    address = os.environ.get("RAY_ADDRESS", "").strip()
    if not address:
        raise UnavailableDeviceError(f"there is no Ray session and no RAY_ADDRESS, and {_HOW_TO_START}")
    if address == "local" or address.startswith("local://"):
        raise UnavailableDeviceError(f"RAY_ADDRESS={address} asks for a new cluster, but {_HOW_TO_START}")
    return address


def _knock(address: str) -> None:
    """Ray would try a dead address for minutes."""
    if address != "auto":
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        if parts.hostname and parts.port:
            socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()


@functools.cache
def _leave_before_ray() -> None:
    """Registered after Ray's own exit handler, and so run before it: a call during that one may abort."""

    @atexit.register
    def leave() -> None:
        _exiting.set()
        deadline = time.monotonic() + _EXIT_SECONDS
        while _inside and time.monotonic() < deadline:
            time.sleep(0.005)
