"""What callers may pass for a tensor, and what is refused."""

import array
import collections
import datetime
import enum
from decimal import Decimal
from fractions import Fraction

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from tests.support.echo import echo, refusal


class OnlyArray:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


class OnlyDlpack:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


class BrokenArray:
    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("detach it first")


class BrokenDlpack:
    def __dlpack__(self, **options):
        raise BufferError("it is on another device")


class Colour(str, enum.Enum):  # noqa: UP042 (str() of this kind of enum gives the name)
    RED = "red"


def misaligned(values):
    shifted = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype)
    shifted[:] = values
    return shifted


BIG = 2**53 + 1  # The first integer that float64 rounds.
GRID = np.arange(6, dtype=np.float32).reshape(2, 3)

CONVERTED = {
    "float64": (np.array([0.1, 1e-60, np.inf, np.nan]), "float32", [0.1, 0, np.inf, np.nan]),
    "int32": (np.array([-1, 2], np.int32), "int64", [-1, 2]),
    "bool": (np.array([True, False]), "int64", [1, 0]),
    "python int": (3, "float32", 3),
    "python float": (2.0, "int64", 2),
    "python bool": (True, "bool", True),
    "python str": ("héllo", object, "héllo"),
    "numpy scalar": (np.float16(1.5), "float32", 1.5),
    "int64 that fits": (np.array([-(2**31), 2**31 - 1]), "int32", [-(2**31), 2**31 - 1]),
    "whole floats": ([[1.0, -2.0]], "int64", [[1, -2]]),
    "zero and one to bool": ([0, 1.0], "bool", [False, True]),
    "largest uint64": ([2**64 - 1, 0], "uint64", [2**64 - 1, 0]),
    "huge int to float": ([10**30], "float32", [1e30]),
    "big int beside a float": ([BIG, 1.0], "int64", [BIG, 1]),
    "numpy integers of both signs": ([np.uint64(BIG), np.int64(-1)], "int64", [BIG, -1]),
    "rows of different types": ([np.array([BIG]), np.array([1.0]), (2,)], "int64", [[BIG], [1], [2]]),
    "decimal and fraction": ([Decimal("1.5"), Fraction(1, 4)], "float32", [1.5, 0.25]),
    "bfloat16": (np.array([1.5], ml_dtypes.bfloat16), "float32", [1.5]),
    "big-endian": (GRID.astype(">f4"), "float32", GRID),
    "big-endian integers": (np.array([1, 258], ">i8"), "int32", [1, 258]),
    "bytes": (["é".encode(), bytearray(b"b")], object, ["é", "b"]),
    "bytes array": (np.array(["é".encode()]), object, ["é"]),
    "bytes among objects": (np.array(["a", b"b"], object), object, ["a", "b"]),
    "trailing NUL": (["a\0", b"b\0"], object, ["a\0", "b\0"]),
    "unicode array": (np.array([["a", "bc"]], ">U2"), object, [["a", "bc"]]),
    "StringDType": (np.array(["a\0", "é"], np.dtypes.StringDType()), object, ["a\0", "é"]),
    "str subclasses": ([Colour.RED, np.str_("a")], object, ["red", "a"]),
    "tuples": (((1, 2), (3, 4)), "float32", [[1, 2], [3, 4]]),
    "range and deque": (collections.deque([range(2), range(2, 4)]), "int32", [[0, 1], [2, 3]]),
    "buffer": (array.array("h", [1, 2]), "int64", [1, 2]),
    "object array": (np.array([BIG, 2.0], object), "int64", [BIG, 2]),
    "DataFrame": (pd.DataFrame(GRID), "float32", GRID),
    "mixed DataFrame": (pd.DataFrame({"a": [BIG], "b": [2.0], "c": [True]}), "int64", [[BIG, 2, 1]]),
    "text DataFrame": (pd.DataFrame({"a": ["x"], "b": pd.Categorical(["y"])}), object, [["x", "y"]]),
    "Series": (pd.Series([1.5, np.nan]), "float32", [1.5, np.nan]),
    "nullable Series": (pd.Series([BIG], dtype="Int64"), "int64", [BIG]),
    "__array__": (OnlyArray(GRID), "float64", GRID),
    "__dlpack__": (OnlyDlpack(GRID), "float64", GRID),
    "list of array-likes": ([OnlyArray(GRID[0]), OnlyDlpack(GRID[1])], "float32", GRID),
    "matrix": (GRID.view(np.matrix), "float32", GRID),
    "nothing masked": (np.ma.array(GRID, mask=False), "float32", GRID),
    "strided": (GRID[::-1, ::2], "float32", [[3, 5], [0, 2]]),
    "Fortran order": (np.asfortranarray(GRID), "float32", GRID),
    "broadcast": (np.broadcast_to(np.float32(7), (2,)), "float32", [7, 7]),
    "read-only": (np.frombuffer(GRID.tobytes(), np.float32), "float32", GRID.ravel()),
    "misaligned": (misaligned(GRID[1]), "float32", GRID[1]),
    "0-d": (np.array(2.5), "float32", 2.5),
    "empty": (np.empty((0, 3)), "int64", np.empty((0, 3))),
    "empty rows": ([[], []], object, np.empty((2, 0))),
}

