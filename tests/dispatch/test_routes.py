"""A call on the job route behaves alike with and without a time limit."""

import asyncio
import gc
import sys
import threading
import weakref

import numpy as np
import pytest

import aionn
from aionn import Priority, ResultCode
from aionn.devices.cpu import CpuProgram
from tests.support import attempts, fails, models, scripts, until
from tests.support.gate import begin, x

LOOKUP = "g (float[n] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"

pytestmark = pytest.mark.parametrize("timeout", [None, 60], ids=["no timeout", "timeout"])


@pytest.fixture
async def engine():
    async with aionn.Engine(threads=1, inline=False, max_pending=1) as engine:
        yield engine


@pytest.fixture
async def counter(engine):
    model = await engine.load(models.counter())
    await model(np.array(1))
    return model


def cpu(engine):
    return engine.stats().devices["cpu"]


async def test_a_success_is_reported_and_counted(engine, counter, timeout):
    out = await counter.run({"n": np.array(50)}, timeout=timeout)
    report = out.report
    assert (out["total"], attempts(report)) == (50, [(0, "cpu", "NO_ERROR")])
    assert (report.inline, report.fell_back, report.fenced, report.batch_size) == (False, False, False, 1)
    assert min(report.queued_time, report.driver_time) > 0
    assert report.queued_time + report.driver_time < report.total_time
    assert (counter.stats().completed, cpu(engine).completed, engine.in_flight) == (2, 2, 0)


async def test_refused_data_runs_once_and_is_let_go_without_a_collection(engine, timeout):
    model = await engine.load(models.parse(LOOKUP))
    await model(np.ones(3, np.float32), np.array([0]))
    inputs = {"x": np.ones(3, np.float32), "i": np.array([9])}
    alive = weakref.ref(inputs["x"])
    gc.disable()
    try:
        with fails("BAD_DATA", match=r"refused its inputs.*\(3,\)") as caught:
            await model.run(inputs, timeout=timeout)
        assert attempts(caught.value.report) == [(0, "cpu", "BAD_DATA")]
        assert caught.value.report.driver_time > 0
        assert caught.value.__cause__ is not None
        assert model.stats().errors == cpu(engine).errors == {ResultCode.BAD_DATA: 1}
        del inputs, caught
        await until(lambda: alive() is None, seconds=5)
    finally:
        gc.enable()


async def test_closing_stops_the_running_call_and_drops_the_queued_one(engine, counter, timeout):
    running = await begin(counter.run(models.ENDLESS, timeout=timeout))
    await until(lambda: cpu(engine).running)
    queued = await begin(counter.run(models.ENDLESS, timeout=timeout))
    assert (counter.stats().running, counter.stats().queued) == (1, 1)
    # Not merely taken by its worker, but inside the runtime.
    await until(
        lambda: "run_for_one_output" in {frame.f_code.co_name for frame in sys._current_frames().values()}
    )
    await counter.aclose()
    errors = await asyncio.gather(running, queued, return_exceptions=True)
    assert [error.code for error in errors] == [ResultCode.CANCELLED] * 2
    assert [attempts(error.report) for error in errors] == [[(0, "cpu", "CANCELLED")], []]
    assert cpu(engine).errors == {ResultCode.CANCELLED: 1}
    with fails("BAD_STATE", match="closed"):
        await counter.run(models.ENDLESS, timeout=timeout)


async def test_a_stop_that_comes_too_late_for_the_run_is_no_error_of_the_device(
    engine, counter, timeout, monkeypatch
):
    run, ran = CpuProgram.run, threading.Event()

    def run_until_stopped(program, inputs, context):
        outputs, stopped = run(program, inputs, context), threading.Event()
        context.on_cancel(stopped.set)
        ran.set()
        assert stopped.wait(20)
        return outputs

    monkeypatch.setattr(CpuProgram, "run", run_until_stopped)
    task = await begin(counter.run({"n": np.array(5)}, timeout=timeout))
    await until(ran.is_set)
    await counter.aclose()
    with fails("CANCELLED") as caught:
        await task
    assert attempts(caught.value.report) == [(0, "cpu", "NO_ERROR")]
    assert (cpu(engine).completed, cpu(engine).errors) == (2, {})


async def test_a_trace_leaves_out_a_call_that_began_before_it(engine, counter, timeout, tmp_path):
    task = await begin(counter.run(models.ENDLESS, timeout=timeout))
    async with engine.trace(tmp_path / "trace.json"):
        task.cancel()
        await asyncio.wait([task])
    assert "CANCELLED" not in (tmp_path / "trace.json").read_text()


