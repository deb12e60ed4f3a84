"""Tests of values that go to another process and back, for any device that lives in one."""

import ml_dtypes
import numpy as np
import pytest

from tests.support import attempts, fails, models

X = np.array([1, 2, 3], np.float32)
TENSORS = {
    "float": np.array(1.5, np.float32),
    "float[n, 3]": np.empty((0, 3), np.float32),
    "bool[n]": np.broadcast_to(True, 3),
    "int64[n]": np.arange(2_000_000),
    "double[n, m]": np.arange(12.0).reshape(3, 4).T,
    "bfloat16[n]": np.arange(100_000).astype(ml_dtypes.bfloat16),
    "float8e4m3fn[n]": np.array([0.5, 4], ml_dtypes.float8_e4m3fn),
    "string[n]": np.array(["héllo", "", "x" * 300_000], object),
}


def nonzero():
    return models.parse("g (float[n] x) => (int64[1, k] y) { y = NonZero(x) }")


class Travellers:
    """A subclass names its `device`, and has a fixture `load` that loads a model there."""

    device: str

    @pytest.mark.parametrize("declared", TENSORS)
    async def test_a_tensor_comes_back_as_it_went_and_is_the_callers(self, load, declared):
        model = await load(models.parse(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}"))
        outputs = await model(TENSORS[declared])
        assert attempts(outputs.report) == [(0, self.device, "NO_ERROR")]
        np.testing.assert_array_equal(outputs["y"], TENSORS[declared], strict=True)
        assert outputs["y"].flags.carray

    @pytest.mark.parametrize("size", [3, 100_000])
    async def test_a_sequence_is_the_callers_for_good(self, load, size):
        text = "g (seq(float[n]) s, float[n] x) => (seq(float[n]) y) { y = SequenceInsert(s, x) }"
        model, x = await load(models.parse(text)), np.arange(size, dtype=np.float32)
        first, second = (await model([x], x + 1))["y"]
        await model([-x], -x)
        first += 1
        np.testing.assert_array_equal([first, second], [x + 1, x + 1])

    async def test_an_optional_may_be_left_out(self, load):
        model = await load(models.parse("g (optional(float[n]) x) => (bool y) { y = OptionalHasElement(x) }"))
        assert [(await model(*given))["y"].item() for given in ([X], [None], [])] == [True, False, False]

    async def test_maps_go_in_and_out(self, load):
        text = """g (map(string, float) x) => (seq(map(int64, float)) y) {
            row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x)
            y = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8]>(row)
        }"""
        model = await load(models.parse(text, domains=["ai.onnx.ml"]))
        assert (await model({"b": 2.0}))["y"] == [{7: 0, 8: 2}]

    async def test_a_callers_buffer_is_filled_from_its_start_or_reported_too_small(self, load):
        model = await load(nonzero())
        roomy, small = np.full((1, 5), 9), np.full((1, 2), 9)
        await model.run({"x": X}, {"y": roomy})
        with fails("OUTPUT_INSUFFICIENT_SIZE") as caught:
            await model.run({"x": X}, {"y": small})
        assert caught.value.shapes == {"y": (1, 3)}
        assert (roomy.tolist(), small.tolist()) == ([[0, 1, 2, 9, 9]], [[9, 9]])

    async def test_bad_data_keeps_its_code_message_and_cause(self, load):
        model = await load(models.parse("g (float[n] x, int64 i) => (float y) { y = Gather(x, i) }"))
        with fails("BAD_DATA", match="out of data bounds") as caught:
            await model(X, np.array(9))
        assert "InvalidArgument" in str(caught.value.__cause__)
