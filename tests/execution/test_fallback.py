"""What follows a failed attempt in a compound plan."""

import asyncio
import itertools
import logging
import sys

import numpy as np
import pytest
import structlog.testing

import aionn
from aionn import ResultCode
from aionn.execution import breaker
from aionn.testing import FakeDevice
from tests.execution.support import CHAIN_Y, OK, SMALL, TOO_MANY, X, chain, filler, floats, nonzero
from tests.support import attempts, fails, models, until
from tests.support.tampering import Tampered

FAILED = "OP_FAILED"
ALWAYS = ResultCode.OP_FAILED
HEALTHY = [(0, "cpu", OK), (1, "npu", OK), (2, "cpu", OK)]
FELL_BACK = [(0, "cpu", OK), (1, "npu", FAILED), (1, "cpu", OK), (2, "cpu", OK)]
RESTED = [(0, "cpu", OK), (1, "cpu", OK), (2, "cpu", OK)]


@pytest.fixture
def npu():
    return FakeDevice("npu", supports={"Abs"})


@pytest.fixture
async def model(engine, npu):
    return await engine.load(chain(), devices=[npu], fallback=True)


async def route(model):
    outputs = await model(X)
    assert outputs["y"].tolist() == CHAIN_Y
    assert outputs.report.fell_back == (attempts(outputs.report) != HEALTHY)
    return attempts(outputs.report)


async def test_a_failed_step_alone_moves_to_the_cpu_for_that_call(model, npu):
    npu.faults = [ALWAYS]
    assert [await route(model), await route(model)] == [FELL_BACK, HEALTHY]


async def test_a_callers_small_buffer_fails_with_the_shapes(engine):
    npu = FakeDevice("npu", supports={"Neg"})
    model = await engine.load(nonzero(), devices=[npu], fallback=True)
    with fails(SMALL) as caught:
        await model.run({"x": X}, {"y": np.zeros((1, 1), np.int64)})
    assert caught.value.shapes["y"] == (1, 2)
    assert not caught.value.report.fell_back
    assert npu.runs <= 1


async def test_a_callers_small_buffer_wins_over_a_temporary_that_could_grow(engine):
    graph = models.parse("""g (float[n] x) => (int64[1, k] y, int64[1, m] z) {
        y = NonZero(x)  r = Relu(x)  w = NonZero(r)  z = Neg(w)
    }""")
    model = await engine.load(graph, devices=[FakeDevice("npu", supports={"NonZero", "Relu"}), "cpu"])
    with fails(SMALL) as caught:
        await model.run({"x": floats(1, 1, -1)}, {"y": np.zeros((1, 1), np.int64)})
    assert caught.value.shapes["y"] == (1, 3)
    assert set(caught.value.shapes) <= {"y", "z"}
    assert attempts(caught.value.report) == [(0, "npu", SMALL)]


@pytest.mark.parametrize("faults", [[], [ALWAYS]], ids=["on its device", "in its fallback"])
async def test_a_small_buffer_ends_the_plan_there_with_the_shapes_known_so_far(engine, faults):
    graph = models.parse("""g (float[n] x) => (float[n] early, int64[1, k] y, int64[1, k] late) {
        early = Abs(x)  y = NonZero(early)  late = Neg(y)
    }""")
    npu, last = FakeDevice("npu", supports={"NonZero"}, faults=faults), FakeDevice("last", supports={"Neg"})
    model = await engine.load(graph, devices=[npu, last], fallback=True)
    with fails(SMALL) as caught:
        await model.run({"x": X}, {"y": np.zeros((1, 1), np.int64)})
    assert caught.value.shapes == {"early": (3,), "y": (1, 2)}
    tried = [(1, "npu", FAILED), (1, "cpu", SMALL)] if faults else [(1, "npu", SMALL)]
    assert attempts(caught.value.report) == [(0, "cpu", OK), *tried]


async def test_insufficient_size_with_nothing_to_learn_fails_at_once(model, npu):
    npu.faults = itertools.repeat(ResultCode.OUTPUT_INSUFFICIENT_SIZE)
    with fails(FAILED):
        await model(X)
    assert npu.runs == 1


