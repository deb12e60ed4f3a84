"""Every route but inference."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import aionn
from aionn.serve.catalogue import Catalogue, Served, probe
from aionn.serve.datatypes import can_be_sent, describe
from aionn.serve.failures import HttpError, error_response, quoted
from aionn.serve.metrics import Metrics
from aionn.serve.openapi import describe_api

Reload = Callable[[str], Awaitable[object]]

_PLATFORM = "onnx_onnxv1"
_LONGEST_LOAD_BODY = 1024


class Routes:
    def __init__(
        self, catalogue: Catalogue, metrics: Metrics, reload: Reload | None, *, guarded: bool
    ) -> None:
        self._catalogue = catalogue
        self._metrics = metrics
        self._reload = reload
        self._guarded = guarded
        of_a_model = {
            "": self.metadata,
            "/ready": self.model_ready,
            "/config": self.config,
            "/stats": self.stats,
        }
        routes = [
            Route("/v2/health/live", self.live),
            Route("/v2/health/ready", self.ready),
            Route("/v2", self.server),
            Route("/v2/models/stats", self.stats),
            *(
                Route(f"/v2/models/{{name}}{version}{ending}", endpoint)
                for version in ("", "/versions/{version}")
                for ending, endpoint in of_a_model.items()
            ),
            Route("/v2/repository/index", self.index, methods=["GET", "POST"]),
            Route("/v2/repository/models/{name}/load", self.load, methods=["POST"]),
            Route("/metrics", self.metrics),
            Route("/openapi.json", self.openapi),
        ]
        handlers = {aionn.AionnError: error_response, HttpError: error_response, HTTPException: _no_route}
        self.app = Starlette(routes=routes, exception_handlers=handlers)
        # A redirect would copy the client's path and host into a header.
        self.app.router.redirect_slashes = False

    async def live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def ready(self, request: Request) -> Response:
        if not await probe(list(self._catalogue)):
            raise HttpError(503, "a model is not ready. /v2/repository/index says which.")
        return JSONResponse({"ready": True})

    async def server(self, request: Request) -> Response:
        extensions = ["binary_tensor_data", "model_configuration", "schedule_policy", "statistics"]
        return JSONResponse({"name": "aionn", "version": aionn.__version__, "extensions": extensions})

    async def model_ready(self, request: Request) -> Response:
        served = self._find(request)
        if not await probe([served]):
            raise HttpError(503, f"model {served.name!r} is not ready: {_why_not_ready(served)}")
        return JSONResponse({"name": served.name, "ready": True})

    async def metadata(self, request: Request) -> Response:
        served = self._find(request)
        return JSONResponse(
            {
                "name": served.name,
                "versions": list(self._catalogue.versions(served.name)),
                "platform": _PLATFORM,
                "inputs": [describe(spec) for spec in served.model.inputs.values() if can_be_sent(spec)],
                "outputs": [describe(spec) for spec in served.model.outputs.values()],
            }
        )

    async def config(self, request: Request) -> Response:
        served = self._find(request)
        model = served.model
        inputs = [spec for spec in model.inputs.values() if can_be_sent(spec)]
        return JSONResponse(
            {
                "name": served.name,
                "platform": _PLATFORM,
                "backend": "aionn",
                # 0 tells clients that `dims` are whole shapes, with the batch axis among them.
                "max_batch_size": 0,
                "input": [_configured(spec) | {"optional": not spec.required} for spec in inputs],
                "output": [_configured(spec) for spec in model.outputs.values()],
                **({"dynamic_batching": {}} if model.batching.enabled else {}),
            }
        )

    async def stats(self, request: Request) -> Response:
        path = request.path_params
        chosen = list(self._catalogue)
        if "version" in path:
            chosen = [self._find(request)]
        elif "name" in path:
            chosen = list(self._catalogue.versions(path["name"]).values())
        return JSONResponse({"model_stats": [_statistics(served) for served in chosen]})

    async def index(self, request: Request) -> Response:
        await probe(list(self._catalogue))
        return JSONResponse(
            [
                {"name": served.name, "version": str(served.version)}
                | ({"state": "READY"} if served.ready else {"state": "UNAVAILABLE"})
                | ({} if served.ready else {"reason": _why_not_ready(served)})
                for served in self._catalogue
            ]
        )

    async def load(self, request: Request) -> Response:
        if self._reload is None:
            raise HttpError(400, "this server does not load models on request")
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > _LONGEST_LOAD_BODY:
                break
        if b"".join(body.split()) not in (b"", b"{}", b'{"parameters":{}}'):
            raise HttpError(400, "a model is loaded from its own source. Send no config and no files.")
        name = request.path_params["name"]
        await self._reload(name)
        return JSONResponse({"name": name, "versions": list(self._catalogue.versions(name))})

    async def metrics(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics)
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    async def openapi(self, request: Request) -> Response:
        return JSONResponse(describe_api(request.scope.get("root_path", ""), guarded=self._guarded))

    def _find(self, request: Request) -> Served:
        return self._catalogue.find(request.path_params["name"], request.path_params.get("version"))


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    asked = f"{quoted(request.method)} on {quoted(request.scope['path'])}"
    message = f"{error.detail}: {asked}. /openapi.json lists the routes."
    response = await error_response(request, HttpError(error.status_code, message))
    response.headers.update(error.headers or {})
    return response


def _why_not_ready(served: Served) -> str:
    if served.model.alive:
        return "it is not warm"
    # Not the reasons, which may quote a request or a path, since a probe needs no token.
    unhealthy = [name for name, health in served.model.engine.health().items() if not health.ok]
    advice = f" (unhealthy: {', '.join(unhealthy)})" if unhealthy else ""
    return f"it is closed, it cannot be loaded, or a device of it has died, is stuck or keeps failing{advice}"


def _configured(spec: aionn.TensorSpec) -> dict[str, Any]:
    described = describe(spec)
    data_type = f"TYPE_{described['datatype']}".replace("BYTES", "STRING")
    return {"name": spec.name, "data_type": data_type, "dims": described["shape"]}


def _statistics(served: Served) -> dict[str, Any]:
    usage = served.model.stats()
    return {
        "name": served.name,
        "version": str(served.version),
        "inference_count": usage.completed,
        "execution_count": sum(usage.batch_sizes.values()),
        "inference_stats": {
            "success": {"count": usage.completed, "ns": round(usage.total_time * 1e9)},
            "fail": {"count": sum(usage.errors.values())},
        },
        "batch_stats": [
            {"batch_size": size, "compute_infer": {"count": runs}} for size, runs in usage.batch_sizes.items()
        ],
    }
