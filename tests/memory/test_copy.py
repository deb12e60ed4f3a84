"""`copy` between every two kinds of memory."""

import asyncio
import itertools
import threading

import numpy as np
import pytest

import aionn
from aionn import Memory
from aionn.execution.runtime import _BACKGROUND_WORKERS
from tests.memory.support import Npu, content, filled, roles
from tests.support import fails, models, until
from tests.support.gate import begin

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)
KINDS = ["array", "strided", "shared", "file", "cpu", "npu", "gpu"]


@pytest.fixture
def devices():
    return {"cpu": "cpu", "npu": Npu(), "gpu": Npu("gpu")}


@pytest.fixture
def make(engine, devices, tmp_path):
    loaded, numbers = [], itertools.count()

    async def make(kind, shape=VALUES.shape, dtype="float"):
        if kind in devices:
            declared = f"{dtype}[{', '.join('?' * len(shape))}]"
            graph = models.parse(f"g ({declared} x) => ({declared} y) {{ y = Neg(x) }}")
            loaded.append(await engine.load(graph, devices=[devices[kind]]))
            return await engine.allocate(roles(loaded[-1]), shape)
        zeros = np.zeros(shape, np.float32)
        if kind == "file":
            zeros.tofile(path := tmp_path / str(next(numbers)))
            return Memory.from_file(path)
        return (
            Memory.shared(zeros.nbytes)
            if kind == "shared"
            else zeros
            if kind == "array"
            else zeros.T.copy().T
        )

    return make


@pytest.mark.parametrize(("first", "second"), list(itertools.product(KINDS, repeat=2)))
async def test_it_copies_between_any_two_kinds(make, first, second):
    source, target, result = await make(first), await make(second), np.zeros_like(VALUES)
    await aionn.copy(VALUES, source)
    await aionn.copy(source, target)
    await aionn.copy(-VALUES, source)
    await aionn.copy(target, result)
    assert result.tolist() == VALUES.tolist()


async def test_a_device_copies_its_own_way_and_to_another_through_the_host(make, devices):
    source, near, far = await make("npu"), await make("npu"), await make("gpu")
    await aionn.copy(VALUES, source)
    await aionn.copy(source, near)
    await aionn.copy(source, far)
    assert (devices["npu"].log, devices["gpu"].log) == (["write", "copy", "read"], ["write"])


@pytest.mark.parametrize("kind", ["cpu", "npu"])
async def test_copying_to_itself_does_nothing(make, kind):
    memory = await make(kind)
    await aionn.copy(memory, memory)
    assert not memory.initialized
    await aionn.copy(VALUES, memory)
    await aionn.copy(memory, memory)
    assert await content(memory) == VALUES.tolist()


@pytest.mark.parametrize("kind", ["cpu", "npu"])
async def test_a_wrong_source_is_refused_and_leaves_dst_uninitialised(make, kind):
    target, closed, integers = await make(kind), await make("shared"), await make("gpu", dtype="int32")
    closed.close()
    await aionn.copy(VALUES.astype(np.int32), integers)
    for source, code, match in [
        (await make(kind), "BAD_DATA", "uninitialised"),
        (Memory.shared(20), "BAD_DATA", "20 bytes"),
        (integers, "BAD_DATA", "int32"),
        (VALUES.reshape(3, 2), "BAD_DATA", "shape"),
        (VALUES.ravel(), "BAD_DATA", "shape"),
        (VALUES.astype(">f4"), "BAD_DATA", ">f4"),
        (VALUES.tolist(), "BAD_DATA", "src must be"),
        (np.ma.array(VALUES), "BAD_DATA", "src must be"),
        (VALUES.astype(object), "BAD_DATA", "src must be"),
        (closed, "BAD_STATE", "closed"),
    ]:
        await aionn.copy(VALUES, target)
        assert target.initialized
        with fails(code, match=match):
            await aionn.copy(source, target)
        assert not target.initialized


