"""Keeping the requests in progress within the limits, at the cost of stalled clients first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic

import anyio

from aionn import ResourceExhaustedError
from aionn.serve.limits import Limits

# A transfer has stalled if it takes longer than this for so many bytes. A mere trickle is no progress.
_STALL_SECONDS = 1.0
_PROGRESS_BYTES = 16 * 1024


@dataclass(slots=True)
class _Transfer:
    scope: anyio.CancelScope
    since: float
    moved: int = 0


class Load:
    """The requests in progress, and the bytes that they hold."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.requests = 0
        self.held = 0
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


class Ticket:
    """One request's part of the load, from its admission until `close`."""

    __slots__ = ("_held", "_load", "_open", "limits")

    def __init__(self, load: Load) -> None:
        self.limits = load.limits
        if load.requests >= self.limits.requests and not load.drop_stalled(self):
            raise ResourceExhaustedError(
                f"the server is overloaded: {load.requests} requests are in progress. Try again later."
            )
        load.requests += 1
        self._load = load
        self._held = 0
        self._open = True

    def make_room(self, size: int) -> None:
        """A request that is alone is never refused, since a retry could not help."""
        load = self._load
        while load.held + size > self.limits.held_bytes and load.held > self._held:
            if not load.drop_stalled(self):
                raise ResourceExhaustedError(
                    f"the server is overloaded: its requests hold {load.held} bytes. Try again later."
                )

    def reserve(self, size: int) -> None:
        """Ask before allocating."""
        load = self._load
        if load.held + size > self.limits.held_bytes:
            self.make_room(size)
        self._held += size
        load.held += size

    def count(self, size: int) -> None:
        """Bytes that exist already: they can only keep later requests out."""
        self._held += size
        self._load.held += size

    @contextlib.contextmanager
    def transfer(self) -> Iterator[None]:
        """A block that waits for the client. It is cut short if it takes too long or stalls a full server."""
        with anyio.move_on_after(self.limits.transfer_seconds) as scope:
            self._load.transfers[self] = _Transfer(scope, monotonic())
            try:
                yield
            finally:
                self._load.transfers.pop(self, None)

    def note_moved(self, size: int) -> None:
        transfers = self._load.transfers
        if (transfer := transfers.get(self)) is not None:
            transfer.moved += size
            if transfer.moved >= _PROGRESS_BYTES:
                transfers[self] = _Transfer(transfers.pop(self).scope, monotonic())

    def close(self) -> None:
        if self._open:
            self._open = False
            self._load.requests -= 1
            self._load.held -= self._held
