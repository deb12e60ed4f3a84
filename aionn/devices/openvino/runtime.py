"""OpenVINO, imported without its telemetry; the meaning of its errors; and its limits after a fork."""

from __future__ import annotations

import contextlib
import importlib
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any

from aionn.concurrency import process
from aionn.types.errors import (
    AionnError,
    BadDataError,
    OpFailedError,
    OutOfMemoryError,
    UnavailableDeviceError,
)

_TELEMETRY = "openvino_telemetry"
_OUT_OF_MEMORY = re.compile(r"Failed to allocate|bad_alloc|bad allocation|CL_OUT_OF_|ALLOCATION_FAILURE")
# Only what is surely the caller's fault, because that never falls back.
_MISFIT = re.compile(
    r"Eltwise shape infer input shapes dim index|Incompatible MatMul matrix dimension"
    r"|conflicts with the reshape pattern|Argument shapes are inconsistent"
)
_NOISE = re.compile(r"Exception from \S+:\d+:|Check '.*?' failed at \S+:\d+:")
_LONGEST_REASON = 500


class _Runtime:
    """All of OpenVINO in this process: its threads are shared, so a fork concerns it as a whole."""

    def __init__(self) -> None:
        self._importing = threading.Lock()
        self._module: Any = None
        self._forked = False

    def module(self) -> Any:
        if self._forked:
            raise UnavailableDeviceError(
                "OpenVINO was in use before this process forked, and its threads do not survive a fork. "
                "Use the device 'isolated:openvino', or start processes with the 'spawn' method."
            )
        with self._importing:
            if self._module is None:
                process.watch(self)
                with process.native_call():
                    self._module = _import_without_telemetry()
        return self._module

    def after_fork(self) -> None:
        self._forked = "openvino" in sys.modules

    def before_exit(self) -> None:
        pass


runtime = _Runtime()


class NeverFreedInChild:
    """For `process.watch`, which keeps a forked child from freeing it."""

    def after_fork(self) -> None:
        pass

    def before_exit(self) -> None:
        pass


def _import_without_telemetry() -> Any:
    # Importing it reports usage, unless its telemetry package seems absent: then it takes a stub for good.
    modules: dict[str, Any] = sys.modules
    hidden = {name: modules.get(name) for name in (_TELEMETRY, f"{_TELEMETRY}.backend")}
    modules.update(dict.fromkeys(hidden))
    try:
        return importlib.import_module("openvino")
    except ImportError as error:
        problem = "is not installed" if error.name == "openvino" else f"cannot be imported ({error})"
        raise UnavailableDeviceError(
            f"OpenVINO {problem}. Install it with: pip install 'aionn[openvino]'"
        ) from error
    finally:
        for name, module in hidden.items():
            if module is None:
                del modules[name]
            else:
                modules[name] = module


def reason(error: Exception) -> str:
    return " ".join(_NOISE.sub("", str(error)).split())[:_LONGEST_REASON]


@contextlib.contextmanager
def native(action: str, *, may_blame_inputs: bool = False) -> Iterator[None]:
    """Around calls into OpenVINO, whose failures are all `RuntimeError`s."""
    try:
        with process.native_call():
            yield
    except AionnError:
        raise
    except Exception as error:
        # Its traceback would keep the compiled model alive for as long as the caller keeps the error.
        raise _as_error(error, action, may_blame_inputs) from error.with_traceback(None)


def _as_error(error: Exception, action: str, may_blame_inputs: bool) -> AionnError:
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return OutOfMemoryError(f"OpenVINO has too little memory to {action}: {reason(error)}")
    kind = BadDataError if may_blame_inputs and _MISFIT.search(str(error)) else OpFailedError
    return kind(f"OpenVINO cannot {action}: {reason(error)}")
