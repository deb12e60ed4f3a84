"""The app's routes, without a socket."""

import json
import logging
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import trio
from fastapi import FastAPI
from fastapi.openapi.models import OpenAPI
from onnx import TensorProto, helper
from starlette.testclient import TestClient

import aionn
from aionn.serve import Limits, create_app
from aionn.testing import FakeDevice
from tests.serve.helpers import (
    INFER,
    binary_request,
    client_of,
    data_of,
    echo_model,
    metric,
    refusal,
    scaler,
    tensor,
    x_is,
)
from tests.support import models
from tests.support.echo import tensor_type, typed_model


@pytest.fixture
async def model(engine):
    return await engine.load(scaler(2))


async def serving(engine, proto):
    return client_of(create_app({"m": await engine.load(proto)}))


async def test_it_works_mounted_in_another_app(model):
    outer = FastAPI()
    outer.mount("/ml", create_app({"m": model}, token="sesame"))
    client = client_of(outer, headers={"Authorization": "Bearer sesame"})
    await model.warm_up()
    assert (await client_of(outer).get("/ml/v2/health/live")).status_code == 200
    assert data_of(await client.post(f"/ml{INFER}", json=x_is(1, 2))) == [2, 4]
    assert (await client.get("/ml/openapi.json")).json()["servers"] == [{"url": "/ml"}]


async def test_by_itself_it_warms_up_at_the_start_and_leaves_its_models_open(model):
    with TestClient(create_app({"m": model})) as client:
        assert client.post(INFER, json=x_is(3)).status_code == 200
    assert model.stats().completed > 1
    assert model.alive


def test_it_runs_on_trio():
    async def main():
        async with aionn.Engine() as engine:
            client = await serving(engine, scaler(2))
            while (await client.get("/v2/health/ready")).status_code != 200:
                pass
            assert data_of(await client.post(INFER, json=x_is(*range(20_000))))[-1] == 39_998
            assert "no input 'z'" in refusal(
                await client.post(INFER, json={"inputs": [tensor("z", [1])]}), 400
            )

    trio.run(main)


@pytest.mark.parametrize("content_type", [None, "text/plain", "application/x-www-form-urlencoded"])
async def test_any_content_type_and_nested_data_will_do(engine, content_type):
    client = await serving(engine, echo_model(np.float32))
    body = '{"inputs":[{"name":"x","datatype":"FP32","shape":[2,2],"data":[[NaN,-Infinity],[1,"Infinity"]]}]}'
    response = await client.post(INFER, content=body, headers=content_type and {"Content-Type": content_type})
    assert '"shape":[2,2],"data":["NaN","-Infinity",1.0,"Infinity"]' in response.text


async def test_another_datatype_is_converted_if_nothing_is_lost(engine):
    client = await serving(engine, echo_model(np.int8))
    assert data_of(await client.post(INFER, json={"inputs": [tensor("x", [7], np.int64)]})) == [7]
    refusal(await client.post(INFER, json={"inputs": [tensor("x", [700], np.int64)]}), 400)


@pytest.mark.parametrize(
    ("dtype", "datatype", "carrier"),
    [(ml_dtypes.float8_e4m3fn, "FP32", np.float32), (ml_dtypes.int4, "INT8", np.int8)],
)
async def test_a_type_that_the_protocol_lacks_travels_in_a_wider_one(engine, dtype, datatype, carrier):
    client = await serving(engine, echo_model(dtype))
    array = np.array([-2, 3], carrier)
    assert (await client.get("/v2/models/m")).json()["inputs"][0]["datatype"] == datatype
    assert data_of(await client.post(INFER, **binary_request(array))) == [-2, 3]
    response = await client.post(INFER, **binary_request(array, parameters={"binary_data_output": True}))
    assert response.content[int(response.headers["inference-header-content-length"]) :] == array.tobytes()


