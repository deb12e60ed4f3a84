"""Allocating by role: what is refused, and where the memory ends up."""

import numpy as np
import pytest

import aionn
from aionn import ResultCode
from aionn.testing import FakeDevice
from tests.execution.support import chain
from tests.memory.support import content, filled, roles
from tests.support import fails, models
from tests.support.gate import Gate


def identity(kind):
    return models.parse(f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}")


async def test_known_dimensions_are_merged(engine):
    first, second = (
        await engine.load(identity("float[2, b, c]")),
        await engine.load(identity("float[a, 3, c]")),
    )
    memory = await engine.allocate([first.outputs["y"], second.inputs["x"]], (None, None, np.int64(4)))
    assert (memory.shape, memory.dtype, memory.nbytes) == ((2, 3, 4), np.float32, 96)
    assert (memory.device, memory.initialized) == (None, False)
    assert repr(memory) == "<Memory: float32 (2, 3, 4) on the host, uninitialised>"


async def test_wrong_roles_and_shapes_are_refused(engine):
    kinds = ["float[2]", "float[3]", "float[2, 1]", "int32[2]", "string[2]", "seq(float[2])", "float[2]"]
    *loaded, closed = [await engine.load(identity(kind)) for kind in kinds]
    two, three, matrix, integers, strings, sequence = (model.inputs["x"] for model in loaded)
    await closed.aclose()
    async with await aionn.load(identity("float[2]")) as foreign:
        for wrong, match in [
            ([], "at least one"),
            ([two, two], "twice"),
            ([two, three], "has shape"),
            ([two, matrix], "has shape"),
            ([two, integers], "disagree on type"),
            ([strings], "numbers"),
            ([sequence], "numbers"),
            (["x"], "a role is"),
            (None, "a role is"),
            ([closed.inputs["x"]], "open model of this engine"),
            ([foreign.inputs["x"]], "open model of this engine"),
        ]:
            with fails("BAD_DATA", match=match):
                await engine.allocate(wrong)
    for shape in [(3,), (2, 1), (), (-1,), (2.0,), "2", (True,), np.array(2.5)]:
        with fails("BAD_DATA", match="shape"):
            await engine.allocate([two], shape)


async def test_the_default_engine_allocates_too():
    async with await aionn.load(models.double()) as model:
        memory = await aionn.allocate([model.outputs["y"]], [2])
        assert (await model.run({"x": [1, 2]}, {"y": memory}))["y"] is memory
        assert memory.array(np.float32, 2).tolist() == [2, 4]


@pytest.mark.parametrize("devices", [None, ["cpu"], ["reference"]])
async def test_the_cpu_allocates_host_memory_of_a_complete_shape(engine, devices):
    model = await engine.load(models.double(), devices=devices)
    assert (await engine.allocate(roles(model), (3,))).device is None
    with fails("OP_FAILED", match="complete shape"):
        await engine.allocate(roles(model))
    with fails("OUT_OF_MEMORY"):
        await engine.allocate(roles(model), (2**60,))


async def test_the_device_of_all_roles_allocates_and_may_take_unknown_dimensions():
    async with aionn.Engine([FakeDevice("npu")]) as engine:
        first, second = await engine.load(models.double()), await engine.load(chain())
        memory = await engine.allocate([first.outputs["y"], second.inputs["x"]])
        assert (memory.device, memory.shape, memory.nbytes) == ("npu", (None,), None)
        with fails("UNMAPPABLE", match="copy"):
            memory.array(np.float32, 1)


async def test_in_a_compound_plan_a_role_is_on_the_device_of_its_step():
    async with aionn.Engine([FakeDevice("npu", supports={"Neg"})]) as engine:
        model = await engine.load(chain())
        x, y = roles(model)
        places = [(await engine.allocate(wanted, (3,))).device for wanted in ([x], [y], [x, y])]
        assert places == ["npu", None, None]


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (lambda: FakeDevice("npu", allocate_fault=ResultCode.OUT_OF_MEMORY), "OUT_OF_MEMORY"),
        (Gate, "OP_FAILED"),
    ],
    ids=["its allocator fails", "it has no allocator"],
)
async def test_host_memory_stands_in_only_without_a_device_list(make, code):
    device = make()
    async with aionn.Engine([device]) as engine:
        automatic = await engine.load(models.double())
        assert automatic.plan.steps[0].device == device.name
        assert (await engine.allocate(roles(automatic), (3,))).device is None
        for fallback in (False, True):
            listed = await engine.load(models.double(), devices=[device], fallback=fallback)
            with fails(code):
                await engine.allocate([automatic.outputs["y"], listed.inputs["x"]], (3,))


async def test_roles_on_several_devices_have_no_allocator():
    npu, gpu = FakeDevice("npu", supports={"Neg"}), FakeDevice("gpu", supports={"Abs", "Add"})
    async with aionn.Engine([npu, gpu]) as engine:
        memory = await filled(engine, roles(await engine.load(chain())), [1, 2])
        assert (memory.device, await content(memory)) == (None, [1, 2])
        with fails("OP_FAILED", match=r"several devices \(gpu, npu\)"):
            await engine.allocate(roles(await engine.load(chain(), devices=[npu, gpu])), (3,))


async def test_a_closed_engine_allocates_nothing(engine):
    model = await engine.load(models.double())
    await engine.aclose()
    with fails("BAD_STATE"):
        await engine.allocate(roles(model), (3,))
