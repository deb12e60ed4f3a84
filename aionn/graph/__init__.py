"""Reading ONNX models, inferring their shapes and cutting them into pieces."""

from aionn.graph.hub import fetch
from aionn.graph.model import Graph
from aionn.graph.reading import ModelSource, read_graph

__all__ = ["Graph", "ModelSource", "fetch", "read_graph"]