async def test_maps_and_sequences_come_as_a_string_of_json_for_each_item(engine):
    nodes = [
        helper.make_node("ZipMap", ["x"], ["maps"], domain="ai.onnx.ml", classlabels_strings=["no", "yes"]),
        helper.make_node("SplitToSequence", ["x"], ["rows"]),
    ]
    one_map = helper.make_map_type_proto(TensorProto.STRING, tensor_type(np.float32, []))
    outputs = {
        "maps": helper.make_sequence_type_proto(one_map),
        "rows": helper.make_sequence_type_proto(tensor_type(np.float32)),
    }
    client = await serving(engine, typed_model(nodes, {"x": tensor_type(np.float32, ["n", 2])}, outputs))
    described = (await client.get("/v2/models/m")).json()["outputs"][0]
    assert described == {"name": "maps", "datatype": "BYTES", "shape": [-1]}
    maps, rows = (await client.post(INFER, json=x_is([0.25, 0.75], [1, 0]))).json()["outputs"]
    assert list(map(json.loads, maps["data"])) == [{"no": 0.25, "yes": 0.75}, {"no": 1, "yes": 0}]
    assert json.loads(rows["data"][1]) == {"datatype": "FP32", "shape": [1, 2], "data": [1, 0]}


async def test_the_request_in_the_manual_gets_the_answer_in_the_manual(engine):
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text("utf-8")
    path, body, answer = re.search(r":8000(\S+) \\\n +-d '(.+)'\n```\n\n```json\n(.+)", page).groups()
    graph = "g (float[batch, 4] x) => (float[batch, 4] y) { a = Add(x, x)  y = Relu(a) }"
    client = client_of(create_app({"scorer": await engine.load(models.parse(graph))}))
    assert (await client.post(path, content=body)).text == answer
    assert '"datatype": "FP32"' in refusal(await client.post(path, json={"x": [[1, 2, 3, -4]]}), 400)


async def test_wrong_arguments_are_refused_at_once(engine, model):
    sequence = {"x": helper.make_sequence_type_proto(tensor_type(np.float32))}
    for make, reason in [
        (lambda: create_app([model]), "must map names"),
        (lambda: create_app({"m": "m.onnx"}), "aionn.load"),
        (lambda: create_app({"a/b": model}), "without a slash"),
        (lambda: create_app({"stats": model}), "cannot be a model's name"),
        (lambda: create_app({("m", "1"): model}), "whole number"),
        (lambda: create_app({"m": model, ("m", 1): model}), "twice"),
        (lambda: create_app({}, token=""), "not empty"),
        (lambda: create_app({}, timeout=0), "above 0"),
        (lambda: Limits(requests=0), "positive"),
    ]:
        with pytest.raises(aionn.BadDataError, match=reason):
            make()
    with pytest.raises(aionn.BadDataError, match="its input 'x' is a sequence"):
        await serving(engine, typed_model([], sequence, sequence))


async def test_the_token_guards_all_but_the_health_of_the_server(model):
    client = client_of(create_app({"m": model}, token="sesame"))
    assert (await client.get("/v2/health/live")).status_code == 200
    assert (await client.get("/v2/health/ready")).status_code != 401
    for path in ("/v2", "/metrics", "/openapi.json", "/v2/models/m/ready", "/v2/models/absent", "/other"):
        refusal(await client.get(path), 401)
    for wrong in (b"", b"Bearer", b"Bearer sesam", b"Bearer sesame1", b"Basic sesame", b"Bearer \xff"):
        response = await client.post(INFER, json=x_is(1), headers={b"Authorization": wrong})
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert data_of(await client.post(INFER, json=x_is(1), headers={"Authorization": "bearer sesame"})) == [2]


@pytest.mark.parametrize(
    "name", ["..%2F..%2Fetc", "a%0D%0ASet-Cookie:%20b", "%1B%5B2J", "%00", "%FF", "a" * 5000]
)
async def test_a_hostile_name_stays_text(model, name, caplog):
    client = client_of(create_app({"m": model}))
    for path in (f"/v2/models/{name}/infer", f"/v2/models/m/versions/{name}/infer", f"/v2/{name}/"):
        response = await client.post(path, json=x_is(1))
        message = refusal(response, 404)
        assert message.isprintable()
        assert len(message) < 200
        assert set(response.headers) == {"content-length", "content-type"}
    assert await metric(client, "aionn_model_queued") == 0
    assert set(re.findall(r'model="(.*?)"', (await client.get("/metrics")).text)) == {"m"}
    assert not caplog.records


