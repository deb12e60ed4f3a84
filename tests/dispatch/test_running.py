"""Loading, calling, executions, reports, and how failures reach the caller."""

import asyncio
import inspect
from collections.abc import Mapping

import numpy as np
import pytest

import aionn
from aionn.testing import FakeDevice
from tests.execution.support import chain
from tests.support import attempts, fails, models
from tests.support.gate import Gate, begin, gated, x
from tests.support.tampering import Tampered

LOOKUP = "g (int64[n] i) => (float[n] y) { y = Gather(table, i) }"


async def test_the_default_engine_gives_onnx_runtimes_answer():
    inputs = {"x": np.random.default_rng(0).standard_normal((3, 32), np.float32)}
    expected = models.bare_run(models.mlp(), inputs)["y"]
    async with await aionn.load(models.mlp()) as model:
        for call in (model(inputs["x"]), model(**inputs), model.run(inputs)):
            np.testing.assert_array_equal((await call)["y"], expected)


async def test_the_default_engine_takes_the_options_of_load(tmp_path):
    npu = FakeDevice("default-npu", supports={"Abs"}, faults=[aionn.ResultCode.OP_FAILED])
    options = {"devices": [npu], "fallback": True, "batch": True, "cache_dir": tmp_path}
    async with await aionn.load(chain(), **options) as model, await aionn.load(chain()) as other:
        assert (await model([1])).report.fell_back
        assert (model.batching.enabled, other.batching.enabled) == (True, False)
        assert model.engine is other.engine
    assert list(tmp_path.iterdir())


def test_the_defaults_are_those_of_the_manual():
    loading = {"devices": None, "fallback": None, "batch": None, "priority": aionn.Priority.MEDIUM}
    for function, defaults in [
        (aionn.load, loading),
        (aionn.Engine.load, loading),
        (aionn.Engine, {"devices": (), "threads": None, "max_pending": 16384}),
        (aionn.Batching, {"max_size": 64, "pad": None, "verify": True, "axes": None}),
    ]:
        parameters = inspect.signature(function).parameters
        assert {name: parameters[name].default for name in defaults} == defaults


async def test_a_model_describes_itself(engine):
    model = await engine.load(models.mlp())
    assert (model.inputs["x"].dtype, model.inputs["x"].shape) == (np.float32, ("batch", 32))
    assert list(model.outputs) == ["y"]
    assert [step.device for step in model.plan.steps] == ["cpu"]
    assert "x -> y" in repr(model)


async def test_outputs_are_a_mapping_in_the_models_order(engine):
    graph = "g (float[n] x) => (float[n] z, float[n] a) { a = Neg(x)  z = Add(x, x) }"
    outputs = await (await engine.load(models.parse(graph))).run(x(1, 2))
    assert isinstance(outputs, Mapping)
    assert [(name, value.tolist()) for name, value in outputs.items()] == [("z", [2, 4]), ("a", [-1, -2])]
    assert outputs.get("y") is None
    with pytest.raises(KeyError, match=r"\['z', 'a'\]"):
        outputs["y"]
    with pytest.raises(KeyError, match="Ask by name"):
        outputs[0]
    with fails("BAD_DATA", match="Pick one by its name"):
        np.asarray(outputs)


async def test_keywords_of_the_short_form_are_always_inputs(engine):
    graph = "g (float timeout, float self) => (float y) { y = Sub(timeout, self) }"
    assert (await (await engine.load(models.parse(graph)))(timeout=5, self=2))["y"] == 3


async def test_many_callers_each_get_their_own_answer_for_good(engine):
    model = await engine.load(models.double())
    results = await asyncio.gather(*(model.run(x(n, -n)) for n in range(2000)))
    await model.aclose()
    assert [outputs["y"].tolist() for outputs in results] == [[2 * n, -2 * n] for n in range(2000)]


async def test_a_simple_plan_makes_one_attempt_and_reports_its_times():
    async with gated() as (gate, model):
        gate.device_time = 0.25
        first, second = await begin(model.run(x(1))), await begin(model.run(x(2)))
        await gate.holds()
        await asyncio.sleep(0.03)
        gate.release()
        ran, waited = (await first).report, (await second).report
    assert attempts(ran) == attempts(waited) == [(0, "gate", "NO_ERROR")]
    assert (ran.fell_back, ran.fenced, ran.inline, ran.batch_size) == (False, False, False, 1)
    assert min(ran.driver_time, waited.queued_time) >= 0.02
    assert ran.device_time == 0.25
    assert waited.total_time >= waited.queued_time + waited.driver_time


async def test_every_way_to_run_reports_its_times(engine):
    model = await engine.load(models.double())
    execution = model.execution(x(1))
    results = [await execution.start_compute(), await execution.start_compute_with_dependencies([])]
    async with model.burst() as burst, asyncio.timeout(20):
        while not results[-1].report.inline:
            results.append(await burst.run(x(1)))
    for report in (outputs.report for outputs in results):
        assert 0 < report.driver_time <= report.total_time
        assert 0 <= report.queued_time < report.total_time
        assert report.device_time is None