REFUSED = {
    "int64 too large": (np.array([1, 2**31]), "int32", "2147483648, outside the range of int32"),
    "uint64 too large": (np.array([2**63], np.uint64), "int64", "9223372036854775808, outside"),
    "negative to unsigned": ([-1], "uint64", "-1, outside the range of uint64"),
    "float just past int64": (np.array([2.0**63]), "int64", "outside the range"),
    "huge int": ([10**5000], "int64", "an integer of 16610 bits"),
    "huge int to float": ([10**400], "float64", "float64 cannot represent"),
    "huge decimal": ([Decimal("1e999")], "float64", "float64 cannot represent"),
    "fraction": ([[1.7, 2.2]], "int64", "1.7, which is not a whole number"),
    "fraction beside an int": ([1, 2.5], "int64", "2.5, which is not a whole number"),
    "NaN to int": (np.array([np.nan]), "int32", "nan, which is not a whole number"),
    "inf to int": ([1, np.inf], "int32", "inf, which is not a whole number"),
    "two to bool": ([2], "bool", "2, outside the range of bool"),
    "overflow to inf": (np.array([1e39]), "float32", "1e+39, which float32 cannot represent"),
    "int overflows float16": ([70000], "float16", "float16 cannot represent"),
    "complex array": (np.array([1j]), "float32", "imaginary part"),
    "complex item": ([1.0, 2j], "float32", "imaginary part"),
    "numeric string": (["1.5"], "float32", "'1.5', which is a str and not a number"),
    "late numeric string": ([1, "2"], "int64", "'2', which is a str and not a number"),
    "string array": (np.array(["1"]), "int64", "strings, not numbers"),
    "bytes for numbers": (b"\1\2", "uint8", "np.frombuffer"),
    "number for a string": (["a", 1], object, "1, which is an int and not a string"),
    "number array for strings": (np.array([1.0]), object, "float64, not strings"),
    "not UTF-8": ([b"\xff"], object, "not UTF-8"),
    "lone surrogate": (np.array(["\ud800"], object), object, "lone surrogate"),
    "datetime array": (np.array(["2020-01-01"], "M8[ns]"), "int64", "datetime64[ns]"),
    "timedelta item": ([np.timedelta64(1, "ns")], "int64", "not a number"),
    "date": ([datetime.date(2020, 1, 1)], "float32", "a date and not a number"),
    "datetime column": (pd.DataFrame({"a": [1], "b": [pd.Timestamp(0)]}), "int64", "datetime64"),
    "records": (np.zeros(1, "f4,f4"), "float32", "not plain numbers"),
    "None": (None, "float32", "is None"),
    "None inside": ([1.0, None], "float32", "missing entry (None)"),
    "None for a row": ([[1.0], None], "float32", "missing entry (None)"),
    "None among strings": (np.array(["a", None], object), object, "missing entry (None)"),
    "missing StringDType": (np.array([None], np.dtypes.StringDType(na_object=None)), object, "missing"),
    "masked": (np.ma.array([1.0, 2.0], mask=[0, 1]), "float64", "missing entry (masked)"),
    "masked row": ([np.ma.array([1.0], mask=[1])], "float64", "missing entry (masked)"),
    "masked item": ([1.0, np.ma.masked], "float64", "missing entry (masked)"),
    "pd.NA item": ([1.0, pd.NA], "float32", "missing entry"),
    "nullable Series": (pd.Series([1, None], dtype="Int64"), "float32", "missing entry"),
    "nullable DataFrame": (pd.DataFrame({"a": [1, None]}, dtype="Float64"), "int64", "missing entry"),
    "missing text": (pd.Series(["a", None]), object, "missing entry"),
    "ragged": ([[1, 2], [3]], "int64", "rows differ in length (2 and 1)"),
    "ragged far down": ([[1, 2]] * 20_000 + [[3]], "int64", "rows differ in length (2 and 1)"),
    "ragged arrays": ([np.ones(2), np.ones(3)], "float32", "rows differ in length (2 and 3)"),
    "scalar for a row": ([[1], 2], "int64", "rows differ in length"),
    "row for a scalar": ([1, [2]], "int64", "rows differ in length"),
    "string for a row": ([["a", "b"], "cd"], object, "rows differ in length"),
    "set": ({1, 2}, "int64", "no order"),
    "generator": ((n for n in range(2)), "int64", "list()"),
    "dict": ({0: 1}, "int64", "is a dict"),
    "list of dicts": ([{0: 1}], "int64", "a dict and not a number"),
    "sparse": (scipy.sparse.csr_matrix(GRID), "float32", ".toarray()"),
    "broken __array__": (BrokenArray(), "float32", "RuntimeError: detach it first"),
    "broken __dlpack__": (BrokenDlpack(), "float32", "BufferError: it is on another device"),
}


