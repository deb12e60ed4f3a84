"""`model.map`: an ordered, bounded stream of results."""

import array
import asyncio
import contextlib
import gc
import itertools
import threading
import weakref

import anyio
import numpy as np
import pytest

import aionn
from aionn import Priority, ResultCode
from aionn.testing import FakeDevice
from tests.batching.support import DOUBLE, Recorder, lookup, rows
from tests.support import fails, models, until


def on_both_loops(test):
    @pytest.mark.parametrize("backend", ["asyncio", "trio"])
    def run(backend):
        async def main():
            async with aionn.Engine() as engine:
                await test(engine)

        anyio.run(main, backend=backend)

    return run


def first(outputs):
    return outputs["y"].flat[0]


async def slowly(items):
    for item in items:
        await anyio.sleep(0.001)
        yield item


@on_both_loops
async def test_results_come_in_order_although_runs_end_out_of_it(engine):
    device = Recorder(workers=4, seconds=lambda inputs: 0.01 * (inputs["x"][0, 0] % 3 == 0))
    model = await engine.load(models.parse(DOUBLE), devices=[device])
    for source in (iter, list, slowly):
        items = source(rows(n) for n in range(20))
        assert [first(out) async for out in model.map(items)] == [2 * n for n in range(20)]
        assert [out async for out in model.map(source([]))] == []


@on_both_loops
async def test_a_bulk_job_batches(engine):
    model = await engine.load(models.parse(DOUBLE), batch=True)
    results = [out async for out in model.map(rows(n) for n in range(1000))]
    assert list(map(first, results)) == [2 * n for n in range(1000)]
    assert max(out.report.batch_size for out in results) > 1


async def test_an_item_is_a_mapping_a_tuple_or_the_one_input(engine):
    add = await engine.load(models.parse("g (float[n] a, float[n] b) => (float[n] y) { y = Sub(a, b) }"))
    assert [first(out) async for out in add.map([{"b": [1], "a": [5]}, ([7], [2])])] == [4, 5]
    double = await engine.load(models.double())
    assert [first(out) async for out in double.map(np.arange(3, dtype=np.float32)[:, None])] == [0, 2, 4]
    assert [first(out) async for out in double.map([[1], [2]])] == [2, 4]


async def test_a_source_may_fill_one_buffer_again_and_again(engine):
    def refilled():
        inputs = rows(0)
        for n in range(50):
            inputs["x"][:] = n
            yield inputs

    model = await engine.load(models.parse(DOUBLE), batch=True)
    assert [first(out) async for out in model.map(refilled())] == [2 * n for n in range(50)]


class Tensor:
    """Of another library: NumPy gets a view of it."""

    def __init__(self, size):
        self.data = np.zeros(size, np.float32)

    def __array__(self, dtype=None, copy=None):
        return self.data

    def __setitem__(self, index, value):
        self.data[index] = value


@pytest.mark.parametrize("size", [2, 20_000])
@pytest.mark.parametrize(
    "make",
    [
        Tensor,
        lambda size: array.array("f", [0] * size),
        lambda size: memoryview(np.zeros(size, np.float32)),
        lambda size: [0] * size,
    ],
    ids=["__array__", "array", "memoryview", "list"],
)
async def test_the_refilled_buffer_need_not_be_numpys(engine, make, size):
    def refilled():
        buffer = make(size)
        for n in range(4):
            buffer[0] = n
            yield buffer

    device = FakeDevice("npu")
    model = await engine.load(models.double(), devices=[device])
    async with device.hold():
        reading = asyncio.create_task(collect(model.map(refilled())))
        await until(lambda: engine.in_flight == 4)
    assert list(map(first, await reading)) == [0, 2, 4, 6]


@on_both_loops
async def test_a_large_item_is_not_copied_on_the_loop(engine):
    threads = set()

    class Watched(np.ndarray):
        def __array_finalize__(self, _):
            threads.add(threading.get_ident())

    model = await engine.load(models.double())
    large = np.ones(2_000_000, np.float32).view(Watched)
    threads.clear()
    assert [first(out) async for out in model.map([large])] == [2]
    assert threading.get_ident() not in threads


