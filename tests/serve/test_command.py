"""`aionn serve`: its arguments, flags and signals."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys

import httpx2 as httpx
import numpy as np
import psutil

from tests.serve.helpers import (
    data_of,
    eventually,
    metric,
    metric_becomes,
    refusal,
    running_server,
    save,
    scaler,
    tensor,
    x_is,
)
from tests.support import models, until


def error_of(*arguments, prelude=""):
    program = f"import sys; {prelude}\nfrom aionn.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", program, "serve", "--port", "0", *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert "Traceback" not in result.stderr
    return result.stderr


def test_mistakes_end_the_command_with_a_message(tmp_path):
    path = save(scaler(2), tmp_path / "m.onnx")
    assert "pip install 'aionn[serve]'" in error_of(path, prelude="sys.modules['granian'] = None")
    assert "--pad names 'ids'" in error_of(path, "--pad", "ids=0")
    assert "aionn[grpc]" in error_of(path, "--grpc-port", 0, prelude="sys.modules['grpc'] = None")
    assert "does not exist" in error_of(path, tmp_path / "absent.onnx")
    assert "does not exist" in error_of(tmp_path / "absent.onnx", "--workers", 2)
    # Two listeners that both allow it would share the port, each with its own models.
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        assert "cannot listen" in error_of(path, "--port", taken.getsockname()[1])


async def test_models_are_reloaded_under_load_without_a_failed_request(tmp_path):
    folder = tmp_path / "models"
    path = save(scaler(1), folder / "m/1/model.onnx")
    seen, finished = set(), asyncio.Event()

    async def keep_asking():
        while not finished.is_set():
            seen.add(data_of(await client.post("/v2/models/m/infer", json=x_is(1)))[0])

    with running_server(tmp_path, folder, AIONN_TOKEN="sesame") as server:
        async with server.client() as stranger:
            refusal(await stranger.post("/v2/repository/models/m/load"), 401)
        async with (
            server.client(headers={"Authorization": "Bearer sesame"}) as client,
            asyncio.TaskGroup() as group,
        ):
            for _ in range(4):
                group.create_task(keep_asking())
            await until(lambda: 1 in seen)
            save(scaler(2), path)
            assert (await client.post("/v2/repository/models/m/load", json={})).status_code == 200
            assert data_of(await client.post("/v2/models/m/infer", json=x_is(1))) == [2]

            path.unlink()
            path.write_bytes(b"not a model")
            refusal(await client.post("/v2/repository/models/m/load"), 400)
            server.process.send_signal(signal.SIGHUP)
            await until(lambda: "serve.reloaded" in server.log.read_text())

            save(scaler(3), folder / "m/2/model.onnx")
            save(scaler(4), folder / "new/1/model.onnx")
            shutil.rmtree(path.parent)
            server.process.send_signal(signal.SIGHUP)
            await until(lambda: "serve.removed" in server.log.read_text() and 3 in seen)
            await metric_becomes(client, "aionn_model_ready", 1, model="new")
            assert (await client.get("/v2/models/m")).json()["versions"] == ["2"]
            finished.set()
    assert seen <= {1, 2, 3}


async def test_sigterm_lets_requests_finish_and_takes_no_new_ones(tmp_path):
    counter = save(models.counter(), tmp_path / "counter.onnx")
    rows = save(models.parse("g (float[n, m] x) => (float[n, m] y) { y = Neg(x) }"), tmp_path / "rows.onnx")
    body = b'{"inputs": [{"name": "n", "datatype": "INT64", "shape": [], "data": [1000]}]}'
    may_finish = asyncio.Event()

    async def slowly():
        yield body[:10]
        await may_finish.wait()
        yield body[10:]

    async def is_closed():
        try:
            async with server.client() as other:
                await other.get("/v2/health/ready")
        except httpx.TransportError:
            return True

    with running_server(tmp_path, counter, rows, "--pad", "x=0", "--timeout", 0.5, "-d", "cpu") as server:
        async with server.client() as client:
            assert "dynamic_batching" in (await client.get("/v2/models/rows/config")).json()
            endless = {"inputs": [tensor("n", [2**62], np.int64) | {"shape": []}]}
            refusal(await client.post("/v2/models/counter/infer", json=endless), 504)
            begun = asyncio.create_task(client.post("/v2/models/counter/infer", content=slowly()))
            await metric_becomes(client, "aionn_http_requests", 1)
            server.process.terminate()
            await eventually(is_closed)
            may_finish.set()
            assert data_of(await begun) == [1000]
        assert await asyncio.to_thread(server.process.wait, 30) == 0
        assert "Traceback" not in server.log.read_text()


async def test_with_isolate_a_request_whose_runtime_dies_fails_alone(tmp_path):
    def count_to(n):
        return client.post(
            "/v2/models/counter/infer", json={"inputs": [tensor("n", [n], np.int64) | {"shape": []}]}
        )

    async def is_ready():
        return (await client.get("/v2/health/ready")).status_code == 200

    path = save(models.counter(), tmp_path / "counter.onnx")
    with running_server(tmp_path, path, "--isolate") as server:
        async with server.client() as client:
            assert "devices=['isolated:cpu']" in server.log.read_text()
            endless = asyncio.create_task(count_to(2**62))
            await metric_becomes(client, "aionn_model_running", 1)
            psutil.Process(server.process.pid).children()[0].send_signal(signal.SIGFPE)
            assert "SIGFPE" in refusal(await endless, 500)
            assert data_of(await count_to(2)) == [2]
            assert (await client.post("/v2/repository/models/counter/load")).status_code == 200

            (child,) = psutil.Process(server.process.pid).children()
            os.kill(child.pid, signal.SIGKILL)
            await metric_becomes(client, "aionn_model_ready", 0)
            # Probes alone must bring it back: a balancer sends nothing else to an unready server.
            await eventually(is_ready)
            assert await metric(client, "aionn_model_ready") == 1
            assert data_of(await count_to(4)) == [4]


async def test_a_request_beyond_the_memory_limit_is_refused(tmp_path):
    source = models.parse("g (float[1] x, int64[1] n) => (float[m] y) { y = Expand(x, n) }")
    with running_server(tmp_path, save(source, tmp_path / "m.onnx"), "--memory-limit", 50) as server:
        async with server.client() as client:

            async def ask(size):
                inputs = [tensor("x", [1]), tensor("n", [size], np.int64)]
                return await client.post("/v2/models/m/infer", json={"inputs": inputs})

            assert "memory_limit of 52,428,800" in refusal(await ask(20_000_000), 413)
            assert data_of(await ask(2)) == [1, 1]
