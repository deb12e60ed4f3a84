"""`Server`: what the protocols of one process serve, and the answers that speak for all its processes."""

from __future__ import annotations

import contextvars
import hashlib
import hmac
import math
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Literal

import anyio
from msgspec import Struct

from aionn import AionnError, BadDataError
from aionn.concurrency import loops
from aionn.concurrency.signals import Signal
from aionn.serve.core import metrics
from aionn.serve.core.admission import Load
from aionn.serve.core.catalogue import Catalogue
from aionn.serve.core.descriptions import (
    IndexEntry,
    ModelStatistics,
    Statistics,
    add_statistics,
    statistics_of,
)
from aionn.serve.core.failures import RequestError, report
from aionn.serve.core.limits import Limits
from aionn.serve.core.pacing import Pacer
from aionn.serve.core.served import probe

Manager = Callable[[str], Awaitable[object]]

LIGHT_LIMITS = Limits(body_bytes=1024, transfer_seconds=10)


class Question(Struct):
    """Without a name it is about all models, and without a version about all of that name."""

    topic: Literal["ready", "index", "statistics", "metrics", "load", "unload"]
    name: str | None = None
    version: str | None = None


class Answer(Struct):
    """One process's."""

    entries: list[IndexEntry] = []
    statistics: list[ModelStatistics] = []
    families: list[metrics.Family] = []
    failure: tuple[int, str] | None = None


async def _no_peers(question: Question) -> list[Answer]:
    return []


class Server:
    """It lives on one event loop.

    Attributes:
        light_load: The requests that run no model, which must get in when `load` is full.
        statuses: How many inference requests each protocol has answered, by its own codes.
        managers: What serves a request to "load" or "unload" a model.
        ask_peers: Gets the answers of the other processes behind the same port.
    """

    def __init__(self, limits: Limits, token: str | None, timeout: float | None, *, access_log: bool) -> None:
        if token is not None and not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
            raise BadDataError("the token must be printable ASCII without spaces, and not empty")
        self.limits = limits
        self.timeout = math.inf if timeout is None else timeout
        self.access_log = access_log
        self.is_guarded = token is not None
        self.catalogue = Catalogue()
        self.load = Load(limits)
        self.light_load = Load(LIGHT_LIMITS)
        self.closing = anyio.Event()
        self.pacer = Pacer()
        self.statuses: dict[str, Counter[Any]] = {"http": Counter()}
        self.managers: dict[str, Manager] = {}
        self.ask_peers: Callable[[Question], Awaitable[list[Answer]]] = _no_peers
        self._token_digest = _digest((token or "").encode())

    def close(self) -> None:
        """It is about to end, and waits for no client any longer."""
        self.closing.set()
        self.load.close()
        self.light_load.close()

    def check_token(self, authorization: bytes) -> None:
        scheme, _, token = authorization.partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(_digest(token.strip()), self._token_digest):
            raise RequestError(401, "this server needs its token, as 'Authorization: Bearer TOKEN'")

    async def unready(self, name: str | None = None, version: str | None = None) -> list[IndexEntry]:
        """Of all models or this one, those that are on offer and not ready in some process."""
        if name is not None:
            version = self.catalogue.find(name, version).version
        answers = await self._ask_all(Question("ready", name, version))
        return [entry for answer in answers for entry in answer.entries if entry.state != "READY"]

    async def index(self, *, only_ready: bool) -> list[IndexEntry]:
        merged: dict[tuple[str, str], IndexEntry] = {}
        for answer in await self._ask_all(Question("index")):
            for entry in answer.entries:
                if merged.setdefault((entry.name, entry.version), entry).state == "READY" and entry.reason:
                    merged[entry.name, entry.version] = entry
        return [entry for entry in merged.values() if entry.state == "READY" or not only_ready]

    async def statistics(self, name: str | None, version: str | None) -> Statistics:
        parts: dict[tuple[str, str], list[ModelStatistics]] = {}
        for answer in await self._ask_all(Question("statistics", name, version)):
            for part in answer.statistics:
                parts.setdefault((part.name, part.version), []).append(part)
        return Statistics(list(map(add_statistics, parts.values())))

    async def metrics(self) -> bytes:
        answers = await self._ask_all(Question("metrics"))
        return metrics.Merged(family for answer in answers for family in answer.families).text()

    async def manage(
        self, action: Literal["load", "unload"], name: str, parameters: Mapping[str, Any]
    ) -> None:
        if parameters.keys() - {"unload_dependents"}:
            raise RequestError(400, "a model is loaded from its own source. Send no config and no files.")
        if action not in self.managers:
            raise RequestError(400, f"this server does not {action} models on request")
        # In a task of its own: if a client that leaves could stop it, processes and versions would differ.
        change = partial(self._ask_all, Question(action, name))
        await loops.result_of(loops.TaskStarter().start(change, contextvars.copy_context(), Signal()))

    async def answer(self, question: Question) -> Answer:
        """For this process alone."""
        try:
            return await self._answer(question)
        except (AionnError, RequestError) as error:
            return Answer(failure=report(error, question.topic))

    async def _ask_all(self, question: Question) -> list[Answer]:
        peers = self.ask_peers(question)
        try:
            own = await self.answer(question)
        finally:
            others = await peers
        for answer in (own, *others):
            if answer.failure is not None:
                raise RequestError(*answer.failure)
        return [own, *others]

    async def _answer(self, question: Question) -> Answer:
        topic, catalogue = question.topic, self.catalogue
        if topic in ("load", "unload"):
            await self.managers[topic](question.name or "")
            return Answer()
        if topic == "metrics":
            return Answer(families=list(metrics.collect(catalogue, self.load, self.statuses)))
        chosen = catalogue.choose(question.name, question.version)
        if topic == "statistics":
            return Answer(statistics=list(map(statistics_of, chosen)))
        if topic == "ready" and question.name is None:
            chosen = [served for served in chosen if not served.failed_to_load] or chosen
        await probe(chosen)
        problems = dict(catalogue.problems) if topic == "index" else {}
        entries = []
        for served in chosen:
            name, version, is_ready = served.name, served.version, served.ready
            problem = problems.pop((name, version), None)
            reason = f"it is as it was, since its new files failed: {problem}" if problem else ""
            entries.append(
                IndexEntry(name=name, version=version, state="READY", reason=reason)
                if is_ready
                else IndexEntry(name=name, version=version, state="UNAVAILABLE", reason=served.why_not_ready)
            )
        for (name, version), reason in problems.items():
            entries.append(IndexEntry(name=name, version=version, state="UNAVAILABLE", reason=reason))
        return Answer(entries)


def _digest(token: bytes) -> bytes:
    # Digests have one length, so the time of a comparison does not even tell the token's.
    return hashlib.sha256(token).digest()
