"""`Event`: a sync fence that tasks, threads and executions can all wait for."""

from __future__ import annotations

import concurrent.futures
import os
from collections.abc import Generator
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Generic, NoReturn, Protocol, TypeVar

from aionn.concurrency import descriptors, loops
from aionn.concurrency.signals import Signal
from aionn.types.errors import BadDataError, BadStateError, WorkCancelledError
from aionn.types.tensors import TensorSpec

T = TypeVar("T")


class _HasFileno(Protocol):
    def fileno(self) -> int: ...


@dataclass(frozen=True, eq=False)
class PendingOutput:
    """What `Event.output` gives. It is only good as the input of a call."""

    event: Event[Any]
    spec: TensorSpec


class Event(Generic[T]):
    """Pending, then signalled or failed, for good. Thread-safe, with any number of waiters on any loops."""

    __slots__ = ("__weakref__", "_origin", "_readable", "_signal")

    def __init__(self) -> None:
        self._signal: Signal[T] = Signal()
        # Each holds one item, made on first need. `setdefault` decides a race without a lock.
        self._readable: dict[None, descriptors.Readable] = {}
        self._origin: dict[None, TracebackType | None] = {}

    @staticmethod
    def from_fd(fd: int | _HasFileno) -> Event[None]:
        """An event that signals when `fd` becomes readable. It watches a duplicate, and reads nothing."""
        return _DescriptorEvent(descriptors.watch(fd))

    def set(self, value: T | None = None) -> None:
        """Signal it, unless it is done already. Waiters get `value`."""
        self._signal.settle(value)

    def fail(self, error: Exception) -> None:
        """Fail it, unless it is done already. Waiters get `error`."""
        if not isinstance(error, Exception):
            raise BadDataError(f"fail takes an exception object, such as ValueError('why'), not {error!r}")
        self._signal.settle(error=error)

    def cancel(self) -> None:
        """Stop the work behind it, if there is any. Waiters get `CANCELLED`."""
        self._signal.settle(error=WorkCancelledError("the event was cancelled"))

    def done(self) -> bool:
        """Whether it has signalled, failed or been cancelled."""
        return self._signal.done

    async def wait(self) -> T:
        """Its value, or its error. Cancelling this stops only the wait."""
        signal = self._observe()
        await loops.wait(signal)
        if (error := signal.error) is not None:
            # Or every waiter would add its own frames to what the next one sees.
            raise error.with_traceback(self._origin.setdefault(None, error.__traceback__))
        return signal.result()

    def __await__(self) -> Generator[Any, None, T]:
        return self.wait().__await__()

    def output(self, name: str) -> PendingOutput:
        """An output of its execution, to give to another call as an input. That call waits for it."""
        raise BadStateError("only the event of an execution has outputs. Get one from start_compute().")

    def fileno(self) -> int:
        """A descriptor that is readable once the event is done. The event owns it, so keep the event."""
        if not self._readable:
            self._observe()
            mine = descriptors.Readable()
            if self._readable.setdefault(None, mine) is mine:
                self._signal.when_done(mine.set)
        return self._readable[None].fileno()

    def __repr__(self) -> str:
        error = self._signal.error
        state = "pending" if not self.done() else "signalled" if error is None else f"failed with {error!r}"
        return f"<Event {state}>"

    def __reduce__(self) -> NoReturn:
        raise BadDataError("a copy of an Event would never signal. Give another process its fileno().")

    def _observe(self) -> Signal[T]:
        """Its signal, for someone who will wait for it."""
        return self._signal

    def _take_failure(self) -> BaseException | None:
        """Its error, for a dependent that passes it on, so that only the end of a chain is logged."""
        return self._signal.error


class ThreadBoundEvent(Event[T]):
    """Settled by one of our threads, which a forked child does not have."""

    __slots__ = ("_process",)

    def __init__(self, signal: Signal[T]) -> None:
        self._signal = signal
        self._readable = {}
        self._origin = {}
        self._process = os.getpid()

    def _observe(self) -> Signal[T]:
        if not self._signal.done and self._process != os.getpid():
            raise BadStateError("this event was pending when the process forked, and ends only in the parent")
        return self._signal


class _DescriptorEvent(ThreadBoundEvent[None]):
    __slots__ = ()

    def __del__(self) -> None:
        # Whoever waits for it holds it, so nobody is left to tell. A duplicate of its own
        # descriptor may live on, though, and would take the cancellation for a signal.
        if self._process == os.getpid() and not self._readable:
            self.cancel()


def as_event(dependency: Any) -> Event[Any]:
    """Events as they are, and futures as events."""
    if isinstance(dependency, Event):
        dependency._observe()
        return dependency
    event: Event[None] = Event()

    def follow(future: Any) -> None:
        if future.cancelled():
            event.cancel()
        elif (error := future.exception()) is not None:
            event._signal.settle(error=error)
        else:
            event.set(future.result())

    if isinstance(dependency, concurrent.futures.Future):
        dependency.add_done_callback(follow)
    elif not loops.follow_future(dependency, follow):
        raise BadDataError(
            "a dependency must be an aionn.Event, an asyncio future or task, or a concurrent.futures "
            f"future, not {dependency!r:.80}"
        )
    return event
