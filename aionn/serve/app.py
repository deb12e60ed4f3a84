"""The ASGI app."""

from __future__ import annotations

import hashlib
import hmac
import re
from collections.abc import Mapping
from typing import Any

from starlette.types import Receive, Scope, Send

from aionn import BadDataError, CompiledModel
from aionn.serve.catalogue import Catalogue, Served, probe
from aionn.serve.failures import HttpError, error_response, quoted
from aionn.serve.inference import Inference
from aionn.serve.limits import Limits
from aionn.serve.metrics import Metrics
from aionn.serve.routes import Reload, Routes

_INFER = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
_UNGUARDED = ("/v2/health/live", "/v2/health/ready")
_DEFAULT_LIMITS = Limits()


class App:
    """What `create_app` makes. It serves on one event loop, and neither owns nor closes its models."""

    def __init__(
        self,
        catalogue: Catalogue,
        token: str | None,
        limits: Limits,
        timeout: float | None,
        reload: Reload | None,
    ) -> None:
        self._catalogue = catalogue
        self._token_digest = None if token is None else _digest(token.encode())
        self._inference = Inference(catalogue, limits, timeout)
        metrics = Metrics(catalogue, self._inference)
        self._routes = Routes(catalogue, metrics, reload, guarded=token is not None).app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(receive, send)
        if scope["type"] != "http":
            return await self._routes(scope, receive, send)
        path = scope["path"]
        if (root := scope.get("root_path")) and path.startswith(f"{root}/"):
            path = path[len(root) :]
        if self._token_digest is not None and path not in _UNGUARDED and not self._has_token(scope):
            refusal = HttpError(401, "this server needs its token, as 'Authorization: Bearer TOKEN'")
            await (await error_response(None, refusal))(scope, receive, send)
        elif (infer := _INFER.fullmatch(path)) is None:
            await self._routes(scope, receive, send)
        elif scope["method"] == "POST":
            await self._inference.handle(scope, receive, send, infer[1], infer[2])
        else:
            response = await error_response(None, HttpError(405, "an inference request must be a POST"))
            response.headers["allow"] = "POST"
            await response(scope, receive, send)

    async def replace(self, name: str, model: CompiledModel, *, version: int = 1) -> CompiledModel | None:
        """Warm `model` up, and serve it under this name and version from then on.

        Returns the model that was there, if any, once its last request has ended: it can be closed.
        """
        served = Served(name, version, model)
        await served.warm_up()
        return await _drained(self._catalogue.put(served))

    async def remove(self, name: str, *, version: int = 1) -> CompiledModel | None:
        """Stop serving this version. Returns its model, if any, once its last request has ended."""
        return await _drained(self._catalogue.pop(name, version))

    def _has_token(self, scope: Scope) -> bool:
        assert self._token_digest is not None
        header = next((value for key, value in scope["headers"] if key == b"authorization"), b"")
        scheme, _, token = header.partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(_digest(token.strip()), self._token_digest)

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        await probe(list(self._catalogue))
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await send({"type": "lifespan.shutdown.complete"})


def _digest(token: bytes) -> bytes:
    # Digests have one length, so the time of a comparison does not even tell the token's.
    return hashlib.sha256(token).digest()


async def _drained(served: Served | None) -> CompiledModel | None:
    if served is None:
        return None
    await served.drain()
    return served.model


def create_app(
    models: Mapping[Any, CompiledModel],
    *,
    token: str | None = None,
    limits: Limits = _DEFAULT_LIMITS,
    timeout: float | None = None,
    reload: Reload | None = None,
) -> App:
    """An ASGI app that speaks the Open Inference Protocol v2. It can be mounted in another.

    Args:
        models: By name, which is version 1, or by `(name, version)`.
        token: A bearer token that every route needs, except the server's liveness and readiness.
        timeout: The deadline of each request, in seconds. A request may ask for an earlier one.
        reload: Awaited with the name in a request to the repository's load route. That name is the
            client's text: look it up, and never make a path of it.
    """
    if not isinstance(models, Mapping):
        raise BadDataError(f"models must map names to loaded models, not be {quoted(models)}")
    if token is not None and not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
        raise BadDataError("the token must be printable ASCII without spaces, and not empty")
    if not isinstance(limits, Limits):
        raise BadDataError(f"limits must be an aionn.serve.Limits, not {quoted(limits)}")
    if timeout is not None and not (type(timeout) in (int, float) and timeout > 0):
        raise BadDataError(f"timeout must be a number of seconds above 0, or None, not {quoted(timeout)}")
    if reload is not None and not callable(reload):
        raise BadDataError(f"reload must be an async function that takes a name, not {quoted(reload)}")
    catalogue = Catalogue()
    for key, model in models.items():
        name, version = key if isinstance(key, tuple) and len(key) == 2 else (key, 1)
        if catalogue.put(Served(name, version, model)) is not None:
            raise BadDataError(f"version {version} of {name!r} is given twice")
    return App(catalogue, token, limits, timeout, reload)
