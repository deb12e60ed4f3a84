"""Waiting for an execution's dependencies, on no worker."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from aionn.concurrency.events import Event, as_event, take_failure
from aionn.concurrency.signals import Callback, Signal
from aionn.memory.gaps import Gaps
from aionn.types.arguments import check_seconds
from aionn.types.errors import BadDataError, OpFailedError
from aionn.types.outputs import Outputs

# Beyond this many links, a failure's cause is the first failure, so that its traceback stays printable.
_LONGEST_CAUSE_CHAIN = 8


class _DependencyFailed(OpFailedError):
    root: BaseException
    links = 1


class OutputsWithGaps(Outputs):
    """The outputs of a stage whose chain has left part of a buffer unwritten, for the stages after it."""

    __slots__ = ("gaps",)
    gaps: Gaps


class _Gate(Signal[None]):
    """Settles when all `fences` have signalled, one has failed, or the call is stopped."""

    __slots__ = ("_watches",)

    def __init__(self, fences: set[Signal[Any]], stopped: Signal[None]) -> None:
        super().__init__()
        self._watches: dict[Signal[Any], Callback] = {stopped: self._open}
        if len(fences) == 1:
            self._watches[fences.pop()] = self._open
        else:
            self._watches |= {fence: partial(self._arrived, fence, fences) for fence in fences}
        for signal, callback in (watches := self._watches).items():
            signal.when_done(callback)
        if self._watches is not watches:  # It opened meanwhile, before all could be unsubscribed.
            _leave(watches)

    def _arrived(self, fence: Signal[Any], pending: set[Signal[Any]]) -> None:
        pending.discard(fence)
        if not pending or fence.error is not None:
            self._open()

    def _open(self) -> None:
        watches, self._watches = self._watches, {}
        _leave(watches)
        self.settle()


def _leave(watches: dict[Signal[Any], Callback]) -> None:
    # A fence that never signals must not collect the calls that gave up on it.
    for signal, callback in watches.items():
        signal.unsubscribe(callback)


class Dependencies:
    __slots__ = ("events", "timeout_after")

    def __init__(self, events: Any, timeout_after: Any) -> None:
        self.timeout_after = (
            None if timeout_after is None else check_seconds("timeout_after_fence", timeout_after)
        )
        if type(events) is not list and (not isinstance(events, Iterable) or hasattr(events, "__await__")):
            raise BadDataError(f"events must be a list, such as [event], not {events!r:.80}")
        self.events = list(map(as_event, events))

    def gate(self, stopped: Signal[None]) -> Signal[None] | None:
        """Settles when all have signalled, one has failed, or the call is stopped. None if that is now."""
        pending = set()
        for event in self.events:
            if not event._signal.done:
                pending.add(event._signal)
            elif event._signal.error is not None:
                return None
        return _Gate(pending, stopped) if pending else None

    def conclude(self) -> Gaps | None:
        """Raise if one has failed. Otherwise give what the stages before left unwritten, if anything."""
        events, self.events = self.events, []
        for event in events:
            if event._signal.error is not None:
                raise _failure(event)
        chains = []
        for event in events:
            value = event._signal.result()
            if type(value) is OutputsWithGaps:
                chains.append(value.gaps)
            elif type(value) is list and value and isinstance(value[0], Outputs):  # From `asyncio.gather`.
                chains += [item.gaps for item in value if type(item) is OutputsWithGaps]
        return Gaps.joined(chains) if chains else None


def _failure(event: Event[Any]) -> _DependencyFailed:
    cause = take_failure(event)
    assert cause is not None
    root, links = (cause.root, cause.links + 1) if isinstance(cause, _DependencyFailed) else (cause, 1)
    error = _DependencyFailed(f"a dependency failed, so nothing ran: {type(root).__name__}: {root}")
    error.root, error.links = root, links
    error.__cause__ = cause if links <= _LONGEST_CAUSE_CHAIN else root
    return error
