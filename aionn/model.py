"""A model that is ready to run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from aionn import loops
from aionn.execution.dispatch import Dispatcher
from aionn.execution.reusable import Burst, Execution
from aionn.inputs import name_arguments
from aionn.planning import Plan
from aionn.report import Outputs
from aionn.scheduling.queue import Priority
from aionn.tensors import TensorSpec


class CompiledModel:
    """A loaded model. Any number of tasks, on any number of event loops, may await it at once."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._loaded = dispatcher.loaded
        self._positions = [name for name, spec in self.inputs.items() if spec.required]

    @property
    def name(self) -> str:
        return self._loaded.graph.name

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return self._loaded.graph.inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return self._loaded.graph.outputs

    @property
    def plan(self) -> Plan:
        return self._loaded.plan

    def __repr__(self) -> str:
        return f"<CompiledModel {self.name}: {', '.join(self.inputs)} -> {', '.join(self.outputs)}>"

    async def __call__(self, /, *values: Any, **named: Any) -> Outputs:
        """The short form of `run`. Keywords are always input names."""
        if values:
            if not named and len(values) == 1 == len(self._positions) and type(values[0]) is not dict:
                named = {self._positions[0]: values[0]}
            else:
                named = name_arguments(self.inputs, values, named)
        return await self._dispatcher.run(named, None, self._dispatcher.defaults)

    async def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        priority: Priority | None = None,
        loop_timeout: float | None = None,
    ) -> Outputs:
        """Run the model once. Cancelling the await stops the work.

        `outputs` maps names to the caller's buffers; the engine allocates the others. Inputs and
        buffers are borrowed until the await ends. Times are seconds.
        """
        dispatcher = self._dispatcher
        return await dispatcher.run(inputs, outputs, dispatcher.options(timeout, priority, loop_timeout))

    def execution(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        priority: Priority | None = None,
        loop_timeout: float | None = None,
    ) -> Execution:
        """Bind the arguments of `run` now, to compute later and as often as needed."""
        dispatcher = self._dispatcher
        return Execution(dispatcher, inputs, outputs, dispatcher.options(timeout, priority, loop_timeout))

    def burst(self) -> Burst:
        """For many runs in a row: `async with model.burst() as burst: await burst.run(...)`."""
        return Burst(self._dispatcher)

    async def aclose(self) -> None:
        """Cancel this model's work and free its memory."""
        if not self._loaded.runtime.forked:
            await loops.wait_to_the_end(self._loaded.close("the model was closed"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
