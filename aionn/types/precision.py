"""What a user asks of a model's precision, and what is in effect."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from aionn.types.arguments import is_number
from aionn.types.errors import BadDataError

_KINDS = ("int8", "bf16")


@dataclass(frozen=True)
class Precision:
    """A lower precision, and how far its answers may be from the original's.

    Attributes:
        kind: "int8" or "bf16".
        max_error: The largest error to accept on the samples, as `PrecisionStatus.error` measures it.
    """

    kind: str
    max_error: float = 0.1

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or self.kind not in _KINDS:
            raise BadDataError(f"precision must be 'int8' or 'bf16', not {self.kind!r:.60}")
        error = self.max_error
        if not is_number(error) or not 0 < error <= 1:
            raise BadDataError(f"max_error must be above 0 and at most 1, such as 0.05, not {error!r:.60}")


@dataclass(frozen=True, kw_only=True)
class PrecisionStatus:
    """The precision that a model runs in.

    Attributes:
        kind: "int8" or "bf16", or None if the original runs.
        error: How far the lower precision was from the original: the length of the difference over that of
            the answer, for the worst row of any output. An error of 0.1 is a cosine of 0.995.
        speedup: How many times faster than the original it was on the samples.
        reason: What was done and on which inputs it was measured, or why the original runs.
    """

    kind: str | None = None
    error: float | None = None
    speedup: float | None = None
    reason: str | None = None


def check_precision(precision: Any) -> Precision | None:
    return precision if isinstance(precision, Precision | None) else Precision(precision)
