"""Ops that `onnx.reference` gets wrong, and that a model may need from it all the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from aionn.devices.reference.pools import average_pool, lp_pool, max_pool
from aionn.types.tensors import Array

_DOTTED_I_LANGUAGES = ("tr", "az")


def _optional(value: Any = None, **_: Any) -> list[Any]:
    return [value]


def _sequence_insert(sequence: list[Array], item: Array, position: Array | None = None) -> list[Any]:
    index = len(sequence) if position is None else position.item()
    if not -len(sequence) <= index <= len(sequence):
        raise IndexError(f"position {index} is out of range for a sequence of {len(sequence)}")
    return [[*sequence[:index], item, *sequence[index:]]]


def _string_normalizer(
    strings: Array,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> list[Array]:
    """Needs no installed locale. The original sets the process's locale, and strips accents."""
    if strings.ndim == 0 or strings.shape[:-1] not in ((), (1,)):
        raise ValueError(f"it takes the shape (C,) or (1, C), not {strings.shape}")
    dotted = locale[:2].lower() in _DOTTED_I_LANGUAGES
    lower = _case_changer(str.lower, {"I": "\u0131", "\u0130": "i"} if dotted else {"\u0130": "i"})
    upper = _case_changer(str.upper, {"i": "\u0130"} if dotted else {})
    change = {"NONE": str, "LOWER": lower, "UPPER": upper}[case_change_action]
    comparable = str if is_case_sensitive else lower
    stops = set(map(comparable, stopwords))
    kept = [change(word) for word in strings.flat if comparable(word) not in stops] or [""]
    return [np.array(kept, object).reshape(*strings.shape[:-1], -1)]


def _case_changer(change: Callable[[str], str], special: Mapping[str, str]) -> Callable[[str], str]:
    """One character for one, as a C locale does it."""

    def change_one(letter: str) -> str:
        changed = special.get(letter) or change(letter)
        return changed if len(changed) == 1 else letter

    return lambda word: "".join(map(change_one, word))


def _refuse_integer_zero(dividend: Array, divisor: Array) -> list[Array]:
    if divisor.dtype.kind in "iu" and not divisor.all():
        raise ZeroDivisionError("integer division by zero")
    return [dividend, divisor]


def _with_broadcast_mask(query: Array, key: Array, value: Array, *others: Any) -> list[Any]:
    mask, past_key, *_ = *others, None, None
    if mask is None or mask.shape[-1:] != (1,):
        return [query, key, value, *others]
    keys = key.shape[-2] + (0 if past_key is None else past_key.shape[-2])
    return [query, key, value, np.broadcast_to(mask, (*mask.shape[:-1], keys)), *others[1:]]


def _with_whole_indices(indices: Array, depth: Array, values: Array) -> list[Array]:
    return [indices.astype(np.int64), depth.astype(np.int64).reshape(()), values]


# By domain and op. Each takes the node's inputs, then its attributes by name.
REPLACEMENTS: Mapping[tuple[str, str], Callable[..., Sequence[Any]]] = {
    ("", "AveragePool"): average_pool,
    ("", "LpPool"): lp_pool,
    ("", "MaxPool"): max_pool,
    ("", "Optional"): _optional,
    ("", "SequenceInsert"): _sequence_insert,
    ("", "StringNormalizer"): _string_normalizer,
}

# These stand before an op, and refuse or convert inputs that it would answer with nonsense.
GUARDS: Mapping[str, Callable[..., list[Any]]] = {
    "Div": _refuse_integer_zero,
    "Mod": _refuse_integer_zero,
    "OneHot": _with_whole_indices,
}

# The same for one opset. Opset 24 pads a mask of length 1, and `onnx.reference` does that for 23 too.
OPSET_GUARDS: Mapping[tuple[str, int], Callable[..., list[Any]]] = {("Attention", 23): _with_broadcast_mask}

# The implementations for earlier opsets are wrong, and this one means the same in inference.
LEAST_OPSETS: Mapping[str, int] = {"BatchNormalization": 15}
