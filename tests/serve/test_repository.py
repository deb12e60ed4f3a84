"""Model folders as Triton has them: layouts, config.pbtxt, failures, reloads and unloads."""

import asyncio
import logging
import shutil

import numpy as np
import onnx
import pytest

import aionn
from aionn.serve import App, Limits
from aionn.serve.core.repository import LoadOptions, Repository
from aionn.serve.core.server import Server
from aionn.testing import FakeDevice
from tests.serve.helpers import (
    TOTAL_CONFIG,
    client_of,
    count_to,
    data_of,
    metric,
    refusal,
    repository,
    rows_model,
    running_total,
    save,
    scaler,
    tensor,
    x_is,
)
from tests.support import models, until
from tests.support.measured import Unrated

ONE = "1/model.onnx"
THREE = {f"{version}/model.onnx": scaler(version) for version in (1, 2, 10)}


@pytest.fixture
def serve(engine):
    """A client of what the command makes of these arguments, with its `repository`."""

    async def serve(*arguments, **options):
        server = Server(Limits(), None, None, access_log=False)
        defaults = {"devices": (), "fallback": None, "isolate": False, "batching": aionn.Batching()}
        client = client_of(App(server))
        client.repository = Repository(
            list(map(str, arguments)), engine, LoadOptions(**defaults | options), server
        )
        await client.repository.start()
        return client

    return serve


async def index(client):
    entries = (await client.post("/v2/repository/index")).json()
    return {(e["name"], e.get("version")): e.get("reason", e["state"]) for e in entries}


def infer(client, name, document):
    return client.post(f"/v2/models/{name}/infer", json=document)


async def test_arguments_become_names_and_versions(serve, tmp_path):
    files = ["a/1", "a/12", "a/old", "b", ".hidden/1", "big/1/model.onnx"]
    for file in [
        *(f"all/{each}/model.onnx" for each in files),
        "all/flat.onnx",
        "all/a.onnx",
        "c/3/model.onnx",
    ]:
        save(scaler(1), tmp_path / file)
    odd = save(scaler(1), tmp_path / "lr=0.1/model.onnx")
    client = await serve(tmp_path / "all", f"d={tmp_path}/c", odd)
    wanted = [("a", "1"), ("a", "12"), ("b", "1"), ("big", "1"), ("flat", "1"), ("d", "3"), ("model", "1")]
    assert await index(client) == dict.fromkeys(wanted, "READY")
    (tmp_path / "empty").mkdir()
    for wrong, reason in [
        ([odd, odd], "NAME=MODEL"),
        ([f"n={tmp_path}/all"], "own names"),
        ([tmp_path / "empty"], "no NAME/VERSION"),
    ]:
        with pytest.raises(aionn.BadDataError, match=reason):
            await serve(*wrong)


async def test_a_model_is_served_once_its_device_is_chosen(serve, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "aionn"):
        devices = [Unrated("slow", delay=0.03), Unrated("quick")]
        await serve(save(scaler(2), tmp_path / "m.onnx"), devices=devices, batching=None)
    assert "devices=['quick']" in caplog.text


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("", ["1", "2", "10"]),
        ("version_policy { all {} }", ["1", "2", "10"]),
        ("version_policy { latest { num_versions: 2 } }", ["2", "10"]),
        ("\ufeff# Pinned.\r\nversion_policy: { specific: { versions: [1] } }\r\n", ["1"]),
    ],
)
async def test_the_version_policy_chooses_what_answers(serve, tmp_path, policy, versions):
    client = await serve(repository(tmp_path, m=(policy, THREE)))
    assert (await client.get("/v2/models/m")).json()["versions"] == versions
    assert data_of(await infer(client, "m", x_is(1))) == [int(versions[-1])]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ("version_policy { specific { versions: [3] } }", "3/model.onnx"),
        ('platform: "ensemble" ensemble_scheduling {}', "platform is 'ensemble'"),
        ('backend: "python"', "backend is 'python'"),
        ("model_transaction_policy { decoupled: true }", "model_transaction_policy.decoupled"),
        ('batch_input { target_name: "x" }', "setting batch_input"),
        ('input { name: "x" data_type: TYPE_FP32 dims: -1 allow_ragged_batch: true }', "allow_ragged_batch"),
        ("sequence_batching { iterative_sequence: true }", "sequence_batching.iterative_sequence"),
        ('model_operations { op_library_filename: "a.so" }', "--op-library"),
        ("max_batch_sise: 4", "max_batch_sise"),
        ('default_model_filename: "../../good/1/model.onnx"', "out of its folder"),
        ('input { name: "z" data_type: TYPE_FP32 dims: -1 }', "has the input 'z'"),
        ('input { name: "x" data_type: TYPE_INT64 dims: -1 }', "as INT64"),
        ('input { name: "x" data_type: TYPE_FP32 dims: [2, 2] }', "but the model has float32"),
        ('input { name: "x" data_type: TYPE_FP32 dims: 4 reshape { shape: 5 } }', "cannot become"),
        ('input { name: "x" data_type: TYPE_FP32 dims: -1 optional: true }', "no default"),
        ('default_model_filename: "a\\0"', "default_model_filename"),
    ],
)
async def test_a_config_that_cannot_be_followed_refuses_its_model_alone(
    serve, tmp_path, caplog, config, reason
):
    client = await serve(repository(tmp_path, bad=(config, {ONE: scaler(1)}), good=(None, {ONE: scaler(2)})))
    assert reason in refusal(await infer(client, "bad", x_is(1)), 404)
    assert reason in "".join((await index(client)).values())
    assert "serve.load_failed model='bad'" in caplog.text
    assert data_of(await infer(client, "good", x_is(1))) == [2]
    assert (await client.get("/v2/health/ready")).status_code == 200


