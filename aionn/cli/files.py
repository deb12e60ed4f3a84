"""Reading inputs from files, and saving outputs to them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import aionn
from aionn.cli.values import jsonable, standard_array, type_text

_OTHER_FORMATS = {
    b"PK": "it is a zip archive such as .npz; save each array with numpy.save",
    b"\x80": "it is a pickle, which could run code; save the array with numpy.save",
}


def named_paths(arguments: Sequence[str]) -> dict[str, Path]:
    """Parse `NAME=FILE` arguments."""
    paths: dict[str, Path] = {}
    for argument in arguments:
        name, _, path = argument.partition("=")
        if not name or not path:
            raise aionn.BadDataError(
                f"expected NAME=FILE, got {argument!r}; `aionn inspect MODEL` lists the names"
            )
        if name in paths:
            raise aionn.BadDataError(f"{name!r} is given twice")
        # A shell leaves the ~ of --save=NAME=~/file alone.
        paths[name] = Path(path).expanduser() if path.startswith("~/") else Path(path)
    return paths


def read_input(name: str, path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if _is_json(path) else _read_npy(path)
    except Exception as error:  # NumPy's header parser lets many kinds of exception out.
        raise aionn.BadDataError(f"cannot read input {name!r} from {path}: {_reason(error)}") from error


def _read_npy(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.peek(len(np.lib.format.MAGIC_PREFIX))
        if not start.startswith(np.lib.format.MAGIC_PREFIX):
            known = (why for magic, why in _OTHER_FORMATS.items() if start.startswith(magic))
            raise ValueError(next(known, "it is not a .npy file, and its name does not end in .json"))
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            if "Object arrays" in str(error):
                raise ValueError(
                    "it holds pickled objects, which could run code; save text with dtype=str, or use .json"
                ) from error
            raise ValueError(f"it is cut short or damaged ({error})") from error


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


def check_destinations(paths: Mapping[str, Path], outputs: Mapping[str, aionn.TensorSpec]) -> None:
    """Refuse before the run what could not be saved after it."""
    if len({path.absolute() for path in paths.values()}) < len(paths):
        raise aionn.BadDataError("--save names one file twice; give each output its own")
    for name, path in paths.items():
        if name not in outputs:
            raise aionn.BadDataError(f"cannot save {name!r}: the model's outputs are {list(outputs)}")
        if path.suffix.lower() not in (".npy", ".json"):
            raise aionn.BadDataError(f"cannot save {name!r} to {path}: the name must end in .npy or .json")
        if not path.parent.is_dir():
            raise aionn.BadDataError(f"cannot save {name!r} to {path}: there is no folder {path.parent}")


def save_output(name: str, value: Any, path: Path) -> None:
    if not _is_json(path) and not isinstance(value, np.ndarray):
        raise aionn.BadDataError(
            f"cannot save {name!r} ({type_text(value)}) to {path}: .npy holds only a tensor, so use .json"
        )
    try:
        with path.open("wb") as file:
            if _is_json(path):
                file.write(json.dumps(jsonable(value), allow_nan=False).encode())
            else:
                np.save(file, standard_array(value), allow_pickle=False)
    except OSError as error:
        raise aionn.BadDataError(f"cannot save {name!r} to {path}: {_reason(error)}") from error


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
