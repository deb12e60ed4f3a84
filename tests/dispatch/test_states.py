"""Whatever happens to a call, on whichever route, it finishes exactly once."""

import asyncio
import collections
import random

import numpy as np
import pytest

import aionn
from aionn import Batching, Priority, ResultCode
from aionn.concurrency.signals import Signal
from aionn.execution.call import MOVES, Call, State
from aionn.testing import FakeDevice
from tests.support import models, until

LOOKUP = "g (int64[n] x) => (float[n] y) { h = Gather(table, x)  y = Neg(h) }"
ROUTES = {"inline", "batch on the loop", "batch", "job", "plan", "parts", "fallback", "fence"}


def test_a_finished_call_stays_finished_and_every_other_can_finish():
    assert set(MOVES) == set(State)
    for state, targets in MOVES.items():
        assert (State.DONE in targets) == bool(targets) == (state is not State.DONE)
        assert State.NEW not in targets
        assert (State.AT_FENCE in targets) == (state is State.NEW)


class Machine:
    """Random steps on one engine. It notes the routes and the outcomes that they led to."""

    def __init__(self, engine, seed):
        self.engine, self.rng = engine, random.Random(seed)
        self.npu = FakeDevice("npu", supports={"Neg"})
        self.models, self.closed, self.fences, self.tasks = {}, [], [], []
        self.routes, self.outcomes = set(), collections.Counter()

    async def load(self, kind):
        source = models.parse(LOOKUP, table=np.arange(100, dtype=np.float32))
        options = {
            "plain": {},
            "batched": {"batch": Batching(8)},
            "patient": {"batch": Batching(8, max_wait=0.001)},
            "split": {"devices": [self.npu, "cpu"], "fallback": True},
            "split and batched": {"devices": [self.npu, "cpu"], "batch": Batching(8)},
        }
        slow = kind == "slow"
        self.models[kind] = await self.engine.load(
            models.counter() if slow else source, **options.get(kind, {})
        )

    async def call(self, model, inputs, fence, options):
        """Its outcome is checked here, so that a wrong one fails the task."""
        is_bad = "x" in inputs and inputs["x"].max() > 99
        try:
            if fence is None:
                outputs = await model.run(inputs, **options)
            else:
                event = model.execution(inputs, **options).start_compute_with_dependencies([fence])
                try:
                    outputs = await event
                finally:
                    event.cancel()
        except aionn.AionnError as error:
            outputs = error
        if isinstance(outputs, aionn.AionnError):
            self.outcomes[outputs.code] += 1
            assert outputs.code is not ResultCode.BAD_DATA or is_bad
            assert not isinstance(outputs, TimeoutError) or options["timeout"] < 1
            return
        self.outcomes[ResultCode.NO_ERROR] += 1
        if "x" in inputs:
            np.testing.assert_array_equal(outputs["y"], -inputs["x"].astype(np.float32), strict=True)
        report = outputs.report
        route = "batch" if report.batch_size > 1 else "job" if model.plan.simple else "plan"
        if report.inline:
            route = "batch on the loop" if report.batch_size > 1 else "inline"
        elif model.batching.enabled and len(inputs["x"]) > 8:
            route = "parts"
        self.routes |= {route, *["fallback"] * report.fell_back, *["fence"] * report.fenced}

    async def submit(self):
        rng = self.rng
        kind = rng.choice([*self.models, "batched", "plain"])
        for _ in range(1 if kind == "slow" else rng.choice([1, 1, 3, 12])):
            inputs = {"x": np.array(rng.choices(range(102), k=rng.choice([1] * 8 + [2, 20])))}
            if kind == "slow":
                inputs = {"n": np.array(rng.choice([10, 3000]))}
            timeout = rng.choice([None, None, None, 60, rng.uniform(0, 0.005)])
            priority = Priority.LOW if kind == "slow" else rng.choice([*Priority])
            if fence := aionn.Event() if rng.random() < 0.15 else None:
                self.fences.append(fence)
            work = self.call(self.models[kind], inputs, fence, {"timeout": timeout, "priority": priority})
            self.tasks.append(asyncio.ensure_future(work))

    async def cancel(self):
        for task in self.rng.sample(self.tasks[-12:], min(2, len(self.tasks))):
            task.cancel()

    async def signal(self):
        while self.fences:
            fence = self.fences.pop()
            await asyncio.to_thread(self.rng.choice([fence.set, fence.set, fence.cancel]))

    async def fail(self):
        self.npu.faults = self.rng.choices([None, ResultCode.OP_FAILED, ResultCode.DEAD_OBJECT], k=4)

    async def pause(self):
        await asyncio.sleep(self.rng.choice([0, 0.002]))

    async def close(self):
        kind = self.rng.choice([*self.models])
        self.closed.append(self.models[kind])
        await self.models[kind].aclose()
        await self.load(kind)


@pytest.mark.parametrize("seed", range(4))
async def test_each_call_finishes_exactly_once(seed, monkeypatch, caplog, set_switch_interval):
    settled = {}

    def settle(call, *outcome):
        settled[call] += 1
        return Signal.settle(call, *outcome)

    def make(call, *arguments, init=Call.__init__):
        init(call, *arguments)
        settled[call] = 0

    monkeypatch.setattr(Call, "__init__", make)
    monkeypatch.setattr(Call, "settle", settle)
    async with aionn.Engine(threads=2, max_pending=30, rest_seconds=0.001) as engine:
        machine = Machine(engine, seed)
        for kind in ("plain", "batched", "patient", "split", "split and batched", "slow"):
            await machine.load(kind)
        steps = {
            machine.submit: 40,
            machine.pause: 30,
            machine.cancel: 12,
            machine.signal: 8,
            machine.fail: 6,
        }
        steps[machine.close] = 0.5
        codes = {"NO_ERROR", "BAD_DATA", "OP_FAILED", "MISSED_DEADLINE_TRANSIENT"}
        if seed % 2:
            set_switch_interval(1e-5)
        # Timing decides some routes, so it goes on until it has seen them all.
        async with asyncio.timeout(120):
            while not (
                machine.routes == ROUTES
                and codes <= {code.name for code in machine.outcomes}
                and machine.closed
                and engine.stats().devices["cpu"].preemptions
            ):
                for step in machine.rng.choices([*steps], [*steps.values()], k=500):
                    await step()
                    await asyncio.sleep(0)
            await machine.signal()
            await asyncio.wait(machine.tasks)
        assert [task.exception() for task in machine.tasks if not task.cancelled() and task.exception()] == []
        await until(lambda: all(settled.values()))
        usages = [model.stats() for model in (*machine.closed, *machine.models.values())]
        assert engine.in_flight == sum(usage.queued + usage.running for usage in usages) == 0
    assert set(settled.values()) == {1}
    assert {call.state for call in settled} == {State.DONE}
    assert sum(usage.completed + sum(usage.errors.values()) for usage in usages) == len(settled)
    assert "internal.error" not in caplog.text
