"""From a plan to the runners of its steps. It blocks."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from aionn.devices.contract import Program
from aionn.execution.compound import CompoundPlan, SimplePlan, StepRunner, staying_on_device
from aionn.execution.control import Body, ControlStep
from aionn.execution.custom import AsyncOpRunner, CustomNode
from aionn.execution.runner import DeviceRunner
from aionn.execution.runtime import OpenDevice
from aionn.execution.sizing import Sizer
from aionn.execution.steps import ComputeStep
from aionn.execution.untyped import UntypedStep, is_untyped
from aionn.graph import Graph
from aionn.planning import Plan, Step
from aionn.types.errors import AionnError, BadDataError, as_aionn_error

if TYPE_CHECKING:
    from aionn.graph import Analysis
    from aionn.loading.plan_builder import PlanBuilder

Prepared = SimplePlan | CompoundPlan
Ranked = Sequence[tuple[OpenDevice, int]]
"""Devices with their ranks. Of those that support a node, the lowest rank wins, and then the fastest."""


class StepBuilder:
    def __init__(
        self,
        builder: PlanBuilder,
        analysis: Analysis,
        plan: Plan,
        devices: Ranked,
        whole_model: bool,
        programs: list[Program],
    ) -> None:
        self._builder = builder
        self._runtime = builder.runtime
        self._analysis = analysis
        self._plan = plan
        self._devices = devices
        self._by_name = {device.name: device for device, _ in devices}
        self._whole_model = whole_model and plan.simple
        self._programs = programs
        self._left_on_cpu: dict[int, tuple[tuple[str, str], ...]] = {}

    def build(self, cpu_refusal: AionnError | None) -> Prepared:
        analysis, plan, graph = self._analysis, self._plan, self._analysis.graph
        if plan.simple and (simple := self._with_original_graph(cpu_refusal)) is not None:
            return simple
        steps = [step for step in plan.steps if step.nodes]
        runners: list[StepRunner] = []
        for index, step in enumerate(steps):
            if step.kind == "interpreted":
                steps[index], runner = self._interpreted(index, step)
                runners.append(runner)
            else:
                runners.append(
                    self._custom(index, step) if step.kind == "custom" else self._piece(index, step)
                )
        defaults = [name for name, spec in graph.inputs.items() if spec.has_default]
        read = [*(name for step in steps for name in step.inputs), *graph.outputs]
        held = [*defaults, *(name for name in read if name in analysis.constants)]
        constants = {name: analysis.constant(name) for name in dict.fromkeys(held)}
        if steps:
            plan = dataclasses.replace(plan, steps=tuple(steps))
        return CompoundPlan(self._as_prepared(plan), graph, runners, constants, self._runtime.cpu.pool)

    def _with_original_graph(self, cpu_refusal: AionnError | None) -> SimplePlan | None:
        """None if the device needs the graph as the analysis has rewritten it."""
        graph, (step,) = self._analysis.graph, self._plan.steps
        device = self._by_name[step.device]
        if any(map(is_untyped, graph.inputs.values())) or (cpu_refusal and device is self._runtime.cpu):
            return None
        # Another's driver was asked only about the nodes that are left after inlining and pruning.
        if not device.driver._trusted and (graph._skeleton.functions or self._plan.dropped):
            return None
        try:
            compute = self._compute(0, step, graph)
            return SimplePlan(self._as_prepared(self._plan), compute)
        except BadDataError:
            # The label of its opset may be all that the runtime dislikes, and a cut gets an older one.
            if not device.driver._trusted:
                raise
            return None

    def _as_prepared(self, plan: Plan) -> Plan:
        left = self._left_on_cpu
        steps = (dataclasses.replace(s, left_on_cpu=left.get(at, ())) for at, s in enumerate(plan.steps))
        return dataclasses.replace(plan, steps=tuple(steps))

    def _piece(self, index: int, step: Step) -> StepRunner:
        analysis, builder, devices = self._analysis, self._builder, self._devices
        nodes = [analysis.nodes[at] for at in step._indices]
        outputs = [name for name in step.outputs if name not in step.inputs]
        if untyped := [name for name in step.inputs if is_untyped(analysis.spec(name))]:
            return UntypedStep(
                index,
                untyped,
                lambda types: builder.deferred(
                    lambda: builder.prepare(analysis.cut(nodes, step.inputs, outputs, types=types), devices)
                ),
            )
        piece = analysis.cut(nodes, step.inputs, outputs)
        return self._compute(index, step, piece)

    def _compute(self, index: int, step: Step, graph: Graph) -> ComputeStep:
        runtime, builder, analysis = self._runtime, self._builder, self._analysis
        device = self._by_name[step.device]
        with _naming(device, step):
            program = builder.compile(device, graph, self._programs)
        sizer = None
        if not runtime.is_host(device):
            specs = {name: analysis.spec(name) for name in graph.outputs}
            formulas = {name: formula for name in specs if (formula := analysis.formula(name)) is not None}
            sizer = Sizer(specs, formulas, specs.keys() - analysis.graph.outputs.keys(), runtime.memory_limit)
        staying = (
            staying_on_device(self._plan, index, analysis.graph) if device.driver.keeps_temporaries else {}
        )
        self._left_on_cpu[index] = tuple(program.left_on_cpu)
        fallback = None if builder.is_host(device) else builder.fallback(graph)
        work = DeviceRunner(runtime, device, program, index, builder.share(device), graph, sizer, staying)
        return ComputeStep(work, fallback, builder.breaker(), whole_model=self._whole_model)

    def _custom(self, index: int, step: Step) -> ComputeStep:
        node = self._analysis.nodes[step._indices[0]]
        op, reference = self._builder.ops[node.domain, node.op_type], self._runtime.reference
        program = CustomNode(op.function, node, self._analysis)
        work = (
            DeviceRunner(self._runtime, reference, program, index, self._builder.share(reference))
            if op.home is None
            else AsyncOpRunner(reference, program, op.home, index)
        )
        return ComputeStep(work, None, self._builder.breaker(), whole_model=False)

    def _interpreted(self, index: int, step: Step) -> tuple[Step, ControlStep]:
        node = self._analysis.nodes[step._indices[0]]
        bodies, plans = {}, []
        for name in ("then_branch", "else_branch") if node.op_type == "If" else ("body",):
            graph = self._analysis.body(node, name)
            prepared = self._builder.prepare_part(graph, self._devices, False, self._programs)
            bodies[name] = Body(graph, prepared, self._analysis.declared_outputs(node, name))
            plans.append((name, prepared.plan))
        runner = ControlStep(self._runtime, index, node, self._analysis.opsets[""], bodies)
        return dataclasses.replace(step, bodies=tuple(plans)), runner


@contextlib.contextmanager
def _naming(device: OpenDevice, step: Step) -> Iterator[None]:
    try:
        yield
    except Exception as failure:
        error = as_aionn_error(failure, "its driver")._again()
        nodes = [f"{node.name} ({node.op_type})" for node in step.nodes[:5]]
        more = f" and {len(step.nodes) - 5} more" if len(step.nodes) > 5 else ""
        error.args = (f"device {device.name!r} cannot prepare the nodes {', '.join(nodes)}{more}: {error}",)
        raise error from error.__cause__
