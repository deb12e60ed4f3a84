"""The type and shape of every value, with sizes as arithmetic on those of the model's inputs.

`aionn.graph.axes` follows sizes too, but asks which of them differ between two runs, not what they are.
"""

from aionn.graph.inference.walk import Inference

__all__ = ["Inference"]
