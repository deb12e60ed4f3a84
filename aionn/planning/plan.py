"""`Plan`: a plan's data, with its summary and its picture."""

from __future__ import annotations

from dataclasses import dataclass

from aionn.planning.data import PlanData
from aionn.planning.picture import draw
from aionn.planning.text import describe


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(PlanData):
    """Which device runs which part of a model. Printing it gives a summary.

    Attributes:
        steps: In an order that they can run in.
        temporaries: The values that cross between them.
        dropped: How many nodes are in no step, because no output needs them.
    """

    def __str__(self) -> str:
        return describe(self)

    def to_svg(self) -> str:
        """A self-contained picture of the steps and of the temporaries between them."""
        return draw(self)

    def _repr_svg_(self) -> str:
        return self.to_svg()