async def test_a_cancellation_never_reaches_the_next_call(engine, counter, timeout):
    for turn in range(200):
        task = await begin(counter.run({"n": np.array(turn % 40)}, timeout=timeout))
        task.cancel()
        await asyncio.wait([task])
        assert (await counter.run({"n": np.array(9)}, timeout=timeout))["total"] == 9
    assert engine.in_flight == 0


async def test_a_full_queue_refuses_and_a_cancellation_makes_room(engine, counter, timeout):
    running = await begin(counter.run(models.ENDLESS, timeout=timeout))
    await until(lambda: cpu(engine).running)
    queued = await begin(counter.run(models.ENDLESS, timeout=timeout))
    with fails("RESOURCE_EXHAUSTED_TRANSIENT") as caught:
        await counter.run(models.ENDLESS, timeout=timeout)
    assert attempts(caught.value.report) == []
    assert (counter.stats().refusals, cpu(engine).refusals) == (1, 1)
    queued.cancel()
    await asyncio.wait([queued])
    last = await begin(counter.run({"n": np.array(4)}, timeout=timeout))
    running.cancel()
    assert (await last)["total"] == 4


async def test_a_preempted_call_starts_again_at_most_twice(timeout):
    async with aionn.Engine(threads=1, inline=False) as engine:
        slow, quick = await engine.load(models.counter()), await engine.load(models.double())
        await slow(np.array(1))
        task = await begin(slow.run({"n": np.array(100_000)}, priority=Priority.LOW, timeout=timeout))
        while not task.done():
            await until(lambda: task.done() or cpu(engine).running)
            await quick.run(x(1), priority=Priority.HIGH)
        result = await task
        assert (result["total"], attempts(result.report)) == (100_000, [(0, "cpu", "NO_ERROR")])
        assert (slow.stats().preemptions, slow.stats().errors, cpu(engine).errors) == (2, {}, {})


async def test_a_preempted_call_is_let_go_without_a_collection(timeout):
    async with aionn.Engine(threads=1, inline=False) as engine:
        slow, quick = await engine.load(models.counter()), await engine.load(models.double())
        await slow(np.array(1))
        steps = np.array(100_000)
        alive = weakref.ref(steps)
        gc.disable()
        try:
            task = await begin(slow.run({"n": steps}, priority=Priority.LOW, timeout=timeout))
            del steps
            while not task.done():
                await until(lambda: task.done() or cpu(engine).running)
                await quick.run(x(1), priority=Priority.HIGH)
            assert slow.stats().preemptions
            await until(lambda: alive() is None, seconds=5)
        finally:
            gc.enable()


async def test_a_call_that_joins_a_batch_at_the_last_moment_reports_no_negative_wait(timeout):
    class SlowForWorkers:
        def __enter__(self):
            if threading.current_thread() is not threading.main_thread():
                arrived.set()
                assert may_enter.wait(20)
            lock.acquire()

        def __exit__(self, *_):
            lock.release()

    arrived, may_enter, lock = threading.Event(), threading.Event(), threading.Lock()
    async with aionn.Engine(threads=1, inline=False) as engine:
        model = await engine.load(models.double(), batch=True)
        await asyncio.gather(*(model.run(x(1)) for _ in range(8)))
        batcher = model._loaded.deployment.batcher
        batcher.crowded, batcher._lock = True, SlowForWorkers()
        first = await begin(model.run(x(1), timeout=timeout))
        await until(arrived.is_set)
        await asyncio.sleep(0.01)
        last = await begin(model.run(x(2), timeout=timeout))
        may_enter.set()
        for out in await asyncio.gather(first, last):
            assert out.report.batch_size == 2
            assert out.report.queued_time > 0


async def test_ctrl_c_just_as_a_call_is_queued_does_not_hang_closing(timeout):
    program = f"""
        from aionn.scheduling.pool import WorkerPool

        async def main():
            for queued in (False, True):
                async with aionn.Engine(inline=False) as engine:
                    model, submit = await engine.load(models.counter()), WorkerPool.submit
                    await model(np.array(1))

                    def interrupted(lane, job, **options):
                        WorkerPool.submit = submit
                        if queued:
                            submit(lane, job, **options)
                        raise KeyboardInterrupt

                    WorkerPool.submit = interrupted
                    try:
                        await model.run(models.ENDLESS, timeout={timeout})
                    except KeyboardInterrupt:
                        print("interrupted")

        asyncio.run(main())
    """
    assert await scripts.output_of(program) == ["interrupted"] * 2
