"""`Deployment`: a model's plan with all that runs it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from aionn.batching.batcher import Batcher
from aionn.execution.fallback import WithFullFallback
from aionn.execution.inline import InlineRunner
from aionn.execution.programs import ProgramSet
from aionn.execution.runner import DeviceRunner
from aionn.execution.runtime import OpenDevice
from aionn.execution.steps import ComputeStep
from aionn.planning import Plan
from aionn.scheduling.pool import WorkerPool


@dataclass(frozen=True, eq=False, kw_only=True, slots=True)
class Deployment:
    """It never changes. A model takes another in one assignment, and frees this one after its last call.

    Attributes:
        devices: By the name in each step, with the CPU for the steps that the engine interprets.
        pools: Those of `devices`, each once, in the order of the steps.
        first: What runs the first step, if a device does.
        cpu_step: The only step, if the whole model is on `cpu`.
        inline: Runs the model on the calling thread, if its cost does not depend on its data.
        can_fence: The plan has no dynamic temporary.
        takes_own_runs: The engine may start runs of its own on these devices.
    """

    plan: Plan
    devices: Mapping[str, OpenDevice]
    pools: tuple[WorkerPool, ...]
    programs: ProgramSet
    can_fence: bool
    takes_own_runs: bool
    runner: WithFullFallback | None
    first: DeviceRunner | None
    cpu_step: ComputeStep | None
    inline: InlineRunner | None
    batcher: Batcher | None

    def emptied(self) -> Deployment:
        """What a closed model keeps: the description, and nothing that holds weights."""
        return replace(self, runner=None, first=None, cpu_step=None, inline=None, batcher=None)
