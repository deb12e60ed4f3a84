"""Executions that wait for fences."""

import asyncio
import concurrent.futures
import gc
import weakref

import numpy as np
import pytest

import aionn
from aionn import ResultCode
from aionn.testing import FakeDevice
from tests.execution.support import CHAIN_Y, OK, SMALL, TOO_MANY, X, chain, filler, nonzero
from tests.support import attempts, fails, models
from tests.support.gate import begin, gated, x


def after(model, events, inputs=None, *, timeout=None, **options):
    execution = model.execution(inputs or {"x": X}, timeout=timeout)
    return execution.start_compute_with_dependencies(events, **options)


async def test_it_starts_once_all_have_signalled_and_holds_no_worker_until_then():
    async with gated() as (gate, model):
        gate.release()
        fences = [aionn.Event() for _ in range(3)]
        event = after(model, [*fences, fences[0]], x(1))
        for fence in fences:
            assert (await model.run(x(5)))["y"] == 10
            assert not event.done()
            fence.set()
        assert (await event)["y"] == 2
        assert gate.started == [5, 5, 5, 1]


async def test_no_dependencies_and_signalled_ones_need_no_wait(engine):
    model, fence = await engine.load(chain()), aionn.Event()
    fence.set()
    for events in ([], (fence,), iter([fence])):
        outputs = await after(model, events)
        assert outputs["y"].tolist() == CHAIN_Y
        assert outputs.report.fenced
    assert not (await model.execution({"x": X}).start_compute()).report.fenced


@pytest.mark.parametrize("make", [lambda: np.zeros(2, np.float32), lambda: np.zeros(4)[::2], lambda: [0, 0]])
async def test_inputs_are_read_after_the_fence_and_anew_for_each_run(engine, make):
    value = make()
    execution = (await engine.load(models.double())).execution({"x": value})
    for number in range(1, 30):
        fence = aionn.Event()
        event = execution.start_compute_with_dependencies([fence])
        value[1] = number
        fence.set()
        assert (await event)["y"].tolist() == [0, 2 * number]


async def test_names_are_checked_at_once_and_values_after_the_fence(engine):
    model = await engine.load(models.parse("g (int32[1] x) => (int32[1] y) { y = Neg(x) }"))
    with fails("BAD_DATA"):
        model.execution({"z": X})
    value, fence = np.array([1]), aionn.Event()
    event = after(model, [fence], {"x": value})
    value[0] = 2**40
    fence.set()
    with fails("BAD_DATA"):
        await event
    fence = aionn.Event()
    event = after(model, [fence], {"x": value})
    value[0] = 7
    fence.set()
    assert (await event)["y"].tolist() == [-7]


async def test_an_execution_runs_once_at_a_time():
    async with gated() as (gate, model):
        execution, fence = model.execution(x(1)), aionn.Event()
        event = execution.start_compute_with_dependencies([fence])
        with fails("BAD_STATE"):
            execution.start_compute()
        with fails("BAD_STATE"):
            await execution.compute()
        fence.set()
        gate.release(1)
        await event
        computing = await begin(execution.compute())
        with fails("BAD_STATE"):
            execution.start_compute_with_dependencies([])
        await gate.holds()
        computing.cancel()
        await asyncio.wait([computing])
        gate.release()
        assert (await execution.start_compute())["y"] == 2


async def test_wrong_dependencies_are_refused_and_leave_the_execution_free(engine):
    execution = (await engine.load(chain())).execution({"x": X})
    coroutine = asyncio.sleep(0)
    for events in (aionn.Event(), asyncio.Future(), None, 3, [3], [None], [coroutine], [asyncio.Event()]):
        with fails("BAD_DATA"):
            execution.start_compute_with_dependencies(events)
    with fails("BAD_DATA", match="timeout_after_fence"):
        execution.start_compute_with_dependencies([], timeout_after_fence="1")
    await coroutine
    assert (await execution.compute())["y"].tolist() == CHAIN_Y


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("ending", ["result", "exception", "cancel"])
@pytest.mark.parametrize("kind", [asyncio.Future, concurrent.futures.Future])
async def test_a_future_is_a_dependency(engine, kind, ending, early):
    model, future = await engine.load(chain()), kind()
    end = {
        "result": lambda: future.set_result(1),
        "exception": lambda: future.set_exception(KeyError("why")),
        "cancel": future.cancel,
    }[ending]
    if early:
        end()
    event = after(model, [future])
    if not early:
        assert not event.done()
        end()
    if ending == "result":
        assert (await event)["y"].tolist() == CHAIN_Y
    else:
        with fails("OP_FAILED") as raised:
            await event
        assert type(raised.value.__cause__) is (aionn.WorkCancelledError if ending == "cancel" else KeyError)


async def test_a_task_is_a_dependency_from_another_thread_too(engine):
    model, go = await engine.load(chain()), asyncio.Event()
    event = await asyncio.to_thread(after, model, [asyncio.create_task(go.wait())])
    assert not event.done()
    go.set()
    assert (await event)["y"].tolist() == CHAIN_Y


@pytest.mark.parametrize("early", [True, False])
async def test_one_failed_dependency_fails_it_at_once_and_nothing_runs(early):
    npu = FakeDevice("npu")
    async with aionn.Engine([npu]) as engine:
        model, never, fence, cause = await engine.load(chain()), aionn.Event(), aionn.Event(), KeyError("why")
        if early:
            fence.fail(cause)
        event = after(model, [never, fence])
        fence.fail(cause)
        with fails("OP_FAILED", match="KeyError: 'why'") as raised:
            await event
    assert raised.value.__cause__ is cause
    assert (attempts(raised.value.report), raised.value.report.fell_back, npu.runs) == ([], False, 0)


