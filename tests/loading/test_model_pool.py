"""`lazy`, `unload`, `model_budget` and `keep_alive`."""

import asyncio
import os

import numpy as np
import onnx
import pytest

import aionn
from aionn import ResultCode
from aionn.loading import loader, model_pool
from aionn.testing import FakeDevice
from tests.support import fails, models, until
from tests.support.gate import Gate, begin, x

WIDTH = 600
SIZE = 4 * WIDTH**2
ROW = np.ones((1, WIDTH), np.float32)


def times(factor):
    graph = f"g (float[n, {WIDTH}] x) => (float[n, {WIDTH}] y) {{ y = MatMul(x, w) }}"
    return models.parse(graph, w=factor * np.eye(WIDTH, dtype=np.float32))


async def factor_of(model):
    return (await model(ROW))["y"][0, 0]


def loaded(*pool):
    return [model.loaded for model in pool]


async def test_a_lazy_model_has_its_specs_and_its_first_callers_share_one_load(engine):
    gate = Gate(parks_prepare=True)
    model = await engine.load(models.double(), devices=[gate], lazy=True)
    assert (list(model.inputs), model.loaded, model.alive, gate.parked) == (["x"], False, True, [])
    with fails("BAD_STATE", match="no plan before"):
        model.plan  # noqa: B018
    calls = [await begin(model.run(x(n))) for n in range(8)]
    await gate.holds()
    assert (model.stats().queued, model.loaded) == (8, False)
    gate.release()
    assert [(await call)["y"] for call in calls] == [2 * n for n in range(8)]
    assert (gate.lifecycle.count("prepared"), model.loaded, model.plan.simple) == (1, True, True)


async def test_a_timeout_covers_the_load_and_no_caller_cancels_it_for_the_others(engine):
    model = await engine.load(models.double(), devices=[gate := Gate(parks_prepare=True)], lazy=True)
    first = await begin(model.run(x(1)))
    await gate.holds()
    patient = await begin(model.run(x(2)))
    first.cancel()
    await asyncio.wait([first])
    with pytest.raises(aionn.MissedDeadlineError):
        await model.run(x(3), timeout=0.02)
    gate.release()
    assert ((await patient)["y"], gate.lifecycle.count("prepared")) == (4, 1)


async def test_the_calls_that_wait_for_a_load_are_bounded():
    async with aionn.Engine(threads=1, max_pending=2) as engine:
        model = await engine.load(models.double(), devices=[gate := Gate(parks_prepare=True)], lazy=True)
        calls = [await begin(model.run(x(1))) for _ in range(3)]
        with fails("RESOURCE_EXHAUSTED_TRANSIENT", match="to load"):
            await model.run(x(1))
        gate.release()
        assert [(await call)["y"] for call in calls] == [2, 2, 2]


async def test_closing_ends_the_calls_that_wait_and_frees_what_the_load_makes(engine):
    model = await engine.load(models.double(), devices=[gate := Gate(parks_prepare=True)], lazy=True)
    call = await begin(model.run(x(1)))
    await gate.holds()
    closing = await begin(model.aclose())
    with fails("CANCELLED"):
        await call
    gate.release()
    await closing
    assert (gate.lifecycle[-1], model.loaded) == ("program closed", False)


async def test_a_failed_load_fails_its_callers_and_the_next_call_tries_again(engine):
    npu = FakeDevice("npu", prepare_fault=ResultCode.OUT_OF_MEMORY)
    model = await engine.load(models.double(), devices=[npu], lazy=True)
    errors = await asyncio.gather(*(model.run(x(1)) for _ in range(3)), return_exceptions=True)
    assert [error.code for error in errors] == [ResultCode.OUT_OF_MEMORY] * 3
    npu.prepare_fault = None
    assert (await model.run(x(1)))["y"] == 2


async def test_every_way_of_calling_loads_it(engine):
    model = await engine.load(models.double(), lazy=True, batch=True)

    async def burst():
        async with model.burst() as each:
            return await each.run(x(1))

    async def mapped():
        (only,) = [out async for out in model.map([x(1)])]
        return only

    async def fenced():
        (fence := aionn.Event()).set()
        return await model.execution(x(1)).start_compute_with_dependencies([fence])

    for way in (mapped, burst, fenced, model.execution(x(1)).compute, lambda: model([1])):
        assert (model.loaded, (await way())["y"], model.loaded) == (False, 2, True)
        await model.unload()
    await model.warm_up()
    assert (model.loaded, model.stats().completed) == (True, 8)


async def test_a_lazy_load_still_checks_its_arguments(engine):
    for arguments in ({"batch": aionn.Batching(pad={"z": 0})}, {"samples": {"z": [1]}}, {"outputs": ["z"]}):
        with fails("BAD_DATA"):
            await engine.load(models.double(), lazy=True, **arguments)
    with fails("BAD_DATA", match="lazy"):
        await engine.load(models.double(), lazy="yes")


