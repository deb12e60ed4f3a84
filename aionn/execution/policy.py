"""What follows an attempt. One pure function, so that every case can be tested."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from aionn.types.codes import ResultCode


class Next(enum.Enum):
    CONTINUE = enum.auto()
    RETRY = enum.auto()
    PARTIAL_FALLBACK = enum.auto()
    FULL_FALLBACK = enum.auto()
    FAIL = enum.auto()
    FAIL_CALLER_BUFFER = enum.auto()
    FAIL_NO_PROGRESS = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Situation:
    code: ResultCode
    stopped: bool
    """The call itself was cancelled, or is out of time."""
    caller_buffer_too_small: bool
    engine_buffer_grew: bool
    may_fall_back: bool
    on_host: bool
    whole_model: bool


def decide(now: Situation) -> Next:
    if now.code is ResultCode.NO_ERROR:
        return Next.CONTINUE
    if now.code is ResultCode.OUTPUT_INSUFFICIENT_SIZE:
        if now.caller_buffer_too_small:
            return Next.FAIL_CALLER_BUFFER
        return Next.RETRY if now.engine_buffer_grew else Next.FAIL_NO_PROGRESS
    # A missed deadline is not listed: while the call has time left, it is only the device's forecast.
    if not now.may_fall_back or now.stopped or now.code in (ResultCode.BAD_DATA, ResultCode.CANCELLED):
        return Next.FAIL
    if now.whole_model:
        return Next.FAIL if now.on_host else Next.FULL_FALLBACK
    return Next.FULL_FALLBACK if now.on_host else Next.PARTIAL_FALLBACK
