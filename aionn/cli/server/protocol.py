"""uvicorn's HTTP/1.1 protocol, with a limit on headers and one system call for a small answer."""

from __future__ import annotations

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_HEADER_BYTES = 64 * 1024


class Protocol(HttpToolsProtocol):
    _unparsed = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._joining = _Joining(transport)
        self.transport = cast("asyncio.Transport", self._joining)

    def data_received(self, data: bytes) -> None:
        # The parser keeps a URL, headers and trailers of any length, so count what yields no body.
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > _HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are over the limit of {_HEADER_BYTES} bytes.")

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._joining.flush()  # The answer to HEAD has no body.
        super().on_response_complete()


class _Joining:
    """Holds back the head of an answer, which uvicorn writes by itself, until the body is there."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._held = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._held:
            data, self._held = self._held + data, b""
        elif data.startswith(b"HTTP/1.1 200 "):
            self._held = data
            return
        self._transport.write(data)

    def flush(self) -> None:
        if self._held:
            self.write(b"")

    def close(self) -> None:
        if not self.is_closing():
            self.flush()
        self._transport.close()
