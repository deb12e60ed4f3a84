"""One model serves any event loop, and blocks none."""

import asyncio
import gc
import sys
import time
from functools import partial

import anyio
import numpy as np
import psutil
import pytest
import trio

import aionn
from tests.support import fails, models, scripts, until
from tests.support.gate import begin, gated, x

RUNNERS = {"asyncio": anyio.run, "trio": partial(anyio.run, backend="trio")}
if sys.platform != "win32":
    RUNNERS["uvloop"] = partial(anyio.run, backend_options={"use_uvloop": True})

on_every_loop = pytest.mark.parametrize("run", RUNNERS.values(), ids=RUNNERS)


def descriptors():
    me = psutil.Process()
    return me.num_handles() if sys.platform == "win32" else me.num_fds()


async def count_concurrently(model, callers=30):
    totals = {}

    async def count(n):
        totals[n] = (await model(n))["total"]

    async with anyio.create_task_group() as group:
        for n in range(callers):
            group.start_soon(count, n)
    assert totals == {n: n for n in range(callers)}


@on_every_loop
async def test_a_models_whole_life(run):
    async def main():
        async with aionn.Engine(threads=1) as engine:
            model = await engine.load(models.counter())
            await count_concurrently(model)
            with anyio.move_on_after(0.02) as scope:
                await model.run(models.ENDLESS)
            assert scope.cancelled_caught
            with pytest.raises(aionn.MissedDeadlineError):
                await model.run(models.ENDLESS, timeout=0.02)
            assert (await model.execution({"n": 4}).compute())["total"] == 4
        with fails("BAD_STATE"):
            await model(1)

    await asyncio.to_thread(run, main)


@on_every_loop
async def test_a_cancelled_await_ends_only_with_its_run(run):
    async def main():
        async def call():
            with scope:
                await model.run(x(1))
            assert gate.parked == []

        async with gated(stubborn=True) as (gate, model), anyio.create_task_group() as group:
            scope = anyio.CancelScope()
            group.start_soon(call)
            await gate.holds()
            scope.cancel()
            await gate.sees_a_cancellation()
            gate.release()
        assert scope.cancelled_caught

    await asyncio.to_thread(run, main)


@on_every_loop
async def test_a_tight_loop_of_tiny_calls_lets_other_tasks_run_and_can_be_cancelled(run, engine):
    model = await engine.load(models.double())

    async def main():
        inline_calls = 0

        async def spin():
            nonlocal inline_calls
            for _ in range(200_000):
                inline_calls += (await model.run(x(1))).report.inline
            pytest.fail("the calls never yielded")

        async with anyio.create_task_group() as group:
            group.start_soon(spin)
            await until(lambda: inline_calls > 200)
            group.cancel_scope.cancel()

    await asyncio.to_thread(run, main)


async def test_one_model_serves_several_loops_at_once(engine):
    model = await engine.load(models.counter())
    runners = [*RUNNERS.values()] * 2
    await asyncio.gather(
        count_concurrently(model, 200),
        *(asyncio.to_thread(run, count_concurrently, model, 200) for run in runners),
    )


def test_one_model_serves_one_loop_after_another():
    model = asyncio.run(aionn.load(models.counter()))
    for run in [*RUNNERS.values()] * 2:
        run(count_concurrently, model)
    asyncio.run(model.aclose())


def test_loops_that_take_turns_leave_no_descriptor_behind():
    model = asyncio.run(aionn.load(models.counter()))
    gc.collect()
    before = descriptors()
    loops = [asyncio.new_event_loop() for _ in range(2)]
    opened = descriptors()
    for loop in loops * 10:
        assert loop.run_until_complete(model(5))["total"] == 5
    assert descriptors() <= opened + len(loops)
    for loop in loops:
        loop.close()
    deadline = time.monotonic() + 5
    while descriptors() > before:  # A worker may still be on its way out of the last wake-up.
        assert time.monotonic() < deadline
        time.sleep(0.001)


async def test_a_loop_that_cannot_watch_descriptors_is_woken_too(engine):
    class LikeTheOneOfWindows(asyncio.SelectorEventLoop):
        def add_reader(self, *_):
            raise NotImplementedError

    def serve():
        with asyncio.Runner(loop_factory=LikeTheOneOfWindows) as runner:
            return runner.run(model(5))

    model = await engine.load(models.counter())
    assert (await asyncio.to_thread(serve))["total"] == 5


