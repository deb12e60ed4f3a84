"""Random graphs whose nodes are named after the one device that supports them."""

import itertools
import random

import pytest
from onnx import TensorProto, helper

from aionn.planning import Candidate, partition
from tests.planning.planned import analysis_of

PYTHON = "p"


def random_model(seed, owners, size):
    rng = random.Random(seed)
    values, nodes = ["x", "w"], []
    for number in range(size):
        reads = [rng.choice(values[-rng.choice([2, 4, size]) :]) for _ in range(rng.randint(1, 2))]
        nodes.append(helper.make_node("Sum", reads, [f"v{number}"], f"{rng.choice(owners)}{number}"))
        values.append(f"v{number}")
    read = {name for node in nodes for name in node.input}
    outputs = [name for name in values[2:-1] if rng.random() < (0.1 if name in read else 0.8)] + values[-1:]
    x, *ys = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n"]) for name in ["x", *outputs])
    weight = helper.make_tensor("w", TensorProto.FLOAT, [1], [1])
    graph = helper.make_graph(nodes, "g", [x], ys, [weight])
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def planned(model, owners):
    candidates = [Candidate(name, lambda node, name=name: node.name[0] == name) for name in owners]
    return partition(analysis_of(model), candidates, is_custom=lambda node: node.name[0] == PYTHON)


def needed_nodes(model):
    wanted, nodes = {output.name for output in model.graph.output}, []
    for node in reversed(model.graph.node):
        if node.output[0] in wanted:
            wanted.update(node.input)
            nodes.append(node)
    return nodes[::-1]


def fewest_steps(model):
    """Try every assignment of devices to 1, 2, 3... steps."""
    nodes = needed_nodes(model)
    owners = sorted({node.name[0] for node in nodes})
    for count in itertools.count(1):
        for turns in itertools.product(owners, repeat=count):
            step_of = {"x": 0, "w": 0}
            for node in nodes:
                earliest = max(step_of[name] for name in node.input)
                if node.name[0] not in turns[earliest:]:
                    break
                step_of[node.output[0]] = turns.index(node.name[0], earliest)
            else:
                return count


def test_two_devices_get_the_fewest_steps_possible():
    for seed in range(150):
        model = random_model(seed, "ab", 12)
        assert len(planned(model, "ab").steps) == fewest_steps(model), seed


def test_three_devices_nearly_always_get_the_fewest_steps_possible():
    models = [random_model(seed, "abc", 10) for seed in range(150)]
    excess = [len(planned(model, "abc").steps) - fewest_steps(model) for model in models]
    assert set(excess) <= {0, 1}
    assert sum(excess) <= 3


@pytest.mark.parametrize("owners", ["ab", "abcd", "aap", "aabbccp"])
def test_steps_are_in_order_and_pass_on_exactly_what_is_needed(owners):
    for seed in range(40):
        model = random_model(seed, owners, 30)
        plan = planned(model, sorted(set(owners) - {PYTHON}))
        nodes = {node.name: node for node in needed_nodes(model)}
        assert sorted(node.name for step in plan.steps for node in step.nodes) == sorted(nodes)
        assert plan.dropped == len(model.graph.node) - len(nodes)
        if plan.simple:
            continue

        producer, readers = {}, {}
        for index, step in enumerate(plan.steps):
            known, read = {"w", *step.inputs}, set()
            for node in (nodes[placed.name] for placed in step.nodes):
                assert step.device == ("reference" if node.name[0] == PYTHON else node.name[0])
                assert known.issuperset(node.input)
                read.update(node.input)
                known.update(node.output)
            assert read.issuperset(step.inputs)
            assert ("w" in step.inputs) == (step.kind == "custom" and "w" in read)
            assert step.kind == "device" or len(step.nodes) == 1
            passed = set(step.inputs) - {"x", "w"}
            assert step.after == tuple(sorted({producer[name] for name in passed}))
            for name in passed:
                readers[name] = (*readers.get(name, ()), index)
            assert step.outputs
            assert known.issuperset(step.outputs)
            producer.update(dict.fromkeys(step.outputs, index))

        assert set(producer) == {*readers, *(output.name for output in model.graph.output)}
        assert {value.name: (value.producer, value.readers) for value in plan.temporaries} == {
            name: (producer[name], steps) for name, steps in readers.items()
        }
        for step, following in itertools.pairwise(plan.steps):
            assert step.device != following.device or step.kind == "custom"


def test_the_same_graph_gets_the_same_plan():
    model = random_model(1, "abcp", 60)
    assert planned(model, "abc") == planned(model, "abc")
