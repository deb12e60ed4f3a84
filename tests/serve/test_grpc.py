"""The unmodified tritonclient over gRPC, against a real server process."""

import asyncio

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from aionn.serve.core.datatypes import DTYPES
from tests.serve.helpers import (
    TOTAL_CONFIG,
    echo_model,
    given,
    metric_becomes,
    repository,
    rows_model,
    running_server,
    running_total,
    scaler,
)
from tests.serve.test_tritonclient import extremes
from tests.support import models

TOKEN = {"authorization": "Bearer sesame"}
ONE = [given(triton, "x", np.ones(1, np.float32))]
ENDLESS = [given(triton, "n", models.ENDLESS["n"])]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    plain = {name: echo_model(dtype) for name, dtype in DTYPES.items()}
    plain |= {"rows": rows_model(), "counter": models.counter()}
    repository(
        folder / "models",
        **{name: (None, {"1/model.onnx": model}) for name, model in plain.items()},
        scale=(None, {f"{version}/model.onnx": scaler(version) for version in (2, 10)}),
        total=(TOTAL_CONFIG, {"1/model.onnx": running_total()}),
    )
    flags = ["--grpc-port", 0, "--max-body", 1, "--max-requests", 100, "--access-log"]
    with running_server(folder, folder / "models", *flags, AIONN_TOKEN="sesame") as server:
        yield server


@pytest.fixture
async def client(server):
    async with triton_aio.InferenceServerClient(server.grpc) as client:
        yield client


async def failure(call):
    with pytest.raises(InferenceServerException) as caught:
        await call
    return caught.value.status().removeprefix("StatusCode."), caught.value.message()


@pytest.mark.parametrize("datatype", DTYPES)
async def test_every_datatype_comes_back_exactly(client, datatype):
    for array in (extremes(datatype), extremes(datatype)[:0]):
        back = (await client.infer(datatype, [given(triton, "x", array)], headers=TOKEN)).as_numpy("x")
        assert (back.dtype, back.shape) == (array.dtype, array.shape)
        if datatype == "BYTES":
            assert [item.decode() for item in back.flat] == list(array.flat)
        else:
            assert back.tobytes() == array.tobytes()


async def test_typed_contents_are_read_and_checked(server):
    async def ask(datatype, shape, **contents):
        entry = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}
        request = service_pb2.ModelInferRequest(model_name=datatype, inputs=[entry])
        try:
            return (await stub.ModelInfer(request, metadata=tuple(TOKEN.items()))).raw_output_contents[0]
        except grpc.aio.AioRpcError as error:
            return error.details()

    async with grpc.aio.insecure_channel(server.grpc) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert await ask("FP32", [5000], fp32_contents=range(5000)) == np.arange(5000, dtype="f").tobytes()
        assert await ask("UINT64", [2], uint64_contents=[1, 2**64 - 1]) == b"\1" + bytes(7) + b"\xff" * 8
        assert await ask("BYTES", [1], bytes_contents=["é".encode()]) == b"\2\0\0\0\xc3\xa9"
        assert "300" in await ask("INT8", [1], int_contents=[300])
        assert "its fp32_contents has 0" in await ask("FP32", [1], fp64_contents=[1])
        assert "only in raw" in await ask("FP16", [1], fp32_contents=[1])


async def test_metadata_statistics_and_the_repository_are_as_over_http(client, server):
    assert await client.is_server_live()
    assert await client.is_server_ready()
    assert not await client.is_model_ready("scale", "3", headers=TOKEN)
    assert (await client.get_server_metadata(headers=TOKEN)).name == "aionn"
    assert (await client.get_model_metadata("scale", headers=TOKEN)).versions == ["2", "10"]
    config = (await client.get_model_config("rows", headers=TOKEN)).config
    assert (config.max_batch_size, config.input[0].dims, config.HasField("dynamic_batching")) == (
        64,
        [2],
        True,
    )
    result = await client.infer("scale", ONE, model_version="2", request_id="r", headers=TOKEN)
    assert (result.as_numpy("y"), result.get_response().id) == (2, "r")
    (counts,) = (await client.get_inference_statistics("scale", "2", headers=TOKEN)).model_stats
    assert counts.inference_stats.queue.count == counts.inference_count > 0
    assert 0 < counts.inference_stats.compute_infer.ns < counts.inference_stats.success.ns
    await client.unload_model("rows", headers=TOKEN)
    entries = (await client.get_model_repository_index(headers=TOKEN)).models
    assert [entry.reason for entry in entries if entry.name == "rows"] == ["unloaded"]
    await client.load_model("rows", headers=TOKEN)
    assert await client.is_model_ready("rows", headers=TOKEN)
    assert "method='gRPC' path='ModelInfer' status='OK'" in server.log.read_text()


