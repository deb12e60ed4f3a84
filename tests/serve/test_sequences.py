"""Models with state behind `sequence_id`."""

import asyncio

import pytest

from aionn.serve import Limits, create_app
from tests.serve.helpers import client_of, data_of, metric, metric_becomes, refusal, running_total, x_is


@pytest.fixture
async def model(engine):
    return await engine.load(running_total(), state={"total": "next"}, batch=True)


def add(client, key, value, **flags):
    parameters = {"sequence_id": key} | {f"sequence_{flag}": on for flag, on in flags.items()}
    return client.post("/v2/models/m/infer", json=x_is([value], parameters=parameters))


async def test_each_sequence_has_its_own_state(model):
    client = client_of(create_app({"m": model}))

    async def count(key, step):
        return [data_of(await add(client, key, step, start=not n, end=n == 3))[0] for n in range(4)]

    keys = [1, "1", 2**64 - 1, *range(2, 20)]
    totals = await asyncio.gather(*(count(key, step) for step, key in enumerate(keys)))
    assert totals == [[step * n for n in (1, 2, 3, 4)] for step in range(len(keys))]
    assert await metric(client, "aionn_model_sequences") == 0
    described = (await client.get("/v2/models/m")).json()
    assert [each["name"] for each in described["inputs"] + described["outputs"]] == ["x", "y"]


async def test_a_sequence_must_be_open_and_a_failure_changes_nothing(model):
    client = client_of(create_app({"m": model}, limits=Limits(sequences=1)))
    assert "needs a sequence_id" in refusal(await client.post("/v2/models/m/infer", json=x_is([1])), 400)
    assert "sequence_start" in refusal(await add(client, 1, 1), 400)
    assert data_of(await add(client, 1, 5, start=True)) == [5]
    refusal(await add(client, 2, 1, start=True), 429)
    refusal(await client.post("/v2/models/m/infer", json=x_is([1, 2], parameters={"sequence_id": 1})), 400)
    restart = x_is([1, 2], parameters={"sequence_id": 1, "sequence_start": True})
    refusal(await client.post("/v2/models/m/infer", json=restart), 400)
    assert data_of(await add(client, 1, 1)) == [6]
    assert data_of(await add(client, 1, 2, start=True, end=True)) == [2]
    assert "not open" in refusal(await add(client, 1, 1), 400)
    refusal(await client.post("/v2/models/m/infer", json=restart), 400)
    assert "not open" in refusal(await add(client, 1, 1), 400)


async def test_an_idle_sequence_ends_by_itself_and_frees_its_model(model):
    client = client_of(create_app({"m": model}, limits=Limits(sequence_seconds=0.05)))
    for key in (1, 2, 2):
        await add(client, key, 1, start=True)
    await metric_becomes(client, "aionn_model_sequences", 0)
    await model.unload()
    assert "no request for 0.05 s" in refusal(await add(client, 1, 1), 400)


async def test_removing_a_model_closes_its_sequences(model):
    app = create_app({"m": model})
    await add(client_of(app), 1, 1, start=True)
    await (await app.remove("m")).unload()
    assert not model.loaded
