"""Closing models and engines, and what that gives back."""

import asyncio
import contextlib
import gc
import threading
import weakref

import anyio
import numpy as np
import pytest

import aionn
from aionn.testing import FakeDevice
from tests.support import fails, models, scripts, until
from tests.support.gate import Gate, begin, gated, x


async def test_closing_a_model_cancels_its_running_and_queued_calls():
    async with gated() as (gate, model):
        tasks = [await begin(model.run(x(n))) for n in range(20)]
        await gate.holds()
        await model.aclose()
        for task in tasks:
            with fails("CANCELLED", match="model was closed"):
                await task
        assert gate.started == [0]


async def test_closing_an_engine_ends_endless_loops():
    async with aionn.Engine(threads=2) as engine:
        loaded = [await engine.load(models.counter()) for _ in range(2)]
        tasks = [await begin(model.run(models.ENDLESS)) for model in loaded * 3]
    for task in tasks:
        with fails("CANCELLED", match="engine was closed"):
            await task


async def test_a_closed_model_refuses_calls_and_leaves_others_working(engine):
    model, other = await engine.load(models.double()), await engine.load(models.double())
    execution = model.execution(x(1))
    for _ in range(20):
        await execution.compute()
    await asyncio.gather(model.aclose(), model.aclose())
    for call in (model.run(x(1)), model.run(x(1, 2)), execution.compute()):
        with fails("BAD_STATE", match="closed"):
            await call
    with fails("BAD_STATE", match="closed"):
        model.execution(x(1))
    assert (await other.run(x(1)))["y"].item() == 2


async def test_a_closed_engine_refuses_everything_but_closing():
    async with aionn.Engine() as engine:
        model = await engine.load(models.double())
    for call in (model.run(x(1)), engine.load(models.double()), engine.__aenter__()):
        with fails("BAD_STATE", match="closed"):
            await call
    await model.aclose()
    await engine.aclose()


async def test_a_device_opens_once_and_closes_after_its_programs():
    gate = Gate()
    async with aionn.Engine() as engine:
        loaded = await asyncio.gather(*(engine.load(models.double(), devices=[gate]) for _ in range(2)))
        await loaded[0].aclose()
    assert gate.lifecycle == ["opened", *["prepared"] * 2, *["program closed"] * 2, "closed"]


async def test_the_program_of_a_dropped_model_is_closed_before_its_device():
    gate = Gate()
    async with aionn.Engine() as engine:
        await engine.load(models.double(), devices=[gate])
        await engine.load(models.double())
        await asyncio.sleep(0)
        gc.collect()
    assert gate.lifecycle == ["opened", "prepared", "program closed", "closed"]


async def test_closing_waits_for_a_run_that_cannot_stop_even_if_it_is_cancelled():
    async with gated(stubborn=True) as (gate, model):
        running = await begin(model.run(x(1)))
        await gate.holds()
        closing = await begin(model.aclose())
        await gate.sees_a_cancellation()
        closing.cancel()
        await asyncio.sleep(0)
        assert not closing.done()
        assert "program closed" not in gate.lifecycle
        gate.release()
        await asyncio.wait([closing])
        assert "program closed" in gate.lifecycle
        with fails("CANCELLED"):
            await running


async def test_an_engine_closes_inside_a_cancelled_scope():
    gate = Gate()
    with anyio.CancelScope() as scope:
        async with aionn.Engine() as engine:
            model = await engine.load(models.double(), devices=[gate])
            scope.cancel()
            await model.run(x(1))
    assert gate.lifecycle[-2:] == ["program closed", "closed"]


async def test_a_cancelled_load_returns_at_once_and_frees_what_it_made(engine):
    gate = Gate(parks_prepare=True)
    loading = await begin(engine.load(models.double(), devices=[gate]))
    await gate.holds()
    loading.cancel()
    await asyncio.wait([loading])
    gate.release()
    await until(lambda: "program closed" in gate.lifecycle)


async def test_closing_an_engine_cancels_a_load():
    gate, engine = Gate(parks_prepare=True), aionn.Engine()
    loading = await begin(engine.load(models.double(), devices=[gate]))
    await gate.holds()
    closing = await begin(engine.aclose())
    gate.release()
    await closing
    with fails("CANCELLED"):
        await loading
    assert gate.lifecycle == ["opened", "prepared", "program closed", "closed"]


