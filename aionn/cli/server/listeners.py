"""The servers that speak HTTP and gRPC for a process."""

from __future__ import annotations

import asyncio
import os

from granian.constants import HTTPModes, Interfaces
from granian.http import HTTP1Settings
from granian.server.embed import Server as Granian

import aionn
from aionn.cli.server.ports import Address
from aionn.serve import App
from aionn.serve.core.server import Server

_HEADER_BYTES = 64 * 1024
# Longer than the idle time of common proxies, so that they close first and lose no request.
_IDLE_MILLISECONDS = 75_000
_HANDSHAKE_MILLISECONDS = 10_000
_BACKLOG = 2048
_START_SECONDS = 10


class HttpListener:
    def __init__(self, server: Server, address: Address, connections: int) -> None:
        self._address = address
        self._granian = Granian(
            App(server),
            address=address.host,
            port=address.port,
            interface=Interfaces.ASGINL,
            # It then ignores an offer to upgrade, and takes a connection's requests one at a time.
            http=HTTPModes.http1,
            websockets=False,
            backlog=_BACKLOG,
            backpressure=connections,
            http1_settings=HTTP1Settings(
                header_read_timeout=_IDLE_MILLISECONDS, max_buffer_size=_HEADER_BYTES
            ),
            log_enabled=False,
        )

    async def start(self) -> None:
        self._serving = asyncio.create_task(self._granian.serve())
        # granian does not tell when it listens.
        for _ in range(100 * _START_SECONDS):
            await asyncio.sleep(0.01)
            if self._serving.done():
                break
            try:
                _, writer = await asyncio.open_connection(_own(self._address.host), self._address.port)
            except OSError:
                continue
            return writer.close()
        raise aionn.BadDataError(f"cannot listen on {self._address}")

    async def stop(self) -> None:
        """Close the port, and return once the last connection has been answered."""
        self._granian.stop()  # type: ignore[no-untyped-call]
        await self._serving


def _own(host: str) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


class GrpcListener:
    def __init__(self, server: Server, address: Address, connections: int, *, is_shared: bool) -> None:
        # Its handlers would run for each isolated child, which never uses it.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        import grpc

        from aionn.serve.grpc.service import Service

        self._address = address
        options = {
            "grpc.max_receive_message_length": min(server.limits.body_bytes, 2**31 - 1),
            "grpc.max_send_message_length": -1,
            "grpc.so_reuseport": int(is_shared),
            "grpc.max_allowed_incoming_connections": connections,
            "grpc.server_handshake_timeout_ms": _HANDSHAKE_MILLISECONDS,
        }
        self._grpc = grpc.aio.server(
            handlers=[Service(server).handler()],
            options=list(options.items()),
        )

    async def start(self) -> None:
        try:
            self._grpc.add_insecure_port(str(self._address))
        except RuntimeError as error:
            raise aionn.BadDataError(f"cannot listen on {self._address}: {error}") from error
        await self._grpc.start()

    async def stop(self) -> None:
        """Close the port, and return once the last call has ended."""
        await self._grpc.stop(grace=86_400)

    async def abort(self) -> None:
        await self._grpc.stop(grace=None)
