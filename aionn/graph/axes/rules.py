"""What following an axis through a graph finds out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from aionn.graph.axes.conditions import InputAxis, MaskCheck, RangeCheck, SizeCheck
from aionn.graph.axes.sizes import Effort


@dataclass(frozen=True)
class EmptyCache:
    """A decoder's rows also stay apart when all these `axes` have size 0, and the call meets `sizes`."""

    axes: frozenset[InputAxis]
    sizes: tuple[SizeCheck, ...]


@dataclass(frozen=True)
class RowRule:
    """Whether calls may share a run, and how to join their inputs and split the outputs.

    Attributes:
        refusal: Why calls cannot share a run. None proves that they can.
        certain: False if the refusal only says that it cannot be told. The other fields are then a guess.
        input_axes: The axis to join each of these inputs on. Any other must be equal in all the calls.
        output_axes: The axis of the rows in each output, or None if every call gets the whole output.
        sizes: What a call's shapes must meet.
        values: What a call's numbers must meet.
        advice: What the user can do about a certain refusal, if there is something particular.
        empty_cache: The one case in which a joined input may be empty.
        effort: How much the proof had to know about sizes.
    """

    refusal: str | None = None
    certain: bool = True
    input_axes: Mapping[str, int] = field(default_factory=dict)
    output_axes: Mapping[str, int | None] = field(default_factory=dict)
    sizes: tuple[SizeCheck, ...] = ()
    values: tuple[MaskCheck | SizeCheck, ...] = ()
    advice: str | None = None
    empty_cache: EmptyCache | None = None
    effort: Effort = field(default=Effort(), compare=False)


@dataclass(frozen=True)
class PadRule:
    """Whether inputs may be padded at the end to one length, and how to trim the outputs.

    Attributes:
        refusal: Why padding may change an answer. None proves that it does not.
        certain: False if the refusal only says that it cannot be told. The other fields are then a guess.
        input_axes: The axis to pad in each input. They all have the same length in a call.
        output_axes: The axes of each output to trim to the call's own length.
        fills: The value to pad each input with.
        checks: What a call must meet to be padded.
        advice: What the user can do about the refusal, if there is something particular.
    """

    refusal: str | None = None
    certain: bool = True
    input_axes: Mapping[str, int] = field(default_factory=dict)
    output_axes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    fills: Mapping[str, Any] = field(default_factory=dict)
    checks: tuple[MaskCheck | RangeCheck | SizeCheck, ...] = ()
    advice: str | None = None


class Refusal(Exception):
    """Why a proof fails. Raised for a node, `reason` goes on from the node's name.

    Attributes:
        certain: It is disproved, and not merely unproved.
        needs_sizes: Knowing more about the sizes of other axes may settle it.
        needs_mask: Assuming more about the mask may settle it.
        lines_up: The followed axis meets these, so following them as well may settle it.
        progress: How many nodes had passed.
    """

    def __init__(
        self,
        reason: str,
        *,
        certain: bool = True,
        advice: str | None = None,
        needs_sizes: bool = False,
        needs_mask: bool = False,
        lines_up: tuple[InputAxis, ...] = (),
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.certain = certain and not needs_sizes
        self.advice = advice
        self.needs_sizes = needs_sizes
        self.needs_mask = needs_mask
        self.lines_up = lines_up
        self.progress = 0


class Unrunnable(Refusal):
    """A node fails whatever the followed size is, so a branch that holds it gives no answer to change."""

    def __init__(self) -> None:
        super().__init__("has an input of the wrong rank", certain=False)
