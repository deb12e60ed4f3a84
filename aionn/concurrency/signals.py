"""One-shot outcomes that cross threads, and the coroutines that wait on them without an event loop."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar

from aionn.telemetry import log
from aionn.types.errors import WorkCancelledError

T = TypeVar("T")
Callback = Callable[[], object]


class _Dispatch(threading.local):
    def __init__(self) -> None:
        self.due: deque[Callback] = deque()
        self.draining = False


_dispatch = _Dispatch()


class Signal(Generic[T]):
    """Pending, then a value or an error for good. The first outcome wins.

    It takes no lock, so a signal handler or a finalizer may settle one, and a fork cannot leave one
    locked: each race is decided by a single list or dict operation.
    """

    __slots__ = ("_callbacks", "_outcomes", "done", "error")

    def __init__(self) -> None:
        self._outcomes: list[tuple[Any, BaseException | None]] = []
        self._callbacks: dict[Callback, bool] = {}
        # Copies of what `_outcomes` says. A property would cost a call, ten times in each execution.
        self.done = False
        self.error: BaseException | None = None

    def result(self) -> T:
        value: T
        value, error = self._outcomes[0]
        if error is not None:
            raise error
        return value

    def settle(self, value: T | None = None, error: BaseException | None = None) -> bool:
        """Record the outcome and run the callbacks on this thread. False if it had one already."""
        if self.done:
            return False
        outcome, outcomes = (value, error), self._outcomes
        outcomes.append(outcome)
        # A loser of the race sets them too, so that it is done for whoever has tried to settle it.
        self.error = outcomes[0][1]
        self.done = True
        if outcomes[0] is not outcome:
            return False
        if callbacks := self._callbacks:
            dispatch = _dispatch
            for callback in callbacks.copy():
                # Whoever pops a callback runs it: `subscribe` may be claiming the same one right now.
                if callbacks.pop(callback, False):
                    dispatch.due.append(callback)
            if not dispatch.draining:
                _drain()
        return True

    def follow(self, done: Signal[T]) -> None:
        """Take the outcome of a signal that is done."""
        self.settle(*done._outcomes[0])

    def subscribe(self, callback: Callback) -> bool:
        """Call `callback` once this is done. If it is done already, return False and never call it."""
        self._callbacks[callback] = True
        return not (self.done and self._callbacks.pop(callback, False))

    def when_done(self, callback: Callback) -> None:
        self._callbacks[callback] = True
        if self.done and self._callbacks.pop(callback, False):
            callback()

    def unsubscribe(self, callback: Callback) -> None:
        self._callbacks.pop(callback, None)

    def __await__(self) -> Generator[Signal[Any], None, T]:
        """For a `Fiber` only. Tasks of an event loop wait through `aionn.concurrency.loops`."""
        if not self.done:
            yield self
        return self.result()


def _drain() -> None:
    """Run callbacks one after another, not inside each other, so that a long chain needs no stack."""
    due = _dispatch.due
    _dispatch.draining = True
    try:
        while due:
            try:
                due.popleft()()
            except Exception as fault:  # It must not keep the others from running, nor end this thread.
                log.internal_error(fault)
    finally:
        _dispatch.draining = False


def after_the_others(callback: Callback) -> None:
    """Run `callback` once the callbacks that are already due on this thread have run."""
    _dispatch.due.append(callback)
    if not _dispatch.draining:
        _drain()


def settled(value: T | None = None, error: BaseException | None = None) -> Signal[T]:
    signal: Signal[T] = Signal()
    signal.settle(value, error)
    return signal


def first_of(*signals: Signal[Any]) -> Signal[None]:
    """Settles when one of `signals` is done, and then lets go of them all."""
    gate: Signal[None] = Signal()
    for signal in signals:
        signal.when_done(gate.settle)

    def let_go() -> None:
        for signal in signals:
            signal.unsubscribe(gate.settle)

    gate.when_done(let_go)
    return gate


class Fiber(Signal[T]):
    """Runs a coroutine that awaits only signals: at once, then on whichever thread settles each one.

    That thread may be a device's worker or a caller's event loop, so the coroutine must not block.
    """

    __slots__ = ("_coroutine",)

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        super().__init__()
        self._coroutine = coroutine
        self._resume()

    def _resume(self) -> None:
        try:
            while not self._coroutine.send(None).subscribe(self._resume):
                pass
        except StopIteration as stop:
            value, error = stop.value, None
        except Exception as failure:
            value, error = None, failure
        else:
            return
        self.settle(value, error)


class Once(Generic[T]):
    """Work that starts for the first who asks. All who ask share its outcome.

    After a failure that `retry_after` accepts, the next who asks starts it again.
    """

    def __init__(self, retry_after: Callable[[BaseException], bool] = lambda _error: False) -> None:
        self._retry_after = retry_after
        # At most one item. `setdefault` decides who starts, without a lock.
        self._shared: dict[None, Signal[T]] = {}

    @property
    def started(self) -> Signal[T] | None:
        return self._shared.get(None)

    def get(self, start: Callable[[], Signal[T]]) -> Signal[T]:
        mine: Signal[T] = Signal()
        if (shared := self._shared.setdefault(None, mine)) is not mine:
            return shared
        try:
            work = start()
        except BaseException as error:  # No thread could be started, or Ctrl-C. Others wait already.
            self._shared.clear()
            if isinstance(error, Exception):
                mine.settle(error=error)
                return mine
            mine.settle(error=WorkCancelledError("the work was interrupted as it began"))
            raise

        def finish() -> None:
            if work.error is not None and self._retry_after(work.error):
                self._shared.clear()
            mine.follow(work)

        work.when_done(finish)
        return mine


async def ended(*signals: Signal[Any]) -> None:
    """Wait in a fiber until all `signals` are done, whatever their outcomes."""
    for signal in signals:
        if not signal.done:
            await first_of(signal)


def after_all(signals: list[Signal[Any]], callback: Callback) -> None:
    """Call `callback` once all `signals` are done: now, or on the thread that settles the last."""
    Fiber(ended(*signals)).when_done(callback)


async def unless_stopped(signal: Signal[Any], stopped: Signal[None]) -> None:
    """Like `ended`, but raise the error of `stopped` if that comes first."""
    if not signal.done:
        await first_of(signal, stopped)
        if not signal.done:
            stopped.result()
