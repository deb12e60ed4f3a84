"""Waiting for an execution's dependencies, on no worker."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from aionn.concurrency.events import Event, as_event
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


class Dependencies:
    __slots__ = ("_callback", "_pending", "events", "timeout_after")

    def __init__(self, events: Any, timeout_after: Any) -> None:
        self.timeout_after = check_seconds("timeout_after_fence", timeout_after)
        if type(events) is not list and (not isinstance(events, Iterable) or hasattr(events, "__await__")):
            raise BadDataError(f"events must be a list, such as [event], not {events!r:.80}")
        self.events = list(map(as_event, events))
        self._pending: dict[Signal[Any], Callback] = {}
        # At most one item. Popping it decides who ends the wait.
        self._callback: list[Callback] = []

    def are_pending(self) -> bool:
        """False if all have signalled, or one has failed."""
        for event in self.events:
            if not (signal := event._signal).done:
                self._pending[signal] = partial(self._arrived, signal)
            elif signal.error is not None:
                self._pending.clear()
                break
        return bool(self._pending)

    def waits_for(self, kind: type) -> bool:
        return any(isinstance(signal, kind) for signal in self._pending.copy())

    def when_ready(self, callback: Callback) -> None:
        """Call it once: when those that were pending have signalled, when one fails, or on `end_wait`."""
        watches = self._pending.copy()
        self._callback.append(callback)
        for signal, watch in watches.items():
            signal.when_done(watch)
        if not self._callback:  # The wait ended meanwhile, and may have missed some of these.
            _unsubscribe(watches)

    def end_wait(self, _call: object = None) -> None:
        try:
            callback = self._callback.pop()
        except IndexError:
            return
        if self._pending:
            _unsubscribe(self._pending.copy())
            self._pending.clear()
        callback()

    def _arrived(self, signal: Signal[Any]) -> None:
        self._pending.pop(signal, None)
        if not self._pending or signal.error is not None:
            self.end_wait()

    def conclude(self) -> Gaps | None:
        """Raise if one has failed. Otherwise give what the stages before left unwritten, if anything."""
        events, self.events = self.events, []
        for event in events:
            if event._signal.error is not None:
                raise _failure(event)
        chains = []
        for event in events:
            value = event._signal.result()
            # A list may be from `asyncio.gather`.
            is_list = type(value) is list and value and type(value[0]) is Outputs
            for item in value if is_list else (value,):
                if type(item) is Outputs and item._gaps is not None:
                    chains.append(item._gaps)
        return Gaps.joined(chains) if chains else None


def _unsubscribe(watches: dict[Signal[Any], Callback]) -> None:
    # A fence that never signals must not collect the calls that gave up on it.
    for signal, watch in watches.items():
        signal.unsubscribe(watch)


def _failure(event: Event[Any]) -> _DependencyFailed:
    cause = event._take_failure()
    assert cause is not None
    root, links = (cause.root, cause.links + 1) if isinstance(cause, _DependencyFailed) else (cause, 1)
    error = _DependencyFailed(f"a dependency failed, so nothing ran: {type(root).__name__}: {root}")
    error.root, error.links = root, links
    error.__cause__ = cause if links <= _LONGEST_CAUSE_CHAIN else root
    return error