@on_both_loops
async def test_it_takes_only_so_many_items_ahead_of_its_reader(engine):
    model, taken = await engine.load(models.parse(DOUBLE)), []
    endless = (taken.append(n) or rows(n) for n in itertools.count())
    async with contextlib.aclosing(model.map(endless, concurrency=3)) as results:
        for yielded in range(1, 6):
            await anext(results)
            await until(lambda yielded=yielded: model.stats().completed == yielded + 3)
            assert len(taken) == yielded + 3


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("max_pending", [0, 3])
async def test_it_does_not_overflow_a_short_queue(batch, max_pending):
    async with aionn.Engine(max_pending=max_pending) as engine:
        model = await engine.load(models.parse(DOUBLE), batch=batch)
        assert len([out async for out in model.map(rows(n) for n in range(100))]) == 100


@on_both_loops
async def test_a_result_does_not_wait_for_the_sources_next_item(engine):
    model, answered = await engine.load(models.parse(DOUBLE)), anyio.Semaphore(0)

    async def dialogue():
        for n in range(3):
            yield rows(n)
            await answered.acquire()

    with anyio.fail_after(20):
        async for _ in model.map(dialogue()):
            answered.release()


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("bad", [np.array([1000]), {"wrong": [1]}, "text"])
async def test_a_failure_comes_in_its_items_place(engine, batch, bad):
    model = await engine.load(lookup(), batch=batch)
    items, seen = [np.array([1]), np.array([2]), bad, np.array([4])], []

    async def read():
        async for out in model.map(items):
            seen.append(first(out))

    with fails("BAD_DATA"):
        await read()
    assert (seen, engine.in_flight) == ([10, 20], 0)
    results = [out async for out in model.map(items, return_errors=True)]
    assert results.pop(2).code is ResultCode.BAD_DATA
    assert list(map(first, results)) == [10, 20, 40]


@pytest.mark.parametrize("bad", [[1000], [[1]]], ids=["in the model", "in the checks"])
async def test_a_failure_keeps_no_item_alive(engine, bad):
    model, items = await engine.load(lookup()), [np.array(bad)]
    alive = weakref.ref(items[0])
    gc.disable()
    try:
        with contextlib.suppress(aionn.BadDataError):
            await collect(model.map(items))
        del items
        await until(lambda: alive() is None, seconds=5)
    finally:
        gc.enable()


@on_both_loops
async def test_the_sources_own_error_comes_after_the_results_before_it(engine):
    def broken():
        yield from (rows(1), rows(2))
        raise KeyError("the source broke")

    model = await engine.load(models.parse(DOUBLE))
    for source in (broken(), slowly(broken())):
        results = model.map(source, return_errors=True)
        assert [first(await anext(results)) for _ in range(2)] == [2, 4]
        with pytest.raises(KeyError, match="the source broke"):
            await anext(results)


async def test_breaking_out_stops_the_calls_ahead(engine):
    model = await engine.load(models.counter())
    async for out in model.map(itertools.chain([{"n": 3}], itertools.repeat(models.ENDLESS))):
        assert out["total"] == 3
        break
    await until(lambda: engine.in_flight == 0)


@on_both_loops
async def test_cancelling_the_reader_stops_the_calls_and_the_source(engine):
    device, source_ended = FakeDevice("npu"), []
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=True)

    async def stalls():
        try:
            for n in range(5):
                yield rows(n)
            await anyio.sleep_forever()
        finally:
            source_ended.append(True)

    async with device.hold():
        async with anyio.create_task_group() as reader:
            reader.start_soon(lambda: collect(model.map(stalls())))
            await until(lambda: engine.in_flight == 5)
            reader.cancel_scope.cancel()
        assert (engine.in_flight, device.running, source_ended) == (0, 0, [True])


async def collect(results):
    return [result async for result in results]


async def test_closing_the_model_ends_the_stream(engine):
    model = await engine.load(models.parse(DOUBLE), batch=True)
    results = model.map(itertools.repeat(rows(1)))
    await anext(results)
    await model.aclose()
    with fails("BAD_STATE", "CANCELLED"):
        await collect(results)
    with fails("BAD_STATE"):
        model.map([])


async def test_the_options_apply_to_each_call(engine):
    model = await engine.load(models.counter())
    options = {"timeout": 0.5, "priority": Priority.LOW, "concurrency": 1, "return_errors": True}
    late, fine = await collect(model.map([models.ENDLESS, {"n": 2}], **options))
    assert (isinstance(late, TimeoutError), fine["total"]) == (True, 2)


@pytest.mark.parametrize(
    ("items", "options"),
    [(rows(1), {}), ("text", {}), (3, {}), ([], {"concurrency": 0}), ([], {"timeout": "1"})],
)
async def test_wrong_arguments_fail_at_once(engine, items, options):
    model = await engine.load(models.parse(DOUBLE))
    with fails("BAD_DATA"):
        model.map(items, **options)
