"""A plan is plain data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from aionn.types.tensors import TensorSpec

StepKind: TypeAlias = Literal["device", "custom", "interpreted"]


@dataclass(frozen=True, kw_only=True, slots=True)
class PlacedNode:
    """One node of a step. `reason` says, for people to read, why it went to that device."""

    name: str
    op_type: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Step:
    """A part of the model that runs on one device.

    Attributes:
        device: Its name as the user gave it, or "engine" for an interpreted node.
        kind: "custom" is one Python op, and "interpreted" one If, Loop or Scan that the engine runs.
        nodes: In the order that they run in.
        inputs: The values that it is fed. Any other constant that it reads is part of the step.
        outputs: The values that it gives, to later steps or to the caller.
        after: The indices of the steps whose outputs it reads.
        bodies: The plan of each body of an interpreted node, with the name of its attribute.
        left_on_cpu: The name and op type of each node that the device's runtime computes on the CPU, within
            this step. They are the nodes as that runtime has optimised them.
    """

    device: str
    kind: StepKind = "device"
    nodes: tuple[PlacedNode, ...] = ()
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    after: tuple[int, ...] = ()
    bodies: tuple[tuple[str, PlanData], ...] = ()
    left_on_cpu: tuple[tuple[str, str], ...] = ()
    # Where `nodes` are in the analysis that was planned.
    _indices: tuple[int, ...] = field(default=(), repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Temporary:
    """A value that crosses between steps.

    Attributes:
        name: Its name in the model.
        spec: Its type and shape.
        producer: The index of the step that gives it.
        readers: The indices of the steps that read it.
        dynamic: Whether its size depends on the data, and not only on the shapes of the model's inputs.
    """

    name: str
    spec: TensorSpec
    producer: int
    readers: tuple[int, ...]
    dynamic: bool


@dataclass(frozen=True, kw_only=True, repr=False)
class PlanData:
    """A `Plan`, less the methods that describe it."""

    steps: tuple[Step, ...]
    temporaries: tuple[Temporary, ...] = ()
    dropped: int = 0

    @property
    def simple(self) -> bool:
        """Whether one device runs the whole model."""
        return len(self.steps) == 1 and self.steps[0].kind == "device"

    def _with_bodies(self) -> Iterator[PlanData]:
        yield self
        for step in self.steps:
            for _, body in step.bodies:
                yield from body._with_bodies()

    def __repr__(self) -> str:
        devices = ", ".join(dict.fromkeys(step.device for step in self.steps))
        return f"<Plan: {len(self.steps)} step{'' if len(self.steps) == 1 else 's'} on {devices}>"

    def to_dict(self) -> dict[str, Any]:
        """All of the plan, every node included, ready for `json.dumps`."""
        return {
            "simple": self.simple,
            "steps": [
                {
                    "device": step.device,
                    "kind": step.kind,
                    "nodes": [
                        {"name": node.name, "op_type": node.op_type, "reason": node.reason}
                        for node in step.nodes
                    ],
                    "left_on_cpu": [{"name": name, "op_type": op} for name, op in step.left_on_cpu],
                    "inputs": list(step.inputs),
                    "outputs": list(step.outputs),
                    "after": list(step.after),
                    "bodies": {attribute: body.to_dict() for attribute, body in step.bodies},
                }
                for step in self.steps
            ],
            "temporaries": [
                {
                    "name": temporary.name,
                    "type": str(temporary.spec),
                    "producer": temporary.producer,
                    "readers": list(temporary.readers),
                    "dynamic": temporary.dynamic,
                }
                for temporary in self.temporaries
            ],
            "dropped": self.dropped,
        }
