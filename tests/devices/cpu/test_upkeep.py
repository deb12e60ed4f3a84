"""Memory and threads go back when they are no longer needed."""

import pytest

from tests.support import scripts

PRELUDE = """
    import contextlib, psutil
    from aionn.devices import IsolatedDevice, cpu_sessions, cpu_upkeep

    GRAPH = '''g (float[1] x, int64[1] n, int64[1] i) => (float[1] y) {
        a = Expand(x, n)  b = Sin(a)  c = Add(a, b)  y = Gather(c, i) }'''
    me = psutil.Process()

    def memory():
        return sum(each.memory_info().rss for each in (me, *me.children())) >> 20
"""


@pytest.mark.parametrize("device", ["cpu", "isolated:cpu"])
async def test_the_memory_of_an_outsized_call_goes_back_however_it_ends(device):
    program = """
    async def main():
        async with aionn.Engine() as engine:
            for index, timeout in [(0, None), (10**12, None), (0, 0.1)]:
                model, kept = await engine.load(models.parse(GRAPH), devices=[sys.argv[1]]), []
                before = memory()
                with contextlib.suppress(aionn.BadDataError, TimeoutError):
                    kept.append(await model.run({"x": [1], "n": [40_000_000], "i": [index]}, timeout=timeout))
                taken, began = memory() - before, time.monotonic()
                while memory() - before > 40 and time.monotonic() < began + 4:
                    kept.append(await model([1], [10], [0]))
                    await asyncio.sleep(0.01)
                print(taken > 100 or timeout is not None, memory() - before <= 40)

    asyncio.run(main())
    """
    assert await scripts.output_of(PRELUDE + program, device) == ["True True"] * 3


async def test_ordinary_runs_keep_their_memory_until_the_model_is_idle():
    program = """
    async def main():
        # All runs count as equally long, since one that the machine holds up would be outsized.
        observe = cpu_upkeep.Upkeep.observe
        cpu_upkeep.Upkeep.observe = lambda self, seconds: observe(self, 0.1)
        cpu_upkeep.IDLE_SECONDS = 2
        model = await aionn.load(models.parse(GRAPH))
        before = memory()
        for _ in range(12):
            last_call = time.monotonic()
            await model([1], [10_000_000], [0])
        taken = memory() - before
        await until(lambda: memory() - before < 30)
        print(taken > 80, time.monotonic() - last_call >= 2)

    asyncio.run(main())
    """
    assert await scripts.output_of(PRELUDE + program) == ["True True"]


async def test_threads_do_not_grow_with_the_number_of_idle_models():
    program = """
    def pools():
        return (me.num_threads() - threading.active_count() - native) / 7

    async def main():
        cpu_sessions.IDLE_SECONDS = cpu_upkeep.IDLE_SECONDS = 0.5
        async with aionn.Engine(threads=8) as engine:
            pool = [await engine.load(models.mlp(1, 512)) for _ in range(20)]
            print(pools())
            rows = np.ones((512, 512), np.float32)
            while pools() < 5:  # One that is in use gets a pool all the same.
                await pool[-1](rows)
            await until(lambda: pools() == 4)
        await until(lambda: (pools(), threading.active_count()) == (0, 1))

    native = me.num_threads() - threading.active_count()
    asyncio.run(main())
    """
    assert await scripts.output_of(PRELUDE + program) == ["4.0"]
