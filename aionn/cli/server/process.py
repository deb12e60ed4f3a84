"""A server process: uvicorn, the app, and the signals."""

from __future__ import annotations

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import uvicorn

import aionn
from aionn.cli.server.protocol import Protocol
from aionn.cli.server.repository import LoadOptions, Repository
from aionn.serve import Limits, create_app
from aionn.telemetry import log

# Longer than the idle time of common proxies, so that they close first and lose no request.
_KEEP_ALIVE_SECONDS = 75


@dataclass(frozen=True, kw_only=True)
class Settings:
    models: Sequence[str]
    host: str
    port: int
    token: str | None
    engine: Mapping[str, Any]
    loading: LoadOptions
    limits: Limits
    timeout: float | None
    drain_seconds: int


def run(settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    loop_factory = uvicorn.Config("", log_config=None).get_loop_factory()
    # Bound first, so that a port in use is an error before any model has loaded.
    with _bind(settings.host, settings.port) as listener, asyncio.Runner(loop_factory=loop_factory) as runner:
        runner.run(_serve(settings, listener))


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        raise aionn.BadDataError(f"cannot listen on {host!r}, port {port}: {error}") from error


async def _serve(settings: Settings, listener: socket.socket) -> None:
    async with aionn.Engine(**settings.engine) as engine:
        repository = Repository(settings.models, engine, settings.loading)

        async def reload(name: str) -> None:
            await repository.reload(app, name)

        app = create_app(
            {}, token=settings.token, limits=settings.limits, timeout=settings.timeout, reload=reload
        )
        hung_up = asyncio.Event()
        if hasattr(signal, "SIGHUP"):
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hung_up.set)

        async def reload_on_hangup() -> None:
            while await hung_up.wait():
                hung_up.clear()
                await repository.reload_all(app)

        await repository.start(app)
        server = uvicorn.Server(
            uvicorn.Config(
                app,
                http=Protocol,
                ws="none",
                lifespan="off",
                log_config=None,
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=settings.drain_seconds,
            )
        )
        # uvicorn raises the signal again once it has drained, which by default would skip closing the engine.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        # A full collection of all that was imported would stall the loop for tens of milliseconds.
        gc.collect()
        gc.freeze()
        _announce(listener, guarded=settings.token is not None)
        reloader = asyncio.create_task(reload_on_hangup())
        try:
            await server.serve([listener])
        finally:
            reloader.cancel()


def _announce(listener: socket.socket, *, guarded: bool) -> None:
    host, port = listener.getsockname()[:2]
    if not guarded and not (host.startswith("127.") or host == "::1"):
        log.emit(logging.WARNING, "serve.unguarded", advice="Other machines can connect. Set AIONN_TOKEN.")
    print(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
