"""Models that are named on the command line: finding their files, and loading them again."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import anyio
import anyio.to_thread

import aionn
from aionn.devices import IsolatedDevice
from aionn.graph import read_graph
from aionn.serve import App
from aionn.telemetry import log

Key = tuple[str, int]

_MODEL_FILE = "model.onnx"


def find_models(arguments: Sequence[str]) -> dict[Key, str]:
    """The source of each name and version, from arguments of the form `[NAME=]MODEL`."""
    found: dict[Key, str] = {}
    for argument in arguments:
        for key, source in _expand(argument):
            if key in found:
                raise aionn.BadDataError(
                    f"{found[key]} and {source} are both version {key[1]} of {key[0]!r}. "
                    "Name them apart, as NAME=MODEL."
                )
            found[key] = source
    return found


def _expand(argument: str) -> list[tuple[Key, str]]:
    name, equals, source = argument.partition("=")
    if not equals or "/" in name or Path(argument).exists():
        name, source = "", argument
    if source.startswith("hf://"):
        parts = PurePosixPath(source.removeprefix("hf://")).parts
        return [((name or "".join(parts[1:2]).partition("@")[0], 1), source)]
    path = Path(source)
    if not path.is_dir():
        return [((name or path.stem, 1), source)]
    if own := _versions(path):
        return [((name or path.resolve().name, version), file) for version, file in own]
    found = [
        ((folder.name, version), file)
        for folder in sorted(path.iterdir())
        if folder.is_dir() and not folder.name.startswith(".")
        for version, file in _versions(folder)
    ]
    if not found:
        raise aionn.BadDataError(
            f"the folder {source} has no NAME/VERSION/{_MODEL_FILE}. "
            f"To serve files of other names, list them, as in {path / '*.onnx'}"
        )
    if name:
        raise aionn.BadDataError(
            f"{source} is a folder of models, which have their own names. Drop '{name}='."
        )
    return found


def _versions(folder: Path) -> list[tuple[int, str]]:
    files = [file for file in folder.glob(f"*/{_MODEL_FILE}") if file.parent.name.isdecimal()]
    if not files and (folder / _MODEL_FILE).is_file():
        return [(1, str(folder / _MODEL_FILE))]
    return sorted((int(file.parent.name), str(file)) for file in files)


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """How every model is loaded. A model is padded on those inputs in `batching.pad` that it has."""

    devices: Sequence[str]
    fallback: bool | None
    isolate: bool
    batching: aionn.Batching | None
    lazy: bool = False
    session: Mapping[str, Any] = field(default_factory=dict)


class Repository:
    def __init__(self, arguments: Sequence[str], engine: aionn.Engine, options: LoadOptions) -> None:
        self.models: dict[Key, aionn.CompiledModel] = {}
        self._arguments = arguments
        self._engine = engine
        self._options = options
        # By model, and kept across reloads: an engine closes its devices only when it closes.
        self._children: dict[str, list[IsolatedDevice]] = {}
        self._reloading = anyio.Lock()

    async def start(self, app: App) -> None:
        for key, source in (await self._find()).items():
            await self._serve(app, key, source)
        inputs = {name for model in self.models.values() for name in model.inputs}
        if unknown := [name for name in self._fills if name not in inputs]:
            raise aionn.BadDataError(f"--pad names {unknown[0]!r}, but the inputs are {sorted(inputs)}")

    async def reload(self, app: App, name: str) -> None:
        """Bring one model in line with its files. `name` is only ever compared with those that are found."""
        async with self._reloading:
            await self._update(app, name, await self._find())

    async def reload_all(self, app: App) -> None:
        """A model that fails to load is logged, and goes on as it was."""
        async with self._reloading:
            try:
                found = await self._find()
            except aionn.AionnError as error:
                log.emit(logging.ERROR, "serve.reload_failed", reason=str(error))
                return
            for name in dict.fromkeys(name for name, _ in [*found, *self.models]):
                try:
                    await self._update(app, name, found)
                except aionn.AionnError as error:
                    log.emit(logging.ERROR, "serve.reload_failed", model=name, reason=str(error))

    @property
    def _fills(self) -> Mapping[str, object]:
        batching = self._options.batching
        return (batching and batching.pad) or {}

    async def _find(self) -> dict[Key, str]:
        try:
            return await anyio.to_thread.run_sync(find_models, self._arguments)
        except OSError as error:
            raise aionn.BadDataError(f"the models cannot be listed: {error}") from error

    async def _update(self, app: App, name: str, found: Mapping[Key, str]) -> None:
        # The highest first and removals last, so that the default version never steps back on the way.
        for key in sorted((key for key in found if key[0] == name), reverse=True):
            await self._serve(app, key, found[key])
        for key in sorted(key for key in self.models if key[0] == name and key not in found):
            await app.remove(name, version=key[1])
            await self.models.pop(key).aclose()
            log.emit(logging.INFO, "serve.removed", model=name, version=key[1])

    async def _serve(self, app: App, key: Key, source: str) -> None:
        name, version = key
        # One that replaces another must show first that it can be loaded.
        lazy = self._options.lazy and key not in self.models
        model = await self._load(name, source, lazy=lazy)
        try:
            # Requests would disturb the comparison of its devices, and the log would name the wrong one.
            if not lazy:
                await model.measured()
            replaced = await app.replace(name, model, version=version)
        except aionn.AionnError:
            await model.aclose()
            raise
        self.models[key] = model
        devices = [] if lazy else list(dict.fromkeys(step.device for step in model.plan.steps))
        log.emit(logging.INFO, "serve.loaded", model=name, version=version, source=source, devices=devices)
        if replaced is not None:
            await replaced.aclose()

    async def _load(self, name: str, source: str, *, lazy: bool) -> aionn.CompiledModel:
        options = self._options
        devices: Sequence[str | aionn.Device] | None = options.devices or None
        fallback, batching = options.fallback, options.batching
        if options.isolate:
            if name not in self._children:
                self._children[name] = self._isolated_devices()
            # The engine's own fallback would run the model in this process.
            devices, fallback = self._children[name], False
        if batching is not None and batching.pad:
            inputs = await _input_names(source)
            fills = {key: fill for key, fill in batching.pad.items() if key in inputs}
            batching = replace(batching, pad=fills or None)
        return await self._engine.load(
            source,
            devices=devices,
            fallback=fallback,
            batch=batching,
            name=name,
            lazy=lazy,
            **options.session,
        )

    def _isolated_devices(self) -> list[IsolatedDevice]:
        names = [name.removeprefix("isolated:") for name in self._options.devices]
        if self._options.fallback or not names:
            names += ["cpu", "reference"]
        threads = self._engine.threads
        return [IsolatedDevice(name, threads, lazy=name == "reference") for name in dict.fromkeys(names)]


async def _input_names(source: str) -> set[str]:
    path = await aionn.download(source) if source.startswith("hf://") else source

    def read() -> set[str]:
        graph = read_graph(path)
        try:
            return set(graph.inputs)
        finally:
            graph.close()

    return await anyio.to_thread.run_sync(read)
