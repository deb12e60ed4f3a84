"""If, Loop and Scan: inside one device, or interpreted by the engine."""

import asyncio
import math
import time

import numpy as np
import pytest

import aionn
from aionn import ResultCode
from aionn.execution import control
from aionn.testing import FakeDevice
from tests.execution.support import OK, SMALL, X, assert_matches_ort, devices_of, floats
from tests.support import attempts, fails, models, until

IF = """g (bool c, float[n] x) => (float[n] y) {
    outer = Abs(x)
    y = If(c) <then_branch = t () => (float[n] a) { s = Add(outer, w)  a = Neg(s) },
               else_branch = e () => (float[n] b) { s2 = Add(x, outer)  b = Relu(s2) }>
}"""

LOOP = """g (int64 trips, bool go, float[3] x) => (float[3] last, float[?, 3] all) {
    last, all = Loop(trips, go, x) <body = b (int64 i, bool c, float[3] v)
                                         => (bool more, float[3] next, float[3] seen) {
        step = Cast<to = 1>(i)  moved = Add(v, step)  next = Add(moved, w)  seen = Sub(next, x)
        top = ReduceMax<keepdims = 0>(next)  more = Less(top, limit)
    }>
}"""

WHILE = """g (float x) => (float y) {
    go = Less(x, limit)
    y = Loop("", go, x) <body = b (int64 i, bool c, float v) => (bool more, float next) {
        next = Add(v, v)  more = Less(next, limit)
    }>
}"""

GROWING = """g (int64 trips, float[?] x) => (float[?] y) {
    y = Loop(trips, "", x) <body = b (int64 i, bool c, float[?] v) => (bool more, float[?] next) {
        more = Identity(c)  twice = Add(v, v)  next = Concat<axis = 0>(v, twice)
    }>
}"""

NESTED = """g (int64 trips, float[3] x) => (float[3] y) {
    y = Loop(trips, "", x) <body = b (int64 i, bool c, float[3] v) => (bool more, float[3] next) {
        more = Identity(c)
        next = Loop(i, "", v) <body = b2 (int64 j, bool c2, float[3] u) => (bool more2, float[3] next2) {
            more2 = Identity(c2)  first = Less(j, one)
            next2 = If(first) <then_branch = t () => (float[3] p) { p = Add(u, x) },
                               else_branch = e () => (float[3] q) { q = Sub(v, u) }>
        }>
    }>
}"""

SCAN = """g (float[3] x, float[?, ?] rows, float[?, 3] others) => (float[3] last, float[?, ?] all) {{
    last, all = Scan(x, rows, others) <num_scan_inputs = 2, {},
        body = b (float[3] v, float[3] row, float[3] other) => (float[3] next, float[3] seen) {{
            scaled = Mul(row, w)  next = Add(v, scaled)  seen = Sub(next, other)
        }}>
}}"""


def parse(text):
    weights = {"w": floats(1, 2, 3), "limit": np.float32(20), "one": np.int64(1)}
    used = text.replace(")", " ").split()
    return models.parse(text, **{name: value for name, value in weights.items() if name in used})


def scan(attributes, transposed=False):
    rows = np.arange(12, dtype=np.float32).reshape(4, 3)
    return SCAN.format(attributes), [{"x": X, "rows": rows.T.copy() if transposed else rows, "others": -rows}]


def trips(*counts, **others):
    return [{"trips": np.array(count), "x": X, **others} for count in counts]


CONSTRUCTS = {
    "if": (IF, [{"c": np.array(c), "x": X} for c in (True, False)]),
    "loop": (LOOP, trips(1, 3, 100, 0, -1, go=np.array(True)) + trips(5, go=np.array(False))),
    "while": (WHILE, [{"x": np.array(x, np.float32)} for x in (1, 19, 50)]),
    "growing": (GROWING, trips(4, 0, 2, 6)),
    "nested": (NESTED, trips(4, 0)),
    "scan": scan("scan_input_directions = [0, 0]"),
    "scan backwards": scan("scan_input_directions = [1, 0], scan_output_directions = [1]"),
    "scan on axes": scan("scan_input_axes = [1, 0], scan_output_axes = [1]", transposed=True),
    "scan on negative axes": scan("scan_input_axes = [-1, -2], scan_output_axes = [-1]", transposed=True),
}


