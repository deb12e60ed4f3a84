"""Rewrite a float32 model so that its weight products are computed in 8-bit integers.

`layers` finds what can be rewritten, `scaling` has the arithmetic, and `rewrite` builds the new graph from
ONNX Runtime's own ops. Activations get a scale for each row or block, so a row never depends on another.
"""

from aionn.graph.int8.layers import Layers
from aionn.graph.int8.rewrite import VERSION, Form, Quantized

__all__ = ["VERSION", "Form", "Layers", "Quantized"]
