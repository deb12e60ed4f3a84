"""Cancellation, deadlines, overload, readiness and replacement, with runs that the test holds."""

import asyncio
import gc
import gzip
import json
import tracemalloc
from types import SimpleNamespace

import anyio
import numpy as np
import pytest
import trio
from fastapi import FastAPI, Request

import aionn
from aionn.serve import Limits, create_app, error_response, http_status, while_connected
from aionn.serve.core import admission
from tests.serve.helpers import (
    INFER,
    Connection,
    binary_request,
    client_of,
    data_of,
    echo_model,
    eventually,
    metric,
    metric_becomes,
    refusal,
    scaler,
    tensor,
    x_is,
)
from tests.support import models, until
from tests.support.gate import gated, x


async def test_a_disconnection_cancels_running_and_queued_work():
    async with gated() as (gate, model):
        app = create_app({"m": model})
        running = Connection(app, INFER).write(x_is(1))
        await gate.holds()
        queued, patient = Connection(app, INFER).write(x_is(2)), Connection(app, INFER).write(x_is(3))
        await until(lambda: model.stats().queued == 2)
        for connection in (queued, running):
            connection.disconnect()
            assert await connection.status() == 499
            assert connection.task.cancelling() == 0
        gate.release()
        assert await patient.status() == 200
        assert gate.started == [1, 3]


async def test_the_servers_own_cancellation_passes_through():
    async with gated() as (gate, model):
        app = create_app({"m": model})
        connection = Connection(app, INFER).write(x_is(1))
        await gate.holds()
        connection.task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await connection.task
        assert not gate.parked
        assert await metric(client_of(app), "aionn_http_requests") == 0


async def test_a_route_of_ones_own_gets_cancellation_and_statuses():
    async with gated() as (gate, model):
        app = FastAPI(exception_handlers={aionn.AionnError: error_response})

        @app.post("/double")
        async def double(request: Request):
            outputs = await while_connected(request, model.run(x(1)))
            return [*outputs["y"].tolist(), await request.json()]

        early = Connection(app, "/double").write(b"[", more=True)
        early.disconnect()
        assert await early.status() == 499
        leaving = Connection(app, "/double").write(7)
        await gate.holds()
        leaving.disconnect()
        assert await leaving.status() == 499
        assert (gate.started, gate.parked) == ([1], [])
        gate.release()
        assert (await client_of(app).post("/double", json=7)).json() == [2, 7]
        await model.aclose()
        response = await client_of(app).post("/double", json=7)
        assert "closed" in refusal(response, 503)
        assert response.headers["retry-after"] == "1"


def test_a_disconnection_cancels_on_trio_too():
    messages = [{"type": "http.disconnect"}, {"type": "http.request"}]

    async def receive():
        return messages.pop()

    async def main():
        with pytest.raises(aionn.WorkCancelledError, match="disconnected"):
            await while_connected(Request({"type": "http"}, receive), anyio.sleep_forever())

    trio.run(main)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (aionn.BadDataError(""), 400),
        (aionn.ResourceExhaustedError("", persistent=True), 413),
        (aionn.ResourceExhaustedError(""), 429),
        (aionn.OpFailedError(""), 500),
        (aionn.DeadObjectError(""), 500),
        (aionn.WorkCancelledError(""), 503),
        (aionn.MissedDeadlineError(""), 504),
        (KeyError("secret"), 500),
    ],
)
async def test_each_error_has_its_status(error, status):
    response = await error_response(None, error)
    assert http_status(error) == response.status_code == status
    assert b"secret" not in response.body


async def test_priority_orders_the_queue_and_the_earlier_timeout_holds():
    async with gated() as (gate, model):
        client = client_of(create_app({"m": model}, timeout=60))
        posts = []
        for priority in (2, 9, 0, 1):
            body = x_is(priority, parameters={"priority": priority, "timeout": 0})
            posts.append(asyncio.create_task(client.post(INFER, json=body)))
            await until(lambda: gate.parked and model.stats().queued == len(posts) - 1)
        refusal(await client.post(INFER, json=x_is(5, parameters={"timeout": 1000})), 504)
        strict = client_of(create_app({"m": model}, timeout=0.001))
        refusal(await strict.post(INFER, json=x_is(5, parameters={"timeout": 10**12})), 504)
        gate.release()
        await asyncio.gather(*posts)
        assert gate.started == [2, 1, 0, 9]