async def test_metrics_follow_the_engine(engine):
    name = 'a "b" \\ {c}'
    device = FakeDevice("npu", faults=[None, aionn.ResultCode.OP_FAILED])
    client = client_of(create_app({name: await engine.load(scaler(2), devices=[device])}))
    statuses = [(await client.post(f"/v2/models/{name}/infer", json=x_is(1))).status_code for _ in range(3)]
    assert statuses == [200, 500, 200]
    assert await metric(client, "aionn_model_completed_total", model=name, version="1") == 2
    assert await metric(client, "aionn_model_errors_total", code="OP_FAILED") == 1
    assert await metric(client, "aionn_model_batch_size_bucket", le="1.0") == 2
    assert await metric(client, "aionn_model_latency_seconds", quantile="0.5") > 0
    assert await metric(client, "aionn_device_completed_total", device="npu") == 2
    assert await metric(client, "aionn_http_responses_total", status="500") == 1


async def test_the_description_is_valid_and_each_of_its_routes_answers(model):
    async def reload(name):
        reloaded.append(name)

    reloaded = []
    client = client_of(create_app({"m": model}, reload=reload, unload=reload))
    description = (await client.get("/openapi.json")).json()
    OpenAPI.model_validate(description)
    assert "//" not in json.dumps(description)
    await client.post(INFER, json=x_is(1))
    for path, item in description["paths"].items():
        if path.startswith("/v1/") and path != "/v1/models":  # Those need a model of text.
            continue
        method = "get" if "get" in item else "post"
        body = {"infer": x_is(1), "predict": {"records": [{"x": 1}]}}.get(path.rpartition("/")[2])
        response = await client.request(method, path.format(name="m", version=1), json=body)
        assert response.status_code == 200, path
    assert reloaded == ["m", "m"]
    refusal(await client.get(INFER), 405)
    refusal(await client.post("/metrics"), 405)


async def test_a_warm_up_that_the_model_refuses_is_logged_and_does_not_block_readiness(engine, caplog):
    graph = "g (int64[n] x) => (float[n] y) { y = Gather(table, x) }"
    client = await serving(engine, models.parse(graph, table=np.float32([5])))
    with caplog.at_level(logging.WARNING, "aionn"):
        while (await client.get("/v2/health/ready")).status_code != 200:
            assert "serve.warm_up_failed" not in caplog.text
    assert "serve.warm_up_refused" in caplog.text
    assert data_of(await client.post(INFER, json={"inputs": [tensor("x", [0], np.int64)]})) == [5]


async def test_an_input_with_a_default_is_taken_but_not_listed(engine):
    graph = "g (float[n, 2] x, float[2] w) => (float[n, 2] y) { y = Mul(x, w) }"
    client = await serving(engine, models.parse(graph, w=np.float32([2, 3])))
    assert [each["name"] for each in (await client.get("/v2/models/m")).json()["inputs"]] == ["x"]
    assert data_of(
        await client.post(INFER, json={"inputs": [tensor("x", [[1, 1]]), tensor("w", [4, 5])]})
    ) == [4, 5]


@pytest.mark.parametrize(
    ("declared", "body", "shape"),
    [
        ("float[n, 2]", bytes(24), [3, 2]),
        ("float[n, m, 2]", bytes(24), [1, 3, 2]),
        ("float[2]", bytes(8), [2]),
        ("string[n]", "é".encode(), [1]),
        ("float[n, 2]", bytes(12), None),
        ("float[n]", bytes(5), None),
        ("float[n, m, k]", bytes(8), None),
    ],
)
async def test_a_raw_body_is_the_one_input_if_its_length_tells_the_shape(engine, declared, body, shape):
    client = await serving(engine, models.parse(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}"))
    response = await client.post(INFER, content=body, headers={"Inference-Header-Content-Length": "0"})
    if shape is None:
        assert "bytes" in refusal(response, 400)
    else:
        head = response.content[: int(response.headers["inference-header-content-length"])]
        assert (json.loads(head)["outputs"][0]["shape"], response.content.endswith(body)) == (shape, True)
