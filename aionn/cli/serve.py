"""`aionn serve`."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import aionn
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
    session_arguments,
)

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


def serve(
    models: Annotated[
        list[str],
        typer.Argument(metavar="[NAME=]MODEL", help="ONNX files, hf:// addresses or model folders."),
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 picks a free one.")] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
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
    timeout: Timeout = None,
    max_requests: Annotated[
        int, typer.Option(min=1, metavar="N", help="Requests in progress; more are refused.")
    ] = 1024,
    max_body: Annotated[int, typer.Option(min=1, metavar="MIB", help="The largest request body.")] = 64,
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
    stuck_seconds: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a stopped run or a child may stay silent.")
    ] = 10.0,
    drain: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="How long requests may go on after SIGTERM.")
    ] = 30,
) -> None:
    """Serve models over HTTP, with the Open Inference Protocol v2. Set AIONN_TOKEN to require a token."""
    try:
        from aionn.cli.server import process
        from aionn.cli.server.repository import LoadOptions
        from aionn.serve import Limits
    except ModuleNotFoundError as error:
        raise aionn.BadStateError(
            f"serving needs the package {error.name!r}. Install it with: pip install 'aionn[serve]'"
        ) from error

    if pad and not batch:
        raise typer.BadParameter("--pad needs batching. Drop --no-batch.")
    batching = aionn.Batching(max_batch, _parse_fills(pad or ()) or None) if batch else None
    body_bytes = max_body * _MIB
    settings = process.Settings(
        models=models,
        host=host,
        port=port,
        # Taken out, so that child processes do not inherit it.
        token=os.environ.pop("AIONN_TOKEN", None),
        engine={
            "threads": threads,
            "memory_limit": memory_limit and memory_limit * _MIB,
            "model_budget": model_budget and model_budget * _MIB,
            "keep_alive": keep_alive,
            "stuck_seconds": stuck_seconds,
        },
        loading=LoadOptions(
            devices=device or (),
            fallback=fallback,
            isolate=isolate,
            batching=batching,
            lazy=lazy,
            session=session_arguments(output, session_option, op_library, precision, max_error),
        ),
        limits=Limits(
            body_bytes=body_bytes,
            tensor_bytes=2 * body_bytes,
            held_bytes=8 * body_bytes,
            requests=max_requests,
        ),
        timeout=timeout,
        drain_seconds=drain,
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("aionn").setLevel(logging.INFO)
    process.run(settings)
