"""hf:// addresses, against a stand-in for the hub on the loopback interface."""

import hashlib
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from huggingface_hub import constants

import aionn
from tests.graph.samples import X, adder, save_external

COMMIT = "c0" * 20


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.command, self.path))
        owner, repo, _, revision, name = self.path.lstrip("/").split("/", 4)
        file = self.server.folder / name
        problem = (
            ((owner, repo) != ("me", "repo") and "RepoNotFound")
            or (revision not in ("main", "v1", COMMIT) and "RevisionNotFound")
            or (not file.exists() and "EntryNotFound")
        )
        content = b"" if problem else file.read_bytes()
        self.send_response(404 if problem else 200)
        if problem:
            self.send_header("X-Error-Code", problem)
        else:
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-HF-Warning", "Log in for faster downloads")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests = tmp_path / "repo", []
        save_external(adder(400_000), server.folder / "onnx")
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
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
    with pytest.raises(aionn.OpFailedError, match="cannot be reached"):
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
    ],
)
async def test_a_wrong_address(url, says):
    with pytest.raises(aionn.BadDataError, match=says):
        await aionn.load(url)


def test_without_the_extra_the_error_names_the_command():
    script = (
        "import sys; sys.modules['huggingface_hub'] = None; import aionn.graph as g; g.fetch('hf://a/b/c')"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'aionn[hub]'" in result.stderr
