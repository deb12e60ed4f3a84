"""Finding models and their versions in the files that the command line names. All of it blocks."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from aionn import AionnError, BadDataError
from aionn.graph import weight_files_of
from aionn.serve.core.config import MODEL_FILE, NO_CONFIG, ModelConfig
from aionn.serve.core.pbtxt import CONFIG_FILE, read_config
from aionn.text.source import MODEL_FILES

_TEXT_SUFFIXES = (".jinja", ".json", ".md", ".onnx", ".safetensors")


@dataclass(frozen=True)
class Found:
    """One model: the source of each version to serve, or the `problem` with all of them.

    Attributes:
        place: Its file or folder, for messages.
        shared: The files that count for every version, beside that version's own.
        is_text: Its source is a folder or a repository with a tokenizer, not a file.
    """

    place: str
    sources: dict[int, str] = field(default_factory=dict)
    config: ModelConfig = NO_CONFIG
    shared: tuple[Path, ...] = ()
    problem: str | None = None
    is_text: bool = False


def find_models(arguments: Sequence[str], *, at_start: bool) -> dict[str, list[Found]]:
    """From arguments of the form `[NAME=]MODEL`. Several may give versions of one name."""
    models: dict[str, list[Found]] = {}
    for argument in arguments:
        for name, found in _expand(argument, at_start):
            for other in models.setdefault(name, []):
                if shared := sorted(other.sources.keys() & found.sources.keys()):
                    raise BadDataError(
                        f"{other.place} and {found.place} are both version {shared[0]} of {name!r}. "
                        "Name them apart, as NAME=MODEL."
                    )
            models[name].append(found)
    return models


def fingerprint(model: Path | None, others: Sequence[Path]) -> object:
    """Something that changes whenever one of these files does, or the weights of one."""
    try:
        models = [model] if model else [file for file in others if file.suffix == ".onnx"]
        files = [
            *models,
            *others,
            *(each.parent / place for each in models for place in weight_files_of(each)),
        ]
        return [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files)]
    except (OSError, AionnError):  # Loading it will say why.
        return object()


def _expand(argument: str, at_start: bool) -> list[tuple[str, Found]]:
    name, equals, source = argument.partition("=")
    if not equals or "/" in name or os.path.exists(argument):
        name, source = "", argument
    if source.startswith("hf://"):
        parts = PurePosixPath(source.removeprefix("hf://")).parts
        return [
            (
                name or "".join(parts[1:2]).partition("@")[0],
                Found(source, {1: source}, is_text=len(parts) == 2),
            )
        ]
    path = Path(source)
    # A file that has gone since the start fails alone. Of a folder, nobody knows which models it had.
    if not path.exists() and (at_start or path.suffix.lower() != ".onnx"):
        raise BadDataError(f"{source!r} does not exist. Give a file, a folder or an hf:// name.")
    if not path.is_dir():
        return [(name or path.stem, Found(source, {1: source}))]
    if (own := _read_folder(path)) is not None:
        return [(name or path.resolve().name, own)]
    # A model's folder comes before a file of the same name, and wins.
    if not (found := list(dict(reversed(list(_list_repository(path)))).items())[::-1]):
        raise BadDataError(f"the folder {source} has no .onnx file, and no NAME/VERSION/{MODEL_FILE}")
    if name and len(found) == 1 and Path(found[0][1].place).is_file():
        return [(name, found[0][1])]
    if name:
        raise BadDataError(f"{source} is a folder of models, which have their own names. Drop '{name}='.")
    return found


def _list_repository(root: Path) -> Iterator[tuple[str, Found]]:
    for path in sorted(root.iterdir()):
        if path.name.startswith("."):
            continue
        try:
            if not path.is_dir():
                if path.suffix.lower() == ".onnx":
                    yield path.stem, Found(str(path), {1: str(path)})
            elif (found := _read_folder(path)) is not None:
                yield path.name, found
            elif any(map(_is_version, path.iterdir())):
                yield path.name, Found(str(path), problem=f"no version in {path} has a {MODEL_FILE}")
        except OSError as error:
            yield path.name, Found(str(path), problem=f"{path} cannot be read: {error}")


def _read_folder(folder: Path) -> Found | None:
    """None if it is not the folder of one model."""
    config, shared = NO_CONFIG, list[Path]()
    if has_config := os.path.lexists(folder / CONFIG_FILE):
        try:
            config = read_config(folder)
        except BadDataError as error:
            return Found(str(folder), problem=str(error))
        states = config.sequences.states.values() if config.sequences else ()
        shared = [folder / CONFIG_FILE, *(folder / state.data_file for state in states if state.data_file)]
    versions = {
        int(path.name): _model_in(path, config) for path in sorted(folder.iterdir()) if _is_version(path)
    }
    if not any(map(os.path.lexists, versions.values())):
        if not has_config and (text := _read_text_folder(folder)) is not None:
            return text
        if (own := _model_in(folder, config)).is_file():
            versions = {1: own}
        elif not has_config:
            return None
    chosen = config.choose_versions(versions)
    sources = {version: str(versions.get(version, folder / str(version) / config.file)) for version in chosen}
    problem = None if sources else f"{folder} has no version to serve, such as 1/{config.file}"
    return Found(str(folder), sources, config, tuple(shared), problem)


def _read_text_folder(folder: Path) -> Found | None:
    if not (folder / "tokenizer.json").is_file() or (
        model_of_text(folder) is None and any(folder.rglob("*.onnx"))
    ):
        return None
    return Found(str(folder), {1: str(folder)}, shared=text_files(folder), is_text=True)


def model_of_text(folder: Path) -> Path | None:
    return next(filter(Path.is_file, (folder / name for name in MODEL_FILES)), None)


def text_files(folder: Path) -> tuple[Path, ...]:
    return tuple(
        path for path in sorted(folder.rglob("*")) if path.suffix in _TEXT_SUFFIXES and path.is_file()
    )


def _is_version(path: Path) -> bool:
    return path.name.isascii() and path.name.isdecimal() and path.is_dir()


def _model_in(folder: Path, config: ModelConfig) -> Path:
    """Triton keeps a model with external weights in a folder that is named like a file."""
    path = folder / config.file
    with contextlib.suppress(OSError):
        if path.is_dir():
            return path / MODEL_FILE
    return path
