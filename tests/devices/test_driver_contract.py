"""A driver that breaks its contract makes a failed step or does no harm. It never makes a wrong answer."""

import numpy as np
import pytest

import aionn
from aionn.testing import FakeDevice
from tests.execution.support import CHAIN_Y, X, chain
from tests.support import attempts, fails, models
from tests.support.tampering import Tampered, each_output


def raises(error):
    def tamper(run, inputs, context):
        raise error

    return tamper


def returns_the_buffers_unshaped(run, inputs, context):
    run(inputs, context)
    return {name: buffer.reshape(1, -1) for name, buffer in context.buffers.items()}


def scribbles(run, inputs, context):
    outputs = run(inputs, context)
    for value in inputs.values():
        value += 1
    return outputs


BREACHES = {
    "a list for a tensor": each_output(np.ndarray.tolist),
    "None for a tensor": each_output(lambda value: None),
    "another dtype": each_output(lambda value: value.astype(np.float64)),
    "another byte order": each_output(lambda value: value.astype(value.dtype.newbyteorder())),
    "another rank": each_output(lambda value: value[None]),
    "another length": each_output(lambda value: value[1:]),
    "a missing output": lambda run, inputs, context: {},
    "no mapping": lambda run, inputs, context: list(run(inputs, context).values()),
    "nothing": lambda run, inputs, context: None,
    "a stray exception": raises(KeyError("stray")),
    "StopIteration": raises(StopIteration()),
    "SystemExit": raises(SystemExit(3)),
    "a write to its input": scribbles,
}
PLANS = pytest.mark.parametrize("supports", [None, {"Abs"}], ids=["simple", "compound"])


@PLANS
@pytest.mark.parametrize("breach", BREACHES)
async def test_a_breach_is_a_failed_step(engine, breach, supports):
    device, x = Tampered(BREACHES[breach], supports=supports), X.copy()
    strict = await engine.load(chain(), devices=[device, "cpu"])
    with fails("OP_FAILED", match="tampered"):
        await strict(x)

    outputs = await (await engine.load(chain(), devices=[device], fallback=True))(x)
    assert ("tampered", "OP_FAILED") in [attempt[1:] for attempt in attempts(outputs.report)]
    assert outputs["y"].tolist() == CHAIN_Y
    assert x.tolist() == X.tolist()
    assert x.flags.writeable


@PLANS
async def test_a_buffer_returned_in_the_wrong_shape_is_a_failed_step(engine, supports):
    device = Tampered(returns_the_buffers_unshaped, supports=supports, needs_buffers=True)
    with fails("OP_FAILED", match="tampered"):
        await (await engine.load(chain(), devices=[device, "cpu"]))(X)


@pytest.mark.parametrize(("error", "code"), [(KeyError("k"), "OP_FAILED"), (MemoryError(), "OUT_OF_MEMORY")])
async def test_a_stray_exception_becomes_the_cause(engine, error, code):
    model = await engine.load(chain(), devices=[Tampered(raises(error))])
    with fails(code) as caught:
        await model(X)
    assert caught.value.__cause__ is error


async def test_a_driver_that_ignores_its_buffers_still_fills_the_callers(engine):
    def ignores_buffers(run, inputs, context):
        context.buffers = {}
        return run(inputs, context)

    model = await engine.load(chain(), devices=[Tampered(ignores_buffers, needs_buffers=True)])
    buffer = np.zeros(3, np.float32)
    await model.run({"x": X}, {"y": buffer})
    assert buffer.tolist() == (await model(X))["y"].tolist() == CHAIN_Y


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:]], ids=["itself", "a view"])
async def test_an_input_that_is_returned_is_copied(engine, view):
    graph = models.parse("g (float[n] x) => (float[n] y) { y = Identity(x) }")
    model = await engine.load(graph, devices=[Tampered(lambda _, inputs, __: {"y": view(inputs["x"])})])
    x = X.copy()
    y = (await model(x))["y"]
    x.fill(0)
    assert y.tolist() == X.tolist()
    assert y.flags.writeable


async def test_one_array_returned_for_two_outputs_is_not_shared(engine):
    graph = models.parse("g (float[n] x) => (float[n] y, float[n] z) { y = Neg(x)  z = Neg(x) }")
    device = Tampered(lambda run, inputs, context: dict.fromkeys("yz", -inputs["x"]))
    y, z = (await (await engine.load(graph, devices=[device]))(X)).values()
    y.fill(0)
    assert z.tolist() == (-X).tolist()


@PLANS
@pytest.mark.parametrize(
    "tamper",
    [
        each_output(lambda value: value[::-1].copy()[::-1]),
        lambda run, inputs, context: {"extra": X, "x": X * 0, **run(inputs, context)},
    ],
    ids=["a strided array", "extra outputs"],
)
async def test_a_harmless_liberty_changes_nothing(engine, tamper, supports):
    outputs = await (await engine.load(chain(), devices=[Tampered(tamper, supports=supports), "cpu"]))(X)
    assert {name: value.tolist() for name, value in outputs.items()} == {"y": CHAIN_Y}


async def test_a_driver_that_empties_its_inputs_mapping_does_not_spoil_the_fallback(engine):
    def tamper(run, inputs, context):
        inputs.clear()
        raise OSError("gone")

    model = await engine.load(chain(), devices=[Tampered(tamper)], fallback=True)
    assert (await model(X))["y"].tolist() == CHAIN_Y


@pytest.mark.parametrize(
    "tamper",
    [each_output(lambda items: [item.astype(int) for item in items]), each_output(np.stack)],
    ids=["items of another dtype", "a tensor"],
)
async def test_a_sequence_is_checked_too(engine, tamper):
    graph = models.parse("g (float[n] x) => (seq(float[n]) y) { y = SequenceConstruct(x, x) }")
    with fails("OP_FAILED", match="tampered"):
        await (await engine.load(graph, devices=[Tampered(tamper)]))(X)


async def test_a_prepare_that_gives_no_program_fails_the_load_or_falls_back(engine):
    device = FakeDevice("npu")
    device.prepare = lambda graph: None
    with fails("OP_FAILED", match="npu"):
        await engine.load(chain(), devices=[device])
    assert (await (await engine.load(chain(), devices=[device], fallback=True))(X))["y"].tolist() == CHAIN_Y


@pytest.mark.parametrize("workers", [0, None])
async def test_a_device_without_workers_is_unavailable(engine, workers):
    with fails("UNAVAILABLE_DEVICE", "BAD_DATA", match="workers"):
        await engine.load(chain(), devices=[Tampered(None, workers=workers)])


async def test_every_program_is_closed_once_and_before_its_device():
    events = []

    class Recording(FakeDevice):
        def open(self):
            events.append("open")

        def prepare(self, graph):
            events.append("prepare")
            program = super().prepare(graph)
            program.close = lambda: events.append("close program")
            return program

        def close(self):
            events.append("close")

    async with aionn.Engine([Recording("npu", supports={"Neg", "Add"})]) as engine:
        await (await engine.load(chain()))(X)
    assert events == ["open", "prepare", "prepare", "close program", "close program", "close"]
