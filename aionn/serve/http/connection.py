"""Work that ends when its client disconnects."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
import anyio.lowlevel
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from aionn.serve.core.failures import ClientGoneError

T = TypeVar("T")
A = TypeVar("A")

_ROUND_SECONDS = 0.02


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
    return await watched(work, disconnection, request.receive)


async def watched(work: Awaitable[T], trouble: Callable[[A], Awaitable[Exception]], argument: A) -> T:
    """Await `work`. If `trouble(argument)` returns an error first, cancel it and raise that."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    if task is None:
        return await _watched_on_any_loop(work, trouble, argument)
    watch = _Watch()
    watch.task, watch.trouble, watch.argument, earlier = task, trouble, argument, task.cancelling()
    waiting = _rounds.join(task.get_loop(), watch)
    try:
        return await work
    except asyncio.CancelledError:
        # Anyone else's cancellation must go on, also if it came at the same time as ours.
        if watch.error is not None and task.cancelling() <= earlier + 1:
            raise watch.error from None
        raise
    finally:
        waiting.discard(watch)
        if watch.listener is not None:
            watch.listener.cancel()
            if watch.error is not None:
                watch.error = None  # It has this frame in its traceback.
                task.uncancel()


class _Watch:
    task: asyncio.Task[Any]
    trouble: Callable[[Any], Awaitable[Exception]]
    argument: Any
    error: Exception | None = None
    listener: asyncio.Task[None] | None = None

    async def listen(self) -> None:
        self.error = await self.trouble(self.argument)
        self.task.cancel()


class _Rounds(threading.local):
    """A listening task, or even a timer, for each small request would cost much of its time.

    So the work that begins within one round shares a timer, and gets a listener if it outlasts the next.
    """

    # A thread may run many loops in turn.
    _next: tuple[weakref.ref[asyncio.AbstractEventLoop], set[_Watch]] | None = None

    def join(self, loop: asyncio.AbstractEventLoop, watch: _Watch) -> set[_Watch]:
        coming = self._next
        if coming is None or coming[0]() is not loop:
            coming = self._next = weakref.ref(loop), set()
            loop.call_later(_ROUND_SECONDS, self._close, loop, coming[1], context=contextvars.Context())
        coming[1].add(watch)
        return coming[1]

    def _close(self, loop: asyncio.AbstractEventLoop, watches: set[_Watch]) -> None:
        self._next = None
        if watches:
            loop.call_later(_ROUND_SECONDS, _begin, watches)


def _begin(watches: set[_Watch]) -> None:
    for watch in watches:
        watch.listener = asyncio.create_task(watch.listen())


_rounds = _Rounds()


async def _watched_on_any_loop(
    work: Awaitable[T], trouble: Callable[[A], Awaitable[Exception]], argument: A
) -> T:
    async def listen() -> None:
        failures.append(await trouble(argument))
        group.cancel_scope.cancel()

    failures: list[Exception] = []
    async with anyio.create_task_group() as group:
        group.start_soon(listen)
        try:
            return await work
        except Exception as error:  # Raised outside the group, which would wrap it.
            failures.append(error)
        finally:
            group.cancel_scope.cancel()
    raise failures.pop()


async def disconnection(receive: Receive) -> Exception:
    """For a request whose body has been read."""
    while (await receive())["type"] != "http.disconnect":
        await anyio.lowlevel.checkpoint()
    return ClientGoneError()
