"""Whole models on a GPU: answers, plans, and refusals."""

import json

import numpy as np
import pytest

import aionn
from tests.execution.support import assert_matches_ort, floats, ops_of
from tests.support import attempts, fails, models


async def test_minilm_matches_the_cpu(engine, gpu, minilm_path):
    model = await engine.load(minilm_path, devices=[gpu])
    inputs = models.tokens(1, 16)
    assert model.plan.simple
    assert_matches_ort(await model.run(inputs), minilm_path, inputs, 1e-4)
    left = {op_type for _, op_type in model.plan.steps[0].left_on_cpu}
    assert left
    assert not left & {"MatMul", "Softmax"}
    inputs["input_ids"][0, 3] = 30522
    with fails("BAD_DATA", match="index 30522"):
        await model.run(inputs)


async def test_piper_matches_the_cpu(engine, gpu, piper_path):
    model = await engine.load(piper_path, devices=[gpu])
    inputs = models.phonemes(8)
    assert_matches_ort(await model.run(inputs), piper_path, inputs, 1e-3)
    assert not {op_type for step in model.plan.steps for _, op_type in step.left_on_cpu} & {"Conv", "MatMul"}


@pytest.mark.parametrize("prefix", ["", "isolated:"])
async def test_the_plan_names_what_the_provider_left_on_the_cpu(engine, webgpu, prefix):
    source = models.parse("g (int64[n] x) => (float[n] y) { [to_float] f = Cast<to = 1>(x)  y = Neg(f) }")
    model = await engine.load(source, devices=[prefix + webgpu])
    assert model.plan.steps[0].left_on_cpu == (("to_float", "Cast"),)
    assert "leaves 1 node on the CPU: Cast 'to_float'" in str(model.plan)
    (step,) = json.loads(json.dumps(model.plan.to_dict()))["steps"]
    assert step["left_on_cpu"] == [{"name": "to_float", "op_type": "Cast"}]
    assert (await model(np.array([2**40, -3])))["y"].tolist() == [-(2**40), 3]


async def test_a_node_that_it_lacks_makes_a_compound_plan(engine, gpu):
    source = models.parse("""g (float[n, n] x) => (float[n, n] y) {
        square = MatMul(x, x)  doubled = Add(square, square)  size = Det(doubled)  y = Mul(square, size) }""")
    with fails("BAD_DATA", match="Det"):
        await engine.load(source, devices=[gpu])
    model = await engine.load(source, devices=[gpu], fallback=True)
    assert ops_of(model) == [(gpu, ["MatMul", "Add"]), ("cpu", ["Det"]), (gpu, ["Mul"])]
    for size in (2, 3):
        inputs = {"x": np.random.default_rng(size).standard_normal((size, size), np.float32)}
        outputs = await model.run(inputs)
        assert_matches_ort(outputs, source, inputs, 1e-4)
        assert attempts(outputs.report) == [
            (0, gpu, "NO_ERROR"),
            (1, "cpu", "NO_ERROR"),
            (2, gpu, "NO_ERROR"),
        ]
        assert outputs.report.transfers == 4  # x, doubled, size and y. square stays.


async def test_a_software_adapter_is_never_picked_automatically(webgpu):
    (info,) = [device for device in await aionn.list_devices() if device.name == webgpu]
    if "software adapter" not in info.detail:
        pytest.skip("needs a GPU in software, and this one is real")
    x = np.ones((64, 256), np.float32)
    async with aionn.Engine([webgpu]) as engine:
        model = await engine.load(models.mlp(width=256), samples={"x": x})
        assert [step.device for step in model.plan.steps] == ["cpu"]
        assert attempts((await model(x)).report) == [(0, "cpu", "NO_ERROR")]


LOOKUPS = {
    "Gather": "y = Gather(data, at)",
    "Gather, computed": "same = Neg(data)  back = Neg(same)  i = Max(at, at)  y = Gather(back, i)",
    "GatherElements": "y = GatherElements(data, at)",
    "GatherND": "i = Unsqueeze(at, last)  y = GatherND(data, i)",
    "ScatterND": "i = Unsqueeze(at, last)  new = Cast<to = 1>(at)  y = ScatterND(data, i, new)",
    "ScatterElements": "new = Cast<to = 1>(at)  y = ScatterElements(data, at, new)",
}


@pytest.mark.parametrize("nodes", LOOKUPS.values(), ids=LOOKUPS)
async def test_an_index_out_of_range_is_bad_data(engine, gpu, nodes):
    source = models.parse(f"g (float[n] data, int64[k] at) => (float[m] y) {{ {nodes} }}", last=[-1])
    model = await engine.load(source, devices=[gpu])
    data = floats(1, 2, 3)
    for index in (3, -4, 2**32 + 1):
        with fails("BAD_DATA", match=f"index {index} for an axis of size 3"):
            await model(data, np.array([0, index]))
    inputs = {"data": data, "at": np.array([2, -3])}
    assert_matches_ort(await model.run(inputs), source, inputs)


