"""What `load` makes of each kind of source, sound or not."""

import gzip
import io
import os
import pickle
import zipfile

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

import aionn
from aionn.devices.ort_runtime import ort
from aionn.testing import FakeDevice
from tests.graph.samples import X, adder, nested_ifs, save_external
from tests.support.models import bare_run, counter, double, parse

SOURCES = {
    "str": str,
    "Path": lambda path: path,
    "bytes": lambda path: path.read_bytes(),
    "bytearray": lambda path: bytearray(path.read_bytes()),
    "memoryview": lambda path: memoryview(path.read_bytes()),
    "ModelProto": onnx.load,
    "onnx_ir": ir.load,
}


async def assert_adds_weights(model, size):
    out = await model(X)
    np.testing.assert_array_equal(out["y"], np.arange(size, dtype=np.float32) + X)


async def refusal(source):
    with pytest.raises(aionn.BadDataError) as caught:
        await aionn.load(source)
    return str(caught.value)


@pytest.mark.parametrize("size", [3, 5000, 400_000])
@pytest.mark.parametrize("kind", SOURCES)
async def test_every_kind_of_source(engine, tmp_path, kind, size):
    onnx.save(adder(size), tmp_path / "model.onnx")
    await assert_adds_weights(await engine.load(SOURCES[kind](tmp_path / "model.onnx")), size)


@pytest.mark.parametrize("name", ["modèle 模型.onnx", "model", "model.json", "model.ort"])
async def test_any_file_name(engine, tmp_path, name):
    (tmp_path / name).write_bytes(adder(400_000).SerializeToString())
    await assert_adds_weights(await engine.load(tmp_path / name), 400_000)


async def test_a_scikit_learn_export_with_strings_and_zipmap(engine):
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    colours = np.array([["red"], ["green"], ["red"], ["blue"]])
    pipeline = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(colours, ["hot", "ok", "hot", "cold"])
    model = await engine.load(to_onnx(pipeline, colours))
    labels, chances = (await model(colours)).values()
    assert list(labels) == list(pipeline.predict(colours))
    assert chances[0] == pytest.approx(
        dict(zip(pipeline.classes_, pipeline.predict_proba(colours)[0], strict=True)), abs=1e-5
    )
    assert str(model.outputs["output_probability"]).startswith("sequence(map(string, float32")


async def test_no_inputs_and_a_constant_as_output(engine):
    model = await engine.load(parse("g () => (float[2] y, float[2] w) { y = Neg(w) }", w=np.float32([1, 2])))
    assert {name: value.tolist() for name, value in (await model()).items()} == {"y": [-1, -2], "w": [1, 2]}


async def test_an_input_as_output(engine):
    model = await engine.load(parse("g (float[1] x) => (float[1] x) { }"))
    assert (await model(X))["x"] == X


async def test_an_input_as_output_is_copied_by_numpy_which_lets_go_of_the_gil(engine, monkeypatch):
    asked = []

    class Spy:
        def __init__(self, real):
            self._real = real

        def __getattr__(self, name):
            return getattr(self._real, name)

        def run(self, names, feeds, options):
            asked.extend(names if feeds else ())
            return self._real.run(names, feeds, options)

    class Session(ort.InferenceSession):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self._sess = Spy(self._sess)

    monkeypatch.setattr(ort, "InferenceSession", Session)
    graph = "g (float[n] x) => (float[n] y, float[n] x, float[n] z) { y = Neg(x)  z = Add(x, x) }"
    out = await (await engine.load(parse(graph)))(x := np.float32([1, 2]))
    assert [(name, value.tolist()) for name, value in out.items()] == [
        ("y", [-1, -2]),
        ("x", [1, 2]),
        ("z", [2, 4]),
    ]
    assert not np.shares_memory(out["x"], x)
    assert set(asked) == {"y", "z"}


@pytest.mark.parametrize(("ir_version", "inputs"), [(3, ["x"]), (4, ["x", "w"])])
async def test_an_initializer_is_an_input_from_ir_version_4(engine, ir_version, inputs):
    source = parse("g (float[1] x, float[1] w) => (float[1] y) { y = Add(x, w) }", opset=8, w=np.float32([2]))
    source.ir_version = ir_version
    model = await engine.load(source)
    assert list(model.inputs) == inputs
    assert (await model(x=X))["y"] == X + 2


@pytest.mark.parametrize("size", [3, 400_000])
@pytest.mark.parametrize("kind", ["Path", "onnx_ir"])
async def test_external_weights(engine, tmp_path, kind, size):
    path = save_external(adder(size), tmp_path, "weights/all.bin")
    await assert_adds_weights(await engine.load(SOURCES[kind](path)), size)


@pytest.mark.parametrize("linked", [["model.onnx", "w.bin"], ["w.bin"], ["model.onnx"]])
@pytest.mark.parametrize("link", [os.symlink, os.link])
async def test_external_weights_behind_links(engine, tmp_path, linked, link):
    snapshot, blobs = tmp_path / "snapshots" / "abc", tmp_path / "blobs"
    save_external(adder(400_000), snapshot)
    blobs.mkdir()
    for index, name in enumerate(linked):
        link((snapshot / name).rename(blobs / str(index)), snapshot / name)
    await assert_adds_weights(await engine.load(snapshot / "model.onnx"), 400_000)


@pytest.mark.parametrize(
    ("content", "says"),
    [(None, "is missing"), (b"1234", "is too short"), (b"version https://git-lfs.github.com/spec/v1", "LFS")],
)
async def test_a_bad_weights_file(tmp_path, content, says):
    path = save_external(adder(5000), tmp_path)
    (tmp_path / "w.bin").unlink()
    if content:
        (tmp_path / "w.bin").write_bytes(content)
    message = await refusal(path)
    assert "'w.bin'" in message
    assert says in message


