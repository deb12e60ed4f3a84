"""Placement by measurement, and by the cost of a hand-off."""

import asyncio

import numpy as np
import pytest
from structlog.testing import capture_logs

import aionn
from aionn.testing import FakeDevice
from tests.support import attempts, fails, models, until
from tests.support.gate import begin
from tests.support.measured import Unrated, heavy

X = {"x": np.array([1, 3], np.float32)}
Y = [4.0 * 1100]


def devices(model):
    return [step.device for step in model.plan.steps]


def by_device(results):
    return {result.devices[0]: result for result in results}


async def test_the_fastest_device_wins_and_the_others_are_freed():
    slow, fast = Unrated("slow", delay=0.25), Unrated("fast", remembers=True)
    async with aionn.Engine([slow, fast]) as engine:
        model = await engine.load(heavy())
        results = by_device(await model.measured())
        assert [name for name, result in results.items() if result.chosen] == ["fast"]
        assert results["fast"].seconds < results["cpu"].seconds
        assert results["slow"].seconds >= 0.25
        out = await model.run(X)
        assert out["y"].tolist() == Y
        assert attempts(out.report) == [(0, "fast", "NO_ERROR")]
        assert (slow.open_programs, fast.open_programs) == (0, 1)
    assert fast.open_programs == 0


async def test_a_slower_device_is_not_used():
    async with aionn.Engine([Unrated("slow", delay=0.02)]) as engine:
        model = await engine.load(models.double())
        assert by_device(await model.measured())["cpu"].chosen
        assert devices(model) == ["cpu"]


async def test_a_fast_device_with_wrong_answers_is_not_used():
    async with aionn.Engine([Unrated("liar", remembers=True, error=500)]) as engine:
        model = await engine.load(heavy())
        liar = by_device(await model.measured())["liar"]
        assert (liar.chosen, liar.seconds) == (False, None)
        assert "disagrees with the CPU" in liar.note
        assert (await model.run(X))["y"].tolist() == Y


async def test_calls_are_served_before_and_while_the_plan_changes():
    fast = Unrated("fast", remembers=True)
    fast.may_compile.clear()
    async with aionn.Engine([fast]) as engine:
        model = await engine.load(heavy())
        assert attempts((await model.run(X)).report) == [(0, "cpu", "NO_ERROR")]
        gate = aionn.Event()
        fenced = model.execution(X).start_compute_with_dependencies([gate])
        fast.may_compile.set()
        measuring = asyncio.ensure_future(model.measured())
        while not measuring.done():
            assert (await model.run(X))["y"].tolist() == Y
        gate.set()
        assert attempts((await fenced).report) == [(0, "fast", "NO_ERROR")]


async def test_an_explicit_list_is_measured_too_and_stays_within_itself():
    listed = [Unrated("slow", delay=0.05), Unrated("quick")]
    async with aionn.Engine() as engine:
        model = await engine.load(models.double(), devices=listed)
        assert devices(model) == ["slow"]
        assert set(by_device(await model.measured())) == {"slow", "quick"}
        assert devices(model) == ["quick"]


async def test_one_listed_device_and_fake_devices_are_never_measured(engine):
    alone, fake = Unrated("alone"), FakeDevice("fake")
    assert await (await engine.load(models.double(), devices=[alone], fallback=True)).measured() == ()
    async with aionn.Engine([fake, Unrated("other")]) as mixed:
        assert await (await mixed.load(models.double())).measured() == ()
    assert (alone.runs, fake.runs) == (0, 0)


async def test_samples_stand_in_for_made_up_inputs_that_the_model_refuses():
    proto = models.parse("g (float[n] x) => (float[7] y) { y = Reshape(x, w) }", w=[7])
    async with aionn.Engine([Unrated("other")]) as engine:
        with capture_logs() as logs:
            (result,) = await (await engine.load(proto)).measured()
        assert (result.devices, result.seconds) == (("cpu",), None)
        assert "Pass `samples`" in result.note
        assert "placement.unmeasured" in [entry["event"] for entry in logs]
        model = await engine.load(proto, samples={"x": [1.0] * 7})
        assert all(result.seconds > 0 for result in await model.measured())
        with fails("BAD_DATA", match="'z'"):
            await engine.load(proto, samples={"z": 1})
        with fails("BAD_DATA", match="samples must be"):
            await engine.load(proto, samples=[])