async def test_a_waiting_execution_can_be_cancelled_and_the_fence_keeps_nothing_of_it(engine):
    model, never = await engine.load(chain()), aionn.Event()
    for events in ([never], [never, aionn.Event()]):
        value = X.copy()
        event, watched = after(model, events, {"x": value}), weakref.ref(value)
        event.cancel()
        with fails("CANCELLED"):
            await event
        await model.run({"x": X})
        del event, value
        gc.collect()
        assert watched() is None
    assert not never.done()
    assert not never._signal._callbacks


async def test_a_waiting_execution_neither_fills_the_queue_nor_is_refused_by_it():
    async with gated(max_pending=1) as (gate, model):
        fence = aionn.Event()
        waiting = [after(model, [fence], x(n)) for n in range(5)]
        running, queued, refused = (model.execution(x(9)).start_compute() for _ in range(3))
        with fails("RESOURCE_EXHAUSTED_TRANSIENT"):
            await refused
        fence.set()
        gate.release()
        results = await asyncio.gather(running, queued, *waiting)
        assert [outputs["y"][0] for outputs in results] == [18, 18, 0, 2, 4, 6, 8]


async def test_a_compound_plan_is_fenced_step_by_step_and_ends_with_its_last():
    first, last = FakeDevice("first", supports={"Neg"}), FakeDevice("last", supports={"Add"})
    async with aionn.Engine([first, last]) as engine:
        model, fence = await engine.load(chain()), aionn.Event()
        event = after(model, [fence])
        async with last.hold():
            async with first.hold():
                fence.set()
                await first.started()
                assert last.runs == 0
            await last.started()
            assert not event.done()
        outputs = await event
    assert outputs["y"].tolist() == CHAIN_Y
    assert outputs.report.fenced
    assert attempts(outputs.report) == [(0, "first", OK), (1, "cpu", OK), (2, "last", OK)]


async def test_a_plan_with_dynamic_temporaries_waits_and_then_runs_unfenced_with_retries():
    npu = FakeDevice("npu", supports={"NonZero"})
    async with aionn.Engine([npu]) as engine:
        model, fence, value = await engine.load(nonzero()), aionn.Event(), np.zeros(3, np.float32)
        event = after(model, [fence], {"x": value})
        await model(value)  # It would come second in the device's queue if the other had not waited.
        assert npu.runs == 1
        value[1:] = 1
        fence.set()
        outputs = await event
    assert outputs["y"].tolist() == [[-1, -2]]
    assert not outputs.report.fenced
    assert attempts(outputs.report) == [(0, "npu", SMALL), (0, "npu", OK), (1, "cpu", OK)]


@pytest.mark.parametrize("devices", [None, [FakeDevice("npu")]])
async def test_output_shapes_need_not_be_known(engine, devices):
    outputs = await after(await engine.load(nonzero(), devices=devices), [])
    assert outputs["y"].tolist() == [[0, -2]]
    assert outputs.report.fenced


@pytest.mark.parametrize(
    ("supports", "wanted"),
    [
        (None, [(0, "npu", "OP_FAILED"), (None, "cpu", OK)]),
        ({"Abs"}, [(0, "cpu", OK), (1, "npu", "OP_FAILED"), (1, "cpu", OK), (2, "cpu", OK)]),
    ],
)
async def test_a_failed_step_falls_back_and_the_chain_goes_on(supports, wanted):
    async with aionn.Engine([FakeDevice("npu", supports=supports, faults=[ResultCode.OP_FAILED])]) as engine:
        model, fence = await engine.load(chain()), aionn.Event()
        first = after(model, [fence])
        second = after(model, [first])
        fence.set()
        assert not (await second).report.fell_back
        outputs = await first
    assert (outputs["y"].tolist(), attempts(outputs.report)) == (CHAIN_Y, wanted)


async def test_without_fallback_a_failed_step_is_the_error_and_the_next_ones_cause(engine):
    model = await engine.load(chain(), devices=[FakeDevice("npu", faults=[ResultCode.OUT_OF_MEMORY])])
    first = after(model, [])
    second = after(model, [first])
    error, passed_on = await asyncio.gather(first, second, return_exceptions=True)
    assert (error.code, passed_on.code) == (ResultCode.OUT_OF_MEMORY, ResultCode.OP_FAILED)
    assert passed_on.__cause__ is error


async def test_a_simple_plan_on_the_cpu_fails_after_one_attempt(unlimited_engine):
    with fails("OUT_OF_MEMORY") as raised:
        await after(await unlimited_engine.load(filler()), [], TOO_MANY)
    assert attempts(raised.value.report) == [(0, "cpu", "OUT_OF_MEMORY")]


MISSED = ("MISSED_DEADLINE_TRANSIENT", "MISSED_DEADLINE_PERSISTENT")


async def test_timeout_covers_the_wait_but_timeout_after_fence_counts_from_the_last_signal():
    async with gated() as (gate, model):
        first, last = aionn.Event(), aionn.Event()
        patient = after(model, [first, last], x(1), timeout_after_fence=0.02)
        first.set()
        with fails("MISSED_DEADLINE_TRANSIENT"):
            await after(model, [last], x(2), timeout=0.05, timeout_after_fence=60)
        assert not patient.done()
        last.set()
        with fails(*MISSED) as raised:
            await patient
        assert raised.value.report.total_time >= 0.05 + 0.02
        assert 2 not in gate.started


@pytest.mark.parametrize(("timeout", "after_fence"), [(0.05, 600), (600, 0.05)])
async def test_the_earlier_of_the_two_limits_holds(timeout, after_fence):
    async with gated() as (_, model):
        with fails(*MISSED, match="0.05 s"):
            await after(model, [], x(1), timeout=timeout, timeout_after_fence=after_fence)
