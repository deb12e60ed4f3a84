"""A list of names chooses outputs: for one call, or at load, where it also drops what the others need."""

import numpy as np
import pytest

import aionn
from tests.batching.support import sizes, together
from tests.support import fails, models

THREE = """g (float[n] x) => (float[n] a, float[n] b, float[n] mixed) {
    a = Neg(x)  h = Add(x, one)  b = Abs(h)  big = Mul(x, ten)  mixed = Softmax(big) }"""
X = {"x": np.array([1, -3], np.float32)}


def three():
    return models.parse(THREE, one=np.float32(1), ten=np.float32(10))


def lists(outputs):
    return [(name, value.tolist()) for name, value in outputs.items()]


async def test_in_every_way_of_calling(engine, devices):
    model, chosen = await engine.load(three(), devices=devices), ["b", "a"]
    execution = model.execution(X, chosen)
    async with model.burst() as burst:
        results = [await model.run(X, chosen) for _ in range(4)] + [await burst.run(X, tuple(chosen))]
    results += [await execution.compute(), await execution.start_compute()]
    assert [lists(result) for result in results] == [[("b", [2, 2]), ("a", [-1, 3])]] * 7
    assert all(result.report.attempts for result in results)
    assert list(await model.run(X)) == ["a", "b", "mixed"]


async def test_started_work_with_chosen_outputs_fails_like_any_other(engine):
    model, gate = await engine.load(three()), aionn.Event()
    event = model.execution(X, ["a"]).start_compute_with_dependencies([gate])
    event.cancel()
    with fails("CANCELLED"):
        await event


async def test_at_load_the_nodes_of_the_others_are_dropped(engine, devices):
    model = await engine.load(three(), devices=devices, outputs=["b", "a"])
    assert lists(await model.run(X)) == [("b", [2, 2]), ("a", [-1, 3])]
    assert {node.op_type for step in model.plan.steps for node in step.nodes} == {"Neg", "Add", "Abs"}


async def test_what_a_branch_captures_is_kept(engine):
    source = models.parse("""g (float[n] x, bool c) => (float[n] y, float[n] z) {
        h = Neg(x)  z = Relu(x)
        y = If(c) <then_branch = t () => (float[n] p) { p = Abs(h) },
            else_branch = e () => (float[n] q) { q = Neg(h) }> }""")
    model = await engine.load(source, outputs=["y"])
    assert lists(await model.run(X | {"c": True})) == [("y", [1, 3])]


async def test_calls_that_choose_differently_share_a_run_once_the_mixing_output_is_gone():
    async with aionn.Engine(threads=1) as engine:
        assert not (await engine.load(three(), batch=True)).batching.enabled
        model = await engine.load(three(), batch=True, outputs=["a", "b"])
        results = await together(engine, model, [model.run(X, [name]) for name in "ab"])
    assert (sizes(results), list(map(lists, results))) == ([2, 2], [[("a", [-1, 3])], [("b", [2, 2])]])


async def test_the_cache_keeps_choices_apart(engine, tmp_path):
    for chosen in (["a"], ["b"], None, ["a"]):
        model = await engine.load(three(), outputs=chosen, cache_dir=tmp_path)
        assert list(await model.run(X)) == (chosen or ["a", "b", "mixed"])


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        (["mixd"], "Did you mean 'mixed'"),
        ([], "at least one"),
        (["a", "a"], "twice"),
        ([0], "a list of"),
        ("a", "list of"),
    ],
)
async def test_a_wrong_choice(engine, chosen, message):
    with fails("BAD_DATA", match=message):
        await engine.load(three(), outputs=chosen)
    with fails("BAD_DATA", match=message):
        await (await engine.load(three())).run(X, chosen)
