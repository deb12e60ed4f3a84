"""The models on offer: their names and versions, their readiness, and their replacement."""

from __future__ import annotations

import contextvars
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import anyio

from aionn import AionnError, BadDataError, CompiledModel
from aionn.concurrency import loops
from aionn.concurrency.signals import Signal
from aionn.serve.datatypes import can_be_sent
from aionn.serve.failures import HttpError, quoted
from aionn.serve.response import opening
from aionn.telemetry import log

# A probe waits this long for a warm-up, and stays within the second that probes usually get.
_PROBE_SECONDS = 0.5


def check_name(name: Any, version: Any) -> None:
    if not isinstance(name, str) or not name.isprintable() or "/" in name or name in ("", ".", "..", "stats"):
        raise BadDataError(
            f"{quoted(name)} cannot be a model's name, which is a part of its URL. "
            "Use printable text without a slash, other than 'stats'."
        )
    if type(version) is not int or not 0 <= version < 2**63:
        raise BadDataError(f"the version of {name!r} must be a whole number, 0 or more, not {version!r}")


class Served:
    """One version of a model. `users` counts the requests that have chosen it and not yet run."""

    def __init__(self, name: str, version: int, model: CompiledModel) -> None:
        check_name(name, version)
        if not isinstance(model, CompiledModel):
            raise BadDataError(f"{name!r} must be a model from `await aionn.load(...)`, not {quoted(model)}")
        for spec in model.inputs.values():
            if spec.required and not can_be_sent(spec):
                raise BadDataError(
                    f"model {name!r} cannot be served: its input {spec.name!r} is a {spec}, which the "
                    "protocol cannot carry. Call it from a route of your own."
                )
        self.name = name
        self.version = version
        self.model = model
        self.opening = opening(name, version)
        self.warm = False
        self.users = 0
        self.unused: anyio.Event | None = None
        self._warming: Signal[None] | None = None

    @property
    def ready(self) -> bool:
        return self.warm and self.model.alive

    async def warm_up(self) -> None:
        self.warm = False
        try:
            # A lazy or unloaded model is ready as it is, unless its last load failed.
            if self.model.loaded or not self.model.alive:
                await self.model.warm_up()
        except BadDataError as error:
            # Only the made-up inputs are at fault, so real requests may well succeed.
            self._log("serve.warm_up_refused", error)
        except AionnError as error:
            self._log("serve.warm_up_failed", error)
            raise
        self.warm = True

    def warming(self) -> Signal[None]:
        """A warm-up in a task of its own, shared by all who ask. It also restarts a device that has died."""
        if self._warming is None or self._warming.done:
            self._warming = loops.TaskStarter().start(self.warm_up, contextvars.Context(), Signal())
        return self._warming

    async def drain(self) -> None:
        """For one that is out of the catalogue, so that it gets no new users."""
        if self._warming is not None:
            await loops.wait(self._warming)
        if self.users:
            self.unused = anyio.Event()
            await self.unused.wait()

    def _log(self, event: str, error: AionnError) -> None:
        log.emit(logging.WARNING, event, model=self.name, version=self.version, reason=str(error))


async def probe(models: Sequence[Served]) -> bool:
    """Whether all are ready. Asking begins their warm-up, because a mounted app has no lifespan to do it."""
    if waiting := [served.warming() for served in models if not served.ready]:
        with anyio.move_on_after(_PROBE_SECONDS):
            for warming in waiting:
                await loops.wait(warming)
    return all(served.ready for served in models)


class Catalogue:
    def __init__(self) -> None:
        # By the version as a URL spells it, in ascending order.
        self._versions: dict[str, dict[str, Served]] = {}

    def __iter__(self) -> Iterator[Served]:
        return (served for versions in self._versions.values() for served in versions.values())

    def versions(self, name: str) -> dict[str, Served]:
        if (versions := self._versions.get(name)) is None:
            raise HttpError(404, f"there is no model {quoted(name)}. /v2/repository/index lists them.")
        return versions

    def find(self, name: str, version: str | None) -> Served:
        versions = self.versions(name)
        if version is None:
            return next(reversed(versions.values()))
        if version not in versions:
            raise HttpError(404, f"model {name!r} has no version {quoted(version)}, only {list(versions)}")
        return versions[version]

    def put(self, served: Served) -> Served | None:
        """Returns the one that it replaces."""
        versions = self._versions.get(served.name, {})
        key = str(served.version)
        ordered = sorted((versions | {key: served}).items(), key=lambda item: item[1].version)
        self._versions[served.name] = dict(ordered)
        return versions.get(key)

    def pop(self, name: str, version: int) -> Served | None:
        versions = self._versions.get(name, {})
        served = versions.pop(str(version), None)
        if not versions:
            self._versions.pop(name, None)
        return served