async def test_unloading_waits_for_the_calls_that_have_begun_and_later_ones_load_it_again(engine):
    model = await engine.load(models.double(), devices=[gate := Gate()])
    begun = await begin(model.run(x(1)))
    await gate.holds()
    unloading, later = await begin(model.unload()), await begin(model.run(x(2)))
    assert (model.loaded, gate.lifecycle) == (True, ["opened", "prepared"])
    gate.release()
    await unloading
    assert [(await call)["y"] for call in (begun, later)] == [2, 4]
    assert gate.lifecycle == ["opened", "prepared", "program closed", "prepared"]


async def test_a_reload_repeats_neither_proof_nor_measurement(monkeypatch):
    proofs, prove = [], loader.prove_collator
    monkeypatch.setattr(loader, "prove_collator", lambda *given: proofs.append(given) or prove(*given))
    gate = Gate()
    gate.speed = None
    gate.release()
    async with aionn.Engine([gate]) as engine:
        model = await engine.load(models.mlp(), batch=True)
        measured, plan, seen = await model.measured(), str(model.plan), gate.lifecycle.copy()
        assert len(measured) == 2
        await model.unload()
        await model(np.ones((1, 32), np.float32))
        assert (await model.measured(), str(model.plan), gate.lifecycle) == (measured, plan, seen)
        assert (len(proofs), model.batching.enabled) == (1, True)


async def test_a_reload_keeps_the_python_ops_of_its_load(engine):
    engine.register_op("Op", lambda x: x + 1, domain="my")
    model = await engine.load(models.parse("g (float[n] x) => (float[n] y) { y = my.Op(x) }", domains=["my"]))
    await model.unload()
    engine.register_op("Op", lambda x: x + 2, domain="my")
    assert (await model.run(x(1)))["y"] == 2


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("change", ["deleted", "replaced", "chmod", "overwritten", "overwritten, same time"])
async def test_a_reload_gives_the_same_weights_or_none(engine, tmp_path, change, external, lazy):
    def save(factor, folder):
        folder.mkdir()
        onnx.save(times(factor), folder / "m.onnx", save_as_external_data=external, location="m.data")
        return folder / ("m.data" if external else "m.onnx")

    weights, others = save(2, tmp_path / "old"), save(3, tmp_path / "new")
    model, status = await engine.load(weights.with_name("m.onnx"), lazy=lazy), weights.stat()
    await model.unload()
    if change == "deleted":
        weights.unlink()
    elif change == "replaced":
        others.replace(weights)
    elif change == "chmod":
        weights.chmod(0o400)
    else:
        weights.write_bytes(others.read_bytes())
        if change == "overwritten, same time":
            os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
        with fails("BAD_STATE", match="overwritten"):
            await model(ROW)
        assert (model.loaded, model.alive) == (False, False)
        return
    assert await factor_of(model) == 2


async def test_the_idle_model_that_was_used_longest_ago_gives_way():
    async with aionn.Engine(model_budget=2 * SIZE) as engine:
        one, two = [await engine.load(times(factor)) for factor in (1, 2)]
        await one(ROW)
        three = await engine.load(times(3))
        assert loaded(one, two, three) == [True, False, True]
        assert (await factor_of(two), loaded(one, two, three)) == (2, [False, True, True])


async def test_many_callers_of_many_models_never_pass_the_budget():
    async with aionn.Engine(model_budget=3 * SIZE) as engine:
        pool = [await engine.load(times(factor), lazy=True, batch=True) for factor in range(10)]

        async def caller(rng):
            for factor in rng.integers(10, size=15):
                assert await factor_of(pool[factor]) == factor
                assert sum(loaded(*pool)) <= 3

        await asyncio.gather(*(caller(np.random.default_rng(seed)) for seed in range(12)))


async def test_a_call_waits_for_a_busy_model_and_is_refused_in_the_end(monkeypatch):
    async with aionn.Engine(model_budget=SIZE) as engine:
        busy = await engine.load(times(1), devices=[npu := FakeDevice("npu")])
        other = await engine.load(times(2), lazy=True)
        async with npu.hold():
            held = await begin(factor_of(busy))
            with monkeypatch.context() as patch, fails("RESOURCE_EXHAUSTED_TRANSIENT", match="busy"):
                patch.setattr(model_pool, "_LONGEST_WAIT", 0.05)
                await other(ROW)
            waiting = await begin(factor_of(other))
            assert loaded(busy, other) == [True, False]
        assert (await held, await waiting, loaded(busy, other)) == (1, 2, [False, True])


async def test_allocated_memory_and_an_open_burst_keep_a_model_loaded():
    async with aionn.Engine(model_budget=SIZE) as engine:
        kept = await engine.load(times(1), devices=[FakeDevice("npu")], lazy=True)
        other = await engine.load(times(2), lazy=True)

        async def check_that_it_stays():
            with fails("RESOURCE_EXHAUSTED_TRANSIENT", match="allocated memory, or an open burst"):
                await other(ROW)
            with fails("BAD_STATE", match="Close those first"):
                await kept.unload()

        memory = await engine.allocate([kept.inputs["x"]], ROW.shape)
        assert memory.device == "npu"
        await check_that_it_stays()
        memory.close()
        async with kept.burst():
            await check_that_it_stays()
        assert await factor_of(other) == 2


