"""The one module that knows the event loop: it wakes tasks from threads, and rations the loop's time."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel

from aionn.signals import Signal

TURN_BUDGET = 0.001


class _Mailbox:
    """Wakes tasks of one asyncio loop, with a single system call for all that end close together."""

    __slots__ = ("_due", "_scheduled", "loop")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._due: deque[asyncio.Future[None]] = deque()
        self._scheduled = False

    def post(self, future: asyncio.Future[None]) -> None:
        self._due.append(future)
        if not self._scheduled:
            self._scheduled = True
            try:
                self.loop.call_soon_threadsafe(self._drain)
            except RuntimeError:  # The loop has closed, so nobody is left to wake.
                self._due.clear()

    def _drain(self) -> None:
        # Cleared first: a future posted after the last pop must schedule another drain.
        self._scheduled = False
        while self._due:
            future = self._due.popleft()
            if not future.done():
                future.set_result(None)


class _ThreadState(threading.local):
    mailbox: _Mailbox | None = None
    spent = 0.0
    turn = 0


this_thread = _ThreadState()


def _asyncio_loop() -> asyncio.AbstractEventLoop | None:
    loop = asyncio._get_running_loop()
    # Trio as a guest of asyncio has a running loop, but no asyncio task.
    return loop if loop is not None and asyncio.current_task(loop) is not None else None


def _trio_caller() -> Callable[[Callable[[], object]], None]:
    # anyio's own way in from a thread blocks until the loop answers, which a worker must never do.
    token: Any = anyio.lowlevel.current_token().native_token

    def call_soon(callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The run has finished.
            token.run_sync_soon(callback)

    return call_soon


async def wait(signal: Signal[Any]) -> None:
    """Suspend this task until `signal` is done. Cancellation stops only the wait."""
    if signal.done:
        return
    wake: Callable[[], object]
    woken: Any
    if (loop := _asyncio_loop()) is not None:
        mailbox = this_thread.mailbox
        if mailbox is None or mailbox.loop is not loop:
            mailbox = this_thread.mailbox = _Mailbox(loop)
        woken = loop.create_future()
        wake = partial(mailbox.post, woken)
        if not signal.subscribe(wake):
            return
    else:
        event = anyio.Event()
        wake = partial(_trio_caller(), event.set)
        if not signal.subscribe(wake):
            return
        woken = event.wait()
    try:
        await woken
    except BaseException:
        signal.unsubscribe(wake)
        raise


async def wait_to_the_end(signal: Signal[Any], stop: Callable[[], object] | None = None) -> None:
    """Like `wait`, but a cancellation calls `stop` and is passed on only once `signal` is done."""
    try:
        await wait(signal)
    except BaseException as interruption:
        if stop is not None:
            stop()
        if not isinstance(interruption, GeneratorExit):
            while not signal.done:
                # The shield holds off cancel scopes; a further Task.cancel() gets through it.
                with anyio.CancelScope(shield=True), contextlib.suppress(asyncio.CancelledError):
                    await wait(signal)
        raise


async def next_turn() -> bool:
    """Let the loop turn, and tell whether this task may spend loop time in the new turn."""
    state = this_thread
    turn = state.turn
    await (anyio.lowlevel.checkpoint() if _asyncio_loop() is None else asyncio.sleep(0))
    # Only the first task back renews the budget, or each of a thousand would get one of its own.
    if state.turn == turn:
        state.turn += 1
        state.spent = 0.0
    return state.spent < TURN_BUDGET
