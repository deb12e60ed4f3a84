"""ONNX Runtime, imported with its telemetry off, and the meaning of its errors."""

from __future__ import annotations

import os
import re

from aionn.types.errors import AionnError, BadDataError, OpFailedError, OutOfMemoryError, as_shortage

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_REPAIR = (
    "If another build of it, such as onnxruntime-gpu, was installed or removed here, they have overwritten "
    "each other's files. Repair it with: pip uninstall -y onnxruntime onnxruntime-gpu, then: pip install "
    "onnxruntime"
)

try:
    import onnxruntime as ort

    # For an application that imported it before us. A half-removed package imports, but is empty.
    ort.disable_telemetry_events()
except (ImportError, AttributeError) as broken:
    raise ImportError(f"ONNX Runtime cannot be imported: {broken}. {_REPAIR}", name="onnxruntime") from broken

__all__ = [
    "QUIET",
    "is_out_of_memory",
    "load_error",
    "ort",
    "reason",
    "run_error",
    "run_options",
    "small_session_options",
]

# Failures reach the caller as exceptions, so the runtime need not print them too.
QUIET = 4

_OUT_OF_MEMORY = re.compile(r"Failed to allocate|bad_alloc|bad allocation|Available memory of")
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:|Non-zero status code returned "
)
_SOURCE_LOCATION = re.compile(r"\S+\.(?:cc|cpp|h):\d+ (?:[^\n]*?\)(?: const)?(?: \[with [^\]]*\])? )?")


def run_options() -> ort.RunOptions:
    options = ort.RunOptions()
    options.log_severity_level = QUIET
    return options


def small_session_options() -> ort.SessionOptions:
    """With no threads and no arena, a session holds almost nothing and survives a fork."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.log_severity_level = QUIET
    return options


def reason(error: Exception) -> str:
    return " ".join(_SOURCE_LOCATION.sub("", _NOISE.sub("", str(error))).split())


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)) is not None


def run_error(error: Exception) -> AionnError:
    """Its exception classes do not tell bad input from a fault, so this reads the message too."""
    if is_out_of_memory(error):
        return OutOfMemoryError(f"ONNX Runtime ran out of memory: {reason(error)}")
    kind = type(error).__name__
    refused_by_a_node = kind in ("Fail", "RuntimeException") and "terminate flag" not in str(error)
    if kind == "InvalidArgument" or refused_by_a_node:
        return BadDataError(f"the model refused its inputs: {reason(error)}")
    return OpFailedError(f"ONNX Runtime failed: {reason(error)}")


def load_error(error: Exception, model: str) -> AionnError:
    if is_out_of_memory(error):
        return OutOfMemoryError(f"ONNX Runtime ran out of memory while loading {model}: {reason(error)}")
    if shortage := as_shortage(error, f"loading {model}"):
        return shortage
    if locale := re.search(r"construct locale with name:([\w.@-]+)", str(error)):
        return BadDataError(
            f"{model} normalises text with the locale {locale[1]}, which this machine lacks. "
            f"Install it (on Debian: the `locales` package, then `locale-gen {locale[1]}`)."
        )
    return BadDataError(f"ONNX Runtime cannot load {model}: {reason(error)}")
