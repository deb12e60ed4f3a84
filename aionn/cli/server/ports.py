"""`Ports`: where the server is to listen, held from the start so that a port in use is an early error."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
from dataclasses import dataclass

import aionn
from aionn.telemetry import log


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Ports:
    """They are bound, but accept no connection: to a probe, an open port means that the models are ready."""

    def __init__(self, host: str, http: int, grpc: int | None) -> None:
        if http and http == grpc:
            raise aionn.BadDataError(f"--port and --grpc-port are both {http}. Give each its own.")
        self._held = [_bind(host, port) for port in (http, grpc) if port is not None]
        self.addresses = [Address(*held.getsockname()[:2]) for held in self._held]

    def release(self) -> None:
        """The listeners share their ports with any that let them, so look again that no other has come."""
        while self._held:
            self._held.pop().close()
        for address in self.addresses:
            _bind(address.host, address.port).close()

    def announce(self, *, is_guarded: bool) -> None:
        http, *others = self.addresses
        if not is_guarded and not (http.host.startswith("127.") or http.host == "::1"):
            log.emit(
                logging.WARNING, "serve.unguarded", advice="Other machines can connect. Set AIONN_TOKEN."
            )
        lines = [f"Serving on http://{http}", *(f"Serving gRPC on {grpc}" for grpc in others)]
        print(*lines, sep="\n", flush=True)


def _bind(host: str, port: int) -> socket.socket:
    with contextlib.ExitStack() as stack:
        try:
            family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            held = stack.enter_context(socket.socket(family))
            # An earlier server's connections may linger. On Windows this would share a live one's port.
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name != "nt")
            held.bind(address)
        except (OSError, UnicodeError) as error:
            raise aionn.BadDataError(f"cannot listen on {host!r}, port {port}: {error}") from error
        stack.pop_all()
        return held
