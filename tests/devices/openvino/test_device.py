"""Names and options, and what concerns the whole process: imports, telemetry, fork and exit."""

import os
import platform

import numpy as np
import pytest

from aionn.devices import OpenVinoDevice
from tests.support import fails, models
from tests.support.scripts import output_of

ON_X86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="the CPU is not x86")


@pytest.mark.parametrize("name", ["openvino", "openvino:CPU", "openvino:cpu", "isolated:openvino"])
async def test_a_name_is_kept_as_it_was_given(engine, name):
    model = await engine.load(models.double(), devices=[name])
    assert [step.device for step in model.plan.steps] == [name]
    assert (await model(x=[1.5]))["y"].tolist() == [3]


@pytest.mark.parametrize("name", ["openvino:GPU.99", "openvino:TPU", "openvino:AUTO"])
async def test_absent_hardware_is_never_replaced_by_the_cpu(engine, name):
    with fails("UNAVAILABLE_DEVICE", match="finds no device .* only CPU"):
        await engine.load(models.double(), devices=[name], fallback=True)


@pytest.mark.parametrize(
    "option", [{"device": 0}, {"precision": "int8"}, {"threads": 0}, {"config": "fast"}, {"name": 3}]
)
def test_a_bad_option_is_named(option):
    with fails("BAD_DATA", match=next(iter(option))):
        OpenVinoDevice(**option)


async def test_options_reach_openvino(engine):
    model = await engine.load(
        models.double(), devices=[OpenVinoDevice(precision="auto", threads=1, name="fast")]
    )
    assert (model.plan.steps[0].device, (await model(x=[1.5]))["y"].tolist()) == ("fast", [3])
    with fails("OP_FAILED", match="NO_SUCH_PROPERTY"):
        await engine.load(
            models.double(), devices=[OpenVinoDevice(config={"NO_SUCH_PROPERTY": 1}, name="odd")]
        )


def test_the_version_tells_options_apart():
    devices = [
        OpenVinoDevice(),
        OpenVinoDevice(),
        OpenVinoDevice(precision="bf16"),
        OpenVinoDevice(threads=99),
    ]
    for device in devices:
        device.open()
    assert devices[0].version == devices[1].version
    assert len({device.version for device in devices}) == 3
    assert devices[0].description.startswith("OpenVINO 20")


async def test_outputs_are_not_reused_and_inputs_not_overwritten(load):
    model = await load(models.double())
    inputs = [np.full(4, value, np.float32) for value in range(3)]
    outputs = [(await model(x=x))["y"] for x in (inputs[0], inputs[1][::-1], inputs[2])]
    assert [(x[0], y[0]) for x, y in zip(inputs, outputs, strict=True)] == [(0, 0), (1, 2), (2, 4)]


async def test_its_absence_names_the_install_command():
    lines = await output_of("""
        print("aionn.devices.openvino" in sys.modules, "openvino" in sys.modules)
        sys.modules["openvino"] = None
        async def main():
            print(*[(d.available, d.detail) for d in await aionn.list_devices() if d.name == "openvino"])
            try:
                await aionn.load(models.double(), devices=["openvino"], fallback=True)
            except aionn.UnavailableDeviceError as error:
                print(error)
        asyncio.run(main())
    """)
    assert lines[0] == "False False"
    assert (
        lines[1] == """(False, "OpenVINO is not installed. Install it with: pip install 'aionn[openvino]'")"""
    )
    assert "pip install 'aionn[openvino]'" in lines[2]


@ON_X86
@pytest.mark.parametrize(
    ("limit", "expected"), [("AVX2", "jit_avx2"), ("AVX", "needs AVX2"), ("SSE41", "needs AVX2")]
)
async def test_it_obeys_a_limit_on_the_instruction_set_and_needs_avx2(limit, expected):
    (line,) = await output_of(
        """
        os.environ["ONEDNN_MAX_CPU_ISA"] = sys.argv[1]
        try:
            (device := aionn.devices.OpenVinoDevice()).open()
            print(device.version)
        except aionn.UnavailableDeviceError as error:
            print(error)
        """,
        limit,
    )
    assert expected in line


@ON_X86
async def test_nan_is_not_greater_on_kernels_that_say_it_is():
    """The SSE kernels share that fault with those for AVX-512, and any x86 CPU can run them."""
    lines = await output_of("""
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX"
        from aionn.devices.openvino import device
        device.refuse_if_before_avx2 = lambda kernel: None
        async def main():
            for op in ("Greater", "GreaterOrEqual"):
                source = models.parse(f"g (float[n] x, float[n] z) => (bool[n] y) {{ y = {op}(x, z) }}")
                model = await aionn.load(source, devices=["openvino"])
                print((await model(x=[np.nan, 1, 2, 1, 0], z=[1, np.nan, 1, 1, 1]))["y"].astype(int))
        asyncio.run(main())
    """)
    assert lines == ["[0 0 1 0 0]", "[0 0 1 1 0]"]


async def test_its_telemetry_never_starts(tmp_path):
    lines = await output_of(
        """
        os.environ.pop("CI", None)  # OpenVINO keeps quiet there by itself.
        os.environ.update(HOME=sys.argv[1], USERPROFILE=sys.argv[1], LOCALAPPDATA=sys.argv[1])
        seen = []
        def refuse(event, arguments):
            if event.startswith(("socket.connect", "socket.get", "socket.send", "urllib.", "os.fork")):
                seen.append(event)
                raise PermissionError(event)
        async def main():
            sys.addaudithook(refuse)
            model = await aionn.load(models.double(), devices=["openvino"])
            print((await model(x=[2]))["y"])
        asyncio.run(main())
        import openvino
        print(seen, [name for name in sys.modules if name.startswith("openvino_telemetry")])
        print(callable(openvino.convert_model))
        """,
        tmp_path,
    )
    assert lines == ["[4.]", "[] []", "True"]
    assert os.listdir(tmp_path) == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the system has no fork")
async def test_a_forked_child_is_told_to_isolate_it_and_exits():
    lines = await output_of("""
        import gc, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        async def double(device):
            model = await aionn.load(models.double(), devices=[device])
            print((await model(x=np.ones(10**6, np.float32)))["y"][0])
            return model
        model = asyncio.run(double("openvino"))
        if not (pid := os.fork()):
            del model
            gc.collect()
            try:
                asyncio.run(double("openvino"))
            except aionn.UnavailableDeviceError as error:
                print("isolated:openvino" in str(error))
            asyncio.run(double("isolated:openvino"))
            sys.exit()
        print(os.waitpid(pid, 0)[1], asyncio.run(model(x=[3]))["y"])
    """)
    assert lines == ["2.0", "True", "2.0", "0 [6.]"]


async def test_exit_is_clean_during_a_run_and_a_compilation():
    lines = await output_of("""
        nodes = " ".join(f"x{n + 1} = MatMul(x{n}, x0)" for n in range(300))
        source = models.parse(f"g (float[n, n] x0) => (float[n, n] x300) {{ {nodes} }}")
        async def main():
            model = await aionn.load(source, devices=["openvino"])
            running = model.execution({"x0": np.eye(1200, dtype=np.float32)}).start_compute()
            device = aionn.devices.OpenVinoDevice()
            device.open()
            def compile_for_ever():
                try:
                    while True:
                        device.prepare(aionn.graph.read_graph(source))
                except aionn.WorkCancelledError:
                    pass
            threading.Thread(target=compile_for_ever, daemon=True).start()
            await asyncio.sleep(0.3)
            print(running.done())
            return model, running
        kept = asyncio.run(main())
    """)
    assert lines == ["False"]