@pytest.mark.parametrize(
    ("limits", "max_pending"), [(Limits(requests=2), 100), (Limits(held_bytes=200), 100), (Limits(), 1)]
)
async def test_overload_is_refused_at_once_while_health_answers(limits, max_pending):
    async with gated(max_pending=max_pending) as (gate, model):
        client = client_of(create_app({"m": model}, limits=limits))
        admitted = [asyncio.create_task(client.post(INFER, json=x_is(1)))]
        await gate.holds()
        admitted.append(asyncio.create_task(client.post(INFER, json=x_is(1))))
        await until(lambda: model.stats().queued == 1)
        response = await client.post(INFER, json=x_is(3))
        refusal(response, 429)
        assert response.headers["retry-after"] == "1"
        assert (await client.get("/v2/health/live")).status_code == 200
        gate.release()
        assert [data_of(await post) for post in admitted] == [[2], [2]]
        assert data_of(await client.post(INFER, json=x_is(*range(100))))[-1] == 198
        assert await metric(client, "aionn_http_held_bytes") == 0


async def test_slow_and_endless_bodies_and_slow_readers_are_dropped(engine):
    model = await engine.load(scaler(2))
    app = create_app({"m": model}, limits=Limits(transfer_seconds=0.05))
    assert await Connection(app, INFER).write(b"{", more=True).status() == 408
    assert await Connection(app, INFER).status() == 408
    deaf = Connection(app, INFER)
    deaf.reads.clear()
    await deaf.write(x_is(*range(100_000))).task
    assert await metric(client_of(app), "aionn_http_held_bytes") == 0
    endless = Connection(create_app({"m": model}, limits=Limits(body_bytes=1000)), INFER)
    assert await endless.write(b" " * 600, more=True).write(b" " * 600, more=True).status() == 413


async def test_a_body_that_is_only_promised_keeps_nobody_out(engine):
    app = create_app({"m": await engine.load(scaler(2))})
    client, length = client_of(app), [(b"content-length", b"%d" % Limits().body_bytes)]
    stalled = [Connection(app, INFER, length).write(b"{", more=True) for _ in range(10)]
    await metric_becomes(client, "aionn_http_held_bytes", 10)
    assert data_of(await client.post(INFER, json=x_is(1))) == [2]
    for connection in stalled:
        connection.disconnect()
        assert await connection.status() == 499


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(admission, "monotonic", lambda: clock.now)
    return clock


@pytest.mark.parametrize("limits", [Limits(requests=3), Limits(held_bytes=80_010)])
async def test_a_full_server_drops_the_longest_stalled_upload_and_no_more(engine, clock, limits):
    app = create_app({"m": await engine.load(scaler(2))}, limits=limits)
    client, spaces = client_of(app), b" " * 20_000
    moving, trickling, silent = (Connection(app, INFER).write(spaces, more=True) for _ in range(3))
    await metric_becomes(client, "aionn_http_held_bytes", 60_000)
    clock.now = 0.9
    moving.write(spaces, more=True)
    trickling.write(b" ", more=True)
    await metric_becomes(client, "aionn_http_held_bytes", 80_001)
    refusal(await client.post(INFER, json=x_is(1)), 429)

    clock.now = 1.1
    trickling.write(b" ", more=True)
    assert data_of(await client.post(INFER, json=x_is(1))) == [2]
    assert await trickling.status() == 408
    assert [await connection.write(x_is(1)).status() for connection in (moving, silent)] == [200, 200]
    assert await metric(client, "aionn_http_held_bytes") == await metric(client, "aionn_http_requests") == 0


