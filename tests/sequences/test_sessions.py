"""Sessions: state that goes from call to call, and only through calls that succeed."""

import asyncio
import gc

import numpy as np
import pandas as pd
import psutil
import pytest

import aionn
from aionn import Batching, ResultCode
from aionn.testing import FakeDevice
from aionn.testing.memory import FakeTensor
from tests.batching.support import occupied
from tests.graph.sharing import runner
from tests.support import fails, models, until
from tests.zoo import catalogue, store

STATE = {"total": "after"}
DIGITS = """g (float[n, 1] x, float[n, 1] total) => (float[n, 1] y, float[n, 1] after) {
shifted = Mul(total, ten) after = Add(shifted, x) y = Neg(after) }"""
GROWING = """g (float[n, 1] x, float[n, t] total) => (y, after) {
after = Concat<axis = 1>(total, x) y = ReduceSum(after) }"""


def digits():
    """Its state is the digits that it has seen, in order."""
    return models.parse(DIGITS, ten=np.float32(10))


async def number(session):
    return (await session.state())["total"].item()


@pytest.fixture
async def model(engine):
    return await engine.load(digits(), state=STATE)


async def test_state_goes_from_call_to_call_and_stays_out_of_sight(model):
    async with model.session() as first, model.session({"total": [[7]]}) as second:
        assert dict(await first([[1]])) == {"y": -1}
        assert dict(await second(x=[[1]])) == {"y": -71}
        assert (await first.run({"x": [[2]]}, ["y"]))["y"] == -12
        buffer = np.zeros((1, 1), np.float32)
        await first.run({"x": [[3]]}, {"y": buffer})
        assert buffer == -123

        saved = await first.state()
        assert (await model.session(saved)([[4]]))["y"] == -1234
        saved["total"][:] = 0
        assert await number(first) == 123
        first.reset()
        await second.reset()
        assert [(await each([[5]]))["y"] for each in (first, second)] == [-5, -75]
    with fails("BAD_STATE", match="closed"):
        await first([[1]])


async def test_calls_run_in_order(engine, model):
    session = model.session()
    async with occupied(engine):
        calls = [asyncio.ensure_future(session([[digit]])) for digit in range(1, 7)]
        await asyncio.sleep(0)
        calls.pop(2).cancel()
    assert [-(await call)["y"].item() for call in calls] == [1, 12, 124, 1245, 12456]


async def test_only_a_call_that_succeeds_changes_the_state(engine):
    device = FakeDevice("npu")
    session = (await engine.load(digits(), state=STATE, devices=[device])).session()
    await session([[1]])
    device.faults = [ResultCode.OP_FAILED]
    with fails("OP_FAILED"):
        await session([[2]])
    with fails("BAD_DATA"):
        await session([["a"]])
    async with device.hold():
        running = asyncio.ensure_future(session([[3]]))
        await until(lambda: device.running)
        with fails("MISSED_DEADLINE_TRANSIENT", match="earlier calls"):
            await session.run({"x": [[4]]}, timeout=0.01)
        running.cancel()
        with fails("MISSED_DEADLINE_TRANSIENT", "MISSED_DEADLINE_PERSISTENT"):
            await session.run({"x": [[5]]}, timeout=0.05)
    assert (await session([[6]]))["y"] == -16


async def test_reset_and_closing_overtake_a_call_in_progress(engine):
    device = FakeDevice("npu")
    session = (await engine.load(digits(), state=STATE, devices=[device])).session()
    async with device.hold():
        running = asyncio.ensure_future(session([[3]]))
        await until(lambda: device.running)
        session.reset()
    await running
    assert (await session([[6]]))["y"] == -6
    async with device.hold():
        calls = [asyncio.ensure_future(session([[3]])) for _ in range(2)]
        await until(lambda: device.running)
        await session.aclose()
    for call in calls:
        with fails("CANCELLED"):
            await call


async def on_a_gpu(engine, *, fallback):
    device = FakeDevice("gpu")
    device.keeps_temporaries = True
    session = (await engine.load(digits(), state=STATE, devices=[device], fallback=fallback)).session()
    await session([[1]])
    return device, session


