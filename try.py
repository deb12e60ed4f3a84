"""Try aionn from this checkout, with nothing installed but Python and pip.

usage: python3 try.py COMMAND [ARGUMENT ...]

  search [QUERY]   semantic search with MiniLM
  speak [TEXT]     speech to a WAV file with a Piper voice
  aionn ...        the aionn command
  test ...         the tests; arguments go to pytest
  zoo              export models with PyTorch and others, and show which batch and pad
  lint             ruff, mypy and the import layers

Each command first installs what it needs into .venv, beside this file.
"""

# This file keeps to old syntax, so that an old Python gets as far as the version check.
import hashlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
OLDEST_PYTHON = (3, 11)
STAMP = VENV / "aionn-installed-v1"

# Each command's extras, and its arguments to the environment's Python.
COMMANDS = {
    "search": (["text"], [ROOT / "examples" / "semantic_search.py"]),
    "speak": (["examples"], [ROOT / "examples" / "speak.py"]),
    "aionn": (["grpc", "text"], ["-m", "aionn"]),
    "test": (["test"], ["-m", "pytest"]),
    "zoo": (["test"], ["-m", "tests.zoo"]),
}
LINTERS = [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]]


def succeeds(*command):
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except OSError:
        return False


def create_environment():
    print(f"Creating {VENV}", file=sys.stderr)
    # Debian ships ensurepip apart from Python. Without it, `pip_command` borrows the outer pip.
    venv.create(VENV, clear=True, symlinks=os.name != "nt")
    succeeds(PYTHON, "-m", "ensurepip")


def pip_command():
    if succeeds(PYTHON, "-m", "pip", "--version"):
        return [PYTHON, "-m", "pip"]
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "--python", PYTHON]
    sys.exit("error: this Python has no pip. On Debian or Ubuntu: sudo apt install python3-pip")


def install(extras):
    """Bring .venv up to date with pyproject.toml, unless the stamp says that it is."""
    if not succeeds(PYTHON, "-c", f"import sys; sys.exit(sys.version_info < {OLDEST_PYTHON})"):
        create_environment()
    # The path counts too, because an editable install points at it.
    digest = hashlib.sha256(os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = STAMP.read_text().split() if STAMP.exists() else []
    installed = set(stamp[1:]) if stamp[:1] == [digest] else set()
    if installed.issuperset(extras):
        return
    requirement = f".[{','.join(extras)}]"
    print(f"Installing {requirement} into {VENV}; the first time takes a minute or two", file=sys.stderr)
    # pip's messages go to stderr, since the command's own output may be piped.
    command = [*pip_command(), "install", "--quiet", "--editable", requirement]
    if subprocess.call(command, cwd=ROOT, stdout=sys.stderr) != 0:
        sys.exit(f"error: pip could not install {requirement}; its reason is above")
    STAMP.write_text(" ".join([digest, *sorted(installed.union(extras))]))


def run(command, cwd=None):
    with subprocess.Popen(command, cwd=cwd) as child:
        # Ctrl-C reaches the child as well, which decides how to end.
        previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
        status = child.wait()
    signal.signal(signal.SIGINT, previous)
    return 128 - status if status < 0 else status


def lint():
    # mypy reads the types of optional dependencies, so it needs them installed.
    install(["lint", "test"])
    return max(run([shutil.which(tool, path=PYTHON.parent), *options], ROOT) for tool, *options in LINTERS)


def main(name="--help", *arguments):
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(
            f"error: aionn needs Python 3.11 or later, and this is {sys.version.split()[0]}. "
            "Run this file with a newer one, such as python3.12."
        )
    if name in ("-h", "--help"):
        print(__doc__)
        return 0
    if name == "lint":
        return lint()
    if name not in COMMANDS:
        sys.exit(f"error: there is no command {name!r}\n\n{__doc__}")
    extras, command = COMMANDS[name]
    install(extras)
    if name == "test":  # Hundreds of tests start a Python, which may not be allowed to cache bytecode itself.
        succeeds(PYTHON, "-m", "compileall", "-q", ROOT / "aionn", ROOT / "tests")
    return run([PYTHON, *command, *arguments], ROOT if name in ("test", "zoo") else None)


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        sys.exit(f"error: {error}")
