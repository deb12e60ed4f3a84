"""A call with more rows than a run may have, as several runs one after another."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from aionn.batching.batch import Run
from aionn.batching.settings import Batching
from aionn.batching.verifier import AVOID_DEVICE, BatchVerifier
from aionn.execution.call import Call
from aionn.execution.runner import Values
from aionn.scheduling.pool import WorkerPool, this_thread
from aionn.types.errors import OpFailedError

T = TypeVar("T")

# Each run costs tens of microseconds beside its work, which adds up for a table of a million rows.
_MANY_PARTS = 32
_BRIEF_SECONDS = 0.002


async def run_in_parts(
    verifier: BatchVerifier, run: Run, copying: WorkerPool, call: Call, values: Values, *, on_cpu: bool
) -> Values | None:
    """None if the proof does not cover this call, which must then run whole."""

    async def off_the_loop(work: Callable[[], T], *, is_cheap: bool = False) -> T:
        return work() if is_cheap or this_thread.pool is not None else await call.offload(copying, work)

    collator, size = verifier.collator, verifier.settings.max_size
    if isinstance(fit := collator.fit(values), str):
        return None
    if not await off_the_loop(partial(collator.may_join, values), is_cheap=not collator.rows.values):
        return None
    may_grow = on_cpu and size == Batching().max_size and fit.rows > _MANY_PARTS * size
    are_views = not any(collator.rows.input_axes.values())
    each, stats = call.in_parts(), call.stats
    results: list[Values] = []
    counts: list[int] = []
    start = 0
    while left := fit.rows - start:
        count, before = math.ceil(left / math.ceil(left / size)), stats.driver_time
        part = await off_the_loop(partial(collator.rows_of, values, start, start + count), is_cheap=are_views)
        results.append(await run(each, part))
        counts.append(count)
        start += count
        if may_grow and stats.driver_time - before < _BRIEF_SECONDS:
            size *= 2
    try:
        return await off_the_loop(partial(collator.rejoin, results, counts))
    except OpFailedError as error:
        verifier.give_up(f"{error} {AVOID_DEVICE}", call.context)
        return None
