"""Joining, starting, closing and exiting."""

import asyncio
import contextlib
import socket
from pathlib import Path

import onnx
import psutil

import aionn
from aionn.devices import RayDevice
from tests.devices.isolated.puppet import Puppet
from tests.manual.blocks import blocks_of
from tests.support import fails, models, scripts, until
from tests.support.gate import x


def actors():
    found = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "ray::AionnReplica" in " ".join(process.cmdline()):
                found.add(process.pid)
    return found


async def test_a_name_carries_options_and_closing_ends_the_actors_but_not_the_session():
    import ray

    name, before = "ray:cpu,replicas=2,num_cpus=0.5,resources.seat=1", actors()
    async with aionn.Engine() as engine:
        model = await engine.load(models.double(), devices=[name])
        assert [step.device for step in model.plan.steps] == [name]
        assert (await model.run(x(1, 2)))["y"].tolist() == [2, 4]
        ours = actors() - before
        assert len(ours) == 2
        await until(lambda: "seat" not in ray.available_resources())
    await until(lambda: not ours & actors() and ray.available_resources().get("seat") == 2)
    assert await ray.put("still up") == "still up"
    listed = {device.name: device for device in await aionn.list_devices()}["ray"]
    assert (listed.available, "this program's session" in listed.detail) == (True, True)


async def test_the_code_of_the_manual_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(models.mlp(width=4), "model.onnx")
    (block,) = [block for block in blocks_of(Path(__file__).parents[4] / "docs/ray.md") if block.is_excused]
    await eval(block.compile(), {})
    assert "ray:cpu,replicas=2 (1, 4)" in capsys.readouterr().out


async def test_resources_that_the_cluster_lacks_are_an_error_after_a_bounded_wait(engine):
    told = "0 of 1 replicas came up in 0.5 s. Each needs CPU=1, GPU=1 on one node; .* has CPU=8, GPU=0 in all"
    with fails("UNAVAILABLE_DEVICE", match=told):
        await engine.load(models.double(), devices=["ray:cpu,num_gpus=1,start_timeout=0.5"], fallback=True)


async def test_an_inner_device_that_cannot_start_says_why(engine):
    with fails("UNAVAILABLE_DEVICE", match="'ray:cpv' cannot start: there is no device 'cpv'"):
        await engine.load(models.double(), devices=["ray:cpv"])


async def test_calls_wait_only_so_long_for_a_replacement(engine, tmp_path, monkeypatch):
    import ray

    puppet = Puppet(tmp_path)
    model = await engine.load(models.double(), devices=[device := RayDevice(puppet)])
    pool = device._lease.pool
    monkeypatch.setitem(vars(pool.spec), "start_timeout", 0.5)
    puppet.tell("hang in open")
    ray.kill(pool.balancer.live[0]._actor)
    await until(lambda: device.live_replicas == 0)
    assert not model.alive
    with fails("MISSED_DEADLINE_TRANSIENT", "MISSED_DEADLINE_PERSISTENT"):
        await model.run(x(1), timeout=0.05)
    with fails("DEAD_OBJECT", match="no replica for over 0.5 s"):
        await model.run(x(1))
    puppet.untell("hang in open")
    await until(lambda: device.live_replicas == 1, 60)
    assert (model.alive, (await model.run(x(1)))["y"]) == (True, 2)


async def test_a_program_joins_ray_address_and_exits_during_an_endless_run(cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    before = actors()
    program = """
        import atexit

        async def main():
            model = await aionn.load(models.counter(), devices=["ray:cpu"])
            print((await model(np.array(3)))["total"])
            model.execution(models.ENDLESS).start_compute()
            await asyncio.sleep(0.1)

        class Lingering:
            # Ray ends the process if a reference is dropped during this pause, which is otherwise brief.
            def __init__(self):
                worker = sys.modules["ray"]._private.worker.global_worker
                self.real, worker.core_worker = worker.core_worker, self

            def __getattr__(self, name):
                return getattr(self.real, name)

            def shutdown_driver(self):
                self.real.shutdown_driver()
                time.sleep(0.5)

        asyncio.run(main())
        atexit.register(Lingering)
    """
    async with scripts.started(program) as process:
        assert (await process.stdout.receive()).strip() == b"3.0"
        ours = actors() - before
        assert len(ours) == 1
        async with asyncio.timeout(15):
            status, _, stderr = await scripts.outcome(process)
    assert (status, "Traceback" in stderr) == (0, False), stderr
    await until(lambda: not ours & actors())


async def test_a_fork_is_refused_and_a_shutdown_that_races_a_call_starts_no_cluster(cluster):
    program = """
        import psutil, ray
        from ray._private import auto_init_hook

        def load_in_a_fork():
            try:
                asyncio.run(aionn.load(models.double(), devices=["ray:cpu"]))
            except aionn.UnavailableDeviceError as error:
                print("fork" in str(error))
            finally:
                os._exit(0)

        def shut_down_first(look_for_a_session=auto_init_hook.auto_init_ray):
            auto_init_hook.auto_init_ray = look_for_a_session
            shutdown.start()
            shutdown.join(1)  # It must wait for this call, so the time runs out.
            look_for_a_session()

        async def main():
            ray.init(address=sys.argv[1], logging_level="error")
            ray.init = lambda: print("a cluster would start")
            async with aionn.Engine() as engine:
                model = await engine.load(models.counter(), devices=["ray:cpu"])
                await asyncio.to_thread(lambda: os.waitpid(os.fork() or load_in_a_fork(), 0))
                auto_init_hook.auto_init_ray = shut_down_first
                errors = await asyncio.gather(model.run(models.ENDLESS), return_exceptions=True)
                errors += await asyncio.gather(model(np.array(1)), return_exceptions=True)
            shutdown.join()
            print(*(error.code.name for error in errors), ray.is_initialized(), psutil.Process().children())

        shutdown = threading.Thread(target=ray.shutdown)
        asyncio.run(main())
    """
    async with scripts.started(program, cluster.address) as process:
        status, stdout, stderr = await scripts.outcome(process)
    assert (status, stdout.splitlines()) == (0, ["True", "DEAD_OBJECT DEAD_OBJECT False []"]), stderr


async def test_without_a_session_no_cluster_is_started():
    program = """
        import psutil

        async def main():
            for address in ("", "local", sys.argv[1]):
                os.environ["RAY_ADDRESS"] = address
                try:
                    await aionn.load(models.double(), devices=["ray:cpu"], fallback=True)
                except aionn.UnavailableDeviceError as error:
                    print(error)
            print(sys.modules["ray"].is_initialized(), psutil.Process().children())

        asyncio.run(main())
    """
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        unset, local, dead, after = await scripts.output_of(program, f"127.0.0.1:{deaf.getsockname()[1]}")
    assert "no Ray session and no RAY_ADDRESS" in unset
    assert "asks for a new cluster" in local
    assert "cannot join a Ray cluster" in dead
    assert all("ray start --head" in message for message in (unset, local, dead))
    assert after == "False []"
