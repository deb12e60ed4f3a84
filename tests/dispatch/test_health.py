"""Stuck, failing and slow devices: calls end, health shows it, and the device recovers."""

import asyncio
import contextlib
import itertools
import logging
import threading
import weakref

import numpy as np
import pytest

import aionn
from aionn import ResultCode
from aionn.testing import FakeDevice
from tests.support import attempts, fails, models, scripts, until
from tests.support.gate import Gate, begin, x

STUCK = 0.1


@pytest.fixture
async def engine():
    async with aionn.Engine(threads=2, stuck_seconds=STUCK, rest_seconds=0.01) as engine:
        yield engine


class HangsOnce(Gate):
    def _park(self, context, gives_up):
        if len(self.started) == 1:
            super()._park(context, gives_up)


async def write_off(model, started):
    call = model.execution(x(1)).start_compute()
    await started()
    call.cancel()
    with fails("CANCELLED", match="had not stopped"):
        await call


def op_model(op):
    return models.parse(f"g (float[n] x) => (float[n] y) {{ y = my.{op}(x) }}", domains=["my"])


async def test_all_is_well_at_first(engine):
    await engine.load(models.double(), devices=[FakeDevice("npu")])
    assert engine.health() == dict.fromkeys(["cpu", "reference", "npu"], aionn.Health(ok=True))
    assert aionn.health()["cpu"].ok


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("fallback", [False, True])
async def test_a_stuck_device_gets_no_more_work_until_its_run_returns(batch, fallback, caplog):
    caplog.set_level(logging.INFO, "aionn")
    npu = FakeDevice("npu")
    async with aionn.Engine(stuck_seconds=STUCK, rest_seconds=60) as engine:
        model, other = [
            await engine.load(models.double(), devices=[npu], fallback=fallback, batch=batch)
            for _ in range(2)
        ]
        async with npu.hang():
            stuck = await begin(model.run(x(1), timeout=0.3))
            await npu.started()
            queued = [await begin(each.run(x(2))) for each in (model, model, other)]
            with pytest.raises(aionn.MissedDeadlineError, match="may still go on"):
                await stuck
            for call in [*queued, model.run(x(2)), other.run(x(2))]:
                if fallback:
                    assert ((out := await call)["y"], out.report.fell_back) == (4, True)
                else:
                    with fails("UNAVAILABLE_DEVICE", match="'npu' is stuck"):
                        await call
            assert (npu.runs, model.alive, other.alive, engine.in_flight) == (1, fallback, fallback, 0)
            assert not (health := engine.health()["npu"]).ok
            assert "did not stop within 0.1 s" in health.reason
            await until(lambda: "device.unhealthy" in caplog.text)
        await until(lambda: engine.health()["npu"].ok and "device.recovered" in caplog.text)
        assert attempts((await model.run(x(3))).report) == [(0, "npu", "NO_ERROR")]


async def test_a_long_run_that_nobody_stops_is_not_stuck(engine):
    model = await engine.load(models.double(), devices=[FakeDevice("npu", delay=4 * STUCK)])
    assert (await model.run(x(1), timeout=60))["y"] == 2
    assert engine.health()["npu"].ok


async def test_a_written_off_run_keeps_its_inputs_its_program_and_its_device(engine):
    gate, inputs = Gate(stubborn=True), x(1)
    model, held = await engine.load(models.double(), devices=[gate]), weakref.ref(inputs["x"])
    call = await begin(model.run(inputs))
    await gate.holds()
    await engine.aclose()
    with fails("CANCELLED"):
        await call
    del call, inputs
    assert held() is not None
    assert gate.lifecycle == ["opened", "prepared"]
    gate.release()
    await until(lambda: gate.lifecycle[2:] == ["program closed", "closed"])


async def test_a_probe_brings_a_device_back_although_its_stuck_run_never_returns(engine):
    model = await engine.load(models.double(), devices=[gate := HangsOnce(stubborn=True)])
    await write_off(model, gate.holds)
    await until(lambda: len(gate.started) == 2)  # With no call, and with nobody asking.
    await until(lambda: model.alive and engine.health()["gate"].ok)
    assert (await model.run(x(2)))["y"] == 4
    gate.release()


async def test_probes_that_get_stuck_too_come_to_an_end(engine):
    model = await engine.load(models.double(), devices=[gate := Gate(stubborn=True)])
    await write_off(model, gate.holds)
    await gate.holds(3)
    with pytest.raises(AssertionError):
        await until(lambda: model.alive or len(gate.parked) > 3, seconds=1)
    gate.release()
    await until(lambda: model.alive)


async def test_a_model_that_may_fall_back_is_not_loaded_on_a_stuck_device(engine):
    model = await engine.load(models.double(), devices=[npu := FakeDevice("npu")])
    async with npu.hang():
        await write_off(model, npu.started)
        later = await engine.load(models.double(), devices=[npu], fallback=True)
        assert attempts((await later.run(x(1))).report) == [(0, "cpu", "NO_ERROR")]


