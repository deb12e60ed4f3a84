"""The service `inference.GRPCInferenceService`, on asyncio. Its messages are those of tritonclient."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any

import grpc
import msgspec
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from aionn import BadDataError
from aionn.serve.core import descriptions
from aionn.serve.core.admission import Ticket
from aionn.serve.core.failures import RequestError, report
from aionn.serve.core.observing import in_trace, log_access
from aionn.serve.core.server import Server
from aionn.serve.grpc.messages import parse_request, read_parameters, write_response

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_Code = grpc.StatusCode
_CODES = {
    200: _Code.OK,
    400: _Code.INVALID_ARGUMENT,
    401: _Code.UNAUTHENTICATED,
    404: _Code.NOT_FOUND,
    408: _Code.DEADLINE_EXCEEDED,
    413: _Code.RESOURCE_EXHAUSTED,
    429: _Code.UNAVAILABLE,
    499: _Code.CANCELLED,
    503: _Code.UNAVAILABLE,
    504: _Code.DEADLINE_EXCEEDED,
}
_UNGUARDED = ("ServerLive", "ServerReady")
# The requests of one stream that may be unanswered. Beyond them it is not read, and its client waits.
_STREAM_DEPTH = 64

Method = Callable[[Any], Awaitable[None]]


class Service:
    """Every method is served as a stream, which is the same on the wire. So the token is checked before any
    message is read, and so are the limits of a call that has only one."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._catalogue = server.catalogue
        self._streams = 0
        self._codes = server.statuses["grpc"] = Counter[str]()

    def handler(self) -> grpc.GenericRpcHandler:
        described: dict[str, Callable[[Any], Awaitable[Any]]] = {
            "ServerLive": self._live,
            "ServerReady": self._ready,
            "ServerMetadata": self._server_metadata,
            "ModelReady": self._model_ready,
            "ModelMetadata": self._metadata,
            "ModelConfig": self._config,
            "ModelStatistics": lambda asked: self._server.statistics(asked.name, asked.version),
            "RepositoryIndex": self._index,
            "RepositoryModelLoad": lambda asked: self._manage("load", asked),
            "RepositoryModelUnload": lambda asked: self._manage("unload", asked),
        }
        methods = {name: self._describing(name, describe) for name, describe in described.items()}
        methods |= {"ModelInfer": self._infer_once, "ModelStreamInfer": self._infer_stream}
        handlers = {
            name: grpc.stream_stream_rpc_method_handler(self._guarded(name, m)) for name, m in methods.items()
        }
        return grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)

    def _guarded(self, name: str, method: Method) -> Callable[[Any, Any], Awaitable[None]]:
        async def serve(_requests: Any, context: Any) -> None:
            server, began, code = self._server, perf_counter(), _Code.CANCELLED
            headers = dict(context.invocation_metadata() or ())
            with in_trace(headers.get("traceparent", ""), headers.get("tracestate", "")):
                try:
                    if server.is_guarded and name not in _UNGUARDED:
                        server.check_token(headers.get("authorization", "").encode())
                    await method(context)
                    code = _Code.OK
                except Exception as error:
                    if not context.done():  # Otherwise a write has failed, since the client has left.
                        status, message = report(error, name)
                        context.set_code(code := _CODES.get(status, _Code.INTERNAL))
                        context.set_details(message)
                finally:
                    if name == "ModelInfer":
                        self._codes[code.name] += 1
                    if server.access_log:
                        log_access(context.peer(), "gRPC", name, code.name, began)

        return serve

    def _describing(self, name: str, describe: Callable[[Any], Awaitable[Any]]) -> Method:
        types = _SERVICE.methods_by_name[name]
        asked, answer = (getattr(service_pb2, each.name) for each in (types.input_type, types.output_type))

        async def method(context: Any) -> None:
            with contextlib.closing(Ticket(self._server.light_load)) as ticket:
                data = await _read(context, ticket)
            document = msgspec.to_builtins(await describe(_parse(asked, data)))
            await context.write(json_format.ParseDict(document, answer()).SerializeToString())

        return method

    async def _infer_once(self, context: Any) -> None:
        with self._ticket(context) as ticket:
            data = await _read(context, ticket)
            answer = await self._infer(_parse(service_pb2.ModelInferRequest, data, ticket), ticket, context)
            await _write(context, answer, ticket)

    async def _infer_stream(self, context: Any) -> None:
        """Requests run together, and are answered in their order. One that fails does not end the stream."""

        async def serve(data: bytes, parsed: asyncio.Event, before: asyncio.Task[None] | None) -> None:
            reply = service_pb2.ModelStreamInferResponse()
            with contextlib.ExitStack() as stack:
                ticket, status = None, 200
                try:
                    message = _parse(service_pb2.ModelInferRequest, data)
                    reply.infer_response.id = message.id
                    ticket = stack.enter_context(self._ticket(context))
                    ticket.reserve(len(data))
                    reply.infer_response.CopyFrom(await self._infer(message, ticket, context, parsed))
                except Exception as error:
                    status, reply.error_message = report(error, "ModelStreamInfer")
                finally:
                    parsed.set()
                self._codes[_CODES.get(status, _Code.INTERNAL).name] += 1
                reply.infer_response.parameters["triton_final_response"].bool_param = True
                if before is not None:
                    await asyncio.wait([before])
                await _write(context, reply, ticket)

        if self._streams >= self._server.limits.requests:
            raise RequestError(429, f"the server has {self._streams} open streams. Close one, or try later.")
        self._streams += 1
        try:
            async with asyncio.TaskGroup() as group:
                latest, room = None, asyncio.Semaphore(_STREAM_DEPTH)
                while await room.acquire() and (data := await context.read()) is not grpc.aio.EOF:
                    latest = group.create_task(serve(data, parsed := asyncio.Event(), latest))
                    latest.add_done_callback(lambda _task: room.release())
                    # A large request is parsed in steps, and the next of its sequence must not overtake it.
                    await parsed.wait()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._streams -= 1

    async def _infer(
        self, message: Any, ticket: Ticket, context: Any, parsed: asyncio.Event | None = None
    ) -> Any:
        server, began, left = self._server, perf_counter(), context.time_remaining()
        with self._catalogue.find(message.model_name, message.model_version) as served:
            request = await server.pacer.finish(parse_request(message, served.signature, ticket))
            if parsed is not None:
                parsed.set()
            timeout = server.timeout if left is None else min(left, server.timeout)
            values = await served.infer(request, ticket, began, timeout)
        return await server.pacer.finish(write_response(served, request, values))

    def _ticket(self, context: Any) -> contextlib.AbstractContextManager[Ticket]:
        return contextlib.closing(Ticket(self._server.load, context.peer().rpartition(":")[2]))

    async def _live(self, asked: Any) -> Any:
        return {"live": True}

    async def _ready(self, asked: Any) -> Any:
        return {"ready": await self._is_ready(None, None)}

    async def _model_ready(self, asked: Any) -> Any:
        return {"ready": await self._is_ready(asked.name, asked.version)}

    async def _is_ready(self, name: str | None, version: str | None) -> bool:
        try:
            return not await self._server.unready(name, version)
        except RequestError:
            return False

    async def _server_metadata(self, asked: Any) -> Any:
        return descriptions.ServerMetadata()

    async def _metadata(self, asked: Any) -> Any:
        served = self._catalogue.find(asked.name, asked.version)
        return descriptions.metadata_of(served, self._catalogue.versions(served.name))

    async def _config(self, asked: Any) -> Any:
        return {"config": descriptions.config_of(self._catalogue.find(asked.name, asked.version))}

    async def _index(self, asked: Any) -> Any:
        return {"models": await self._server.index(only_ready=asked.ready)}

    async def _manage(self, action: Any, asked: Any) -> Any:
        await self._server.manage(action, asked.model_name, read_parameters(asked.parameters))
        return {}


def _parse(kind: Any, data: Any, ticket: Ticket | None = None) -> Any:
    if data is grpc.aio.EOF:
        raise BadDataError("the call has no message")
    if ticket is not None:
        ticket.reserve(len(data))
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise BadDataError(f"the message is not a valid {kind.__name__}: {error}") from None


async def _read(context: Any, ticket: Ticket) -> Any:
    with ticket.transfer(is_upload=True):
        return await context.read()
    raise ticket.load.cut_short("the request came too slowly")


async def _write(context: Any, message: Any, ticket: Ticket | None) -> None:
    with contextlib.nullcontext() if ticket is None else ticket.transfer():
        await context.write(message.SerializeToString())
        return
    raise RequestError(408, "the answer was not taken in time")