@pytest.mark.parametrize("failures", [1, 2])
async def test_an_error_on_the_cpu_runs_the_whole_model_once_more(engine, npu, failures):
    calls = []

    def flaky(x):
        calls.append(x)
        if len(calls) <= failures:
            raise OSError("flaky")
        return x + 1

    engine.register_op("Flaky", flaky, domain="acme")
    graph = models.parse("g (float[n] x) => (float[n] y) { a = Abs(x)  y = acme.Flaky(a) }", domains=["acme"])
    model = await engine.load(graph, devices=[npu], fallback=True)
    if failures == 1:
        outputs = await model(X)
        assert outputs["y"].tolist() == [3, 1, 4]
        report = outputs.report
    else:
        with fails(FAILED, match="flaky") as caught:
            await model(X)
        assert isinstance(caught.value.__cause__, OSError)
        report = caught.value.report
    assert attempts(report)[:2] == [(0, "npu", OK), (1, "reference", FAILED)]
    assert {attempt.step for attempt in report.attempts[2:]} == {None}
    assert report.fell_back
    assert (len(calls), npu.runs) == (2, 1)


async def test_a_partial_fallback_that_fails_too_is_followed_by_one_full_fallback(unlimited_engine):
    npu = FakeDevice("npu", supports={"ConstantOfShape", "ReduceSum"}, faults=[ALWAYS])
    model = await unlimited_engine.load(filler(), devices=[npu], fallback=True)
    with fails("OUT_OF_MEMORY") as caught:
        await model.run(TOO_MANY)
    assert attempts(caught.value.report) == [
        (0, "cpu", OK),
        (1, "npu", FAILED),
        (1, "cpu", "OUT_OF_MEMORY"),
        (None, "cpu", "OUT_OF_MEMORY"),
    ]


@pytest.mark.parametrize("fallback", [True, False])
async def test_an_empty_tensor_goes_round_a_device_that_cannot_take_one(engine, fallback):
    npu = FakeDevice("npu", supports={"Neg"}, takes_empty_tensors=False)
    model = await engine.load(nonzero(), devices=[npu, "cpu"], fallback=fallback)
    for _ in range(5):
        if fallback:
            outputs = await model(floats(0, 0))
            assert outputs["y"].shape == (1, 0)
            assert attempts(outputs.report)[-1] == (1, "cpu", OK)
        else:
            with fails(FAILED, match="empty"):
                await model(floats(0, 0))
    assert npu.runs == 0
    # Nor is that held against the device.
    assert attempts((await model(floats(0, 1))).report) == [(0, "cpu", OK), (1, "npu", OK)]


async def test_an_empty_tensor_crosses_between_devices_that_take_one(engine):
    devices = [FakeDevice("a", supports={"NonZero"}), FakeDevice("b", supports={"Neg"})]
    outputs = await (await engine.load(nonzero(), devices=devices))(floats(0, 0))
    assert attempts(outputs.report) == [(0, "a", OK), (1, "b", OK)]
    assert (outputs["y"].shape, outputs["y"].dtype) == ((1, 0), np.int64)


def lookup():
    return models.parse("g (int64[n] i) => (float[n] y) { a = Gather(w, i)  y = Neg(a) }", w=floats(1, 2))


async def test_bad_data_never_falls_back(engine):
    model = await engine.load(lookup(), devices=[FakeDevice("npu", supports={"Gather"})], fallback=True)
    with fails("BAD_DATA") as caught:
        await model(np.array([5]))
    assert attempts(caught.value.report) == [(0, "npu", "BAD_DATA")]


async def test_a_device_is_not_blamed_for_data_that_the_cpu_refuses_too():
    npu = FakeDevice("npu", supports={"Gather"}, faults=[ALWAYS] * 5)
    async with aionn.Engine([npu], rest_seconds=1000) as engine:
        model = await engine.load(lookup())
        for _ in range(5):
            with fails("BAD_DATA") as caught:
                await model(np.array([5]))
            assert attempts(caught.value.report) == [(0, "npu", FAILED), (0, "cpu", "BAD_DATA")]
        assert attempts((await model(np.array([1]))).report) == [(0, "npu", OK), (1, "cpu", OK)]


async def test_an_expired_deadline_never_falls_back(model, npu, caplog):
    async with npu.hold():
        with fails("MISSED_DEADLINE_TRANSIENT", "MISSED_DEADLINE_PERSISTENT") as caught:
            await model.run({"x": X}, timeout=0.1)
    assert not caught.value.report.fell_back
    assert "fallback" not in caplog.text


