"""Real models, compound plans, and what an interrupted run leaves behind."""

import asyncio
import contextlib
import gc
import threading

import numpy as np
import pytest

import aionn
from aionn.concurrency.signals import Signal
from aionn.devices import OpenVinoDevice, RunContext
from aionn.devices.openvino.program import OpenVinoProgram
from aionn.graph import read_graph
from tests.support import attempts, fails, models

HIDDEN = "last_hidden_state"


def assert_close(actual, expected, atol=2e-5):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, strict=True)


async def test_minilm_runs_whole_and_works_on_after_every_kind_of_failure(load, minilm_path):
    model = await load(minilm_path)
    assert [step.device for step in model.plan.steps] == ["openvino"]
    inputs = models.tokens(3, 40)
    inputs["attention_mask"][1, 25:] = 0
    expected = models.bare_run(minilm_path, inputs)[HIDDEN]
    assert_close((await model.run(inputs))[HIDDEN], expected)
    beyond = inputs | {"input_ids": np.full((3, 40), 30522)}
    for bad, timeout, codes, complaint in (
        (beyond, None, ["BAD_DATA"], "out of range.*word_embeddings"),
        (models.tokens(1, 600), None, ["BAD_DATA"], "mismatch"),
        (models.tokens(48, 512), 0.2, ["MISSED_DEADLINE_TRANSIENT", "MISSED_DEADLINE_PERSISTENT"], None),
    ):
        with fails(*codes, match=complaint):
            await model.run(bad, timeout=timeout)
        assert_close((await model.run(inputs))[HIDDEN], expected)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_cancellation_stops_the_run_itself(threads):
    device, stopped = OpenVinoDevice(threads=threads), Signal()
    device.open()
    # Seconds of work, in short nodes.
    nodes = " ".join(f"x{n + 1} = MatMul(x{n}, x0)" for n in range(200))
    graph = read_graph(models.parse(f"g (float[n, n] x0) => (float[n, n] x200) {{ {nodes} }}"))
    with contextlib.closing(graph), contextlib.closing(device.prepare(graph)) as program:

        def run(x, stopped):
            return program.run({"x0": x}, RunContext(stopped))["x200"]

        class CancelledOnceBegun(RunContext):
            def on_cancel(self, callback):
                super().on_cancel(callback)
                threading.Timer(0.1, stopped.settle).start()

        swap = np.array([[0, 1], [1, 0]], np.float32)
        assert_close(run(swap, Signal()), swap)
        with fails("OP_FAILED", match="canceled"):
            program.run({"x0": np.eye(1200, dtype=np.float32)}, CancelledOnceBegun(stopped))
        assert_close(run(swap, Signal()), swap)


async def test_many_callers_get_their_own_answers_among_bad_calls(monkeypatch):
    ran_side_by_side, original = [], OpenVinoProgram._run_side_by_side

    def noting(*arguments):
        ran_side_by_side.append(True)
        return original(*arguments)

    monkeypatch.setattr(OpenVinoProgram, "_run_side_by_side", noting)
    text = "g (float[n, 256] x, float[m, 256] z) => (float[k, 256] y) { a = MatMul(x, w) y = Add(a, z) }"
    async with aionn.Engine(threads=2) as engine:
        model = await engine.load(models.parse(text, w=np.eye(256, dtype=np.float32)), devices=["openvino"])

        async def call(seed, misfit):
            x = np.full((200 + seed % 5, 256), seed, np.float32)
            with fails("BAD_DATA") if misfit else contextlib.nullcontext():
                assert_close((await model(x=x, z=x[misfit:]))["y"], 2 * x)

        while not ran_side_by_side:
            await asyncio.gather(*(call(seed, False) for seed in range(20)))
        await asyncio.gather(*(call(seed, seed % 25 == 7) for seed in range(100)))


async def test_piper_matches_the_cpu(load, piper_path):
    model = await load(piper_path, fallback=True)
    inputs = models.phonemes()
    outputs = await model.run(inputs)
    assert_close(outputs["output"], models.bare_run(piper_path, inputs)["output"], atol=1e-4)
    ran_there = {
        step for step, device, code in attempts(outputs.report) if (device, code) == ("openvino", "NO_ERROR")
    }
    convolutions = {
        index for index, step in enumerate(model.plan.steps) for node in step.nodes if node.op_type == "Conv"
    }
    assert convolutions
    assert convolutions <= ran_there


async def test_a_node_that_it_lacks_makes_a_compound_plan(load):
    text = "g (float[n, 4] x) => (float[n, 4] y) { a = MatMul(x, w) b = CumSum(a, axis) y = Tanh(b) }"
    source = models.parse(text, w=np.eye(4, dtype=np.float32) / 9, axis=1)
    with fails("BAD_DATA", match="CumSum"):
        await load(source)
    inputs = {"x": np.arange(8, dtype=np.float32).reshape(2, 4)}
    outputs = await (await load(source, fallback=True)).run(inputs)
    assert [device for _, device, _ in attempts(outputs.report)] == ["openvino", "cpu", "openvino"]
    assert not outputs.report.fell_back
    assert_close(outputs["y"], models.bare_run(source, inputs)["y"])


async def test_a_loop_is_left_to_the_engine_which_can_stop_it(load):
    model = await load(models.counter(), fallback=True)
    outputs = await model(n=3)
    assert outputs["total"] == 3
    with pytest.raises(aionn.MissedDeadlineError):
        await model.run(models.ENDLESS, timeout=0.1)


def test_a_restored_program_computes_guards_and_recovers(tmp_path):
    table = np.arange(4096, dtype=np.float32).reshape(-1, 2)
    text = "g (int64[n] i, float[m, 2] z) => (float[k, 2] y) { a = Gather(w, i) y = Add(a, z) }"
    path, device = tmp_path / "compiled", OpenVinoDevice()
    device.open()
    with contextlib.closing(read_graph(models.parse(text, w=table))) as graph:
        device.prepare_and_save(graph, path).close()
        program = device.restore(graph, path)
        path.write_bytes(b'{"format": 0}\n')
        gc.collect()

        def run(indices, rows):
            inputs = {"i": np.array(indices), "z": np.zeros((rows, 2), np.float32)}
            return program.run(inputs, RunContext(Signal()))["y"]

        for indices, complaint in (([0, 2048], "out of range"), ([0, 1, 2], "mismatch")):
            assert_close(run([5, -1], 2), table[[5, -1]])
            with fails("BAD_DATA", match=complaint):
                run(indices, 2)
        assert_close(run([5, -1], 2), table[[5, -1]])
        program.close()
        with fails("OP_FAILED", match="format 0"):
            device.restore(graph, path)
