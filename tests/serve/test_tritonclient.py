"""The unmodified tritonclient, plain and asyncio, against a real server process."""

import asyncio
import json
import socket

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import aionn
from aionn.serve.core.datatypes import DTYPES
from tests.serve.helpers import echo_model, metric_becomes, running_server, save, scaler
from tests.support import models

PAIR = "g (float[n] a, int64[n] b) => (float[n] minus, int64[n] twice) { minus = Neg(a) twice = Add(b, b) }"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    for name, dtype in DTYPES.items():
        save(echo_model(dtype), folder / "models" / name / "1" / "model.onnx")
    for version in (2, 10):
        save(scaler(version), folder / "models" / "scale" / str(version) / "model.onnx")
    pair = save(models.parse(PAIR), folder / "pair.onnx")
    counter = save(models.counter(), folder / "loop.onnx")
    with running_server(folder, folder / "models", pair, f"zähler={counter}", "--max-body", 1) as server:
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


def given(name, array, binary=True):
    made = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return made.set_data_from_numpy(array, binary_data=binary)


def extremes(datatype):
    dtype = DTYPES[datatype]
    if datatype == "BYTES":
        return np.array([["", "naïve ✓"], ['"\\]', "a\0b"]], object)
    if dtype.kind in "iu":
        return np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max], [0, 1]], dtype)
    return np.array([[np.nan, np.inf, -np.inf], [0.1, -0.0, 3]]).astype(dtype)


def failure(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    return int(caught.value.status()), caught.value.message()


@pytest.mark.parametrize("binary_out", [True, False])
@pytest.mark.parametrize(
    ("datatype", "binary_in"),
    # The client refuses to write BF16 as JSON.
    [(datatype, binary) for datatype in DTYPES for binary in (True, False) if binary or datatype != "BF16"],
)
def test_every_datatype_comes_back_exactly(client, datatype, binary_in, binary_out):
    for array in (extremes(datatype), extremes(datatype)[:0], extremes(datatype)[1, 1, ...]):
        if datatype == "BF16" and not binary_out:  # The client cannot read "NaN" as that type.
            array = np.where(np.isfinite(array), array, np.zeros_like(array))
        wanted = [triton.InferRequestedOutput("x", binary_data=binary_out)]
        result = client.infer(datatype, [given("x", array, binary_in)], outputs=wanted)
        back = result.as_numpy("x")
        assert ("data" not in result.get_output("x")) == binary_out
        assert (back.dtype, back.shape) == (array.dtype, array.shape)
        if datatype == "BYTES":
            assert [item.decode() if binary_out else item for item in back.flat] == list(array.flat)
        else:
            assert back.tobytes() == array.tobytes()


def test_health_metadata_and_configuration(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("scale", "2")
    assert not client.is_model_ready("scale", "3")
    assert not client.is_model_ready("absent")
    assert client.get_server_metadata()["version"] == aionn.__version__
    assert client.get_model_metadata("scale") == {
        "name": "scale",
        "versions": ["2", "10"],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1]}],
    }
    assert client.get_model_config("BYTES", "1")["output"][0]["data_type"] == "TYPE_STRING"
    assert {"name": "zähler", "version": "1", "state": "READY"} in client.get_model_repository_index()


