"""hf:// addresses, against a stand-in for the hub on the loopback interface."""

import hashlib
import re
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx_ir
import pytest
from huggingface_hub import constants

import aionn
from tests.graph.samples import X, adder, save_external
from tests.support import fails

COMMIT = "c0" * 20


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.command, self.path))
        if self.command in self.server.refusals:
            return self.refuse(*self.server.refusals[self.command])
        path = re.sub("^/(datasets|spaces|kernels)/", "/", self.path)
        owner, repo, _, revision, name = path.lstrip("/").split("/", 4)
        file = self.server.folder / name
        problem = (
            ((owner, repo) != ("me", "repo") and "RepoNotFound")
            or (revision not in ("main", "v1", COMMIT) and "%2F" not in revision and "RevisionNotFound")
            or (not file.exists() and "EntryNotFound")
        )
        content = b"" if problem else file.read_bytes()
        self.send_response(404 if problem else 200)
        if problem:
            self.send_header("X-Error-Code", problem)
        if problem in (False, "EntryNotFound"):
            self.send_header("X-Repo-Commit", COMMIT)
        if not problem:
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-HF-Warning", "Log in for faster downloads")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def refuse(self, status, headers):
        if status is not None:  # Otherwise it hangs up.
            self.send_response(status)
            for name, value in {"Content-Length": "0", **headers}.items():
                self.send_header(name, value)
            self.end_headers()
        return b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests = tmp_path / "repo", []
        server.refusals = {}
        save_external(adder(400_000), server.folder / "onnx")
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        # It retries for 23 s when the fault may pass.
        monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.01)))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("revision", ["", "@v1"])
async def test_a_model_comes_with_its_weights_and_in_silence(engine, hub, capfd, revision):
    model = await engine.load(f"hf://me/repo{revision}/onnx/model.onnx")
    np.testing.assert_array_equal((await model(X))["y"], np.arange(400_000, dtype=np.float32) + X)
    assert ("GET", f"/me/repo/resolve/{COMMIT}/onnx/w.bin") in hub.requests
    assert capfd.readouterr() == ("", "")
    assert constants.HF_HUB_DISABLE_TELEMETRY


async def test_progress_counts_all_files(hub):
    seen = []
    await aionn.download("hf://me/repo/onnx/model.onnx", lambda *now: seen.append(now))
    total = sum(file.stat().st_size for file in (hub.folder / "onnx").iterdir())
    assert seen == sorted(seen)
    assert seen[-1] == (total, total)


async def test_raising_in_progress_stops_the_download(tmp_path):
    def stop(done, total):
        raise aionn.WorkCancelledError("enough")

    with pytest.raises(aionn.WorkCancelledError, match="enough"):
        await aionn.download("hf://me/repo/onnx/w.bin", stop)
    assert not list(tmp_path.glob("cache/**/w.bin"))
    assert (await aionn.download("hf://me/repo/onnx/w.bin")).stat().st_size == 1_600_000


async def test_offline_only_the_cache_is_served(monkeypatch):
    path = await aionn.download("hf://me/repo/onnx/model.onnx")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert await aionn.download("hf://me/repo/onnx/model.onnx") == path
    with pytest.raises(aionn.OpFailedError, match="HF_HUB_OFFLINE is set"):
        await aionn.download("hf://me/repo/other.onnx")


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("hf://me/repo", "hf://owner/repo/path"),
        ("hf://me/repo/onnx/", "hf://owner/repo/path"),
        ("hf://me/repo/../x.onnx", "hf://owner/repo/path"),
        ("hf://me/a b/model.onnx", "not a valid name"),
        ("hf://me/other/model.onnx", "repository does not exist"),
        ("hf://me/repo@v2/onnx/model.onnx", "no revision 'v2'"),
        ("hf://me/repo/model.onnx", "no file 'model.onnx'"),
        ("hf://me/repo/blob/v1/onnx/model.onnx", "mean hf://me/repo@v1/onnx/model.onnx"),
        ("hf://me/repo@..%2Fx/model.onnx", "hf://owner/repo/path"),
        ("hf://models/me/repo", "hf://owner/repo/path"),
        ("hf://model/me/repo/model.onnx", "write hf://models/me/repo/model.onnx"),
        ("hf://buckets/me/repo/model.onnx", "in a bucket"),
        ("hf://datasets/me/other/model.onnx", "hf://datasets/me/other/model.onnx: the repository does not"),
    ],
)
async def test_a_wrong_address(url, says):
    with pytest.raises(aionn.BadDataError, match=says):
        await aionn.load(url)


