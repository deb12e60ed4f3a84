"""The `aionn` command."""

from __future__ import annotations

import io
import sys

import aionn
from aionn.cli.commands import app
from aionn.cli.terminal import print_error

__all__ = ["main"]


def main() -> None:
    """Run the command line, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's names may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="aionn")
    except (aionn.AionnError, OSError, MemoryError) as error:
        print_error(error)
        sys.exit(1)
