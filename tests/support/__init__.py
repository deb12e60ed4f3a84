"""Helpers that many tests share."""

import time

import anyio
import pytest

import aionn


async def until(condition, seconds=20):
    """Wait for a state, and fail the test if it never comes."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the awaited state never came"
        await anyio.sleep(0.001)


def fails(*codes, match=None):
    """`pytest.raises` for an aionn error whose code has one of the given names."""
    return pytest.raises(aionn.AionnError, match=match, check=lambda error: error.code.name in codes)


def attempts(report):
    return [(attempt.step, attempt.device, attempt.code.name) for attempt in report.attempts]