def all_but_control_flow(node):
    return node.op_type not in ("If", "Loop", "Scan")


@pytest.mark.parametrize("name", CONSTRUCTS)
async def test_a_device_that_supports_the_bodies_runs_the_construct(engine, name):
    text, samples = CONSTRUCTS[name]
    model = await engine.load(parse(text), devices=[FakeDevice("npu")])
    assert devices_of(model) == ["npu"]
    for inputs in samples:
        assert_matches_ort(await model.run(inputs), parse(text), inputs)


@pytest.mark.parametrize("faults", [[], [None, ResultCode.OP_FAILED] * 50], ids=["healthy", "faulty"])
@pytest.mark.parametrize("name", CONSTRUCTS)
async def test_the_engine_interprets_a_construct_and_partitions_its_bodies(engine, name, faults):
    text, samples = CONSTRUCTS[name]
    npu = FakeDevice("npu", supports={"Add", "Concat"}, faults=faults)
    model = await engine.load(parse(text), devices=[npu], fallback=True)
    assert "engine" in devices_of(model)
    for inputs in samples:
        assert_matches_ort(await model.run(inputs), parse(text), inputs)
    assert npu.runs


@pytest.mark.parametrize("name", CONSTRUCTS)
async def test_an_interpreted_construct_needs_no_cpu(engine, name):
    text, samples = CONSTRUCTS[name]
    model = await engine.load(parse(text), devices=[FakeDevice("npu", supports=all_but_control_flow)])
    for inputs in samples:
        outputs = await model.run(inputs)
        assert_matches_ort(outputs, parse(text), inputs)
        assert "cpu" not in {attempt.device for attempt in outputs.report.attempts}


async def test_only_the_branch_that_is_taken_runs(engine):
    yes, no = FakeDevice("yes", supports={"Neg"}), FakeDevice("no", supports={"Relu"})
    model = await engine.load(parse(IF), devices=[yes, no, "cpu"])
    await model(np.array(True), X)
    assert (yes.runs, no.runs) == (1, 0)


async def test_a_fault_in_a_body_repeats_that_step_only(engine):
    npu = FakeDevice("npu", supports={"Add"}, faults=[None, None, ResultCode.OP_FAILED])
    model = await engine.load(models.counter(), devices=[npu], fallback=True)
    outputs = await model(np.array(5))
    assert (outputs["total"], npu.runs, outputs.report.fell_back) == (5, 5, True)
    assert None not in {attempt.step for attempt in outputs.report.attempts}


async def test_a_dynamic_temporary_may_change_size_between_iterations(engine):
    graph = models.parse("""g (int64 trips, int64[n] x) => (int64[?] counts) {
        counts = Loop(trips, "") <body = b (int64 i, bool c) => (bool more, int64 count) {
            more = Identity(c)  below = Less(x, i)  where = NonZero(below)  count = Size(where)
        }>
    }""")
    model = await engine.load(graph, devices=[FakeDevice("npu", supports={"NonZero"}), "cpu"])
    first, repeat = [await model(np.array(5), np.array([0, 1, 1, 3, 3, 3])) for _ in range(2)]
    assert first["counts"].tolist() == repeat["counts"].tolist() == [0, 1, 3, 3, 6]
    assert SMALL in {code for _, _, code in attempts(first.report)}
    assert {code for _, _, code in attempts(repeat.report)} == {OK}


async def test_a_value_of_unknown_size_at_a_construct_leaves_the_other_steps_on_their_device():
    graph = models.parse("""g (bool c, float[n] x) => (int64[1, k] y) {
        a = Abs(x)  where = NonZero(a)
        z = If(c) <then_branch = t () => (int64[1, ?] p) { p = Neg(where) },
                   else_branch = e () => (int64[1, ?] q) { q = Concat<axis = 1>(where, where) }>
        y = Abs(z)
    }""")
    async with aionn.Engine([FakeDevice("npu", supports={"Abs", "NonZero", "Neg"})]) as engine:
        model = await engine.load(graph)
        assert devices_of(model)[0] == devices_of(model)[-1] == "npu"
        for c in (np.array(True), np.array(False)):
            outputs = await model(c, X)
            assert_matches_ort(outputs, graph, {"c": c, "x": X})
            assert not outputs.report.fell_back


