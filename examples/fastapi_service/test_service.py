"""Run `pytest` in this folder. It needs pytest-asyncio and httpx2."""

import asyncio

import httpx2 as httpx
import numpy as np
import pytest
import service


@pytest.fixture(scope="module")
async def client():
    # The transport does not run an app's lifespan.
    async with (
        service.lifespan(service.app),
        httpx.AsyncClient(transport=httpx.ASGITransport(service.app), base_url="http://test") as client,
    ):
        yield client


async def embed(client, *texts):
    response = await client.post("/embed", json={"texts": texts})
    assert response.status_code == 200, response.text
    return np.array(response.json()["embeddings"])


async def test_texts_of_like_meaning_are_close(client):
    cat, kitten, tax = await embed(client, "The cat sleeps.", "A kitten is napping.", "Taxes are due in May.")
    assert cat.shape == (384,)
    assert cat @ cat == pytest.approx(1)
    assert cat @ kitten > 0.5 > cat @ tax


async def test_requests_that_share_a_run_get_the_answers_that_they_get_alone(client):
    texts = ["word " * length for length in range(1, 13)]
    alone = [await embed(client, text) for text in texts]
    together = await asyncio.gather(*(embed(client, text) for text in texts))
    np.testing.assert_allclose(together, alone, atol=1e-5)


async def test_a_request_without_texts_is_refused(client):
    assert (await client.post("/embed", json={"texts": []})).status_code == 422


async def test_a_missed_deadline_is_a_504_and_the_service_goes_on(client, monkeypatch):
    monkeypatch.setattr(service, "TIMEOUT_SECONDS", 0)
    response = await client.post("/embed", json={"texts": ["too late"]})
    assert (response.status_code, list(response.json())) == (504, ["error"])
    assert (await client.get("/ready")).json() is True


async def test_a_client_that_leaves_cancels_its_work(client):
    model, sent = service.app.state.embedder.model, []
    body = service.Texts(texts=["word " * 120] * 64).model_dump_json().encode()
    messages = [{"type": "http.request", "body": body}]
    before = model.stats().completed

    async def receive():
        if messages:
            return messages.pop()
        while not model.engine.in_flight:  # noqa: ASYNC110 (the engine has no event for this)
            await asyncio.sleep(0.001)
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": "/embed", "query_string": b"", "headers": headers}
    await service.app(scope, receive, send)
    assert sent[0]["status"] == 499
    assert model.stats().completed - before < 16