async def test_failures_have_their_codes(client):
    huge = [given(triton, "x", np.zeros(1 << 19, np.float32))]
    assert (await failure(client.infer("scale", ONE)))[0] == "UNAUTHENTICATED"
    assert (await failure(client.get_model_metadata("scale")))[0] == "UNAUTHENTICATED"
    assert (await failure(client.infer("absent", ONE, headers=TOKEN)))[0] == "NOT_FOUND"
    assert (await failure(client.infer("rows", ONE, headers=TOKEN)))[0] == "INVALID_ARGUMENT"
    assert (await failure(client.load_model("rows", config="{}", headers=TOKEN)))[0] == "INVALID_ARGUMENT"
    for compression in (None, "gzip"):
        call = client.infer("scale", huge, headers=TOKEN, compression_algorithm=compression)
        assert (await failure(call))[0] == "RESOURCE_EXHAUSTED"
    code, message = await failure(client.infer("counter", ENDLESS, timeout=20_000, headers=TOKEN))
    assert (code, "microseconds" in message) == ("DEADLINE_EXCEEDED", True)


async def test_a_deadline_and_a_cancellation_stop_the_run_and_overload_is_refused(client, server):
    async with server.client(headers=TOKEN) as http:
        call = client.infer("counter", ENDLESS, client_timeout=0.1, headers=TOKEN)
        assert (await failure(call))[0] == "DEADLINE_EXCEEDED"
        await metric_becomes(http, "aionn_device_running", 0)
        calls = [asyncio.create_task(client.infer("counter", ENDLESS, headers=TOKEN)) for _ in range(100)]
        await metric_becomes(http, "aionn_http_requests", 100)
        assert (await failure(client.infer("scale", ONE, headers=TOKEN)))[0] == "UNAVAILABLE"
        assert await client.is_server_live()
        for call in calls:
            call.cancel()
        for name in ("aionn_http_requests", "aionn_http_held_bytes", "aionn_device_running"):
            await metric_becomes(http, name, 0)
    assert "Traceback" not in server.log.read_text()


async def test_a_stream_keeps_the_order_of_its_sequences_and_outlives_a_bad_request(client):
    async def requests():
        for n in range(200):
            inputs = [given(triton, "x", np.float32([[1 + n % 2]]))]
            flags = {"sequence_id": 1 + n % 2, "sequence_start": n < 2, "sequence_end": n >= 198}
            yield {"model_name": "total", "inputs": inputs, **flags}
            if n == 100:
                yield {"model_name": "absent", "inputs": inputs}

    answers = [answer async for answer in client.stream_infer(requests(), headers=TOKEN)]
    assert "no model 'absent'" in answers.pop(101)[1].message()
    totals = [result.as_numpy("y").item() for result, _ in answers]
    assert (totals[::2], totals[1::2]) == (list(range(1, 101)), list(range(2, 202, 2)))


async def test_cancelling_a_stream_stops_its_runs(client, server):
    async def requests():
        while True:
            yield {"model_name": "counter", "inputs": ENDLESS}

    async with server.client(headers=TOKEN) as http:
        stream = client.stream_infer(requests(), headers=TOKEN)
        await metric_becomes(http, "aionn_http_requests", 64)
        stream.cancel()
        await metric_becomes(http, "aionn_http_requests", 0)
        await metric_becomes(http, "aionn_device_running", 0)


async def test_idle_calls_keep_neither_probes_nor_inference_out(client, server):
    async with grpc.aio.insecure_channel(server.grpc) as channel:
        prefix, metadata = "/inference.GRPCInferenceService/", tuple(TOKEN.items())
        silent = [channel.stream_stream(f"{prefix}ServerLive")() for _ in range(50)]
        streams = [channel.stream_stream(f"{prefix}ModelStreamInfer")(metadata=metadata) for _ in range(101)]
        codes = [asyncio.create_task(stream.code()) for stream in streams]
        assert await next(asyncio.as_completed(codes)) == grpc.StatusCode.UNAVAILABLE
        assert await client.is_server_live()
        assert (await client.infer("scale", ONE, headers=TOKEN)).as_numpy("y") == 10
        for call in silent + streams:
            call.cancel()
