"""Fork, Ctrl-C and exit, each in a process of its own."""

import signal
import sys
import textwrap

import pytest

from tests.support import scripts

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and POSIX signals")

# Each defines `async def start()`, which returns an awaitable once its work is under way.
WORK = {
    "endless loops": """
        async def start():
            model = await aionn.load(models.counter())
            calls = asyncio.gather(*(model.run(models.ENDLESS) for _ in range(8)))
            await asyncio.sleep(0.05)
            return calls
    """,
    "a load": """
        async def start():
            loading = await begin(aionn.load(sys.argv[1]))
            await asyncio.sleep(0.1)
            return asyncio.gather(loading, asyncio.Event().wait())
    """,
    "a huge MatMul": """
        async def start():
            graph = "g (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }"
            model = await aionn.load(models.parse(graph))
            square = np.ones((4000, 4000), np.float32)
            used = time.process_time()
            call = await begin(model(square))
            await until(lambda: time.process_time() > used + 0.2)
            return call
    """,
}


def program(work, rest):
    return textwrap.dedent(WORK[work]) + textwrap.dedent(rest)


@pytest.mark.parametrize("work", WORK)
async def test_exit_is_clean_with_work_in_flight(work, minilm_path):
    rest = """
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        loop.run_until_complete(start())
        sys.exit(7)
    """
    async with scripts.started(program(work, rest), minilm_path) as process:
        assert await scripts.outcome(process) == (7, "", "")


async def test_exit_is_clean_when_a_kernel_returns_while_the_interpreter_shuts_down():
    rest = """
        class OutlastsTheKernel:
            def __del__(self, sleep=time.sleep, clock=time.process_time):
                used = -1
                while clock() > used + 0.01:
                    used = clock()
                    sleep(0.2)

        sys.modules["slow_to_unload"] = OutlastsTheKernel()
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        loop.run_until_complete(start())
    """
    await scripts.output_of(program("a huge MatMul", rest))


async def test_a_load_that_exit_cuts_short_does_not_look_for_another_way(minilm_path):
    rest = """
        import atexit

        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        loop.run_until_complete(start())
        atexit._run_exitfuncs()
        print("it is planning" if "aionn.graph.analysis" in sys.modules else "it has stopped")
    """
    assert await scripts.output_of(program("a load", rest), minilm_path) == ["it has stopped"]


async def test_exit_does_not_wait_for_a_driver_that_never_returns():
    await scripts.output_of("""
        async def main():
            gate = Gate(stubborn=True)
            await begin((await aionn.load(models.double(), devices=[gate])).run(x(1)))
            await gate.holds()

        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        loop.run_until_complete(main())
    """)


async def interrupt(source, *arguments):
    async with scripts.started(source, *arguments) as process:
        assert (await process.stdout.receive()).startswith(b"ready")
        process.send_signal(signal.SIGINT)
        status, stdout, stderr = await scripts.outcome(process)
    return status, stdout.strip(), stderr


@posix_only
@pytest.mark.parametrize("work", WORK)
async def test_ctrl_c_ends_asyncio_with_work_in_flight(work, minilm_path):
    rest = """
        async def main():
            work = await start()
            asyncio.get_running_loop().call_soon(print, "ready")
            await work

        try:
            asyncio.run(main())
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert await interrupt(program(work, rest), minilm_path) == (0, "interrupted", "")


@posix_only
async def test_ctrl_c_ends_trio_in_an_endless_loop():
    source = """
        import trio

        async def main():
            async with aionn.Engine() as engine:
                model = await engine.load(models.counter())
                threading.Timer(0.05, print, ["ready"]).start()
                await model.run(models.ENDLESS)

        try:
            trio.run(main)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert await interrupt(source) == (0, "interrupted", "")


async def test_ctrl_c_just_as_a_model_begins_to_close_does_not_hang_its_engine():
    lines = await scripts.output_of("""
        from aionn.scheduling.pool import WorkerPool

        async def main():
            async with aionn.Engine() as engine:
                model, submit = await engine.load(models.double()), WorkerPool.submit

                def interrupted(lane, job):
                    WorkerPool.submit = submit
                    raise KeyboardInterrupt

                WorkerPool.submit = interrupted
                try:
                    await model.aclose()
                except KeyboardInterrupt:
                    print("interrupted")
            print(engine.stats().models)

        asyncio.run(main())
    """)
    assert lines == ["interrupted", "{}"]


@posix_only
async def test_after_a_fork_inherited_models_say_why_not_and_fresh_ones_work():
    lines = await scripts.output_of("""
        import gc, signal, warnings

        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        wide = np.ones((1, 512), np.float32)

        async def parent():
            tiny, pooled = await aionn.load(models.double()), await engine.load(models.mlp(width=512))
            for _ in range(20):
                await tiny.run(x(1), timeout=60)
            return tiny, pooled, await engine.load(models.counter()), (await pooled(wide))["y"]

        async def child():
            for call in (tiny.run(x(1)), pooled(wide), engine.load(models.double())):
                try:
                    await call
                except aionn.BadStateError as error:
                    print("refused:", "fork" in str(error))
            await pooled.aclose()
            await engine.aclose()
            fresh = await aionn.load(models.mlp(width=512))
            print("child:", np.allclose((await fresh.run({"x": wide}, timeout=30))["y"], expected, atol=1e-5))

        async def keep_busy():
            while not finished.is_set():
                await counter.run({"n": 1000}, timeout=60)

        engine, finished = aionn.Engine(threads=3), threading.Event()
        tiny, pooled, counter, expected = asyncio.run(parent())
        busy = threading.Thread(target=lambda: asyncio.run(keep_busy()))
        busy.start()
        if not (pid := os.fork()):
            signal.alarm(30)
            asyncio.run(child())
            del tiny, pooled, counter, engine
            gc.collect()
            sys.exit(5)
        print("status:", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finished.set()
        print("parent:", np.array_equal(asyncio.run(pooled(wide))["y"], expected))
    """)
    assert lines == [*["refused: True"] * 3, "child: True", "status: 5", "parent: True"]


async def test_it_runs_without_the_calls_that_only_linux_has():
    lines = await scripts.output_of("""
        for name in ("sched_getaffinity", "sysconf", "register_at_fork", "fork", "memfd_create", "eventfd"):
            vars(os).pop(name, None)
        for name in [name for name in sys.modules if name.partition(".")[0] == "aionn"]:
            del sys.modules[name]
        import aionn

        async def main():
            async with aionn.Engine() as engine:
                print((await (await engine.load(models.counter())).run({"n": 4}, timeout=60))["total"])

        asyncio.run(main())
    """)
    assert lines == ["4.0"]
