"""A call with more rows than a run may have, as several runs one after another."""

from __future__ import annotations

from aionn.errors import OpFailedError
from aionn.execution.attempt import Values
from aionn.execution.batching.batch import Run
from aionn.execution.batching.guard import AVOID_DEVICE, Guard
from aionn.execution.call import Call
from aionn.scheduling.lane import Lane


async def run_in_parts(guard: Guard, run: Run, copying: Lane, call: Call, values: Values) -> Values | None:
    """None if the proof does not cover this call, which must then run whole."""
    layout = guard.layout
    parts = await call.offload(copying, lambda: layout.cut(values, guard.settings.max_size))
    if parts is None:
        return None
    each = call.in_parts()
    results = [await run(each, part) for part in parts]
    try:
        return await call.offload(copying, lambda: layout.rejoin(results, parts))
    except OpFailedError as error:
        guard.give_up(f"{error} {AVOID_DEVICE}", call.context)
        return None
