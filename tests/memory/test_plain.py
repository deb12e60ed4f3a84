"""Plain bytes: shared memory and mapped files."""

import gc
import os
import pickle
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import aionn
from aionn import Memory
from tests.support import fails, models, scripts

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, fork and sparse files")


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "tensors"
    np.arange(6, dtype=np.float32).tofile(path)
    return path


def test_shared_memory_is_zeroed_and_its_views_see_each_other():
    with Memory.shared(16) as memory:
        assert (memory.device, memory.initialized, memory.nbytes) == (None, True, 16)
        assert (memory.dtype, memory.shape, repr(memory)) == (None, None, "<Memory: 16 bytes>")
        memory.array(np.int32, (), offset=8)[()] = 7
        assert memory.array("i4", (2, 2)).tolist() == [[0, 0], [7, 0]]
        assert memory.array(ml_dtypes.bfloat16, 8).dtype == ml_dtypes.bfloat16
        assert memory.array(np.int64, (0, 3), offset=16).shape == (0, 3)
    assert Memory.shared(0).array(np.float32, 0).size == 0


@pytest.mark.parametrize("offset", [0, 1, 64])
async def test_views_are_inputs_and_outputs_at_any_offset(engine, offset):
    model, memory = await engine.load(models.double()), Memory.shared(128)
    x, y = memory.array(np.float32, 3, offset), memory.array(np.float32, 3, offset + 12)
    x[:] = 1, 2, 3
    await model.run({"x": x}, {"y": y})
    assert memory.array(np.float32, 6, offset).tolist() == [1, 2, 3, 2, 4, 6]
    with fails("BAD_DATA", match="shares memory"):
        await model.run({"x": x}, {"y": memory.array(np.float32, 3, offset + 8)})
    for inputs, outputs in [({"x": memory}, None), ({"x": x}, {"y": memory})]:
        with fails("BAD_DATA", match=r"memory\.array"):
            await model.run(inputs, outputs)


@pytest.mark.parametrize(
    "arguments",
    [
        *[("f4", shape) for shape in (5, -1, (2, None), 1.0, "2", True, np.array(1.5), (0, 2**70))],
        *[("f4", 1, offset) for offset in (13, -1, 0.0, None)],
        *[(dtype, 1) for dtype in (object, str, None, "nonsense", "(2,)f4", 3)],
    ],
)
def test_a_wrong_view_is_refused(arguments):
    with fails("BAD_DATA"):
        Memory.shared(16).array(*arguments)


def test_wrong_ways_to_make_one_are_refused(tmp_path):
    for make in (
        *(lambda size=size: Memory.shared(size) for size in (-1, 1.5, True, "8", None)),
        *(lambda path=path: Memory.from_file(path) for path in (tmp_path / "absent", 0, None, "a\0b")),
        lambda: Memory(16),
        lambda: pickle.dumps(Memory.shared(1)),
    ):
        with fails("BAD_DATA"):
            make()
    with fails("UNMAPPABLE"):
        Memory.from_file(tmp_path)
    with fails("OUT_OF_MEMORY"):
        Memory.shared(2**70)


async def test_an_output_reaches_the_file(engine, file):
    model, memory = await engine.load(models.double()), Memory.from_file(file)
    await model.run({"x": memory.array("f4", 3)}, {"y": memory.array("f4", 3, 12)})
    assert np.fromfile(file, np.float32).tolist() == [0, 1, 2, 0, 2, 4]


@pytest.mark.parametrize("by_permissions", [True, False])
async def test_a_read_only_file_is_an_input_but_no_output(engine, file, by_permissions):
    if by_permissions:
        file.chmod(0o444)
    model = await engine.load(models.double())
    memory = Memory.from_file(file, writable=None if by_permissions else False)
    assert (await model(memory.array("f4", 2, 16)))["y"].tolist() == [8, 10]
    with fails("BAD_DATA", match="read-only"):
        await model.run({"x": [1]}, {"y": memory.array("f4", 1)})
    with fails("BAD_DATA", match="read-only"):
        await aionn.copy(Memory.shared(24), memory)


def test_an_empty_file_is_empty_memory(file):
    file.write_bytes(b"")
    assert Memory.from_file(file).nbytes == 0


@linux_only
async def test_memory_may_be_larger_than_four_gibibytes(engine, file):
    os.truncate(file, 5 << 30)
    model, memory = await engine.load(models.double()), Memory.from_file(file)
    assert memory.array(np.uint8, 5 << 30).size == memory.nbytes == 5 << 30
    await model.run({"x": memory.array("f4", 3)}, {"y": memory.array("f4", 3, 4 << 30)})
    assert np.fromfile(file, np.float32, 3, offset=4 << 30).tolist() == [0, 2, 4]
    assert np.fromfile(file, np.float32, 3).tolist() == [0, 1, 2]
    file.unlink()


