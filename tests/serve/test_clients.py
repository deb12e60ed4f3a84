"""Others' tools against a real server process: KServe's clients, curl, perf_analyzer and Schemathesis."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.serve.helpers import TOTAL_CONFIG, repository, rows_model, running_server, running_total, x_is
from tests.support import models
from tests.zoo import store

WITH_DEFAULT = "g (float[n, 2] x, float[2] w) => (float[n, 2] y) { y = Mul(x, w) }"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    repository(
        folder / "models",
        log=(None, {"1/model.onnx": rows_model("Log")}),
        weighted=(None, {"1/model.onnx": models.parse(WITH_DEFAULT, w=np.float32([2, 3]))}),
        total=(TOTAL_CONFIG, {"1/model.onnx": running_total()}),
    )
    with running_server(folder, folder / "models", "--grpc-port", 0, "--columns", "log=a,b") as server:
        yield server


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def program(name):
    return shutil.which(name) or pytest.skip(f"needs the program {name}: see .ci/run")


def test_kserves_clients_work(server):
    script = Path(__file__).parent / "clients/with_kserve.py"
    output_of(store.installed(store.CLIENTS), script, server.url, server.grpc)


def test_an_offer_of_http2_loses_no_body(server):
    url, body = f"{server.url}/v2/models/weighted/infer", json.dumps(x_is([1, 1]))
    answer = output_of(program("curl"), "--http2", "--noproxy", "*", "--fail", url, "-d", body)
    assert json.loads(answer)["outputs"][0]["data"] == [2, 3]


@pytest.mark.parametrize(
    ("protocol", "flags"),
    [
        ("http", "-m weighted"),
        ("http", "-m weighted -b 4"),
        ("http", "-m total"),
        ("grpc", "-m weighted -b 4"),
        ("grpc", "-m total --streaming"),
    ],
)
def test_perf_analyzer_measures(server, protocol, flags):
    address = server.address if protocol == "http" else server.grpc
    brief = ["--measurement-interval", "200", "--stability-percentage", "999"]
    printed = output_of(program("perf_analyzer"), "-i", protocol, "-u", address, *flags.split(), *brief)
    assert int(re.search(r"Successful request count: (\d+)", printed)[1]) > 0
    assert "Failed" not in printed


@pytest.mark.parametrize("name", ["log", "total"])
def test_schemathesis_finds_no_fault(server, tmp_path, name):
    # Made-up names would never get past 404.
    (tmp_path / "schemathesis.toml").write_text(
        f'[parameters]\n"path.name" = "{name}"\n"path.version" = "1"\n'
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [store.installed(store.CLIENTS).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    options = ["--checks", checks, "--seed", "1", "--max-examples", "25", "--exclude-path-regex", "unload"]
    printed = output_of(*command, *options, "--phases", "coverage,fuzzing", cwd=tmp_path)
    assert int(re.search(r"(\d+) generated", printed)[1]) > 200
    assert "internal.error" not in server.log.read_text()
