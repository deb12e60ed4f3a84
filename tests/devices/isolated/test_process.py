"""How the child starts, and that nothing of it outlives the parent."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

import aionn
from aionn.devices import IsolatedDevice
from aionn.testing import FakeDevice
from tests.support import attempts, fails, models, scripts, until
from tests.support.gate import x

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc and parent-death signal")

UNGUARDED = """
import asyncio, numpy, aionn
print("top level")
model = asyncio.run(aionn.load("model.onnx", devices=["isolated:cpu"]))
print(asyncio.run(model(numpy.ones(1, "float32")))["y"])
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def shared_bytes(pid):
    return sum(area.size for area in psutil.Process(pid).memory_maps() if "memfd:aionn" in area.path)


@pytest.mark.parametrize("how", [["script.py"], ["-i", "-q"]], ids=["script", "REPL"])
def test_it_starts_without_a_main_guard(tmp_path, how):
    (tmp_path / "script.py").write_text(UNGUARDED)
    (tmp_path / "model.onnx").write_bytes(models.double().SerializeToString())
    ended = subprocess.run(
        [sys.executable, *how], input=UNGUARDED, cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert (ended.returncode, ended.stdout, ended.stderr.strip("> \n")) == (0, "top level\n[2.]\n", "")


async def test_the_child_outlives_the_thread_that_opened_it_and_not_its_device():
    device = IsolatedDevice("reference")
    thread = threading.Thread(target=device.open)
    thread.start()
    await until(lambda: not thread.is_alive(), 60)
    child = psutil.Process(device.pid)
    async with aionn.Engine() as engine:
        assert (await (await engine.load(models.double(), devices=[device])).run(x(4)))["y"] == 8
    assert device.pid == child.pid
    assert not child.net_connections("inet")
    assert child.environ()["ORT_DISABLE_TELEMETRY"] == "1"
    del device, engine
    await until(lambda: gc.collect() is None or not child.is_running())


async def test_a_lazy_device_starts_on_first_use():
    device = IsolatedDevice("cpu", 3, lazy=True)
    device.open()
    assert (device.pid, device.workers, device.speed) == (None, 3, 1)
    tensor = await asyncio.to_thread(device.allocate, np.dtype(np.int8), (2,))
    assert device.pid is not None
    device.close()
    with fails("DEAD_OBJECT"):
        tensor.read()


async def test_an_entry_point_is_loaded_only_in_the_child(engine, tmp_path, monkeypatch):
    (tmp_path / "zenith_driver.py").write_text("from aionn.testing import FakeDevice as make\n")
    (info := tmp_path / "zenith-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: zenith\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[aionn.devices]\nzenith = zenith_driver:make\n")
    monkeypatch.syspath_prepend(tmp_path)
    model = await engine.load(models.double(), devices=["isolated:zenith:slot"])
    assert attempts((await model.run(x(1))).report) == [(0, "isolated:zenith:slot", "NO_ERROR")]
    assert "zenith_driver" not in sys.modules


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("isolated:cpuu", "no device 'cpuu'"),
        ("isolated", "as in 'isolated:cpu'"),
        ("isolate:cpu", "isolated:cpu"),
    ],
)
async def test_a_wrong_name_is_an_unavailable_device(engine, name, words):
    with fails("UNAVAILABLE_DEVICE", match=words):
        await engine.load(models.double(), devices=[name], fallback=True)


async def test_a_child_that_cannot_start_says_why(engine, tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise ImportError('built for another processor')")
    monkeypatch.syspath_prepend(tmp_path)
    with fails("UNAVAILABLE_DEVICE", match="ImportError: built for another processor"):
        await engine.load(models.double(), devices=["isolated:cpu"])
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with fails("UNAVAILABLE_DEVICE", match="No such file"):
        await engine.load(models.double(), devices=["isolated:cpu"])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: IsolatedDevice(FakeDevice("npu", supports=lambda node: True)), "cannot be pickled"),
        (
            lambda: IsolatedDevice(type("Npu", (FakeDevice,), {"__module__": "__main__"})("npu")),
            "main script",
        ),
        (lambda: IsolatedDevice(FakeDevice), "needs a name"),
        (lambda: IsolatedDevice("cpu", threads=0), "threads"),
        (lambda: IsolatedDevice(FakeDevice("npu"), lazy=True), "cannot be lazy"),
    ],
)
def test_what_cannot_reach_a_child_is_refused_at_once(make, words):
    with fails("BAD_DATA", match=words):
        make()


