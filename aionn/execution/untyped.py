"""A step that reads values of unknown type. It is planned once a run has shown what they are."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from aionn.execution.context import StepContext, Values
from aionn.execution.fallback import Deferred
from aionn.types.errors import OpFailedError
from aionn.types.tensors import TensorSpec


def is_untyped(spec: TensorSpec) -> bool:
    return spec.dtype is None


@dataclass(eq=False)
class UntypedStep:
    _index: int
    _names: Sequence[str]
    _plan_for: Callable[[dict[str, TensorSpec]], Deferred]
    _plans: dict[tuple[TensorSpec, ...], Deferred] = field(default_factory=dict)

    async def run(
        self, context: StepContext, inputs: Values, targets: Mapping[str, Any], plan_inputs: Values
    ) -> Values:
        specs = tuple(_spec_of(name, inputs[name]) for name in self._names)
        if specs not in self._plans:
            self._plans.setdefault(specs, self._plan_for({spec.name: spec for spec in specs}))
        plan = await self._plans[specs].get(context)
        return await plan.run(context.within(context.label(self._index)), inputs, targets)


def _spec_of(name: str, value: Any) -> TensorSpec:
    if isinstance(value, np.ndarray):
        return TensorSpec(name, value.dtype, None)
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return TensorSpec(name, value[0].dtype, None, "sequence", _spec_of(name, value[0]))
    raise OpFailedError(
        f"the type of {name!r} cannot be told from the model, nor from its value {value!r:.60}. "
        "Declare it in the graph's value_info."
    )
