"""One-shot outcomes that cross threads, and the coroutines that wait on them without an event loop."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar, cast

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

    __slots__ = ("_callbacks", "_outcomes")

    def __init__(self) -> None:
        self._outcomes: list[tuple[T | None, BaseException | None]] = []
        self._callbacks: dict[Callback, bool] = {}

    @property
    def done(self) -> bool:
        return bool(self._outcomes)

    @property
    def error(self) -> BaseException | None:
        return self._outcomes[0][1] if self._outcomes else None

    def result(self) -> T:
        value, error = self._outcomes[0]
        if error is not None:
            raise error
        return cast("T", value)

    def settle(self, value: T | None = None, error: BaseException | None = None) -> bool:
        """Record the outcome and run the callbacks on this thread. False if it had one already."""
        outcomes = self._outcomes
        if outcomes:
            return False
        outcome = (value, error)
        outcomes.append(outcome)
        if outcomes[0] is not outcome:
            return False
        if callbacks := self._callbacks:
            # Whoever pops a callback runs it: `subscribe` may be claiming the same one right now.
            claimed = []
            for callback in callbacks.copy():
                if callbacks.pop(callback, False):
                    claimed.append(callback)
            _run_flat(claimed)
        return True

    def follow(self, done: Signal[T]) -> None:
        """Take the outcome of a signal that is done."""
        self.settle(*done._outcomes[0])

    def subscribe(self, callback: Callback) -> bool:
        """Call `callback` once this is done. If it is done already, return False and never call it."""
        self._callbacks[callback] = True
        return not (self._outcomes and self._callbacks.pop(callback, False))

    def when_done(self, callback: Callback) -> None:
        if not self.subscribe(callback):
            callback()

    def unsubscribe(self, callback: Callback) -> None:
        self._callbacks.pop(callback, None)

    def forget_subscribers(self) -> None:
        self._callbacks.clear()

    def __await__(self) -> Generator[Signal[Any], None, T]:
        """For a `Fiber` only. Tasks of an event loop wait through `aionn.loops`."""
        if not self._outcomes:
            yield self
        return self.result()


def _run_flat(callbacks: list[Callback]) -> None:
    """Run callbacks one after another, not inside each other, so that a long chain needs no stack."""
    dispatch = _dispatch
    due = dispatch.due
    due.extend(callbacks)
    if dispatch.draining:
        return
    dispatch.draining = True
    try:
        while due:
            due.popleft()()
    finally:
        dispatch.draining = False


def after_the_others(callback: Callback) -> None:
    """Run `callback` once the callbacks that are already due on this thread have run."""
    _run_flat([callback])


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
        self._outcomes = []
        self._callbacks = {}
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


async def ended(signal: Signal[Any]) -> None:
    """Wait in a fiber until `signal` is done, whatever its outcome."""
    if not signal.done:
        await first_of(signal)


async def unless_stopped(signal: Signal[Any], stopped: Signal[None]) -> None:
    """Like `ended`, but raise the error of `stopped` if that comes first."""
    if not signal.done:
        await first_of(signal, stopped)
        if not signal.done:
            stopped.result()
