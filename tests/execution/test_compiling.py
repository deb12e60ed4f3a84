"""Where nodes go, and what `load` does when they cannot go there."""

import pytest

import aionn
from aionn import ResultCode
from aionn.testing import FakeDevice
from tests.execution.support import CHAIN_Y, OK, X, assert_matches_ort, chain, devices_of, ops_of
from tests.support import attempts, fails, models


async def test_one_device_for_all_nodes_makes_a_simple_plan():
    async with aionn.Engine([npu := FakeDevice("npu")]) as engine:
        model = await engine.load(chain())
        assert npu.runs == 0
        outputs = await model(X)
    assert model.plan.simple
    assert model.plan.temporaries == ()
    assert attempts(outputs.report) == [(0, "npu", OK)]
    assert outputs["y"].tolist() == CHAIN_Y


async def test_nodes_that_a_device_lacks_go_to_the_cpu():
    async with aionn.Engine([FakeDevice("npu", supports={"Neg", "Add"})]) as engine:
        model = await engine.load(chain())
        outputs = await model(X)
    assert not model.plan.simple
    assert ops_of(model) == [("npu", ["Neg"]), ("cpu", ["Abs"]), ("npu", ["Add"])]
    assert attempts(outputs.report) == [(0, "npu", OK), (1, "cpu", OK), (2, "npu", OK)]
    assert not outputs.report.fell_back
    assert outputs["y"].tolist() == CHAIN_Y


async def test_the_fastest_device_that_supports_a_node_gets_it():
    slow, fast = FakeDevice("slow"), FakeDevice("fast", supports={"Abs"})
    fast.speed = slow.speed * 2
    async with aionn.Engine([slow, fast]) as engine:
        assert devices_of(await engine.load(chain())) == ["slow", "fast", "slow"]


@pytest.mark.parametrize("speed", [1.0, 0.5])
async def test_a_device_that_is_no_faster_than_the_cpu_gets_nothing_unless_listed(speed):
    npu = FakeDevice("npu", supports={"Abs"})
    npu.speed = speed
    async with aionn.Engine([npu]) as engine:
        assert devices_of(await engine.load(chain())) == ["cpu"]
        assert devices_of(await engine.load(chain(), devices=[npu], fallback=True)) == ["cpu", "npu", "cpu"]


async def test_interleaved_nodes_merge_into_as_few_steps_as_their_dependencies_allow():
    graph = models.parse("""g (float[n] x) => (float[n] y) {
        a = Neg(x)  b = Abs(a)  c = Relu(x)  d = Abs(c)  e = Neg(c)  f = Abs(e)  y = Sum(b, d, f)
    }""")
    async with aionn.Engine([FakeDevice("npu", supports={"Neg", "Relu"})]) as engine:
        model = await engine.load(graph)
        assert ops_of(model) == [("npu", ["Neg", "Relu", "Neg"]), ("cpu", ["Abs", "Abs", "Abs", "Sum"])]
        assert_matches_ort(await model(X), graph, {"x": X})


async def test_a_listed_device_that_lacks_a_node_fails_the_load_and_names_it(engine):
    with fails("BAD_DATA", match=r"Abs.*'b'.*not supported by npu"):
        await engine.load(chain(), devices=[FakeDevice("npu", supports={"Neg", "Add"})])


async def test_an_op_that_nothing_supports_is_named(engine):
    graph = models.parse("g (float[n] x) => (float[n] y) { y = acme.Mystery(x) }", domains=["acme"])
    with fails("BAD_DATA", match="Mystery"):
        await engine.load(graph)


@pytest.mark.parametrize("supports", [None, {"Abs"}])
async def test_a_failed_prepare_puts_the_whole_model_on_the_cpu(supports, caplog):
    npu = FakeDevice("npu", supports=supports, prepare_fault=ResultCode.OUT_OF_MEMORY)
    async with aionn.Engine([npu, FakeDevice("sound", supports={"Neg"})]) as engine:
        model = await engine.load(chain())
        assert devices_of(model) == ["cpu"]
        assert (await model(X))["y"].tolist() == CHAIN_Y
        assert "npu" in caplog.text
        with fails("OUT_OF_MEMORY", match=r"'npu'.*\(Abs\).*told to fail"):
            await engine.load(chain(), fallback=False)
        with fails("OUT_OF_MEMORY", match="npu"):
            await engine.load(chain(), devices=[npu, "cpu"])


async def test_a_driver_that_raises_when_asked_about_a_node_costs_only_its_place():
    npu = FakeDevice("npu", supports=lambda node: {}[node.op_type])
    async with aionn.Engine([npu]) as engine:
        model = await engine.load(chain())
        assert devices_of(model) == ["cpu"]
        assert (await model(X))["y"].tolist() == CHAIN_Y
        with fails("OP_FAILED", "BAD_DATA", match="npu"):
            await engine.load(chain(), devices=[npu])


@pytest.mark.parametrize("fallback", [None, False, True])
async def test_an_unknown_device_is_unavailable_whatever_fallback_says(engine, fallback):
    with fails("UNAVAILABLE_DEVICE", match=r"teapot.*\bcpu"):
        await engine.load(chain(), devices=["cpu", "teapot"], fallback=fallback)


async def test_an_engine_with_an_unknown_candidate_does_not_go_on_without_it():
    with fails("UNAVAILABLE_DEVICE", match="teapot"):
        async with aionn.Engine(["teapot"]):
            pass
    engine = aionn.Engine(["teapot"])
    with fails("UNAVAILABLE_DEVICE", match="teapot"):
        await engine.load(chain())
    await engine.aclose()


async def test_a_device_list_leaves_the_engines_candidates_out():
    async with aionn.Engine([FakeDevice("candidate")]) as engine:
        model = await engine.load(chain(), devices=[FakeDevice("listed", supports={"Abs"})], fallback=True)
        assert devices_of(model) == ["cpu", "listed", "cpu"]
