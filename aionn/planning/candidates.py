"""What the partitioner knows of the devices, and their answers about each node."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from aionn.planning.words import shorten

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class Candidate:
    """A device that nodes may go to. The lowest `rank` wins, then the highest `speed`, then the earliest."""

    name: str
    supports: Callable[[ir.Node], bool]
    speed: float = 1.0
    handoff_seconds: float = 0.0
    bytes_per_second: float = math.inf
    rank: int = 0

    @property
    def free_handoff(self) -> bool:
        return self.handoff_seconds <= 0 and self.bytes_per_second == math.inf

    def compute_time(self, cpu_seconds: float) -> float:
        return cpu_seconds / self.speed if self.speed > 0 else math.inf

    def handoff_time(self, boundary_bytes: float) -> float:
        if self.bytes_per_second <= 0:
            return math.inf
        return self.handoff_seconds + boundary_bytes / self.bytes_per_second


class Support:
    """Asks each device about each node at most once. A device is its position in `devices`, best first."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self.devices = sorted(candidates, key=lambda candidate: (candidate.rank, -candidate.speed))
        self._answers: list[dict[ir.Node, bool | str]] = [{} for _ in self.devices]
        self._failures: dict[tuple[int, type[Exception]], str] = {}

    def takes(self, device: int, nodes: Iterable[ir.Node]) -> bool:
        return all(self._answer(device, node) is True for node in nodes)

    def best(self, nodes: Sequence[ir.Node]) -> int | None:
        """The best device that supports all of `nodes`."""
        return next((device for device in range(len(self.devices)) if self.takes(device, nodes)), None)

    def peers_after(self, device: int) -> list[int]:
        """The lesser devices of the same rank."""
        rank = self.devices[device].rank
        return [peer for peer in range(device + 1, len(self.devices)) if self.devices[peer].rank == rank]

    def refusals(self, nodes: Sequence[ir.Node], *, before: int) -> str:
        """What the devices ahead of `before` said about a node, `nodes[0]`, with the nodes in its bodies."""
        lacking: dict[str, list[str]] = {}
        failed = []
        for device, candidate in enumerate(self.devices[:before]):
            for node in nodes:
                answer = self._answer(device, node)
                if answer is False:
                    what = "" if node is nodes[0] else f"{node.op_type} in its body is "
                    lacking.setdefault(what, []).append(candidate.name)
                elif answer is not True:
                    failed.append(answer)
                if answer is not True:
                    break
        said = [f"{what}not supported by {', '.join(names)}" for what, names in lacking.items()]
        return "; ".join(said + failed)

    def _answer(self, device: int, node: ir.Node) -> bool | str:
        answers = self._answers[device]
        if node not in answers:
            candidate = self.devices[device]
            try:
                answers[node] = bool(candidate.supports(node))
            except Exception as error:
                # One text for each kind of exception, or every node might get a reason of its own.
                answers[node] = self._failures.setdefault(
                    (device, type(error)),
                    f"asking {candidate.name} raised {type(error).__name__}: {shorten(str(error), 120)}",
                )
        return answers[node]
