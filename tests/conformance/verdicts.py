"""Judging a case's outputs."""

import enum

import ml_dtypes
import numpy as np

_UNSEEDED = {"Bernoulli", "RandomUniformLike"}
_ROUNDING_STEPS = 8


class Verdict(enum.Enum):
    PASS = "pass"  # Kind, dtype and shape are exact, and values within the case's own tolerance.
    ROUNDING = "rounding"  # Outside it, by no more than the last bits of the largest value (or of 1).
    RANDOM = "random"  # A valid draw, but not the one that the case recorded.
    REFUSED = "refused"
    ERROR = "error"
    WRONG = "wrong"
    CRASH = "crash"


def judge(case, outputs):
    if not _same_form(outputs, case.expected):
        return Verdict.WRONG
    if case.op_types & _UNSEEDED:
        # Never a pass: ten coin tosses match by luck too often.
        return Verdict.RANDOM if np.isin(outputs[0], (0, 1)).all() else Verdict.WRONG
    pairs = list(zip(_tensors(outputs), _tensors(case.expected), strict=True))
    if all(_close(actual, expected, case.rtol, case.atol) for actual, expected in pairs):
        return Verdict.PASS
    if case.op_types == {"Dropout"} and len(case.inputs) == 3:
        return Verdict.RANDOM if _is_a_dropout(*case.inputs.values(), *outputs) else Verdict.WRONG
    if all(_close(actual, expected, case.rtol, _rounding(expected)) for actual, expected in pairs):
        return Verdict.ROUNDING
    return Verdict.WRONG


def _same_form(actual, expected):
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(_same_form, actual, expected))
    if isinstance(expected, np.ndarray):
        return (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return actual == expected


def _tensors(value):
    if isinstance(value, list):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, np.ndarray) else []


def _is_float(array):
    return "float" in array.dtype.name or array.dtype.kind == "c"


def _close(actual, expected, rtol, atol):
    if not _is_float(expected):
        return np.array_equal(actual, expected)
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        return np.allclose(actual.astype(wide), expected.astype(wide), rtol, atol, equal_nan=True)


def _rounding(expected):
    # In 8 bits or fewer, one step is a different answer.
    if not _is_float(expected) or expected.itemsize == 1:
        return 0
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
    return _ROUNDING_STEPS * float(ml_dtypes.finfo(expected.dtype).eps) * largest


def _is_a_dropout(data, ratio, training, output, mask=None):
    kept = output != 0 if mask is None else mask
    scaled = np.allclose(output, data * kept / (1 - ratio), rtol=1e-5)
    return bool(training) and scaled and abs(kept.mean() - (1 - ratio)) < 0.3