@linux_only
def test_closing_refuses_new_uses_and_frees_it_with_its_last_view(file):
    def held():
        maps = Path("/proc/self/maps").read_text()
        return maps.count("memfd:aionn") + maps.count(str(file)), len(os.listdir("/proc/self/fd"))

    gc.collect()
    before = held()
    for make in (lambda: Memory.shared(24), lambda: Memory.from_file(file)):
        make()
        memory = make()
        view = memory.array("f4", 6)
        memory.close()
        memory.close()
        view[0] = 1
        assert (memory.initialized, repr(memory), held()[0]) == (False, "<Memory: closed>", before[0] + 1)
        with fails("BAD_STATE", match="closed"):
            memory.array("f4", 6)
        del view
        assert held() == before


@linux_only
async def test_shared_memory_is_shared_with_a_forked_child_and_has_no_name_to_leak():
    lines = await scripts.output_of("""
        import warnings

        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        memory = aionn.Memory.shared(1 << 20)
        if not (pid := os.fork()):
            asyncio.run(aionn.copy(np.full(1 << 20, 7, np.uint8), memory))
            os._exit(0)
        os.waitpid(pid, 0)
        print(np.unique(memory.array("u1", 1 << 20)))
        with open("/proc/self/maps") as maps:
            print([line.split()[-1] for line in maps if "memfd:aionn" in line])
    """)
    assert lines == ["[7]", "['(deleted)']"]


@pytest.mark.parametrize("devices", [None, ["isolated:cpu"]], ids=["cpu", "isolated"])
async def test_a_file_that_is_shortened_under_an_execution_fails_it(engine, file, devices):
    os.truncate(file, 1 << 20)
    model, memory, fence = (
        await engine.load(models.double(), devices=devices),
        Memory.from_file(file),
        aionn.Event(),
    )
    kept, lost = memory.array("f4", 3), memory.array("f4", 3, offset=1 << 19)
    await model.run({"x": kept}, {"y": lost})
    events = [
        model.execution(*arguments).start_compute_with_dependencies([fence])
        for arguments in [
            ({"x": lost},),
            ({"x": lost[::-2]},),
            ({"x": lost.view("i4")},),
            ({"x": kept}, {"y": lost}),
        ]
    ]
    os.truncate(file, 24)
    fence.set()
    for event in events:
        with fails("BAD_DATA", match="was shortened"):
            await event
    with fails("BAD_DATA", match="was shortened"):
        memory.array("f4", 7)
    assert ((await model(kept))["y"].tolist(), file.stat().st_size) == ([0, 2, 4], 24)


async def test_a_file_may_be_shortened_while_the_device_computes(file):
    os.truncate(file, 1 << 20)
    view, resumed = Memory.from_file(file).array("f4", 1 << 18), []

    def shorten(x):
        os.truncate(file, 0)
        resumed.append(x[-1])
        return x

    async with aionn.Engine() as engine:
        engine.register_op("Shorten", shorten, domain="my")
        source = models.parse("g (float[n] x) => (float[n] y) { y = my.Shorten(x) }", domains=["my"])
        outputs = await (await engine.load(source))(view)
    assert (outputs["y"][:3].tolist(), resumed) == ([0, 1, 2], [0])


async def test_a_view_with_holes_is_read_from_the_file_as_it_is(engine, file):
    content = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)
    content.tofile(file)
    model, view = await engine.load(models.double()), Memory.from_file(file).array("f4", content.shape)
    for part in (np.s_[:, 5], np.s_[::-3, 0], np.s_[7, ::-1], np.s_[9, 4:4]):
        np.testing.assert_array_equal((await model(view[part]))["y"], 2 * content[part])


async def test_a_shortened_file_fails_a_call_that_has_become_routine(engine, file):
    model, view = await engine.load(models.double()), Memory.from_file(file).array("f4", 6)
    for _ in range(20):
        await model(view)
    os.truncate(file, 0)
    with fails("BAD_DATA", match="was shortened"):
        await model(view)


@pytest.mark.parametrize("nbytes", [1 << 10, 1 << 25])
async def test_a_shortened_file_fails_a_copy(engine, file, nbytes):
    os.truncate(file, nbytes)
    memory, other = Memory.from_file(file), np.zeros(nbytes, np.uint8)
    view, half = memory.array("u1", nbytes), nbytes // 2
    os.truncate(file, 0)
    for sides in [(memory, other), (other, memory), (view[::2], Memory.shared(half)), (view[1:], view[:-1])]:
        with fails("BAD_DATA", match="was shortened"):
            await aionn.copy(*sides)
    assert file.stat().st_size == 0


@pytest.mark.parametrize("part", [np.s_[:, 1], np.s_[::-1], np.s_[1:, ::-2], np.s_[0, 0, ...], np.s_[:, 1:3]])
async def test_a_copy_into_a_file_leaves_the_holes_of_a_view_alone(file, part):
    expected = np.arange(6, dtype=np.float32).reshape(2, 3)
    expected[part] += 10
    await aionn.copy(np.array(expected[part]), Memory.from_file(file).array("f4", (2, 3))[part])
    assert np.fromfile(file, np.float32).tolist() == expected.ravel().tolist()
