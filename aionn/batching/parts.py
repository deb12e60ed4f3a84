"""A call with more rows than a run may have, as several runs one after another."""

from __future__ import annotations

import math
from functools import partial

from aionn.batching.batch import BatchContext
from aionn.batching.settings import Batching
from aionn.batching.verifier import AVOID_DEVICE
from aionn.execution.context import StepContext, Values
from aionn.types.errors import OpFailedError

# Each run costs tens of microseconds beside its work, which adds up for a table of a million rows.
_MANY_PARTS = 32
_BRIEF_SECONDS = 0.002


async def run_in_parts(
    shared: BatchContext, context: StepContext, inputs: Values, on_cpu: bool
) -> Values | None:
    """None if the proof does not cover this call, which must then run whole."""
    collator, size, pool = shared.verifier.collator, shared.verifier.settings.max_size, shared.copies_on
    if isinstance(key := collator.key_of(inputs), str):
        return None
    if collator.rows.values and not await context.offload(pool, partial(collator.may_join, inputs)):
        return None
    may_grow = on_cpu and size == Batching().max_size and key.rows > _MANY_PARTS * size
    copied = inputs if any(collator.rows.input_axes.values()) else {}  # Parts of the first axis are views.
    each, stats = context.repeated(), context.stats
    results: list[Values] = []
    counts: list[int] = []
    start = 0
    while left := key.rows - start:
        count, before = math.ceil(left / math.ceil(left / size)), stats.driver_time
        part = await context.offload_if_large(
            pool, copied, partial(collator.rows_of, inputs, start, start + count)
        )
        results.append(await shared.run(each, part))
        counts.append(count)
        start += count
        if may_grow and stats.driver_time - before < _BRIEF_SECONDS:
            size *= 2
    try:
        return await context.offload(pool, partial(collator.rejoin, results, counts))
    except OpFailedError as error:
        shared.verifier.give_up(f"{error} {AVOID_DEVICE}", context.variables)
        stats.has_logged = True
        return None