async def test_settings_that_only_tune_triton_are_logged(serve, tmp_path, caplog):
    config = """name: "m" platform: "onnxruntime_onnx" default_model_filename: "encoder.onnx"
    instance_group [{ count: 2 kind: KIND_GPU }] model_transaction_policy { decoupled: false }
    dynamic_batching { preferred_batch_size: [4, 8] max_queue_delay_microseconds: 100 }"""
    client = await serve(repository(tmp_path, m=(config, {"1/encoder.onnx": scaler(3), ONE: scaler(1)})))
    assert data_of(await infer(client, "m", x_is(1))) == [3]
    assert "settings=['instance_group', 'dynamic_batching.preferred_batch_size']" in caplog.text


async def test_batch_size_dims_and_reshape_are_as_the_config_says(serve, tmp_path):
    graph = """g (float[n, 2, m] x, float[n] k) => (float[n] y, float[n] spare)
        { a = ReduceSum<keepdims=0>(x, axes)  y = Mul(a, k)  spare = Neg(k) }"""
    model = models.parse(graph, axes=np.array([1, 2]))
    config = """max_batch_size: 2
    input [{ name: "x" data_type: TYPE_FP32 dims: [2, 1, -1] reshape { shape: [2, -1] } },
           { name: "k" data_type: TYPE_FP32 dims: [1] reshape { shape: [] } }]
    output [{ name: "y" data_type: TYPE_FP32 dims: [1] reshape { shape: [] } }]"""
    client = await serve(repository(tmp_path, m=(config, {ONE: model})))

    def ask(rows, shape=(2, 1, 3)):
        return infer(
            client, "m", {"inputs": [tensor("x", np.ones((rows, *shape))), tensor("k", [[2]] * rows)]}
        )

    (output,) = (await ask(2)).json()["outputs"]
    assert (output["shape"], output["data"]) == ([2, 1], [12, 12])
    assert "max_batch_size is 2" in refusal(await ask(3), 400)
    assert "config wants [-1, 2, 1, -1]" in refusal(await ask(1, (2, 3)), 400)
    assert [each["shape"] for each in (await client.get("/v2/models/m")).json()["inputs"]] == [
        [-1, 2, 1, -1],
        [-1, 1],
    ]
    described = (await client.get("/v2/models/m/config")).json()
    assert (described["max_batch_size"], described["output"][0]["dims"]) == (2, [1])


async def test_the_default_timeout_of_a_config_holds(serve, tmp_path):
    config = "dynamic_batching { default_queue_policy { default_timeout_microseconds: 20000 } }"
    client = await serve(repository(tmp_path, m=(config, {ONE: models.counter()})))
    refusal(await infer(client, "m", count_to(2**62)), 504)


