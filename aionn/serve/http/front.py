"""The way of every HTTP request. It is on bare ASGI, since a framework costs more than a small model."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any

import anyio.lowlevel
from starlette.types import Receive, Scope, Send

from aionn.serve.core.admission import Load, Ticket
from aionn.serve.core.failures import ClientGoneError, RequestError, quoted, report
from aionn.serve.core.observing import in_trace, log_access
from aionn.serve.core.pacing import STEP_BYTES
from aionn.serve.core.server import LIGHT_LIMITS, Server
from aionn.serve.core.tensors import Parts
from aionn.serve.http.body import body_too_large, inflate, read_length, receive_rest
from aionn.serve.http.connection import disconnection, watched
from aionn.serve.http.messages import HttpRequest, Reply, Route, failure_reply, plain_failure

# No path of a route is longer, and so the cache of paths stays small.
_LONGEST_PATH = 1024


class HttpFront:
    def __init__(self, server: Server, routes: Sequence[Route]) -> None:
        self._server = server
        self._statuses = server.statuses["http"]
        self._patterns = [
            (re.compile(re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", route.path)), route) for route in routes
        ]
        # By how their paths begin, so that a route which a protocol lacks is refused in its terms too.
        self._failures = {route.path[:4]: route.failure for route in routes}
        self._match = functools.lru_cache(maxsize=1024)(self._search)

    def handle(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        headers = dict(scope["headers"])
        return (self._handle_in_trace if b"traceparent" in headers else self._handle)(
            scope, headers, receive, send
        )

    async def _handle_in_trace(
        self, scope: Scope, headers: dict[bytes, bytes], receive: Receive, send: Send
    ) -> None:
        with in_trace(
            headers[b"traceparent"].decode("latin-1"), headers.get(b"tracestate", b"").decode("latin-1")
        ):
            await self._handle(scope, headers, receive, send)

    async def _handle(self, scope: Scope, headers: dict[bytes, bytes], receive: Receive, send: Send) -> None:
        server, began = self._server, perf_counter()
        path, method, root = scope["path"], scope["method"], scope.get("root_path", "")
        if root and path.startswith(f"{root}/"):
            path = path[len(root) :]
        route, parameters = self._match(path) if len(path) <= _LONGEST_PATH else (None, {})
        client = scope.get("client") or ("", 0)
        ticket, status = None, 499
        try:
            try:
                if server.is_guarded and not (route and route.is_open):
                    server.check_token(headers.get(b"authorization", b""))
                if route is None or method not in route.methods:
                    problem = (404, "Not Found") if route is None else (405, "Method Not Allowed")
                    raise _no_route(*problem, method, path)
                load = server.load if route.does_work else server.light_load
                body: Any = b""
                if method == "POST":
                    declared = read_length("Content-Length", headers.get(b"content-length", b"0"))
                    if declared > load.limits.body_bytes:
                        raise body_too_large(load.limits)
                    # A client that sends no body holds nothing, so it is admitted only once it does.
                    message = await watched(receive(), self._silence, load)
                    ticket = Ticket(load, client[1])
                    body = message.get("body")
                    # With all that it has declared, there is no need to wait for the message that says so.
                    if body and len(body) == declared:
                        ticket.reserve(declared)
                    else:
                        ticket.make_room(declared)
                        body = await receive_rest(message, receive, ticket)
                    if encoding := headers.get(b"content-encoding"):
                        body = await server.pacer.finish(inflate(body, encoding, ticket))
                else:
                    # Not among the others, so that no flood of those keeps a probe out.
                    ticket = Ticket(Load(LIGHT_LIMITS))
                answering = route.handler(HttpRequest(root, headers, parameters, body, ticket))
                reply = await (watched(answering, disconnection, receive) if route.does_work else answering)
            except Exception as error:
                status, text = report(error, path[:200])
                reply = failure_reply(status, self._failures.get(path[:4], plain_failure)(status, text))
                if status == 405 and route is not None:
                    reply.headers.append((b"allow", ", ".join(route.methods).encode()))
                if ticket is not None:
                    ticket.close()
                ticket = None
            body = message = answering = None  # type: ignore[assignment]
            status = reply.status
            if reply.events is not None and ticket is not None:
                status = await _send_events(reply, ticket, receive, send)
            if route is not None and route.does_work:
                self._statuses[status] += 1
            if reply.events is None:
                size = sum(map(len, reply.parts))
                reply.headers.append((b"content-length", b"%d" % size))
                if size <= STEP_BYTES or ticket is None:
                    await send({"type": "http.response.start", "status": status, "headers": reply.headers})
                    await send({"type": "http.response.body", "body": b"".join(reply.parts)})
                else:
                    await _send_in_chunks(reply, size, ticket, send)
        finally:
            if ticket is not None:
                ticket.close()
            if server.access_log:
                log_access(client[0], method, path, status, began)

    async def _silence(self, load: Load) -> Exception:
        with anyio.move_on_after(load.limits.transfer_seconds):
            await self._server.closing.wait()
        return load.cut_short("the request's body did not come")

    def _search(self, path: str) -> tuple[Route | None, Mapping[str, str]]:
        for pattern, route in self._patterns:
            if found := pattern.fullmatch(path):
                return route, found.groupdict()
        return None, {}


def _no_route(status: int, problem: str, method: str, path: str) -> RequestError:
    return RequestError(
        status, f"{problem}: {quoted(method)} on {quoted(path)}. /openapi.json lists the routes."
    )


async def _send_in_chunks(reply: Reply, size: int, ticket: Ticket, send: Send) -> None:
    ticket.hold_only(size)
    with ticket.transfer():
        await send({"type": "http.response.start", "status": reply.status, "headers": reply.headers})
        for chunk in _chunks(reply.parts):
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


async def _send_events(reply: Reply, ticket: Ticket, receive: Receive, send: Send) -> int:
    """The status to count. `parts` come first, and `events` is closed however this ends."""
    events = reply.events
    assert events is not None

    async def send_all() -> None:
        await send({"type": "http.response.start", "status": reply.status, "headers": reply.headers})
        await send({"type": "http.response.body", "body": b"".join(reply.parts), "more_body": True})
        async for event in events:
            is_sent = False
            with ticket.transfer():
                await send({"type": "http.response.body", "body": event, "more_body": True})
                is_sent = True
            if not is_sent:
                raise ClientGoneError

    try:
        async with contextlib.aclosing(events):
            await watched(send_all(), disconnection, receive)
    except ClientGoneError:
        return 499
    await send({"type": "http.response.body", "body": b""})
    return reply.status