def lose(device, monkeypatch):
    def read(_tensor):
        raise aionn.DeadObjectError("the device is lost")

    device.faults = [ResultCode.DEAD_OBJECT]
    monkeypatch.setattr(FakeTensor, "read", read)


async def test_with_fallback_state_survives_the_loss_of_its_device(engine, monkeypatch):
    device, session = await on_a_gpu(engine, fallback=True)
    lose(device, monkeypatch)
    assert (await session([[2]])).report.fell_back
    await session([[3]])
    assert await number(session) == 123


async def test_without_fallback_state_stays_on_its_device_and_is_lost_with_it(engine, monkeypatch):
    device, session = await on_a_gpu(engine, fallback=False)
    assert (await session([[2]])).report.transfers == 2  # Only x and y.
    lose(device, monkeypatch)
    for use in (lambda: session([[3]]), session.state):
        with fails("DEAD_OBJECT", match=r"session\.reset\(\)"):
            await use()
    session.reset()
    assert (await session([[4]]))["y"] == -4


async def test_reading_the_state_fails_if_closing_overtakes_it(engine):
    device = FakeDevice("npu")
    session = (await engine.load(digits(), state=STATE, devices=[device])).session()
    async with device.hold():
        running, reading = asyncio.ensure_future(session([[3]])), asyncio.ensure_future(session.state())
        await until(lambda: device.running)
        await session.aclose()
    with fails("BAD_STATE", match="closed"):
        await reading
    with fails("CANCELLED"):
        await running


SHIFT = "rest = Slice(total, one, end, one) after = Concat<axis = 1>(rest, x)"
ROLL = "all = Concat<axis = 1>(total, x) after = Slice(all, one, end, one)"
APPEND = "first = Concat<axis = 1>(total, x) more = Concat<axis = 1>(first, x) after = Identity(more)"
JOIN = "both = Concat<axis = 1>(x, total) after = ReduceMax(both, one)"


@pytest.mark.parametrize(
    ("x", "total", "body", "expected"),
    [
        ("1, 1", "1, window", SHIFT, None),
        ("n, 1", "1, window", SHIFT, None),
        ("?, 1", "1, ?", SHIFT, None),
        ("1, 1, 1", "1, ?, 1", SHIFT, None),
        ("n, 1", "n, window", ROLL, None),
        ("?, 1, 1", "1, ?, 1", ROLL, None),
        ("n, 1", "n, t", APPEND, (3, 2)),
        ("n, 1", "n, w", JOIN, None),
        ("?, ?", "2, ?, 4", "after = Neg(total)", (2, 3, 4)),
        ("n, t", "2, batch, 4", "after = Neg(total)", (2, 3, 4)),
        ("1, t", "2, batch, 4", "after = Neg(total)", (2, 1, 4)),
        ("unk__1, 1", "2, unk__2, 4", "after = Neg(total)", (2, 3, 4)),
    ],
)
async def test_an_open_axis_of_the_state_is_never_guessed(engine, x, total, body, expected):
    text = f"g (float[{x}] x, float[{total}] total) => (y, after) {{ {body} y = Neg(x) }}"
    session = (await engine.load(models.parse(text, one=[1], end=[99]), state=STATE)).session()
    given = np.ones([1 if size == "1" else 3 for size in x.split(", ")], np.float32)
    if expected is None:
        with fails("BAD_DATA", match="cannot be told.*initial"):
            await session(given)
    else:
        await session(given)
        assert (await session.state())["total"].shape == expected


@pytest.mark.parametrize("inputs", [{"x": [[1], [2, 3]]}, {"x": None}, {}, {"x": [[1]], "z": 1}])
async def test_a_wrong_first_call_is_refused_without_a_word_of_the_state(model, inputs):
    with fails("BAD_DATA", match="x") as caught:
        await model.session().run(inputs)
    assert "total" not in str(caught.value)


