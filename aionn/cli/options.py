"""The arguments and options that several commands share."""

from __future__ import annotations

import math
from typing import Annotated, Any

import typer

import aionn


def positive_time(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds < math.inf:
        raise typer.BadParameter("must be a number of seconds above 0")
    return seconds


def session_arguments(
    outputs: list[str] | None,
    session_options: list[str] | None,
    op_libraries: list[str] | None,
    precision: str | None,
    max_error: float | None,
) -> dict[str, Any]:
    """These options as keyword arguments of `load`."""
    if malformed := [option for option in session_options or () if "=" not in option]:
        raise typer.BadParameter(f"--session-option wants KEY=VALUE, got {malformed[0]!r}")
    if max_error is not None and precision is None:
        raise typer.BadParameter("--max-error needs --precision")
    bound = {} if max_error is None else {"max_error": max_error}
    return {
        "precision": None if precision is None else aionn.Precision(precision, **bound),
        "outputs": outputs or None,
        "session_options": dict(option.split("=", 1) for option in session_options or ()),
        "op_libraries": op_libraries,
    }


Model = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://OWNER/REPO/PATH.")]
Files = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[NAME=]FILE",
        help="A .csv, .parquet, .npz or .json file of inputs, or NAME=FILE for one, also as .npy."
        " The rest are made up.",
    ),
]
ColumnNames = Annotated[
    str | None,
    typer.Option(
        "--columns", metavar="A,B,...", help="The table's columns for a matrix input, in its order."
    ),
]
Delimiter = Annotated[
    str, typer.Option(metavar="CHARACTER", help="Between a CSV file's cells: ';' or tab, say.")
]
DecimalComma = Annotated[bool, typer.Option("--decimal-comma", help="In CSV files, 1,5 means 1.5.")]
Encoding = Annotated[str, typer.Option(metavar="NAME", help="The encoding of the CSV files that are read.")]
Name = Annotated[str | None, typer.Option("--name", metavar="NAME", help="What messages call the model.")]
ChosenOutputs = Annotated[
    list[str] | None, typer.Option("--output", metavar="NAME", help="Compute only this output. Repeatable.")
]
SessionOptions = Annotated[
    list[str] | None,
    typer.Option("--session-option", metavar="KEY=VALUE", help="A setting of ONNX Runtime. Repeatable."),
]
OpLibraries = Annotated[
    list[str] | None,
    typer.Option("--op-library", metavar="FILE", help="A shared library of custom ops. Repeatable."),
]
LowerPrecision = Annotated[
    str | None,
    typer.Option("--precision", metavar="int8|bf16", help="Use this if it proves accurate and faster."),
]
MaxError = Annotated[
    float | None, typer.Option(metavar="SHARE", help="The error that --precision may have. Default: 0.1.")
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
    float | None, typer.Option(metavar="SECONDS", callback=positive_time, help="The deadline of each call.")
]
Dimensions = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=N", help="The size of a dimension of made-up inputs. Repeatable."),
]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The seed of made-up inputs.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of tables.")]
