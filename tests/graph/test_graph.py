"""A `Graph` keeps giving the model that was read, at little cost."""

import gc
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import psutil
import pytest
from onnx import TensorProto, helper, numpy_helper

from aionn import BadStateError
from aionn.graph import read_graph, storage, writing
from tests.graph.samples import X, adder, run, save_external
from tests.support.models import counter, mlp, parse

LARGE = 400_000


def assert_is_adder(graph, size=LARGE):
    weights = np.arange(size, dtype=np.float32)
    np.testing.assert_array_equal(run(graph, {"x": X})["y"], weights + X)
    np.testing.assert_array_equal(numpy_helper.to_array(graph.to_proto().graph.initializer[0]), weights)


@pytest.fixture
def path(tmp_path):
    onnx.save(adder(LARGE), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


async def test_minilm_is_read_without_its_weights(minilm_path):
    tracemalloc.start()
    try:
        graph = read_graph(minilm_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**21
    assert graph._skeleton.ByteSize() < 2**19
    assert graph.weight_bytes == pytest.approx(90e6, rel=0.01)
    assert list(graph.inputs) == ["input_ids", "attention_mask", "token_type_ids"]
    assert graph.fixed_cost
    with graph.open() as source:
        assert source == str(minilm_path)


def test_tensors_in_every_encoding_and_place_come_back():
    values = np.arange(5000)
    model = parse("g () => (float[n] c) { }")
    for name in ("FLOAT", "DOUBLE", "INT32", "INT64", "UINT64", "FLOAT16"):
        model.graph.initializer.append(helper.make_tensor(name, getattr(TensorProto, name), [5000], values))
    model.graph.initializer.append(numpy_helper.from_array(values.astype(str).astype(object), "words"))
    constant = numpy_helper.from_array(values.astype(np.float32))
    model.graph.node.append(helper.make_node("Constant", [], ["c"], value=constant))
    graph = read_graph(model.SerializeToString())
    assert not graph._skeleton.graph.node[0].attribute[0].t.raw_data
    back = graph.to_proto().graph
    assert back.node == model.graph.node
    for got, wanted in zip(back.initializer, model.graph.initializer, strict=True):
        np.testing.assert_array_equal(numpy_helper.to_array(got), numpy_helper.to_array(wanted), strict=True)


def test_a_relative_path_survives_chdir(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    graph = read_graph(path.name)
    monkeypatch.chdir(path.parent.parent)
    assert_is_adder(graph)


@pytest.mark.parametrize("has_proc", [True, False])
@pytest.mark.parametrize("size", [5000, LARGE])
@pytest.mark.parametrize("victim", ["model.onnx", "w.bin", "inline"])
def test_the_original_survives_replacing_and_deleting(tmp_path, monkeypatch, victim, size, has_proc):
    if not has_proc:
        monkeypatch.setattr(storage.FileBlob, "descriptor_path", lambda self: None)
        monkeypatch.delattr(os, "pread")
    path = save_external(adder(size), tmp_path)
    if victim == "inline":
        onnx.save(adder(size), victim := path)
    graph = read_graph(path)
    (tmp_path / "new").write_bytes(bytes((tmp_path / victim).stat().st_size))
    (tmp_path / "new").replace(tmp_path / victim)
    assert_is_adder(graph, size)
    (tmp_path / victim).unlink()
    assert_is_adder(graph, size)


def test_overwriting_in_place_is_an_error(path):
    os.utime(path, (0, 0))
    graph = read_graph(path)
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(BadStateError, match="overwritten"):
        run(graph, {"x": X})
    with pytest.raises(BadStateError, match="overwritten"):
        graph.to_proto()


def test_a_swap_while_a_runtime_reads_is_an_error(path):
    onnx.save(adder(3), path.with_name("new"))
    with pytest.raises(BadStateError, match="changed while"), read_graph(path).open():
        path.with_name("new").replace(path)


def test_sources_in_memory_are_copied_and_left_alone():
    proto, data = adder(LARGE), bytearray(adder(LARGE).SerializeToString())
    weights = np.arange(LARGE, dtype=np.float32)
    model = ir.from_proto(adder(1))
    model.graph.initializers["w"].shape = None
    model.graph.initializers["w"].const_value = tensor = ir.Tensor(weights, name="its own name")
    graphs = [read_graph(source) for source in (proto, data, model)]
    assert proto == adder(LARGE)
    assert model.graph.initializers["w"].const_value is tensor
    assert tensor.name == "its own name"
    proto.Clear()
    data.clear()
    weights.fill(0)
    for graph in graphs:
        assert_is_adder(graph)


def test_a_model_too_large_for_protobuf_gets_a_weights_file(monkeypatch):
    monkeypatch.setattr(writing, "PROTOBUF_LIMIT", 2**20)
    monkeypatch.setattr("aionn.graph.model.PROTOBUF_LIMIT", 2**20)
    graph = read_graph(adder(LARGE))
    with graph.open() as source:
        assert Path(source).stat().st_size < 1000
    assert not Path(source).parent.exists()
    assert_is_adder(graph)


def test_several_threads_open_one_graph():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_is_adder, [read_graph(adder(LARGE))] * 8))


def test_closing_or_dropping_releases_the_file(path):
    def is_open():
        return str(path.resolve()) in [file.path for file in psutil.Process().open_files()]

    graph = read_graph(path)
    assert is_open()
    graph.close()
    assert not is_open()
    with pytest.raises(BadStateError, match="closed"):
        graph.to_proto()
    read_graph(path)
    gc.collect()
    assert not is_open()


def test_has_loop():
    assert read_graph(counter()).has_loop
    assert not read_graph(mlp()).has_loop
    called = parse("g (int64 n) => (float y) { y = local.f(n) }", domains=["local"])
    body = counter().graph.node
    called.functions.append(helper.make_function("local", "f", ["n"], ["total"], body, called.opset_import))
    assert read_graph(called).has_loop


@pytest.mark.parametrize(
    ("body", "is_fixed"),
    [
        ("y = Add(x, x)", True),
        ("s = Shape(x) y = Expand(x, s)", True),
        ("y = Gather(x, k)", True),
        ("y = Expand(x, k)", False),
        ("s = Shape(x) t = Add(s, k) y = Tile(x, t)", False),
        ("y = ConstantOfShape(k)", False),
        ("y = NonZero(x)", False),
        ("y = Cast<to = 8>(x)", False),
    ],
)
def test_fixed_cost(body, is_fixed):
    assert read_graph(parse(f"g (float[n] x, int64[1] k) => (y) {{ {body} }}")).fixed_cost is is_fixed
