"""No input makes a run take more than `memory_limit`, and the call that tries fails alone."""

import asyncio

import numpy as np
import onnx
import pytest

import aionn
from aionn.testing import FakeDevice
from tests.support import attempts, fails, models
from tests.support.scripts import output_of

LIMIT = 50_000_000
ONE = np.ones(1, np.float32)
# Each with an `n` that is far too large. They are all called with n = 3 too.
SIZED = {
    "Expand": ("y = Expand(t, n)", 200_000_000),
    "ConstantOfShape": ("c = ConstantOfShape(n)  y = Add(c, t)", 200_000_000),
    "Tile": ("y = Tile(t, n)", 200_000_000),
    "Pad": ("p = Concat<axis = 0>(n, n)  y = Pad(t, p)", 100_000_000),
    "Resize": ('s = Cast<to = 1>(n)  y = Resize(t, "", s)', 200_000_000),
    "a later node": (
        "e = Expand(t, n)  a = Constant<value_ints = [1]>()  c = Unsqueeze(e, a)  y = Add(c, e)",
        14_000,
    ),
    "a branch": (
        """some = Cast<to = 9>(n)  y = If(some) <then_branch = a () => (p) { p = Expand(t, n) },
        else_branch = b () => (q) { q = Identity(t) }>""",
        200_000_000,
    ),
}
PAIRS = """g (float[n, 4] x) => (float[n, 4] y) {
    t = Neg(x)  u = Transpose(t)  s = MatMul(t, u)  y = MatMul(s, x) }"""


def sized(kind):
    return models.parse(f"g (float[1] x, int64[1] n) => (float[] y) {{ t = Neg(x)  {SIZED[kind][0]} }}")


def refused():
    return fails("RESOURCE_EXHAUSTED_PERSISTENT", match="memory_limit of 50,000,000")


@pytest.fixture
async def engine():
    async with aionn.Engine(threads=4, memory_limit=LIMIT) as engine:
        yield engine


async def check_sized(engine, devices, kind):
    model, small = await engine.load(sized(kind), devices=devices), {"x": ONE, "n": np.array([3])}
    with refused():
        await model(ONE, [SIZED[kind][1]])
    assert (await model.run(small))["y"].tolist() == models.bare_run(sized(kind), small)["y"].tolist()


@pytest.mark.parametrize("kind", SIZED)
async def test_an_input_that_sets_a_size(engine, devices, kind):
    await check_sized(engine, devices, kind)


@pytest.mark.parametrize("kind", SIZED)
async def test_on_the_reference_device(engine, kind):
    await check_sized(engine, ["reference"], kind)


@pytest.mark.parametrize(
    "source", [PAIRS, PAIRS.replace("float[n, 4]", "float[]")], ids=["ranked", "unranked"]
)
async def test_a_long_sequence(engine, devices, source):
    model = await engine.load(models.parse(source), devices=devices)
    for length in (10, 2000, 2001, 10):
        assert (await model(np.ones((length, 4), np.float32)))["y"][0, 0] == 4 * length
        with refused():
            await model(np.ones((4000, 4), np.float32))


