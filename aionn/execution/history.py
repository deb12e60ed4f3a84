"""`History`: what is known of how a model fares on its devices. It outlives an unload."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from aionn.execution.breaker import CircuitBreaker
from aionn.scheduling.costs import Costs


@dataclass(eq=False)
class History:
    """Each of the model's `Share`s has it as its owner.

    Attributes:
        breakers: By step, which is told by its device, its inputs and its outputs. So are `costs`.
        needs_calls_to_probe: The engine may not run the model by itself.
    """

    breakers: dict[Hashable, CircuitBreaker] = field(default_factory=dict)
    costs: dict[Hashable, Costs] = field(default_factory=lambda: defaultdict(Costs))
    needs_calls_to_probe: bool = False
