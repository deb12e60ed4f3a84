"""Which device each node goes to."""

from collections import Counter

import pytest

from aionn.planning import Candidate
from aionn.types.errors import BadDataError
from tests.planning.planned import CPU, device, layout, plan_of, reasons
from tests.support.models import mlp, parse

CHAIN = parse("g (float[n] x) => (float[n] y) { a = Abs(x)  b = Neg(a)  y = Exp(b) }")


def test_each_node_goes_to_the_fastest_device_that_supports_it():
    plan = plan_of(CHAIN, CPU, device("npu", "Abs", "Neg"), device("gpu", "Abs", speed=3))
    assert layout(plan) == ["gpu: Abs", "npu: Neg", "cpu: Exp"]
    assert reasons(plan) == {
        "Abs": "the fastest device",
        "Neg": "not supported by gpu",
        "Exp": "not supported by gpu, npu",
    }
    assert not plan.simple


def test_a_tie_goes_to_the_earliest_device():
    plan = plan_of(CHAIN, CPU, device("npu", "Abs", "Neg", "Exp", speed=1))
    assert layout(plan) == ["cpu: Abs Neg Exp"]
    assert plan.simple
    assert (plan.steps[0].inputs, plan.steps[0].outputs, plan.temporaries) == (("x",), ("y",), ())


def test_rank_outweighs_speed_and_hand_off():
    slow = device("slow", "Neg", speed=0.1, handoff_seconds=1)
    plan = plan_of(CHAIN, Candidate("cpu", CPU.supports, rank=1), slow)
    assert layout(plan) == ["cpu: Abs", "slow: Neg", "cpu: Exp"]


def test_devices_are_asked_once_and_only_when_better_ones_refuse():
    asked = Counter()

    def counting(candidate):
        def supports(node):
            asked[candidate.name, node.op_type] += 1
            return candidate.supports(node)

        return Candidate(candidate.name, supports, candidate.speed)

    plan_of(CHAIN, counting(CPU), counting(device("npu", "Abs", "Neg")))
    assert asked == {("npu", "Abs"): 1, ("npu", "Neg"): 1, ("npu", "Exp"): 1, ("cpu", "Exp"): 1}


def test_a_device_that_raises_when_asked_gets_nothing():
    def broken(node):
        raise ValueError(f"no table for {node.op_type}")

    plan = plan_of(CHAIN, CPU, Candidate("npu", broken, 2))
    assert layout(plan) == ["cpu: Abs Neg Exp"]
    assert set(reasons(plan).values()) == {"asking npu raised ValueError: no table for Abs"}


@pytest.mark.parametrize("cost", [{"handoff_seconds": 1e-3}, {"bytes_per_second": 1e6}])
def test_a_step_too_small_for_its_hand_off_is_not_split_out(cost):
    plan = plan_of(CHAIN, CPU, device("gpu", "Neg", speed=10, **cost))
    assert layout(plan) == ["cpu: Abs Neg Exp"]
    assert reasons(plan)["Neg"] == "too small to pay for the hand-off to gpu"


def test_only_the_steps_that_pay_stay_on_a_distant_device():
    model = parse("""g (float[1024, 1024] x) => (float y) {
        a = MatMul(x, x)  b = ReduceSum<keepdims = 0>(a)  c = Neg(b)  y = Exp(c) }""")
    gpu = device("gpu", "MatMul", "Neg", speed=10, handoff_seconds=1e-4, bytes_per_second=1e10)
    assert layout(plan_of(model, CPU, gpu)) == ["gpu: MatMul", "cpu: ReduceSum Neg Exp"]


def test_a_whole_model_may_be_too_small_for_its_hand_off():
    gpu = device("gpu", "Gemm", "Relu", speed=10, handoff_seconds=1e-3)
    assert layout(plan_of(mlp(), CPU, gpu)) == ["cpu: Gemm Relu Gemm Relu"]


def test_a_small_step_stays_where_no_peer_supports_it():
    gpu = device("gpu", "Neg", handoff_seconds=1)
    reference = Candidate("reference", CPU.supports, rank=1)
    plan = plan_of(CHAIN, device("cpu", "Abs", "Exp", speed=1), gpu, reference)
    assert layout(plan) == ["cpu: Abs", "gpu: Neg", "cpu: Exp"]


def test_a_small_step_joins_its_neighbours_on_another_distant_device():
    model = parse("""g (float[1024, 1024] x) => (float[1024, 1024] y) {
        a = MatMul(x, x)  b = Neg(a)  y = MatMul(b, b) }""")
    gpu = device("gpu", "MatMul", "Neg", speed=10, handoff_seconds=2e-3)
    npu = device("npu", "Neg", speed=20, handoff_seconds=1e-3)
    assert layout(plan_of(model, CPU, gpu, npu)) == ["gpu: MatMul Neg MatMul"]


def test_python_ops_are_steps_of_their_own():
    plan = plan_of(CHAIN, CPU, custom={"Abs", "Neg"})
    assert layout(plan) == ["reference: Abs", "reference: Neg", "cpu: Exp"]
    assert [step.kind for step in plan.steps] == ["custom", "custom", "device"]


def test_one_python_op_is_not_a_simple_plan():
    assert not plan_of(parse("g (float x) => (float y) { y = Abs(x) }"), CPU, custom={"Abs"}).simple


def test_nodes_without_a_device_are_named():
    model = parse("g (float[n] x) => (float[n] y) { [odd] y = my.Odd(x) }", domains=["my"])
    with pytest.raises(BadDataError) as raised:
        plan_of(model, device("npu"), device("gpu"))
    said = "'odd' (Odd, domain my, opset 1, inputs: float32 (n,), output: 'y'): not supported by npu, gpu"
    assert said in str(raised.value)
    assert "fallback=True" in str(raised.value)


def test_the_error_for_many_nodes_is_short():
    with pytest.raises(BadDataError, match=r"(?s)supports 200 nodes.*and 190 more: Gemm, Relu") as raised:
        plan_of(mlp(100, 2), device("npu"))
    assert len(str(raised.value).splitlines()) == 13


def test_there_must_be_a_device():
    with pytest.raises(BadDataError, match="no device"):
        plan_of(CHAIN)
