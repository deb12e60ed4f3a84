"""`session_options` and `op_libraries` reach every session of a model."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import onnxruntime_extensions
import pytest

import aionn
from aionn.testing import FakeDevice
from tests.batching.support import sizes, together
from tests.support import fails, models

LIBRARY = onnxruntime_extensions.get_library_path()
GELU = {"optimization.enable_gelu_approximation": "1"}
WORDS = {"text": np.array(["ab"], object), "x": np.ones(1, np.float32)}


def shouter():
    source = """g (string[n] text, float[n] x) => (string[n] y, float[n] z) {
        y = ai.onnx.contrib.StringUpper(text)  z = Neg(x) }"""
    return models.parse(source, domains=["ai.onnx.contrib"])


def gelu():
    """The runtime approximates it only if it is told to, and only at the extended level or above."""
    source = (
        "g (float[n, 1] x) => (float[n, 1] y) { h = MatMul(x, w)  g = com.microsoft.Gelu(h)  y = Abs(g) }"
    )
    return models.parse(source, domains=["com.microsoft"], w=np.ones((1, 1), np.float32))


async def is_approximate(model):
    return bool(abs((await model([[2.0]]))["y"].item() - 1.9545) > 5e-5)


@pytest.mark.parametrize(
    ("level", "approximates"),
    [("all", True), ("basic", False), (onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, False), (2, True)],
)
async def test_entries_and_the_level_take_effect(engine, devices, level, approximates):
    options = GELU | {"graph_optimization_level": level}
    assert (
        await is_approximate(await engine.load(gelu(), devices=devices, session_options=options))
        == approximates
    )


async def test_the_cache_keeps_settings_apart(engine, tmp_path):
    for options in (None, GELU, None, GELU):
        model = await engine.load(gelu(), session_options=options, cache_dir=tmp_path)
        assert await is_approximate(model) == bool(options)


async def test_a_fallback_has_the_settings_too(engine):
    npu = FakeDevice("npu", faults=[aionn.ResultCode.OP_FAILED])
    model = await engine.load(gelu(), devices=[npu], fallback=True, session_options=GELU)
    assert await is_approximate(model)
    assert model.stats().fallbacks == 1


async def test_a_library_of_ops(engine, devices, tmp_path):
    with fails("BAD_DATA", match="StringUpper"):
        await engine.load(shouter(), devices=devices)
    for _ in range(2):
        model = await engine.load(shouter(), devices=devices, op_libraries=[LIBRARY], cache_dir=tmp_path)
        assert (await model.run(WORDS))["y"].tolist() == ["AB"]


async def test_the_caches_key_covers_a_librarys_content(engine, tmp_path):
    library = shutil.copy(LIBRARY, tmp_path / "ops.so")
    for entries in (1, 2):
        await engine.load(models.double(), op_libraries=[library], cache_dir=tmp_path / "cache")
        assert len(list((tmp_path / "cache/v1/compiled").iterdir())) == entries
        with open(shutil.copy(LIBRARY, tmp_path / "newer.so"), "ab") as newer:  # noqa: ASYNC230
            newer.write(b"\0")
        (tmp_path / "newer.so").rename(library)


async def test_a_librarys_op_batches_on_the_users_word():
    async with aionn.Engine(threads=1) as engine:
        model = await engine.load(shouter(), op_libraries=[LIBRARY], batch=aionn.Batching(verify=False))
        results = await together(engine, model, [WORDS, WORDS | {"text": np.array(["c"], object)}])
    assert (sizes(results), [result["y"].item() for result in results]) == ([2, 2], ["AB", "C"])


def test_from_the_command_line(tmp_path):
    onnx.save(shouter(), tmp_path / "m.onnx")
    (tmp_path / "in.json").write_text('{"text": ["ab"], "x": [1]}')
    command = [sys.executable, "-m", "aionn", "run", "m.onnx", "in.json", "--json", "--save", "y=y.json"]
    command += [
        "--op-library",
        LIBRARY,
        "--output",
        "y",
        "--session-option",
        "graph_optimization_level=basic",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert '"z"' not in result.stdout
    assert json.loads((tmp_path / "y.json").read_text()) == ["AB"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"session_options": {"intra_op_num_threads": 1}}, r"Engine\(threads"),
        ({"session_options": {"graph_optimization_level": "most"}}, "one of"),
        ({"session_options": {"session.x": 0.5}}, "text or a whole number"),
        ({"session_options": onnxruntime.SessionOptions()}, "must be a dict"),
        ({"op_libraries": ["absent.so"]}, "absent.so', which is not a file"),
        ({"op_libraries": [__file__]}, "refuses the session_options or op_libraries"),
        ({"op_libraries": 3}, "a list of paths"),
    ],
)
async def test_wrong_settings(engine, options, message):
    with fails("BAD_DATA", match=message):
        await engine.load(models.double(), **options)
