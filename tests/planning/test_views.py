"""A plan as text, as data and as a picture."""

import json
import pickle
from dataclasses import replace
from xml.etree import ElementTree

from aionn import PlacedNode, Plan, Step
from tests.planning.planned import CPU, device, plan_of
from tests.support.models import counter, mlp, parse

SVG = "{http://www.w3.org/2000/svg}"


def sparse_plan():
    model = parse("""g (float[n] x) => (int64[1, m] y) {
        [size] a = Abs(x)  b = NonZero(a)  c = Neg(b)  y = Neg(c) }""")
    return plan_of(model, CPU, device("npu", "NonZero"))


def looping_plan(body):
    plan = plan_of(counter(), CPU, device("npu", "Add"))
    return replace(plan, steps=(replace(plan.steps[0], bodies=(("body", body),)),))


def test_text_shows_steps_reasons_and_temporaries():
    lines = str(sparse_plan()).splitlines()
    assert lines[:5] == [
        "compound plan: 4 nodes in 3 steps, 2 temporaries",
        "step 0 on cpu",
        "  Abs 'size': not supported by npu",
        "  -> a: float32 (n,), static, to step 1",
        "step 1 on npu, after 0",
    ]
    assert lines[6].endswith(", dynamic, to step 2")


def test_bodies_are_indented():
    assert "\n  body: compound plan: 4 nodes in 3 steps, 2 temporaries\n    step 0 on cpu\n" in str(
        looping_plan(sparse_plan())
    )


def test_a_long_plan_has_bounded_views_that_keep_every_reason():
    rare = PlacedNode(name="last", op_type="Abs", reason="a rare reason")
    plan = plan_of(mlp(200, 2), CPU, device("npu", "Gemm"))
    plan = replace(plan, steps=(*plan.steps, Step(device="gpu", nodes=(rare,))))
    assert len(str(plan).splitlines()) < 130
    assert "180 more steps on npu\n  Gemm x180: the fastest device" in str(plan)
    assert "Abs 'last': a rare reason" in str(plan)
    assert "and 341 more steps" in plan.to_svg()
    assert sum(len(step["nodes"]) for step in plan.to_dict()["steps"]) == 401


def test_a_plan_is_plain_data():
    plan = looping_plan(sparse_plan())
    assert pickle.loads(pickle.dumps(plan)) == plan
    body = json.loads(json.dumps(plan.to_dict()))["steps"][0]["bodies"]["body"]
    assert body["steps"][0]["nodes"] == [{"name": "size", "op_type": "Abs", "reason": "not supported by npu"}]
    assert body["temporaries"][0] == {
        "name": "a",
        "type": "float32 (n,)",
        "producer": 0,
        "readers": [1],
        "dynamic": False,
    }


def test_the_picture_colours_devices_and_dashes_dynamic_edges():
    picture = ElementTree.fromstring(sparse_plan()._repr_svg_())
    _, cpu, npu, cpu_again = (box.get("fill") for box in picture.iter(f"{SVG}rect"))
    assert cpu == cpu_again != npu
    assert ["stroke-dasharray" in edge.attrib for edge in picture.iter(f"{SVG}path")] == [False, True]
    assert "a: float32 (n,)" in [text.text for text in picture.iter(f"{SVG}text")]


def test_names_cannot_break_the_views():
    node = PlacedNode(name="\x1b[2J\n" * 1000, op_type="</svg>\0", reason="why")
    plan = Plan(steps=(Step(device="<a&b>", nodes=(node,)),))
    texts = [text.text for text in ElementTree.fromstring(plan.to_svg()).iter(f"{SVG}text")]
    assert texts[1:3] == ["step 0 on <a&b>: 1 node", "</svg> "]
    assert all(line.isprintable() and len(line) < 100 for line in str(plan).split("\n"))
