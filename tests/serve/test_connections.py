"""A server with no proxy before it: careless clients, and its start and end."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from tritonclient.utils import InferenceServerException

from tests.serve.helpers import (
    INFER,
    count_to,
    data_of,
    given,
    metric,
    metric_becomes,
    raw_post,
    refusal,
    running_server,
    save,
    scaler,
    x_is,
)
from tests.support import models, until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    paths = [save(scaler(2), folder / "m.onnx"), save(models.counter(), folder / "counter.onnx")]
    with running_server(
        folder, *paths, "--max-connections", 40, "--max-queue", 0.05, "--threads", 2
    ) as server:
        yield server


async def test_pipelined_requests_are_read_only_as_they_are_answered(server):
    memory = psutil.Process(server.process.pid).memory_info
    before, many = memory().rss, raw_post(INFER, x_is(1)) * 1000
    with server.connect() as greedy:
        greedy.sendall(
            raw_post("/v2/models/counter/infer", count_to(2**62) | {"parameters": {"timeout": 3e6}})
        )
        greedy.settimeout(0.3)
        with pytest.raises(TimeoutError):  # noqa: PT012 (it is full after some of them)
            for _ in range(500):
                greedy.sendall(many)
        assert memory().rss - before < 20e6
        async with server.client() as client:
            assert await metric(client, "aionn_http_requests") <= 1
            assert data_of(await client.post(INFER, json=x_is(1))) == [2]
    async with server.client() as client:
        await metric_becomes(client, "aionn_device_running", 0)


@pytest.mark.parametrize(
    "sent", [b"", b"GET /v2 HTTP/1.1\r\nHo", b"GET /v2 HTTP/1.1\r\nHost: a\r\n\r\n", raw_post(INFER, 1)[:-1]]
)
async def test_silent_connections_make_room_and_a_waiting_one_is_kept(server, sent):
    async with server.client() as client:
        waiting = asyncio.create_task(client.post("/v2/models/counter/infer", json=count_to(2**62)))
        await metric_becomes(client, "aionn_model_running", 1)
        with contextlib.ExitStack() as stack:
            for _ in range(60):
                stack.enter_context(server.connect()).sendall(sent)
            async with server.client() as newcomer:
                assert (await newcomer.get("/v2/health/live", timeout=20)).status_code == 200
        assert not waiting.done()
        waiting.cancel()
    async with server.client() as client:
        await metric_becomes(client, "aionn_model_running", 0)


async def test_a_request_that_would_wait_too_long_is_refused_with_no_timeout_set(server):
    async with server.client() as client:
        posts = []
        while not any(post.done() for post in posts):
            posts.append(asyncio.create_task(client.post("/v2/models/counter/infer", json=count_to(2**62))))
            await asyncio.wait(posts, timeout=0.03)
        assert "max_queue_seconds is 0.05" in refusal(
            next(post.result() for post in posts if post.done()), 429
        )
        for post in posts:
            post.cancel()
        await metric_becomes(client, "aionn_device_running", 0)


def test_the_port_stays_shut_until_the_models_are_loaded(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
        }
        command = [sys.executable, "-m", "aionn", "serve", "hf://a/b/model.onnx", "--port", str(address[1])]
        with subprocess.Popen(command, env=os.environ | variables) as process:
            try:
                with silent_hub.accept()[0], pytest.raises(ConnectionRefusedError):
                    socket.create_connection(address)
            finally:
                process.kill()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
async def test_what_outlasts_the_drain_is_refused(tmp_path, number, status):
    path = save(models.counter(), tmp_path / "m.onnx")
    with running_server(tmp_path, path, "--drain", 1, "--grpc-port", 0) as server:
        async with server.client() as client, triton_aio.InferenceServerClient(server.grpc) as grpc:
            with server.connect() as uploading, server.connect() as bodiless, server.connect():
                uploading.sendall(raw_post(INFER, count_to(1))[:-5])
                bodiless.sendall(raw_post(INFER, 1)[:-1])
                posts = [asyncio.create_task(client.post(INFER, json=count_to(2**62))) for _ in range(4)]
                call = asyncio.create_task(grpc.infer("m", [given(triton, "n", models.ENDLESS["n"])]))
                await metric_becomes(client, "aionn_http_requests", 6)
                server.process.send_signal(number)
                for post in posts:
                    refusal(await post, 503)
                with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
                    await call
                assert uploading.recv(12) == bodiless.recv(12) == b"HTTP/1.1 503"
                await until(lambda: server.process.poll() is not None, 30)
    assert (server.process.returncode, "Traceback" in server.log.read_text()) == (status, False)