async def test_a_python_op_that_hangs_stops_no_other_model_and_then_not_its_own(engine):
    may_return, entered = threading.Event(), threading.Event()

    def hang_on_one(x):
        if x[0] == 1:
            entered.set()
            may_return.wait()
        return x

    engine.register_op("Hang", hang_on_one, domain="my")
    engine.register_op("Fine", lambda x: x, domain="my")
    bad, good = [await engine.load(op_model(op)) for op in ("Hang", "Fine")]
    try:
        await write_off(bad, lambda: until(entered.is_set))
        assert (bad.alive, good.alive, engine.health()["reference"].ok) == (False, True, False)
        assert (await good.run(x(2)))["y"] == 2
        while not bad.alive:
            await asyncio.gather(bad.run(x(2)), return_exceptions=True)
        assert (await bad.run(x(3)))["y"] == 3
    finally:
        may_return.set()


async def test_an_async_op_that_swallows_its_cancellation_is_written_off(engine):
    may_return, entered = asyncio.Event(), asyncio.Event()

    async def deaf(x):
        entered.set()
        while not may_return.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await may_return.wait()
        return x

    engine.register_op("Deaf", deaf, domain="my")
    model = await engine.load(op_model("Deaf"))
    with pytest.raises(aionn.MissedDeadlineError):
        await model.run(x(1), timeout=0.2)
    assert (entered.is_set(), model.alive, engine.health()["reference"].ok) == (True, False, False)
    may_return.set()
    await until(lambda: model.alive)


async def test_a_python_op_that_never_returns_does_not_hold_up_the_exit():
    program = """
        async def main():
            async with aionn.Engine(stuck_seconds=0.1) as engine:
                engine.register_op("Hang", lambda x: threading.Event().wait(), domain="my")
                graph = "g (float[n] x) => (float[n] y) { y = my.Hang(x) }"
                model = await engine.load(models.parse(graph, domains=["my"]))
                try:
                    await model.run(x(1), timeout=0.5)
                except aionn.MissedDeadlineError:
                    print("ended")

        import logging; logging.disable()
        asyncio.run(main())
    """
    assert await scripts.output_of(program) == ["ended"]


async def test_cancelled_loads_that_hang_block_neither_other_loads_nor_closing(engine):
    class Slow(Gate):
        def prepare(self, graph):
            program = super().prepare(graph)
            self._park(None, lambda: False)
            return program

    gate = Slow()
    loads = [await begin(engine.load(models.double(), devices=[gate])) for _ in range(4)]
    await gate.holds(4)
    for load in loads:
        load.cancel()
    assert (await (await engine.load(models.double())).run(x(1)))["y"] == 2
    await engine.aclose()
    assert gate.lifecycle == ["opened", *["prepared"] * 4]
    gate.release()
    await until(lambda: gate.lifecycle.count("program closed") == 4 and "closed" in gate.lifecycle)


async def test_a_driver_that_hangs_as_it_closes_does_not_hang_the_engine(engine):
    class Slow(Gate):
        def close(self):
            self._park(None, lambda: False)

    await engine.load(models.double(), devices=[gate := Slow()])
    await engine.aclose()
    await gate.holds()
    gate.release()


async def test_a_device_that_keeps_failing_stops_a_model_with_no_fallback_until_a_probe_succeeds(engine):
    npu = FakeDevice("npu", faults=itertools.repeat(ResultCode.OP_FAILED))
    model = await engine.load(models.double(), devices=[npu], name="doubler")
    for _ in range(3):
        assert model.alive
        with fails("OP_FAILED"):
            await model.run(x(1))
    assert not model.alive
    assert "keeps failing on doubler" in engine.health()["npu"].reason
    npu.faults = ()
    await until(lambda: model.alive)
    assert engine.health()["npu"].ok


async def test_bad_input_makes_no_device_unhealthy(engine):
    npu = FakeDevice("npu", faults=itertools.repeat(ResultCode.BAD_DATA))
    model = await engine.load(models.double(), devices=[npu])
    for _ in range(10):
        with fails("BAD_DATA"):
            await model.run(x(1))
    assert (model.alive, engine.health()["npu"].ok) == (True, True)


async def test_a_device_that_finishes_nothing_any_more_is_rested():
    async with aionn.Engine(rest_seconds=60) as engine:
        model = await engine.load(models.double(), devices=[usb := FakeDevice("usb")], fallback=True)
        for _ in range(20):
            await model.run(x(1))
        async with usb.hold():
            for _ in range(3):
                with pytest.raises(aionn.MissedDeadlineError):
                    await model.run(x(1), timeout=0.2)
            assert (await model.run(x(1))).report.fell_back
            assert "used to take" in engine.health()["usb"].reason