async def test_a_constant_index_is_checked_against_the_shape_of_the_run(engine, gpu):
    source = models.parse("g (float[n] x) => (float y) { z = Neg(x)  y = Gather(z, at) }", at=2)
    model = await engine.load(source, devices=[gpu])
    assert (await model(floats(1, 2, 3)))["y"] == -3
    with fails("BAD_DATA", match="index 2"):
        await model(floats(1, 2))


@pytest.mark.parametrize(
    ("signature", "nodes", "x"),
    [
        ("(int64[n] x) => (int64[m] y)", "z = Add(x, x)  y = Concat<axis = 0>(z, x)", [2**40 + 1, -(2**33)]),
        ("(int64[n] x) => (int64[m] y)", "y = Gather(x, one)", [1, 2**40 + 1]),
        ("(int64[n] x) => (int64[m] y)", "y = Expand(x, one)", [1, 2**40 + 1]),
        ("(int32[n] x) => (int32[m] y)", "e = Cast<to = 6>(one)  y = Pow(x, e)", [2**24 + 1]),
        ("(float[n] x) => (float[1] y)", "y = ReduceLogSumExp(x)", [200, 100]),
    ],
)
async def test_what_a_shader_would_get_wrong_is_right(engine, gpu, signature, nodes, x):
    source = models.parse(f"g {signature} {{ {nodes} }}", one=[1])
    model = await engine.load(source, devices=[gpu], fallback=True)
    x = np.array(x, model.inputs["x"].dtype)
    assert (await model(x))["y"].tolist() == pytest.approx(models.bare_run(source, {"x": x})["y"], abs=1e-3)


@pytest.mark.parametrize(
    ("node", "fine", "unfit"),
    [
        ("Gemm(matrix, matrix, a)", (2, 1), (4, 2)),
        ("Gemm<transB = 1>(a, matrix, matrix)", (2, 2), (1, 2)),
        ("Conv(a, kernel)", (1, 2, 3, 3), (1, 3, 3, 3)),
        ("Conv(kernel, kernel, a)", (2,), (5,)),
        ("ConvTranspose(a, odd)", (1, 2, 3, 3), (1, 4, 3, 3)),
        ('Clip(matrix, "", a)', (1,), (2,)),
        ("DepthToSpace<blocksize = 2>(a)", (1, 8, 2, 2), (1, 6, 2, 2)),
        ('Einsum<equation = "ij,jk->ik">(a, matrix)', (3, 2), (3, 4)),
        ("GatherElements(a, indices)", (1, 3), (1, 1)),
        ("ScatterND(kernel, indices, a)", (1, 2, 2), (1, 2, 3)),
    ],
)
async def test_shapes_that_a_shader_does_not_compare_are_bad_data(engine, webgpu, node, fine, unfit):
    shapes = {"matrix": (2, 2), "kernel": (2, 2, 2, 2), "odd": (2, 3, 2, 2)}
    weights = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    axes = ", ".join("nchw"[: len(fine)])
    text = f"g (float[{axes}] x) => (y) {{ a = Neg(x)  y = {node} }}"
    source = models.parse(text, indices=[[0, 0]], **weights)
    model, x = await engine.load(source, devices=[webgpu]), np.ones(fine, np.float32)
    with fails("BAD_DATA", match="do not fit"):
        await model(np.ones(unfit, np.float32))
    np.testing.assert_array_equal((await model(x))["y"], models.bare_run(source, {"x": x})["y"])


async def test_integer_division_by_zero_is_bad_data(engine, webgpu):
    source = models.parse("g (int32[n] a, int32[n] b) => (int32[n] y) { y = Div(a, b) }")
    model = await engine.load(source, devices=[webgpu], fallback=True)
    with fails("BAD_DATA"):
        await model(np.array([1], np.int32), np.array([0], np.int32))


async def test_an_empty_input_goes_to_the_cpu(engine, webgpu):
    source = models.parse("g (float[n, 4] x) => (float[n, 4] y) { y = Softmax(x) }")
    model = await engine.load(source, devices=[webgpu], fallback=True)
    outputs = await model(np.empty((0, 4), np.float32))
    assert (outputs["y"].shape, outputs.report.fell_back) == ((0, 4), True)


async def test_shapes_that_do_not_broadcast_are_bad_data(engine, gpu):
    source = models.parse("g (float[n] a, float[m] b) => (float[k] y) { y = Add(a, b) }")
    model = await engine.load(source, devices=[gpu])
    with fails("BAD_DATA"):
        await model(floats(1, 2), floats(1, 2, 3))


async def test_an_option_that_the_provider_refuses_is_explained(engine, webgpu):
    with fails("UNAVAILABLE_DEVICE", match="preferred layout"):
        await engine.load(models.double(), devices=[f"{webgpu}:preferredLayout=sideways"])
