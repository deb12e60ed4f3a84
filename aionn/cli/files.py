"""Reading inputs from files, and saving outputs to them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import aionn
from aionn.cli.dialect import Dialect
from aionn.cli.sheets import to_csv
from aionn.cli.values import jsonable, standard_array, type_text

if TYPE_CHECKING:
    from aionn.cli.tables import TableFile

_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
INPUT_SUFFIXES = (*_TABLE_SUFFIXES, ".npz", ".json")
_OTHER_FORMATS = {
    b"PK": "it is a zip archive such as .npz, which names its arrays; pass it without NAME=",
    b"\x80": "it is a pickle, which could run code; save the array with numpy.save",
}


def parse_paths(arguments: Sequence[str], bare_suffixes: Sequence[str]) -> list[tuple[str | None, Path]]:
    """Parse `NAME=FILE` arguments, and a bare `FILE`, whose name is None."""
    paths: list[tuple[str | None, Path]] = []
    for argument in arguments:
        name, _, path = argument.partition("=")
        # A folder's name may hold "=", as those of a partitioned data set do.
        is_bare = "=" not in argument or os.path.isfile(argument)
        if is_bare and Path(argument).suffix.lower() in bare_suffixes:
            paths.append((None, Path(argument)))
            continue
        if not name or not path:
            raise aionn.BadDataError(
                f"expected NAME=FILE, or a file that ends in {' or '.join(bare_suffixes)}, got {argument!r};"
                " `aionn inspect MODEL` lists the names"
            )
        if any(name == earlier for earlier, _ in paths):
            raise aionn.BadDataError(f"{name!r} is given twice")
        # A shell leaves the ~ of --save=NAME=~/file alone.
        paths.append((name, Path(path).expanduser() if path.startswith("~/") else Path(path)))
    return paths


def is_table_file(path: Path) -> bool:
    return path.suffix.lower() in _TABLE_SUFFIXES


def read_table(path: Path, dialect: Dialect) -> TableFile:
    try:
        from aionn.cli import tables
    except ModuleNotFoundError as error:
        raise aionn.BadStateError(
            f"reading {path} needs the package {error.name!r}. Install it with: pip install 'aionn[tables]'"
        ) from error
    with _reading(f"a table from {path}"):
        return tables.read_csv(path, dialect) if _is_csv(path) else tables.read_parquet(path)


def read_inputs(name: str | None, path: Path) -> dict[str, Any]:
    """The input `name`, or without one, all that the file names."""
    if name is not None:
        with _reading(f"input {name!r} from {path}"):
            return {name: json.loads(path.read_bytes()) if _is_json(path) else _read_npy(path)}
    with _reading(f"inputs from {path}"):
        inputs = json.loads(path.read_bytes()) if _is_json(path) else _read_npz(path)
        if not isinstance(inputs, dict) or not inputs:
            raise ValueError(
                f'it does not name its inputs, as {{"x": [1, 2]}} does; for one input, pass NAME={path}'
            )
        return inputs


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The libraries' parsers let many kinds of exception out.
        raise aionn.BadDataError(f"cannot read {what}: {_reason(error)}") from error


def _read_npz(path: Path) -> dict[str, Any]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        try:
            return dict(archive)
        except ValueError as error:
            raise _unreadable_array(error) from error


def _read_npy(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.peek(len(np.lib.format.MAGIC_PREFIX))
        if not start.startswith(np.lib.format.MAGIC_PREFIX):
            known = (why for magic, why in _OTHER_FORMATS.items() if start.startswith(magic))
            raise ValueError(
                next(known, "it is not a .npy file, and its name does not end in .json, .csv or .parquet")
            )
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            raise _unreadable_array(error) from error


def _unreadable_array(error: ValueError) -> ValueError:
    if "Object arrays" in str(error):
        return ValueError(
            "it holds pickled objects, which could run code; save text with dtype=str, or use .json"
        )
    return ValueError(f"it is cut short or damaged ({error})")


def with_declared_keys(value: Any, spec: aionn.TensorSpec) -> Any:
    """Turn JSON's keys, which are always strings, into integers where the model's maps want those."""
    if spec.element is None:
        return value
    if spec.kind == "optional":
        return with_declared_keys(value, spec.element)
    if spec.kind == "sequence" and isinstance(value, list):
        return [with_declared_keys(item, spec.element) for item in value]
    if isinstance(value, dict) and spec.key_dtype is not None and spec.key_dtype.kind in "iu":
        try:
            return {int(key): item for key, item in value.items()}
        except ValueError as error:
            raise aionn.BadDataError(f"input {spec.name!r} wants integer keys: {error}") from error
    return value


def check_destinations(
    paths: Sequence[tuple[str | None, Path]], outputs: Mapping[str, aionn.TensorSpec]
) -> None:
    """Refuse before the run what could not be saved after it."""
    if len({path.absolute() for _, path in paths}) < len(paths):
        raise aionn.BadDataError("--save names one file twice; give each output its own")
    for name, path in paths:
        if name is not None and name not in outputs:
            raise aionn.BadDataError(f"cannot save {name!r}: the model's outputs are {list(outputs)}")
        if path.suffix.lower() not in (".npy", ".json", ".csv"):
            raise _cannot_save(name, path, "the name must end in .csv, .npy or .json")
        if not path.parent.is_dir():
            raise _cannot_save(name, path, f"there is no folder {path.parent}")


def save_output(name: str | None, outputs: Mapping[str, Any], path: Path, dialect: Dialect) -> None:
    """Without a `name`, all outputs go into one CSV file."""
    try:
        if name is None or _is_csv(path):
            path.write_bytes(to_csv(outputs if name is None else {name: outputs[name]}, dialect))
        elif _is_json(path):
            path.write_bytes(json.dumps(jsonable(outputs[name]), allow_nan=False).encode())
        elif isinstance(value := outputs[name], np.ndarray):
            with path.open("wb") as file:
                np.save(file, standard_array(value), allow_pickle=False)
        else:
            raise aionn.BadDataError(
                f"cannot save {name!r} ({type_text(value)}) to {path}: .npy holds only a tensor, so use .json"
            )
    except aionn.AionnError:
        raise
    except (OSError, ValueError) as error:
        raise _cannot_save(name, path, _reason(error)) from error


def _cannot_save(name: str | None, path: Path, reason: str) -> aionn.BadDataError:
    return aionn.BadDataError(
        f"cannot save {'the outputs' if name is None else repr(name)} to {path}: {reason}"
    )


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
