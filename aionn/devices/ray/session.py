"""Joining a Ray session, and never starting one.

Ray starts a cluster by itself when almost any of its functions is called without a session. So each call
into Ray is made inside a `Session`, which looks first, and holds off `ray.shutdown()` until the call returns.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import logging
import os
import socket
import sys
import threading
import urllib.parse
from collections.abc import Iterator
from typing import Any

from aionn.types.errors import (
    AionnError,
    DeadObjectError,
    OutOfMemoryError,
    UnavailableDeviceError,
    as_aionn_error,
)

_HOW_TO_START = (
    "aionn starts none. Call ray.init() before you load a model, or run `ray start --head` and set "
    "RAY_ADDRESS=auto."
)
_CONNECT_SECONDS = 5.0
_KNOWN_RAY = "2.61"

_joining = threading.Lock()
_joined_by: set[int] = set()


class Session:
    """The Ray session that a pool lives in. Once that has ended, a later `ray.init()` does not revive it."""

    def __init__(self, ray: Any) -> None:
        self.ray = ray
        self._pid = os.getpid()
        # Ray has no public way to tell one session from the next, or to make a shutdown wait.
        try:
            self._worker = ray._private.worker.global_worker
            self._node = self._worker.node
            self._no_shutdown = ray._private.worker._connect_or_shutdown_lock
        except AttributeError as error:
            raise UnavailableDeviceError(
                f"aionn cannot keep Ray {ray.__version__} from starting a cluster after ray.shutdown(): "
                f"{error}. Run: pip install 'ray=={_KNOWN_RAY}.*'"
            ) from error

    @property
    def ended(self) -> bool:
        return (
            os.getpid() != self._pid or self._worker.node is not self._node or not self.ray.is_initialized()
        )

    def __enter__(self) -> Any:
        if os.getpid() == self._pid:  # A fork may have left the lock held.
            self._no_shutdown.acquire()
            if not self.ended:
                return self.ray
            self._no_shutdown.release()
        raise DeadObjectError("the Ray session has ended. Close an engine before ray.shutdown().")

    def __exit__(self, *_: object) -> None:
        self._no_shutdown.release()

    @contextlib.contextmanager
    def letting_go(self) -> Iterator[None]:
        """Around dropping an `ObjectRef`, for which Ray ends the process if it is half shut down."""
        with self._no_shutdown if os.getpid() == self._pid else contextlib.nullcontext():
            yield

    def translated(self, error: BaseException, doing: str) -> AionnError:
        kinds = self.ray.exceptions
        if not isinstance(error, kinds.ObjectStoreFullError | kinds.OutOfDiskError):
            return as_aionn_error(error, doing)
        full = OutOfMemoryError(f"{doing} failed: Ray's object store has no room")
        full.__cause__ = error
        return full


def describe() -> str:
    """The session that a device would join, without importing Ray. Raises if there is none."""
    if importlib.util.find_spec("ray") is None:
        raise UnavailableDeviceError("Ray is not installed. Run: pip install 'aionn[ray]'")
    where = "in this program's session" if _is_joined() else f"at RAY_ADDRESS={_address()}"
    return f"Ray {importlib.metadata.version('ray')} {where}"


def join() -> Session:
    """A session that is joined here lasts as long as the process, since the program may come to use it."""
    if _joined_by - {os.getpid()}:
        raise UnavailableDeviceError(
            "Ray was in use before this process forked, and its threads do not survive a fork. "
            "Start children with the 'spawn' method."
        )
    with _joining:
        describe()
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        import ray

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
        _joined_by.add(os.getpid())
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
