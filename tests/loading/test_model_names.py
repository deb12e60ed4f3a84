"""A model's name and its metadata."""

import onnx
import pytest

import aionn
from tests.support import fails, models


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("churn/forest.onnx", "forest.onnx"),
        ("churn/model_of_may.onnx", "model_of_may.onnx"),
        ("churn/model.onnx", "churn"),
        ("churn/3/model.onnx", "churn"),
        ("churn/onnx/model_int8.onnx", "churn/model_int8.onnx"),
        ("models--me--repo/snapshots/0a1b/onnx/model.onnx", "me/repo"),
        ("models--me--repo/snapshots/0a1b/unet/model.onnx", "me/repo/unet"),
    ],
)
async def test_a_file_names_its_model(engine, tmp_path, monkeypatch, path, name):
    file = tmp_path / path
    file.parent.mkdir(parents=True)
    onnx.save(models.double(), file)
    monkeypatch.chdir(file.parent)
    assert [(await engine.load(source)).name for source in (file, file.name)] == [name, name]


async def test_a_hub_model_is_named_after_its_repo(engine):
    assert (await engine.load(models.MINILM)).name == "Xenova/all-MiniLM-L6-v2"


@pytest.mark.parametrize("devices", [None, ["isolated:cpu"]])
async def test_a_given_name_is_in_statistics_and_errors(engine, devices):
    model = await engine.load(models.double(), name="twice", devices=devices)
    await model([1])
    assert (model.name, list(engine.stats().models)) == ("twice", ["twice"])
    await model.aclose()
    with fails("BAD_STATE", match="twice is closed"):
        await model([1])


@pytest.mark.parametrize("name", ["", " ", "two\nlines", 7])
async def test_a_name_is_one_line_of_text(name):
    with fails("BAD_DATA", match="name must be"):
        await aionn.load(models.double(), name=name)


async def test_metadata_is_read_only_text(engine):
    source = models.double()
    assert (await engine.load(source)).metadata == {}
    onnx.helper.set_model_props(source, {"labels": "é" * 100_000, "broken": "@@"})
    model = await engine.load(source.SerializeToString().replace(b"@@", b"a\xff"))
    assert model.metadata == {"labels": "é" * 100_000, "broken": "a\ufffd"}
    with pytest.raises(TypeError):
        model.metadata["labels"] = ""
