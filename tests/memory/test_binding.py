"""Allocated memory as the inputs and outputs of executions, in every kind of plan."""

import itertools

import numpy as np
import pytest

import aionn
from aionn import ResultCode
from tests.execution.support import CHAIN_Y, OK, X, chain, devices_of, nonzero
from tests.memory.support import Npu, content, filled, roles
from tests.support import attempts, fails, models


@pytest.fixture(params=[None, "npu"])
async def placed(request):
    """An engine whose memory is on the host or on a device."""
    async with aionn.Engine([Npu()] if request.param else []) as engine:
        yield engine


async def through_memory(engine, model, x, shape=None, **others):
    """Run from memory to memory. Gives the places of both, the content of `y`, and the outputs."""
    source = await filled(engine, [model.inputs["x"]], x)
    target = await engine.allocate([model.outputs["y"]], np.shape(x) if shape is None else shape)
    outputs = await model.run({"x": source, **others}, {"y": target})
    assert outputs["y"] is target
    assert await content(source) == np.asarray(x).tolist()
    return (source.device, target.device), await content(target), outputs


async def test_a_fenced_pipeline_keeps_its_tensor_on_the_device():
    async with aionn.Engine([npu := Npu()]) as engine:
        first, second = await engine.load(models.double()), await engine.load(chain())
        between = await engine.allocate([first.outputs["y"], second.inputs["x"]])
        for values in ([1, -2], [3], []):
            ready = aionn.Event()
            filling = first.execution({"x": values}, {"y": between}).start_compute_with_dependencies([ready])
            reading = second.execution({"x": between}).start_compute_with_dependencies([filling])
            ready.set()
            assert (await reading)["y"].tolist() == [4 * abs(value) for value in values]
            assert (between.initialized, between.shape) == (True, (len(values),))
        assert npu.log == ["write", "read"] * 3  # The device's own, and none by the engine.


async def test_it_is_bound_only_in_its_roles(placed):
    model, twin = await placed.load(models.double()), await placed.load(models.double())
    for_x, for_y = [await filled(placed, [role], X) for role in roles(model)]
    for call in (model(for_y), model.run({"x": X}, {"y": for_x}), twin(for_x)):
        with fails("BAD_DATA", match="not allocated for"):
            await call
    assert for_x.initialized


async def test_one_memory_is_not_both_input_and_output(placed):
    model = await placed.load(models.double())
    memory = await filled(placed, roles(model), X)
    with fails("BAD_DATA", match="shares memory"):
        model.execution({"x": memory}, {"y": memory})


async def test_an_uninitialised_input_fails_but_only_after_the_fences(placed):
    model = await placed.load(models.double())
    memory = await placed.allocate([model.inputs["x"]], (3,))
    execution, fence = model.execution({"x": memory}), aionn.Event()
    with fails("OP_FAILED", match="uninitialised") as raised:
        await execution.compute()
    assert attempts(raised.value.report) == []
    event = execution.start_compute_with_dependencies([fence])
    await aionn.copy(X, memory)
    fence.set()
    assert (await event)["y"].tolist() == [-4, 0, 6]


@pytest.mark.parametrize("how", ["bad data", "dependency", "cancel", "deadline"])
async def test_a_failed_execution_leaves_its_outputs_uninitialised(placed, how):
    model = await placed.load(models.parse("g (int64[1] i) => (float[1] y) { y = Gather(t, i) }", t=X))
    memory, fence = await filled(placed, [model.outputs["y"]], [5]), aionn.Event()
    execution = model.execution({"i": [9]}, {"y": memory}, timeout=0 if how == "deadline" else None)
    event = execution.start_compute_with_dependencies([fence])
    {"dependency": fence.cancel, "cancel": event.cancel}.get(how, fence.set)()
    with pytest.raises(aionn.AionnError):
        await event
    assert not memory.initialized
    await model.run({"i": [2]}, {"y": memory})
    assert await content(memory) == [3]


async def test_a_waiting_execution_leaves_its_output_memory_to_those_before_it(placed):
    model = await placed.load(models.double())
    ping, pong = await filled(placed, roles(model), [1]), await placed.allocate(roles(model), (1,))
    events = [aionn.Event()]
    for source, target in [(ping, pong), (pong, ping)] * 10:
        execution = model.execution({"x": source}, {"y": target})
        events.append(execution.start_compute_with_dependencies(events[-1:]))
    events[0].set()
    await events[-1]
    assert await content(ping) == [2**20]


@pytest.mark.parametrize(("make", "row"), [(models.double, ()), (nonzero, (1,))])
async def test_an_output_must_have_the_shape_of_its_memory(placed, make, row):
    model = await placed.load(make())
    memory = await placed.allocate([model.outputs["y"]], (*row, 2))
    with fails("OUTPUT_INSUFFICIENT_SIZE") as raised:
        await model.run({"x": [1, 2, 3]}, {"y": memory})
    assert raised.value.shapes == {"y": (*row, 3)}
    assert not raised.value.report.fell_back
    with fails("BAD_DATA", match="its memory has"):
        await model.run({"x": [1]}, {"y": memory})
    assert not memory.initialized
    await model.run({"x": [1, 2]}, {"y": memory})
    assert memory.shape == (*row, 2)


