"""From a graph to a plan, and on to the runners of its steps. It blocks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from aionn import graph as graphs
from aionn.devices.contract import Program
from aionn.devices.cpu_support import doubts, max_opsets
from aionn.execution.control import Body, ControlStep
from aionn.execution.custom import AsyncOpRunner, CustomNode
from aionn.execution.fallback import Fallback
from aionn.execution.plans import CompoundPlan, Prepared, SimplePlan, StepRunner, staying_on_device
from aionn.execution.programs import ProgramSet, close_all
from aionn.execution.runner import DeviceRunner
from aionn.execution.runtime import CustomOp, OpenDevice, Runtime
from aionn.execution.sizing import Sizer
from aionn.execution.steps import ComputeStep
from aionn.execution.stuck import StuckGate
from aionn.execution.untyped import UntypedStep, is_untyped
from aionn.graph import Graph
from aionn.graph.nesting import nodes_of
from aionn.loading.cache import Cache
from aionn.planning import Candidate, Plan, Step, partition, whole_plan
from aionn.types.errors import (
    AionnError,
    BadDataError,
    DeadObjectError,
    OpFailedError,
    OutOfMemoryError,
    ResourceExhaustedError,
    as_aionn_error,
)

if TYPE_CHECKING:
    import onnx_ir as ir

    from aionn.graph import Analysis

Ranked = Sequence[tuple[OpenDevice, int]]
"""Devices with their ranks. Of those that support a node, the lowest rank wins, and then the fastest."""

_STANDARD_DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training", "com.microsoft")


@dataclass(eq=False)
class PlanBuilder:
    """Prepares all the plans of one model, at load and later. What it compiles goes into `programs`.

    A device that declares no speed counts as the CPU's equal, unless `_speeds` says otherwise.
    """

    runtime: Runtime
    _model: str
    _cache: Cache | None
    _speeds: Mapping[str, float]
    ops: Mapping[tuple[str, str], CustomOp]
    programs: ProgramSet

    def __post_init__(self) -> None:
        self.quarantine = self.programs.quarantine

    def hosts(self, rank: int = 0, *, quarantined: bool = False) -> Ranked:
        cpu, reference = (
            self.quarantine.hosts() if quarantined else (self.runtime.cpu, self.runtime.reference)
        )
        return [(cpu, rank), (reference, rank + 1)]

    def is_host(self, device: OpenDevice) -> bool:
        return self.runtime.is_host(device) or device in self.quarantine.devices

    def prepare(self, graph: Graph, devices: Ranked, *, whole_model: bool = False) -> Prepared:
        """If it fails, it leaves no program behind."""
        programs: list[Program] = []
        try:
            prepared = self.prepare_part(graph, devices, whole_model, programs)
        except BaseException:
            close_all(programs)
            raise
        self.programs.programs += programs
        if not whole_model:
            self.programs.charge(graph.weight_bytes)
        return prepared

    def fallback(self, graph: Graph) -> Fallback:
        here = self.programs.deferred(lambda: self.prepare(graph, self.hosts()))
        in_quarantine = self.programs.deferred(lambda: self.prepare(graph, self.hosts(quarantined=True)))
        return Fallback(self._model, self.quarantine, here, in_quarantine)

    def _speed(self, device: OpenDevice) -> float:
        return device.driver.speed or self._speeds.get(device.name, 1.0)

    def prepare_part(
        self, graph: Graph, devices: Ranked, whole_model: bool, programs: list[Program]
    ) -> Prepared:
        """For a graph or a body within it. What is compiled is added to `programs`."""
        runtime = self.runtime
        refusal = None
        if self._is_plain_cpu_work(graph, devices):
            try:
                program = self.compile(runtime.cpu, graph, programs)
            except BadDataError as error:
                refusal = error
            else:
                runner = DeviceRunner(
                    runtime, runtime.cpu, program, 0, self.programs.shares[runtime.cpu], graph
                )
                plan = whole_plan(graph, runtime.cpu.name, "ONNX Runtime takes the whole model")
                return SimplePlan(plan, ComputeStep(runner, whole_model))
        takes_ops = any(each is runtime.reference or each in self.quarantine.devices for each, _ in devices)
        ops = self.ops if takes_ops else {}
        faults: list[AionnError] = []
        has_libraries = bool(graph._settings.libraries)
        candidates = [
            _candidate(each, self._speed(each), rank, faults, has_libraries) for each, rank in devices
        ]
        try:
            analysis = graphs.analyse(graph, keep=lambda *op: op in ops, max_opsets=max_opsets())
            plan = partition(analysis, candidates, is_custom=lambda node: (node.domain, node.op_type) in ops)
        except BadDataError as error:
            if faults:
                raise faults[0] from faults[0].__cause__
            if refusal is not None:
                raise BadDataError(f"{error}\n{refusal}") from refusal.__cause__
            raise
        if faults:
            # The node that killed a child must not go to this process instead, and a full device lacks no op.
            raise faults[0]
        return _StepBuilder(self, analysis, plan, devices, whole_model and plan.simple, programs).build(
            refusal
        )

    def _is_plain_cpu_work(self, graph: Graph, devices: Ranked) -> bool:
        """Whether the model can go to ONNX Runtime as it is, with no analysis at all."""
        if devices[0][0] is not self.runtime.cpu or any(self._speed(device) > 1 for device, _ in devices):
            return False
        if self.ops and any((node.domain, node.op_type) in self.ops for node in nodes_of(graph._skeleton)):
            return False
        return not any(map(is_untyped, graph.inputs.values())) and not doubts(graph)

    def compile(self, device: OpenDevice, graph: Graph, programs: list[Program]) -> Program:
        cache, driver = self._cache, device.driver
        program = driver.prepare(graph) if cache is None else cache.prepare(device.name, driver, graph)
        if not isinstance(program, Program):
            raise OpFailedError(f"device {device.name!r} prepared a {type(program).__name__}, not a Program")
        program._budget = self.runtime.budget
        programs.append(program)
        return program


def _candidate(
    device: OpenDevice, speed: float, rank: int, faults: list[AionnError], has_libraries: bool
) -> Candidate:
    driver = device.driver

    def supports(node: ir.Node) -> bool:
        # Only loading a library tells what it holds, and that belongs in the device's own process.
        if has_libraries and driver._takes_op_libraries and node.domain not in _STANDARD_DOMAINS:
            return True
        try:
            return driver.supports(node)
        except Exception as failure:
            error = as_aionn_error(failure, f"asking device {device.name!r}")
            if isinstance(error, DeadObjectError | OutOfMemoryError | ResourceExhaustedError):
                faults.append(error)
            raise

    return Candidate(device.name, supports, speed, driver.handoff_seconds, driver.bytes_per_second, rank)


@dataclass
class _StepBuilder:
    _builder: PlanBuilder
    _analysis: Analysis
    _plan: Plan
    _devices: Ranked
    _whole_model: bool
    _programs: list[Program]

    def __post_init__(self) -> None:
        self._runtime = self._builder.runtime
        self._by_name = {device.name: device for device, _ in self._devices}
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
            else:
                runner = self._custom(index, step) if step.kind == "custom" else self._piece(index, step)
            runners.append(runner)
        defaults = [name for name, spec in graph.inputs.items() if spec.has_default]
        read = [*(name for step in steps for name in step.inputs), *graph.outputs]
        held = [*defaults, *(name for name in read if name in analysis.constants)]
        constants = {name: analysis.constant(name) for name in dict.fromkeys(held)}
        if steps:
            plan = replace(plan, steps=tuple(steps))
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
        steps = (replace(s, left_on_cpu=left.get(at, ())) for at, s in enumerate(plan.steps))
        return replace(plan, steps=tuple(steps))

    def _piece(self, index: int, step: Step) -> StepRunner:
        analysis, builder, devices = self._analysis, self._builder, self._devices
        nodes = [analysis.nodes[at] for at in step._indices]
        outputs = [name for name in step.outputs if name not in step.inputs]
        cut = partial(analysis.cut, nodes, step.inputs, outputs)
        if untyped := [name for name in step.inputs if is_untyped(analysis.spec(name))]:
            later = builder.programs.deferred
            return UntypedStep(
                index, untyped, lambda types: later(lambda: builder.prepare(cut(types=types), devices))
            )
        return self._compute(index, step, cut())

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
        share = builder.programs.shares[device]
        key = device.name, tuple(graph.inputs), tuple(graph.outputs)
        runner = DeviceRunner(runtime, device, program, index, share, graph, sizer, staying)
        if builder.is_host(device):
            return ComputeStep(runner, self._whole_model)
        runner.costs = builder.programs.history.costs[key]
        return ComputeStep(
            runner, self._whole_model, builder.fallback(graph), builder.programs.breaker(device, key)
        )

    def _custom(self, index: int, step: Step) -> ComputeStep:
        node = self._analysis.nodes[step._indices[0]]
        op, reference = self._builder.ops[node.domain, node.op_type], self._runtime.reference
        program = CustomNode(op.function, node, self._analysis)
        share = self._builder.programs.shares[reference]
        if op.home is not None:
            gate = StuckGate(self._runtime, reference, share.owner)
            return ComputeStep(
                AsyncOpRunner(self._runtime, reference, program, op.home, index, share, gate), False
            )
        return ComputeStep(DeviceRunner(self._runtime, reference, program, index, share), False)

    def _interpreted(self, index: int, step: Step) -> tuple[Step, StepRunner]:
        node = self._analysis.nodes[step._indices[0]]
        bodies, plans = {}, []
        for name in ("then_branch", "else_branch") if node.op_type == "If" else ("body",):
            graph = self._analysis.body(node, name)
            prepared = self._builder.prepare_part(graph, self._devices, False, self._programs)
            bodies[name] = Body(graph, prepared, self._analysis.declared_outputs(node, name))
            plans.append((name, prepared.plan))
        runner = ControlStep(self._runtime, index, node, self._analysis.opsets[""], bodies)
        return replace(step, bodies=tuple(plans)), runner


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
