"""`--workers`: several processes that look like one server."""

import asyncio
import signal

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton

from tests.serve.helpers import (
    INFER,
    count_to,
    data_of,
    given,
    metric,
    metric_becomes,
    refusal,
    running_server,
    save,
    scaler,
    x_is,
)
from tests.support import models, until


def workers_of(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if "--multiprocessing-fork" in child.cmdline()]


async def test_counts_reloads_and_readiness_speak_for_all(tmp_path):
    path = save(scaler(1), tmp_path / "m.onnx")
    # Each request has a connection of its own, which may go to either worker.
    fresh = {"headers": {"Connection": "close", "Authorization": "Bearer sesame"}}

    async def answers():
        return {data_of(await client.post(INFER, json=x_is(1)))[0] for _ in range(30)}

    with running_server(tmp_path, path, "--workers", 2, "--grpc-port", 0, AIONN_TOKEN="sesame") as server:
        async with server.client(**fresh) as client:
            warm = await metric(client, "aionn_model_completed_total")
            assert await answers() == {1}
            with triton.InferenceServerClient(server.grpc) as grpc:
                one = [given(triton, "x", np.ones(1, np.float32))]
                assert grpc.infer("m", one, headers={"authorization": "Bearer sesame"}).as_numpy("y") == 1
            assert await metric(client, "aionn_http_responses_total", status="200") == 30
            assert await metric(client, "aionn_model_ready") == 1
            (counts,) = (await client.get("/v2/models/m/stats")).json()["model_stats"]
            assert counts["inference_count"] == warm + 31

            save(scaler(2), path)
            await client.post("/v2/repository/models/m/load")
            assert await answers() == {2}
            save(scaler(3), path)
            server.process.send_signal(signal.SIGHUP)
            await until(lambda: server.log.read_text().count("serve.reloaded") == 2)
            assert await answers() == {3}
            await client.post("/v2/repository/models/m/unload")
            for _ in range(10):
                refusal(await client.post(INFER, json=x_is(1)), 404)

        first, second = workers_of(server)
        server.process.kill()
        await until(lambda: all(not w.is_running() or w.status() == "zombie" for w in (first, second)), 30)


async def test_one_worker_that_does_not_answer_makes_the_server_unready(tmp_path):
    with running_server(tmp_path, save(scaler(1), tmp_path / "m.onnx"), "--workers", 2) as server:
        async with server.client() as client:
            assert (await client.get("/v2/health/ready")).status_code == 200
            # The client's connection stays with the worker that has it.
            port = int(server.address.rpartition(":")[2])
            (other,) = [
                worker
                for worker in workers_of(server)
                if not any(
                    c.laddr.port == port and c.status == "ESTABLISHED" for c in worker.net_connections()
                )
            ]
            other.suspend()
            try:
                assert "another worker" in refusal(await client.get("/v2/health/ready"), 503)
            finally:
                other.resume()
            assert (await client.get("/v2/health/ready")).status_code == 200


@pytest.mark.parametrize(("cause", "status"), [("SIGTERM", 0), ("SIGINT", 130), ("crash", 1)])
async def test_all_workers_end_together(tmp_path, cause, status):
    path = save(models.counter(), tmp_path / "m.onnx")
    with running_server(tmp_path, path, "--workers", 2, "--drain", 0) as server:
        async with server.client() as client:
            workers = workers_of(server)
            if cause == "crash":
                workers[0].kill()
            else:
                endless = asyncio.create_task(client.post(INFER, json=count_to(2**62)))
                await metric_becomes(client, "aionn_model_running", 1)
                server.process.send_signal(getattr(signal, cause))
                refusal(await endless, 503)
        assert await asyncio.to_thread(server.process.wait, 30) == status
        assert not any(worker.is_running() for worker in workers)
        assert "Traceback" not in server.log.read_text()
