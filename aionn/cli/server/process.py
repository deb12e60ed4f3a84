"""A process that serves: its engine, its models, its listeners and its signals."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import importlib
import logging
import signal
import sys
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol

import aionn
from aionn.cli.server.connections import allow_connections, evicting_idle_connections
from aionn.cli.server.listeners import GrpcListener, HttpListener
from aionn.cli.server.ports import Address, Ports
from aionn.cli.server.settings import Settings
from aionn.serve.core.repository import Repository
from aionn.serve.core.server import Server

# After `--drain`, for the refusals to reach their clients.
_LAST_ANSWERS_SECONDS = 2
# Requests in progress hold thousands of objects, which Python's default would look through again and again.
_YOUNG_OBJECTS = 10_000


class Owner(Protocol):
    """What holds the ports until the process is ready for them."""

    async def loaded(self, server: Server) -> None:
        """Returns when the process may listen."""

    def listening(self, stop: Callable[[], object]) -> None: ...


class _Alone:
    def __init__(self, ports: Ports, *, is_guarded: bool) -> None:
        self._ports, self._is_guarded = ports, is_guarded

    async def loaded(self, server: Server) -> None:
        self._ports.release()

    def listening(self, stop: Callable[[], object]) -> None:
        self._ports.announce(is_guarded=self._is_guarded)


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("aionn").setLevel(logging.INFO)


def run_loop(main: Coroutine[Any, Any, None]) -> None:
    factory = None if sys.platform == "win32" else importlib.import_module("uvloop").new_event_loop
    with asyncio.Runner(loop_factory=factory) as runner:
        runner.run(main)


def run_alone(settings: Settings, ports: Ports) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    run_loop(serve(settings, ports.addresses, _Alone(ports, is_guarded=settings.token is not None)))


async def serve(settings: Settings, addresses: Sequence[Address], owner: Owner) -> None:
    server = Server(settings.limits, settings.token, settings.timeout, access_log=settings.access_log)
    most = allow_connections(settings.max_connections, len(addresses))
    http = HttpListener(server, addresses[0], most)
    grpc = [GrpcListener(server, each, most, is_shared=settings.workers > 1) for each in addresses[1:]]
    listeners: list[HttpListener | GrpcListener] = [http, *grpc]
    stop, hung_up = asyncio.Event(), asyncio.Event()
    _on_signal("SIGHUP", hung_up.set)
    async with aionn.Engine(**settings.engine) as engine:
        repository = Repository(settings.models, engine, settings.loading, server)
        await repository.start()
        # A full collection of all that was imported would stall the loop for tens of milliseconds.
        gc.collect()
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        await owner.loaded(server)
        _on_signal("SIGTERM", stop.set)
        for listener in listeners:
            await listener.start()
        reloader = asyncio.create_task(_reload_on(hung_up, repository))
        try:
            with evicting_idle_connections([each.port for each in addresses], most, server.load):
                owner.listening(stop.set)
                await stop.wait()
        finally:  # Ctrl-C comes as a cancellation, and a second one ends the wait.
            reloader.cancel()
            stopping = [asyncio.create_task(listener.stop()) for listener in listeners]
            await asyncio.wait(stopping, timeout=settings.drain_seconds)
            server.close()
            await engine.aclose()
            await asyncio.wait(stopping, timeout=_LAST_ANSWERS_SECONDS)
            for each in grpc:
                await each.abort()


def _on_signal(name: str, callback: Callable[[], object]) -> None:
    with contextlib.suppress(AttributeError, NotImplementedError):  # Windows has only Ctrl-C.
        asyncio.get_running_loop().add_signal_handler(getattr(signal, name), callback)


async def _reload_on(hung_up: asyncio.Event, repository: Repository) -> None:
    while await hung_up.wait():
        hung_up.clear()
        await repository.reload_all()
