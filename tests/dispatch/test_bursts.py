"""Bursts: runs one at a time, with workers and temporaries kept warm."""

import asyncio
import threading

import numpy as np
import pytest
import trio

import aionn
from aionn import ResultCode
from aionn.scheduling import pool
from aionn.testing import FakeDevice
from tests.execution.support import CHAIN_Y, X, chain, devices_of, floats, nonzero
from tests.support import fails, models, until
from tests.support.gate import begin, gated, x
from tests.support.measured import Unrated, heavy


async def test_it_takes_the_arguments_of_a_plain_call(engine):
    model, buffer = await engine.load(models.double()), np.zeros(2, np.float32)
    memory = await engine.allocate([model.inputs["x"], model.outputs["y"]], (2,))
    async with model.burst() as burst:
        for number in range(30):
            assert (await burst([number]))["y"] == (await burst(x=floats(number)))["y"] == 2 * number
        await burst.run(x(1, 2), {"y": memory}, timeout=60, priority=aionn.Priority.HIGH, loop_timeout=1)
        await burst.run({"x": memory}, {"y": buffer})
        for wrong in (
            burst.run({"z": X}),
            burst.run(x(1), timeout="1"),
            burst.run(x(1), priority=9),
            burst(),
        ):
            with fails("BAD_DATA"):
                await wrong
    assert buffer.tolist() == [4, 8]


async def test_a_second_run_at_once_is_refused_but_the_model_and_other_bursts_are_free():
    async with gated(workers=3) as (gate, model), model.burst() as burst, model.burst() as other:
        calls = [await begin(runner.run(x(n))) for n, runner in enumerate([burst, other, model])]
        with fails("BAD_STATE", match="one execution at a time"):
            await burst.run(x(9))
        await gate.holds(3)
        gate.release()
        assert [outputs["y"] for outputs in await asyncio.gather(*calls)] == [0, 2, 4]
        assert (await burst.run(x(3)))["y"] == 6


async def test_it_goes_on_after_a_cancellation_and_a_timeout():
    async with gated() as (gate, model), model.burst() as burst:
        call = await begin(burst.run(x(1)))
        await gate.holds()
        call.cancel()
        await asyncio.wait([call])
        with pytest.raises(aionn.MissedDeadlineError):
            await burst.run(x(2), timeout=0.01)
        gate.release()
        assert (await burst.run(x(3)))["y"] == 6


async def test_it_runs_only_while_it_and_its_model_are_open(engine):
    model = await engine.load(models.double())
    burst = model.burst()
    for _ in range(2):
        with fails("BAD_STATE", match="not open"):
            await burst.run(x(1))
        async with burst:
            with fails("BAD_STATE", match="open already"):
                await burst.__aenter__()
            assert (await burst.run(x(1)))["y"] == 2
    async with burst:
        await model.aclose()
        with fails("BAD_STATE", match="closed"):
            await burst.run(x(1))
    with fails("BAD_STATE", match="closed"):
        await burst.__aenter__()


async def test_temporaries_are_reused_only_in_a_burst():
    seen = []
    text = "g (float[n] x) => (float[n] y) { a = Neg(x)  y = my.Keep(a) }"
    async with aionn.Engine([FakeDevice("npu", supports={"Neg"})]) as engine:
        engine.register_op("Keep", lambda a: seen.append(a) or a, domain="my")
        model = await engine.load(models.parse(text, domains=["my"]))
        async with model.burst() as burst:
            results = [await runner(X + n) for n, runner in enumerate([burst, model, burst])]
    assert [np.shares_memory(seen[0], later) for later in seen[1:]] == [False, True]
    assert [outputs["y"].tolist() for outputs in results] == [(-X - n).tolist() for n in range(3)]


@pytest.mark.parametrize("second", ["cpu", "reference"])
@pytest.mark.parametrize(
    "last",
    [
        "y = Identity(a)",
        "axes = Constant<value_ints = [0]>()  b = Unsqueeze(a, axes)  y = Squeeze(b, axes)",
        "t = Constant<value = bool {1}>()  y = If(t) <then_branch = p () => (float[n] u) { u = Identity(a) },"
        " else_branch = q () => (float[n] v) { v = Neg(a) }>",
    ],
    ids=["identity", "views", "branch"],
)
async def test_outputs_stay_the_callers_for_good(engine, second, last):
    graph = models.parse(f"g (float[n] x) => (float[n] y) {{ a = Neg(x)  {last} }}")
    model = await engine.load(graph, devices=[FakeDevice("npu", supports={"Neg"}), second])
    async with model.burst() as burst:
        results = [(await burst(X + n))["y"] for n in range(3)]
    assert [y.tolist() for y in results] == [(-X - n).tolist() for n in range(3)]


async def test_sizes_may_change_between_its_runs():
    async with aionn.Engine([FakeDevice("npu", supports={"NonZero"})]) as engine:
        model = await engine.load(nonzero())
        assert devices_of(model) == ["npu", "cpu"]
        async with model.burst() as burst:
            for count in (2, 9, 0, 4, 20):
                assert (await burst(np.ones(count)))["y"].tolist() == [[-at for at in range(count)]]


async def test_it_falls_back_as_a_plain_call_does():
    npu = FakeDevice("npu", supports={"Abs"}, faults=[None, ResultCode.OP_FAILED])
    async with aionn.Engine([npu]) as engine, (await engine.load(chain())).burst() as burst:
        results = [await burst(X) for _ in range(3)]
    assert [outputs.report.fell_back for outputs in results] == [False, True, False]
    assert all(outputs["y"].tolist() == CHAIN_Y for outputs in results)


async def test_its_workers_stay_while_idle_ones_end(engine, monkeypatch):
    def workers(name):
        return [thread for thread in threading.enumerate() if thread.name == f"aionn-{name}"]

    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.002)
    kept, idle = [await engine.load(chain(), devices=[FakeDevice(name)]) for name in ("kept", "idle")]
    async with kept.burst() as burst:
        await burst(X)
        warm = workers("kept")
        for _ in range(3):
            await idle(X)
            await until(lambda: not workers("idle"))
        assert workers("kept") == warm != []
    await until(lambda: not workers("kept"))


def test_it_works_under_trio():
    async def main():
        async with aionn.Engine() as engine, (await engine.load(models.double())).burst() as burst:
            return [(await burst([n]))["y"][0] for n in range(20)]

    assert trio.run(main) == list(range(0, 40, 2))


async def test_a_burst_that_outlasts_its_plan_does_not_keep_the_model_open():
    fast = Unrated("fast", remembers=True)
    fast.may_compile.clear()
    async with aionn.Engine([fast]) as engine:
        model = await engine.load(heavy())
        async with model.burst():
            fast.may_compile.set()
            await model.measured()
            assert devices_of(model) == ["fast"]
        del model
        await until(lambda: not fast.open_programs)
