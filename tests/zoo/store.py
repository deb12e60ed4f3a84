"""Where the zoo's models and its exporters' environments are kept between runs, and how they are made."""

import hashlib
import os
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.zoo import catalogue

_HERE = Path(__file__).parent
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "aionn-zoo", "v1")
_TODAY = (
    "torch==2.13.0",
    "transformers~=5.27.0",
    "onnxscript~=0.7.2",
    "onnxruntime-genai~=0.18.0",
    "scikit-learn~=1.9.0",
    "skl2onnx~=1.20.0",
    "onnxmltools~=1.16.0",
    "lightgbm~=4.7.0",
    "xgboost-cpu~=3.2.0" if sys.platform != "darwin" else "xgboost~=3.2.0",
    "pandas",
)
# pip's arguments for the exporters that cannot share that environment.
_OPTIMUM = ("torch==2.13.0", "optimum-onnx[onnxruntime]~=0.1.0")  # It needs transformers 4.
_REQUIREMENTS = {
    **dict.fromkeys([catalogue.OPTIMUM, catalogue.OPTIMUM_CLI, catalogue.OPTIMUM_SCORES], _OPTIMUM),
    catalogue.SILERO_5: ("--no-deps", "silero-vad==5.1.2"),
    catalogue.SILERO_6: ("--no-deps", "silero-vad==6.3"),
}
# Others' clients and reference implementations, which pin what the project's own environment cannot have.
CLIENTS = ("kserve~=0.21.0", "langchain-openai~=1.8", "schemathesis~=4.32")
REFERENCE = ("torch==2.13.0", "sentence-transformers~=6.3")
_QUIET = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
# An exporter takes a gigabyte or so.
_MOST_PROCESSES = 4


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


_SCRIPTS = [path.read_bytes() for path in sorted((_HERE / "exporters").glob("*.py"))]
_MODELS = _CACHE / f"models-{_digest(_TODAY, _REQUIREMENTS, _SCRIPTS)}"


def path_of(entry):
    return _MODELS / entry.name / "model.onnx"


def exported(entry):
    """The model's file, for a test. That is skipped if the zoo has not been made."""
    if not path_of(entry).parent.exists():
        pytest.skip("needs the exporters: run `python3 try.py zoo` once")
    return path_of(entry)


def built(entry):
    """The model's file, as a string. It is exported now if it has not been."""
    build([entry])
    return str(path_of(entry))


def build(entries):
    """Export those that are missing."""
    missing = {}
    for entry in entries:
        if not path_of(entry).parent.exists():
            missing.setdefault(_REQUIREMENTS.get(entry.exporter, _TODAY), []).append(entry.name)
    if not missing:
        return
    _MODELS.mkdir(parents=True, exist_ok=True)
    print(f"Exporting {sum(map(len, missing.values()))} models to {_MODELS}", file=sys.stderr)
    processes = min(os.cpu_count() or 1, _MOST_PROCESSES)
    with ThreadPoolExecutor(processes) as pool:
        pythons = list(pool.map(environment, missing))
        commands = [
            [python, "-m", "tests.zoo.exporters", _MODELS, *names[start::processes]]
            for python, names in zip(pythons, missing.values(), strict=True)
            for start in range(min(processes, len(names)))
        ]
        list(pool.map(_run, commands))


def environment_of(entry):
    """The Python that has the entry's exporter."""
    return environment(_REQUIREMENTS.get(entry.exporter, _TODAY))


def installed(requirements):
    """The Python of that environment, for a test. That is skipped if the zoo has not been made."""
    if not (_folder_of(requirements) / "installed").exists():
        pytest.skip("needs an environment of its own: run `python3 try.py zoo` once")
    return environment(requirements)


def _folder_of(requirements):
    return _CACHE / f"environment-{_digest(requirements, sys.version_info[:2])}"


def environment(requirements):
    folder = _folder_of(requirements)
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not (stamp := folder / "installed").exists():
        print(f"Installing {' '.join(requirements)}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=os.name != "nt")
        _run([sys.executable, "-m", "pip", "--python", python, "install", *requirements])
        stamp.touch()
    return python


def _run(command):
    """The exporters warn at length, so their output is shown only if they fail."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    result = subprocess.run(command, cwd=_HERE.parents[1], env=os.environ | _QUIET, **options)
    if result.returncode:
        raise RuntimeError(f"{result.stdout[-5000:]}\n{' '.join(map(str, command[:4]))} failed, as above")