async def test_a_cancellation_never_falls_back(engine, npu, caplog):
    last = FakeDevice("last", supports={"Add"})
    model = await engine.load(chain(), devices=[npu, last], fallback=True)
    async with npu.hold():
        call = asyncio.create_task(model(X))
        await npu.started()
        assert engine.in_flight == 1
        call.cancel()
        await asyncio.wait([call])
    assert call.cancelled()
    assert (engine.in_flight, npu.running, last.runs) == (0, 0, 0)
    assert "fallback" not in caplog.text


async def test_closing_the_model_cancels_a_step_in_progress(model, npu):
    async with npu.hold():
        call = asyncio.create_task(model(X))
        await npu.started()
        await model.aclose()
        with fails("CANCELLED"):
            await call


@pytest.mark.parametrize("code", ["MISSED_DEADLINE_TRANSIENT", "MISSED_DEADLINE_PERSISTENT"])
async def test_a_predicted_miss_with_time_left_falls_back(model, npu, code):
    npu.faults = [ResultCode[code]]
    outputs = await model.run({"x": X}, timeout=100)
    assert attempts(outputs.report)[1:3] == [(1, "npu", code), (1, "cpu", OK)]


async def test_fallback_is_logged(model, npu):
    npu.faults = [None, ResultCode.OUT_OF_MEMORY]
    with structlog.testing.capture_logs() as events:
        await model(X)
        await model(X)
    (warning,) = [event for event in events if event["log_level"] == "warning"]
    assert warning["event"] == "fallback"
    assert {"npu", "OUT_OF_MEMORY"} <= {str(value) for value in warning.values()}


async def test_the_cpu_model_is_prepared_once_and_on_first_need(engine, monkeypatch, caplog):
    caplog.set_level(logging.ERROR)
    npu = FakeDevice("npu", supports={"Abs"}, workers=4)
    model = await engine.load(chain(), devices=[npu], fallback=True)
    cpu = type(engine._runtime.cpu.driver)
    prepared, prepare = [], cpu.prepare
    monkeypatch.setattr(cpu, "prepare", lambda self, graph: prepared.append(graph) or prepare(self, graph))
    await route(model)
    assert prepared == []
    npu.faults = itertools.repeat(ALWAYS)
    await asyncio.gather(*(route(model) for _ in range(20)))
    assert len(prepared) == 1


async def test_a_fallback_keeps_the_deadline(engine):
    npu = FakeDevice("npu", faults=[ALWAYS])
    model = await engine.load(models.counter(), devices=[npu], fallback=True)
    with fails("MISSED_DEADLINE_TRANSIENT", "MISSED_DEADLINE_PERSISTENT") as caught:
        await model.run(models.ENDLESS, timeout=1)
    assert [attempt.device for attempt in caught.value.report.attempts] == ["npu", "cpu"]


async def test_a_fallback_keeps_the_priority():
    npu = FakeDevice("npu", faults=[ALWAYS, ALWAYS])
    async with aionn.Engine(threads=1, inline=False) as engine:
        model = await engine.load(chain(), devices=[npu], fallback=True)
        await model(X)
        counter = await engine.load(models.counter())
        # The one CPU worker has an endless call, and another waits for it.
        running, waiting = (asyncio.create_task(counter.run(models.ENDLESS)) for _ in range(2))
        urgent = asyncio.create_task(model.run({"x": X}, priority=aionn.Priority.HIGH))
        await npu.started(2)
        # The device has one worker, so when this ends the urgent call has moved to the CPU's queue.
        await model(X)
        running.cancel()
        assert (await asyncio.wait_for(urgent, 20)).report.fell_back
        waiting.cancel()
        await asyncio.wait([running, waiting])


async def test_a_device_that_keeps_failing_is_rested_for_that_model(npu):
    npu.faults = [ALWAYS] * 3
    async with aionn.Engine([npu], rest_seconds=1000) as engine:
        model = await engine.load(chain())
        assert [await route(model) for _ in range(6)] == [FELL_BACK] * 3 + [RESTED] * 3
        assert npu.runs == 3
        assert await route(await engine.load(chain())) == HEALTHY


