"""`event.output(name)` passes an output of started work on, with its dependency."""

import asyncio

import numpy as np
import pytest

import aionn
from aionn import ResultCode
from aionn.testing import FakeDevice
from aionn.testing.memory import FakeTensor
from tests.support import fails, models
from tests.support.gate import x

POSITIVE = (
    "g (float[n] x) => (float[m] y) { zero = Sub(x, x)  keep = Greater(x, zero)  y = Compress(x, keep) }"
)


class Gpu(FakeDevice):
    keeps_temporaries = True


def after(fence, model, inputs, *outputs):
    return model.execution(inputs, *outputs).start_compute_with_dependencies([fence])


@pytest.mark.parametrize("batch", [False, True])
async def test_a_pipeline_of_unknown_shapes_needs_no_buffer(engine, batch):
    first, second = await engine.load(models.parse(POSITIVE)), await engine.load(models.double(), batch=batch)
    event = start = after(fence := aionn.Event(), first, x(1, -2, 3))
    for _ in range(3):
        event = second.execution({"x": event.output("y")}).start_compute()
    awaited = asyncio.gather(second(start.output("y")), second.run({"x": event.output("y")}))
    assert not event.done()
    fence.set()
    assert ((await event)["y"].tolist(), (await event).report.fenced) == ([8, 24], True)
    assert [outputs["y"].tolist() for outputs in await awaited] == [[2, 6], [16, 48]]
    assert (await second(start.output("y")))["y"].tolist() == [2, 6]


async def test_out_of_a_roomy_buffer_and_out_of_memory(engine):
    model = await engine.load(models.double())
    for buffer in (np.full(9, 7, np.float32), await engine.allocate([model.outputs["y"]], (2,))):
        event = model.execution(x(1, 2), {"y": buffer}).start_compute()
        assert (await model(event.output("y")))["y"].tolist() == [4, 8]


async def test_a_failure_travels_with_it(engine):
    model = await engine.load(models.double())
    event = after(fence := aionn.Event(), model, x(1))
    later = model.execution({"x": event.output("y")}).start_compute()
    fence.fail(ValueError("no frame"))
    with fails("OP_FAILED", match="no frame"):
        await later


async def test_what_does_not_fit_is_refused(engine):
    model = await engine.load(models.double())
    event = model.execution(x(1, 2)).start_compute()
    with fails("BAD_DATA", match="no output 'z'"):
        event.output("z")
    with fails("BAD_STATE", match="execution"):
        aionn.Event().output("y")
    with fails("BAD_DATA", match="Await the event"):
        (await engine.load(models.counter())).execution({"n": event.output("y")})
    with fails("BAD_DATA", match="shape"):
        await (await engine.load(models.parse("g (float[3] x) => (float[3] y) { y = Neg(x) }")))(
            event.output("y")
        )
    with fails("BAD_DATA", match="map takes no output"):
        await anext(model.map([event.output("y")]))


async def test_a_device_with_no_room_gives_the_tensor_to_the_host(engine):
    model = await engine.load(models.double(), devices=[Gpu("gpu", allocate_fault=ResultCode.OUT_OF_MEMORY)])
    first = after(fence := aionn.Event(), model, x(1, 2)).output("y")
    fence.set()
    assert (await model(first))["y"].tolist() == [4, 8]


@pytest.mark.parametrize("fault", [None, ResultCode.OP_FAILED])
async def test_a_tensor_stays_on_its_device(engine, fault):
    seen = []

    class Watched(Gpu):
        def prepare(self, graph):
            program = super().prepare(graph)
            run = program.run
            program.run = lambda inputs, context: seen.append(type(inputs["x"])) or run(inputs, context)
            return program

    model = await engine.load(models.double(), devices=[Watched("gpu", faults=[None, fault])], fallback=True)
    first = after(fence := aionn.Event(), model, x(1, 2))
    second = model.execution({"x": first.output("y")}).start_compute()
    fence.set()
    assert ((await second)["y"].tolist(), (await second).report.transfers) == (
        [4, 8],
        1,
    )  # Its output, or its input for the CPU.
    assert seen == [np.ndarray, FakeTensor]
    assert (await first)["y"].tolist() == [2, 4]
    assert (await (await engine.load(models.double()))(first.output("y")))["y"].tolist() == [4, 8]
