"""Waiting for an execution's dependencies, on no worker."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from aionn.errors import BadDataError, OpFailedError
from aionn.events import Event, as_event, take_failure
from aionn.execution.call import check_seconds
from aionn.signals import Callback, Signal

# Beyond this many links, a failure's cause is the first failure, so that its traceback stays printable.
_LONGEST_CAUSE_CHAIN = 8


class _DependencyFailed(OpFailedError):
    root: BaseException
    links = 1


class Dependencies:
    __slots__ = ("events", "timeout_after")

    def __init__(self, events: Any, timeout_after: Any) -> None:
        self.timeout_after = check_seconds("timeout_after_fence", timeout_after)
        if type(events) is not list and (not isinstance(events, Iterable) or hasattr(events, "__await__")):
            raise BadDataError(f"events must be a list, such as [event], not {events!r:.80}")
        self.events = [as_event(event) for event in events]

    def gate(self, stopped: Signal[None]) -> Signal[None] | None:
        """Settles when all have signalled, one has failed, or the call is stopped. None if that is now."""
        signals = [event._signal for event in self.events]
        pending = {signal for signal in signals if not signal.done}
        if not pending or any(signal.error is not None for signal in signals):
            return None
        gate: Signal[None] = Signal()

        def arrived(signal: Signal[Any]) -> None:
            pending.discard(signal)
            if not pending or signal.error is not None:
                gate.settle()

        watches: list[tuple[Signal[Any], Callback]] = [
            (stopped, gate.settle),
            *((signal, partial(arrived, signal)) for signal in pending),
        ]

        def leave() -> None:
            # A fence that never signals must not collect the calls that gave up on it.
            for signal, callback in watches:
                signal.unsubscribe(callback)

        for signal, callback in watches:
            signal.when_done(callback)
        gate.when_done(leave)
        return gate

    def raise_if_failed(self) -> None:
        events, self.events = self.events, []
        for event in events:
            if event._signal.error is not None:
                raise _failure(event)


def _failure(event: Event[Any]) -> _DependencyFailed:
    cause = take_failure(event)
    assert cause is not None
    root, links = (cause.root, cause.links + 1) if isinstance(cause, _DependencyFailed) else (cause, 1)
    error = _DependencyFailed(f"a dependency failed, so nothing ran: {type(root).__name__}: {root}")
    error.root, error.links = root, links
    error.__cause__ = cause if links <= _LONGEST_CAUSE_CHAIN else root
    return error
