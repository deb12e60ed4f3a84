"""Running a program where Ray cannot reach beyond this machine.

With its defaults a Ray head queries cloud metadata addresses, and finds its own address by way of a public
DNS server. So Ray and its drivers run only in a network namespace that has nothing but loopback.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

_ROOT = Path(__file__).parents[3]
_SWITCHES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Ray asks no cloud for metadata if this is in the home folder.
_BOOTSTRAP_CONFIG = "ray_bootstrap_config.yaml"
_RESOLVER = "nameserver 127.0.0.1\n"


class NoNamespace(Exception):
    """This machine or this user may not make one."""


def run_sealed(command, *, timeout=None, **options):
    """`subprocess.run` in a new namespace, which ends together with all that was started in it."""
    with _namespace() as name, tempfile.TemporaryDirectory(prefix="ray-") as home:
        Path(home, _BOOTSTRAP_CONFIG).write_text("{}\n")
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
        environment = inherited | _SWITCHES | {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": str(_ROOT)}
        sealed = [_ip_program(), "netns", "exec", name, *map(str, command)]
        try:
            return subprocess.run(sealed, env=environment, cwd=_ROOT, timeout=timeout, **options)
        finally:
            _end_processes(name)


def is_sealed():
    """Whether this process was started by `run_sealed`."""
    return (
        all(os.environ.get(key) == value for key, value in _SWITCHES.items())
        and (Path.home() / _BOOTSTRAP_CONFIG).exists()
        and [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]
        and Path("/etc/resolv.conf").read_text() == _RESOLVER
    )


@contextlib.contextmanager
def _namespace():
    name = f"aionn-{secrets.token_hex(4)}"
    settings = Path("/etc/netns", name)
    with contextlib.ExitStack() as undo:
        try:
            _ip("netns", "add", name)
            undo.callback(_ip, "netns", "delete", name)
            _ip("-netns", name, "link", "set", "lo", "up")
            settings.mkdir(parents=True)
            undo.callback(shutil.rmtree, settings)
            (settings / "resolv.conf").write_text(_RESOLVER)
            _ip("netns", "exec", name, "true")
        except (OSError, subprocess.CalledProcessError) as error:
            why = getattr(error, "stderr", None) or str(error)
            raise NoNamespace(f"needs Linux, iproute2 and root for a network namespace: {why}") from error
        yield name


def _end_processes(name):
    while pids := _ip("netns", "pids", name).split():
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        time.sleep(0.05)


def _ip(*arguments):
    return subprocess.run([_ip_program(), *arguments], check=True, capture_output=True, text=True).stdout


def _ip_program():
    return shutil.which("ip") or "/usr/sbin/ip"
