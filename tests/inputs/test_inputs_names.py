"""Names, positions and defaults of inputs, and what only the model can refuse."""

import asyncio

import numpy as np
import pytest
from onnx import helper, numpy_helper

import aionn
from tests.support.echo import tensor_type, typed_model


@pytest.fixture
async def model():
    """(tokens - attention_mask) * scale, where scale is declared first and defaults to 2."""
    row = tensor_type("float32", ["n"])
    nodes = [
        helper.make_node("Sub", ["tokens", "attention_mask"], ["difference"]),
        helper.make_node("Mul", ["difference", "scale"], ["y"]),
    ]
    inputs = {"scale": tensor_type("float32", []), "tokens": row, "attention_mask": row}
    scale = numpy_helper.from_array(np.array(2, np.float32), "scale")
    loaded = await aionn.load(typed_model(nodes, inputs, {"y": row}, [scale]))
    yield loaded
    await loaded.aclose()


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"tokns": [1], "attention_mask": [1]}, "no input 'tokns'. Did you mean 'tokens'?"),
        ({"TOKENS": [1], "attention_mask": [1]}, "Did you mean 'tokens'?"),
        ({"tokens": [1], "mask": [1]}, "Did you mean 'attention_mask'?"),
        ({"tokens": [1], "attention_mask": [1], "labels": [1]}, "no input 'labels'."),
        ({"tokens": [1], "attention_mask": [1], "timeout": 1}, "model.run(inputs, timeout=...)"),
        ({"tokens": [1], 0: [1]}, "no input 0."),
        ({"tokens": [1], "scale": 1}, "Missing input 'attention_mask'."),
        ({}, "Missing inputs 'tokens', 'attention_mask'."),
        (np.ones(1), "mapping of names to values"),
    ],
)
async def test_wrong_names_list_the_models_inputs(model, inputs, words):
    with pytest.raises(aionn.BadDataError) as caught:
        await model.run(inputs)
    assert words in str(caught.value)
    assert "tokens: float32 (n,), attention_mask: float32 (n,), scale" in str(caught.value)


async def test_an_input_with_a_default_may_be_given_or_left_out(model):
    assert (await model(tokens=[5], attention_mask=[1]))["y"].tolist() == [8]
    assert (await model(tokens=[5], attention_mask=[1], scale=10))["y"].tolist() == [40]
    with pytest.raises(aionn.BadDataError, match="Leave it out to use its default"):
        await model(tokens=[5], attention_mask=[1], scale=None)


async def test_positions_fill_the_required_inputs_first(model):
    assert (await model([5], [1]))["y"].tolist() == [8]
    assert (await model([5], [1], 10))["y"].tolist() == [40]
    assert (await model([5], attention_mask=[2]))["y"].tolist() == [6]


async def test_wrong_positions(model):
    with pytest.raises(aionn.BadDataError, match="got 4, and the model takes 3"):
        await model([5], [1], 1, 1)
    with pytest.raises(aionn.BadDataError, match="'tokens' was given twice"):
        await model([5], tokens=[1])
    with pytest.raises(aionn.BadDataError, match=r"model\.run\(inputs\)"):
        await model({"tokens": [5], "attention_mask": [1]})


async def test_inputs_that_disagree_on_a_named_dimension_run_as_the_runtime_does(model):
    assert (await model([5, 6], [1]))["y"].tolist() == [8, 10]
    with pytest.raises(aionn.BadDataError, match=r"tokens float32 \(2,\), attention_mask float32 \(3,\)"):
        await model([5, 6], [1, 1, 1])


async def test_what_only_minilm_can_refuse_fails_that_call_alone(minilm_path):
    model = await aionn.load(minilm_path)

    async def embed(ids):
        ids = np.array([ids])
        out = await model(input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
        return out["last_hidden_state"]

    good = [101, 7592, 102]
    alone = await embed(good)
    too_long, beside, unknown_token = await asyncio.gather(
        embed([101] * 600), embed(good), embed([101, 10**6]), return_exceptions=True
    )
    await model.aclose()
    assert isinstance(too_long, aionn.BadDataError)
    assert "input_ids int64 (1, 600), attention_mask int64 (1, 600)" in str(too_long)
    assert isinstance(unknown_token, aionn.BadDataError)
    assert "input_ids int64 (1, 2)" in str(unknown_token)
    np.testing.assert_allclose(beside, alone, atol=1e-5)
