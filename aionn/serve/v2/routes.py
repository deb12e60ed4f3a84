"""The protocol's routes."""

from __future__ import annotations

from time import perf_counter
from typing import Any, Literal

import msgspec

from aionn.serve.core import descriptions
from aionn.serve.core.failures import RequestError
from aionn.serve.core.served import Served
from aionn.serve.core.server import Server
from aionn.serve.http import documents
from aionn.serve.http.body import read_length
from aionn.serve.http.messages import HttpRequest, Reply, Route, json_reply
from aionn.serve.v2 import schema
from aionn.serve.v2.records import parse_records, write_predictions
from aionn.serve.v2.request import parse_request
from aionn.serve.v2.response import opening, write_response

_GET, _POST = ("GET", "HEAD"), ("POST",)
_INDEX = documents.Schema(msgspec.json.Decoder(schema.IndexRequest), '{"ready": true}')
_MANAGE = documents.Schema(msgspec.json.Decoder(schema.ManageRequest), "{}")


class V2:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._catalogue = server.catalogue

    def routes(self) -> list[Route]:
        flags, stats = dict[str, Any], descriptions.Statistics
        routes = [
            Route(_GET, "/v2/health/live", self.live, "The server answers.", flags, is_open=True),
            Route(_GET, "/v2/health/ready", self.ready, "All its models are ready.", flags, is_open=True),
            Route(_GET, "/v2", self.server, "Its version and extensions.", descriptions.ServerMetadata),
            Route(_GET, "/v2/models/stats", self.stats, "The counts of all models.", stats),
        ]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes += [
                Route(_GET, model, self.metadata, "Its inputs and outputs.", descriptions.ModelMetadata),
                Route(_GET, f"{model}/ready", self.model_ready, "It is ready.", flags),
                Route(_GET, f"{model}/config", self.config, "Its settings, in Triton's terms.", flags),
                Route(_GET, f"{model}/stats", self.stats, "Its counts.", stats),
                Route(
                    *(_POST, f"{model}/infer", self.infer, "The outputs for these tensors."),
                    *(schema.InferResponse, schema.InferRequest),
                    does_work=True,
                ),
                Route(
                    *(_POST, f"{model}/predict", self.predict, "The outputs for each of these records."),
                    *(schema.RecordsResponse, schema.RecordsRequest),
                    does_work=True,
                ),
            ]
        entries, stored = list[descriptions.IndexEntry], "/v2/repository/models/{name}"
        return [
            *routes,
            Route(
                _GET + _POST, "/v2/repository/index", self.index, "All models.", entries, schema.IndexRequest
            ),
            Route(_POST, f"{stored}/load", self.load, "It matches its files.", flags, schema.ManageRequest),
            Route(_POST, f"{stored}/unload", self.unload, "It is unloaded.", flags, schema.ManageRequest),
        ]

    async def infer(self, http: HttpRequest) -> Reply:
        began, server, ticket = perf_counter(), self._server, http.ticket
        header = http.headers.get(b"inference-header-content-length")
        json_length = None if header is None else read_length("Inference-Header-Content-Length", header)
        with self._find(http) as served:
            request = await server.pacer.finish(
                parse_request(http.body, json_length, served.signature, ticket)
            )
            values = await served.infer(request, ticket, began, server.timeout)
        start = opening(served.name, served.version, request)
        return await server.pacer.finish(write_response(start, request, values))

    async def predict(self, http: HttpRequest) -> Reply:
        began, server, ticket = perf_counter(), self._server, http.ticket
        with self._find(http) as served:
            request = await server.pacer.finish(parse_records(http.body, served.signature, ticket))
            values = await served.infer(request, ticket, began, server.timeout)
        start = opening(served.name, served.version, request)
        return await server.pacer.finish(write_predictions(start, request, values))

    async def live(self, http: HttpRequest) -> Reply:
        return json_reply({"live": True})

    async def ready(self, http: HttpRequest) -> Reply:
        # It names no model, since a probe needs no token.
        if await self._server.unready():
            raise RequestError(503, "a model is not ready. /v2/repository/index says which.")
        return json_reply({"ready": True})

    async def server(self, http: HttpRequest) -> Reply:
        return json_reply(descriptions.ServerMetadata())

    async def model_ready(self, http: HttpRequest) -> Reply:
        name = http.path["name"]
        if unready := await self._server.unready(name, http.path.get("version")):
            raise RequestError(503, f"model {name!r} is not ready: {unready[0].reason}")
        return json_reply({"name": name, "ready": True})

    async def metadata(self, http: HttpRequest) -> Reply:
        served = self._find(http)
        return json_reply(descriptions.metadata_of(served, self._catalogue.versions(served.name)))

    async def config(self, http: HttpRequest) -> Reply:
        return json_reply(descriptions.config_of(self._find(http)))

    async def stats(self, http: HttpRequest) -> Reply:
        return json_reply(await self._server.statistics(http.path.get("name"), http.path.get("version")))

    async def index(self, http: HttpRequest) -> Reply:
        only_ready = documents.read_short(http.body.strip() or b"{}", _INDEX).ready
        return json_reply(await self._server.index(only_ready=only_ready))

    async def load(self, http: HttpRequest) -> Reply:
        name = await self._manage("load", http)
        return json_reply({"name": name, "versions": list(self._catalogue.versions(name))})

    async def unload(self, http: HttpRequest) -> Reply:
        return json_reply({"name": await self._manage("unload", http)})

    async def _manage(self, action: Literal["load", "unload"], http: HttpRequest) -> str:
        parameters = documents.read_short(http.body.strip() or b"{}", _MANAGE).parameters
        await self._server.manage(action, http.path["name"], parameters)
        return http.path["name"]

    def _find(self, http: HttpRequest) -> Served:
        return self._catalogue.find(http.path["name"], http.path.get("version"))