async def test_tensors_that_exist_together_are_added_up(engine):
    text = "g (float[n] x) => (float[n] y) {{ a = Sin(x)  b = Cos({})  c = Exp({})  y = Sum({}) }}"
    x = np.zeros(LIMIT // 12, np.float32)
    in_turn, together = [
        await engine.load(models.parse(text.format(*reads))) for reads in ("abc", ("x", "x", "a, b, c"))
    ]
    assert (await in_turn(x))["y"][0] == pytest.approx(np.e)
    with refused():
        await together(x)


async def test_an_empty_input_with_a_long_axis(engine):
    text = "g (float[m, n] x, float[k] z) => (float[] y) { s = ReduceSum(x, first)  y = Add(s, z) }"
    model = await engine.load(models.parse(text, first=[0]))
    with refused():
        await model(np.zeros((0, 200_000_000), np.float32), ONE)


async def test_a_loop_that_collects_too_much(engine):
    text = """g (float[100000] x, int64 n) => (float[] y) { y = Loop(n, "") <body =
        b (int64 i, bool go) => (bool on, float[100000] row) { on = Identity(go)  row = Neg(x) }> }"""
    model, x = await engine.load(models.parse(text)), np.ones(100_000, np.float32)
    with refused():
        await model(x, 2000)
    assert (await model(x, 5))["y"].shape == (5, 100_000)


async def test_calls_that_fit_are_served_beside_each_other_and_beside_those_that_do_not(engine):
    model = await engine.load(sized("a later node"))
    sizes = [3000, 14_000, 5, 3000] * 6  # 3000 takes 36 MB.
    results = await asyncio.gather(*(model(ONE, [size]) for size in sizes), return_exceptions=True)
    for size, result in zip(sizes, results, strict=True):
        if size == 14_000:
            assert result.code is aionn.ResultCode.RESOURCE_EXHAUSTED_PERSISTENT
        else:
            assert result["y"].shape == (size, size)
            assert (result["y"] == -2).all()


@pytest.mark.parametrize(("size", "count"), [(10_000, 2000), (500_000, 40)])
async def test_outputs_that_callers_keep_take_no_room(engine, size, count):
    model = await engine.load(sized("Expand"))
    kept = [(await model(ONE * number, [size]))["y"] for number in range(count)]
    assert [values[-1] for values in kept] == [-number for number in range(count)]


async def test_large_outputs_that_callers_keep_stay_whole():
    async with aionn.Engine(memory_limit=2**30) as engine:
        model = await engine.load(sized("Expand"))
        kept = [(await model(ONE * number, [2_000_000]))["y"] for number in range(12)]
    assert [(values.min(), values.max()) for values in kept] == [(-number, -number) for number in range(12)]


async def test_weights_take_no_room():
    text = "g (float[1, 2000] x, int64[2] n) => (float[] y) { t = MatMul(x, w)  y = Expand(t, n) }"
    async with aionn.Engine(memory_limit=1_000_000) as engine:
        model = await engine.load(models.parse(text, w=np.ones((2000, 2000), np.float32)))
        assert (await model(np.ones((1, 2000), np.float32), [100, 1]))["y"][99, 0] == 2000


@pytest.mark.parametrize("width", [3000, 5000, 7000])
async def test_weights_that_grow_while_loading_take_no_room_and_leave_the_limit(engine, width):
    text = """g (float[1, k] x, int64[1] n) => (float[] t, float[] y) {
        w = ConstantOfShape(size)  t = MatMul(x, w)  s = ReduceSum(x)  e = Expand(s, n)  y = ReduceSum(e) }"""
    model, x = await engine.load(models.parse(text, size=[width] * 2)), np.zeros((1, width), np.float32)
    assert (await model(x, [10_000_000]))["y"].item() == 0
    with refused():
        await model(x, [15_000_000])


async def test_a_smaller_call_with_the_same_shapes_leaves_the_room(engine):
    text = "g (float[1] x, int64[1] n) => (float[1] y) { e = Expand(x, n)  y = ReduceMax(e) }"
    model = await engine.load(models.parse(text))
    for megabytes in (17, 17, 40):
        assert (await model(ONE, [250_000 * megabytes]))["y"].item() == 1


async def test_earlier_calls_and_their_outputs_leave_the_room(engine):
    model, kept = await engine.load(sized("Expand")), []
    for megabytes in (17, 34, 2, 48, 1, 40):
        values = (await model(ONE, [250_000 * megabytes]))["y"]
        assert values.nbytes == 1_000_000 * megabytes
        kept.append(values)


@pytest.mark.parametrize(
    "first",
    [
        "r = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(x)",
        'r = MaxPool<kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_UPPER">(x)',
        's = Shape(x)  f = Cast<to = 1>(s)  g = Floor(f)  i = Cast<to = 7>(g)  r = Resize(x, "", "", i)',
        "s = Shape(x)  m = Mod(s, s)  p = Concat<axis = 0>(m, m)  r = Pad(x, p)",
    ],
)
async def test_after_a_size_that_shape_inference_cannot_tell(engine, first):
    text = f"g (float[1, 1, h, w] x) => (float[] y) {{ {first}  c = Conv(r, k)  y = GlobalAveragePool(c) }}"
    model = await engine.load(models.parse(text, k=np.ones((256, 1, 1, 1), np.float32)))
    assert (await model(np.ones((1, 1, 20, 20), np.float32)))["y"].max() == 1
    with refused():
        await model(np.ones((1, 1, 1000, 1000), np.float32))


async def test_what_a_kernel_takes_for_itself_counts(engine):
    text = 'g (float[n, 1, 1] x) => (float[] y) { "", y = LSTM<hidden_size = 64>(x, w, r) }'
    weights = {"w": np.zeros((1, 256, 1), np.float32), "r": np.zeros((1, 256, 64), np.float32)}
    model = await engine.load(models.parse(text, **weights))
    with refused():
        await model(np.ones((200_000, 1, 1), np.float32))


async def test_an_activation_takes_no_room_of_its_own(engine):
    text = "g (float[n, 1] x) => (float[] y) { h = MatMul(x, w)  a = Relu(h)  y = ReduceMax(a) }"
    model = await engine.load(models.parse(text, w=np.ones((1, 1000), np.float32)))
    assert (await model(np.ones((10_000, 1), np.float32)))["y"].item() == 1


async def test_a_batch_that_does_not_fit_fails_none_of_its_calls(engine):
    text = """g (float[b, n, 1] x) => (float[b, n, 1] y) {
        u = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, u)  y = MatMul(s, x) }"""
    model = await engine.load(models.parse(text), batch=True)
    assert model.batching.enabled
    results = await asyncio.gather(*(model(np.ones((1, 2000, 1), np.float32)) for _ in range(24)))
    assert {result["y"][0, 0, 0] for result in results} == {2000}


async def test_a_device_is_not_rested_for_it(engine):
    model = await engine.load(models.parse(PAIRS), devices=[FakeDevice("npu")], fallback=True)
    for _ in range(5):
        with refused():
            await model(np.ones((4000, 4), np.float32))
    assert attempts((await model(np.ones((4, 4), np.float32))).report) == [(0, "npu", "NO_ERROR")]


async def test_after_the_file_was_overwritten(engine, tmp_path):
    path = tmp_path / "pairs.onnx"
    source = models.parse(PAIRS.replace("Neg(x)", "MatMul(x, w)"), w=np.ones((4, 2000), np.float32))
    onnx.save(source, path)
    model = await engine.load(path)
    path.write_bytes(b"")
    assert (await model(np.ones((1000, 4), np.float32)))["y"][0, 0] == pytest.approx(32e6)
    with refused():
        await model(np.ones((4000, 4), np.float32))


async def test_the_memory_is_not_taken():
    program = """
    import resource
    from tests.devices.cpu.test_memory_limit import LIMIT, ONE, PAIRS, refused, sized

    async def main():
        async with aionn.Engine(memory_limit=LIMIT) as engine:
            by_value, by_shape = await engine.load(sized("Expand")), await engine.load(models.parse(PAIRS))
            await by_shape(np.ones((1000, 4), np.float32))
            before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            with refused():
                await by_value(ONE, [200_000_000])
            with refused():
                await by_shape(np.ones((14_000, 4), np.float32))
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)

    asyncio.run(main())
    """
    (kilobytes,) = await output_of(program)
    assert int(kilobytes) < 10_000
