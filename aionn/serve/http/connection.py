"""Work that ends when its client disconnects."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import threading
import weakref
from collections.abc import Awaitable
from typing import Any, TypeVar

import anyio
import anyio.lowlevel
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from aionn.serve.core.failures import ClientGoneError

T = TypeVar("T")

_ROUND_SECONDS = 0.01


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, but cancel it and raise `WorkCancelledError` if the client disconnects first."""
    try:
        # The disconnection comes after the body, which stays available to the handler this way.
        with contextlib.suppress(RuntimeError):  # The handler has streamed it already.
            await request.body()
    except BaseException as error:
        if inspect.iscoroutine(work):
            work.close()
        elif asyncio.isfuture(work):
            work.cancel()
        if isinstance(error, ClientDisconnect):
            raise ClientGoneError from None
        raise
    return await watched(request.receive, work)


async def watched(receive: Receive, work: Awaitable[T]) -> T:
    """`while_connected`, for a request whose body has been read."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    if task is None:
        return await _watched_on_any_loop(receive, work)
    watch = _Watch(task, receive)
    waiting = _rounds.join(task.get_loop(), watch)
    try:
        return await work
    except asyncio.CancelledError:
        # Anyone else's cancellation must go on, also if it came at the same time as ours.
        if watch.fired and task.cancelling() <= watch.earlier_cancellations + 1:
            raise ClientGoneError from None
        raise
    finally:
        waiting.discard(watch)
        if watch.listener is not None:
            watch.listener.cancel()
            if watch.fired:
                task.uncancel()


class _Watch:
    fired = False
    listener: asyncio.Task[None] | None = None

    def __init__(self, task: asyncio.Task[Any], receive: Receive) -> None:
        self._task = task
        self._receive = receive
        self.earlier_cancellations = task.cancelling()

    def begin(self) -> None:
        self.listener = asyncio.create_task(self._listen())

    async def _listen(self) -> None:
        await _disconnection(self._receive)
        self.fired = True
        self._task.cancel()


class _Rounds(threading.local):
    """A listening task, or even a timer, for each small request would cost much of its time.

    So one timer comes round, and only the work that it finds unfinished gets a listener.
    """

    # A thread may run many loops in turn.
    _next: tuple[weakref.ref[asyncio.AbstractEventLoop], set[_Watch]] | None = None

    def join(self, loop: asyncio.AbstractEventLoop, watch: _Watch) -> set[_Watch]:
        coming = self._next
        if coming is None or coming[0]() is not loop:
            coming = self._next = weakref.ref(loop), set()
            loop.call_later(_ROUND_SECONDS, self._begin, coming[1], context=contextvars.Context())
        coming[1].add(watch)
        return coming[1]

    def _begin(self, watches: set[_Watch]) -> None:
        self._next = None
        for watch in watches:
            watch.begin()


_rounds = _Rounds()


async def _watched_on_any_loop(receive: Receive, work: Awaitable[T]) -> T:
    async def listen() -> None:
        await _disconnection(receive)
        group.cancel_scope.cancel()

    failure: Exception = ClientGoneError()
    async with anyio.create_task_group() as group:
        group.start_soon(listen)
        try:
            return await work
        except Exception as error:  # Raised outside the group, which would wrap it.
            failure = error
        finally:
            group.cancel_scope.cancel()
    raise failure


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        await anyio.lowlevel.checkpoint()