async def test_only_an_interpreted_loop_has_a_limit_of_two_seconds_by_default(engine):
    whole, body = FakeDevice("whole"), FakeDevice("body", supports={"Add"}, workers=2)
    inside, interpreted = [
        await engine.load(models.counter(), devices=[device], fallback=True) for device in (whole, body)
    ]
    async with whole.hold(), body.hold():
        unlimited = [
            inside.execution({"n": 3}).start_compute(),
            interpreted.execution({"n": 3}, loop_timeout=math.inf).start_compute(),
        ]
        await asyncio.gather(whole.started(), body.started())
        with fails("MISSED_DEADLINE_TRANSIENT", match="than 2 s.*loop_timeout") as caught:
            await interpreted(3)
    assert caught.value.report.total_time >= 2
    assert not caught.value.report.fell_back
    assert [outputs["total"] for outputs in await asyncio.gather(*unlimited)] == [3, 3]
    assert (await interpreted(3))["total"] == 3


async def test_a_loop_timeout_has_no_upper_limit(engine, monkeypatch):
    # The loop seems to have begun an hour ago.
    monkeypatch.setattr(control, "perf_counter", lambda: time.perf_counter() - 3600)
    model = await engine.load(models.counter(), devices=[FakeDevice("npu", supports={"Add"})], fallback=True)
    with fails("MISSED_DEADLINE_TRANSIENT", match="loop_timeout") as caught:
        await model.run(models.ENDLESS, loop_timeout=3600.05)
    assert caught.value.report.total_time >= 0.049


@pytest.mark.parametrize("supports", [None, {"Add"}], ids=["inside", "interpreted"])
async def test_a_loop_ends_at_an_explicit_timeout_at_the_deadline_and_on_cancellation(engine, supports):
    npu = FakeDevice("npu", supports=supports)
    model = await engine.load(models.counter(), devices=[npu], fallback=True)
    with fails("MISSED_DEADLINE_TRANSIENT", match="loop_timeout") as caught:
        await model.run(models.ENDLESS, loop_timeout=0.05)
    assert not caught.value.report.fell_back
    with fails("MISSED_DEADLINE_TRANSIENT", "MISSED_DEADLINE_PERSISTENT", match="deadline") as caught:
        await model.run(models.ENDLESS, timeout=0.05, loop_timeout=1000)
    assert not caught.value.report.fell_back
    runs = npu.runs
    call = asyncio.create_task(model.run(models.ENDLESS, loop_timeout=1000))
    await npu.started(runs + 1)
    call.cancel()
    await asyncio.wait([call])
    assert (call.cancelled(), npu.running, engine.in_flight) == (True, 0, 0)


async def test_a_loop_whose_body_has_no_work_still_ends_and_leaves_the_event_loop_free(engine):
    graph = models.parse("""g (int64 n, float[3] x) => (float[3] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[3] v) => (bool c, float[3] v) { }>
    }""")
    model = await engine.load(graph, devices=[FakeDevice("npu", supports=all_but_control_flow)])
    assert (await model(np.array(3), X))["y"].tolist() == X.tolist()
    call = asyncio.create_task(model.run({"n": np.array(2**62), "x": X}, loop_timeout=10))
    await until(lambda: engine.in_flight)
    assert not call.done()
    call.cancel()
    await asyncio.wait([call])
    assert call.cancelled()


async def test_scan_inputs_of_different_lengths_are_bad_data(engine):
    text, (inputs,) = CONSTRUCTS["scan"]
    model = await engine.load(parse(text), devices=[FakeDevice("npu", supports={"Add"})], fallback=True)
    with fails("BAD_DATA"):
        await model.run(inputs | {"others": inputs["others"][:2]})


async def test_scan_outputs_that_change_shape_are_bad_data(engine):
    graph = models.parse("""g (int64 trips, int64[n] x) => (int64[?, 1, ?] all) {
        all = Loop(trips, "") <body = b (int64 i, bool c) => (bool more, int64[1, ?] where) {
            more = Identity(c)  below = Less(x, i)  where = NonZero(below)
        }>
    }""")
    model = await engine.load(graph, devices=[FakeDevice("npu", supports={"Less"})], fallback=True)
    with fails("BAD_DATA"):
        await model(np.array(3), np.array([0, 1]))