async def test_trio_as_a_guest_of_asyncio(engine):
    model = await engine.load(models.counter())

    async def host():
        loop = asyncio.get_running_loop()
        done = loop.create_future()
        trio.lowlevel.start_guest_run(
            count_concurrently,
            model,
            run_sync_soon_threadsafe=loop.call_soon_threadsafe,
            done_callback=done.set_result,
        )
        (await done).unwrap()

    await asyncio.to_thread(asyncio.run, host())


async def test_the_end_of_asyncio_run_cancels_what_it_left_running():
    async with aionn.Engine(threads=1) as engine:
        model = await engine.load(models.counter())
        left = await asyncio.to_thread(asyncio.run, begin(model.run(models.ENDLESS)))
        assert left.cancelled()
        assert (await model(2))["total"] == 2


async def test_a_loop_that_closes_with_work_in_flight_harms_no_other():
    def abandon(model):
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)  # It would report the tasks as destroyed while pending.
        for n in (1, 2):
            loop.run_until_complete(begin(model.run(x(n))))
        loop.close()

    async with gated() as (gate, model):
        await asyncio.to_thread(abandon, model)
        await gate.holds()
        gate.release()
        assert (await model.run(x(3)))["y"].item() == 6
    gc.collect()


async def test_tasks_of_a_closed_loop_may_be_collected_at_any_moment():
    await scripts.output_of("""
        import gc
        from aionn.scheduling.pool import WorkerPool

        async def leave_calls_behind():
            await asyncio.gather(*(model(row) for _ in range(20)))
            for _ in range(20):
                loop.create_task(model(row))
            loop.call_soon(loop.stop)

        async def collect_while_a_call_is_queued():
            await until(lambda: not model.engine.in_flight)
            check_room = WorkerPool.check_room
            WorkerPool.check_room = lambda lane: (gc.collect(), check_room(lane))[1]
            await asyncio.gather(*(model(row) for _ in range(2)))

        gc.disable()
        row = np.ones((1, 32), np.float32)
        model = asyncio.run(aionn.Engine(inline=False, threads=1).load(models.mlp(), batch=True))
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        loop.create_task(leave_calls_behind())
        loop.run_forever()
        loop.close()
        del loop
        asyncio.run(collect_while_a_call_is_queued())
    """)


def test_a_loop_that_is_being_collected_writes_into_no_file_of_the_application(tmp_path):
    event = aionn.Event()
    path = tmp_path / "log"

    def open_files():
        """So many that one gets the number of any descriptor that was just closed."""
        return [path.open("ab") for _ in range(50)]

    async def produce(event):
        try:
            await asyncio.Event().wait()
        finally:
            files = open_files()
            event.set()
            for file in files:
                file.close()

    async def consume(event):
        await event

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    tasks = [loop.run_until_complete(begin(work(event))) for work in (produce, consume)]
    loop.close()
    del loop, tasks, event
    gc.collect()
    assert path.read_bytes() == b""


def test_an_exit_just_before_a_wake_up_logs_no_error(caplog):
    async def main():
        event = aionn.Event()
        loop = asyncio.get_running_loop()
        loop.call_soon(lambda: (event.set(), loop.call_soon(sys.exit)))
        await event

    with pytest.raises(SystemExit):
        asyncio.run(main())
    assert caplog.messages == []


async def test_nothing_blocks_the_loop(tmp_path):
    path = tmp_path / "mlp.onnx"
    path.write_bytes(models.mlp().SerializeToString())
    program = """
        from blockbuster import blockbuster_ctx

        async def use(load):
            async with await load(sys.argv[1]) as model, await load(counter) as endless:
                for rows in [1] * 20 + [2000]:
                    await model(np.ones((rows, 32)))
                await model.run({"x": np.ones((1, 32))}, {"y": np.empty(32, np.float32)}, timeout=60)
                task = await begin(endless.run(models.ENDLESS))
                task.cancel()
                await asyncio.wait([task])

        async def main():
            await use(aionn.load)
            await aionn.list_devices()
            async with aionn.Engine(["cpu"]) as engine:
                await use(engine.load)

        counter = models.counter()
        with blockbuster_ctx() as blockbuster:
            # Locks that are held for a few instructions are no blocking call, but it cannot tell.
            blockbuster.functions["threading.Lock.acquire"].deactivate()
            asyncio.run(main())
    """
    # A fresh process, so that what happens only on first use is seen too.
    await scripts.output_of(program, path)


async def test_large_conversions_happen_off_the_loop(engine):
    class Lazy:
        shape, dtype = (100_000,), np.dtype(np.float64)

        def __array__(self, dtype=None, copy=None):
            loops.append(asyncio._get_running_loop())
            return np.ones(self.shape)

    loops = []
    assert (await (await engine.load(models.double()))(Lazy()))["y"].sum() == 200_000
    assert set(loops) == {None}