async def test_state_survives_the_death_of_a_child(engine):
    others = psutil.Process().children()
    model = await engine.load(digits(), state=STATE, devices=["isolated:cpu"])
    await (session := model.session())([[1]])
    (child,) = set(psutil.Process().children()) - set(others)
    child.kill()
    await until(lambda: not model.alive)
    assert (await session([[2]]))["y"] == -12


async def test_an_axis_that_grows_starts_empty_and_is_bounded():
    async with aionn.Engine(memory_limit=20_000) as engine:
        model = await engine.load(models.parse(GROWING), state=STATE)
        session, x = model.session(), np.ones((1000, 1), np.float32)
        for _ in range(2):
            await session(x)
        assert (await session.state())["total"].shape == (1000, 2)
        other = model.session({"total": np.ones((1000, 3), np.float32)})
        with fails("RESOURCE_EXHAUSTED_TRANSIENT", match="memory_limit"):
            await session(x)
        del other
        gc.collect()
        assert (await session(x))["y"] == 3000


async def test_an_open_session_keeps_its_model_loaded(model):
    async with model.session():
        with fails("BAD_STATE", match="session"):
            await model.unload()
    await model.unload()


async def test_columns_order_a_table_however_it_is_passed(engine):
    text = "g (float[n, 2] x, float[n, 2] total) => (y, after) { after = Add(total, x) y = Identity(after) }"
    model = await engine.load(models.parse(text), state=STATE, columns=["a", "b"])
    session, table = model.session(), pd.DataFrame({"b": [2.0], "a": [1.0]})
    for count, call in enumerate([session(x=table), session(table), session.run(table)], 1):
        assert (await call)["y"].tolist() == [[count, 2 * count]]


async def test_chosen_outputs_keep_the_state(engine):
    session = (await engine.load(digits(), state=STATE, outputs=["y"])).session()
    assert [(await session([[1]]))["y"] for _ in range(2)] == [-1, -11]


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"totl": "after"}, "Did you mean 'total'"),
        ({"total": "z"}, "output 'z'"),
        (["total"], "must map"),
        ({}, "must map"),
    ],
)
async def test_a_wrong_pair_is_refused(engine, state, cause):
    with fails("BAD_DATA", match=cause):
        await engine.load(digits(), state=state)


async def test_misuse_is_named(engine, model):
    with fails("BAD_STATE", match="has no state"):
        (await engine.load(digits())).session()
    with fails("BAD_DATA", match="initial must map"):
        model.session({"x": [[1]]})
    with fails("BAD_DATA", match="no input 'total'"):
        await model.session()(x=[[1]], total=[[1]])
    with fails("BAD_DATA", match="no output 'after'"):
        await model.session().run({"x": [[1]]}, ["after"])
    unclear = models.parse(
        "g (float[n] x, float[a, b] total) => (y, after) { after = Neg(total) y = Neg(x) }"
    )
    with fails("BAD_DATA", match="cannot be told.*initial"):
        await (await engine.load(unclear, state=STATE)).session()([1])


@pytest.mark.parametrize("version", [5, 6])
async def test_silero_sessions_share_runs_and_keep_apart(engine, version):
    path = store.exported(catalogue.BY_NAME[f"silero-speech-state-silero-vad-{version}"])
    model = await engine.load(path, state={"state": "stateN"}, batch=Batching(max_wait=0.004))
    bare, sound = runner(path), np.random.default_rng(0).standard_normal((12, 8, 1, 576), np.float32) / 4

    async def listen(chunks):
        async with model.session() as session:
            return [(await session(input=chunk, sr=16000))["output"] for chunk in chunks]

    for chunks, heard in zip(sound, await asyncio.gather(*map(listen, sound)), strict=True):
        state = np.zeros((2, 1, 128), np.float32)
        for chunk, chance in zip(chunks, heard, strict=True):
            expected, state = bare({"input": chunk, "state": state, "sr": np.array(16000)}).values()
            np.testing.assert_allclose(chance, expected, atol=1e-4)
    assert max(model.stats().batch_sizes) >= 6
