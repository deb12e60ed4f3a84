"""If, Loop and other ops with bodies."""

import numpy as np
import pytest

from aionn.types.errors import BadDataError
from tests.planning.planned import CPU, device, layout, plan_of, reasons
from tests.support.models import counter, parse

BRANCH = parse(
    """g (bool c, float x) => (float y) {
        a = Exp(x)
        y = If(c) <
            then_branch = t () => (float u) { u = Abs(a) },
            else_branch = e () => (float v) { v = Add(x, w) }>
    }""",
    w=np.float32(1),
)
NESTED = parse("""g (bool c, float x) => (float y) {
    y = If(c) <
        then_branch = t () => (float u) {
            u = If(c) <
                then_branch = tt () => (float p) { p = Neg(x) },
                else_branch = te () => (float q) { q = Abs(x) }>
        },
        else_branch = e () => (float v) { v = Abs(x) }>
}""")
MAPPED = parse("""g (seq(float[n]) x) => (seq(float[n]) y) {
    y = SequenceMap(x) <body = b (float[n] i) => (float[n] o) { a = Abs(i)  o = Neg(a) }>
}""")


def test_a_construct_stays_whole_on_the_best_device_for_its_bodies():
    plan = plan_of(BRANCH, CPU, device("npu", "If", "Abs", "Add"))
    assert layout(plan) == ["cpu: Exp", "npu: If"]
    assert set(plan.steps[1].inputs) == {"c", "a", "x"}
    assert plan.steps[1].after == (0,)


def test_supporting_the_construct_alone_wins_nothing():
    assert layout(plan_of(BRANCH, CPU, device("npu", "If"))) == ["cpu: Exp If"]


def test_constants_in_a_body_need_no_support():
    assert layout(plan_of(counter(), CPU, device("npu", "Loop", "Identity", "Add"))) == ["npu: Loop"]


@pytest.mark.parametrize(
    ("candidates", "custom", "reason"),
    [
        ((CPU, device("npu", "If", "Abs")), (), "its body is split between npu, cpu"),
        ((CPU, device("npu", "Abs", "Add")), (), "npu does not support If"),
        ((CPU,), ("Abs",), "its body has a Python op"),
        ((device("npu", "Exp", "If", "Add"),), (), "no device supports Abs in its body"),
    ],
)
def test_otherwise_the_engine_interprets_it(candidates, custom, reason):
    plan = plan_of(BRANCH, *candidates, custom=custom)
    step = plan.steps[1]
    assert (step.device, step.kind, step.outputs) == ("engine", "interpreted", ("y",))
    assert set(step.inputs) == {"c", "a", "x"}
    assert reasons(plan)["If"] == reason


def test_an_interpreted_loop_is_fed_its_constant_inputs():
    plan = plan_of(counter(), CPU, device("npu", "Add"))
    assert plan.steps[0].inputs == ("n", "go", "zero")
    assert not plan.simple


def test_bodies_within_bodies_count():
    assert layout(plan_of(NESTED, CPU, device("npu", "If", "Abs", "Neg"))) == ["npu: If"]
    assert layout(plan_of(NESTED, CPU, device("npu", "If", "Abs"))) == ["engine: If"]
    assert layout(plan_of(NESTED, CPU, custom={"Neg"})) == ["engine: If"]


def test_a_loop_is_not_interpreted_for_a_step_that_cannot_pay_for_its_hand_off():
    plan = plan_of(counter(), CPU, device("gpu", "Add", "Identity", handoff_seconds=1e-3))
    assert layout(plan) == ["cpu: Loop"]
    assert reasons(plan)["Loop"] == "too small to pay for the hand-off to gpu"


def test_other_ops_with_bodies_need_one_device_for_everything():
    plan = plan_of(MAPPED, CPU, device("npu", "SequenceMap", "Abs"))
    assert layout(plan) == ["cpu: SequenceMap"]
    assert reasons(plan)["SequenceMap"] == "Neg in its body is not supported by npu"
    with pytest.raises(BadDataError, match="Neg in its body is not supported by npu"):
        plan_of(MAPPED, device("npu", "SequenceMap", "Abs"), device("gpu", "Neg"))
    with pytest.raises(BadDataError, match="the Python op Neg"):
        plan_of(MAPPED, CPU, custom={"Neg"})
