"""Readiness and metrics follow the engine's health, and leave lazy models alone."""

import itertools

import pytest

import aionn
from aionn.serve import create_app
from aionn.testing import FakeDevice
from tests.serve.helpers import client_of, data_of, refusal, x_is
from tests.support import fails, models
from tests.support.gate import x


@pytest.mark.parametrize("fallback", [False, True])
async def test_a_failing_device_ends_readiness_only_for_a_model_that_needs_it(fallback):
    npu = FakeDevice("npu", faults=itertools.repeat(aionn.ResultCode.OP_FAILED))
    async with aionn.Engine(rest_seconds=0.05) as engine:
        model = await engine.load(models.double(), devices=[npu], fallback=fallback)
        async with client_of(create_app({"m": model})) as client:
            assert (await client.get("/v2/health/ready")).status_code == 200
            for _ in range(3):
                if fallback:
                    await model.run(x(1))
                    continue
                with fails("OP_FAILED"):
                    await model.run(x(1))
            answer = await client.get("/v2/models/m/ready")
            assert (answer.status_code, "npu" in answer.text) == ((200, False) if fallback else (503, True))
            assert 'aionn_device_healthy{device="npu",engine="0"} 0.0' in (await client.get("/metrics")).text
            npu.faults = ()
            while (
                'aionn_device_healthy{device="npu",engine="0"} 1.0' not in (await client.get("/metrics")).text
            ):
                pass
            assert (await client.get("/v2/health/ready")).status_code == 200


async def test_a_lazy_model_is_ready_and_loads_for_its_first_request(engine):
    model = await engine.load(models.double(), lazy=True)
    async with client_of(create_app({"m": model})) as client:
        for path in ("/v2/health/ready", "/v2/models/m", "/v2/models/m/config", "/v2/models/m/stats"):
            assert (await client.get(path)).status_code == 200
        assert 'aionn_model_loaded{model="m",version="1"} 0.0' in (await client.get("/metrics")).text
        assert data_of(await client.post("/v2/models/m/infer", json=x_is(2))) == [4]
    assert model.loaded


async def test_a_lazy_model_that_cannot_load_is_the_servers_fault(engine):
    unknown = models.parse("g (float[n] x) => (float[n] y) { y = my.Nothing(x) }", domains=["my"])
    async with client_of(create_app({"m": await engine.load(unknown, lazy=True)})) as client:
        assert "cannot be loaded" in refusal(await client.post("/v2/models/m/infer", json=x_is(2)), 503)
        assert (await client.get("/v2/health/ready")).status_code == 503
