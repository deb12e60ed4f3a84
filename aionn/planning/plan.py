"""A plan is plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from aionn.planning.picture import draw
from aionn.planning.text import describe
from aionn.tensors import TensorSpec

StepKind: TypeAlias = Literal["device", "custom", "interpreted"]


class Placement(NamedTuple):
    """One node of a step, and why it went there. `index` is its place among the nodes that were planned."""

    index: int  # type: ignore[assignment]
    name: str
    op_type: str
    reason: str


@dataclass(frozen=True)
class Step:
    """A part of the model that runs on one device.

    Attributes:
        kind: "custom" is one Python op, and "interpreted" one If, Loop or Scan that the engine runs.
        inputs: The values that it is fed. Any other constant that it reads is part of the step.
        after: The steps whose outputs it reads.
        bodies: The plan of each body of an interpreted node, with the name of its attribute.
        left_on_cpu: The name and op type of each node that the device's runtime computes on the CPU, within
            this step. They are the nodes as that runtime has optimised them.
    """

    device: str
    kind: StepKind = "device"
    nodes: tuple[Placement, ...] = ()
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    after: tuple[int, ...] = ()
    bodies: tuple[tuple[str, Plan], ...] = ()
    left_on_cpu: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Temporary:
    """A value that crosses between steps. It is dynamic if the model's input shapes don't give its size."""

    name: str
    spec: TensorSpec
    producer: int
    readers: tuple[int, ...]
    dynamic: bool


@dataclass(frozen=True, repr=False)
class Plan:
    """The steps of a model, in an order that they can run in.

    Attributes:
        constants: Those that the engine holds once, to feed to steps or to give as outputs.
        dropped: How many nodes are in no step, because no output needs them.
    """

    steps: tuple[Step, ...]
    temporaries: tuple[Temporary, ...] = ()
    constants: tuple[str, ...] = ()
    dropped: int = 0

    @property
    def simple(self) -> bool:
        """Whether one device runs the whole model."""
        return len(self.steps) == 1 and self.steps[0].kind == "device"

    def __repr__(self) -> str:
        devices = ", ".join(dict.fromkeys(step.device for step in self.steps))
        return f"<Plan: {len(self.steps)} step{'' if len(self.steps) == 1 else 's'} on {devices}>"

    def __str__(self) -> str:
        return describe(self)

    def to_dict(self) -> dict[str, Any]:
        """All of the plan, every node included, ready for `json.dumps`."""
        return {
            "simple": self.simple,
            "steps": [
                {
                    "device": step.device,
                    "kind": step.kind,
                    "nodes": [node._asdict() for node in step.nodes],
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
            "constants": list(self.constants),
            "dropped": self.dropped,
        }

    def to_svg(self) -> str:
        """A self-contained picture of the steps and of the temporaries between them."""
        return draw(self)

    def _repr_svg_(self) -> str:
        return self.to_svg()
