"""What keeps batching from changing an answer: the graph's proof at load, and spot checks afterwards."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextvars import Context

from aionn.batching.collate import Collator
from aionn.batching.settings import Batching, BatchingStatus, check_axes, check_fills
from aionn.execution.profiles import BatchKey
from aionn.graph import Graph, axes
from aionn.telemetry import log

# Until a check has passed, every batch is checked. Then the gaps between checks grow by this factor.
_GAP_FACTOR = 8
_FIRST_CHECK_CALLS = 2
# So many pairs of calls fail, and no batch succeeds, before batching itself comes under suspicion.
_FAILED_PAIRS = 4
# So many calls find company that they do not match, before the status says so.
_UNMATCHED_CALLS = 8

_VOUCH_FOR_ROWS = "If you know that rows do not affect each other, pass Batching(verify=False)."
_VOUCH_FOR_PADDING = "If you know that the padding changes nothing, pass Batching(pad=..., verify=False)."
_SEPARATE_ROWS = (
    "Export the model without that step and apply it to each call's outputs, or load it unbatched."
)
_MASK_PADDING = "Mask the padding there in the model, or pass Batching(pad={}) to batch equal lengths only."
AVOID_DEVICE = "Load the model on another device, or unbatched."


def prove_collator(graph: Graph, settings: Batching) -> Collator:
    """What the graph allows of `settings`. A rule in it may hold a refusal. Blocks."""
    fills, stated = check_fills(graph, settings.pad or {}), check_axes(graph, settings.axes or {})
    outline = axes.Outline(graph)
    rows, padding = axes.follow_rows(outline, stated), None
    if fills:
        padding = axes.follow_padding(outline, rows, fills)
    elif settings.pad is None and (rows.refusal is None or not (rows.certain or settings.verify)):
        padding = axes.find_padding(outline, rows)
    return Collator(rows, padding)


class BatchVerifier:
    """Says whether a model's calls may share runs now.

    Attributes:
        enabled: Whether calls may share a run, and `padding` whether at different lengths.
        is_proved: Whether the graph itself shows that rows are independent.
    """

    def __init__(
        self, model: str, settings: Batching, collator: Collator, custom_ops: bool, context: Context
    ) -> None:
        self.settings = settings
        self._model = model
        self._reason: str | None = None
        # Why calls run singly although they may share a run. It counts only until some calls have.
        self._apart = "max_size is 1. Raise it." if settings.max_size == 1 else None
        self._has_fitted = False
        self._unmatched = 0
        # These are by whether the batch is padded.
        self._batches = {False: 0, True: 0}
        self._next_check = {False: 0, True: 0}
        self._failed_pairs = {False: 0, True: 0}
        self._next_inquiry = {False: _FAILED_PAIRS, True: _FAILED_PAIRS}
        rows, padding = collator.rows, collator.padding
        # The graph does not tell what a Python op does, even under the name of a standard one.
        if custom_ops and settings.pad is None:
            padding = None
        self.enabled, self.padding = True, padding is not None
        self.is_proved = rows.refusal is None and not custom_ops
        if custom_ops and settings.verify:
            self.give_up(f"What a Python op does with its rows cannot be told. {_VOUCH_FOR_ROWS}", context)
        elif rows.refusal is not None and (rows.certain or settings.verify):
            advice = rows.advice or (_SEPARATE_ROWS if rows.certain else _VOUCH_FOR_ROWS)
            self.give_up(f"{rows.refusal} {advice}", context)
        elif padding is not None and padding.refusal is not None:
            self._judge_padding(padding, context)
        self.collator = Collator(rows, padding if self.padding else None)

    @property
    def status(self) -> BatchingStatus:
        if self.enabled and (apart := self._apart) is not None and not any(self._batches.values()):
            return BatchingStatus(enabled=False, reason=self._sentence(apart, padding_only=False))
        return BatchingStatus(enabled=self.enabled, padding=self.padding, reason=self._reason)

    def give_up(
        self, why: str, context: Context, *, padding_only: bool = False, level: int = logging.WARNING
    ) -> None:
        """`why` is whole sentences: the cause, and what the user can do."""
        if self.padding if padding_only else self.enabled:
            self._reason = self._sentence(why, padding_only=padding_only)
            self.padding, self.enabled = False, self.enabled and padding_only
            event = "padding.off" if padding_only else "batching.off"
            log.emit(level, event, context, model=self._model, reason=self._reason)

    def note_key(self, misfit: str | None) -> None:
        """A call's shapes let it share a run, or `misfit` says why not."""
        if self.settings.max_size > 1 and self._unmatched < _UNMATCHED_CALLS:
            # One call that fits outweighs any that do not.
            self._apart = None if self._has_fitted or misfit is None else misfit
            self._has_fitted |= misfit is None

    def note_unmatched(self, first: BatchKey | None, second: BatchKey) -> None:
        """Two calls waited together, and the first had to run by itself."""
        if first and not self._batches[False] and (name := self.collator.differing_input(first, second)):
            self._note_apart(
                1,
                f"The input {name!r} has no axis for the rows, and differs from call to call. Pass the same "
                "array each time, or give it such an axis and name that in Batching(axes=...).",
            )

    def note_kept_out(self, calls: int) -> None:
        """So many calls had company, but numbers that the proof does not cover."""
        if calls and not self._batches[False]:
            names = sorted({name for check in self.collator.rows.values for name in check.names})
            self._note_apart(
                calls,
                f"The model indexes its rows by {names}, and these calls would reach outside their own. Give "
                "indices that are not negative, and masks of 0 and 1 with a 1 in each row.",
            )

    def _note_apart(self, calls: int, why: str) -> None:
        self._unmatched += calls
        if self._unmatched >= _UNMATCHED_CALLS:
            self._apart = why

    def to_check(self, keys: Sequence[BatchKey], padded: bool) -> Sequence[int]:
        """The calls of this batch to run singly as well. The shortest has the most padding."""
        self._batches[padded] += 1
        if not self.settings.verify or self._batches[padded] < self._next_check[padded]:
            return ()
        suspects = sorted(range(len(keys)), key=lambda index: (keys[index].length, -index))
        return suspects[: 1 if self._next_check[padded] else _FIRST_CHECK_CALLS]

    def passed(self, padded: bool) -> None:
        self._next_check[padded] = _GAP_FACTOR * self._batches[padded]

    def pair_failed(self, padded: bool) -> bool:
        """Whether to find out if the two calls fail only when they are together."""
        self._failed_pairs[padded] += 1
        if self._batches[padded] or self._failed_pairs[padded] < self._next_inquiry[padded]:
            return False
        self._next_inquiry[padded] *= _GAP_FACTOR
        return True

    def _judge_padding(self, padding: axes.PadRule, context: Context) -> None:
        # Padding that the user did not ask for needs its proof, whatever they vouch for.
        was_asked_for = self.settings.pad is not None
        if padding.certain or self.settings.verify or not was_asked_for:
            advice = padding.advice or (_MASK_PADDING if padding.certain else _VOUCH_FOR_PADDING)
            level = logging.WARNING if was_asked_for else logging.INFO
            self.give_up(f"{padding.refusal} {advice}", context, padding_only=True, level=level)

    def _sentence(self, why: str, *, padding_only: bool) -> str:
        return f"Calls to {self._model} {'are not padded' if padding_only else 'run singly'}. {why}"
