"""A plan as text, of bounded length."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from aionn.planning.data import PlacedNode, PlanData, Step, Temporary
from aionn.planning.words import counted, listed, shorten, tally

_STEPS = 40
_OPS = 8
_NAMES = 3
_VALUES = 6


def describe(plan: PlanData) -> str:
    return "\n".join(_plan_lines(plan, _STEPS))


def headline(plan: PlanData) -> str:
    nodes = counted(sum(len(step.nodes) for step in plan.steps), "node")
    if plan.simple:
        return f"simple plan: {nodes}"
    temporaries = counted(len(plan.temporaries), "temporary", "temporaries")
    return f"compound plan: {nodes} in {counted(len(plan.steps), 'step')}, {temporaries}"


def step_title(index: int, step: Step) -> str:
    return f"step {index} on {shorten(step.device)}" + ("" if step.kind == "device" else f" ({step.kind})")


def _plan_lines(plan: PlanData, limit: int) -> Iterator[str]:
    yield headline(plan)
    made: dict[int, list[Temporary]] = {}
    for temporary in plan.temporaries:
        made.setdefault(temporary.producer, []).append(temporary)
    shown, rest = plan.steps[:limit], plan.steps[limit:]
    bodies = sum(len(step.bodies) for step in shown)
    for index, step in enumerate(shown):
        after = f", after {listed([str(other) for other in step.after], _VALUES)}" if step.after else ""
        yield f"{step_title(index, step)}{after}"
        yield from _reason_lines(step.nodes)
        yield from _left_lines(step.left_on_cpu)
        yield from _temporary_lines(made.get(index, []))
        for attribute, body in step.bodies:
            # The bodies share the limit, so that nesting cannot multiply it.
            first, *lines = _plan_lines(body, limit // (bodies + 1))
            yield f"  {attribute}: {first}"
            yield from (f"    {line}" for line in lines)
    for device in dict.fromkeys(step.device for step in rest):
        steps = [step for step in rest if step.device == device]
        yield f"{counted(len(steps), 'more step' if shown else 'step')} on {shorten(device)}"
        yield from _reason_lines([node for step in steps for node in step.nodes])
        yield from _left_lines([node for step in steps for node in step.left_on_cpu])
    if plan.dropped:
        yield f"dropped: {counted(plan.dropped, 'node')} that no output needs"


def _reason_lines(nodes: Sequence[PlacedNode]) -> Iterator[str]:
    by_reason: dict[str, list[PlacedNode]] = {}
    for node in nodes:
        by_reason.setdefault(node.reason, []).append(node)
    for reason, alike in by_reason.items():
        yield f"  {_ops([(node.name, node.op_type) for node in alike])}: {reason}"


def _left_lines(nodes: Sequence[tuple[str, str]]) -> Iterator[str]:
    if nodes:
        yield f"  its runtime leaves {counted(len(nodes), 'node')} on the CPU: {_ops(nodes)}"


def _ops(nodes: Sequence[tuple[str, str]]) -> str:
    if len(nodes) <= _NAMES and all(name for name, _ in nodes):
        return ", ".join(f"{shorten(op_type)} '{shorten(name)}'" for name, op_type in nodes)
    return tally((op_type for _, op_type in nodes), _OPS)


def _temporary_lines(temporaries: Sequence[Temporary]) -> Iterator[str]:
    # Dynamic ones first: they are the ones that cost retries.
    for temporary in sorted(temporaries, key=lambda temporary: not temporary.dynamic)[:_VALUES]:
        size = "dynamic" if temporary.dynamic else "static"
        readers = listed([str(reader) for reader in temporary.readers], _VALUES)
        yield f"  -> {shorten(temporary.name)}: {shorten(str(temporary.spec), 80)}, {size}, to step {readers}"
    if len(temporaries) > _VALUES:
        yield f"  -> and {counted(len(temporaries) - _VALUES, 'more temporary', 'more temporaries')}"