@on_linux
async def test_a_killed_parent_takes_along_a_child_that_holds_the_gil_despite_a_fork(tmp_path):
    program = """
        import pathlib
        from tests.devices.isolated.puppet import HOLD_GIL, puppet_show
        async def main():
            async with puppet_show(pathlib.Path(sys.argv[1])) as (puppet, device, model):
                call = await begin(model.run(x(HOLD_GIL)))
                await puppet.reaches(f"run {HOLD_GIL}")
                if not (fork := os.fork()):
                    time.sleep(60)
                    os._exit(0)
                print(f"{device.pid} {fork}\\n", end="")
                await call
        asyncio.run(main())
    """
    async with scripts.started(program, tmp_path) as parent:
        child, fork = map(int, (await parent.stdout.receive()).split())
        try:
            parent.kill()
            await until(lambda: has_ended(child))
        finally:
            os.kill(fork, signal.SIGKILL)


async def test_neither_ctrl_c_nor_a_fork_disturbs_the_child_and_exit_ends_it():
    program = """
        import gc, signal, warnings
        from aionn.devices import IsolatedDevice
        warnings.simplefilter("ignore", DeprecationWarning)
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, lambda *_: print("interrupted"))
        device = IsolatedDevice("cpu")
        model = asyncio.run(aionn.load(models.double(), devices=[device]))
        tensor, pid = device.allocate(np.dtype(np.int8), (1,)), device.pid
        tensor.write(np.array([7], np.int8))
        os.killpg(os.getpid(), signal.SIGINT)
        if not (fork := os.fork()):
            tensor.close()
            device.close()
            del tensor, device, model
            gc.collect()
            sys.exit(0)
        print(os.waitpid(fork, 0)[1], asyncio.run(model.run(x(2)))["y"], tensor.read(), device.pid == pid)
        print(pid)
    """
    *lines, pid = await scripts.output_of(program)
    assert lines == ["interrupted", "0 [4.] [7] True"]
    assert not psutil.pid_exists(int(pid))


async def test_running_out_of_shared_memory_is_an_error_on_either_side():
    program = """
        import resource
        # Shared memory counts as a file, in this process and in its child.
        resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, 4 << 20))
        async def main():
            text = "g (float[n] x, int64[1] size) => (float[m] y) { y = Expand(x, size) }"
            model = await aionn.load(models.parse(text), devices=["isolated:cpu"])
            for given, wanted in [(2 << 20, 2 << 20), (1, 2 << 20), (1, 3)]:
                try:
                    print((await model(np.ones(given, np.float32), np.array([wanted])))["y"])
                except aionn.AionnError as error:
                    print(error.code.name, "shared memory" in str(error))
        asyncio.run(main())
    """
    assert await scripts.output_of(program) == ["OUT_OF_MEMORY True", "OUT_OF_MEMORY True", "[1. 1. 1.]"]


@on_linux
async def test_large_segments_are_given_up_when_calls_get_small_or_stop(engine, isolated_cpu):
    model, large = await engine.load(models.double(), devices=[isolated_cpu]), np.ones(4 << 20, np.float32)
    await model(large)
    assert 2 * large.nbytes <= shared_bytes(isolated_cpu.pid) < 3 * large.nbytes
    for _ in range(50):
        await model.run(x(1))
    assert shared_bytes(isolated_cpu.pid) < 1 << 20
    await model(large)
    await until(lambda: shared_bytes(isolated_cpu.pid) < 1 << 20)
    assert (await model.run(x(1)))["y"] == 2