@pytest.mark.parametrize("kind", ["float", "bool", "float16", "int64"])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
async def test_scalars_and_empty_tensors_of_any_type(placed, kind, shape):
    declared = f"{kind}{list(shape) or ''}"
    model = await placed.load(models.parse(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}"))
    x = np.ones(shape, model.inputs["x"].dtype)
    assert (await through_memory(placed, model, x))[1] == x.tolist()


@pytest.mark.parametrize("on_npu", list(itertools.product([False, True], repeat=3)))
@pytest.mark.parametrize("faulty", [False, True])
async def test_it_works_with_every_split_and_with_fallback(on_npu, faulty):
    supports = set(itertools.compress(["Neg", "Abs", "Add"], on_npu))
    npu = Npu(supports=supports, faults=[ResultCode.OP_FAILED] * 2 * faulty)
    async with aionn.Engine([npu]) as engine:
        places, y, outputs = await through_memory(engine, await engine.load(chain()), X)
    assert places == tuple("npu" if on_npu[at] else None for at in (0, 2))
    assert (y, outputs.report.fell_back) == (CHAIN_Y, faulty and any(on_npu))


async def test_a_full_fallback_of_a_compound_plan_stages_device_memory():
    text = "g (float[n] x) => (float[n] y) { a = Neg(x)  b = my.Flaky(a)  y = Neg(b) }"
    calls = itertools.count()
    async with aionn.Engine([Npu(supports={"Neg"})]) as engine:
        engine.register_op("Flaky", lambda a: a * (2 // min(next(calls), 1)), domain="my")
        model = await engine.load(models.parse(text, domains=["my"]))
        places, y, outputs = await through_memory(engine, model, X)
    assert (places[0], y) == ("npu", [-4, 0, 6])
    assert (None, "cpu", OK) in attempts(outputs.report)


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_a_custom_op_gets_host_arrays(asynchronous):
    def triple(value):
        assert type(value) is np.ndarray
        return 3 * value

    async def triple_soon(value):
        return triple(value)

    text = "g (float[n] x) => (float[n] y, float[n] z) { y = Neg(x)  z = my.Triple(y) }"
    async with aionn.Engine([Npu(supports={"Neg"})]) as engine:
        engine.register_op("Triple", triple_soon if asynchronous else triple, domain="my")
        model = await engine.load(models.parse(text, domains=["my"]))
        places, y, outputs = await through_memory(engine, model, X)
    assert (places, y, outputs["z"].tolist()) == (("npu", "npu"), [2, 0, -3], [6, 0, -9])


@pytest.mark.parametrize("supports", [None, {"Neg"}, {"Neg", "Add"}, {"Add"}])
async def test_control_flow_reads_and_fills_it(supports):
    text = """g (int64 trips, float[3] x) => (float[3] y, float[3] z) {
        y = Neg(x)
        z = Loop(trips, "", y) <body = b (int64 i, bool c, float[3] v) => (bool more, float[3] next) {
            more = Identity(c)  next = Add(v, y)
        }>
    }"""
    async with aionn.Engine([Npu(supports=supports)]) as engine:
        model = await engine.load(models.parse(text))
        x = await filled(engine, [model.inputs["x"]], X)
        y, z = [await engine.allocate([role]) for role in model.outputs.values()]
        for count in (0, 2):
            trips = await filled(engine, [model.inputs["trips"]], count)
            await model.run({"trips": trips, "x": x}, {"y": y, "z": z})
            assert (await content(y), await content(z)) == ([2, 0, -3], (-(count + 1) * X).tolist())


@pytest.mark.parametrize("supports", [None, {"Neg"}, set()])
async def test_an_input_that_is_an_output_too_is_copied(supports):
    text = "g (float[n] x) => (float[n] x, float[n] y) { a = Neg(x)  y = Abs(a) }"
    async with aionn.Engine([Npu(supports=supports)]) as engine:
        model = await engine.load(models.parse(text))
        source, target = [await filled(engine, [model.inputs["x"], model.outputs["x"]], v) for v in (X, -X)]
        returned = (await model(source))["x"]
        await model.run({"x": source}, {"x": target})
        await aionn.copy(np.zeros(3, np.float32), source)
        assert returned.tolist() == await content(target) == X.tolist()


async def test_an_output_on_one_device_is_staged_for_the_next():
    text = "g (float[n] x) => (float[n] y, float[n] z) { y = Neg(x)  z = Abs(y) }"
    async with aionn.Engine([Npu(supports={"Neg"}), Npu("gpu", supports={"Abs"})]) as engine:
        model = await engine.load(models.parse(text))
        assert devices_of(model) == ["npu", "gpu"]
        places, y, outputs = await through_memory(engine, model, X)
    assert (places, y, outputs["z"].tolist()) == (("npu", "npu"), [2, 0, -3], [2, 0, 3])
    assert not outputs.report.fell_back


async def test_memory_that_the_device_cannot_write_fails_the_call():
    async with aionn.Engine([npu := Npu()]) as engine:
        model = await engine.load(models.double())
        memory = await filled(engine, [model.outputs["y"]], X)
        npu.io_fault = OSError("bus error")
        with fails("OP_FAILED", match="bus error"):
            await model.run({"x": X}, {"y": memory})
        assert not memory.initialized
