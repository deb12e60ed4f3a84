"""`Footprint`: how much memory a run takes, for a graph whose sizes follow from the shapes of its inputs."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from onnx import TensorProto, numpy_helper

from aionn import graph as graphs
from aionn.graph.formula import ShapeFormula
from aionn.graph.model import Graph
from aionn.graph.nesting import contents_of
from aionn.graph.weights import is_stub
from aionn.types.errors import over_memory_limit
from aionn.types.tensors import Shape

# These write no new tensor.
_VIEWS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
# A runtime fuses these into the node before them, or computes them in place, if nothing else reads that.
_IN_PLACE = frozenset({"BatchNormalization", "Clip", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh"})
# What a first guess allows for each element of the inputs: bytes at one time, and heads of attention.
_BYTES = 16
_HEADS = 64
# When every axis of the inputs doubles, memory is taken to grow by no more than two to this power.
_HIGHEST_DEGREE = 5
# A larger constant means "to the end".
_LARGEST_SIZE = 10**8


class _Tensor(NamedTuple):
    """It exists from the node at `born` to that at `last_read`. `formula` is an index."""

    name: str
    formula: int
    itemsize: int
    born: int
    last_read: int


class Footprint:
    """Shape inference takes half a second, so it waits for inputs that a generous guess cannot clear."""

    def __init__(self, graph: Graph, limit: int) -> None:
        self._graph = graph
        self._limit = limit
        free = {
            name: [axis for axis, size in enumerate(spec.shape or ()) if not isinstance(size, int)]
            for name, spec in graph.inputs.items()
        }
        self._free_axes = {name: axes for name, axes in free.items() if axes and graph.fixed_cost}
        self._inferring = threading.Lock()
        self._inferred: tuple[list[ShapeFormula], list[_Tensor]] | None = None
        self._last: tuple[dict[str, Shape], int] | None = None

    def check(self, inputs: Mapping[str, Any]) -> None:
        """Raise if the tensors that exist at one time would take more than the limit. It may block."""
        elements: float = 0
        for name in self._free_axes:
            if name in inputs:
                elements += inputs[name].size or math.inf  # An empty one may still have a long axis.
        if not elements or elements <= self._few_elements:
            return
        shapes = {name: tuple(value.shape) for name, value in inputs.items()}
        if self._guess_for(shapes) <= self._limit or self._is_like_the_last(shapes):
            return
        peak, name, shape = self._peak(shapes)
        if peak > self._limit:
            cause = f"these inputs need {peak:,} bytes, and {name!r} alone has the shape {shape}"
            raise over_memory_limit(cause, self._limit)
        self._last = shapes, peak

    @functools.cached_property
    def _few_elements(self) -> int:
        """So many pass the guess in any shape."""
        counts = (1 << power for power in range(32, -1, -1))
        return next((count for count in counts if self._guess(count, count) <= self._limit), 0)

    def _guess_for(self, shapes: Mapping[str, Shape]) -> int:
        given = [(shapes[name], axes) for name, axes in self._free_axes.items() if name in shapes]
        elements = sum(math.prod(size or 1 for size in shape) for shape, _ in given)
        return self._guess(elements, max(shape[axis] for shape, axes in given for axis in axes))

    def _guess(self, elements: int, longest: int) -> int:
        """Each element becomes a row of the widest layer, or meets each other place, or each pair of them."""
        return _BYTES * elements * max(self._widest, _HEADS * longest, longest**2 // _BYTES)

    @functools.cached_property
    def _widest(self) -> int:
        """The longest axis of a weight, or the most elements that a constant shape asks for."""
        widest = 1
        for tensor in contents_of(self._graph._skeleton).tensors:
            widest = max(widest, *tensor.dims, 1)
            if tensor.data_type == TensorProto.INT64 and not is_stub(tensor) and math.prod(tensor.dims) <= 8:
                sizes = numpy_helper.to_array(tensor).reshape(-1).tolist()
                widest = max(widest, math.prod(size for size in sizes if 0 < size < _LARGEST_SIZE))
        return widest

    def _is_like_the_last(self, shapes: Mapping[str, Shape]) -> bool:
        """It spares the formulas for a sequence that grows by a token with each call."""
        if (last := self._last) is None or last[0].keys() != shapes.keys():
            return False
        growth = 1.0
        for name, before in last[0].items():
            if len(before) != len(shapes[name]) or 0 in before:
                return False
            growth = max(growth, *(new / old for new, old in zip(shapes[name], before, strict=True)), 1.0)
        return growth <= 2 and last[1] * growth**_HIGHEST_DEGREE <= self._limit

    def _peak(self, given: Mapping[str, Shape]) -> tuple[int, str, Shape]:
        """The bytes, and the largest tensor with its shape."""
        with self._inferring:
            formulas, tensors = self._inferred = self._inferred or _lifetimes(self._graph)
        shapes = [formula.evaluate(given) for formula in formulas]
        changes = [0] * (2 + max((tensor.last_read for tensor in tensors), default=0))
        largest: tuple[int, str, Shape] = 0, "", ()
        for tensor in tensors:
            if (shape := shapes[tensor.formula]) is not None:
                size = math.prod(shape) * tensor.itemsize
                changes[tensor.born] += size
                changes[tensor.last_read + 1] -= size
                largest = max(largest, (size, tensor.name, shape))
        return max(itertools.accumulate(changes)), *largest[1:]


def _lifetimes(graph: Graph) -> tuple[list[ShapeFormula], list[_Tensor]]:
    """Of the tensors that nodes compute from the inputs. The others are as good as weights."""
    analysis = graphs.analyse(graph)
    formulas: dict[ShapeFormula, int] = {}
    tensors: dict[str, _Tensor] = {}
    owners = {name: name for name in graph.inputs}
    last_reads: dict[str, int] = {}
    readers = Counter([*graph.inputs, *graph.outputs, *itertools.chain(*map(analysis.reads, analysis.nodes))])
    for place, node in enumerate(analysis.nodes):
        reads = analysis.reads(node)
        if not (read := [owners[name] for name in reads if name in owners]):
            continue
        last_reads.update(dict.fromkeys(read, place))
        is_view = node.op_type in _VIEWS or (node.op_type in _IN_PLACE and readers[reads[0]] == 1)
        for name in filter(None, (value.name for value in node.outputs)):
            owners[name] = owners.get(reads[0], name) if is_view else name
            formula, dtype = analysis.formula(name), analysis.spec(name).dtype
            if owners[name] == name and formula is not None and dtype is not None:
                index = formulas.setdefault(formula, len(formulas))
                tensors[name] = _Tensor(name, index, dtype.itemsize, place, place)
    last_reads.update({owners[name]: len(analysis.nodes) for name in graph.outputs if name in owners})
    return list(formulas), [t._replace(last_read=last_reads.get(t.name, t.born)) for t in tensors.values()]
