"""The one module that knows the event loop: it wakes tasks from threads, and rations the loop's time."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import Context
from functools import partial
from typing import Any, NoReturn, TypeVar

import anyio
import anyio.lowlevel

from aionn.concurrency.signals import Signal, after_the_others
from aionn.types.errors import AionnError, BadStateError, WorkCancelledError

T = TypeVar("T")

TURN_BUDGET = 0.001


class _Mailbox:
    """Wakes tasks of one asyncio loop, with a single system call for all that end close together."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._due: deque[asyncio.Future[None]] = deque()
        self._scheduled = False
        # Its descriptor, while it has one that is open.
        self._bell: list[int] = []
        if sys.platform == "linux" and hasattr(os, "eventfd"):
            # `call_soon_threadsafe` and its socket would make each hand-off half as long again.
            with contextlib.suppress(OSError, NotImplementedError):
                bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
                # Only collection closes it, or a thread that is about to ring might hit a reused descriptor.
                # It is taken out first: a task that is collected with this may ring from its `finally`.
                held = [bell]
                weakref.finalize(self, lambda: os.close(held.pop())).atexit = False
                # The loop holds this mailbox from now until it closes, and should hold no caller's context.
                Context().run(loop.add_reader, bell, self._drain)
                self._bell = held

    def post(self, future: asyncio.Future[None]) -> None:
        self._due.append(future)
        if not self._scheduled:
            self._scheduled = True
            # The system call hands the GIL to the loop, so first let the rest of a batch post too.
            after_the_others(self._ring)

    def _ring(self) -> None:
        if sys.platform == "linux" and self._bell:
            os.eventfd_write(self._bell[0], 1)
            return
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is left to wake.
            self._loop.call_soon_threadsafe(self._drain)

    def _drain(self) -> None:
        try:
            if sys.platform == "linux" and self._bell:
                os.eventfd_read(self._bell[0])
        except BlockingIOError:  # A loop that was interrupted in mid-turn calls this twice for one ring.
            pass
        finally:  # A Ctrl-C that lands in the system call must not leave tasks asleep for good.
            # Cleared before the pops: a future posted after the last one must ring again.
            self._scheduled = False
            while self._due:
                future = self._due.popleft()
                if not future.done():
                    future.set_result(None)


# By the id of the loop, which its mailbox keeps alive.
_mailboxes: weakref.WeakValueDictionary[int, _Mailbox] = weakref.WeakValueDictionary()


class _ThreadState(threading.local):
    spent = 0.0
    turn = 0


this_thread = _ThreadState()


def _asyncio_loop() -> asyncio.AbstractEventLoop | None:
    loop = asyncio._get_running_loop()
    # Trio as a guest of asyncio has a running loop, but no asyncio task.
    return loop if loop is not None and asyncio.current_task(loop) is not None else None


def task_id() -> int:
    loop = asyncio._get_running_loop()
    task = None if loop is None else asyncio.current_task(loop)
    return anyio.get_current_task().id if task is None else id(task)


def _trio_token() -> Any:
    # anyio's own way in from a thread blocks until the loop answers, which a worker must never do.
    return anyio.lowlevel.current_token().native_token


def _wake_trio(token: Any, event: anyio.Event) -> None:
    with contextlib.suppress(RuntimeError):  # The run has finished, so nobody is left to wake.
        token.run_sync_soon(event.set)


async def wait(signal: Signal[Any]) -> None:
    """Suspend this task until `signal` is done. Cancellation stops only the wait."""
    if signal.done:
        return
    wake: Callable[[], object]
    woken: Any
    if (loop := _asyncio_loop()) is not None:
        mailbox = _mailboxes.get(id(loop))
        if mailbox is None:
            mailbox = _mailboxes[id(loop)] = _Mailbox(loop)
        woken = loop.create_future()
        wake = partial(mailbox.post, woken)
        if not signal.subscribe(wake):
            return
    else:
        event = anyio.Event()
        wake = partial(_wake_trio, _trio_token(), event)
        if not signal.subscribe(wake):
            return
        woken = event.wait()
    try:
        await woken
    except BaseException:
        signal.unsubscribe(wake)
        raise


async def result_of(signal: Signal[T]) -> T:
    """Wait for work that others may share. Each who asks gets an exception of its own."""
    await wait(signal)
    if isinstance(signal.error, AionnError):
        raise signal.error._again()
    return signal.result()


async def wait_to_the_end(signal: Signal[Any], stop: Callable[[], object] | None = None) -> None:
    """Like `wait`, but a cancellation calls `stop` and is passed on only once `signal` is done."""
    try:
        await wait(signal)
    except BaseException as interruption:
        await stop_and_wait(signal, stop, interruption)


