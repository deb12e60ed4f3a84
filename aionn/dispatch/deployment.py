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
from aionn.types.precision import Precision


@dataclass(frozen=True, eq=False, slots=True)
class Deployment:
    """It never changes. A model takes another in one assignment, and frees this one after its last call.

    Attributes:
        devices: By the name in each step, with the CPU for the steps that the engine interprets.
        pools: Those of `devices`, each once, in the order of the steps.
        can_fence: The plan has no dynamic temporary.
        runner: None while the model is not loaded.
        first: What runs the first step, if a device does.
        cpu_step: The only step, if the whole model is on `cpu`.
        inline: Runs the model on the calling thread, if its cost does not depend on its data.
        precision: What it computes in, if that is lower than the model's own.
        fell_back: Its devices could not prepare the model, so it is on the CPU.
    """

    plan: Plan
    programs: ProgramSet
    devices: Mapping[str, OpenDevice]
    pools: tuple[WorkerPool, ...] = ()
    can_fence: bool = True
    runner: WithFullFallback | None = None
    first: DeviceRunner | None = None
    cpu_step: ComputeStep | None = None
    inline: InlineRunner | None = None
    precision: Precision | None = None
    batcher: Batcher | None = None
    fell_back: bool = False

    @property
    def is_remote(self) -> bool:
        """Whether a device is in another process, which one call's input may kill."""
        return any(device.driver.remote for device in self.devices.values())

    @property
    def takes_own_runs(self) -> bool:
        """Whether the engine may start runs of its own on these devices."""
        return not any(device.driver._runs_only_for_callers for device in self.devices.values())

    @property
    def has_python_ops(self) -> bool:
        return any(step.kind == "custom" for plan in self.plan._with_bodies() for step in plan.steps)

    def emptied(self) -> Deployment:
        """What an unloaded model keeps: the description, and nothing that holds weights."""
        return replace(self, runner=None, first=None, cpu_step=None, inline=None, batcher=None)