@pytest.mark.parametrize(("value", "dtype", "expected"), CONVERTED.values(), ids=CONVERTED)
async def test_converts(value, dtype, expected):
    np.testing.assert_array_equal(await echo(value, dtype), np.array(expected, dtype), strict=True)


@pytest.mark.parametrize(("value", "dtype", "words"), REFUSED.values(), ids=REFUSED)
async def test_refuses(value, dtype, words):
    assert words in await refusal(value, dtype)


@pytest.mark.parametrize(
    ("value", "shape", "words"),
    [
        (
            np.ones(384),
            ["batch", 384],
            "has shape (384,); the model wants float32 (batch, 384). Add the batch",
        ),
        ([1.0] * 384, ["batch", 384], "Add the batch axis"),
        (OnlyArray(np.ones(384)), ["batch", 384], "Add the batch axis"),
        (np.ones((2, 5)), ["batch", 5, 1], "Add a last axis"),
        (np.ones((1, 2, 384)), ["batch", 384], "Drop the first axis"),
        (np.ones((2, 383), np.float32), ["batch", 384], "has shape (2, 383)"),
    ],
)
async def test_wrong_shape_says_what_to_do(value, shape, words):
    assert words in await refusal(value, "float32", shape)


async def test_list_that_contains_itself_is_refused():
    endless = []
    endless.append(endless)
    assert "nested more than" in await refusal(endless, "float32")


async def test_large_values_convert_in_order_and_are_checked_to_the_end():
    large = np.arange(3 * 70_001, dtype=np.float64).reshape(70_001, 3).T
    for value in (large, large.tolist(), large.T.tolist(), large.astype(object)):
        np.testing.assert_array_equal(await echo(value, "int32"), np.array(value, np.int32), strict=True)
    large[-1, -1] = 0.5
    for value in (large, large.tolist()):
        assert "0.5" in await refusal(value, "int32")