async def stop_and_wait(
    signal: Signal[Any], stop: Callable[[], object] | None, interruption: BaseException
) -> NoReturn:
    """For a task that was interrupted as it waited for `signal`. It raises once that is done."""
    # Once it is done this task may be garbage, and the collector may run under a lock that `stop` takes.
    if stop is not None and not signal.done:
        stop()
    while not signal.done and not isinstance(interruption, GeneratorExit):
        with _shield():
            try:
                await wait(signal)
            except asyncio.CancelledError as later:
                # Only Task.cancel() gets through the shield. It must win: a cancel scope would
                # swallow its own cancellation, and the task would live on.
                if isinstance(interruption, asyncio.CancelledError):
                    interruption = later
    if isinstance(signal.error, WorkCancelledError):  # A note says that the work was written off.
        for note in getattr(signal.error, "__notes__", ()):
            interruption.add_note(note)
    try:
        raise interruption
    finally:
        del interruption  # This frame is in its traceback.


def _shield() -> contextlib.AbstractContextManager[object]:
    """No cancel scope exists before anyio imports its back end, which takes time and a descriptor."""
    if _asyncio_loop() is not None and "anyio._backends._asyncio" not in sys.modules:
        return contextlib.nullcontext()
    return anyio.CancelScope(shield=True)


def follow_future(future: Any, callback: Callable[[Any], object]) -> bool:
    """Have an asyncio future call back, whichever thread runs its loop. False if it is not one."""
    if not asyncio.isfuture(future):
        return False
    if future.done():
        callback(future)
    elif future.get_loop() is asyncio._get_running_loop():
        future.add_done_callback(callback)
    else:
        try:
            future.get_loop().call_soon_threadsafe(future.add_done_callback, callback)
        except RuntimeError as error:
            raise BadStateError("the event loop of this future has closed, so it can never end") from error
    return True


class TaskStarter:
    """Starts tasks, from any thread, on the event loop where it was made."""

    def __init__(self) -> None:
        loop = _asyncio_loop()
        self._call_soon: Callable[[Callable[[], object]], object]
        if loop is None:
            self._call_soon = _trio_token().run_sync_soon
        else:
            self._call_soon = loop.call_soon_threadsafe
        self._loop = loop
        self._tasks: set[asyncio.Task[None]] = set()

    def start(
        self, function: Callable[[], Awaitable[T]], context: Context, stopped: Signal[None]
    ) -> Signal[T]:
        """Run `function` in a copy of `context`, and cancel it if `stopped` is settled."""
        ended: Signal[T] = Signal()
        # Holds the scope once the task runs, or None if the stop came first and it never will.
        claim: list[anyio.CancelScope | None] = []

        async def task() -> None:
            try:
                with anyio.CancelScope() as scope:
                    claim.append(scope)
                    if claim[0] is scope:
                        ended.settle(await function())
            except Exception as error:
                ended.settle(error=error)
            finally:
                ended.settle(error=RuntimeError("its task was cancelled"))

        def stop() -> None:
            claim.append(None)
            try:
                if (scope := claim[0]) is not None:
                    self._call_soon(scope.cancel)
                    return
            except RuntimeError:  # The loop has closed under the task.
                pass
            ended.settle(error=stopped.error)

        try:
            self._call_soon(lambda: self._spawn(task, context.copy(), ended))
        except RuntimeError:
            ended.settle(error=RuntimeError("the event loop that registered it has closed"))
        stopped.when_done(stop)
        ended.when_done(lambda: stopped.unsubscribe(stop))
        return ended

    def _spawn(
        self, task: Callable[[], Coroutine[Any, Any, None]], context: Context, ended: Signal[Any]
    ) -> None:
        closing = RuntimeError("the event loop that registered it is closing")
        if self._loop is None:
            try:
                sys.modules["trio"].lowlevel.spawn_system_task(task, context=context)
            except RuntimeError:
                ended.settle(error=closing)
            return
        running = self._loop.create_task(task(), context=context)
        self._tasks.add(running)
        running.add_done_callback(self._tasks.discard)
        # A task that is cancelled before its first step never reaches its `finally`.
        running.add_done_callback(lambda _task: ended.settle(error=closing))


@types.coroutine
def next_turn() -> Generator[Any, Any, None]:
    """Let the loop turn, which renews the budget for inline runs."""
    state = this_thread
    turn = state.turn
    if _asyncio_loop() is None:
        yield from anyio.lowlevel.checkpoint().__await__()
    else:
        yield  # What `asyncio.sleep(0)` does, less two frames that every call of a crowd would pay for.
    # Only the first task back renews the budget, or each of a thousand would get one of its own.
    if state.turn == turn:
        state.turn += 1
        state.spent = 0.0
