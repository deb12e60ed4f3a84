"""From the command line's options to a loaded model and its inputs."""

from __future__ import annotations

import csv
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.progress import DownloadColumn, TimeElapsedColumn, TransferSpeedColumn

import aionn
from aionn.cli.dialect import Dialect
from aionn.cli.files import (
    INPUT_SUFFIXES,
    is_table_file,
    parse_paths,
    read_inputs,
    read_table,
    with_declared_keys,
)
from aionn.cli.terminal import progress_bar
from aionn.inputs import ColumnMatcher, check_columns, nearest_hint, read_value
from aionn.inputs.samples import make_up_inputs, open_dimensions


@dataclass(frozen=True)
class ModelOptions:
    source: str
    devices: Sequence[str] | None
    fallback: bool | None
    threads: int | None
    name: str | None
    session: Mapping[str, Any]


@dataclass(frozen=True)
class LoadedModel:
    model: aionn.CompiledModel
    threads: int
    load_time: float

    async def settle(self) -> None:
        """Wait until the engine has chosen among several devices: until then, the plan may change."""
        with working("Choosing devices"):
            await self.model.measured()


@contextmanager
def working(description: str) -> Iterator[None]:
    """Show a moving bar during work of unknown length."""
    with progress_bar(TimeElapsedColumn()) as bar:
        bar.add_task(description, total=None)
        yield


@asynccontextmanager
async def open_model(options: ModelOptions) -> AsyncIterator[LoadedModel]:
    source = await _download(options.source) if options.source.startswith("hf://") else options.source
    async with aionn.Engine(threads=options.threads) as engine:
        with working("Loading"):
            started = time.perf_counter()
            model = await engine.load(
                source,
                devices=options.devices,
                fallback=options.fallback,
                name=options.name,
                **options.session,
            )
            load_time = time.perf_counter() - started
        yield LoadedModel(model, engine.threads, load_time)


async def _download(source: str) -> Path:
    """Fetch a model ahead of `load`, which has no way to show progress."""
    with progress_bar(DownloadColumn(), TransferSpeedColumn()) as bar:
        task = bar.add_task("Downloading", total=None)
        return await aionn.download(
            source, progress=lambda done, total: bar.update(task, completed=done, total=total)
        )


@dataclass(frozen=True)
class Inputs:
    """A value for each input of one model, and which of them were made up."""

    values: dict[str, Any]
    made_up: list[str]
    dimensions: list[str]

    @contextmanager
    def explaining_refusal(self) -> Iterator[None]:
        """Say so when the data that a model refuses may be ours and not the user's."""
        try:
            yield
        except aionn.BadDataError as error:
            if self.made_up:
                resize = f", or set sizes with --dim NAME=N for {self.dimensions}" if self.dimensions else ""
                error.add_note(
                    f"The inputs {self.made_up} were made up. Give real ones as NAME=FILE.npy{resize}."
                )
            raise


def parse_dimensions(arguments: Sequence[str]) -> dict[str, int]:
    """Parse `--dim NAME=N` options."""
    sizes: dict[str, int] = {}
    for argument in arguments:
        name, _, size = argument.rpartition("=")
        if not name or not size.isdecimal() or len(size) > 18:
            raise aionn.BadDataError(f"--dim wants NAME=N with a size of 0 or more, got {argument!r}")
        if sizes.setdefault(name, int(size)) != int(size):
            raise aionn.BadDataError(f"--dim {name} is given twice")
    return sizes


def parse_columns(argument: str | None) -> tuple[str, ...] | None:
    """Parse `--columns A,B,C`, in which a name with a comma stands in double quotes."""
    if argument is None:
        return None
    rows = csv.reader(argument.splitlines(), skipinitialspace=True)
    return check_columns([name.strip() for row in rows for name in row])


class InputOptions:
    """What the user said about inputs. Files are read at once, so a typo fails before any download."""

    def __init__(
        self,
        files: Sequence[str],
        dimensions: Sequence[str],
        seed: int,
        columns: str | None,
        dialect: Dialect,
    ) -> None:
        self._dimensions = parse_dimensions(dimensions)
        self._columns = parse_columns(columns)
        self._seed = seed
        paths = parse_paths(files, INPUT_SUFFIXES)
        table_paths = [(name, path) for name, path in paths if is_table_file(path)]
        if sum(name is None for name, _ in table_paths) > 1:
            raise aionn.BadDataError("a run takes one table. For a table to each input, pass NAME=FILE")
        if self._columns is not None and not table_paths:
            raise aionn.BadDataError(
                "--columns chooses the columns of a CSV or Parquet file, but none is given"
            )
        self._tables = {name: read_table(path, dialect) for name, path in table_paths}
        self._given: dict[str, Any] = {}
        for name, path in (entry for entry in paths if entry not in table_paths):
            for key, value in read_inputs(name, path).items():
                if key in self._given or key in self._tables:
                    raise aionn.BadDataError(f"{key!r} is given twice")
                self._given[key] = value

    def complete(self, specs: Mapping[str, aionn.TensorSpec]) -> Inputs:
        for name in (*self._given, *filter(None, self._tables)):
            if name not in specs:
                hint = nearest_hint(name, specs)
                raise aionn.BadDataError(
                    f"the model has no input {name!r}.{hint} Its inputs are {list(specs)}."
                )
        known = open_dimensions(specs)
        if unknown := [name for name in self._dimensions if name not in known]:
            choice = f"its open dimensions are {known}" if known else "the shapes of its inputs are fixed"
            raise aionn.BadDataError(f"--dim {unknown[0]}: the model has no such dimension; {choice}")
        given = {
            name: read_value(specs[name], with_declared_keys(value, specs[name]))
            for name, value in self._given.items()
        }
        matcher = ColumnMatcher(specs, self._columns)
        # The table without a name comes last, and feeds what is left.
        for target in sorted(self._tables, key=lambda target: target is None):
            given |= self._tables[target].feed(matcher, specs, target, given)
        made_up = make_up_inputs(specs, given, self._dimensions, self._seed)
        values = given | made_up
        return Inputs(
            values={name: values[name] for name in specs if name in values},
            made_up=list(made_up),
            dimensions=open_dimensions({name: specs[name] for name in made_up}),
        )
