"""Compare calls that run alone in ONNX Runtime with the same calls in a batch."""

import re

import numpy as np
import onnxruntime
import pytest

from aionn.graph import read_graph
from aionn.graph.axes import Outline
from tests.support.models import parse

_RNG = np.random.default_rng(0)


def _weights(*shape):
    return (_RNG.standard_normal(shape) / 2).astype(np.float32)


def constant(name):
    """What a name stands for: `w4x3` weights, `i2` an integer, `v0_m1` a vector, `f2` a float."""
    if match := re.fullmatch(r"w([\dx]+)", name):
        return _weights(*map(int, match[1].split("x")))
    if match := re.fullmatch(r"([ivfs])((?:m?\d+_?)+)", name):
        numbers = [int(part.replace("m", "-")) for part in match[2].split("_")]
        return np.array(
            numbers if match[1] in "vs" else numbers[0], np.int64 if match[1] in "iv" else np.float32
        )
    named = {"lowest": np.finfo(np.float32).min, "endless": -np.inf, "eps": 1e-5, "tenth": 0.1}
    others = {"yes": np.array(True), "no": np.array(False), "end": np.array([2**63 - 1]), "u0": np.uint8(0)}
    return np.float32(named[name]) if name in named else others.get(name)


def build(inputs, body, outputs="y", opset=21):
    found = {name: constant(name) for name in re.findall(r"\w+", body)}
    domains = [domain for domain in ("com.microsoft", "ai.onnx.ml", "vendor") if f"{domain}." in body]
    constants = {name: value for name, value in found.items() if value is not None}
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, domains, **constants)


def outlined(model):
    return Outline(read_graph(model))


def runner(model, *, optimised=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = str(model) if not hasattr(model, "graph") else model.SerializeToString()
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def sample_call(outline, rng, rows, length, batched, hidden=0.3):
    """Inputs with the rows on the axes in `batched`, and `length` on those named `s`.

    A mask hides about that share of the positions, but never all.
    """
    call = {}
    for name, spec in outline.graph.inputs.items():
        source = rng if name in batched else np.random.default_rng(1)
        shape = [size if isinstance(size, int) else length if size == "s" else 6 for size in spec.shape]
        if name in batched:
            shape[batched[name]] = rows
        if "mask" in name:
            data = source.random(shape) >= hidden
            data[np.arange(shape[0]), source.integers(0, shape[1], shape[0])] = True
        elif spec.dtype.kind == "f":
            data = source.standard_normal(shape)
        else:
            data = source.integers(1, 4, shape)
        call[name] = data.astype(str).astype(object) if spec.dtype == object else data.astype(spec.dtype)
    return call


def assert_batch_matches(run, calls, rows, padding=None, alone=None):
    def padded(name, array):
        if padding is None or name not in padding.fills:
            return array
        axis = padding.input_axes[name]
        widths = [(0, 0)] * array.ndim
        widths[axis] = (0, max(call[name].shape[axis] for call in calls) - array.shape[axis])
        return np.pad(array, widths, constant_values=padding.fills[name])

    checks = (*rows.sizes, *rows.values, *(padding.checks if padding else ()))
    assert all(check.holds(call) for check in checks for call in calls)
    joined = {
        name: np.concatenate([padded(name, call[name]) for call in calls], axis)
        for name, axis in rows.input_axes.items()
    }
    counted, counted_axis = next(iter(rows.input_axes.items()))
    together, start = run(calls[0] | joined), 0
    for call, expected in zip(calls, alone or map(run, calls), strict=True):
        stop = start + call[counted].shape[counted_axis]
        for name, axis in rows.output_axes.items():
            if isinstance(share := together[name], list):
                assert share[start:stop] == [pytest.approx(row, abs=1e-5) for row in expected[name]]
                continue
            if axis is not None:
                share = share.take(range(start, stop), axis)
            for axis in padding.output_axes[name] if padding else ():
                first, first_axis = next(iter(padding.input_axes.items()))
                share = share.take(range(call[first].shape[first_axis]), axis)
            if share.dtype.kind == "f":
                np.testing.assert_allclose(share, expected[name], rtol=1e-3, atol=1e-4, strict=True)
            else:
                np.testing.assert_array_equal(share, expected[name], strict=True)
        start = stop