async def test_a_load_that_nobody_waits_for_any_more_blocks_no_other():
    class ClosesSlowly(Gate):
        def prepare(self, graph):
            program = super().prepare(graph)
            program.close = lambda: self._park(None, lambda: False)
            return program

    async with aionn.Engine(model_budget=SIZE) as engine:
        first = await engine.load(times(1), devices=[gate := ClosesSlowly()])
        second = await engine.load(times(2), lazy=True)
        unloading = await begin(first.unload())
        await gate.holds()
        with pytest.raises(aionn.MissedDeadlineError):
            await first.run({"x": ROW}, timeout=0.01)
        waiting = await begin(factor_of(second))
        gate.release()
        await unloading
        assert await waiting == 2


async def test_a_fenced_chain_need_not_fit_all_at_once():
    async with aionn.Engine(model_budget=float(SIZE)) as engine:
        first, second = await engine.load(times(2), lazy=True), await engine.load(times(3))
        fence = aionn.Event()
        doubled = first.execution({"x": ROW}).start_compute_with_dependencies([fence])
        tripled = second.execution({"x": doubled.output("y")}).start_compute()
        fence.set()
        assert (await tripled)["y"][0, 0] == 6


async def test_a_second_session_gives_way_before_any_model():
    async with aionn.Engine(threads=2, model_budget=2 * SIZE) as engine:
        busy, rows = await engine.load(times(1)), np.ones((256, WIDTH), np.float32)
        while engine._runtime.budget.used == SIZE:
            await asyncio.gather(*(busy(rows) for _ in range(4)))
            await busy(rows)
        other = await engine.load(times(2))
        assert (loaded(busy, other), await factor_of(busy)) == ([True, True], 1)


async def test_an_unload_that_fails_for_a_lack_of_threads_loses_no_room(monkeypatch):
    async with aionn.Engine(model_budget=SIZE) as engine:
        first, second = await engine.load(times(1)), await engine.load(times(2), lazy=True)

        def refuse(*_arguments):
            raise aionn.ResourceExhaustedError("no thread")

        with monkeypatch.context() as patch, fails("RESOURCE_EXHAUSTED_TRANSIENT", match="no thread"):
            patch.setattr(engine._runtime.background, "call", refuse)
            await second(ROW)
        assert (await factor_of(second), loaded(first, second)) == (2, [False, True])


async def test_no_half_of_a_failed_batch_runs_after_its_callers_have_left(engine):
    gate, rows = Gate(), [np.full((1, 32), value, np.float32) for value in range(5)]
    model = await engine.load(models.mlp(), devices=[gate], batch=aionn.Batching(verify=False))
    ahead = await begin(model(rows[0]))
    await gate.holds()
    calls = [await begin(model(row)) for row in rows[1:]]
    gate.release(1)
    await ahead
    await until(lambda: gate.started == [0, 1])
    gate.fault = aionn.BadDataError("one row is wrong")
    gate.release(1)
    await until(lambda: gate.started == [0, 1, 1])
    gate.fault = None
    for call in calls[2:]:
        call.cancel()
    await asyncio.wait(calls[2:])
    gate.release()
    await asyncio.gather(*calls[:2])
    await model.run({"x": rows[0]})
    assert gate.started == [0, 1, 1, 0]


async def test_a_fallback_counts_toward_the_budget():
    async with aionn.Engine(model_budget=2 * SIZE) as engine:
        idle = await engine.load(times(1))
        npu = FakeDevice("npu", faults=[ResultCode.OP_FAILED])
        assert await factor_of(await engine.load(times(2), devices=[npu], fallback=True)) == 2
        await until(lambda: not idle.loaded)


@pytest.mark.parametrize("lazy", [False, True])
async def test_a_model_beyond_the_whole_budget_is_refused_at_once(lazy):
    async with aionn.Engine(model_budget=SIZE - 1) as engine:
        with fails("RESOURCE_EXHAUSTED_PERSISTENT", match="model_budget"):
            await engine.load(times(1), lazy=lazy)


async def test_keep_alive_unloads_only_an_idle_model():
    async with aionn.Engine(keep_alive=0.05) as engine:
        busy = await engine.load(times(1), devices=[npu := FakeDevice("npu")])
        async with npu.hold():
            held = await begin(factor_of(busy))
            await npu.started()
            idle = await engine.load(times(2))
            await until(lambda: not idle.loaded)
            assert busy.loaded
        assert (await held, await factor_of(idle)) == (1, 2)
        await until(lambda: loaded(busy, idle) == [False, False])


@pytest.mark.parametrize("setting", [{"model_budget": 0}, {"model_budget": "1G"}, {"keep_alive": -1}])
def test_the_settings_are_checked(setting):
    with fails("BAD_DATA", match=next(iter(setting))):
        aionn.Engine(**setting)