async def test_a_keyboard_interrupt_in_the_middle_of_a_call_does_not_hang_closing():
    class Interrupted:
        shape, dtype = (1,), np.dtype(np.float32)

        def __array__(self, dtype=None, copy=None):
            raise KeyboardInterrupt

    engine = aionn.Engine(inline=False)
    model = await engine.load(models.double())
    with pytest.raises(KeyboardInterrupt):
        await model(Interrupted())
    closing = threading.Thread(target=lambda: asyncio.run(engine.aclose()), daemon=True)
    closing.start()
    await until(lambda: not closing.is_alive(), seconds=5)


async def test_calls_that_race_with_closing_all_end():
    async def call_until_closed(model):
        with fails("CANCELLED", "BAD_STATE"):
            while True:
                answers.append((await model(np.array(3)))["total"])

    for _ in range(10):
        answers = []
        async with aionn.Engine(threads=2) as engine:
            model = await engine.load(models.counter())
            callers = [
                await begin(asyncio.to_thread(asyncio.run, call_until_closed(model))) for _ in range(3)
            ]
            await until(answers.__len__)
        await asyncio.gather(*callers)
        assert all(answer == 3 for answer in answers)


async def test_closing_an_engine_ends_its_threads():
    before = set(threading.enumerate())
    async with aionn.Engine(threads=3) as engine:
        model = await engine.load(models.counter())
        await asyncio.gather(*(model.run({"n": 100}, timeout=60) for _ in range(20)))
        assert set(threading.enumerate()) - before
    await until(lambda: set(threading.enumerate()) <= before, seconds=5)


async def test_a_closed_engine_lets_go_of_a_service_whose_method_is_a_python_op():
    class Service:
        def same(self, x):
            return x

    service = Service()
    source = models.parse("g (float[n] x) => (float[n] y) { y = my.Same(x) }", domains=["my"])
    async with aionn.Engine() as engine:
        engine.register_op("Same", service.same, domain="my")
        service.model = await engine.load(source)
    held = weakref.ref(service)
    del engine, service
    await until(lambda: gc.collect() >= 0 and held() is None, seconds=5)


async def test_closing_a_model_returns_its_memory_and_native_threads(minilm_path, monkeypatch):
    # glibc may keep the free end of a thread's own arena, whatever is asked of it.
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    program = """
        import contextlib, gc, psutil

        async def succeed(model):
            return await model.run(models.tokens(2, 64))

        async def cancel(model):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(model.run(models.tokens(16, 384)), 0.05)

        async def keep_an_error(model):
            return await asyncio.gather(model.run(models.tokens(1, 600)), return_exceptions=True)

        def native_threads():
            return me.num_threads() - threading.active_count()

        async def main():
            async with aionn.Engine(threads=3) as engine:
                # The first use also reads in the runtime's code, which stays.
                async with await engine.load(sys.argv[1]) as model:
                    await succeed(model)
                for use in (succeed, cancel, keep_an_error):
                    memory, threads = me.memory_info().rss, native_threads()
                    model = await engine.load(sys.argv[1])
                    kept = await use(model)
                    taken = me.memory_info().rss - memory
                    await model.aclose()
                    left = me.memory_info().rss - memory
                    print(use.__name__, left < taken / 4, native_threads() <= threads)

        me = psutil.Process()
        gc.disable()
        asyncio.run(main())
    """
    lines = await scripts.output_of(program, minilm_path)
    assert lines == ["succeed True True", "cancel True True", "keep_an_error True True"]


@pytest.mark.parametrize("trouble", ["bad data", "deadline", "fallback", "retry"])
async def test_a_troubled_call_lets_go_of_its_input_without_a_collection(engine, trouble):
    proto = models.parse(
        "g (float[n] x, int64[1] i) => (float[1] y, int64[1, k] z) { y = Gather(x, i)  z = NonZero(x) }"
    )
    device = FakeDevice(
        "npu",
        supports=set() if trouble == "bad data" else None,
        faults=[aionn.ResultCode.OP_FAILED] if trouble == "fallback" else [],
        delay=60 if trouble == "deadline" else 0,
    )
    model = await engine.load(proto, devices=[device], fallback=True)
    inputs = {"x": np.ones(3, np.float32), "i": np.array([9 if trouble == "bad data" else 0])}
    alive = weakref.ref(inputs["x"])
    gc.disable()
    try:
        with contextlib.suppress(aionn.BadDataError, aionn.MissedDeadlineError):
            out = await model.run(inputs, timeout=0.05 if trouble == "deadline" else None)
            assert len(out.report.attempts) == 2
        del inputs
        await until(lambda: alive() is None, seconds=5)
    finally:
        gc.enable()