async def test_a_full_server_drops_a_client_that_does_not_read(engine, clock):
    app = create_app({"m": await engine.load(scaler(2))}, limits=Limits(held_bytes=1000))
    client, deaf = client_of(app), Connection(app, INFER)
    deaf.reads.clear()
    deaf.write(x_is(*range(50_000)))
    await metric_becomes(client, "aionn_http_responses_total", 1)
    refusal(await client.post(INFER, json=x_is(1)), 429)
    clock.now = 1.1
    assert data_of(await client.post(INFER, json=x_is(1))) == [2]
    await deaf.task
    assert await metric(client, "aionn_http_held_bytes") == await metric(client, "aionn_http_requests") == 0


async def test_readiness_waits_for_the_warm_up_and_ends_with_the_model():
    async def is_ready():
        return (await client.get("/v2/models/m/ready")).status_code == 200

    async with gated() as (gate, model):
        client = client_of(create_app({"m": model}))
        index, ready = await asyncio.gather(
            client.post("/v2/repository/index"), client.get("/v2/health/ready")
        )
        refusal(ready, 503)
        assert index.json()[0]["reason"] == "it is not warm"
        gate.release()
        await eventually(is_ready)
        assert len(gate.started) == 3
        await model.aclose()
        assert "closed" in refusal(await client.get("/v2/models/m/ready"), 503)
        refusal(await client.post(INFER, json=x_is(1)), 503)


async def test_replace_switches_at_once_and_gives_the_old_model_back_when_it_is_idle():
    async def has_switched():
        return (await client.get("/v2/models/m/stats")).json()["model_stats"][0]["inference_count"]

    async with gated() as (gate, old):
        app = create_app({"m": old})
        client = client_of(app)
        begun = asyncio.create_task(client.post(INFER, json=x_is(1)))
        await gate.holds()
        new = await old.engine.load(scaler(5))
        replacing = asyncio.create_task(app.replace("m", new))
        await eventually(has_switched)
        assert data_of(await client.post(INFER, json=x_is(1))) == [5]
        assert not replacing.done()
        gate.release()
        assert await replacing is old
        await old.aclose()
        assert data_of(await begun) == [2]

        with pytest.raises(aionn.BadStateError):
            await app.replace("m", old)
        assert await app.remove("m") is new
        assert await app.remove("m") is None
        refusal(await client.post(INFER, json=x_is(1)), 404)


def declared(shape, datatype="FP32", **fields):
    return json.dumps({"inputs": [{"name": "x", "datatype": datatype, "shape": shape, **fields}]}).encode()


@pytest.mark.parametrize(
    ("make", "status", "reason"),
    [
        (lambda: gzip.compress(bytes(10**7)) * 100, 413, "once it is inflated"),
        (lambda: declared([10**6, 10**6], data=[1]), 413, "over the limit"),
        (lambda: declared([10**12, 0], data=[]), 413, "over the limit"),
        (lambda: declared([3 * 10**7], data=[1]), 400, "its data has 1"),
        (lambda: declared([3 * 10**7], data=[1] * 20_000), 400, "its data has fewer"),
        (lambda: declared([10**6], "BYTES", parameters={"binary_data_size": 0}), 400, "not 1000000 strings"),
        (lambda: declared([1], parameters={"binary_data_size": 2**40}), 400, "0 bytes are left"),
        (lambda: b"[" * 33 + b"]" * 33, 400, "deeper than the limit of 32"),
        (lambda: b"[" * 10**7, 400, "deeper than the limit"),
        (lambda: b'{"inputs": [{"data": ' + b"[" * 10**7, 400, "deeper than the limit"),
        (lambda: b'{"inputs": [' + b"{}," * 3 * 10**6, 413, "without its data"),
        (lambda: b'{"' + b'\\"' * 5 * 10**6, 413, "without its data"),
        (lambda: declared([1], "BYTES", data=["a" * 5 * 10**6]), 413, "Send it as binary"),
    ],
)
async def test_a_hostile_body_is_refused_without_a_large_allocation(engine, make, status, reason):
    app, body = create_app({"m": await engine.load(echo_model(np.float32))}), make()
    headers = [(b"content-length", b"%d" % len(body))]
    if body.startswith(b"\x1f\x8b"):
        headers.append((b"content-encoding", b"gzip"))
    tracemalloc.start()
    try:
        connection = Connection(app, INFER, headers).write(body)
        assert await connection.status() == status
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()
    assert reason in json.loads(connection.sent[1]["body"])["error"]


