"""Turn a graph and a list of devices into a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from aionn.planning.candidates import Candidate, Support
from aionn.planning.costs import spec_bytes
from aionn.planning.data import PlacedNode, Step, Temporary
from aionn.planning.dataflow import Boundary, Dataflow
from aionn.planning.grouping import Groups, group
from aionn.planning.placing import Choice, Placer
from aionn.planning.plan import Plan
from aionn.planning.words import counted, listed, shorten
from aionn.types.errors import BadDataError

if TYPE_CHECKING:
    import onnx_ir as ir

    from aionn.graph import Analysis, Graph

# Below this size a copy in each step costs little, and lets the runtime fold the constant.
_SHARED_CONSTANT_BYTES = 64 * 1024
_NODES_IN_ERROR = 10
_OWN_STEP_DEVICE = {"custom": "reference", "interpreted": "engine"}


def whole_plan(graph: Graph, device: str, reason: str) -> Plan:
    """The simple plan that gives `device` all of `graph`, unexamined."""
    nodes = tuple(
        PlacedNode(name=node.name, op_type=node.op_type, reason=reason) for node in graph._skeleton.graph.node
    )
    return _simple_plan(graph, Step(device=device, nodes=nodes), dropped=0)


def partition(
    analysis: Analysis,
    candidates: Sequence[Candidate],
    *,
    is_custom: Callable[[ir.Node], bool] = lambda node: False,
) -> Plan:
    """Give each needed node to the best device that supports it, and merge the nodes into few steps."""
    if not candidates:
        raise BadDataError(f"There is no device to run {analysis.graph.name} on. Name at least one.")
    flow = Dataflow(analysis)
    support = Support(candidates)
    placer = Placer(support, is_custom)
    choices = _choose(analysis, flow, placer)
    groups = _regroup_until_worthwhile(analysis, flow, support, placer, choices)
    flow.check(groups)

    def step_of(members: Sequence[int]) -> Step:
        kind, device, _ = choices[members[0]]
        return Step(
            device=_OWN_STEP_DEVICE[kind] if device is None else support.devices[device].name,
            kind=kind,
            nodes=tuple(
                PlacedNode(
                    name=flow.nodes[at].name or "", op_type=flow.nodes[at].op_type, reason=choices[at].reason
                )
                for at in members
            ),
            _indices=tuple(flow.indices[at] for at in members),
        )

    dropped = len(analysis.nodes) - len(flow.nodes)
    steps = list(map(step_of, groups)) or [Step(device=min(candidates, key=lambda each: each.rank).name)]
    if len(steps) == 1 and steps[0].kind == "device":
        return _simple_plan(analysis.graph, steps[0], dropped)

    boundaries = flow.boundaries(groups)
    shared = _shared_constants(analysis, boundaries)
    for index, (step, boundary) in enumerate(zip(steps, boundaries, strict=True)):
        fed = (
            shared
            if step.kind == "device"
            else {value.name for value in flow.nodes[groups[index][0]].inputs if value}
        )
        inputs = tuple(name for name in boundary.reads if name not in analysis.constants or name in fed)
        steps[index] = replace(step, inputs=inputs, outputs=boundary.outputs, after=boundary.after)
    return Plan(steps=tuple(steps), temporaries=_temporaries(analysis, steps), dropped=dropped)


def _simple_plan(graph: Graph, step: Step, dropped: int) -> Plan:
    whole = replace(step, inputs=tuple(graph.inputs), outputs=tuple(graph.outputs))
    return Plan(steps=(whole,), dropped=dropped)


def _choose(analysis: Analysis, flow: Dataflow, placer: Placer) -> list[Choice]:
    choices, unplaced = [], []
    # Equal choices share one object: one for each node would set off the collector in a big graph.
    distinct: dict[Choice, Choice] = {}
    for node in flow.nodes:
        if (choice := placer.place(node)) is None:
            unplaced.append(node)
        else:
            choices.append(distinct.setdefault(choice, choice))
    if not unplaced:
        return choices
    lines = [
        f"  {_node_text(analysis, node)}: {placer.why_unplaced(node)}" for node in unplaced[:_NODES_IN_ERROR]
    ]
    if rest := unplaced[_NODES_IN_ERROR:]:
        lines.append(f"  and {len(rest):,} more: {listed(sorted({node.op_type for node in rest}), 10)}")
    raise BadDataError(
        f"No device supports {counted(len(unplaced), 'node')} of {analysis.graph.name}:\n"
        + "\n".join(lines)
        + "\nAdd a device that does (with a list of devices, fallback=True lets the CPU take the rest), "
        "register a Python function for the op, or export the model without it."
    )


def _node_text(analysis: Analysis, node: ir.Node) -> str:
    # Exporters may leave a node unnamed, so the value that it gives is the surer way to find it.
    gives = next(value.name for value in node.outputs if value.name)
    domain = node.domain or "ai.onnx"
    opset = analysis.opsets.get(node.domain, "not imported")
    types = [str(analysis.spec(value.name)) for value in node.inputs if value and value.name]
    return (
        f"'{shorten(node.name or gives)}' ({shorten(node.op_type)}, domain {shorten(domain)}, "
        f"opset {opset}, inputs: {listed(types, 6) or 'none'}, output: '{shorten(gives)}')"
    )


def _regroup_until_worthwhile(
    analysis: Analysis, flow: Dataflow, support: Support, placer: Placer, choices: list[Choice]
) -> Groups:
    """Group the nodes, and change the `choices` of steps that do not pay for their hand-off."""
    costly = {
        device
        for device, candidate in enumerate(support.devices)
        if not candidate.free_handoff and support.peers_after(device)
    }
    # A node only ever moves to a lesser device. The bound keeps the time linear where moves cascade.
    for _ in support.devices:
        devices = [choice.device for choice in choices]
        groups = group(devices, flow.sources, flow.constant_only)
        if costly.isdisjoint(devices):
            return groups
        owners = [devices[nodes[0]] for nodes in groups]
        moved = False
        for index, (nodes, boundary) in enumerate(zip(groups, flow.boundaries(groups), strict=True)):
            if (device := owners[index]) is None or device not in costly:
                continue
            crossing = [name for name in boundary.reads if name not in analysis.constants]
            size = sum(spec_bytes(analysis.spec(name)) for name in (*crossing, *boundary.outputs))
            neighbours = owners[max(index - 1, 0) : index + 2]
            if cheaper := placer.cheaper(device, [flow.nodes[at] for at in nodes], size, neighbours):
                moved, owners[index] = True, cheaper.device
                for at in nodes:
                    choices[at] = cheaper
        if not moved:
            return groups
    return group([choice.device for choice in choices], flow.sources, flow.constant_only)


def _shared_constants(analysis: Analysis, boundaries: Sequence[Boundary]) -> set[str | None]:
    seen: set[str] = set()
    repeated: set[str] = set()
    for boundary in boundaries:
        constants = [name for name in boundary.reads if name in analysis.constants]
        repeated.update(seen.intersection(constants))
        seen.update(constants)
    return {name for name in repeated if analysis.constant_bytes(name) > _SHARED_CONSTANT_BYTES}


def _temporaries(analysis: Analysis, steps: Sequence[Step]) -> tuple[Temporary, ...]:
    readers: dict[str, list[int]] = {}
    for index, step in enumerate(steps):
        for name in step.inputs:
            readers.setdefault(name, []).append(index)
    return tuple(
        Temporary(
            name=name,
            spec=analysis.spec(name),
            producer=index,
            readers=tuple(readers[name]),
            dynamic=analysis.formula(name) is None,
        )
        for index, step in enumerate(steps)
        for name in step.outputs
        if name in readers
    )
