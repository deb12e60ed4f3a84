"""Choose where each node runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from aionn.graph.nesting import bodies_of, with_bodies
from aionn.planning.candidates import Support
from aionn.planning.costs import cpu_seconds
from aionn.planning.data import StepKind

if TYPE_CHECKING:
    import onnx_ir as ir

_INTERPRETABLE = frozenset({"If", "Loop", "Scan"})


class Choice(NamedTuple):
    """`device` is a position in `Support.devices`, or None for a node that is a step of its own."""

    kind: StepKind
    device: int | None
    reason: str


class Placer:
    def __init__(self, support: Support, is_custom: Callable[[ir.Node], bool]) -> None:
        self._support = support
        self._is_custom = is_custom

    def place(self, node: ir.Node) -> Choice | None:
        """Where `node` goes if hand-offs are paid for, or None if nothing can run it."""
        if self._is_custom(node):
            return Choice("custom", None, "a Python op")
        nodes = list(with_bodies([node]))
        has_custom = any(map(self._is_custom, nodes[1:]))
        if _interpretable(node):
            return _interpreted("its body has a Python op") if has_custom else self._place_control_flow(nodes)
        device = None if has_custom else self._support.best(nodes)
        if device is None:
            return None
        return Choice("device", device, self._support.refusals(nodes, before=device) or self._why_first())

    def why_unplaced(self, node: ir.Node) -> str:
        nodes = list(with_bodies([node]))
        if custom := next(filter(self._is_custom, nodes[1:]), None):
            return f"its body has the Python op {custom.op_type}, which can only be inside If, Loop and Scan"
        return self._support.refusals(nodes, before=len(self._support.devices))

    def cheaper(
        self, device: int, nodes: Sequence[ir.Node], boundary_bytes: float, neighbours: Collection[int | None]
    ) -> Choice | None:
        """A lesser device that would finish this step sooner, hand-offs counted."""
        devices = self._support.devices
        work = sum(map(cpu_seconds, nodes))

        def time_on(position: int) -> float:
            # On the device of an adjacent step, the nodes join that step and its hand-off.
            joins = position != device and position in neighbours
            handoff = 0.0 if joins else devices[position].handoff_time(boundary_bytes)
            return devices[position].compute_time(work) + handoff

        everything = list(with_bodies(nodes))
        for peer in sorted(self._support.peers_after(device), key=time_on):
            if time_on(peer) <= time_on(device) and self._support.takes(peer, everything):
                return Choice("device", peer, _too_small([devices[device].name]))
        return None

    def _why_first(self) -> str:
        first, *others = self._support.devices
        if not others:
            return "the only device"
        if others[0].rank != first.rank:
            return "the preferred device"
        return "the fastest device" if first.speed > others[0].speed else "no device is faster"

    def _place_control_flow(self, nodes: list[ir.Node]) -> Choice:
        support = self._support
        work: dict[int, list[ir.Node]] = {}
        for inner in _computing(nodes[0]):
            if (best := support.best(list(with_bodies([inner])))) is None:
                return _interpreted(f"no device supports {inner.op_type} in its body")
            work.setdefault(best, []).append(inner)
        names = [support.devices[device].name for device in sorted(work)]
        for device in range(max(work, default=0), len(support.devices)):
            others = {best: inners for best, inners in work.items() if best != device}
            if any(self._pays(best, inners, device) for best, inners in others.items()):
                continue
            if not support.takes(device, nodes):
                continue
            if others:
                return Choice("device", device, _too_small([support.devices[best].name for best in others]))
            return Choice("device", device, f"its body runs best on {support.devices[device].name}")
        if len(names) > 1:
            return _interpreted(f"its body is split between {', '.join(names)}")
        asked = max(work, default=len(support.devices) - 1)
        lacking = dict.fromkeys(node.op_type for node in nodes if not support.takes(asked, [node]))
        return _interpreted(f"{support.devices[asked].name} does not support {', '.join(lacking)}")

    def _pays(self, best: int, nodes: Sequence[ir.Node], instead: int) -> bool:
        """Whether these nodes of a body could be worth a step on `best`. If not, interpreting only costs."""
        better, lesser = self._support.devices[best], self._support.devices[instead]
        if better.rank != lesser.rank or better.free_handoff:
            return True
        work = sum(map(cpu_seconds, nodes))
        return lesser.compute_time(work) - better.compute_time(work) > better.handoff_seconds


def _computing(node: ir.Node) -> list[ir.Node]:
    """The nodes that would be given to devices if `node` and the control flow in it were interpreted."""
    nodes = []
    for body in bodies_of(node):
        for inner in body:
            nodes += _computing(inner) if _interpretable(inner) else [inner]
    return nodes


def _interpretable(node: ir.Node) -> bool:
    return node.op_type in _INTERPRETABLE and not node.domain


def _interpreted(reason: str) -> Choice:
    return Choice("interpreted", None, reason)


def _too_small(names: Sequence[str]) -> str:
    return f"too small to pay for the hand-off to {', '.join(names)}"
