"""Keeping the requests in progress within the limits, at the cost of stalled clients first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic

import anyio

from aionn import ResourceExhaustedError
from aionn.serve.core.failures import RequestError, too_large
from aionn.serve.core.limits import Limits

# A transfer has stalled if it takes longer than this for so many bytes. A mere trickle is no progress.
_STALL_SECONDS = 1.0
_PROGRESS_BYTES = 16 * 1024


@dataclass(slots=True)
class _Transfer:
    scope: anyio.CancelScope
    since: float
    is_upload: bool
    moved: int = 0


class Load:
    """The requests in progress, and the bytes that they hold."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.tickets: set[Ticket] = set()
        self.held = 0
        self.is_closing = False
        # The requests that wait for their clients, in the order of their last progress.
        self.transfers: dict[Ticket, _Transfer] = {}

    def drop_stalled(self, for_whom: Ticket) -> bool:
        """End the transfer that has stalled for longest, if any has."""
        ticket = next((ticket for ticket in self.transfers if ticket is not for_whom), None)
        if ticket is None or monotonic() - self.transfers[ticket].since < _STALL_SECONDS:
            return False
        self.transfers.pop(ticket).scope.cancel()
        # Its task lets go of the memory in the loop's next turn, which the asker cannot wait for.
        ticket.close()
        return True

    def cut_short(self, why: str) -> RequestError:
        """The error for a transfer that was ended."""
        return RequestError(503, "the server is shutting down") if self.is_closing else RequestError(408, why)

    def close(self) -> None:
        """Answers that are on their way may still arrive."""
        self.is_closing = True
        for transfer in self.transfers.values():
            if transfer.is_upload:
                transfer.scope.cancel()


class Ticket:
    """One request's part of the load, from its admission until `close`. `port` is its client's."""

    __slots__ = ("_held", "limits", "load", "port")

    def __init__(self, load: Load, port: int | str = 0) -> None:
        self.limits = load.limits
        if len(load.tickets) >= self.limits.requests and not load.drop_stalled(self):
            raise ResourceExhaustedError(
                f"the server is overloaded: {len(load.tickets)} requests are in progress. Try again later."
            )
        load.tickets.add(self)
        self.load = load
        self.port = port
        self._held = 0

    def make_room(self, size: int) -> None:
        """A request that is alone is never refused, since a retry could not help."""
        load = self.load
        while load.held + size > self.limits.held_bytes and load.held > self._held:
            if not load.drop_stalled(self):
                raise ResourceExhaustedError(
                    f"the server is overloaded: its requests hold {load.held} bytes. Try again later."
                )

    def reserve(self, size: int) -> None:
        """Ask before allocating."""
        load = self.load
        if load.held + size > self.limits.held_bytes:
            self.make_room(size)
        self._held += size
        load.held += size

    def reserve_answer(self, size: int) -> None:
        """Its work is done, so it is refused only by a server that is over its limit without it."""
        if size > self.limits.answer_bytes:
            raise too_large(
                f"the answer would take about {size} bytes, and the limit is {self.limits.answer_bytes}. "
                "Ask for fewer outputs, or for binary data, or send less at a time."
            )
        self.make_room(-self._held)
        self.count(size)

    def count(self, size: int) -> None:
        """Bytes that exist already: they can only keep later requests out."""
        self._held += size
        self.load.held += size

    def hold_only(self, size: int) -> None:
        """Its answer is made, and all else is freed."""
        if self in self.load.tickets:
            self.count(size - self._held)

    @contextlib.contextmanager
    def transfer(self, *, is_upload: bool = False) -> Iterator[None]:
        """A block that waits for the client. It is cut short if it takes too long or stalls a full server."""
        with anyio.move_on_after(self.limits.transfer_seconds) as scope:
            self.load.transfers[self] = _Transfer(scope, monotonic(), is_upload)
            try:
                yield
            finally:
                self.load.transfers.pop(self, None)

    def note_moved(self, size: int) -> None:
        transfers = self.load.transfers
        if (transfer := transfers.get(self)) is not None:
            transfer.moved += size
            if transfer.moved >= _PROGRESS_BYTES:
                transfers[self] = _Transfer(transfers.pop(self).scope, monotonic(), transfer.is_upload)

    def close(self) -> None:
        if self in (load := self.load).tickets:
            load.tickets.remove(self)
            load.held -= self._held