async def test_deadlines_that_the_device_never_met_are_not_its_fault(engine):
    model = await engine.load(models.double(), devices=[FakeDevice("usb", delay=0.1)])
    for _ in range(3):
        await model.run(x(1))
    for _ in range(5):
        with pytest.raises(aionn.MissedDeadlineError):
            await model.run(x(1), timeout=0.04)
    assert engine.health()["usb"].ok


async def test_a_fallback_at_load_shows_in_reports_and_statistics(engine):
    gpu = FakeDevice("gpu", prepare_fault=ResultCode.OUT_OF_MEMORY)
    model = await engine.load(models.double(), devices=[gpu], fallback=True)
    reports = [(await model(np.ones(1, np.float32))).report for _ in range(10)]
    assert [report.fell_back for report in reports] == [True] * 10
    assert (model.stats().fallbacks, engine.stats().devices["gpu"].fallbacks) == (10, 1)


async def test_a_cancelled_task_learns_that_its_run_was_written_off(engine):
    model = await engine.load(models.double(), devices=[npu := FakeDevice("npu")])
    async with npu.hang():
        call = await begin(model.run(x(1)))
        await npu.started()
        call.cancel()
        with pytest.raises(asyncio.CancelledError, match="may still go on"):
            await call


async def test_a_device_that_has_never_finished_a_run_is_rested_too():
    async with aionn.Engine(stuck_seconds=0.25, rest_seconds=60) as engine:
        model = await engine.load(models.double(), devices=[usb := FakeDevice("usb")], fallback=True)
        async with usb.hold():
            while engine.health()["usb"].ok:
                with pytest.raises(aionn.MissedDeadlineError):
                    await model.run(x(1), timeout=0.1)
            assert (await model.run(x(1))).report.fell_back


async def test_an_unload_forgets_no_failure_and_a_probe_loads_the_model_again(engine):
    gate = Gate()
    gate.fault = RuntimeError("on fire")
    gate.release()
    model = await engine.load(models.double(), devices=[gate])
    for _ in range(3):
        with fails("OP_FAILED"):
            await model.run(x(1))
        await model.unload()
    assert (model.alive, engine.health()["gate"].ok) == (False, False)
    gate.fault = None
    await until(lambda: model.alive)


async def test_a_device_that_refuses_the_inputs_of_a_probe_gets_another_chance(engine):
    npu = FakeDevice("npu", faults=[ResultCode.OP_FAILED] * 3 + [ResultCode.BAD_DATA] * 1000)
    model = await engine.load(models.double(), devices=[npu])
    for _ in range(3):
        with fails("OP_FAILED"):
            await model.run(x(1))
    await until(lambda: model.alive)


async def test_calls_probe_a_stuck_device_for_a_model_with_a_python_op(engine):
    class TakesOnlyNeg(HangsOnce):
        def supports(self, node):
            return node.op_type == "Neg"

    engine.register_op("Same", lambda x: x, domain="my")
    source = models.parse("g (float[n] x) => (float[n] y) { h = Neg(x)  y = my.Same(h) }", domains=["my"])
    model = await engine.load(source, devices=[gate := TakesOnlyNeg(stubborn=True), "reference"])
    await write_off(model, gate.holds)
    while not model.alive:
        await asyncio.gather(model.run(x(2)), return_exceptions=True)
    assert (await model.run(x(2)))["y"] == -2
    gate.release()


async def test_a_lazy_model_whose_loads_keep_failing_is_not_alive_until_one_succeeds(engine):
    npu = FakeDevice("npu", prepare_fault=ResultCode.OP_FAILED)
    model = await engine.load(models.double(), devices=[npu], lazy=True)
    for _ in range(3):
        assert model.alive
        with fails("OP_FAILED"):
            await model.run(x(1))
    assert (model.alive, "cannot load" in engine.health()["npu"].reason) == (False, True)
    npu.prepare_fault = None
    await until(lambda: model.alive)


async def test_lazy_loads_that_hang_show_in_health_and_block_no_other_load(engine):
    gate = Gate(parks_prepare=True)
    hung = [await engine.load(models.double(), devices=[gate], lazy=True) for _ in range(4)]
    calls = [await begin(model.run(x(1))) for model in hung]
    await gate.holds(4)
    for call in calls:
        call.cancel()
    assert (await (await engine.load(models.double())).run(x(1)))["y"] == 2
    await until(lambda: not any(model.alive for model in hung))
    assert not engine.health()["gate"].ok
    gate.release()
    await until(lambda: all(model.alive and model.loaded for model in hung))


@pytest.mark.parametrize("value", [0, -1, float("nan"), "1", True, None])
def test_stuck_seconds_must_be_a_time(value):
    with fails("BAD_DATA", match="stuck_seconds"):
        aionn.Engine(stuck_seconds=value)
