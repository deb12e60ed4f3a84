"""Prove that batching and padding leave a model's answers as they are.

Both proofs compare two runs, a call alone and the same call within a larger tensor, and follow the one
axis whose size differs between them. At every node the lone run's value must be a slice of the larger one's.
"""

from aionn.graph.axes.padding import follow_padding
from aionn.graph.axes.rows import follow_rows
from aionn.graph.axes.rules import PadRule, RowRule

__all__ = ["PadRule", "RowRule", "follow_padding", "follow_rows"]
