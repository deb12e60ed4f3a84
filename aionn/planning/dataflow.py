"""The nodes that a model's outputs need, and the values that pass between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from aionn.types.errors import OpFailedError

if TYPE_CHECKING:
    from aionn.graph import Analysis


class Boundary(NamedTuple):
    """What a step reads from outside, constants included, what it must give, and the steps that it reads."""

    reads: tuple[str, ...]
    outputs: tuple[str, ...]
    after: tuple[int, ...]


class Dataflow:
    """The needed nodes, in order. A node is its position in `nodes` and in the lists beside it.

    Attributes:
        indices: Where it is in `analysis.nodes`.
        sources: The nodes that it reads.
        constant_only: Whether constants alone decide its result. In its reader's step it can be folded.
    """

    def __init__(self, analysis: Analysis) -> None:
        self._model_outputs = analysis.graph.outputs
        needed = set(self._model_outputs)
        self.indices: list[int] = []
        self._reads: list[tuple[str, ...]] = []
        every_node = analysis.nodes
        for index in reversed(range(len(every_node))):
            if any(value.name in needed for value in every_node[index].outputs):
                self.indices.append(index)
                self._reads.append(tuple(name for name in analysis.reads(every_node[index]) if name))
                needed.update(self._reads[-1])
        self.indices.reverse()
        self._reads.reverse()
        self.nodes = [every_node[index] for index in self.indices]

        self._producers = {
            value.name: at for at, node in enumerate(self.nodes) for value in node.outputs if value.name
        }
        producers, constants = self._producers, analysis.constants
        self.sources = [tuple(producers[name] for name in read if name in producers) for read in self._reads]
        self.constant_only: list[bool] = []
        for read in self._reads:
            self.constant_only.append(
                all(
                    self.constant_only[producers[name]] if name in producers else name in constants
                    for name in read
                )
            )

    def boundaries(self, groups: Sequence[Sequence[int]]) -> list[Boundary]:
        producers = self._producers
        step_of = {at: step for step, nodes in enumerate(groups) for at in nodes}
        reads = [
            dict.fromkeys(
                name
                for at in nodes
                for name in self._reads[at]
                if name not in producers or step_of[producers[name]] != step
            )
            for step, nodes in enumerate(groups)
        ]
        wanted = set(self._model_outputs).union(*reads)
        outputs: list[list[str]] = [[] for _ in groups]
        for name, at in producers.items():
            if name in wanted:
                outputs[step_of[at]].append(name)
        return [
            Boundary(
                tuple(read),
                tuple(given),
                tuple(sorted({step_of[producers[name]] for name in read if name in producers})),
            )
            for read, given in zip(reads, outputs, strict=True)
        ]

    def check(self, groups: Sequence[Sequence[int]]) -> None:
        """Make sure that each node is in exactly one step, and comes after all that it reads."""
        order = [at for nodes in groups for at in nodes]
        turn = {at: position for position, at in enumerate(order)}
        if sorted(order) != list(range(len(self.nodes))):
            raise OpFailedError(
                "The partitioner did not place each node exactly once. This is a bug in aionn."
            )
        if any(turn[source] >= turn[at] for at, sources in enumerate(self.sources) for source in sources):
            raise OpFailedError(
                "The partitioner put a node before one that it reads. This is a bug in aionn."
            )
