"""A loaded model answers with the weights that it was loaded with, whatever happens to its files."""

import os
import shutil
import sys
import tempfile

import numpy as np
import onnx
import pytest

from tests.support import models

SOURCE = (
    "g (int64[n] i) => (float[n, 256] y) { row = Gather(table, i)  mixed = MatMul(row, w)  y = Abs(mixed) }"
)


def saved(folder, value, rows):
    folder.mkdir()
    model = models.parse(
        SOURCE, table=np.full((rows, 256), value, np.float32), w=np.eye(256, dtype=np.float32)
    )
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    return folder / "model.onnx"


@pytest.mark.parametrize("rows", [100, 2_000, 20_000], ids=["in memory", "one copy", "mapped"])
@pytest.mark.parametrize("damage", ["overwritten", "truncated"])
async def test_whatever_happens_to_the_weights_file(engine, devices, tmp_path, rows, damage):
    path, newer = saved(tmp_path / "old", 1, rows), saved(tmp_path / "new", 2, rows)
    model = await engine.load(path, devices=devices)
    if damage == "overwritten":
        shutil.copyfile(f"{newer}.data", f"{path}.data")
    else:
        os.truncate(f"{path}.data", 0)
    assert ((await model(np.arange(rows)))["y"] == 1).all()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
async def test_a_packed_weight_is_not_kept_as_a_file_too(engine, tmp_path, monkeypatch):
    path = saved(tmp_path / "model", 1, 20_000)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    def mapped():
        with open("/proc/self/maps") as maps:
            return {line.split()[5] for line in maps if str(tmp_path) in line}

    async with await engine.load(path):
        (table,) = mapped()
        assert table.startswith(str(scratch))
        assert not os.listdir(scratch)
    assert not mapped()


@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd_create")
async def test_with_no_temporary_folder(engine, tmp_path, monkeypatch):
    path = saved(tmp_path / "model", 1, 20_000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    model = await engine.load(path)
    os.truncate(f"{path}.data", 0)
    assert ((await model([19_999]))["y"] == 1).all()
