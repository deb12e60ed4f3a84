"""What crosses to the child and back: models, values, buffers, errors, fences and memory."""

import numpy as np
import onnx
import pytest

import aionn
from aionn.devices import IsolatedDevice
from aionn.testing import FakeDevice
from tests.devices.isolated.puppet import Inspector, kill
from tests.devices.isolated.travellers import Travellers, X, nonzero
from tests.support import attempts, fails, models

ROWS = {"x": np.ones((2, 600), np.float32)}


@pytest.fixture
def load(engine, isolated_cpu):
    return lambda source, **options: engine.load(source, devices=[isolated_cpu], **options)


class TestValues(Travellers):
    device = "isolated:cpu"


async def test_an_output_of_unknown_size_is_retried_once_and_remembered(load):
    model = await load(nonzero())
    first, second = await model(X), await model(X)
    assert [code for *_, code in attempts(first.report)] == ["OUTPUT_INSUFFICIENT_SIZE", "NO_ERROR"]
    assert [code for *_, code in attempts(second.report)] == ["NO_ERROR"]
    assert first["y"].tolist() == second["y"].tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("weights", ["inline", "one file", "many files"])
async def test_a_model_outlives_its_files_and_the_child(load, isolated_cpu, tmp_path, weights):
    proto = models.mlp(width=600)
    wanted = models.bare_run(proto, ROWS)["y"]
    onnx.save(
        proto,
        tmp_path / "model.onnx",
        save_as_external_data=weights != "inline",
        all_tensors_to_one_file=weights == "one file",
    )
    model = await load(tmp_path / "model.onnx")
    for file in tmp_path.iterdir():
        file.unlink()
    await kill(isolated_cpu)
    np.testing.assert_allclose((await model.run(ROWS))["y"], wanted, rtol=1e-4, atol=1e-5)


async def test_a_model_with_more_files_than_fit_one_message_reaches_the_child(load, tmp_path):
    count, size = 140, 2**18 + 1
    sums = " ".join(f"v{n + 1} = Add(v{n}, w{n})" for n in range(count))
    proto = models.parse(f"g (float[1] v0) => (float[{size}] v{count}) {{ {sums} }}")
    for n in range(count):
        weight = proto.graph.initializer.add(name=f"w{n}", data_type=onnx.TensorProto.FLOAT, dims=[size])
        weight.data_location = onnx.TensorProto.EXTERNAL
        weight.external_data.add(key="location", value=weight.name)
        with (tmp_path / weight.name).open("wb") as file:
            file.write(np.float32(n).tobytes())
            file.truncate(4 * size)
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    outputs = await (await load(tmp_path / "model.onnx"))(X[:1])
    assert outputs[f"v{count}"][:2].tolist() == [1 + sum(range(count)), 1]


async def test_a_model_that_was_overwritten_is_not_prepared_again(load, isolated_cpu, tmp_path):
    onnx.save(models.mlp(width=600), path := tmp_path / "model.onnx")
    model = await load(path)
    with path.open("r+b") as file:
        file.seek(100_000)
        file.write(bytes(4096))
    await kill(isolated_cpu)
    with fails("BAD_STATE", match="overwritten"):
        await model.run(ROWS)


async def test_pieces_of_a_model_in_memory_run_in_the_child(engine, isolated_cpu):
    proto = models.mlp(width=600)
    model = await engine.load(proto, devices=[isolated_cpu, FakeDevice("npu", supports={"Relu"})])
    assert [step.device for step in model.plan.steps] == ["isolated:cpu", "npu"] * 2
    wanted = models.bare_run(proto, ROWS)["y"]
    np.testing.assert_allclose((await model.run(ROWS))["y"], wanted, rtol=1e-4, atol=1e-5)


async def test_minilm_gives_the_cpus_answer(load, minilm_path):
    inputs = models.tokens(2, 16)
    outputs = await (await load(minilm_path)).run(inputs)
    assert attempts(outputs.report) == [(0, "isolated:cpu", "NO_ERROR")]
    for name, wanted in models.bare_run(minilm_path, inputs).items():
        np.testing.assert_allclose(outputs[name], wanted, atol=1e-4)


async def test_a_driver_judges_a_node_by_its_name_types_attributes_and_small_constants(engine):
    text = """g (float[n, 3] x) => (float[n] y, float[n] z) {
        [wanted] y = ReduceSum<keepdims = 0>(x, axes)
        [other] z = ReduceSum<keepdims = 0>(x, axes)
    }"""
    device = IsolatedDevice(Inspector())
    model = await engine.load(models.parse(text, axes=[1]), devices=[device], fallback=True)
    placed = {node.name: step.device for step in model.plan.steps for node in step.nodes}
    assert placed == {"wanted": "isolated:inspector", "other": "cpu"}


async def test_a_fenced_chain_passes_tensors_through_memory_in_the_child(engine, load):
    first, second = await load(models.double()), await load(models.double())
    between = await engine.allocate([first.outputs["y"], second.inputs["x"]])
    assert between.device == "isolated:cpu"
    go = aionn.Event()
    head = first.execution({"x": X}, {"y": between}).start_compute_with_dependencies([go])
    tail = second.execution({"x": between}).start_compute_with_dependencies([head])
    assert not tail.done()
    go.set()
    outputs = await tail
    assert (outputs["y"].tolist(), outputs.report.fenced, between.shape) == ([4, 8, 12], True, (3,))


async def test_memory_is_copied_in_within_and_out_of_the_child(engine, load):
    model = await load(models.double())
    source, twin = [await engine.allocate([model.inputs["x"]], (3,)) for _ in range(2)]
    before, after = aionn.Memory.shared(12), aionn.Memory.shared(12)
    before.array(np.float32, 3)[:] = X
    for origin, destination in [(before, source), (source, twin), (twin, after)]:
        await aionn.copy(origin, destination)
    assert after.array(np.float32, 3).tolist() == [1, 2, 3]
    assert (await model(twin))["y"].tolist() == [2, 4, 6]


async def test_memory_dies_with_its_child(engine, load, isolated_cpu):
    model = await load(models.double())
    memory = await engine.allocate([model.outputs["y"], model.inputs["x"]], (3,))
    await model.run({"x": X}, {"y": memory})
    await kill(isolated_cpu)
    assert (await model(X))["y"].tolist() == [2, 4, 6]
    with fails("DEAD_OBJECT", match="SIGKILL.*Allocate it again"):
        await model(memory)
    with fails("DEAD_OBJECT"):
        await aionn.copy(memory, aionn.Memory.shared(12))
    with fails("DEAD_OBJECT"):
        await model.run({"x": X}, {"y": memory})


async def test_a_device_with_buffers_and_memory_of_its_own_works_in_the_child(engine):
    faults = [aionn.ResultCode.RESOURCE_EXHAUSTED_PERSISTENT]
    device = IsolatedDevice(FakeDevice("npu", reports_shapes=False, faults=faults))
    finder = await engine.load(nonzero(), devices=[device])
    with fails("RESOURCE_EXHAUSTED_PERSISTENT", match="told to fail"):
        await finder(X)
    outputs = await finder(X)
    assert outputs["y"].tolist() == [[0, 1, 2]]
    assert [code for *_, code in attempts(outputs.report)] == ["OUTPUT_INSUFFICIENT_SIZE"] * 2 + ["NO_ERROR"]

    model = await engine.load(models.double(), devices=[device])
    first, second = [await engine.allocate([model.outputs["y"], model.inputs["x"]]) for _ in range(2)]
    await model.run({"x": X}, {"y": first})
    await aionn.copy(first, second)
    assert (await model(second))["y"].tolist() == [4, 8, 12]
