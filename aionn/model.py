"""The methods of `CompiledModel`, which `engine.py` completes with those that need its engine."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

from numpy import ndarray

from aionn.batching.settings import BatchingStatus
from aionn.concurrency import loops
from aionn.dispatch.executions import Burst, Execution
from aionn.dispatch.handle import ModelHandle
from aionn.dispatch.streaming import stream
from aionn.inputs import Table, is_table
from aionn.inputs.samples import valid_looking_inputs
from aionn.planning import Plan
from aionn.sequences.session import Session
from aionn.types.arguments import check_count
from aionn.types.codes import Priority
from aionn.types.errors import BadStateError
from aionn.types.outputs import Outputs
from aionn.types.precision import PrecisionStatus
from aionn.types.report import Measurement
from aionn.types.tensors import TensorSpec
from aionn.types.usage import Usage

_WARM_UP_RUNS = 3


class CallableModel:
    def __init__(self, handle: ModelHandle) -> None:
        self._handle = handle
        self._loaded = handle.model
        self._positions = [name for name, spec in self.inputs.items() if spec.required]

    @property
    def name(self) -> str:
        """What messages, logs and statistics call it."""
        return self._loaded.graph.name

    @property
    def metadata(self) -> Mapping[str, str]:
        """The file's `metadata_props`, read-only."""
        entries = self._loaded.graph._skeleton.metadata_props
        return MappingProxyType({_as_text(entry.key): _as_text(entry.value) for entry in entries})

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        """The type and shape of each input, in the model's order."""
        return self._loaded.graph.inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        """The type and shape of each output, in the model's order."""
        return self._loaded.graph.outputs

    @property
    def state(self) -> Mapping[str, str]:
        """The `state` that it was loaded with: inputs, and the outputs that feed them in a session."""
        layout = self._loaded.state
        return MappingProxyType({} if layout is None else layout.pairs)

    @property
    def plan(self) -> Plan:
        """Which device runs which nodes now. Print it to see why."""
        if not (plan := self._loaded.deployment.plan).steps:
            raise BadStateError(f"{self.name} has no plan before its first load. Await its warm_up().")
        return plan

    @property
    def loaded(self) -> bool:
        """Whether it holds its weights now. If not, its next call loads it."""
        return self._loaded.loader.is_loaded

    @property
    def batching(self) -> BatchingStatus:
        """Whether its calls share runs now, and if not, why."""
        verifier = self._loaded.verifier
        if verifier is not None:
            return verifier.status
        is_known = self._loaded.deployment.plan.steps
        return BatchingStatus(enabled=False, reason=None if is_known else f"{self.name} is not loaded yet.")

    @property
    def precision(self) -> PrecisionStatus:
        """Whether it runs in a lower precision, with the measured error, and why or why not."""
        return self._loaded.precision

    @property
    def weight_bytes(self) -> int:
        """The size of its weights in the precision that it runs in, which counts toward `model_budget`."""
        return self._loaded.weight_bytes

    def __repr__(self) -> str:
        return f"<CompiledModel {self.name}: {', '.join(self.inputs)} -> {', '.join(self.outputs)}>"

    async def __call__(self, /, *values: Any, **named: Any) -> Outputs:
        """The short form of `run`. Keywords are always input names."""
        if values:
            if (
                not named
                and len(values) == 1 == len(self._positions)
                and (type(values[0]) is ndarray or not (type(values[0]) is dict or is_table(values[0])))
            ):
                named = {self._positions[0]: values[0]}
            else:
                named = self._loaded.matcher.name_arguments(values, named)
        handle = self._handle
        return await handle.run_call(handle.new_call(named, None, handle.defaults))

    async def run(
        self,
        inputs: Mapping[str, Any] | Table,
        outputs: Mapping[str, Any] | Sequence[str] | None = None,
        *,
        timeout: float | None = None,
        priority: Priority | None = None,
        loop_timeout: float | None = None,
    ) -> Outputs:
        """Run the model once. Cancelling the await stops the work.

        `inputs` maps names to values, or is a pandas, Polars or Arrow table.
        `outputs` maps names to the caller's buffers; the engine allocates the others. A list of names
        in its place chooses the outputs to return, in that order. Inputs and buffers are borrowed until the
        await ends. Times are seconds.
        """
        handle = self._handle
        return await handle.run(inputs, outputs, handle.options(timeout, priority, loop_timeout))

    def execution(
        self,
        inputs: Mapping[str, Any] | Table,
        outputs: Mapping[str, Any] | Sequence[str] | None = None,
        *,
        timeout: float | None = None,
        priority: Priority | None = None,
        loop_timeout: float | None = None,
    ) -> Execution:
        """Bind the arguments of `run` now, to compute later and as often as needed."""
        handle = self._handle
        return Execution(handle, inputs, outputs, handle.options(timeout, priority, loop_timeout))

    def map(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        concurrency: int | None = None,
        timeout: float | None = None,
        priority: Priority | None = None,
        loop_timeout: float | None = None,
        return_errors: bool = False,
    ) -> AsyncGenerator[Any, None]:
        """`async for out in model.map(items)`: the outputs for each item, in order.

        An item is a mapping of inputs, a tuple of them, a table, or the one input. At most `concurrency`
        items are taken and not yet yielded. A failure is raised in its item's place, or with
        `return_errors` yielded there. The other arguments apply to each call.
        """
        if concurrency is None:
            model = self._loaded
            verifier, workers = (
                model.verifier,
                max(pool.workers for pool in model.deployment.pools or [model.runtime.cpu.pool]),
            )
            concurrency = (
                2 * workers * (verifier.settings.max_size if verifier and verifier.status.enabled else 2)
            )
            concurrency = max(1, min(concurrency, self._loaded.runtime.cpu.pool.max_pending))
        options = self._handle.options(timeout, priority, loop_timeout)
        return stream(
            self._handle, items, options, check_count("concurrency", concurrency, least=1), return_errors
        )

    async def warm_up(self, inputs: Mapping[str, Any] | Table | None = None) -> None:
        """Load the model and run it a few times, so that its first callers do not pay for cold caches.

        Without `inputs`, valid-looking ones are made up, which a model may refuse with `BAD_DATA`.
        """
        await self._load()
        if not self._loaded.deployment.takes_own_runs:
            return
        if inputs is None:
            making = self._loaded.runtime.background.call(lambda: valid_looking_inputs(self.inputs))
            inputs = await loops.result_of(making)
        for _ in range(_WARM_UP_RUNS):
            await self.run(inputs)

    async def measured(self) -> tuple[Measurement, ...]:
        """Wait until the candidate devices have been timed on this model, and tell how each plan fared.

        Calls need not wait for this: `plan` serves them meanwhile, and changes if a faster one is found.
        """
        self._loaded.check_usable()
        if not self._loaded.measured.done:
            await self._load()
        return await loops.result_of(self._loaded.measured)

    async def unload(self) -> None:
        """Free its weights, once the calls that have begun have ended. Its next call loads it again."""
        self._loaded.check_usable()
        if self._loaded.pins:
            raise BadStateError(
                f"{self.name} has allocated memory, or an open burst or session. Close those first."
            )
        await loops.result_of(self._loaded.loader.unload("it was asked for"))

    def stats(self) -> Usage:
        """This model's part of `Engine.stats`."""
        return self._loaded.usage()

    def session(self, initial: Mapping[str, Any] | None = None) -> Session:
        """For a model that was loaded with `state`: `async with model.session() as session:`.

        `initial` has the state to start from, by input name. What it lacks starts as zeros.
        """
        if (layout := self._loaded.state) is None:
            raise BadStateError(f"{self.name} has no state. Load it with state={{'INPUT': 'OUTPUT'}}.")
        return Session(self._handle, layout, initial)

    def burst(self) -> Burst:
        """For many runs in a row: `async with model.burst() as burst: await burst.run(...)`."""
        return Burst(self._handle)

    async def aclose(self) -> None:
        """Cancel this model's work and free its memory."""
        if not self._loaded.runtime.forked:
            await loops.wait_to_the_end(closing := self._loaded.close("the model was closed"))
            closing.result()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _load(self) -> None:
        self._loaded.check_usable()
        await loops.result_of(self._loaded.loader.load())


def _as_text(text: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return text.decode(errors="replace") if isinstance(text, bytes) else text
