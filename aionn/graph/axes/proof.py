"""One attempt at a proof: the walks that it takes for one choice of followed axes, and what they find."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

from aionn.graph.axes.conditions import GREATEST, LEAST, InputAxis, MaskCheck, SizeCheck
from aionn.graph.axes.contents import Content
from aionn.graph.axes.outline import Outline
from aionn.graph.axes.rules import Refusal, Unrunnable
from aionn.graph.axes.sizes import EMPTY, FOLLOWED, Effort, Size, Symbols
from aionn.graph.axes.step import Subject
from aionn.graph.axes.values import Index, Region, Value
from aionn.graph.axes.walk import LOST, Fork, Walk

_MOST_WALKS = 32
_EFFORTS = [Effort(equated, inferred) for inferred in (False, True) for equated in (False, True)]


@dataclass(frozen=True)
class Claim:
    """What is to be proved.

    Attributes:
        followed: The followed axis of these inputs.
        rows: When padding is followed, the axes of the rows, which have one size.
        contents: When padding is followed, what the padded inputs hold.
        empty: Axes of size 0. No other axis of an input is.
    """

    subject: Subject
    followed: Mapping[str, int]
    rows: Mapping[str, int] = field(default_factory=dict)
    contents: Mapping[str, Mapping[Region, Content]] = field(default_factory=dict)
    empty: frozenset[InputAxis] = frozenset()


@dataclass
class Findings:
    """The claim is proved if there is no `refusal`.

    Attributes:
        output_axes: The followed axes of each output that the walks reached.
        walks: One for each way through the graph's branches.
    """

    effort: Effort
    refusal: Refusal | None = None
    output_axes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    walks: list[Walk] = field(default_factory=list)

    @property
    def sizes(self) -> tuple[SizeCheck, ...]:
        """What a call's shapes must meet."""
        return tuple(check for check in self._sums if not check.reads_values)

    @property
    def values(self) -> tuple[MaskCheck | SizeCheck, ...]:
        """What a call's numbers must meet."""
        masks = {check: None for walk in self.walks for check in walk.notes.masks}
        return (*masks, *(check for check in self._sums if check.reads_values))

    @property
    def _sums(self) -> dict[SizeCheck, None]:
        return {check: None for walk in self.walks for check in walk.notes.symbols.checks}


def prove(outline: Outline, claim: Claim, least: Effort) -> Findings:
    """Try with `least` effort, and with more while unknown sizes are in the way."""
    efforts = [
        effort
        for effort in _EFFORTS[_EFFORTS.index(least) :]
        if effort == least or not effort.equated or _can_equate(outline, claim)
    ]
    best = None
    for effort in efforts:
        found = _attempt(outline, claim, effort)
        if found.refusal is None or (found.refusal.certain and not effort.equated):
            return found
        # What only fails for equal sizes is not disproved.
        if best is None or best.refusal is None or found.refusal.progress > best.refusal.progress:
            best = found
        if not found.refusal.needs_sizes:
            break
    assert best is not None
    return best


def _attempt(outline: Outline, claim: Claim, effort: Effort) -> Findings:
    found = Findings(effort)
    try:
        _walk_all_ways(outline, claim, found)
        _read_outputs(outline, claim.subject, found)
    except Refusal as refusal:
        found.refusal, found.output_axes = refusal.with_traceback(None), {}
    except Exception as error:  # a model that cannot be followed must still load
        reason = f"{claim.subject.axis.capitalize()} could not be followed: {error!r}."
        found.refusal, found.output_axes = Refusal(reason, certain=False), {}
    else:
        found.refusal = next((walk.notes.doubt for walk in found.walks if walk.notes.doubt), None)
    return found