@pytest.mark.parametrize("location", ["../w.bin", "sub/../../w.bin", "..\\w.bin", "{root}/w.bin", "/model"])
async def test_weights_outside_the_folder_are_refused(tmp_path, location):
    model = onnx.load(save_external(adder(5000), tmp_path), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(root=tmp_path)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "model.onnx").write_bytes(model.SerializeToString())
    assert "outside its folder" in await refusal(tmp_path / "inner" / "model.onnx")


async def test_external_weights_need_a_path(tmp_path, monkeypatch):
    path = save_external(adder(5000), tmp_path)
    monkeypatch.chdir(tmp_path)
    for source in (path.read_bytes(), onnx.load(path, load_external_data=False)):
        assert "Pass the path" in await refusal(source)


def torch_archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
    return buffer.getvalue()


NOT_MODELS = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "is empty": b"",
    "cut short": adder(5000).SerializeToString()[:9000],
    "PyTorch file": torch_archive(),
    "pickle": pickle.dumps({"weight": [1.0]}, protocol=2),
    "safetensors": (8).to_bytes(8, "little") + b'{"a": 1}',
    "GGUF": b"GGUF\x03\0\0\0" + bytes(40),
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(40),
    "TFLite": b"\x1c\0\0\0TFL3" + bytes(40),
    "HTML page": b"\n<!DOCTYPE html><html><body>Sign in</body></html>",
    "JSON": b'{"architectures": ["BertModel"]}',
    "is text": b"Entry not found",
    "gzip": gzip.compress(double().SerializeToString()),
    "no graph": onnx.ModelProto(ir_version=10, producer_name="x").SerializeToString(),
    "not an ONNX model": bytes(range(255, 0, -1)),
}


@pytest.mark.parametrize("says", NOT_MODELS)
async def test_a_file_that_is_no_model_is_told_apart(tmp_path, says):
    (tmp_path / "m.onnx").write_bytes(NOT_MODELS[says])
    message = await refusal(tmp_path / "m.onnx")
    assert says in message
    assert "m.onnx" in message
    assert says in await refusal(NOT_MODELS[says])


async def test_a_model_cut_at_any_byte_is_refused():
    whole = adder(3).SerializeToString()
    for length in range(1, len(whole)):
        message = await refusal(whole[:length])
        assert "cut short" in message or "no graph" in message


async def test_a_missing_file_gets_the_nearest_name(tmp_path):
    (tmp_path / "model.onnx").touch()
    assert "does not exist. Did you mean 'model.onnx'?" in await refusal(tmp_path / "modle.onnx")


async def test_a_hub_id_gets_the_form_of_an_address():
    assert "hf://owner/model-v1.5/PATH.onnx" in await refusal("owner/model-v1.5")
    assert "hf://" not in await refusal("folder/model.onnx")


async def test_a_folder_lists_its_models(tmp_path):
    assert "no .onnx file" in await refusal(tmp_path)
    (tmp_path / "onnx").mkdir()
    (tmp_path / "onnx" / "encoder.onnx").touch()
    assert "is a folder. Give the path of one model in it: onnx/encoder.onnx" in await refusal(tmp_path)


@pytest.mark.parametrize("source", [None, 3, np.zeros(3), double().graph, io.BytesIO()], ids=type)
async def test_another_type_is_refused(source):
    assert f"but got {type(source).__name__}" in await refusal(source)


async def test_a_proto_without_a_graph():
    assert "no graph" in await refusal(onnx.ModelProto())


async def test_nesting_up_to_the_limit(engine):
    source = nested_ifs(30)
    inputs = {"c": np.array(True), "x": -X}
    assert (await (await engine.load(source)).run(inputs))["y0"] == bare_run(source, inputs)["y0"] == X


@pytest.mark.parametrize("depth", [31, 33, 200])
async def test_nesting_beyond_the_limit(depth):
    source = nested_ifs(depth)
    assert "more than 30 deep" in await refusal(source)
    assert "more than 30 deep" in await refusal(source.SerializeToString())


def with_functions(calls):
    model = parse("g (float[1] x) => (float[1] y) { y = local.f0(x) }", domains=["local"])
    for index, callees in enumerate(calls):
        nodes = [helper.make_node(f"f{f}", ["a"], [f"t{at}"], domain="local") for at, f in enumerate(callees)]
        nodes.append(helper.make_node("Neg", ["a"], ["b"]))
        model.functions.append(
            helper.make_function("local", f"f{index}", ["a"], ["b"], nodes, model.opset_import)
        )
    return model


@pytest.mark.parametrize(
    ("calls", "says"),
    [
        ([[1], [0]], "recursive function (f0 -> f1 -> f0)"),
        ([[index + 1] for index in range(2000)], "more than 100 deep"),
        ([[index + 1] * 2 for index in range(60)], "expand to more than"),
    ],
)
async def test_functions_that_cannot_be_inlined(calls, says):
    assert says in await refusal(with_functions(calls))


@pytest.mark.parametrize(
    ("sound", "damaged", "says"),
    [
        (b"total", b"\xffotal", "is not UTF-8"),
        (b"zero", b"\xffero", "is damaged"),
        (b"body", b"bodz", "has no body"),
        (b"\n\x05total\x12\x06", b"\x1a\x05total\x12\x06", "has no name"),
    ],
)
async def test_damage_that_still_parses(sound, damaged, says):
    source = counter().SerializeToString().replace(sound, damaged)
    async with aionn.Engine() as engine:
        with pytest.raises(aionn.BadDataError, match=says):
            await engine.load(source, devices=[FakeDevice("npu", supports={"Add", "Identity"})])
