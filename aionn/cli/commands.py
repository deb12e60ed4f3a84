"""The commands."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import anyio
import typer

import aionn
from aionn.cli import views
from aionn.cli.bench import (
    Bench,
    PrecisionRow,
    compare_devices,
    compare_precision,
    devices_to_compare,
    measure_loads,
)
from aionn.cli.dialect import Dialect
from aionn.cli.files import check_destinations, parse_paths, save_output
from aionn.cli.loading import InputOptions, Inputs, LoadedModel, ModelOptions, open_model, working
from aionn.cli.options import (
    ChosenOutputs,
    ColumnNames,
    DecimalComma,
    Delimiter,
    Devices,
    Dimensions,
    Encoding,
    Fallback,
    Files,
    Json,
    LowerPrecision,
    MaxError,
    Model,
    Name,
    OpLibraries,
    Seed,
    SessionOptions,
    Threads,
    Timeout,
    positive_time,
    session_arguments,
)
from aionn.cli.serve import serve

_MAX_CALLERS = 10_000  # Below the engine's queue limit.

app = typer.Typer(
    help="Run, inspect, time and serve ONNX models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"aionn {aionn.__version__}", flush=True)
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Typer takes the options that precede a command from this signature."""


@app.command()
def run(
    model: Model,
    files: Files = None,
    save: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]FILE",
            help="Save an output as .npy, .json or .csv, or all as one .csv. Repeatable.",
        ),
    ] = None,
    columns: ColumnNames = None,
    delimiter: Delimiter = ",",
    decimal_comma: DecimalComma = False,
    encoding: Encoding = "utf-8",
    dim: Dimensions = None,
    seed: Seed = 0,
    name: Name = None,
    output: ChosenOutputs = None,
    session_option: SessionOptions = None,
    op_library: OpLibraries = None,
    precision: LowerPrecision = None,
    max_error: MaxError = None,
    device: Devices = None,
    fallback: Fallback = None,
    threads: Threads = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Run a model once and show its outputs."""
    dialect = Dialect.from_options(delimiter, decimal_comma, encoding)
    input_options = InputOptions(files or (), dim or (), seed, columns, dialect)
    destinations = parse_paths(save or (), [".csv"])

    async def run_once() -> tuple[LoadedModel, Inputs, aionn.Outputs]:
        async with open_model(
            ModelOptions(
                model,
                device or None,
                fallback,
                threads,
                name,
                session_arguments(output, session_option, op_library, precision, max_error),
            )
        ) as loaded:
            check_destinations(destinations, loaded.model.outputs)
            inputs = input_options.complete(loaded.model.inputs)
            with working("Running"), inputs.explaining_refusal():
                return loaded, inputs, await loaded.model.run(inputs.values, timeout=timeout)

    loaded, inputs, outputs = anyio.run(run_once)
    for saved, path in destinations:
        save_output(saved, outputs, path, dialect)
    views.show_run(loaded, inputs, outputs, as_json=as_json)


@app.command()
def inspect(
    model: Model,
    draw: Annotated[Path | None, typer.Option(metavar="FILE.svg", help="Draw the plan as a picture.")] = None,
    name: Name = None,
    output: ChosenOutputs = None,
    session_option: SessionOptions = None,
    op_library: OpLibraries = None,
    precision: LowerPrecision = None,
    max_error: MaxError = None,
    device: Devices = None,
    fallback: Fallback = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Show a model's inputs and outputs, and where it would run."""
    if draw is not None and draw.suffix.lower() != ".svg":
        raise aionn.BadDataError(f"--draw writes SVG, so its file must end in .svg, not {draw.name!r}")

    async def load() -> LoadedModel:
        async with open_model(
            ModelOptions(
                model,
                device or None,
                fallback,
                threads,
                name,
                session_arguments(output, session_option, op_library, precision, max_error),
            )
        ) as loaded:
            await loaded.settle()
            return loaded

    loaded = anyio.run(load)
    if draw is not None:
        try:
            draw.write_text(loaded.model.plan.to_svg(), encoding="utf-8")
        except OSError as error:
            raise aionn.BadDataError(f"cannot write {str(draw)!r}: {error.strerror}") from error
    views.show_model(loaded, as_json=as_json)


@app.command()
def bench(
    model: Model,
    files: Files = None,
    callers: Annotated[
        int, typer.Option(min=1, max=_MAX_CALLERS, metavar="N", help="Concurrent callers of the second row.")
    ] = 16,
    seconds: Annotated[
        float,
        typer.Option("--seconds", metavar="SECONDS", callback=positive_time, help="Time for each row."),
    ] = 3.0,
    compare: Annotated[
        bool, typer.Option(help="Also time each device: those given, or all that are present.")
    ] = True,
    columns: ColumnNames = None,
    delimiter: Delimiter = ",",
    decimal_comma: DecimalComma = False,
    encoding: Encoding = "utf-8",
    dim: Dimensions = None,
    seed: Seed = 0,
    name: Name = None,
    output: ChosenOutputs = None,
    session_option: SessionOptions = None,
    op_library: OpLibraries = None,
    precision: LowerPrecision = None,
    max_error: MaxError = None,
    device: Devices = None,
    fallback: Fallback = None,
    threads: Threads = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Measure latency and throughput, for one caller and for many, and compare the devices."""
    dialect = Dialect.from_options(delimiter, decimal_comma, encoding)
    input_options = InputOptions(files or (), dim or (), seed, columns, dialect)
    options = ModelOptions(
        model,
        device or None,
        fallback,
        threads,
        name,
        session_arguments(output, session_option, op_library, precision, max_error),
    )

    # The precision is compared with the original, which the other tables show.
    lowered, options = options, replace(options, session={**options.session, "precision": None})

    async def measure_all() -> Bench:
        async with open_model(options) as loaded:
            inputs = input_options.complete(loaded.model.inputs)
            await loaded.settle()
            with inputs.explaining_refusal():
                results = await measure_loads(loaded.model, inputs.values, callers, seconds, timeout)
        precisions = []
        if precision is not None:
            precisions = [PrecisionRow("original", loaded.model.weight_bytes, results)]
            precisions.append(await compare_precision(lowered, inputs, callers, seconds, timeout))
        names = await devices_to_compare(options) if compare else []
        compared = await compare_devices(options, names, inputs.values, seconds, timeout)
        return Bench(loaded, inputs, results, compared, precisions)

    views.show_bench(anyio.run(measure_all), as_json=as_json)


app.command()(serve)


@app.command()
def devices(as_json: Json = False) -> None:
    """List the devices, and why any cannot be used here."""
    views.show_devices(anyio.run(aionn.list_devices), as_json=as_json)
