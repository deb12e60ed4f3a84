"""A lack of descriptors, threads or disk: the error says so, and the engine works afterwards."""

import pytest

from tests.support import scripts

PROGRAM = """
    import anyio, contextlib, logging, onnx, resource, signal, tempfile
    from aionn.devices import IsolatedDevice

    @contextlib.contextmanager
    def limited(kind, value):
        limits = resource.getrlimit(kind)
        resource.setrlimit(kind, (value, limits[1]))
        yield
        resource.setrlimit(kind, limits)

    descriptors = lambda: limited(resource.RLIMIT_NOFILE, 3)
    disk = lambda: limited(resource.RLIMIT_FSIZE, 4096)

    @contextlib.contextmanager
    def threads():
        threading.stack_size(1 << 60)
        yield
        threading.stack_size(0)

    async def outcome(work):
        try:
            await work
        except aionn.AionnError as error:
            return error.code.name + ("" if sys.argv[2] in str(error) else f" ({error})")
        return "ok"

    logging.disable()
    onnx.save(models.mlp(1, 1024), path := sys.argv[1])
    lack, inputs = globals()[sys.argv[2]], {"x": np.ones((1, 1024), "f")}
"""
SHORT = "RESOURCE_EXHAUSTED_TRANSIENT"


@pytest.mark.parametrize("lack", ["descriptors", "threads", "disk"])
async def test_a_load_and_a_reload_name_the_lack_and_work_once_it_is_over(tmp_path, lack):
    program = """
    async def main():
        async with aionn.Engine() as engine, aionn.Engine() as unused:
            model = await engine.load(path, lazy=True)
            with lack():
                print(await outcome(unused.load(path)))
                if lack is not threads:  # This engine has its threads.
                    print(await outcome(model.run(inputs)))
            print(await outcome(unused.load(path)), await outcome(model.run(inputs)))

    asyncio.run(main())
    """
    *during, after = await scripts.output_of(PROGRAM + program, tmp_path / "m.onnx", lack)
    assert (set(during), after) == ({SHORT}, "ok ok")


async def test_with_no_thread_calls_and_closing_fail_and_can_be_tried_again(tmp_path):
    program = """
    async def main():
        model = await (engine := aionn.Engine()).load(path)
        with lack():
            print(await outcome(model.run(inputs, timeout=60)))
        print(await outcome(model.run(inputs, timeout=60)))
        with lack():
            print(await outcome(engine.aclose()))
        print(await outcome(engine.aclose()))
        await until(lambda: threading.active_count() == 1)

    asyncio.run(main())
    """
    lines = await scripts.output_of(PROGRAM + program, tmp_path / "m.onnx", "threads")
    assert lines == [SHORT, "ok", SHORT, "ok"]


@pytest.mark.parametrize("lack", ["descriptors", "threads"])
async def test_a_child_that_dies_during_a_lack_is_replaced_afterwards(tmp_path, lack):
    program = """
    async def main():
        async with aionn.Engine() as engine:
            model = await engine.load(path, devices=[device := IsolatedDevice("cpu")])
            await model.run(inputs)
            await anyio.sleep(0)  # It imports what `until` needs.
            with lack():
                os.kill(device.pid, signal.SIGKILL)
                await until(lambda: not model.alive)
                print(await outcome(model.run(inputs)))
            print(await outcome(model.run(inputs)), model.alive)

    asyncio.run(main())
    """
    assert await scripts.output_of(PROGRAM + program, tmp_path / "m.onnx", lack) == [SHORT, "ok True"]


async def test_a_child_is_replaced_with_no_temporary_folder_at_all(tmp_path):
    program = """
    async def main():
        tempfile.tempdir, tempfile._candidate_tempdir_list = None, lambda: ["/proc"]
        async with aionn.Engine() as engine:
            model = await engine.load(path, devices=[device := IsolatedDevice("cpu")])
            os.kill(device.pid, signal.SIGKILL)
            await until(lambda: not model.alive)
            print(await outcome(model.run(inputs)), await outcome(engine.load(path)))

    asyncio.run(main())
    """
    assert await scripts.output_of(PROGRAM + program, tmp_path / "m.onnx", "disk") == ["ok ok"]


async def test_a_first_cancellation_needs_no_descriptor(tmp_path):
    program = """
    async def main():
        model = await aionn.load(models.counter())
        call = await begin(model(10**15))
        with lack():
            call.cancel()
            await asyncio.wait([call])
        print(call.cancelled(), model.engine.in_flight)

    asyncio.run(main())
    """
    assert await scripts.output_of(PROGRAM + program, tmp_path / "m.onnx", "descriptors") == ["True 0"]
