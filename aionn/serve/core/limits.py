"""What one request may be, and how much the server holds at once."""

from __future__ import annotations

import math
from dataclasses import dataclass

from aionn import BadDataError

MIB = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The bounds of an app.

    Attributes:
        body_bytes: A request's body, before and after inflating.
        tensor_bytes: The declared size of a request's inputs together.
        answer_bytes: A request's outputs together, with the text that they become.
        requests: Inference requests in progress.
        held_bytes: The bodies, inputs and answers of all requests in progress.
        transfer_seconds: The time for a body to arrive, and for an answer to be taken.
        sequences: The open sequences of each model with state.
        sequence_seconds: How long a sequence lasts without a request, unless its model's config says.
    """

    body_bytes: int = 64 * MIB
    tensor_bytes: int = 128 * MIB
    answer_bytes: int = 1024 * MIB
    requests: int = 1024
    held_bytes: int = 512 * MIB
    transfer_seconds: float = 60.0
    sequences: int = 4096
    sequence_seconds: float = 60.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            kinds = (int, float) if name.endswith("_seconds") else (int,)
            if type(value) not in kinds or not 0 < value < math.inf:
                raise BadDataError(f"the limit {name} must be a positive {kinds[-1].__name__}, not {value!r}")
