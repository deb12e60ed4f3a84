"""An app without a socket, a real server process, and requests to send to either."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, field

import httpx2 as httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from aionn.serve.core.datatypes import datatype_of
from tests.support import models
from tests.support.echo import tensor_type, typed_model

INFER = "/v2/models/m/infer"


def client_of(app, **options):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test", **options)


def tensor(name, values, dtype=np.float32):
    array = np.asarray(values, dtype)
    return {"name": name, "datatype": datatype_of(array.dtype), "shape": array.shape, "data": array.tolist()}


def x_is(*values, **fields):
    return {"inputs": [tensor("x", values)], **fields}


def binary_request(array, **fields):
    """The arguments of `post` for an input `x` as binary data."""
    entry = {"name": "x", "datatype": datatype_of(array.dtype), "shape": array.shape}
    head = json.dumps({"inputs": [entry | {"parameters": {"binary_data_size": array.nbytes}}], **fields})
    return {
        "content": head.encode() + array.tobytes(),
        "headers": {"Inference-Header-Content-Length": str(len(head))},
    }


def data_of(response):
    assert response.status_code == 200, response.text
    return response.json()["outputs"][0]["data"]


def refusal(response, status):
    assert response.status_code == status, response.text
    assert list(response.json()) == ["error"]
    return response.json()["error"]


def count_to(n):
    """A request to `models.counter()`."""
    return {"inputs": [tensor("n", [n], np.int64)]}


def rows_model(op="Neg"):
    return models.parse(f"g (float[n, 2] x) => (float[n, 2] y) {{ y = {op}(x) }}")


def running_total():
    graph = "g (float[n, 1] x, float[n, 1] total) => (float[n, 1] y, float[n, 1] next) {"
    return models.parse(graph + " next = Add(total, x)  y = Identity(next) }")


TOTAL_CONFIG = """max_batch_size: 8
sequence_batching { max_sequence_idle_microseconds: 60000000
  state [{ input_name: "total" output_name: "next" data_type: TYPE_FP32 dims: [1] }] }"""


def echo_model(dtype):
    types = {"x": tensor_type(dtype)}
    return typed_model([], types, types)


def scaler(factor):
    graph = "g (float[n] x) => (float[n] y) { y = Mul(x, factor) }"
    return models.parse(graph, factor=np.float32(factor))


def save(model, path):
    """By renaming, as a deployment should."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".new").write_bytes(model.SerializeToString())
    path.with_suffix(".new").replace(path)
    return path


def repository(folder, **models):
    """A folder as Triton has it. Each model is its config, or None, and its files by their paths."""
    for name, (config, files) in models.items():
        for path, model in files.items():
            save(model, folder / name / path)
        if config is not None:
            (folder / name).mkdir(parents=True, exist_ok=True)
            (folder / name / "config.pbtxt").write_text(config)
    return folder


def raw_post(path, document):
    body = json.dumps(document).encode()
    return b"POST %s HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (path.encode(), len(body), body)


def given(library, name, array, **options):
    """An input for `tritonclient.http` or `.grpc`."""
    made = library.InferInput(name, list(array.shape), datatype_of(array.dtype))
    return made.set_data_from_numpy(array, **options)


class Connection:
    """One request to an ASGI app, whose client the test plays message by message."""

    def __init__(self, app, path, headers=()):
        self.sent = []
        self.reads = asyncio.Event()
        self.reads.set()
        self._incoming = asyncio.Queue()
        scope = {"type": "http", "method": "POST", "path": path, "headers": [*headers], "query_string": b""}
        self.task = asyncio.create_task(app(scope, self._incoming.get, self._send))

    def write(self, body, *, more=False):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self._incoming.put_nowait({"type": "http.request", "body": body, "more_body": more})
        return self

    def disconnect(self):
        self._incoming.put_nowait({"type": "http.disconnect"})

    async def status(self):
        await self.task
        return self.sent[0]["status"]

    async def _send(self, message):
        await self.reads.wait()
        self.sent.append(message)


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    log: object = field(repr=False)
    grpc: str | None = None

    def connect(self):
        host, port = self.address.split(":")
        return socket.create_connection((host, int(port)), timeout=30)

    @property
    def address(self):
        return self.url.removeprefix("http://")

    def client(self, **options):
        return httpx.AsyncClient(base_url=self.url, trust_env=False, timeout=60, **options)


@contextlib.contextmanager
def running_server(folder, *arguments, **environment):
    log = folder / "server.log"
    command = [sys.executable, "-m", "aionn", "serve", "--port", "0", *map(str, arguments)]
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, text=True, env=os.environ | environment
        ) as process,
    ):
        try:
            line = process.stdout.readline()
            assert line.startswith("Serving on http://127.0.0.1:"), log.read_text()
            grpc = process.stdout.readline().split()[-1] if "--grpc-port" in arguments else None
            yield Server(process, line.split()[-1], log, grpc)
        finally:
            process.kill()


async def eventually(condition, seconds=15):
    """`until`, for a condition that must be awaited."""
    deadline = time.monotonic() + seconds
    while not await condition():
        assert time.monotonic() < deadline, "the awaited state never came"
        await asyncio.sleep(0.01)


async def metric(client, name, **labels):
    """The sum of the samples with this name and these labels."""
    families = text_string_to_metric_families((await client.get("/metrics")).text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


async def metric_becomes(client, name, value, **labels):
    async def reached():
        return await metric(client, name, **labels) == value

    await eventually(reached)
