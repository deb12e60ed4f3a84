"""What keeps batching from changing an answer: the graph's proof at load, and spot checks afterwards."""

from __future__ import annotations

import contextvars
import logging
from collections.abc import Sequence

from aionn import graph as graphs
from aionn import log
from aionn.execution.batching.layout import Layout
from aionn.execution.batching.settings import Batching, BatchingStatus, check_fills
from aionn.graph import Graph, axes
from aionn.scheduling.seating import Fit

# Until a check has passed, every batch is checked. Then the gaps between checks grow by this factor.
_GAP_FACTOR = 8
_FIRST_CHECK_CALLS = 2


class Guard:
    def __init__(
        self, graph: Graph, settings: Batching, custom_ops: bool, context: contextvars.Context
    ) -> None:
        """Blocks."""
        self.settings = settings
        self.status = BatchingStatus(enabled=True)
        self._model = graph.name
        # By whether the batch is padded.
        self._batches = {False: 0, True: 0}
        self._next_check = {False: 0, True: 0}
        fills = check_fills(graph, settings.pad or {})
        analysis = graphs.analyse(graph)
        rows, padding = axes.follow_rows(analysis), None
        if custom_ops and settings.verify:
            self.give_up("what a Python op does with its rows cannot be told", context, padding_only=False)
        elif reason := self._objection(rows):
            self.give_up(reason, context, padding_only=False)
        elif fills:
            padding = axes.follow_padding(analysis, rows, fills)
            self.status = BatchingStatus(enabled=True, padding=True)
            if reason := self._objection(padding):
                self.give_up(reason, context, padding_only=True)
                padding = None
        self.layout = Layout(rows, padding, fills)

    def give_up(self, reason: str, context: contextvars.Context, *, padding_only: bool) -> None:
        if self.status.padding if padding_only else self.status.enabled:
            self.status = BatchingStatus(enabled=padding_only, reason=reason)
            event = "padding.off" if padding_only else "batching.off"
            log.emit(logging.WARNING, event, context, model=self._model, reason=reason)

    def to_check(self, fits: Sequence[Fit], padded: bool) -> Sequence[int]:
        """The calls of this batch to run singly as well. The shortest has the most padding."""
        self._batches[padded] += 1
        if not self.settings.verify or self._batches[padded] < self._next_check[padded]:
            return ()
        suspects = sorted(range(len(fits)), key=lambda index: (fits[index].length, -index))
        return suspects[: 1 if self._next_check[padded] else _FIRST_CHECK_CALLS]

    def passed(self, padded: bool) -> None:
        self._next_check[padded] = _GAP_FACTOR * self._batches[padded]

    def _objection(self, rule: axes.RowRule | axes.PadRule) -> str | None:
        return rule.refusal if rule.certain or self.settings.verify else None