async def test_control_inputs_and_initial_state_come_from_the_config(serve, tmp_path):
    graph = """g (float[n, 1] x, float[n, 1] total, int32[n, 1] first, uint64[n, 1] id)
        => (float[n, 1] next, int32[n, 1] started, uint64[n, 1] who)
        { next = Add(total, x)  started = Identity(first)  who = Identity(id) }"""
    config = """max_batch_size: 4
    output [{ name: "next" data_type: TYPE_FP32 dims: 1 }, { name: "started" data_type: TYPE_INT32 dims: 1 },
            { name: "who" data_type: TYPE_UINT64 dims: 1 }]
    sequence_batching { max_sequence_idle_microseconds: 60000000 oldest { max_candidate_sequences: 4 }
      control_input [{ name: "first" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 7] } },
                     { name: "id" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }]
      state { input_name: "total" output_name: "next" data_type: TYPE_FP32 dims: 1
              initial_state { data_type: TYPE_FP32 dims: 1 data_file: "ten" name: "ten" } } }"""
    repository(tmp_path, m=(config, {ONE: models.parse(graph)}))
    (tmp_path / "m/initial_state").mkdir()
    (tmp_path / "m/initial_state/ten").write_bytes(np.float32(10).tobytes())
    client = await serve(tmp_path)
    assert [each["name"] for each in (await client.get("/v2/models/m")).json()["inputs"]] == ["x"]
    for start, expected in [(True, [[11], [7], [5]]), (False, [[12], [0], [5]])]:
        answer = await infer(client, "m", x_is([1], parameters={"sequence_id": 5, "sequence_start": start}))
        assert [output["data"] for output in answer.json()["outputs"]] == expected


async def test_sequences_are_refused_where_they_could_change_process(serve, tmp_path):
    with pytest.raises(aionn.BadDataError, match="--workers"):
        await serve(repository(tmp_path, m=(TOTAL_CONFIG, {ONE: running_total()})), allows_sequences=False)


async def test_a_bad_version_shows_and_stops_nothing_else(serve, tmp_path):
    repository(tmp_path, m=(None, THREE))
    (tmp_path / "m/1/model.onnx").write_bytes(b"not a model")
    (tmp_path / "torch/1").mkdir(parents=True)
    client = await serve(tmp_path)
    states = await index(client)
    assert (states["m", "2"], states["m", "10"]) == ("READY", "READY")
    assert "m/1/model.onnx" in states["m", "1"]
    assert "no version" in states["torch", None]
    assert len((await client.post("/v2/repository/index", json={"ready": True})).json()) == 2
    save(scaler(1), tmp_path / "m/1/model.onnx")
    shutil.rmtree(tmp_path / "torch")
    await client.repository.reload_all()
    assert set((await index(client)).values()) == {"READY"}


async def test_a_new_version_that_fails_leaves_the_old_one_serving(serve, tmp_path):
    client = await serve(repository(tmp_path, m=("version_policy { latest {} }", {ONE: scaler(1)})))
    save(scaler(2), tmp_path / "m/2/model.onnx").write_bytes(b"cut")
    refusal(await client.post("/v2/repository/models/m/load"), 400)
    assert data_of(await infer(client, "m", x_is(1))) == [1]
    save(scaler(2), tmp_path / "m/2/model.onnx")
    assert (await client.post("/v2/repository/models/m/load")).json()["versions"] == ["2"]


async def test_a_reload_takes_what_has_changed_and_leaves_the_rest_alone(serve, tmp_path):
    def save_with_weights(factor):
        model = models.parse("g (float[n] x) => (float[n] y) { y = Mul(x, w) }", w=np.full(512, factor, "f"))
        (tmp_path / ".new").mkdir(exist_ok=True)
        onnx.save(model, tmp_path / ".new/split.onnx", save_as_external_data=True, location="weights.bin")
        (tmp_path / ".new/weights.bin").replace(tmp_path / "weights.bin")

    save_with_weights(2)
    (tmp_path / ".new/split.onnx").replace(tmp_path / "split.onnx")
    files = {ONE: rows_model()}
    client = await serve(repository(tmp_path, same=(None, files), configured=("max_batch_size: 2", files)))
    for _ in range(5):
        await infer(client, "same", x_is([1, 2]))
    before = await metric(client, "aionn_model_completed_total", model="same")
    save_with_weights(3)
    (tmp_path / "configured/config.pbtxt").write_text("max_batch_size: 1")
    await client.repository.reload_all()
    assert await metric(client, "aionn_model_completed_total", model="same") == before
    assert data_of(await infer(client, "split", x_is(*[1] * 512)))[0] == 3
    refusal(await infer(client, "configured", x_is([1, 2], [3, 4])), 400)