async def test_a_wrong_destination_is_refused():
    for target in (Memory.shared(28), np.broadcast_to(VALUES, (2, 3)), bytearray(24), None):
        with fails("BAD_DATA"):
            await aionn.copy(VALUES, target)


async def test_unknown_dimensions_take_the_sources(make):
    rows, anything = await make("npu", (None, 3)), await make("npu", (None, None))
    for source, shape in [(VALUES, (2, 3)), (VALUES[:0], (0, 3)), (Memory.shared(48), (4, 3))]:
        await aionn.copy(source, rows)
        await aionn.copy(rows, anything)
        assert rows.shape == anything.shape == shape
    with fails("BAD_DATA", match="a multiple of 12"):
        await aionn.copy(Memory.shared(16), rows)
    with fails("BAD_DATA", match="no shape"):
        await aionn.copy(Memory.shared(16), anything)


async def test_a_devices_failure_is_the_cause(make, devices):
    memory = await make("npu")
    await aionn.copy(VALUES, memory)
    devices["npu"].io_fault = OSError("bus error")
    with fails("OP_FAILED") as raised:
        await aionn.copy(VALUES, memory)
    assert raised.value.__cause__ is devices["npu"].io_fault
    assert not memory.initialized


async def test_views_may_overlap_and_a_view_initialises_its_memory(make):
    counts = np.arange(10_000_000, dtype=np.int32)
    await aionn.copy(counts[:-1], counts[1:])
    assert (counts[1:] == np.arange(len(counts) - 1)).all()
    memory = await make("cpu")
    view = memory.array(np.float32, (2, 3))
    view[:] = VALUES
    await aionn.copy(view, memory)
    assert await content(memory) == VALUES.tolist()


@pytest.mark.parametrize("order", ["C", "F"])
async def test_a_large_copy_is_exact(order):
    source = np.arange(3 * 3_000_001, dtype=np.int32).reshape(1, 3, -1)
    target = np.zeros(source.shape, np.int32, order)
    await aionn.copy(source, target)
    assert np.array_equal(source, target)


async def test_a_large_copy_leaves_the_loop_free_and_stops_when_cancelled(engine, monkeypatch):
    size = 16_000_000
    model = await engine.load(models.double())
    target = await filled(engine, roles(model), np.zeros(size, np.float32))
    view, proceed, real = target.array(np.float32, size), threading.Event(), np.copyto
    monkeypatch.setattr(np, "copyto", lambda *arrays: (real(*arrays), proceed.wait(30)))
    copying = await begin(aionn.copy(np.ones(size, np.float32), target))
    await until(lambda: view[0] == 1)
    copying.cancel()
    await asyncio.sleep(0)
    assert not copying.done()  # It still uses both.
    proceed.set()
    await asyncio.wait([copying])
    assert (copying.cancelled(), target.initialized, view[-1]) == (True, False, 0)
    await until(lambda: all(thread.name != "aionn-copy" for thread in threading.enumerate()))


async def test_a_copy_that_has_not_begun_is_cancelled_at_once(make, devices):
    npu, targets = devices["npu"], [await make("npu") for _ in range(_BACKGROUND_WORKERS + 2)]
    npu.open_way.clear()
    *ahead, last = [await begin(aionn.copy(VALUES, target)) for target in targets]
    await until(lambda: len(npu.log) == _BACKGROUND_WORKERS)
    last.cancel()
    await asyncio.wait([last])
    assert not any(copying.done() for copying in ahead)
    npu.open_way.set()
    await asyncio.gather(*ahead)
    assert (len(npu.log), targets[-1].initialized) == (len(ahead), False)


async def test_a_copy_is_a_dependency_as_a_task(engine):
    model = await engine.load(models.double(), devices=[Npu()])
    memory = await engine.allocate(roles(model))
    uploaded = asyncio.create_task(aionn.copy(VALUES[1], memory))
    outputs = await model.execution({"x": memory}).start_compute_with_dependencies([uploaded])
    assert outputs["y"].tolist() == [6, 8, 10]
