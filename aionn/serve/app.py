"""The ASGI app."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from starlette.types import Receive, Scope, Send

from aionn import BadDataError
from aionn.serve.core.failures import quoted
from aionn.serve.core.limits import Limits
from aionn.serve.core.served import Servable, Served, probe
from aionn.serve.core.server import Manager, Server
from aionn.serve.http.front import HttpFront
from aionn.serve.http.messages import HttpRequest, Reply, Route, json_reply
from aionn.serve.http.openapi import describe_api
from aionn.serve.openai.routes import OpenAi
from aionn.serve.v2.routes import V2

_DEFAULT_LIMITS = Limits()


class App:
    """What `create_app` makes. It serves on one event loop, and neither owns nor closes its models."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._routes = [
            *V2(server).routes(),
            *OpenAi(server).routes(),
            Route(("GET", "HEAD"), "/metrics", self._metrics, "Metrics for Prometheus.", str),
            Route(("GET", "HEAD"), "/openapi.json", self._openapi, "This description.", dict[str, Any]),
        ]
        self._front = HttpFront(server, self._routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._front.handle(scope, receive, send)
        elif scope["type"] == "lifespan":
            await receive()
            await probe(list(self._server.catalogue))
            await send({"type": "lifespan.startup.complete"})
            await receive()
            await send({"type": "lifespan.shutdown.complete"})
        else:
            await send({"type": "websocket.close"})

    async def replace(self, name: str, model: Servable, *, version: int = 1) -> Servable | None:
        """Warm `model` up, and serve it under this name and version from then on.

        Returns the model that was there, if any, once its last request has ended: it can be closed.
        """
        served = Served(name, version, model, self._server.limits)
        await served.warm_up()
        return await _drained(self._server.catalogue.put(served))

    async def remove(self, name: str, *, version: int = 1) -> Servable | None:
        """Stop serving this version. Returns its model, if any, once its last request has ended."""
        return await _drained(self._server.catalogue.pop(name, version))

    async def _metrics(self, http: HttpRequest) -> Reply:
        kind = b"text/plain; version=0.0.4; charset=utf-8"
        return Reply([(b"content-type", kind)], [await self._server.metrics()])

    async def _openapi(self, http: HttpRequest) -> Reply:
        return json_reply(describe_api(self._routes, http.root_path, is_guarded=self._server.is_guarded))


async def _drained(served: Served | None) -> Servable | None:
    if served is None:
        return None
    await served.drain()
    return served.given


def create_app(
    models: Mapping[Any, Servable],
    *,
    token: str | None = None,
    limits: Limits = _DEFAULT_LIMITS,
    timeout: float | None = None,
    reload: Manager | None = None,
    unload: Manager | None = None,
    access_log: bool = False,
) -> App:
    """An ASGI app that speaks the Open Inference Protocol v2, and OpenAI's. It can be mounted in another.

    Args:
        models: By name, which is version 1, or by `(name, version)`. Each is from `aionn.load`, or is
            an `Embedder`, a `Reranker` or a `Chat`.
        token: A bearer token that every route needs, except the server's liveness and readiness.
        timeout: The deadline of each request, in seconds. A request may ask for an earlier one.
        reload: Awaited with the name in a request to the repository's load route. That name is the
            client's text: look it up, and never make a path of it.
        unload: The same for the unload route.
        access_log: Log `serve.request` for each request.
    """
    if not isinstance(models, Mapping):
        raise BadDataError(f"models must map names to loaded models, not be {quoted(models)}")
    if not isinstance(limits, Limits):
        raise BadDataError(f"limits must be an aionn.serve.Limits, not {quoted(limits)}")
    if timeout is not None and not (type(timeout) in (int, float) and timeout > 0):
        raise BadDataError(f"timeout must be a number of seconds above 0, or None, not {quoted(timeout)}")
    server = Server(limits, token, timeout, access_log=access_log)
    for action, argument, manager in (("load", "reload", reload), ("unload", "unload", unload)):
        if callable(manager):
            server.managers[action] = manager
        elif manager is not None:
            raise BadDataError(
                f"{argument} must be an async function that takes a name, not {quoted(manager)}"
            )
    for key, model in models.items():
        name, version = key if isinstance(key, tuple) and len(key) == 2 else (key, 1)
        if server.catalogue.put(Served(name, version, model, limits)) is not None:
            raise BadDataError(f"version {version} of {name!r} is given twice")
    return App(server)
