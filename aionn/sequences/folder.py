"""Find a generating model's files: its decoder, its encoder if it has one, and its settings."""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from aionn.graph import fetch
from aionn.graph.hub import Progress
from aionn.types.errors import BadDataError

EXPORT = "Export the model with `optimum-cli export onnx --model NAME FOLDER`."
_DECODERS = ("model.onnx", "decoder_model_merged.onnx")
# Of two that have the same key, the later one counts.
_SETTINGS = ("config.json", "generation_config.json", "genai_config.json")


class Files(NamedTuple):
    """`settings` has the keys of all config files, and those of onnxruntime-genai's model and decoder."""

    decoder: Path
    find_encoder: Callable[[], Path]
    settings: dict[str, Any]


def find_files(source: Any, check_stop: Progress) -> Files:
    """Blocks, and downloads what an "hf://" source needs."""
    if not isinstance(source, str | os.PathLike):
        raise BadDataError(f"load_generator takes a file, a folder or an hf:// name, not {source!r:.60}")
    finder = _Finder(os.fsdecode(source), check_stop)
    settings: dict[str, Any] = {}
    for name in _SETTINGS:
        settings |= _read_settings(finder.first(finder.places(name)))
    for part in ("model", "decoder"):
        settings |= settings[part] if isinstance(settings.get(part), dict) else {}
    named = [os.path.basename(file)] if isinstance(file := settings.get("filename"), str) else []
    names = [finder.file] if finder.file else [*named, *_DECODERS, *(f"onnx/{each}" for each in _DECODERS)]
    decoder = finder.required(names, "a decoder")

    def find_encoder() -> Path:
        # A variant, such as decoder_model_merged_fp16.onnx, goes with the encoder of the same ending.
        ending = decoder.name.removeprefix("decoder_model_merged")
        names = [f"encoder_model{end}" for end in dict.fromkeys([ending, ".onnx"]) if end != decoder.name]
        inner = "" if finder.file or decoder.parent.name != "onnx" else "onnx/"
        return finder.required(
            [place + name for place in dict.fromkeys([inner, ""]) for name in names], "an encoder"
        )

    return Files(decoder, find_encoder, settings)


class _Finder:
    """`file` is the name that the source gives, if it is not a folder."""

    def __init__(self, source: str, check_stop: Progress) -> None:
        self._source, self._check_stop = source, check_stop
        self._is_on_hub = source.startswith("hf://")
        self._refusal: BadDataError | None = None
        if self._is_on_hub:
            source = source.rstrip("/")
            self._folder, self.file = posixpath.split(source) if source.endswith(".onnx") else (source, "")
        elif os.path.isdir(source := os.path.abspath(os.path.expanduser(source))):
            self._folder, self.file = source, ""
        elif os.path.exists(source):
            self._folder, self.file = os.path.split(source)
        else:
            raise BadDataError(f"{self._source!r} does not exist. Give a file, a folder or an hf:// name.")

    def places(self, name: str) -> list[str]:
        """Repositories keep their settings above a folder called onnx."""
        return [name, *([f"../{name}"] if os.path.basename(self._folder) == "onnx" else [])]

    def first(self, names: Iterable[str]) -> Path | None:
        for name in names:
            folder = os.path.dirname(self._folder) if name.startswith("../") else self._folder
            address = f"{folder}/{name.removeprefix('../')}"
            if not self._is_on_hub:
                if os.path.isfile(address):
                    return Path(address)
                continue
            try:
                return fetch(address, self._check_stop)
            except BadDataError as refusal:
                self._refusal = refusal
        return None

    def required(self, names: list[str], what: str) -> Path:
        if (path := self.first(names)) is None:
            said = "" if self._refusal is None else f" {self._refusal}"
            raise BadDataError(f"{self._source!r} has no file for {what}: none of {names}. {EXPORT}{said}")
        return path


def _read_settings(path: Path | None) -> dict[str, Any]:
    try:
        settings = {} if path is None else json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BadDataError(f"{str(path)!r} cannot be read as JSON: {error}") from error
    if not isinstance(settings, dict):
        raise BadDataError(f"{str(path)!r} must hold a JSON object")
    return {key: value for key, value in settings.items() if value is not None}
