"""`Repository`: keeps a server's catalogue in line with the files of its models."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread

import aionn
from aionn.devices import IsolatedDevice
from aionn.serve.core.catalogue import no_such_model
from aionn.serve.core.config import ModelConfig
from aionn.serve.core.failures import message_of
from aionn.serve.core.layout import Found, find_models, fingerprint, model_of_text, text_files
from aionn.serve.core.served import Servable, Served, check_name
from aionn.serve.core.server import Server
from aionn.telemetry import log
from aionn.text import Chat
from aionn.text.kinds import kind_of

_UNLOADED = "unloaded"


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """How every model is loaded.

    Attributes:
        batching: A model is padded on those inputs in its `pad` that it has.
        columns: By the name of a model, and `bases` likewise: those of `Embedder.load`.
        session: Further arguments of `load`.
        allows_sequences: False if a sequence's requests may reach different processes.
    """

    devices: Sequence[str]
    fallback: bool | None
    isolate: bool
    batching: aionn.Batching | None
    lazy: bool = False
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    bases: Mapping[str, str] = field(default_factory=dict)
    truncate: bool = False
    session: Mapping[str, Any] = field(default_factory=dict)
    allows_sequences: bool = True


class Repository:
    def __init__(
        self, arguments: Sequence[str], engine: aionn.Engine, options: LoadOptions, server: Server
    ) -> None:
        self._arguments = arguments
        self._engine = engine
        self._options = options
        self._limits, self._catalogue = server.limits, server.catalogue
        # What is being served, each with the fingerprint of its files.
        self._loaded: dict[tuple[str, int], tuple[Served, object]] = {}
        self._unloaded: set[str] = set()
        # By model, and kept across reloads: an engine closes its devices only when it closes.
        self._children: dict[str, list[IsolatedDevice]] = {}
        self._changing = anyio.Lock()
        server.managers = {"load": self.load, "unload": self.unload}

    async def start(self) -> None:
        """It fails for a mistake in the arguments, or if no model at all can be served."""
        models = await self._find(at_start=True)
        for flag, named in (("--columns", self._options.columns), ("--base", self._options.bases)):
            if unknown := [name for name in named if name not in models]:
                raise aionn.BadDataError(f"{flag} names {unknown[0]!r}, but the models are {list(models)}")
        failures = [error for name in models for error in await self._update(name, models[name])]
        if not self._loaded:
            raise failures[0]
        inputs = {name for served in self._catalogue for name in served.model.inputs}
        if not failures and (unknown := [name for name in self._fills if name not in inputs]):
            raise aionn.BadDataError(f"--pad names {unknown[0]!r}, but the inputs are {sorted(inputs)}")

    async def load(self, name: str) -> None:
        """Bring one model in line with its files. `name` is only ever compared with those that are found."""
        async with self._changing:
            found = (await self._find()).get(name, [])
            self._unloaded.discard(name)
            if failures := await self._update(name, found):
                raise failures[0]
            self._catalogue.versions(name)

    async def unload(self, name: str) -> None:
        """It stays so until it is asked for by name."""
        async with self._changing:
            if name not in self._names():
                raise no_such_model(name)
            await self._update(name, [])
            self._unloaded.add(name)
            self._catalogue.problems[name, ""] = _UNLOADED

    async def reload_all(self) -> None:
        async with self._changing:
            try:
                models = await self._find()
            except aionn.AionnError as error:
                log.emit(logging.ERROR, "serve.reload_failed", reason=str(error))
                return
            for name in dict.fromkeys([*models, *self._names()]):
                if name not in self._unloaded:
                    await self._update(name, models.get(name, []))
            log.emit(logging.INFO, "serve.reloaded")

    @property
    def _fills(self) -> Mapping[str, object]:
        batching = self._options.batching
        return (batching and batching.pad) or {}

    def _names(self) -> list[str]:
        return [name for name, _ in (*self._loaded, *self._catalogue.problems)]

    async def _find(self, *, at_start: bool = False) -> dict[str, list[Found]]:
        try:
            return await anyio.to_thread.run_sync(partial(find_models, self._arguments, at_start=at_start))
        except OSError as error:
            raise aionn.BadDataError(f"the models cannot be listed: {error}") from error

    async def _update(self, name: str, places: list[Found]) -> list[aionn.AionnError]:
        """Gives the failures, which are logged and in the index. What they would have replaced stays."""
        failures: dict[str, aionn.AionnError] = {}
        wanted = {version: found for found in places for version in found.sources}
        for found in places:
            if found.problem is not None:
                failures[""] = aionn.BadDataError(found.problem)
        # The highest first and removals last, so that the default version never steps back on the way.
        for version in sorted(wanted, reverse=True):
            try:
                await self._serve(name, version, wanted[version])
            except Exception as error:
                failures[str(version)] = log.as_internal_error(error)
        if not failures or any((name, version) in self._loaded for version in wanted):
            for key in sorted(key for key in self._loaded if key[0] == name and key[1] not in wanted):
                del self._loaded[key]
                await _close(self._catalogue.pop(*key))
                log.emit(logging.INFO, "serve.removed", model=name, version=key[1])
        problems = {key: problem for key, problem in self._catalogue.problems.items() if key[0] != name}
        for label, failure in failures.items():
            # A folder's name may have no UTF-8 form.
            problems[name.encode(errors="replace").decode(), label] = message_of(failure)
            log.emit(logging.ERROR, "serve.load_failed", model=name, version=label, reason=str(failure))
        self._catalogue.problems = problems
        return list(failures.values())

    async def _serve(self, name: str, version: int, found: Found) -> None:
        check_name(name, version)
        source, config = found.sources[version], found.config
        if config.sequences and not self._options.allows_sequences:
            raise aionn.BadDataError(
                f"model {name!r} has sequence_batching, and its requests may reach any of the --workers. "
                "Serve it from a server with one."
            )
        file = None
        if not found.is_text:
            file = await aionn.download(source) if source.startswith("hf://") else Path(source)
        # Before the load, so that a file which changes during it counts as changed next time.
        base = self._options.bases.get(name)
        others = await anyio.to_thread.run_sync(text_files, Path(base)) if base else ()
        files = await anyio.to_thread.run_sync(fingerprint, file, found.shared + others)
        if found.is_text and source.startswith("hf://"):  # Its path has the repository's commit.
            files = await aionn.download(f"{source.rstrip('/')}/tokenizer.json")
        old, old_files = self._loaded.get((name, version), (None, None))
        if old is not None and old_files == files and old.model.alive:
            return
        # One that replaces another must show first that it can be loaded.
        lazy = self._options.lazy and old is None
        options, why_not_text = self._load_options(name, config, lazy=lazy), ""
        given: Servable | None = None
        if file is None:
            try:
                given = await self._load_text(name, source, options)
            except aionn.AionnError as error:
                # A classifier has a tokenizer too, and takes tensors like any other model.
                file = await anyio.to_thread.run_sync(model_of_text, Path(source))
                if file is None or base or (old is not None and old.text is not None):
                    raise
                if not isinstance(error, aionn.BadDataError):  # The hub may be back for the next reload.
                    files = object()
                why_not_text = f"It could not be loaded as a model of text: {error}"
                log.emit(logging.WARNING, "serve.not_text", model=name, reason=str(error))
        if given is None:
            assert file is not None
            given = await self._load(file, config, options)
        try:
            served = Served(name, version, given, self._limits, config)
            served.why_not_text = why_not_text
            # Requests would disturb the comparison of its devices, and the log would name the wrong one.
            if not lazy:
                await served.model.measured()
            await served.warm_up()
        except BaseException:
            await given.aclose()
            raise
        self._loaded[name, version] = served, files
        replaced = self._catalogue.put(served)
        devices = [] if lazy else list(dict.fromkeys(step.device for step in served.model.plan.steps))
        log.emit(logging.INFO, "serve.loaded", model=name, version=version, source=source, devices=devices)
        if config.unused:
            log.emit(logging.WARNING, "serve.config_unused", model=name, settings=list(config.unused))
        await _close(replaced)

    async def _load_text(self, name: str, source: str, options: dict[str, Any]) -> Servable:
        kind = await kind_of(source)
        if kind is Chat:
            if name in self._options.bases:
                raise aionn.BadDataError(
                    f"--base is for embedders and rerankers, and {name!r} is a language model"
                )
            options = {key: value for key, value in options.items() if key != "batch"}
        else:
            options = options | {"truncate": self._options.truncate, "base": self._options.bases.get(name)}
            if self._fills:  # They are found from the mask.
                options["batch"] = replace(options["batch"], pad=None)
        return await kind.load(source, engine=self._engine, **options)

    async def _load(self, file: Path, config: ModelConfig, options: dict[str, Any]) -> aionn.CompiledModel:
        if self._fills:
            async with await self._engine.load(file, lazy=True) as unloaded:
                fills = {key: fill for key, fill in self._fills.items() if key in unloaded.inputs}
            options = options | {"batch": replace(options["batch"], pad=fills or None)}
        states = config.sequences.states if config.sequences else {}
        state = {key: each.output for key, each in states.items()} or None
        return await self._engine.load(
            file, columns=self._options.columns.get(options["name"]), state=state, **options
        )

    def _load_options(self, name: str, config: ModelConfig, *, lazy: bool) -> dict[str, Any]:
        options = self._options
        devices: Sequence[str | aionn.Device] | None = options.devices or None
        fallback, batching = options.fallback, options.batching
        if options.isolate:
            if name not in self._children:
                self._children[name] = self._isolated_devices()
            # The engine's own fallback would run the model in this process.
            devices, fallback = self._children[name], False
        if batching is not None:
            size = config.max_batch_size or batching.max_size
            batching = replace(batching, max_size=size, max_wait=config.max_wait)
        own = {"devices": devices, "fallback": fallback, "batch": batching, "name": name, "lazy": lazy}
        return own | dict(options.session)

    def _isolated_devices(self) -> list[IsolatedDevice]:
        names = [name.removeprefix("isolated:") for name in self._options.devices]
        if self._options.fallback or not names:
            names += ["cpu", "reference"]
        threads = self._engine.threads
        return [IsolatedDevice(name, threads, lazy=name == "reference") for name in dict.fromkeys(names)]


async def _close(served: Served | None) -> None:
    if served is not None:
        await served.drain()
        await served.given.aclose()
