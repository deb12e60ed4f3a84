"""The official OpenAI client and LangChain, against a real server process."""

import asyncio
import os
import subprocess
from pathlib import Path

import numpy as np
import openai
import pytest

from aionn.serve import create_app
from aionn.text import Chat, Embedder
from tests.serve.helpers import Connection, client_of, data_of, metric, metric_becomes, running_server, tensor
from tests.text.support import XENOVA, chat_folder, embedder_folder, reranker_folder
from tests.zoo import store

SAID = "Ok: é東🙂!"
HELLO = [{"role": "user", "content": "Hello"}]
TOKEN = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    embedder_folder(folder / "models/embed")
    embedder_folder(folder / "models/unknown", modules=())
    embedder_folder(folder / "models/based", modules=())
    reranker_folder(folder / "models/rank")
    chat_folder(folder / "models/chat")
    chat_folder(folder / "models/endless", "abc", ends=False)
    flags = [f"minilm={XENOVA}", "--base", f"based={folder}/models/embed"]
    with running_server(folder, folder / "models", *flags, AIONN_TOKEN="sesame") as server:
        yield server


@pytest.fixture
async def client(server):
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="sesame", max_retries=0) as client:
        yield client


async def test_each_folder_is_served_as_its_kind(client, server):
    assert {model.id async for model in client.models.list()} == {
        "based",
        "chat",
        "embed",
        "endless",
        "minilm",
        "rank",
    }
    assert (await client.models.retrieve("chat")).id == "chat"
    with pytest.raises(openai.BadRequestError, match="/v1/chat/completions"):
        await client.embeddings.create(model="chat", input="a")
    with pytest.raises(openai.NotFoundError, match="how to pool"):
        await client.embeddings.create(model="unknown", input="a")
    ids = {"inputs": [tensor(name, [[1]], np.int64) for name in ("input_ids", "attention_mask")]}
    async with server.client(headers=TOKEN) as http:
        for name in ("embed", "unknown"):
            assert data_of(await http.post(f"/v2/models/{name}/infer", json=ids)) == [1, 1]
        assert (await http.post("/v2/repository/models/minilm/load")).status_code == 200
    assert server.log.read_text().count("serve.loaded model='minilm'") == 1


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
async def test_embeddings_are_the_embedders(client, engine, options):
    texts = ["Good morning", "", "東京", *["word " * count for count in range(100)]]
    expected = await (await Embedder.load(XENOVA, engine=engine)).embed(texts)
    answer = await client.embeddings.create(model="minilm", input=texts, **options)
    np.testing.assert_allclose([each.embedding for each in answer.data], expected, atol=1e-5)
    short = await client.embeddings.create(model="minilm", input=texts[0], dimensions=8, **options)
    np.testing.assert_allclose(
        short.data[0].embedding, expected[0, :8] / np.linalg.norm(expected[0, :8]), atol=1e-5
    )
    assert short.usage.total_tokens == 4


async def test_a_ranking_has_the_best_first(server):
    request = {"model": "rank", "query": "q", "documents": ["a", {"text": "ccc"}, "bb"], "top_n": 2}
    async with server.client(headers=TOKEN) as http:
        results = (await http.post("/v1/rerank", json=request | {"return_documents": True})).json()["results"]
    assert [(each["index"], each["document"]["text"]) for each in results] == [(1, "ccc"), (2, "bb")]
    assert results[0]["relevance_score"] == pytest.approx(0.51, abs=0.001)


async def test_a_chat_answers_whole_and_streamed(client):
    answer = await client.chat.completions.create(
        model="chat", messages=HELLO, n=1, frequency_penalty=0, seed=-1
    )
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (SAID, "stop")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (7, 14)
    history = [
        *HELLO,
        choice.message.model_dump() | {"parsed": None},
        {"role": "user", "content": [{"type": "text", "text": "More"}]},
    ]
    stream = await client.chat.completions.create(
        model="chat",
        messages=history,
        max_completion_tokens=8,
        stream=True,
        stream_options={"include_usage": True},
    )
    *chunks, last = [chunk async for chunk in stream]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "Ok: é"
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert last.usage.completion_tokens == 8


async def test_completions_follow_their_prompts(client):
    answer = await client.completions.create(model="chat", prompt=["Ok", "é"], stop="!")
    assert [choice.text for choice in answer.choices] == [SAID[2:-1], SAID[5:-1]]
    stream = await client.completions.create(model="endless", prompt="a", stream=True)
    assert "".join([chunk.choices[0].text async for chunk in stream]) == ("bca" * 6)[:16]


