"""A call with more rows than a run may have, as several runs one after another."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from aionn.errors import OpFailedError
from aionn.execution.attempt import Values
from aionn.execution.batching.batch import Run
from aionn.execution.batching.guard import AVOID_DEVICE, Guard
from aionn.execution.batching.settings import Batching
from aionn.execution.call import Call
from aionn.scheduling.lane import Lane, this_thread

T = TypeVar("T")

# Each run costs tens of microseconds beside its work, which adds up for a table of a million rows.
_MANY_PARTS = 32
_BRIEF_SECONDS = 0.002


async def run_in_parts(
    guard: Guard, run: Run, copying: Lane, call: Call, values: Values, *, on_cpu: bool
) -> Values | None:
    """None if the proof does not cover this call, which must then run whole."""

    async def off_the_loop(work: Callable[[], T], *, is_cheap: bool = False) -> T:
        return work() if is_cheap or this_thread.lane is not None else await call.offload(copying, work)

    layout, size = guard.layout, guard.settings.max_size
    if isinstance(fit := layout.fit(values), str):
        return None
    if not await off_the_loop(partial(layout.may_join, values), is_cheap=not layout.rows.values):
        return None
    may_grow = on_cpu and size == Batching().max_size and fit.rows > _MANY_PARTS * size
    are_views = not any(layout.rows.input_axes.values())
    each, account = call.in_parts(), call.account
    results: list[Values] = []
    counts: list[int] = []
    start = 0
    while left := fit.rows - start:
        count, before = math.ceil(left / math.ceil(left / size)), account.driver_time
        part = await off_the_loop(partial(layout.rows_of, values, start, start + count), is_cheap=are_views)
        results.append(await run(each, part))
        counts.append(count)
        start += count
        if may_grow and account.driver_time - before < _BRIEF_SECONDS:
            size *= 2
    try:
        return await off_the_loop(partial(layout.rejoin, results, counts))
    except OpFailedError as error:
        guard.give_up(f"{error} {AVOID_DEVICE}", call.context)
        return None
