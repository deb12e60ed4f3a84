"""`aionn serve`."""

from __future__ import annotations

import importlib.util
import json
import math
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import aionn
from aionn.cli.loading import parse_columns
from aionn.cli.options import (
    ChosenOutputs,
    Devices,
    Fallback,
    LowerPrecision,
    MaxError,
    OpLibraries,
    SessionOptions,
    Threads,
    Timeout,
    positive_time,
    session_arguments,
)
from aionn.concurrency.machine import usable_cores

_MIB = 1 << 20


def _parse_fills(arguments: Sequence[str]) -> dict[str, Any]:
    fills = {}
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        if not name or name in fills:
            raise aionn.BadDataError(f"--pad wants INPUT=VALUE, once for each input, got {argument!r}")
        try:
            fills[name] = json.loads(text)
        except ValueError:
            fills[name] = text
    return fills


def _by_model(flag: str, arguments: Sequence[str] | None) -> dict[str, str]:
    values: dict[str, str] = {}
    for argument in arguments or ():
        name, equals, value = argument.partition("=")
        if not equals or name in values:
            raise aionn.BadDataError(f"{flag} wants MODEL=VALUE, once for each model, got {argument!r}")
        values[name] = value
    return values


def _lacking(package: str | None, extra: str) -> aionn.AionnError:
    return aionn.BadStateError(
        f"serving needs the package {package!r}. Install it with: pip install 'aionn[{extra}]'"
    )


def serve(
    models: Annotated[
        list[str],
        typer.Argument(metavar="[NAME=]MODEL", help="ONNX files, hf:// addresses or model folders."),
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 picks a free one.")] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    grpc_port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="Serve gRPC too, on this port.")
    ] = None,
    workers: Annotated[
        int, typer.Option(min=1, metavar="N", help="Processes that share the port and the cores.")
    ] = 1,
    device: Devices = None,
    fallback: Fallback = None,
    threads: Threads = None,
    output: ChosenOutputs = None,
    session_option: SessionOptions = None,
    op_library: OpLibraries = None,
    precision: LowerPrecision = None,
    max_error: MaxError = None,
    isolate: Annotated[bool, typer.Option("--isolate", help="Run each model in a child process.")] = False,
    batch: Annotated[bool, typer.Option(help="Let requests that wait together share a run.")] = True,
    max_batch: Annotated[int, typer.Option(min=1, metavar="N", help="The most rows in a run.")] = 64,
    pad: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUT=VALUE", help="Pad this input to batch unequal lengths. Repeatable."),
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODEL=A,B,...", help="The columns of its matrix input, for records. Repeatable."
        ),
    ] = None,
    base: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL=REPO", help="What a model of text was exported from. Repeatable."),
    ] = None,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Cut a text that is over its model's limit.")
    ] = False,
    timeout: Timeout = None,
    max_queue: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", callback=positive_time, help="Refuse a request that would wait longer."
        ),
    ] = 5.0,
    max_connections: Annotated[
        int, typer.Option(min=8, metavar="N", help="Open connections to each port of each worker.")
    ] = 4096,
    max_requests: Annotated[
        int, typer.Option(min=1, metavar="N", help="Requests in progress; more are refused.")
    ] = 1024,
    max_body: Annotated[int, typer.Option(min=1, metavar="MIB", help="The largest request body.")] = 64,
    max_answer: Annotated[int, typer.Option(min=1, metavar="MIB", help="The largest answer.")] = 1024,
    memory_limit: Annotated[
        int | None,
        typer.Option(min=1, metavar="MIB", help="What one run may take. Default: half of the memory."),
    ] = None,
    lazy: Annotated[bool, typer.Option("--lazy", help="Load each model for its first request.")] = False,
    model_budget: Annotated[
        int | None, typer.Option(min=1, metavar="MIB", help="What the loaded models' weights may take.")
    ] = None,
    keep_alive: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Unload a model that is idle this long.")
    ] = None,
    cache_dir: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Keep compiled models here between starts.")
    ] = None,
    stuck_seconds: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a stopped run or a child may stay silent.")
    ] = 10.0,
    drain: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="How long requests may go on after SIGTERM.")
    ] = 30,
    access_log: Annotated[bool, typer.Option("--access-log", help="Log each request.")] = False,
) -> None:
    """Serve models to clients of Triton, KServe and OpenAI. Set AIONN_TOKEN to require a token."""
    try:
        from aionn.cli.server import process
        from aionn.cli.server.ports import Ports
        from aionn.cli.server.settings import Settings
        from aionn.cli.server.workers import run_workers
        from aionn.serve import Limits
        from aionn.serve.core.repository import LoadOptions
    except ModuleNotFoundError as error:
        raise _lacking(error.name, "serve") from error

    if grpc_port is not None and importlib.util.find_spec("grpc") is None:
        raise _lacking("grpcio", "grpc")
    if workers > 1 and sys.platform != "linux":
        raise typer.BadParameter("--workers needs Linux, whose kernel deals connections out among processes")
    if pad and not batch:
        raise typer.BadParameter("--pad needs batching. Drop --no-batch.")
    batching = aionn.Batching(max_batch, _parse_fills(pad or ()) or None) if batch else None
    body_bytes = max_body * _MIB
    settings = Settings(
        models=models,
        workers=workers,
        # Taken out, so that child processes do not inherit it.
        token=os.environ.pop("AIONN_TOKEN", None),
        engine={
            "threads": max(1, (threads or usable_cores()) // workers),
            "max_queue_seconds": max_queue,
            "memory_limit": memory_limit and memory_limit * _MIB,
            "model_budget": model_budget and model_budget * _MIB // workers,
            "keep_alive": keep_alive,
            "stuck_seconds": stuck_seconds,
        },
        loading=LoadOptions(
            devices=device or (),
            fallback=fallback,
            isolate=isolate,
            batching=batching,
            lazy=lazy,
            columns={
                name: parse_columns(text) or () for name, text in _by_model("--columns", columns).items()
            },
            bases=_by_model("--base", base),
            truncate=truncate,
            session=session_arguments(output, session_option, op_library, precision, max_error)
            | {"cache_dir": cache_dir},
            allows_sequences=workers == 1,
        ),
        limits=Limits(
            body_bytes=body_bytes,
            tensor_bytes=2 * body_bytes,
            answer_bytes=max_answer * _MIB,
            held_bytes=8 * body_bytes // workers,
            requests=math.ceil(max_requests / workers),
        ),
        timeout=timeout,
        max_connections=max_connections,
        drain_seconds=drain,
        access_log=access_log,
    )
    process.start_logging()
    (process.run_alone if workers == 1 else run_workers)(settings, Ports(host, port, grpc_port))
