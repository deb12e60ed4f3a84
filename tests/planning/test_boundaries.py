"""What passes between steps."""

import numpy as np
import pytest

from aionn.graph import read_graph
from aionn.planning import Candidate, whole_plan
from tests.planning.planned import CPU, device, layout, plan_of
from tests.support.models import parse


def test_only_sizes_that_depend_on_data_are_dynamic():
    model = parse("""g (float[n] x) => (int64[1, m] y) { a = Abs(x)  b = NonZero(a)  y = Abs(b) }""")
    a, b = plan_of(model, CPU, device("npu", "NonZero")).temporaries
    assert (a.name, str(a.spec), a.producer, a.readers, a.dynamic) == ("a", "float32 (n,)", 0, (1,), False)
    assert (b.name, b.spec.dtype, b.producer, b.readers, b.dynamic) == ("b", np.int64, 1, (2,), True)


def test_an_output_is_a_temporary_only_if_a_later_step_reads_it():
    model = parse("g (float x) => (float a, float y) { a = Abs(x)  y = Neg(a) }")
    plan = plan_of(model, CPU, device("npu", "Neg"))
    assert [step.outputs for step in plan.steps] == [("a",), ("y",)]
    assert [temporary.name for temporary in plan.temporaries] == ["a"]


def test_independent_steps_do_not_wait_for_each_other():
    model = parse("g (float x) => (float y) { a = Abs(x)  b = Neg(x)  y = Add(a, b) }")
    plan = plan_of(model, CPU, device("npu", "Abs"), device("gpu", "Neg"))
    assert [step.after for step in plan.steps] == [(), (), (0, 1)]


def test_omitted_and_unread_values_are_not_at_the_boundary():
    model = parse(
        'g (float[4] x) => (float[4] y) { a, mask = Dropout(x)  y = Clip(a, "", top) }', top=np.float32(1)
    )
    plan = plan_of(model, CPU, device("npu", "Clip"))
    assert [(step.inputs, step.outputs) for step in plan.steps] == [(("x",), ("a",)), (("a",), ("y",))]


def test_nodes_that_no_output_needs_are_dropped():
    plan = plan_of(parse("g (float x) => (float y) { a = Neg(x)  y = Abs(x) }"), device("npu", "Abs"))
    assert layout(plan) == ["npu: Abs"]
    assert plan.dropped == 1


@pytest.mark.parametrize(("size", "held"), [(16, ()), (20_000, ("w",))])
def test_a_big_weight_that_steps_share_is_held_once(size, held):
    weight = np.ones(size, np.float32)
    model = parse(
        "g (float x) => (float[n] y) { a = Add(x, w)  b = Mul(a, own)  y = Sub(b, w) }", w=weight, own=weight
    )
    plan = plan_of(model, CPU, device("npu", "Mul"))
    assert [step.inputs for step in plan.steps] == [("x", *held), ("a",), ("b", *held)]


def test_work_on_weights_stays_with_its_reader():
    model = parse(
        "g (float[2, 2] x) => (float[2, 2] y) { t = Transpose(w)  a = Abs(x)  b = Neg(a)  y = MatMul(b, t) }",
        w=np.eye(2, dtype=np.float32),
    )
    plan = plan_of(model, CPU, device("npu", "Neg"))
    assert layout(plan) == ["cpu: Abs", "npu: Neg", "cpu: Transpose MatMul"]


def test_a_python_op_is_fed_its_constants():
    model = parse("g (float x) => (float y) { a = Add(x, w)  y = Mul(a, w) }", w=np.float32(2))
    plan = plan_of(model, CPU, custom={"Mul"})
    assert [step.inputs for step in plan.steps] == [("x",), ("a", "w")]


def test_an_overridable_weight_is_an_ordinary_input():
    model = parse("g (float x, float w) => (float y) { a = Neg(x)  y = Mul(a, w) }", w=np.float32(2))
    plan = plan_of(model, CPU, device("npu", "Mul"))
    assert plan.steps[1].inputs == ("a", "w")


def test_outputs_that_are_inputs_or_constants_belong_to_no_step():
    model = parse("g (float x) => (float x, float w, float y) { a = Neg(x)  y = Abs(a) }", w=np.float32(2))
    plan = plan_of(model, CPU, device("npu", "Neg"))
    assert [step.outputs for step in plan.steps] == [("a",), ("y",)]


def test_a_graph_that_computes_nothing_goes_to_the_first_device_of_the_best_rank():
    model = parse("g () => (float y) { y = Constant<value = float {1}>() }")
    plan = plan_of(model, Candidate("reference", CPU.supports, rank=1), CPU, device("npu"))
    assert plan.simple
    assert (plan.steps[0].device, plan.steps[0].nodes, plan.steps[0].outputs) == ("cpu", (), ("y",))


def test_a_whole_plan_is_the_simple_plan():
    model = parse("g (float x) => (float y) { [first] a = Neg(x)  [second] y = Abs(a) }")
    assert whole_plan(read_graph(model), "cpu", "the only device") == plan_of(model, CPU)