def _walk_all_ways(outline: Outline, claim: Claim, found: Findings) -> None:
    ways: list[dict[str, bool]] = [{}]
    for count, taken in enumerate(ways, 1):
        walk = Walk(outline, claim.subject, taken, found.effort.inferred)
        walk.values.update(_inputs(outline, claim, walk.notes.symbols, found.effort))
        try:
            walk.follow(outline.nodes)
        except Fork as fork:
            if len(ways) + 2 > _MOST_WALKS:
                reason = f"{fork.node.title} has branches that treat {claim.subject.axis} differently."
                raise Refusal(reason, certain=False) from None
            ways += [{**taken, fork.condition: value} for value in (True, False)]
        except Unrunnable:
            if count == len(ways) and not found.walks:
                raise
        else:
            found.walks.append(walk)


def _open_axes(outline: Outline, claim: Claim) -> dict[InputAxis, Hashable]:
    """The other input axes of varying size, each with a key that it shares with those that look alike."""
    return {
        InputAxis(name, axis): size or axis
        for name, spec in outline.graph.inputs.items()
        if spec.kind == "tensor" and spec.required
        for axis, size in enumerate(spec.shape or ())
        if not isinstance(size, int)
        and axis not in (claim.followed.get(name), claim.rows.get(name))
        and (name, axis) not in claim.empty
    }


def _can_equate(outline: Outline, claim: Claim) -> bool:
    keys = list(_open_axes(outline, claim).values())
    return len(set(keys)) < len(keys)


def _inputs(outline: Outline, claim: Claim, symbols: Symbols, effort: Effort) -> dict[str, Value]:
    sizes = dict.fromkeys(claim.empty, EMPTY)
    firsts: dict[Hashable, Size] = {}
    for axis, key in _open_axes(outline, claim).items():
        sizes[axis] = symbols.of_input(axis)
        if effort.equated:
            symbols.require_equal(firsts.setdefault(key, sizes[axis]), sizes[axis])
            sizes[axis] = firsts[key]
    sizes |= dict.fromkeys(map(InputAxis._make, claim.rows.items()), symbols.fresh())
    sizes |= dict.fromkeys(map(InputAxis._make, claim.followed.items()), FOLLOWED)
    values = {}
    for name, spec in outline.graph.inputs.items():
        shape = (
            Size(size) if isinstance(size, int) else sizes.get(InputAxis(name, axis)) or symbols.fresh()
            for axis, size in enumerate(spec.shape or ())
        )
        is_ranked = spec.kind == "tensor" and spec.shape is not None
        indices = []
        # An index that a call gives, such as each row's length, can be checked to stay within the row.
        if not claim.subject.is_padding and spec.required and spec.dtype in (np.int64, np.int32):
            low, high = (symbols.as_sum(symbols.of_input(InputAxis(name, end))) for end in (LEAST, GREATEST))
            indices.append(Index(low=low, high=high))
        values[name] = Value(
            tuple(shape) if is_ranked else None, claim.contents.get(name, {}), None, tuple(indices)
        )
    return values


def _read_outputs(outline: Outline, subject: Subject, found: Findings) -> None:
    for name in outline.graph.outputs:
        values = [walk.read(name) for walk in found.walks]
        axes = {
            _followed_axes(name, value, subject, len(outline.nodes)) for value in values if value is not LOST
        }
        if len(axes) > 1:
            raise Refusal(
                f"Where the output {name!r} has {subject.axis} depends on the branch that is taken."
            )
        if LOST not in values:
            found.output_axes[name] = axes.pop()


def _followed_axes(name: str, value: Value, subject: Subject, progress: int) -> tuple[int, ...]:
    refusal = None
    if value.counts:
        refusal = Refusal(value.spoiled or f"The output {name!r} depends on {subject.size}.")
    elif others := [axis for axis in value.followed_axes if value.sizes[axis] != FOLLOWED]:
        refusal = Refusal(
            f"Axis {others[0]} of the output {name!r} holds {subject.axis} but has another size.",
            advice=f"Export the model with an axis for {subject.axis} alone in that output.",
        )
    if refusal is not None:
        refusal.progress = progress
        raise refusal
    return value.followed_axes
