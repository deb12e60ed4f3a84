"""Prove that batching and padding leave a model's answers as they are.

Both proofs compare two runs, a call alone and the same call within a larger tensor, and follow the one
axis whose size differs between them. At every node the lone run's value must be a slice of the larger one's.
Where that rests on a call's shapes or values, the proof gives conditions, which are checked for each call.

`rows` and `padding` choose what to follow, and `walk` goes through the graph. The rules for the ops are in
`layout`, `gathers`, `arithmetic`, `layers` and `attention`.
"""

from aionn.graph.axes.masks import find_padding
from aionn.graph.axes.outline import Outline
from aionn.graph.axes.padding import follow_padding
from aionn.graph.axes.rows import follow_rows
from aionn.graph.axes.rules import PadRule, RowRule

__all__ = ["Outline", "PadRule", "RowRule", "find_padding", "follow_padding", "follow_rows"]
