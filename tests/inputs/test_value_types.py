"""Types beyond NumPy's tensors, and who owns the arrays that come back."""

import asyncio
import gc
import itertools

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from onnx import TensorProto, helper, numpy_helper
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import aionn
from tests.support.echo import echo, refusal, tensor_type, typed_model

node = helper.make_node
FLOATS = tensor_type("float32")
SEQUENCE = helper.make_sequence_type_proto(FLOATS)
SCORES = helper.make_map_type_proto(TensorProto.STRING, tensor_type("float32", []))

NARROW = {
    "bfloat16": [1.5, -256, 0, 3, 2**100],
    "float8_e4m3fn": [1.5, -448, 0, 3, 0.25],
    "float8_e4m3fnuz": [1.5, -240, 0, 3, 0.25],
    "float8_e5m2": [1.5, -57344, 0, 3, 0.25],
    "float8_e5m2fnuz": [1.5, -57344, 0, 3, 0.25],
    "float8_e8m0fnu": [1, 2, 0.5, 4, 1024],
    "int4": [-8, 7, -1, 0, 3],
    "uint4": [15, 7, 1, 0, 8],
    "int2": [-2, 1, -1, 0, 1],
    "uint2": [3, 1, 2, 0, 3],
}


def cast(source, target, dtype):
    return node("Cast", [source], [target], to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


async def load_beside(dtype, nodes, inputs, outputs, weights=()):
    """Load a model with one more output, of `dtype`: a narrow one changes how all values travel."""
    one = node("Constant", [], ["one"], value=numpy_helper.from_array(np.ones(1, dtype)))
    return await aionn.load(
        typed_model([*nodes, one], inputs, outputs | {"one": tensor_type(dtype)}, weights)
    )


beside_each = pytest.mark.parametrize("beside", ["float32", "bfloat16"])


@pytest.mark.parametrize(("dtype", "numbers"), NARROW.items())
async def test_narrow_types_mean_the_same_inside_the_model(dtype, numbers):
    narrow = tensor_type(dtype)
    widen = await aionn.load(typed_model([cast("x", "y", "float32")], {"x": narrow}, {"y": FLOATS}))
    shrink = await aionn.load(typed_model([cast("x", "y", dtype)], {"x": FLOATS}, {"y": narrow}))
    floats = np.array(numbers, np.float32)
    for wide in (floats, np.tile(floats, (3, 1)), floats[:4], floats[1].reshape(()), floats[:0]):
        small = wide.astype(dtype)
        np.testing.assert_array_equal((await widen(small))["y"], wide, strict=True)
        np.testing.assert_array_equal((await widen(wide.tolist()))["y"], wide, strict=True)
        np.testing.assert_array_equal((await shrink(wide))["y"], small, strict=True)


async def test_float4_passes_through():
    values = np.array([0.5, -6, 3], ml_dtypes.float4_e2m1fn)
    np.testing.assert_array_equal(await echo(values, values.dtype), values, strict=True)


@pytest.mark.parametrize(
    ("dtype", "number"),
    [
        ("int4", 8),
        ("uint2", -1),
        ("bfloat16", 1e39),
        ("float8_e4m3fn", 500),
        ("float8_e4m3fn", np.inf),
        ("float8_e8m0fnu", -1),
        ("float4_e2m1fn", 100),
        ("float4_e2m1fn", np.nan),
    ],
)
async def test_narrow_types_refuse_what_they_cannot_hold(dtype, number):
    assert f"holds {number}" in await refusal([number], dtype)


@beside_each
async def test_strings(beside):
    text = tensor_type(object)
    model = await load_beside(beside, [node("StringConcat", ["x", "x"], ["y"])], {"x": text}, {"y": text})
    assert (await model([["é", "a\0"]]))["y"].tolist() == [["éé", "a\0a\0"]]
    assert (await model("a"))["y"].tolist() == "aa"
    assert (await model(np.empty((0, 2), object)))["y"].shape == (0, 2)


@beside_each
async def test_sequences(beside):
    model = await load_beside(beside, [node("Identity", ["x"], ["y"])], {"x": SEQUENCE}, {"y": SEQUENCE})
    items = (await model(([1, 2], np.ones((1, 1)), 3)))["y"]
    assert [(item.dtype, item.tolist()) for item in items] == [("f4", [1, 2]), ("f4", [[1]]), ("f4", 3)]
    assert (await model([]))["y"] == []
    with pytest.raises(aionn.BadDataError, match=r"'x'\[1\] holds a missing entry"):
        await model([[1], [None]])
    with pytest.raises(aionn.BadDataError, match="Pass a list"):
        await model(np.ones((2, 2)))


@beside_each
async def test_optionals(beside):
    optional = helper.make_optional_type_proto(FLOATS)
    model = await load_beside(beside, [node("Identity", ["x"], ["y"])], {"x": optional}, {"y": optional})
    assert (await model())["y"] is None
    assert (await model(None))["y"] is None
    assert (await model([1, 2]))["y"].tolist() == [1, 2]


@beside_each
async def test_zipmap_gives_a_list_of_dicts(beside):
    zipmap = node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_strings=["a", "b"])
    model = await load_beside(beside, [zipmap], {"x": FLOATS}, {"y": helper.make_sequence_type_proto(SCORES)})
    assert (await model([[1, 2], [3, 4]]))["y"] == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]


