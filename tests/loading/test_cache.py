"""`cache_dir`: what makes a hit, and that no entry can give a wrong answer."""

import asyncio
import hashlib
import json
import os
import sys
import time

import numpy as np
import onnx
import pytest
from structlog.testing import capture_logs

import aionn
from aionn.devices import ProviderDevice
from tests.support import fails, models
from tests.support.measured import Unrated


def adder(value, size=4):
    weights = np.full(size, value, np.float32)
    return models.parse("g (float[1] x) => (float[n] y) { y = Add(x, w) }", w=weights)


async def answer(source, folder, **options):
    """The model's first output value, and the cache's log events."""
    with capture_logs() as logs:
        async with aionn.Engine() as engine:
            model = await engine.load(source, cache_dir=folder, **options)
            value = (await model([1.0]))["y"][0]
    return value, [entry["event"] for entry in logs if entry["event"].startswith("cache.")]


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


async def test_a_second_load_restores_instead_of_compiling(tmp_path):
    device = Unrated("device")
    for _ in range(3):
        assert (await answer(adder(1), tmp_path, devices=[device]))[0] == 2
    assert (device.compiled, device.restored) == (1, 2)


async def test_the_cpu_restores_piper_with_the_same_result(tmp_path, engine, piper_path):
    with capture_logs() as logs:
        cold, warm = [await engine.load(piper_path, cache_dir=tmp_path) for _ in range(2)]
    assert [entry["event"] for entry in logs].count("cache.hit") == 1
    results = [(await model.run(models.phonemes(8)))["output"] for model in (cold, warm)]
    np.testing.assert_allclose(*results, atol=1e-6)


async def test_the_key_covers_content_device_and_version(tmp_path):
    assert await answer(adder(1), tmp_path) == (2, [])
    assert await answer(adder(1), tmp_path) == (2, ["cache.hit"])
    assert await answer(adder(5), tmp_path) == (6, [])
    for device in (Unrated("a"), Unrated("b"), Unrated("a", version="2")):
        assert await answer(adder(1), tmp_path, devices=[device]) == (2, [])


def test_a_providers_options_are_part_of_its_version():
    devices = [ProviderDevice("CPUExecutionProvider", {"use_arena": value}) for value in (0, 0, 1)]
    for device in devices:
        device.open()
        device.close()
    assert devices[0].version == devices[1].version != devices[2].version


@pytest.mark.parametrize("external", [False, True])
async def test_weights_that_change_under_the_same_name_size_and_date_are_seen(
    tmp_path, monkeypatch, external
):
    # Old enough for its digest to be remembered.
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 60)
    for value in (1, 7):
        folder = tmp_path / "model"
        folder.mkdir(exist_ok=True)
        (folder / "weights").unlink(missing_ok=True)
        onnx.save(
            adder(value, 400_000), folder / "m.onnx", save_as_external_data=external, location="weights"
        )
        for file in files(folder):
            os.utime(file, (1e9, 1e9))
        for expected in ([], ["cache.hit"]):
            found = await answer(folder / "m.onnx", tmp_path / "cache", devices=[Unrated("device")])
            assert found == (value + 1, expected)


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("harm", [flipped, lambda data: data[:-1], lambda data: b"", lambda data: None])
@pytest.mark.parametrize("victim", ["record", "*.bin"])
async def test_a_damaged_entry_is_rebuilt(tmp_path, harm, victim):
    await answer(adder(1), tmp_path)
    (file,) = tmp_path.rglob(victim)
    if (data := harm(file.read_bytes())) is None:
        file.unlink()
    else:
        file.write_bytes(data)
    assert await answer(adder(1), tmp_path) == (2, [])
    assert await answer(adder(1), tmp_path) == (2, ["cache.hit"])
    assert len(files(tmp_path)) == 2


async def test_an_entry_that_the_driver_cannot_use_is_compiled_again(tmp_path):
    device = Unrated("device")
    await answer(adder(1), tmp_path, devices=[device])
    device.restore = lambda graph, path: 1 / 0
    assert await answer(adder(1), tmp_path, devices=[device]) == (2, ["cache.unusable"])


async def test_format_1_is_as_documented(tmp_path):
    await answer(adder(1), tmp_path)
    payload, record = files(tmp_path)
    key = record.parent.name
    assert record == tmp_path / "v1" / "compiled" / key / "record"
    checksum, text = record.read_bytes().split(b"\n")
    assert checksum.decode() == hashlib.sha256(key.encode() + text).hexdigest()
    assert json.loads(text) == {"payload": payload.name}


async def test_processes_share_a_cache(tmp_path):
    onnx.save(models.mlp(), tmp_path / "m.onnx")
    script = """
import asyncio, shutil, sys, aionn, numpy as np
async def main():
    sums = set()
    for turn in range(30):
        async with await aionn.load("m.onnx", cache_dir="cache") as model:
            sums.add(float((await model(np.ones((1, 32))))["y"].sum()))
        if turn % 7 == int(sys.argv[1]):
            shutil.rmtree("cache", ignore_errors=True)
    print(*sums)
asyncio.run(main())
"""
    children = [
        await asyncio.create_subprocess_exec(sys.executable, "-c", script, str(n), cwd=tmp_path, stdout=-1)
        for n in range(3)
    ]
    expected = models.bare_run(models.mlp(), {"x": np.ones((1, 32), np.float32)})["y"].sum()
    for child in children:
        assert float((await child.communicate())[0]) == pytest.approx(expected)


async def test_a_cache_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    assert await answer(adder(1), tmp_path / "file" / "cache") == (2, ["cache.unwritable"])
    for wrong in (tmp_path / "file", 3, "", "a\0b", *(["~no-such-user/cache"] if os.name == "posix" else [])):
        with fails("BAD_DATA", match="cache_dir"):
            await answer(adder(1), wrong)
