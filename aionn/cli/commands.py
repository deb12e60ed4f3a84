"""The commands and their options."""

from __future__ import annotations

import math
from functools import partial
from pathlib import Path
from typing import Annotated

import anyio
import typer

import aionn
from aionn.cli import views
from aionn.cli.bench import Measurement, measure
from aionn.cli.compare import Comparison, compare_devices, devices_to_compare
from aionn.cli.files import check_destinations, named_paths, save_output
from aionn.cli.loading import InputOptions, Inputs, LoadedModel, ModelOptions, open_model, working

_MAX_CALLERS = 10_000  # Below the engine's queue limit.

app = typer.Typer(
    help="Run, inspect and time ONNX models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _positive_time(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds < math.inf:
        raise typer.BadParameter("must be a number of seconds above 0")
    return seconds


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"aionn {aionn.__version__}", flush=True)
        raise typer.Exit


Model = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://OWNER/REPO/PATH.")]
Files = Annotated[
    list[str] | None,
    typer.Argument(metavar="NAME=FILE", help="Inputs, as .npy or .json files. The rest are made up."),
]
Devices = Annotated[
    list[str] | None,
    typer.Option("--device", "-d", metavar="NAME", help="Run only on this device. Repeat it for several."),
]
Fallback = Annotated[
    bool | None,
    typer.Option("--fallback/--no-fallback", help="Let the CPU take over. On unless --device is given."),
]
Threads = Annotated[int | None, typer.Option(min=1, metavar="N", help="CPU threads. Default: all cores.")]
Timeout = Annotated[
    float | None, typer.Option(metavar="SECONDS", callback=_positive_time, help="The deadline of each call.")
]
Dimensions = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=N", help="The size of a dimension of made-up inputs. Repeatable."),
]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The seed of made-up inputs.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of tables.")]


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
        typer.Option(metavar="NAME=FILE", help="Save an output as .npy or .json. Repeatable."),
    ] = None,
    dim: Dimensions = None,
    seed: Seed = 0,
    device: Devices = None,
    fallback: Fallback = None,
    threads: Threads = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Run a model once and show its outputs."""
    input_options = InputOptions(files or (), dim or (), seed)
    destinations = named_paths(save or ())

    async def run_once() -> tuple[LoadedModel, Inputs, aionn.Outputs]:
        async with open_model(ModelOptions(model, device or None, fallback, threads)) as loaded:
            check_destinations(destinations, loaded.model.outputs)
            inputs = input_options.complete(loaded.model.inputs)
            with working("Running"), inputs.explaining_refusal():
                return loaded, inputs, await loaded.model.run(inputs.values, timeout=timeout)

    loaded, inputs, outputs = anyio.run(run_once)
    for name, path in destinations.items():
        save_output(name, outputs[name], path)
    views.show_run(loaded, inputs, outputs, as_json=as_json)


@app.command()
def inspect(
    model: Model,
    draw: Annotated[Path | None, typer.Option(metavar="FILE.svg", help="Draw the plan as a picture.")] = None,
    device: Devices = None,
    fallback: Fallback = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Show a model's inputs and outputs, and where it would run."""
    if draw is not None and draw.suffix.lower() != ".svg":
        raise aionn.BadDataError(f"--draw writes SVG, so its file must end in .svg, not {draw.name!r}")

    async def load() -> LoadedModel:
        async with open_model(ModelOptions(model, device or None, fallback, threads)) as loaded:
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
        typer.Option("--seconds", metavar="SECONDS", callback=_positive_time, help="Time for each row."),
    ] = 3.0,
    compare: Annotated[
        bool, typer.Option(help="Also time each device: those given, or all that are present.")
    ] = True,
    dim: Dimensions = None,
    seed: Seed = 0,
    device: Devices = None,
    fallback: Fallback = None,
    threads: Threads = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Measure latency and throughput, for one caller and for many, and compare the devices."""
    input_options = InputOptions(files or (), dim or (), seed)
    options = ModelOptions(model, device or None, fallback, threads)

    async def measure_all() -> tuple[LoadedModel, Inputs, list[Measurement], list[Comparison]]:
        async with open_model(options) as loaded:
            inputs = input_options.complete(loaded.model.inputs)
            call = partial(loaded.model.run, inputs.values, timeout=timeout)
            with inputs.explaining_refusal():
                results = [await measure(call, count, seconds) for count in sorted({1, callers})]
        names = await devices_to_compare(options) if compare else []
        return loaded, inputs, results, await compare_devices(options, names, inputs.values, seconds, timeout)

    views.show_bench(*anyio.run(measure_all), as_json=as_json)


@app.command()
def devices(as_json: Json = False) -> None:
    """List the devices, and why any cannot be used here."""
    views.show_devices(anyio.run(aionn.list_devices), as_json=as_json)