async def test_a_random_model_stays_on_the_cpu_because_nothing_can_be_checked():
    proto = models.parse("g (float[8] x) => (float[8] y) { y = RandomNormalLike(x) }")
    async with aionn.Engine([Unrated("fast", remembers=True)]) as engine:
        model = await engine.load(proto)
        assert "random" in (await model.measured())[0].note
        assert devices(model) == ["cpu"]


async def test_closing_ends_a_measurement_in_progress():
    slow = Unrated("slow", delay=0.05)
    async with aionn.Engine([slow]) as engine:
        model = await engine.load(models.double())
        measuring = asyncio.ensure_future(model.measured())
        await until(lambda: slow.runs)
        assert engine.in_flight == 0
        await model.aclose()
        assert await measuring == ()
        assert slow.open_programs == 0


async def test_a_cached_measurement_places_the_next_load_at_once(tmp_path):
    async def load(device, **options):
        async with aionn.Engine([device]) as engine:
            model = await engine.load(heavy(), cache_dir=tmp_path, **options)
            return devices(model), await model.measured()

    first, results = await load(Unrated("fast", remembers=True))
    again = Unrated("fast", remembers=True)
    assert (first, await load(again)) == (["cpu"], (["fast"], results))
    assert again.runs == 0
    assert (await load(Unrated("fast", remembers=True, version="2")))[0] == ["cpu"]
    assert (await load(Unrated("fast", remembers=True), samples=X))[0] == ["cpu"]


@pytest.mark.parametrize(("handoff", "expected"), [(0.0, ["cpu", "far", "cpu"]), (1.0, ["cpu"])])
async def test_a_step_that_cannot_pay_for_its_hand_off_is_not_split_out(handoff, expected):
    far = FakeDevice("far", supports={"Relu"})
    far.handoff_seconds = handoff
    proto = models.parse("g (float[2] x) => (float[2] y) { a = Neg(x)  b = Relu(a)  y = Neg(b) }")
    async with aionn.Engine([far]) as engine:
        assert devices(await engine.load(proto)) == expected


async def test_allocating_waits_for_a_placement_that_brings_its_roles_together():
    fast = Unrated("fast", remembers=True)
    fast.allocate = FakeDevice("memory").allocate
    async with aionn.Engine([fast]) as engine:
        listed = await engine.load(models.double(), devices=[fast])
        fast.may_compile.clear()
        automatic = await engine.load(heavy())
        allocating = await begin(engine.allocate([automatic.outputs["y"], listed.inputs["x"]]))
        assert devices(automatic) == ["cpu"]
        fast.may_compile.set()
        assert (await allocating).device == "fast"


@pytest.mark.parametrize(("failure", "later"), [(MemoryError, "fast"), (NotImplementedError, "cpu")])
async def test_only_a_lasting_failure_is_remembered(tmp_path, failure, later):
    class Busy(Unrated):
        def prepare(self, graph):
            raise failure

    for kind, expected in [(Busy, ["cpu"]), (Unrated, [later])]:
        async with aionn.Engine([kind("fast", remembers=True)]) as engine:
            model = await engine.load(heavy(), cache_dir=tmp_path)
            await model.measured()
            assert devices(model) == expected


async def test_listed_devices_that_are_all_wrong_are_not_used_in_silence(engine):
    with capture_logs() as logs:
        model = await engine.load(models.double(), devices=[Unrated(name, error=500) for name in "ab"])
        await model.measured()
    warnings = [entry for entry in logs if entry["log_level"] == "warning"]
    assert [(entry["event"], entry["devices"]) for entry in warnings] == [
        ("placement.faulty", ["a"]),
        ("placement.faulty", ["b"]),
    ]
    assert "disagrees with the CPU" in warnings[0]["reason"]


async def test_a_device_is_checked_on_small_outputs_too(engine):
    proto = models.parse("g (float[n] x) => (float[n] y) { y = Mul(x, k) }", k=np.float32(1e-5))
    model = await engine.load(proto, devices=[Unrated("liar", error=1e-3), Unrated("slow", delay=0.002)])
    assert "disagrees" in by_device(await model.measured())["liar"].note
    assert devices(model) == ["slow"]


async def test_every_plan_without_a_time_says_why():
    async with aionn.Engine([Unrated("idle", supports=set())]) as engine:
        results = by_device(await (await engine.load(models.double())).measured())
    assert (results["cpu"].chosen, results["cpu"].seconds) == (True, None)
    assert "no other plan" in results["cpu"].note
    assert "supports no part" in results["idle"].note
