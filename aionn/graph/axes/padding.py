"""Whether inputs of different lengths may be padded to one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from aionn.graph.axes.bounds import largest_safe_input
from aionn.graph.axes.conditions import InputAxis, Kept, MaskCheck, RangeCheck, SizeCheck
from aionn.graph.axes.contents import ANYTHING, NOT_NEGATIVE, ORDINARY, Content, join, spanning
from aionn.graph.axes.guess import guess_padded_axes, length_labels
from aionn.graph.axes.outline import Outline
from aionn.graph.axes.proof import Claim, Findings, prove
from aionn.graph.axes.rules import PadRule, Refusal, RowRule
from aionn.graph.axes.step import PADDING
from aionn.graph.axes.values import Region, Zone
from aionn.types.tensors import TensorSpec

_MOST_MASKS = 3
# A call with larger numbers is not padded, because a few products of them may outweigh any mask.
_LARGEST_FLOAT = 1e6
_LARGEST_INTEGER = 2**31


@dataclass(frozen=True)
class Attempt:
    """A choice of what to pad with what, the assumption about the mask that got furthest, and how far."""

    axes: Mapping[str, int]
    fills: Mapping[str, Any]
    mask: MaskCheck | None
    found: Findings
    empty: frozenset[InputAxis]

    @property
    def progress(self) -> float:
        return np.inf if self.found.refusal is None else self.found.refusal.progress

    @property
    def pad(self) -> dict[str, Any]:
        """The fills as a user would write them."""
        return {name: np.asarray(fill).item() for name, fill in self.fills.items()}


def follow_padding(outline: Outline, rows: RowRule, fills: Mapping[str, Any]) -> PadRule:
    """Prove that padding the inputs in `fills` with those values, then trimming, changes no answer. Blocks.

    The proof is for lengths of at least 1. By naming the fills, the user vouches that the model's mask is
    large beside its scores, where `bounds` cannot show that.
    """
    if rows.refusal is not None and rows.certain:
        return PadRule(rows.refusal, advice=rows.advice)
    try:
        axes = _input_axes(outline, rows, fills)
    except Refusal as refusal:
        return PadRule(refusal.reason, advice=refusal.advice)
    names = list(dict.fromkeys([*named_masks(axes), *axes]))[:_MOST_MASKS]
    attempts: list[Attempt] = []
    for empty in cache_cases(rows, axes):
        for name in [None, *names]:
            attempts.append(attempt_padding(outline, rows, axes, fills, name, empty))
            if (failure := attempts[-1].found.refusal) is None or not failure.needs_mask:
                break
        if failure is None:
            break
    return rule_of(outline, rows, max(attempts, key=lambda attempt: attempt.progress), vouched=True)


def cache_cases(rows: RowRule, padded: Iterable[str]) -> Iterator[frozenset[InputAxis]]:
    """Which axes to take as empty: first none, and then those of a decoder's cache, as for a prompt."""
    yield frozenset()
    if (cache := rows.empty_cache) is not None and {name for name, _ in cache.axes}.isdisjoint(padded):
        yield cache.axes


def attempt_padding(
    outline: Outline,
    rows: RowRule,
    axes: Mapping[str, int],
    fills: Mapping[str, Any],
    mask: str | None,
    empty: frozenset[InputAxis],
) -> Attempt:
    """Assume as little of the input `mask` as will do."""
    specs = outline.graph.inputs
    padding = {name: _fill_content(specs[name], fill) for name, fill in fills.items()}
    checks: list[MaskCheck | None] = []
    if mask is not None:
        checks += _mask_checks(specs[mask], rows, axes[mask], padding[mask], len(axes) > 1)
    attempts = []
    for check in checks or [None]:
        contents = {
            name: _contents(specs[name], padding[name], check if name == mask else None) for name in axes
        }
        subject = PADDING._replace(kept=check and check.kept)
        found = prove(outline, Claim(subject, axes, rows.input_axes, contents, empty), rows.effort)
        attempts.append(Attempt(axes, fills, check, found, empty))
        if found.refusal is None or not found.refusal.needs_mask:
            break
    # Of those that get equally far, the last assumes most, so its refusal is the one that stands.
    return max(reversed(attempts), key=lambda attempt: attempt.progress)


def rule_of(outline: Outline, rows: RowRule, attempt: Attempt, *, vouched: bool) -> PadRule:
    found, refusal = attempt.found, attempt.found.refusal
    if refusal is not None and refusal.certain:
        return PadRule(refusal.reason, advice=refusal.advice)
    output_axes = dict(found.output_axes)
    try:
        for name in outline.graph.outputs.keys() - output_axes.keys():
            output_axes[name] = guess_padded_axes(outline, rows, attempt.axes, name)
    except Refusal as unknown:
        return PadRule(f"{refusal and refusal.reason} {unknown.reason}", advice=unknown.advice)
    masks = [attempt.mask] if attempt.mask is not None else []
    if refusal is not None and not masks:
        masks = [
            MaskCheck(n, attempt.axes[n], Kept.SOME, attempt.fills[n], None)
            for n in named_masks(attempt.axes)
        ]
    reason = rows.refusal if refusal is None else refusal.reason
    rule = PadRule(reason, reason is None, attempt.axes, output_axes, attempt.fills)
    limit, weak = largest_safe_input(outline, found.walks, [mask.name for mask in masks], _LARGEST_FLOAT)
    if weak is not None and not vouched and reason is None:
        reason = f"{weak.title} has the padding masked with a number that its input may outweigh."
        return PadRule(
            reason,
            advice=f"If the model is known to work on padded batches, pass Batching(pad={attempt.pad}).",
        )
    ranges = _ranges(outline, attempt.fills, limit)
    empty = [SizeCheck(((-1, (axis,)),)) for axis in sorted(attempt.empty)]
    return replace(rule, checks=(*empty, *masks, *found.values, *found.sizes, *ranges))


