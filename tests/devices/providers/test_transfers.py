"""The engine's own part in counting transfers and keeping temporaries, on a device that is faked."""

import numpy as np
import pytest

import aionn
from aionn import ResultCode
from aionn.testing import FakeDevice
from tests.execution.support import floats, ops_of
from tests.support import models, until

X = floats(-1, 2)
Y = [2, 0]


def detour():
    """`a` goes from the device to the device, past a step on the CPU."""
    return models.parse(
        "g (float[n] x) => (float[n] y) { a = Neg(x)  b = Neg(a)  c = Abs(b)  y = Add(a, c) }"
    )


class Keeper(FakeDevice):
    keeps_temporaries = True

    def __init__(self, **options):
        super().__init__("fake", supports={"Neg", "Add"}, **options)
        self.tensors = []

    def allocate(self, dtype, shape):
        self.tensors.append(super().allocate(dtype, shape))
        return self.tensors[-1]


async def test_the_cpu_makes_no_transfers(engine):
    model = await engine.load(models.double())
    assert (await model(X)).report.transfers == 0


@pytest.mark.parametrize("device", [FakeDevice("fake"), "isolated:cpu"])
async def test_only_tensors_on_the_host_are_counted(engine, device):
    model = await engine.load(models.double(), devices=[device])
    memory = await engine.allocate([model.outputs["y"], model.inputs["x"]])
    assert (await model(X)).report.transfers == 2
    assert (await model.run({"x": X}, {"y": memory})).report.transfers == 1
    assert (await model(memory)).report.transfers == 1


async def test_a_fallback_counts_its_staging(engine):
    device = FakeDevice("fake", faults=[ResultCode.OP_FAILED])
    model = await engine.load(models.double(), devices=[device], fallback=True)
    source, target = await engine.allocate([model.inputs["x"]]), await engine.allocate([model.outputs["y"]])
    await aionn.copy(X, source)
    report = (await model.run({"x": source}, {"y": target})).report
    assert (report.fell_back, report.transfers) == (True, 2)


async def test_temporaries_go_to_the_host_unless_a_device_keeps_them(engine):
    model = await engine.load(detour(), devices=[FakeDevice("fake", supports={"Neg", "Add"})], fallback=True)
    assert (await model(X)).report.transfers == 6


async def test_a_kept_temporary_is_not_copied_and_is_freed(engine):
    device = Keeper()
    model = await engine.load(detour(), devices=[device], fallback=True)
    assert ops_of(model) == [("fake", ["Neg", "Neg"]), ("cpu", ["Abs"]), ("fake", ["Add"])]
    outputs = await model(X)
    assert (outputs["y"].tolist(), outputs.report.transfers) == (Y, 4)
    (kept,) = device.tensors
    await until(lambda: kept._closed)


@pytest.mark.parametrize(
    "trouble",
    [
        {"faults": [ResultCode.OP_FAILED]},
        {"faults": [None, ResultCode.OP_FAILED]},
        {"allocate_fault": ResultCode.OUT_OF_MEMORY},
    ],
)
async def test_fallback_works_around_a_kept_temporary(engine, trouble):
    device = Keeper(**trouble)
    model = await engine.load(detour(), devices=[device], fallback=True)
    outputs = await model(X)
    assert outputs.report.fell_back
    np.testing.assert_array_equal(outputs["y"], Y)
    await until(lambda: all(tensor._closed for tensor in device.tensors))
