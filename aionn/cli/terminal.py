"""Writing results to stdout, and errors and progress to stderr.

All text goes through `literal`, because names and messages come from the model's author.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn
from rich.table import Table
from rich.text import Text

JSON_FORMAT_VERSION = 1
_PIPE_WIDTH = 10_000  # Wide enough that a row stays one line, for grep.


def literal(text: str) -> Text:
    """Text that is neither read as markup nor able to send the terminal an escape sequence."""
    return Text("".join(char if char.isprintable() else repr(char)[1:-1] for char in text))


def print_lines(text: str, *, stderr: bool = False) -> None:
    console = Console(stderr=stderr, soft_wrap=True)
    for line in text.split("\n"):
        console.print(literal(line))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, numeric: bool = False) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold", justify="right" if numeric else "left")
    for row in rows:
        table.add_row(*map(literal, row))
    if table.row_count:
        console = Console()
        if not console.is_terminal:
            console.width = _PIPE_WIDTH
        console.print(table)
        console.print()


def print_json(document: Mapping[str, Any]) -> None:
    print(json.dumps({"format_version": JSON_FORMAT_VERSION, **document}, allow_nan=False), flush=True)


def print_error(error: BaseException) -> None:
    lines = [f"error: {str(error) or type(error).__name__}", *getattr(error, "__notes__", ())]
    print_lines("\n".join(lines), stderr=True)


def progress_bar(*columns: ProgressColumn) -> Progress:
    """A bar that leaves no trace, and is drawn only when stderr is a terminal."""
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,  # Drawing takes the GIL from what is being measured.
        disable=not console.is_terminal,
    )


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    if seconds < 1:
        return f"{seconds * 1e3:.2f} ms"
    return f"{seconds:.2f} s"
