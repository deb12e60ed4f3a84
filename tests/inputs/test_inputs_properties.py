"""Conversions against exact arithmetic, called directly because thousands of cases are tried."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from aionn.inputs import check_value, read_value
from aionn.types.errors import BadDataError
from aionn.types.tensors import TensorSpec

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)

INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (2, 4, 8, 16, 32, 64)]
FLOATS = [np.dtype(name) for name in dir(ml_dtypes) if name.startswith(("float4", "float8", "bfloat"))]
FLOATS += [np.dtype(f"float{bits}") for bits in (16, 32, 64)]
EDGES = [sign * 2**power + step for sign in (1, -1) for power in range(66) for step in (-1, 0, 1)]
NUMBERS = st.sampled_from(EDGES) | st.sampled_from(EDGES).map(float) | st.floats() | st.booleans()
NUMERIC_ARRAYS = arrays.arrays(
    arrays.integer_dtypes() | arrays.unsigned_integer_dtypes() | arrays.floating_dtypes() | st.just(bool),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
)


def read(value, dtype):
    return read_value(TensorSpec("x", np.dtype(dtype), None), value)


def fits(number, dtype):
    info = ml_dtypes.iinfo(dtype)
    return math.isfinite(number) and number == int(number) and int(info.min) <= number <= int(info.max)


@seeded
@given(st.lists(NUMBERS, max_size=3) | NUMERIC_ARRAYS)
def test_integers_convert_exactly_when_they_fit(value):
    numbers = value if isinstance(value, list) else value.ravel().tolist()
    for dtype in INTEGERS:
        if all(fits(number, dtype) for number in numbers):
            result = read(value, dtype)
            assert (result.dtype, result.shape) == (dtype, np.shape(value))
            assert result.ravel().tolist() == numbers
        else:
            with pytest.raises(BadDataError):
                read(value, dtype)


@seeded
@given(NUMBERS | st.floats(-600, 600), st.booleans())
def test_floats_only_round(number, as_array):
    for dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        try:
            result = float(read(np.array(number) if as_array else number, dtype))
        except BadDataError:
            assert not max(float(info.min), -float(info.max)) <= number <= float(info.max)
            continue
        if math.isfinite(number):
            step = max(abs(number) * float(info.eps), float(info.smallest_subnormal))
            assert abs(Fraction(result) - Fraction(number)) <= step
        else:
            assert repr(result) == repr(number)


@seeded
@given(NUMERIC_ARRAYS, st.sampled_from([np.transpose, np.flip, np.asarray]))
def test_any_layout_becomes_canonical_and_is_left_unchanged(original, rearrange):
    value = np.asarray(rearrange(original))
    before = value.tobytes()
    result = read(value, value.dtype.newbyteorder("="))
    assert type(result) is np.ndarray
    assert (result.flags.c_contiguous, result.flags.aligned, result.dtype.isnative) == (True, True, True)
    np.testing.assert_array_equal(result, value)
    assert value.tobytes() == before
    assert read(result, result.dtype) is result


@seeded
@given(st.recursive(st.integers(0, 9), lambda rows: st.lists(rows, max_size=3), max_leaves=12))
def test_nested_lists_agree_with_numpy(rows):
    try:
        expected = np.array(rows, np.int32)
    except ValueError:
        with pytest.raises(BadDataError, match="rows differ in length"):
            read(rows, np.int32)
    else:
        np.testing.assert_array_equal(read(rows, np.int32), expected, strict=True)


@seeded
@given(st.lists(st.text()))
def test_text_survives_as_str_or_bytes(texts):
    assert read(texts, object).tolist() == texts
    assert read([text.encode() for text in texts], object).tolist() == texts


def test_the_first_check_reads_no_values_and_gives_the_cost():
    spec = TensorSpec("x", np.dtype("int64"), ("batch", 4))
    assert check_value(spec, np.zeros((9, 4), np.int64)) == 0
    assert check_value(spec, np.full((9, 4), np.nan)) == 36
    assert check_value(spec, [[None] * 4] * 100_000) == 400_000
    text = TensorSpec("x", np.dtype(object), None)
    for form in (list, np.array, lambda strings: [np.array(strings, object)]):
        assert check_value(text, form(["a", "b"])) == 2
        assert check_value(text, form(["a", "é" * 400_000])) == 4002