async def test_an_unloaded_model_is_freed_and_stays_away_until_it_is_loaded(serve, tmp_path, engine):
    client = await serve(repository(tmp_path, m=(None, THREE), other=(None, {ONE: scaler(1)})))
    body = {"parameters": {"unload_dependents": False}}
    assert (await client.post("/v2/repository/models/m/unload", json=body)).status_code == 200
    await client.repository.reload_all()
    assert list(engine.stats().models) == ["other"]
    assert (await index(client))["m", None] == "unloaded"
    assert "unloaded" in refusal(await infer(client, "m", x_is(1)), 404)
    assert (await client.post("/v2/repository/models/m/load")).status_code == 200
    assert data_of(await infer(client, "m", x_is(1))) == [10]
    assert ("m", None) not in await index(client)


async def test_a_broken_link_or_a_folder_that_has_gone_takes_no_model_away(serve, tmp_path, caplog):
    folder = repository(tmp_path / "models", m=(None, {ONE: scaler(2)}))
    (folder / "old.onnx").symlink_to("absent")
    client = await serve(folder)
    folder.rename(tmp_path / "elsewhere")
    await client.repository.reload_all()
    assert ("serve.reload_failed" in caplog.text, data_of(await infer(client, "m", x_is(1)))) == (True, [2])


async def test_a_lazy_model_that_cannot_load_leaves_the_server_ready(serve, tmp_path):
    unknown = models.parse("g (float[n] x) => (float[n] y) { y = my.Nothing(x) }", domains=["my"])
    client = await serve(
        repository(tmp_path, bad=(None, {ONE: unknown}), m=(None, {ONE: scaler(2)})), lazy=True
    )
    refusal(await infer(client, "bad", x_is(1)), 503)
    assert [(await client.get(f"/v2/{path}/ready")).status_code for path in ("health", "models/bad")] == [
        200,
        503,
    ]


async def test_a_change_is_finished_although_its_client_leaves(serve, tmp_path, caplog):
    client = await serve(repository(tmp_path, m=(None, THREE)))
    with caplog.at_level(logging.INFO, "aionn"):
        unloading = asyncio.create_task(client.post("/v2/repository/models/m/unload"))
        while "serve.removed" not in caplog.text:  # noqa: ASYNC110 (it must be caught halfway)
            await asyncio.sleep(0)
        unloading.cancel()
        await until(lambda: caplog.text.count("serve.removed") == 3)


async def test_requests_that_overlap_each_get_their_own_state_and_one_row(serve, tmp_path):
    config = TOTAL_CONFIG + 'output { name: "next" data_type: TYPE_FP32 dims: 1 }'
    client = await serve(
        repository(tmp_path, m=(config, {ONE: running_total()})), devices=[FakeDevice("npu", delay=0.005)]
    )

    def add(*rows, **flags):
        return infer(client, "m", x_is(*rows, parameters={"sequence_id": 1, **flags}))

    await add([1], sequence_start=True)
    assert "one row" in refusal(await add([1], [1]), 400)
    *answers, late = await asyncio.gather(add([1]), add([1]), add([1], sequence_end=True), add([1]))
    assert list(map(data_of, answers)) == [[2], [3], [4]]
    assert "not open" in refusal(late, 400)
    (tmp_path / "m/config.pbtxt").write_text(TOTAL_CONFIG.replace("dims: [1]", "dims: [3]"))
    assert "declares the state" in refusal(await client.post("/v2/repository/models/m/load"), 400)


async def test_a_scalar_may_be_declared_with_one_element(serve, tmp_path):
    model = models.parse("g (float[n] x) => (float y) { y = ReduceSum<keepdims=0>(x) }")
    client = await serve(
        repository(tmp_path, m=('output { name: "y" data_type: TYPE_FP32 dims: 1 }', {ONE: model}))
    )
    assert (await infer(client, "m", x_is(1, 2))).json()["outputs"][0]["shape"] == [1]
