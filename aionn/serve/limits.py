"""What one request may be, and how much the server holds at once."""

from __future__ import annotations

import math
from dataclasses import dataclass

from aionn import BadDataError, ResourceExhaustedError

MIB = 1 << 20
_DEEPEST_JSON = 128


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The bounds of an app.

    Attributes:
        body_bytes: A request's body, before and after inflating.
        tensor_bytes: The declared size of a request's inputs together.
        json_depth: How deep its JSON may nest.
        requests: Inference requests in progress.
        held_bytes: The bodies, inputs and answers of all requests in progress.
        transfer_seconds: The time for a body to arrive, and for an answer to be taken.
    """

    body_bytes: int = 64 * MIB
    tensor_bytes: int = 128 * MIB
    json_depth: int = 32
    requests: int = 1024
    held_bytes: int = 512 * MIB
    transfer_seconds: float = 60.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            kinds = (int, float) if name == "transfer_seconds" else (int,)
            if type(value) not in kinds or not 0 < value < math.inf:
                raise BadDataError(f"the limit {name} must be a positive {kinds[-1].__name__}, not {value!r}")
        if self.json_depth > _DEEPEST_JSON:
            raise BadDataError(f"the limit json_depth can be {_DEEPEST_JSON} at most")


def too_large(message: str) -> ResourceExhaustedError:
    return ResourceExhaustedError(message, persistent=True)


class Load:
    """The requests in progress, and the bytes that they hold."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.requests = 0
        self.held = 0


class Ticket:
    """One request's part of the load, from its admission until `close`."""

    __slots__ = ("_held", "_load", "limits")

    def __init__(self, load: Load) -> None:
        self.limits = load.limits
        if load.requests >= self.limits.requests:
            raise ResourceExhaustedError(
                f"the server is overloaded: {load.requests} requests are in progress. Try again later."
            )
        load.requests += 1
        self._load = load
        self._held = 0

    def reserve(self, size: int) -> None:
        """Ask before allocating. A request that is alone is never refused, since a retry could not help."""
        load = self._load
        if load.held + size > self.limits.held_bytes and load.held > self._held:
            raise ResourceExhaustedError(
                f"the server is overloaded: its requests hold {load.held} bytes. Try again later."
            )
        self._held += size
        load.held += size

    def count(self, size: int) -> None:
        """Bytes that exist already: they can only keep later requests out."""
        self._held += size
        self._load.held += size

    def close(self) -> None:
        self._load.requests -= 1
        self._load.held -= self._held