async def test_refused_requests_leave_no_garbage_for_the_collector():
    async with gated(max_pending=1) as (gate, model):
        app = create_app({"m": model})
        admitted = [Connection(app, INFER).write(x_is(1))]
        await gate.holds()
        admitted.append(Connection(app, INFER).write(x_is(1)))
        await until(lambda: model.stats().queued == 1)
        request = binary_request(np.ones(250_000, np.float32))
        headers = [(key.lower().encode(), value.encode()) for key, value in request["headers"].items()]
        gc.disable()
        tracemalloc.start()
        try:
            for _ in range(20):
                assert await Connection(app, INFER, headers).write(request["content"]).status() == 429
            assert tracemalloc.get_traced_memory()[0] < 5_000_000
        finally:
            tracemalloc.stop()
            gc.enable()


@pytest.mark.parametrize("form", ["json", "binary", "gzip", "strings"])
async def test_the_loop_turns_often_during_a_big_request(engine, form):
    array = np.arange(4_000_000 if form in ("binary", "gzip") else 200_000, dtype=np.float32)
    if form == "strings":
        array = array.astype(str).astype(object)
    headers = {}
    if form in ("json", "strings"):
        body = declared(array.shape, "FP32" if form == "json" else "BYTES", data=array.tolist())
    else:
        body, headers = binary_request(array, parameters={"binary_data_output": True}).values()
    if form == "gzip":
        body, headers = gzip.compress(body, 1), headers | {"Content-Encoding": "gzip"}
    model = await engine.load(echo_model(array.dtype))
    client = client_of(create_app({"m": model}))
    post = asyncio.create_task(client.post(INFER, content=body, headers=headers))
    before_the_run = after_it = 0
    while not post.done():
        await asyncio.sleep(0)
        if not engine.in_flight:
            ran = model.stats().completed
            before_the_run, after_it = before_the_run + (not ran), after_it + ran
    assert min(before_the_run, after_it) > 12
    if form in ("json", "strings"):
        assert data_of(await post) == array.tolist()
    else:
        assert (await post).content.endswith(array.tobytes())


async def test_large_answers_to_small_requests_count_before_they_are_written(engine):
    source = models.parse("g (float[1] x, int64[1] n) => (float[m] y) { y = Expand(x, n) }")
    limits = Limits(held_bytes=500_000, answer_bytes=10_000_000)
    app = create_app({"m": await engine.load(source)}, limits=limits)

    def ask(size):
        connection = Connection(app, INFER)
        connection.reads.clear()
        return connection.write({"inputs": [tensor("x", [1]), tensor("n", [size], np.int64)]})

    crowd = [ask(200_000) for _ in range(10)]
    await metric_becomes(client_of(app), "aionn_http_responses_total", 10)
    for connection in crowd:
        connection.reads.set()
    assert sorted([await connection.status() for connection in crowd]) == [200, *[429] * 9]
    (giant := ask(1_000_000)).reads.set()
    assert await giant.status() == 413


async def test_strings_count_for_an_answer_by_their_length(engine):
    source = models.parse("g (string[1] x, int64[1] n) => (string[m] y) { y = Tile(x, n) }")
    client = client_of(create_app({"m": await engine.load(source)}, limits=Limits(answer_bytes=1_000_000)))
    inputs = [tensor("x", ["a" * 100_000], object), tensor("n", [20], np.int64)]
    refusal(await client.post(INFER, json={"inputs": inputs}), 413)


async def test_a_full_queue_does_not_keep_a_new_model_out():
    async with gated(max_pending=0) as (gate, old):
        app = create_app({"m": old})
        running = Connection(app, INFER).write(x_is(1))
        await gate.holds()
        await app.replace("m", await old.engine.load(scaler(5), devices=[gate]), version=2)
        gate.release()
        assert await running.status() == 200
        assert data_of(await client_of(app).post(INFER, json=x_is(1))) == [5]
