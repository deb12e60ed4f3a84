"""Matching the names and positions of a call to a model's inputs and outputs."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from aionn.inputs.describe import show, show_type
from aionn.types.errors import BadDataError
from aionn.types.tensors import TensorSpec

_MOST_LISTED = 20
_OPTIONS_OF_RUN = ("timeout", "priority", "loop_timeout")


def nearest_hint(name: object, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" for the known name most like `name`, or "" when none is close."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    wanted = str(name).casefold()
    close = difflib.get_close_matches(wanted, by_folded, n=1)
    # "mask" is too short to score well against "attention_mask".
    close = close or [folded for folded in by_folded if len(wanted) > 2 and wanted in folded]
    return f" Did you mean {by_folded[close[0]]!r}?" if close else ""


def check_names(
    specs: Mapping[str, TensorSpec], given: object, *, kind: Literal["input", "output"] = "input"
) -> None:
    """Refuse names that the model lacks, and required inputs that are left out."""
    if type(given) is not dict and not isinstance(given, Mapping):
        table = " or a table," if kind == "input" else " or a list of names,"
        lazy = " Call .collect() on it first." if hasattr(type(given), "collect") else ""
        raise BadDataError(
            f"The {kind}s must be a mapping of names to values, such as a dict,{table} but got"
            f" {show_type(given)}.{lazy} {_listing(specs, kind)}"
        )
    for name in given:
        if name not in specs:
            hint = nearest_hint(name, (known for known in specs if known not in given))
            if name in _OPTIONS_OF_RUN and kind == "input":
                hint = f" That option goes to model.run(inputs, {name}=...)."
            raise BadDataError(f"The model has no {kind} {show(name)}.{hint} {_listing(specs, kind)}")
    if kind == "input" and len(given) < len(specs):
        missing = [repr(name) for name, spec in specs.items() if name not in given and spec.required]
        if missing:
            noun = "input" if len(missing) == 1 else "inputs"
            raise BadDataError(f"Missing {noun} {_join(missing)}. {_listing(specs, kind)}")


def check_chosen(specs: Mapping[str, TensorSpec], chosen: object) -> list[str]:
    """The names of some outputs, each once."""
    if (
        not isinstance(chosen, list | tuple)
        or not chosen
        or not all(isinstance(name, str) for name in chosen)
    ):
        raise BadDataError(
            f"Give a list of at least one name, not {show(chosen)}. {_listing(specs, 'output')}"
        )
    check_names(specs, once := dict.fromkeys(chosen), kind="output")
    if len(once) < len(chosen):
        raise BadDataError(f"An output is chosen twice in {show(chosen)}. Name each once.")
    return list(once)


def name_arguments(
    specs: Mapping[str, TensorSpec], values: tuple[Any, ...], named: dict[str, Any]
) -> dict[str, Any]:
    """Name the positional values of a call: the required inputs in order, and then the others."""
    if not values:
        return named
    if len(values) == 1 == len(specs) and not named and type(values[0]) is not dict:
        (only,) = specs
        return {only: values[0]}
    order = sorted(specs, key=lambda name: not specs[name].required)
    if len(values) == 1 and isinstance(values[0], Mapping) and not (order and _takes_dict(specs[order[0]])):
        raise BadDataError(
            "A dict was passed as the first input. To pass a dict of inputs by name, use"
            f" model.run(inputs) or model(**inputs). {_listing(specs, 'input')}"
        )
    if len(values) > len(order):
        raise BadDataError(
            f"Too many positional values: got {len(values)}, and the model takes {len(order)}."
            f" {_listing(specs, 'input')}"
        )
    inputs = dict(zip(order, values, strict=False))
    for name in named:
        if name in inputs:
            raise BadDataError(f"Input {name!r} was given twice, by position and by name.")
    inputs.update(named)
    return inputs


def _takes_dict(spec: TensorSpec) -> bool:
    if spec.kind == "optional" and spec.element is not None:
        return _takes_dict(spec.element)
    return spec.kind in ("map", "unknown")


def _listing(specs: Mapping[str, TensorSpec], kind: str) -> str:
    if not specs:
        return f"The model has no {kind}s."
    # Old exports list every weight as an input with a default, which would bury the real ones.
    ordered = sorted(specs.items(), key=lambda item: item[1].has_default)
    entries = [f"{name}: {spec}{' with a default' if spec.has_default else ''}" for name, spec in ordered]
    return f"The model's {kind}s are {_join(entries)}."


def _join(entries: list[str]) -> str:
    hidden = len(entries) - _MOST_LISTED
    return ", ".join(entries[:_MOST_LISTED]) + (f" and {hidden} more" if hidden > 0 else "")
