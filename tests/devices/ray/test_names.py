"""What needs no cluster. Nothing here opens a device while Ray could be imported."""

import pytest

from aionn.devices import RayDevice
from aionn.devices.ray.spec import parse
from aionn.testing import FakeDevice
from tests.support import fails, models, scripts


@pytest.mark.parametrize(
    ("name", "inner", "options"),
    [
        ("ray:cpu", "cpu", {}),
        ("ray:cuda:0,replicas=4,num_gpus=0.5", "cuda:0", {"replicas": 4, "num_gpus": 0.5}),
        ("ray:npu:a=1,b=2, resources.npu=1", "npu:a=1,b=2", {"resources": {"npu": 1}}),
    ],
)
def test_options_come_last_and_the_rest_is_the_inner_name(name, inner, options):
    assert parse(name) == (inner, options)


@pytest.mark.parametrize(
    ("name", "code", "told"),
    [
        ("ray", "UNAVAILABLE_DEVICE", "must go on with a device's name"),
        ("ray:replicas=2", "UNAVAILABLE_DEVICE", "must go on with a device's name"),
        ("ray:cpu,replica=2", "BAD_DATA", "no option 'replica'.*'replicas'"),
        ("ray:cpu,replicas=0", "BAD_DATA", "replicas must be a whole number"),
        ("ray:cpu,replicas=1.5", "BAD_DATA", "replicas must be a whole number"),
        ("ray:cpu,replicas=1,replicas=2", "BAD_DATA", "gives replicas twice"),
        ("ray:cpu,num_cpus=many", "BAD_DATA", "num_cpus must be a number"),
        ("ray:cpu,num_gpus=nan", "BAD_DATA", "num_gpus must be a number"),
        ("ray:cpu,resources.GPU=1", "BAD_DATA", "with num_gpus"),
        ("ray:cpu,start_timeout=0", "BAD_DATA", "start_timeout must be seconds"),
    ],
)
async def test_a_bad_name_says_what_is_wrong(engine, name, code, told):
    with fails(code, match=told):
        await engine.load(models.double(), devices=[name])


def test_a_device_object_is_checked_when_it_is_made():
    assert repr(RayDevice(FakeDevice("npu"), replicas=3)) == "<RayDevice 'ray:npu': 0 of 3 replicas>"
    with fails("BAD_DATA", match="resources must map names"):
        RayDevice("cpu", resources=["tpu"])
    with fails("BAD_DATA", match="cannot be pickled"):
        RayDevice(FakeDevice("npu", supports=lambda node: True))


async def test_a_ray_without_the_lock_of_its_shutdown_is_refused():
    program = """
        import asyncio
        from importlib.machinery import ModuleSpec
        from types import SimpleNamespace as Fake

        import aionn
        from tests.support import models

        sys.modules["ray"] = Fake(
            __spec__=ModuleSpec("ray", None),
            __version__="9.0",
            is_initialized=lambda: True,
            _private=Fake(worker=Fake(global_worker=Fake(node=None))),
        )
        try:
            asyncio.run(aionn.load(models.double(), devices=["ray:cpu"]))
        except aionn.UnavailableDeviceError as error:
            print(error)
    """
    (told,) = await scripts.output_of(program)
    assert ("Ray 9.0" in told, "pip install 'ray==" in told) == (True, True)


async def test_the_list_of_devices_says_what_is_missing_without_importing_ray():
    program = """
        from aionn.devices import registry

        def show():
            (ray,) = [device for device in registry.survey(1) if device.name == "ray"]
            print(ray.available, sys.modules.get("ray"), ray.detail)

        for address in ("", "local", "auto"):
            os.environ["RAY_ADDRESS"] = address
            show()
        sys.modules["ray"] = None
        show()
    """
    unset, local, auto, absent = await scripts.output_of(program)
    assert unset.startswith("False None there is no Ray session and no RAY_ADDRESS")
    assert local.startswith("False None RAY_ADDRESS=local asks for a new cluster")
    assert (auto.startswith("True None Ray 2."), "RAY_ADDRESS=auto" in auto) == (True, True)
    assert absent == "False None Ray is not installed. Run: pip install 'aionn[ray]'"