@pytest.mark.parametrize(
    "options",
    [
        {"n": 2},
        {"presence_penalty": 0.5},
        {"logprobs": True},
        {"logit_bias": {"1": 5}},
        {"response_format": {"type": "json_object"}},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"reasoning_effort": "high"},
        {"temperature": -1},
    ],
    ids=lambda options: next(iter(options)),
)
async def test_a_parameter_that_would_change_the_answer_is_refused_by_name(client, options):
    with pytest.raises(openai.BadRequestError, match=next(iter(options))) as caught:
        await client.chat.completions.create(model="chat", messages=HELLO, **options)
    assert caught.value.type == "invalid_request_error"


async def test_failures_have_openais_shape_and_status(client):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    long = [{"role": "user", "content": "a" * 100_000}]
    for call, kind, reason in [
        (client.with_options(api_key="wrong").models.list(), openai.AuthenticationError, "token"),
        (client.embeddings.create(model="absent", input="a"), openai.NotFoundError, "no model"),
        (client.responses.create(model="chat", input="a"), openai.NotFoundError, "/v1/responses"),
        (
            client.embeddings.create(model="embed", input=[[1, 2]]),
            openai.BadRequestError,
            "check_embedding_ctx",
        ),
        (client.embeddings.create(model="embed", input="a" * 65), openai.BadRequestError, "limit of 64"),
        (client.chat.completions.create(model="chat", messages=image), openai.BadRequestError, "image_url"),
        (
            client.chat.completions.create(model="chat", messages=long, stream=True),
            openai.BadRequestError,
            "room",
        ),
    ]:
        with pytest.raises(kind) as caught:
            await call
        assert reason in caught.value.body["message"]
    cut = await client.embeddings.create(model="embed", input="a" * 65, extra_body={"truncate": True})
    assert cut.usage.prompt_tokens == 64


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_a_disconnection_stops_the_stream(client, server, is_streamed):
    async def read():
        async with await client.chat.completions.create(
            model="endless", messages=HELLO, stream=is_streamed
        ) as stream:
            async for _ in stream:
                pass

    async with server.client(headers=TOKEN) as http:
        before = await metric(http, "aionn_http_responses_total", status="499")
        reading = asyncio.create_task(read())
        await metric_becomes(http, "aionn_model_streams", 1, model="endless")
        reading.cancel()
        await metric_becomes(http, "aionn_http_responses_total", before + 1, status="499")
        assert await metric(http, "aionn_model_streams") == await metric(http, "aionn_http_requests") == 0


async def test_an_app_takes_these_objects_and_a_failure_in_mid_stream_is_an_event(engine, tmp_path):
    chat = await Chat.load(chat_folder(tmp_path, "abc", ends=False), engine=engine)
    app = create_app({"m": chat})
    assert (await client_of(app).get("/v2/health/ready")).status_code == 200
    connection = Connection(app, "/v1/chat/completions").write(
        {"model": "m", "messages": HELLO, "stream": True}
    )
    while len(connection.sent) < 3:  # noqa: ASYNC110 (it has no event for this)
        await asyncio.sleep(0.001)
    removing = asyncio.create_task(app.remove("m"))
    await chat.aclose()
    assert await connection.status() == 200
    assert connection.sent[-2]["body"].startswith(b'data: {"error":{"message":')
    assert await removing is chat


def test_langchain_works(server):
    command = [
        store.installed(store.CLIENTS),
        Path(__file__).parent / "clients/with_langchain.py",
        server.url,
    ]
    variables = os.environ | {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr[-3000:]


async def test_a_reload_that_fails_leaves_the_embedder_and_the_drain_ends_a_stream_with_an_error(tmp_path):
    embedder_folder(tmp_path / "models/embed")
    chat_folder(tmp_path / "models/endless", "abc", ends=False)
    with running_server(tmp_path, tmp_path / "models", "--drain", 0) as server:
        async with (
            openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="any") as client,
            server.client() as http,
        ):
            (tmp_path / "models/embed/tokenizer.json").write_text("{")
            assert (await http.post("/v2/repository/models/embed/load")).status_code == 400
            assert (await client.embeddings.create(model="embed", input="a")).data[0].embedding == [97, 1]
            stream = await client.chat.completions.create(model="endless", messages=HELLO, stream=True)
            server.process.terminate()
            with pytest.raises(openai.APIError, match="closed"):
                _ = [chunk async for chunk in stream]