@pytest.mark.parametrize(
    ("address", "repo", "revision"),
    [
        ("models/me/repo", "me/repo", "main"),
        ("models/me/repo@v1", "me/repo", "v1"),
        ("datasets/me/repo", "datasets/me/repo", "main"),
        ("spaces/me/repo@v1", "spaces/me/repo", "v1"),
        ("kernels/me/repo", "kernels/me/repo", "main"),
        ("me/repo@refs/pr/3", "me/repo", "refs%2Fpr%2F3"),
        ("datasets/me/repo@refs/convert/parquet", "datasets/me/repo", "refs%2Fconvert%2Fparquet"),
        ("me/repo@feature%2Fx", "me/repo", "feature%2Fx"),
    ],
)
async def test_each_form_of_address_reaches_its_repository(engine, hub, address, repo, revision):
    model = await engine.load(f"hf://{address}/onnx/model.onnx")
    assert (await model(X))["y"][2] == 2.5
    assert {path for _, path in hub.requests} == {
        f"/{repo}/resolve/{revision}/onnx/model.onnx",
        f"/{repo}/resolve/{COMMIT}/onnx/w.bin",
    }


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize(
    ("status", "headers", "code", "says"),
    [
        (400, {}, "BAD_DATA", "answered 400"),
        (401, {}, "BAD_DATA", "401.*token is missing.*HF_TOKEN"),
        (401, {"X-Error-Code": "RepoNotFound"}, "BAD_DATA", "private.*HF_TOKEN.*expired"),
        (
            401,
            {"X-Error-Message": "Invalid credentials in Authorization header"},
            "BAD_DATA",
            "wrong or expired",
        ),
        (401, {"X-Error-Code": "GatedRepo"}, "BAD_DATA", "gated"),
        (403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Under review"}, "BAD_DATA", "gated.*review"),
        (403, {"X-Error-Message": "Enable gated repositories"}, "BAD_DATA", "403.*token.*Enable gated"),
        (403, {"X-Error-Message": "Access to this resource is disabled."}, "BAD_DATA", "has disabled"),
        (403, {"X-Error-Code": "EgressLimitReached"}, "OP_FAILED", "its limit"),
        (404, {}, "BAD_DATA", "404.*no such repository, revision or file"),
        (407, {}, "OP_FAILED", "proxy wants a login"),
        (410, {}, "BAD_DATA", "removed"),
        (429, {"Retry-After": "7"}, "OP_FAILED", "429.*again in 7 s"),
        (451, {}, "BAD_DATA", "legal"),
        (500, {"X-Error-Message": "a\x1b[2Jb"}, "OP_FAILED", r"500.*again later.*says: a \[2Jb"),
        (503, {}, "OP_FAILED", "127.0.0.1 answered 503 Service Unavailable"),
        (None, {}, "OP_FAILED", "transfer failed"),
    ],
)
async def test_a_refusal_gives_its_cause(hub, capfd, method, status, headers, code, says):
    hub.refusals[method] = status, headers
    with fails(code, match=says) as caught:
        await aionn.download("hf://me/repo/onnx/model.onnx")
    assert "cannot be reached" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


async def test_a_server_that_is_no_hub(hub):
    hub.refusals["HEAD"] = 200, {}
    with fails("OP_FAILED", match="not as a hub does.*HF_ENDPOINT"):
        await aionn.download("hf://me/repo/onnx/model.onnx")


async def test_a_hub_that_does_not_listen_cannot_be_reached(hub, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        ports = f":{hub.server_port}", f":{deaf.getsockname()[1]}"
        for name in ("ENDPOINT", "HUGGINGFACE_CO_URL_TEMPLATE"):
            monkeypatch.setattr(constants, name, getattr(constants, name).replace(*ports))
        with fails("OP_FAILED", match="cannot be reached .*refused"):
            await aionn.download("hf://me/repo/onnx/model.onnx")


async def test_the_cache_serves_while_the_hub_fails(hub):
    path = await aionn.download("hf://me/repo/onnx/model.onnx")
    hub.refusals["HEAD"] = 503, {}
    assert await aionn.download("hf://me/repo/onnx/model.onnx") == path


async def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "cache").touch()
    with fails("OP_FAILED", match="cannot be written.*HF_HOME"):
        await aionn.download("hf://me/repo/onnx/model.onnx")


async def test_a_cache_behind_a_link_and_a_snapshot_by_its_path(engine, tmp_path, monkeypatch):
    (tmp_path / "disk").mkdir()
    (tmp_path / "cache").symlink_to("disk")
    url = "hf://me/repo/onnx/model.onnx"
    assert (await (await engine.load(url))(X))["y"][2] == 2.5
    path = await aionn.download(url)
    assert path.with_name("w.bin").is_symlink()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another"))
    for source in (path, onnx_ir.load(path)):
        assert (await (await engine.load(source))(X))["y"][2] == 2.5


def test_without_the_extra_the_error_names_the_command():
    script = (
        "import sys; sys.modules['huggingface_hub'] = None; import aionn.graph as g; g.fetch('hf://a/b/c')"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'aionn[hub]'" in result.stderr


async def test_a_file_that_was_absent_is_still_absent_without_a_network(monkeypatch):
    await aionn.download("hf://me/repo/onnx/w.bin")
    with fails("BAD_DATA"):
        await aionn.download("hf://me/repo/modules.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with fails("BAD_DATA", match="had no file"):
        await aionn.download("hf://me/repo/modules.json")
    with fails("OP_FAILED", match="HF_HUB_OFFLINE"):
        await aionn.download("hf://me/repo/never-asked.json")