def test_the_highest_version_is_the_default_and_statistics_count_each(client):
    def counts():
        listed = client.get_inference_statistics("scale")["model_stats"]
        return np.array([entry["inference_count"] for entry in listed])

    before, one = counts(), [given("x", np.ones(1, np.float32))]
    assert client.infer("scale", one).as_numpy("y") == 10
    assert client.infer("scale", one, model_version="10").as_numpy("y") == 10
    result = client.infer("scale", one, model_version="2", request_id="ré\n")
    assert result.as_numpy("y") == 2
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("ré\n", "2")
    assert (counts() - before).tolist() == [1, 2]
    assert len(client.get_inference_statistics("scale", "2")["model_stats"]) == 1
    assert len(client.get_inference_statistics()["model_stats"]) == len(DTYPES) + 4


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_binary_and_json_mix_in_both_directions(client, compression):
    a, b = np.arange(20_000, dtype=np.float32), np.arange(20_000)
    result = client.infer(
        "pair",
        [given("b", b, binary=False), given("a", a)],
        outputs=[
            triton.InferRequestedOutput("twice"),
            triton.InferRequestedOutput("minus", binary_data=False),
        ],
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert [output["name"] for output in result.get_response()["outputs"]] == ["twice", "minus"]
    assert np.array_equal(result.as_numpy("minus"), -a)
    assert np.array_equal(result.as_numpy("twice"), 2 * b)


def test_failures_reach_the_client_with_their_reason(client):
    one, huge = [given("x", np.ones(1, np.float32))], [given("x", np.zeros(1 << 19, np.float32))]
    assert failure(client.infer, "absent", one)[0] == 404
    assert failure(client.infer, "scale", one, model_version="02")[0] == 404
    status, message = failure(client.infer, "scale", [given("x", np.ones((1, 1), np.float32))])
    assert (status, "Input 'x' has shape (1, 1)" in message) == (400, True)
    assert failure(client.infer, "scale", huge)[0] == 413
    assert "inflated" in failure(client.infer, "scale", huge, request_compression_algorithm="gzip")[1]
    assert failure(client.infer, "zähler", [given("n", models.ENDLESS["n"])], timeout=20_000)[0] == 504
    top = [triton.InferRequestedOutput("y", class_count=1)]
    assert "classification" in failure(client.infer, "scale", one, outputs=top)[1]
    assert failure(client.load_model, "scale", config="{}")[0] == 400
    assert failure(client.load_model, "..")[0] == 404
    assert failure(client.unload_model, "absent")[0] == 404
    assert client.infer("scale", one, priority=1, timeout=60_000_000).as_numpy("y") == 10


async def test_the_asyncio_client_gets_its_own_answer_to_each_of_many_requests(server):
    async with triton_aio.InferenceServerClient(server.address) as client:
        assert await client.is_server_ready()
        assert (await client.get_model_metadata("pair"))["inputs"][1]["datatype"] == "INT64"
        arrays = [np.full(1 + index % 3, index, np.float32) for index in range(200)]
        results = await asyncio.gather(
            *(client.infer("scale", [given("x", array, binary=len(array) > 1)]) for array in arrays)
        )
        assert all(np.array_equal(r.as_numpy("y"), 10 * a) for r, a in zip(results, arrays, strict=True))
        with pytest.raises(InferenceServerException, match="no model 'absent'"):
            await client.infer("absent", [given("x", arrays[0])])


async def test_closing_the_socket_stops_an_endless_run(server):
    body = json.dumps({"inputs": [{"name": "n", "datatype": "INT64", "shape": [], "data": [2**62]}]})
    _, writer = await asyncio.open_connection(*server.address.split(":"))
    head = f"POST /v2/models/z%C3%A4hler/infer HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write((head + body).encode())
    async with server.client() as client:
        await metric_becomes(client, "aionn_model_running", 1, model="zähler")
        writer.close()
        await metric_becomes(client, "aionn_http_responses_total", 1, status="499")
        await metric_becomes(client, "aionn_device_running", 0)


def exchange(server, *parts):
    host, port = server.address.split(":")
    with socket.create_connection((host, int(port)), timeout=30) as connection:
        for part in parts:
            connection.sendall(part)
        return connection.recv(4096)


def test_endless_headers_are_refused(server):
    answer = exchange(server, b"GET /v2 HTTP/1.1\r\nHost: a\r\nX-Long: ".ljust(64 * 1024 + 1, b"a"))
    assert answer.startswith(b"HTTP/1.1 431")


@pytest.mark.parametrize("connection", [b"keep-alive", b"close"])
def test_an_answer_without_a_body_arrives(server, connection):
    request = b"HEAD /v2/health/live HTTP/1.1\r\nHost: a\r\nConnection: %s\r\n\r\n" % connection
    assert exchange(server, request).startswith(b"HTTP/1.1 200")


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(server):
    head = b"POST /v2/models/scale/infer HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\n"
    assert exchange(server, head + b"Content-Length: 10000000000\r\n\r\n").startswith(b"HTTP/1.1 413")
