"""Reading ONNX models, inferring their shapes and cutting them into pieces."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from aionn.graph.formula import ShapeFormula
from aionn.graph.hub import fetch
from aionn.graph.model import Graph
from aionn.graph.reading import ModelSource, read_graph, weight_files_of

if TYPE_CHECKING:
    from aionn.graph.analysis import Analysis, analyse
else:

    def __getattr__(name: str) -> object:
        # The analysis imports onnx-ir and with it SymPy, which a model that runs whole never needs.
        if name in ("Analysis", "analyse"):
            return getattr(importlib.import_module("aionn.graph.analysis"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Analysis",
    "Graph",
    "ModelSource",
    "ShapeFormula",
    "analyse",
    "fetch",
    "read_graph",
    "weight_files_of",
]