async def test_a_success_clears_the_count_of_failures(npu):
    npu.faults = [ALWAYS, ALWAYS, None] * 3
    async with aionn.Engine([npu], rest_seconds=1000) as engine:
        model = await engine.load(chain())
        assert [await route(model) for _ in range(9)] == [FELL_BACK, FELL_BACK, HEALTHY] * 3


@pytest.fixture
def pass_time(monkeypatch):
    """Stops the clock that rests go by, and gives a function that moves it on."""
    passed = []
    monkeypatch.setattr(breaker, "perf_counter", lambda: sum(passed))
    return passed.append


async def test_a_rested_device_is_probed_ever_more_rarely_until_it_works_again(model, npu, pass_time):
    npu.faults = [ALWAYS] * 5
    assert [await route(model) for _ in range(3)] == [FELL_BACK] * 3
    for rest, probe in [(1, FELL_BACK), (2, FELL_BACK), (4, HEALTHY)]:
        pass_time(rest - 0.25)
        assert await route(model) == RESTED
        pass_time(0.25)
        assert await route(model) == probe
    assert [await route(model) for _ in range(3)] == [HEALTHY] * 3


async def test_only_one_call_at_a_time_probes_a_rested_device(pass_time):
    npu = FakeDevice("npu", supports={"Abs"}, faults=[ALWAYS] * 3, workers=4)
    async with aionn.Engine([npu]) as engine:
        model = await engine.load(chain())
        for _ in range(3):
            await route(model)
        pass_time(1)
        async with npu.hold():
            calls = [asyncio.create_task(route(model)) for _ in range(4)]
            await until(lambda: sum(call.done() for call in calls) == 3)
        assert sorted(await asyncio.gather(*calls)) == [RESTED] * 3 + [HEALTHY]


async def test_without_fallback_a_device_is_never_rested(engine, npu):
    npu.faults = [ALWAYS] * 5
    model = await engine.load(chain(), devices=[npu, "cpu"])
    for _ in range(5):
        with fails(FAILED):
            await model(X)
    assert await route(model) == HEALTHY


@pytest.mark.skipif(sys.platform == "win32", reason="needs a Unix, for the child process")
async def test_after_a_remote_device_dies_no_step_of_that_model_falls_back_in_this_process(engine, npu):
    remote = Tampered(lambda run, *arguments: run(*arguments), supports={"Neg"}, remote=True)
    killer, other = [await engine.load(chain(), devices=[remote, npu], fallback=True) for _ in range(2)]

    async def devices_tried(model, remote_fault, npu_fault):
        remote.faults, npu.faults = [remote_fault], [npu_fault]
        outputs = await model(X)
        assert outputs["y"].tolist() == CHAIN_Y
        return [attempt.device for attempt in outputs.report.attempts[:-1]]

    assert await devices_tried(killer, ALWAYS, ALWAYS) == ["tampered", "cpu", "npu", "cpu"]
    assert await devices_tried(killer, ResultCode.DEAD_OBJECT, None) == ["tampered", "isolated:cpu", "npu"]
    assert await devices_tried(killer, None, ALWAYS) == ["tampered", "npu", "isolated:cpu"]
    assert await devices_tried(other, None, ALWAYS) == ["tampered", "npu", "cpu"]


def fork():
    return models.parse("g (float[n] x) => (float[n] y) { a = Neg(x)  b = Abs(x)  y = Add(a, b) }")


async def test_independent_steps_overlap_on_different_devices(engine, npu):
    other = FakeDevice("other", supports={"Neg"})
    model = await engine.load(fork(), devices=[npu, other, "cpu"])
    async with npu.hold(), other.hold():
        call = asyncio.create_task(model(X))
        await until(lambda: npu.running == other.running == 1)
    assert (await call)["y"].tolist() == [4, 0, 0]


async def test_a_failure_stops_the_steps_beside_it_before_the_call_ends(engine, npu):
    other = FakeDevice("other", supports={"Neg"}, faults=[ResultCode.OUT_OF_MEMORY])
    model = await engine.load(fork(), devices=[npu, other, "cpu"])
    async with npu.hold():
        async with other.hold():
            call = asyncio.create_task(model(X))
            await until(lambda: npu.running == other.running == 1)
        with fails("OUT_OF_MEMORY"):
            await asyncio.wait_for(call, 10)
        assert npu.running == 0