VECTORIZE = node("DictVectorizer", ["x"], ["y"], domain="ai.onnx.ml", string_vocabulary=["a", "b", "c"])


async def test_maps():
    model = await load_beside("float32", [VECTORIZE], {"x": SCORES}, {"y": FLOATS})
    assert (await model({"c": 1, b"a": np.float64(0.5)}))["y"].tolist() == [[0.5, 0, 1]]
    for value, words in [
        ({1: 1.0}, "among its keys, holds 1"),
        ({"a": "1"}, r"'x'\['a'\] holds '1'"),
        ({"a": 1, b"a": 2}, "two keys that both mean 'a'"),
        ({}, "empty dict"),
        ([1.0], "Pass a dict"),
    ]:
        with pytest.raises(aionn.BadDataError, match=words):
            await model(value)


async def test_a_map_beside_a_narrow_output_names_the_runtimes_limit():
    model = await load_beside("bfloat16", [VECTORIZE], {"x": SCORES}, {"y": FLOATS})
    with pytest.raises(aionn.OpFailedError, match="Cast that output to float32"):
        await model({"a": 1})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
async def test_outputs_are_the_callers_own(dtype):
    given = np.array([1, 2], dtype)
    nodes = [
        node("Identity", ["x"], ["same"]),
        node("Reshape", ["same", "flat"], ["reshaped"]),
        node("Identity", ["weight"], ["same_weight"]),
    ]
    weights = [numpy_helper.from_array(given, "weight"), numpy_helper.from_array(np.array([-1]), "flat")]
    outputs = dict.fromkeys(["x", "same", "reshaped", "weight", "same_weight"], tensor_type(dtype))
    model = await aionn.load(typed_model(nodes, {"x": tensor_type(dtype)}, outputs, weights))
    first = list((await model(given)).values())
    for output in first:
        output[:] = 9
    second = list((await model(given)).values())
    await model.aclose()
    gc.collect()
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations([given, *first, *second], 2))
    assert [output.tolist() for output in second] == [[1, 2]] * 5


async def test_an_endless_run_with_a_narrow_output_can_be_stopped():
    flag, narrow = tensor_type(bool, []), tensor_type("bfloat16")
    body = typed_model(
        [node("Identity", ["going"], ["still_going"]), node("Neg", ["before"], ["after"])],
        {"turn": tensor_type("int64", []), "going": flag, "before": FLOATS},
        {"still_going": flag, "after": FLOATS},
    ).graph
    nodes = [node("Loop", ["", "go", "x"], ["last"], body=body), cast("last", "y", "bfloat16")]
    model = await aionn.load(typed_model(nodes, {"go": flag, "x": FLOATS}, {"y": narrow}))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(model(True, [1]), 0.05)
    assert (await model(False, [1]))["y"].tolist() == [1]


async def test_scikit_learn_pipeline_with_strings_and_zipmap():
    table = pd.DataFrame({"city": ["Oslo", "Zürich", "Lima"] * 4, "age": np.arange(12.0)})
    features = make_column_transformer((OneHotEncoder(), ["city"]), (StandardScaler(), ["age"]))
    pipeline = make_pipeline(features, LogisticRegression()).fit(table, ["no", "yes", "no"] * 4)
    types = [("city", StringTensorType([None, 1])), ("age", FloatTensorType([None, 1]))]
    model = await aionn.load(to_onnx(pipeline, initial_types=types))
    for cities in (table[["city"]], [[city.encode()] for city in table["city"]]):
        labels, scores = (await model(city=cities, age=table[["age"]])).values()
        assert labels.tolist() == pipeline.predict(table).tolist()
        chances = [[row["no"], row["yes"]] for row in scores]
        np.testing.assert_allclose(chances, pipeline.predict_proba(table), atol=1e-5)
