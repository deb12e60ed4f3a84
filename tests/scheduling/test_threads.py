"""How many threads there are, what they cost when idle, and when a call needs none."""

import asyncio
import collections
import os
import sys

import numpy as np
import pytest

import aionn
from aionn.concurrency.machine import usable_cores
from tests.support import attempts, models, scripts
from tests.support.gate import Gate, begin, gated, x

V1 = "3:memory:/other\n2:cpu,cpuacct:/job\n"


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        (None, {}, 16),
        ("0::/\n", {"cpu.max": "max 100000"}, 16),
        ("0::/\n", {"cpu.max": "400000 100000"}, 4),
        ("0::/\n", {"cpu.max": "250000 100000"}, 3),
        ("0::/\n", {"cpu.max": "10000 100000"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000"}, 16),
        ("0::/a/b\n", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        ("0::/a/b\n", {"a/b/cpu.max": "300000 100000", "c/cpu.max": "100000 100000"}, 3),
        ("0::/not/mounted/here\n", {"cpu.max": "500000 100000"}, 5),
        (
            V1,
            {"cpu,cpuacct/job/cpu.cfs_quota_us": "200000", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"},
            2,
        ),
        (V1, {"cpu,cpuacct/job/cpu.cfs_quota_us": "-1", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_cores_follow_the_tightest_cgroup_quota(tmp_path, monkeypatch, cgroup, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: set(range(16)), raising=False)
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    if cgroup is not None:
        tree["proc/self/cgroup"] = cgroup
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
def test_an_engines_threads_follow_the_cpu_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert (aionn.Engine().threads, aionn.Engine(threads=3).threads) == (1, 3)
    finally:
        os.sched_setaffinity(0, allowed)


async def test_a_lone_run_gets_every_thread_and_runs_in_company_get_one():
    async with gated(workers=3) as (gate, model):
        tasks = [await begin(model.run(x(0)))]
        await gate.holds()
        assert gate.parked[0].threads == 3
        tasks += [await begin(model.run(x(n))) for n in range(1, 9)]
        await gate.holds(3)
        assert [context.threads for context in gate.parked[1:]] == [1, 1]
        gate.release()
        await asyncio.gather(*tasks)


async def test_all_models_of_a_device_share_its_workers(engine):
    gate = Gate(workers=2)
    loaded = [await engine.load(models.double(), devices=[gate]) for _ in range(6)]
    tasks = [await begin(model.run(x(n))) for n, model in enumerate(loaded)]
    await gate.holds(2)
    with pytest.raises(TimeoutError):
        await loaded[-1].run(x(9), timeout=0.05)
    assert sorted(gate.started) == [0, 1]
    gate.release()
    await asyncio.gather(*tasks)


async def test_the_cpu_runs_no_more_calls_at_once_than_it_has_threads():
    async with aionn.Engine(threads=2) as engine:
        loaded = [await engine.load(models.counter()) for _ in range(3)]
        tasks = [await begin(model.run(models.ENDLESS)) for model in loaded[:2]]
        with pytest.raises(aionn.MissedDeadlineError) as caught:
            await loaded[2].run({"n": 1}, timeout=0.05)
        assert attempts(caught.value.report) == []
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_an_idle_engine_uses_no_cpu():
    (used,) = await scripts.output_of("""
        async def main():
            async with aionn.Engine(threads=4) as engine:
                model = await engine.load(models.mlp(width=512))
                inputs = {"x": np.ones((16, 512), np.float32)}
                await asyncio.gather(*(model.run(inputs) for _ in range(4)))
                await model.run(inputs, timeout=60)
                await until(lambda: "aionn-tune" not in [thread.name for thread in threading.enumerate()])
                used = time.process_time()
                await asyncio.sleep(0.5)
                print(time.process_time() - used)

        asyncio.run(main())
    """)
    assert float(used) < 0.02


async def runs_inline(model, inputs, tries=100):
    return any([(await model.run(inputs)).report.inline for _ in range(tries)])


async def test_a_tiny_model_moves_to_the_loop_once_it_has_been_measured(engine):
    model = await engine.load(models.double())
    assert not (await model.run(x(1))).report.inline
    results = [await model.run(x(n)) for n in range(200)]
    assert [outputs["y"].item() for outputs in results] == [2 * n for n in range(200)]
    report = next(outputs.report for outputs in results if outputs.report.inline)
    assert attempts(report) == [(0, "cpu", "NO_ERROR")]
    assert report.total_time >= report.driver_time > report.queued_time == 0


async def test_each_shape_is_measured_for_itself(engine):
    model = await engine.load(models.double())
    assert await runs_inline(model, x(1))
    assert not await runs_inline(model, {"x": np.ones(4_000_000, np.float32)}, tries=5)
    assert await runs_inline(model, x(1))


async def test_inputs_that_need_converting_run_on_the_loop_too(engine):
    assert await runs_inline(await engine.load(models.double()), {"x": [1, 2]})


async def test_the_loop_runs_nothing_when_inline_is_off():
    async with aionn.Engine(inline=False) as engine:
        assert not await runs_inline(await engine.load(models.double()), x(1))


async def test_the_loop_runs_nothing_for_another_device():
    async with gated() as (gate, model):
        gate.release()
        assert not await runs_inline(model, x(1))


@pytest.mark.parametrize(
    ("model", "n"),
    [
        (models.counter(), np.array(1)),
        (models.parse("g (int64[1] n) => (float[m] y) { y = ConstantOfShape(n) }"), np.array([1])),
        (models.parse("g (int64 n) => (int64[m] y) { y = Range(a, n, a) }", a=np.array(1)), np.array(3)),
        (models.parse("g (int64[1] n) => (int64[m] y) { k = Abs(n)  y = Tile(n, k) }"), np.array([1])),
        (
            models.parse("g (string[1] n) => (string[1] y) { y = StringConcat(n, n) }"),
            np.array(["a"], object),
        ),
    ],
    ids=["Loop", "ConstantOfShape", "Range", "Tile", "strings"],
)
async def test_a_model_whose_cost_depends_on_its_data_never_runs_on_the_loop(engine, model, n):
    assert not await runs_inline(await engine.load(model), {"n": n}, tries=50)


async def test_a_crowd_of_tiny_calls_shares_one_budget_for_each_turn_of_the_loop(engine):
    model = await engine.load(models.double())
    assert await runs_inline(model, x(1))
    turn, inline_calls = 0, collections.Counter()

    async def call(n):
        outputs = await model.run(x(n))
        inline_calls[turn] += outputs.report.inline
        return outputs["y"].item()

    crowd = asyncio.gather(*map(call, range(2000)))
    while not crowd.done():
        turn += 1
        # At first in step with the loop, and then out of the workers' way.
        await asyncio.sleep(0 if turn < 10 else 0.001)
    assert 0 < max(inline_calls.values()) < 1000
    assert crowd.result() == [2 * n for n in range(2000)]
