"""Values that cross between steps, and how their buffers are sized."""

import asyncio
import gc
import itertools
import weakref

import numpy as np
import pytest

import aionn
from aionn import ResultCode
from aionn.testing import FakeDevice
from tests.execution.support import OK, SMALL, X, assert_matches_ort, chain, floats, nonzero
from tests.support import attempts, fails, models
from tests.support.tampering import Tampered

RETRIED = [(0, "npu", SMALL), (0, "npu", OK), (1, "cpu", OK)]
DIRECT = RETRIED[1:]


async def load_nonzero(engine, **options):
    return await engine.load(nonzero(), devices=[FakeDevice("npu", supports={"NonZero"}, **options), "cpu"])


async def test_a_scalar_crosses_as_a_temporary():
    graph = models.parse("g (float[n] x) => (float[n] y) { s = ReduceSum<keepdims = 0>(x)  y = Mul(x, s) }")
    async with aionn.Engine([FakeDevice("npu", supports={"ReduceSum"})]) as engine:
        model = await engine.load(graph)
        assert [(t.name, t.spec.shape, t.dynamic) for t in model.plan.temporaries] == [("s", (), False)]
        assert (await model(floats(1, 2)))["y"].tolist() == [3, 6]


@pytest.mark.parametrize(
    ("target", "sizes", "expected"),
    [
        ("t = Shape(z)", (0, 3), (2, 3)),
        ("s = Shape<end = 1>(z)  t = Concat<axis = 0>(s, rest)", (0, 9), (2, 3)),
        ("s = Shape(z)  t = Add(s, rest)", (0, 3), (3, 2)),
    ],
)
async def test_a_reshape_to_a_computed_0_or_minus_1_is_sized_rightly(engine, target, sizes, expected):
    nodes = f"{target}  a = Reshape(x, t)  b = Neg(a)  y = Abs(b)"
    graph = models.parse(f"g (float[n, m] x, float[p, q] z) => (y) {{ {nodes} }}", rest=[-1])
    devices = [FakeDevice("npu", supports={"Neg"}), FakeDevice("rest", supports=lambda n: n.op_type != "Neg")]
    model = await engine.load(graph, devices=devices)
    outputs = await model(x=np.ones((2, 3), np.float32), z=np.ones(sizes, np.float32))
    assert outputs["y"].shape == expected


async def test_each_execution_has_its_own_temporaries():
    async with aionn.Engine([FakeDevice("npu", supports={"Neg", "Add"}, workers=3)]) as engine:
        model = await engine.load(chain())
        results = await asyncio.gather(*(model(np.full(1 + n % 3, n, np.float32)) for n in range(200)))
    assert [outputs["y"].tolist() for outputs in results] == [[2 * n] * (1 + n % 3) for n in range(200)]


async def test_a_temporary_is_released_after_its_last_reader():
    made = []

    def remember(run, inputs, context):
        outputs = run(inputs, context)
        made.extend(weakref.ref(value) for value in outputs.values())
        return outputs

    last = FakeDevice("last", supports={"Add"})
    async with aionn.Engine([Tampered(remember, supports={"Neg"}), last]) as engine:
        model = await engine.load(chain())
        async with last.hold():
            call = asyncio.create_task(model(X))
            await last.started()
            gc.collect()
            assert [reference() for reference in made] == [None]
        await call


async def test_symbolic_lengths_do_not_make_a_temporary_dynamic():
    graph = models.parse(
        """g (float[batch, length] x, float[batch, more] z) => (float[?] y) {
            joined = Concat<axis = 1>(x, z)  flat = Reshape(joined, shape)  y = Neg(flat)
        }""",
        shape=[-1],
    )
    async with aionn.Engine([FakeDevice("npu", supports={"Concat", "Reshape"})]) as engine:
        model = await engine.load(graph)
        assert [temporary.dynamic for temporary in model.plan.temporaries] == [False]
        for batch, length in [(1, 2), (5, 30), (2, 1)]:
            inputs = {"x": np.ones((batch, length), np.float32), "z": np.zeros((batch, 3), np.float32)}
            outputs = await model.run(inputs)
            assert attempts(outputs.report) == DIRECT
            assert_matches_ort(outputs, graph, inputs)