def named_masks(names: Iterable[str]) -> list[str]:
    return [name for name in names if "mask" in name.lower()]


def length_axis(spec: TensorSpec, rows: RowRule) -> int | None:
    """The axis to pad: the first of varying size, besides that of the rows."""
    sizes = enumerate(spec.shape or ())
    return next(
        (at for at, size in sizes if at != rows.input_axes[spec.name] and not isinstance(size, int)), None
    )


def _input_axes(outline: Outline, rows: RowRule, fills: Mapping[str, Any]) -> dict[str, int]:
    specs, axes = outline.graph.inputs, {}
    for name in fills:
        advice = f"Leave {name!r} out of pad."
        if name not in rows.input_axes:
            raise Refusal(
                f"The input {name!r} is shared by the calls in a batch, so it cannot be padded.",
                advice=advice,
            )
        if (axis := length_axis(specs[name], rows)) is None:
            raise Refusal(
                f"The input {name!r} has no axis of varying size to pad, besides its rows.", advice=advice
            )
        axes[name] = axis
    labels = length_labels(outline.graph, rows, axes)
    for name, spec in specs.items():
        found = [at for at, size in enumerate(spec.shape or ()) if size in labels and at != axes.get(name)]
        if found and spec.kind == "tensor" and name in axes:
            raise Refusal(f"The input {name!r} has the length on two axes, and only one can be padded.")
        if found and spec.kind == "tensor":
            raise Refusal(
                f"The input {name!r} has the same length as the padded inputs.", advice="Add it to them."
            )
    return axes


def _fill_content(spec: TensorSpec, fill: Any) -> Content:
    if spec.dtype is None or spec.dtype.kind not in "biuf":
        return ANYTHING
    return spanning([spec.dtype.type(fill)])


def _mask_checks(
    spec: TensorSpec, rows: RowRule, axis: int, fill: Content, has_company: bool
) -> Iterator[MaskCheck]:
    """The assumptions to try, the weaker first. `has_company` says that other inputs are padded too."""
    others = [
        size for at, size in enumerate(spec.shape or ()) if at not in (rows.input_axes[spec.name], axis)
    ]
    if spec.dtype is None or fill.value is None or any(size != 1 for size in others):
        return
    keeps: list[float | None] = [None] if spec.dtype.kind in "iu" else []
    if fill.value in (0, 1) or fill.is_hugely_negative:
        keeps.append(float(fill.value == 0))
    yield from (MaskCheck(spec.name, axis, Kept.SOME, fill.value, value) for value in keeps)
    # Only of a real mask can it be asked that it be all ones. No call would meet that with its data.
    if keeps and (spec.dtype.kind == "b" or named_masks([spec.name]) or (has_company and None in keeps)):
        yield MaskCheck(spec.name, axis, Kept.ALL, fill.value, keeps[-1])


def _is_natural(spec: TensorSpec, fill: float) -> bool:
    """Whether a padded input is taken to have no negative number, as ids and masks have not."""
    return spec.dtype is not None and spec.dtype.kind in "biu" and fill >= 0


def _contents(spec: TensorSpec, padding: Content, mask: MaskCheck | None) -> dict[Region, Content]:
    real = kept = NOT_NEGATIVE if _is_natural(spec, padding.low) else ORDINARY
    if not padding.is_ordinary and spec.dtype is not None and spec.dtype.kind == "f":
        real = kept = join([real, padding])  # real data may be as extreme as its fill
    if mask is not None:
        kept = real._replace(unlike=mask.hides) if mask.keeps is None else spanning([mask.keeps])
        real = kept if mask.kept is Kept.ALL else real
    return {(Zone.REAL,): real, (Zone.KEPT,): kept, (Zone.PADDING,): padding}


def _ranges(
    outline: Outline, fills: Mapping[str, Any], limits: Mapping[str | None, float]
) -> Iterator[RangeCheck]:
    """`limits` has one for some inputs by name, and under None that of the other floats."""
    for name, spec in outline.graph.inputs.items():
        if spec.kind != "tensor" or spec.dtype is None or spec.dtype.kind in "bOc":
            continue
        is_whole = spec.dtype.kind in "iu"
        limit = limits.get(name, _LARGEST_INTEGER if is_whole else limits[None])
        fill = float(fills.get(name, 0))
        low = 0 if name in fills and _is_natural(spec, fill) else min(-limit, fill)
        yield RangeCheck(name, low, max(limit, fill))
