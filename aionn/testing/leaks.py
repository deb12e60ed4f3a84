"""Finding the calls that one test leaves behind on an engine that many tests share."""

from __future__ import annotations

from aionn.concurrency import loops
from aionn.concurrency.signals import Fiber, ended
from aionn.dispatch.model import models_of
from aionn.engine import Engine
from aionn.execution.call import Call


def calls_in_flight(engine: Engine) -> set[Call]:
    return {call for model in models_of(engine._runtime) for call in model.calls.copy()}


async def cancel_and_wait(calls: set[Call]) -> None:
    for call in calls:
        call.cancel("its test has ended")
    await loops.wait(Fiber(ended(*calls)))
