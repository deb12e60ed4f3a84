"""The inference route, on bare ASGI: a framework's request and response cost more than a small model."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Iterator
from time import perf_counter

import anyio.lowlevel
from starlette.types import Receive, Scope, Send

from aionn import AionnError, BadDataError
from aionn.serve.admission import Load, Ticket
from aionn.serve.body import Body, body_too_large, inflate, read_length, receive_rest
from aionn.serve.catalogue import Catalogue
from aionn.serve.connection import watched
from aionn.serve.failures import HttpError, error_response
from aionn.serve.limits import Limits
from aionn.serve.pacing import STEP_BYTES, Pacer
from aionn.serve.request import parse_request
from aionn.serve.response import Parts, write_response
from aionn.telemetry import log
from aionn.types.errors import as_aionn_error

_JSON = (b"content-type", b"application/json")
_BINARY = (b"content-type", b"application/octet-stream")


class Inference:
    """`statuses` counts the answers."""

    def __init__(self, catalogue: Catalogue, limits: Limits, timeout: float | None) -> None:
        self.load = Load(limits)
        self.statuses: Counter[int] = Counter()
        self._catalogue = catalogue
        self._limits = limits
        self._timeout = math.inf if timeout is None else timeout
        self._pacer = Pacer()

    async def handle(
        self, scope: Scope, receive: Receive, send: Send, name: str, version: str | None
    ) -> None:
        ticket = None
        try:
            try:
                declared, json_length, encoding = self._read_headers(scope)
                # A client that sends no body holds nothing, so it is admitted only once it does.
                message = await receive()
                ticket = Ticket(self.load)
                body = message.get("body")
                if body is None or message.get("more_body") or len(body) != declared:
                    self._catalogue.find(name, version)
                    ticket.make_room(declared)
                    body = await receive_rest(message, receive, ticket)
                else:
                    ticket.reserve(declared)
                answering = self._answer(name, version, body, json_length, encoding, ticket)
                text, binary = await watched(receive, answering)
            except (AionnError, HttpError, MemoryError) as error:
                failure = error if isinstance(error, HttpError) else as_aionn_error(error, "the request")
                response = await error_response(None, failure)
                if response.status_code == 500:
                    log.emit(logging.ERROR, "serve.failed", model=name, reason=str(error))
                # The traceback's frames hold the body, and are in a cycle with the error.
                error.__traceback__ = None
                self.statuses[response.status_code] += 1
            else:
                self.statuses[200] += 1
                return await self._send(send, text, binary, ticket)
        finally:
            if ticket is not None:
                ticket.close()
        await response(scope, receive, send)

    def _read_headers(self, scope: Scope) -> tuple[int, int | None, bytes]:
        declared, json_length, encoding = 0, None, b""
        for key, value in scope["headers"]:
            if key == b"content-length":
                declared = read_length("Content-Length", value)
            elif key == b"inference-header-content-length":
                json_length = read_length("Inference-Header-Content-Length", value)
            elif key == b"content-encoding":
                encoding = value
        if declared > self._limits.body_bytes:
            raise body_too_large(self._limits)
        return declared, json_length, encoding

    async def _answer(
        self,
        name: str,
        version: str | None,
        body: Body,
        json_length: int | None,
        encoding: bytes,
        ticket: Ticket,
    ) -> tuple[Parts, Parts | None]:
        began, finish = perf_counter(), self._pacer.finish
        served = self._catalogue.find(name, version)
        model = served.model
        served.users += 1
        try:
            if encoding:
                body = await finish(inflate(body, encoding, ticket))
            request = await finish(parse_request(body, json_length, model.inputs, model.outputs, ticket))
            allowed = min(request.timeout or math.inf, self._timeout)
            timeout = None if allowed == math.inf else allowed - (perf_counter() - began)
            values = await model.run(request.inputs, timeout=timeout, priority=request.priority)
        except BadDataError as error:
            if error.report is None or model.loaded or model.alive:
                raise
            raise HttpError(503, f"model {name!r} cannot be loaded: {error}") from error
        finally:
            served.users -= 1
            if served.unused is not None and not served.users:
                served.unused.set()
        return await finish(write_response(served.opening, request, values))

    async def _send(self, send: Send, text: Parts, binary: Parts | None, ticket: Ticket) -> None:
        size = sum(map(len, text))
        headers = [_JSON]
        if binary is not None:
            headers = [_BINARY, (b"inference-header-content-length", b"%d" % size)]
            size += sum(map(len, binary))
            text += binary
        headers.append((b"content-length", b"%d" % size))
        start = {"type": "http.response.start", "status": 200, "headers": headers}
        if size <= STEP_BYTES:
            await send(start)
            await send({"type": "http.response.body", "body": b"".join(text)})
            return
        ticket.count(size)
        with ticket.transfer():
            await send(start)
            for chunk in _chunks(text):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                ticket.note_moved(len(chunk))
                await anyio.lowlevel.checkpoint()
            await send({"type": "http.response.body", "body": b""})


def _chunks(parts: Parts) -> Iterator[bytes]:
    pending: Parts = []
    size = 0
    for part in parts:
        for start in range(0, len(part), STEP_BYTES):
            pending.append(memoryview(part)[start : start + STEP_BYTES])
            if (size := size + len(pending[-1])) >= STEP_BYTES:
                yield b"".join(pending)
                pending, size = [], 0
    yield b"".join(pending)
