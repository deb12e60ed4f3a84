"""Prove that batching and padding leave a model's answers as they are."""

from aionn.graph.axes.rules import PadRule, RowRule

__all__ = ["PadRule", "RowRule"]