async def test_a_reports_times_add_up_over_its_attempts(engine):
    def timed(run, inputs, context):
        context.device_time = 0.25
        return run(inputs, context)

    device = Tampered(timed, supports={"Neg", "Add"}, delay=0.01)
    report = (await (await engine.load(chain(), devices=[device, "cpu"]))([1])).report
    assert (len(report.attempts), report.device_time) == (3, 0.5)
    assert 0.018 <= report.driver_time <= report.total_time


async def test_an_execution_reads_its_inputs_anew_each_time(engine):
    model = await engine.load(models.double())
    for dtype in (np.float32, np.float64):
        values = np.zeros(2, dtype)
        execution = model.execution({"x": values})
        for n in range(10):
            values[:] = n
            assert (await execution.compute())["y"].tolist() == [2 * n, 2 * n]


async def test_an_execution_runs_once_at_a_time_and_a_model_many_times():
    async with gated(workers=2) as (gate, model):
        execution = model.execution(x(1))
        running = [await begin(execution.compute()), await begin(model.execution(x(2)).compute())]
        await gate.holds(2)
        with fails("BAD_STATE", match="running already"):
            await execution.compute()
        gate.release()
        assert [(await task)["y"].item() for task in running] == [2, 4]
        assert (await execution.compute())["y"].item() == 2


async def test_an_execution_can_run_again_after_a_cancellation_or_a_failure():
    async with gated() as (gate, model):
        execution = model.execution(x(3))
        task = await begin(execution.compute())
        await gate.holds()
        task.cancel()
        await asyncio.wait([task])
        gate.release()
        gate.fault = OSError("unplugged")
        with fails("OP_FAILED"):
            await execution.compute()
        gate.fault = None
        assert (await execution.compute())["y"].item() == 6


@pytest.mark.parametrize(
    "inputs", [{}, {"z": [1]}, {"x": np.ones((1, 1))}, {"x": np.array(["a"])}, [1], None]
)
async def test_wrong_inputs_are_refused_without_waiting_in_the_queue(inputs):
    async with gated() as (gate, model):
        running = await begin(model.run(x(1)))
        with fails("BAD_DATA"):
            await model.run(inputs)
        with fails("BAD_DATA"):
            model.execution(inputs)
        gate.release()
        await running
        assert gate.started == [1]


@pytest.mark.parametrize(
    "options",
    [{"timeout": "1"}, {"timeout": np.nan}, {"timeout": True}, {"loop_timeout": []}, {"priority": "high"}],
    ids=str,
)
async def test_a_wrong_option_is_named(engine, options):
    model = await engine.load(models.double())
    with fails("BAD_DATA", match=next(iter(options))):
        await model.run(x(1), **options)


@pytest.mark.parametrize(
    "options",
    [{"threads": 0}, {"threads": 1.5}, {"max_pending": -1}, {"inline": "no"}, {"devices": 3}],
    ids=str,
)
def test_a_wrong_engine_option_is_named(options):
    with fails("BAD_DATA", match=next(iter(options))):
        aionn.Engine(**options)


async def test_a_device_that_cannot_start_is_unavailable_and_is_tried_again(engine):
    class Unplugged(Gate):
        def open(self):
            if self.fault:
                raise self.fault

    device = Unplugged()
    device.fault = OSError("no cable")
    with fails("UNAVAILABLE_DEVICE", match="no cable") as caught:
        await engine.load(models.double(), devices=[device])
    assert caught.value.__cause__ is device.fault
    device.fault = None
    assert (await engine.load(models.double(), devices=[device])).plan.steps[0].device == "gate"


@pytest.mark.parametrize(
    ("fault", "code"),
    [(OSError("hot"), "OP_FAILED"), (SystemExit(3), "OP_FAILED"), (MemoryError(), "OUT_OF_MEMORY")],
)
async def test_a_drivers_exception_becomes_the_cause(fault, code):
    async with gated() as (gate, model):
        gate.release()
        gate.fault = fault
        with fails(code, match="gate") as caught:
            await model.run(x(1))
        assert caught.value.__cause__ is fault
        assert attempts(caught.value.report) == [(0, "gate", code)]
        gate.fault = None
        assert (await model.run(x(1)))["y"].item() == 2


async def test_data_that_the_cpu_refuses_fails_that_call_alone(engine):
    model = await engine.load(models.parse(LOOKUP, table=np.float32([10, 20])))
    for _ in range(5):  # The later rounds start on the loop.
        before, refused, after = await asyncio.gather(
            *(model(np.array([index])) for index in (0, 7, 1)), return_exceptions=True
        )
        assert (before["y"].item(), after["y"].item()) == (10, 20)
        assert isinstance(refused, aionn.BadDataError)
        assert type(refused.__cause__).__module__.startswith("onnxruntime")
        assert attempts(refused.report) == [(0, "cpu", "BAD_DATA")]


async def test_the_runtimes_refusal_of_a_model_becomes_the_cause(engine):
    graph = models.parse("g (float x, int64 n) => (float y) { y = Add(x, n) }")
    with fails("BAD_DATA", match="Add") as caught:
        await engine.load(graph)
    assert type(caught.value.__cause__).__module__.startswith("onnxruntime")