async def test_after_nonzero_a_first_run_retries_and_a_repeat_does_not(engine):
    model = await load_nonzero(engine)
    assert [temporary.dynamic for temporary in model.plan.temporaries] == [True]
    first, repeat = await model(X), await model(X)
    assert attempts(first.report) == RETRIED
    assert attempts(repeat.report) == DIRECT
    assert not first.report.fell_back
    assert first["y"].tolist() == repeat["y"].tolist() == [[0, -2]]


async def test_a_dynamic_temporary_starts_at_one_element_and_follows_the_data(engine):
    model = await load_nonzero(engine)
    for count, expected in [
        (1, DIRECT),
        (2, RETRIED),
        (900, RETRIED),
        (3, DIRECT),
        (0, DIRECT),
        (900, DIRECT),
    ]:
        outputs = await model((np.arange(1000) < count).astype(np.float32))
        assert attempts(outputs.report) == expected, count
        assert outputs["y"].tolist() == [[-index for index in range(count)]]


async def test_only_the_step_that_did_not_fit_runs_again():
    graph = models.parse("g (float[n] x) => (int64[1, k] y) { a = Abs(x)  w = NonZero(a)  y = Neg(w) }")
    devices = [FakeDevice("first", supports={"Abs"}), FakeDevice("second", supports={"NonZero"})]
    async with aionn.Engine(devices) as engine:
        await (await engine.load(graph))(X)
    assert [device.runs for device in devices] == [1, 2]


async def test_a_buffer_doubles_when_the_device_gives_no_shape(engine):
    model = await load_nonzero(engine, reports_shapes=False)
    outputs = await model(np.ones(9, np.float32))
    # 1, 2, 4 and 8 elements are too few.
    assert attempts(outputs.report) == [(0, "npu", SMALL)] * 4 + DIRECT
    assert outputs["y"].tolist() == [[-index for index in range(9)]]
    assert attempts((await model(np.ones(9, np.float32))).report) == DIRECT


@pytest.mark.parametrize("shape", [(3,), (1, 1, 3), (2, 3), (1, -3)])
async def test_a_reported_shape_that_contradicts_the_model_fails_the_step(engine, shape):
    def lie(run, inputs, context):
        raise aionn.OutputInsufficientSizeError("too small", {"where": shape})

    liar = Tampered(lie, supports={"NonZero"}, needs_buffers=True)
    strict = await engine.load(nonzero(), devices=[liar, "cpu"])
    with fails("OP_FAILED") as caught:
        await strict(X)
    assert attempts(caught.value.report) == [(0, "tampered", "OP_FAILED")]

    outputs = await (await engine.load(nonzero(), devices=[liar], fallback=True))(X)
    assert attempts(outputs.report) == [(0, "tampered", "OP_FAILED"), (0, "cpu", OK), (1, "cpu", OK)]
    assert outputs["y"].tolist() == [[0, -2]]


async def test_growth_stops_at_the_memory_limit():
    async with aionn.Engine(memory_limit=4096) as engine:
        model = await load_nonzero(engine)
        with fails("RESOURCE_EXHAUSTED_PERSISTENT", match="memory_limit"):
            await model(np.ones(1000, np.float32))
        assert (await model(np.ones(500, np.float32)))["y"].shape == (1, 500)
        lenient = await engine.load(nonzero(), devices=[FakeDevice("any")], fallback=True)
        assert attempts((await lenient(np.ones(1000, np.float32))).report)[1:] == [
            (0, "any", "RESOURCE_EXHAUSTED_PERSISTENT"),
            (None, "cpu", OK),
        ]


async def test_a_device_that_never_has_enough_cannot_make_the_engine_loop():
    async with aionn.Engine(memory_limit=4096) as engine:
        model = await load_nonzero(engine, faults=itertools.repeat(ResultCode.OUTPUT_INSUFFICIENT_SIZE))
        with fails("RESOURCE_EXHAUSTED_PERSISTENT") as caught:
            await model(X)
    # 8 bytes double nine times within the limit.
    assert attempts(caught.value.report).count((0, "npu", SMALL)) == 10
