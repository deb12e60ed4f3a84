"""What following an axis through a graph finds out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class RowRule:
    """Whether calls may share a run, and how to join their inputs and split the outputs.

    Attributes:
        refusal: Why calls cannot share a run. None proves that they can.
        certain: False if the refusal only says that it cannot be told. The other fields are then a guess.
        inputs: The inputs to concatenate on axis 0. Any other must be equal in all the calls.
        output_axes: The axis of the rows in each output, or None if every call gets the whole output.
    """

    refusal: str | None = None
    certain: bool = True
    inputs: tuple[str, ...] = ()
    output_axes: Mapping[str, int | None] = field(default_factory=dict)


@dataclass(frozen=True)
class PadRule:
    """Whether inputs may be padded at the end to one length, and how to trim the outputs.

    Attributes:
        refusal: Why padding may change an answer. None proves that it does not.
        certain: False if the refusal only says that it cannot be told. The other fields are then a guess.
        input_axes: The axis to pad in each input. They all have the same length in a call.
        output_axes: The axes of each output to trim to the call's own length.
        masks: The proof needs each row of these inputs to have an element that differs from the fill.
        mask_values: For a mask that the model does arithmetic on, the value that this element must have.
    """

    refusal: str | None = None
    certain: bool = True
    input_axes: Mapping[str, int] = field(default_factory=dict)
    output_axes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    masks: tuple[str, ...] = ()
    mask_values: Mapping[str, float] = field(default_factory=dict)


class Refusal(Exception):
    """Ends a proof. Raised for a node, `reason` goes on from the node's name."""

    def __init__(self, reason: str, *, certain: bool = True) -> None:
        super().__init__(reason)
        self.reason = reason
        self.certain = certain
