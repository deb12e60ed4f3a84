"""Plan small models over made-up devices."""

from aionn.graph import analyse, read_graph
from aionn.planning import Candidate, partition

CPU = Candidate("cpu", lambda node: True)


def device(name, *ops, speed=2.0, **options):
    return Candidate(name, lambda node: node.op_type in ops, speed, **options)


def analysis_of(model):
    return analyse(read_graph(model))


def plan_of(model, *candidates, custom=()):
    return partition(analysis_of(model), candidates, is_custom=lambda node: node.op_type in custom)


def layout(plan):
    """Each step as "device: its ops"."""
    return [f"{step.device}: {' '.join(node.op_type for node in step.nodes)}" for step in plan.steps]


def reasons(plan):
    return {node.op_type: node.reason for step in plan.steps for node in step.nodes}
