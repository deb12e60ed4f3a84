"""What a route's handler gets and gives."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import msgspec
from starlette.responses import Response

from aionn.serve.core.admission import Ticket
from aionn.serve.core.failures import http_status, message_of
from aionn.serve.core.tensors import Parts

Body: TypeAlias = bytes | bytearray
Header: TypeAlias = tuple[bytes, bytes]

JSON = (b"content-type", b"application/json")
_RETRY = {"retry-after": "1"}
_FAILURE_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: _RETRY,
    503: _RETRY,
}


@dataclass(slots=True)
class HttpRequest:
    """`body` is inflated."""

    root_path: str
    headers: dict[bytes, bytes]
    path: Mapping[str, str]
    body: Body
    ticket: Ticket


@dataclass(slots=True)
class Reply:
    """Its body is `parts`, or else what `events` yields."""

    headers: list[Header]
    parts: Parts
    status: int = 200
    events: AsyncGenerator[bytes, None] | None = None


class Failure(msgspec.Struct):
    error: str


def plain_failure(status: int, message: str) -> Failure:
    return Failure(message)


@dataclass(frozen=True)
class Route:
    """Its types parse its requests, and describe it in OpenAPI.

    Attributes:
        does_work: It counts against the limits, and stops when its client disconnects.
        is_open: It needs no token.
        failure: Makes the body of a refusal from its status and message.
    """

    methods: tuple[str, ...]
    path: str
    handler: Callable[[HttpRequest], Awaitable[Reply]]
    summary: str
    response: Any
    request: Any = None
    does_work: bool = field(default=False, kw_only=True)
    is_open: bool = field(default=False, kw_only=True)
    failure: Callable[[int, str], msgspec.Struct] = field(default=plain_failure, kw_only=True)


def json_reply(document: Any) -> Reply:
    return Reply([JSON], [msgspec.json.encode(document)])


def failure_reply(status: int, document: msgspec.Struct) -> Reply:
    headers = [(key.encode(), value.encode()) for key, value in _FAILURE_HEADERS.get(status, {}).items()]
    return Reply([JSON, *headers], [msgspec.json.encode(document)], status)


async def error_response(request: object, error: Exception) -> Response:
    """An exception handler for Starlette and FastAPI: `{"error": "..."}`, with the status that fits."""
    status = http_status(error)
    body = json.dumps({"error": message_of(error)})
    return Response(body, status, _FAILURE_HEADERS.get(status), "application/json")
