"""The decision after an attempt, over all of its inputs, against rules written apart from it."""

import dataclasses
import itertools

import pytest

from aionn import ResultCode
from aionn.execution.policy import Next, Situation, decide

FLAGS = [field.name for field in dataclasses.fields(Situation) if field.name != "code"]


def short(s):
    return s.code is ResultCode.OUTPUT_INSUFFICIENT_SIZE


# The first row that matches decides.
ROWS = [
    (lambda s: s.code is ResultCode.NO_ERROR, Next.CONTINUE),
    (lambda s: short(s) and s.caller_buffer_too_small, Next.FAIL_CALLER_BUFFER),
    (lambda s: short(s) and s.engine_buffer_grew, Next.RETRY),
    (short, Next.FAIL_NO_PROGRESS),
    (lambda s: not s.may_fall_back, Next.FAIL),
    (lambda s: s.stopped or s.code.name in {"BAD_DATA", "CANCELLED"}, Next.FAIL),
    (lambda s: s.whole_model and s.on_host, Next.FAIL),
    (lambda s: s.whole_model or s.on_host, Next.FULL_FALLBACK),
    (lambda s: True, Next.PARTIAL_FALLBACK),
]


@pytest.mark.parametrize("code", ResultCode)
def test_every_situation_follows_the_table(code):
    for values in itertools.product([False, True], repeat=len(FLAGS)):
        situation = Situation(code=code, **dict(zip(FLAGS, values, strict=True)))
        assert decide(situation) is next(then for matches, then in ROWS if matches(situation)), situation
