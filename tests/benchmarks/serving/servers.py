"""The servers: their environments, the settings that are tried, and their processes."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

HOST = "127.0.0.1"
_PEERS = Path(__file__).parent / "peers"
_CORES = psutil.cpu_count()
_START_SECONDS = 90
_REQUIREMENTS = {
    "fastapi": ["fastapi", "uvicorn[standard]"],
    "litserve": ["litserve"],
    "mosec": ["mosec"],
    "mlserver": ["mlserver==1.7.*", "uvloop==0.21.*", "httptools"],
}


@dataclass(frozen=True)
class Tuning:
    workers: int = 1
    threads: int = _CORES
    batch: int = 1
    wait_ms: int = 0

    def __str__(self):
        batching = f", batches of {self.batch} within {self.wait_ms} ms" if self.batch > 1 else ""
        return f"{self.workers} x {self.threads} threads{batching}"


_BATCHED = [Tuning(), Tuning(batch=32, wait_ms=2), Tuning(_CORES, 1, 16, 2)]
# A peer's figure is that of its best tuning. aionn's first is its defaults.
TUNINGS = {
    "aionn": ["", f"--workers {_CORES}"],
    "fastapi": [Tuning(), Tuning(threads=1), Tuning(_CORES, 1)],
    "litserve": _BATCHED,
    "mosec": [*_BATCHED, Tuning(_CORES, 1), Tuning(_CORES, 1, 4, 1), Tuning(1, 1, 64, 1)],
    "mlserver": _BATCHED,
}


def environment(name, folder):
    """The Python of a peer's own environment, which is made on first use."""
    root, packages = folder / name, ["onnxruntime", "orjson", *_REQUIREMENTS[name]]
    python, stamp = root / "bin" / "python", root / "installed-v1"
    if not stamp.exists() or stamp.read_text() != " ".join(packages):
        print(f"Installing {name} into {root}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", root], check=True)
        if uv := shutil.which("uv", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"):
            install = [uv, "pip", "install", "--compile-bytecode", "--python", python]
        else:
            install = [sys.executable, "-m", "pip", "--python", python, "install"]
        subprocess.run([*install, "--quiet", *packages], check=True)
        stamp.write_text(" ".join(packages))
    return python


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    port: int
    path: str
    bodies: list

    def ask(self, index=0):
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=30)) as connection:
            connection.request("POST", self.path, self.bodies[index], {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(f"status {response.status}: {response.read()[:300]}")
            return json.loads(response.read())

    @contextlib.contextmanager
    def turn(self):
        """Between its turns it is stopped, since some servers poll."""
        os.killpg(self.process.pid, signal.SIGCONT)
        yield
        os.killpg(self.process.pid, signal.SIGSTOP)

    def check_loopback(self):
        for process in [self.process, *self.process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                for connection in process.net_connections():
                    if not connection.laddr.ip.endswith(HOST):
                        raise RuntimeError(f"a server has a socket beyond loopback: {connection}")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def running(name, tuning, work, folder):
    ports, v2 = free_ports(3), name in ("aionn", "mlserver")
    variables = {"OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1", "ORT_DISABLE_TELEMETRY": "1"}
    if name == "aionn":
        command = [
            sys.executable,
            "-m",
            "aionn",
            "serve",
            f"m={work.path}",
            "--port",
            str(ports[0]),
            *tuning.split(),
        ]
    else:
        command = [environment(name, folder), _PEERS / f"with_{name}.py"]
        variables["BENCHMARK_SETTINGS"] = json.dumps(
            asdict(tuning) | {"model": str(work.path), "ports": ports}
        )
    bodies = [json.dumps(work.request(each, v2=v2)) for each in work.inputs]
    path = "/v2/models/m/infer" if v2 else "/infer"
    with started(command, variables, folder / f"{name}.log", ports[0], path, bodies) as server:
        work.check(server.ask())
        yield server


@contextlib.contextmanager
def started(command, variables, log_path, port, path, bodies):
    with tempfile.TemporaryDirectory() as scratch, log_path.open("w") as log:
        variables = os.environ | variables | {"TMPDIR": scratch}
        variables.pop("AIONN_TOKEN", None)
        process = psutil.Popen(command, cwd=scratch, env=variables, stdout=log, stderr=log, process_group=0)
        try:
            server = Server(process, port, path, bodies)
            _first_answer(server, log_path)
            server.check_loopback()
            yield server
            server.check_loopback()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _first_answer(server, log):
    deadline = time.monotonic() + _START_SECONDS
    while True:
        try:
            return server.ask()
        except OSError as error:
            if server.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start:\n{log.read_text()[-3000:]}") from error
        server.check_loopback()
        time.sleep(0.1)
