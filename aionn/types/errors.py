"""The exception for each kind of failure."""

from __future__ import annotations

import copy
import errno
import re
from collections.abc import Mapping
from typing import ClassVar, Self

from aionn.types.codes import ResultCode
from aionn.types.report import Report


class AionnError(Exception):
    """Base of all errors. `report` is set when an execution failed, and is None otherwise."""

    code: ResultCode = ResultCode.OP_FAILED
    report: Report | None = None

    def _again(self) -> Self:
        """The same failure as a new exception, for another call to hang its own report on."""
        twin = copy.copy(self)
        twin.report = None
        if hasattr(self, "__notes__"):
            twin.__notes__ = self.__notes__.copy()
        twin.__cause__ = self.__cause__
        return twin


class BadDataError(AionnError, ValueError):
    """The caller's model, input, buffer or argument is wrong."""

    code = ResultCode.BAD_DATA


class BadStateError(AionnError, RuntimeError):
    """The right call at the wrong time."""

    code = ResultCode.BAD_STATE


class OpFailedError(AionnError, RuntimeError):
    """A device or a dependency failed."""

    code = ResultCode.OP_FAILED


class OutputInsufficientSizeError(AionnError, ValueError):
    """A buffer is too small. `shapes` maps output names to the shapes needed, where they are known."""

    code = ResultCode.OUTPUT_INSUFFICIENT_SIZE

    def __init__(self, message: str, shapes: Mapping[str, tuple[int, ...] | None] | None = None) -> None:
        super().__init__(message)
        self.shapes = dict(shapes or {})


class OutOfMemoryError(AionnError, MemoryError):
    """An allocation failed."""

    code = ResultCode.OUT_OF_MEMORY


class UnmappableError(AionnError, RuntimeError):
    """Memory cannot be mapped by the host."""

    code = ResultCode.UNMAPPABLE


class UnavailableDeviceError(AionnError, RuntimeError):
    """A named device is absent or cannot start."""

    code = ResultCode.UNAVAILABLE_DEVICE


class DeadObjectError(AionnError, RuntimeError):
    """A device's process or machine died."""

    code = ResultCode.DEAD_OBJECT


class WorkCancelledError(AionnError, RuntimeError):
    """The work was stopped by `Event.cancel` or by closing its model or engine."""

    code = ResultCode.CANCELLED


class _TransientOrPersistent(AionnError):
    _transient: ClassVar[ResultCode]
    _persistent: ClassVar[ResultCode]

    def __init__(self, message: str, *, persistent: bool = False) -> None:
        super().__init__(message)
        self.code = self._persistent if persistent else self._transient

    @property
    def persistent(self) -> bool:
        """Whether the same request would fail on an idle engine too."""
        return self.code is self._persistent


class MissedDeadlineError(_TransientOrPersistent, TimeoutError):
    """The call ran out of time."""

    _transient = ResultCode.MISSED_DEADLINE_TRANSIENT
    _persistent = ResultCode.MISSED_DEADLINE_PERSISTENT


class ResourceExhaustedError(_TransientOrPersistent, RuntimeError):
    """A queue is full, the process lacks descriptors, threads or disk, or the request can never fit."""

    _transient = ResultCode.RESOURCE_EXHAUSTED_TRANSIENT
    _persistent = ResultCode.RESOURCE_EXHAUSTED_PERSISTENT


_ONE_CODE = (
    BadDataError,
    BadStateError,
    OpFailedError,
    OutputInsufficientSizeError,
    OutOfMemoryError,
    UnmappableError,
    UnavailableDeviceError,
    DeadObjectError,
    WorkCancelledError,
)


def error_for(code: ResultCode, message: str) -> AionnError:
    """Make the exception that stands for `code`."""
    for kind in _ONE_CODE:
        if kind.code is code:
            return kind(message)
    for graded in (MissedDeadlineError, ResourceExhaustedError):
        if code in (graded._transient, graded._persistent):
            return graded(message, persistent=code is graded._persistent)
    raise BadDataError(f"{code} is not a failure, so it has no exception")


# By the system's own words, because runtimes and the import system pass on only those.
_SHORTAGES = {
    "file descriptors. Close some, or raise `ulimit -n`": re.compile(
        r"Too many open files|system error number 2[34]\b"
    ),
    "threads. Raise the limit on processes (`ulimit -u`), or on memory for their stacks": re.compile(
        r"can't start new thread|pthread_create|Resource temporarily unavailable"
    ),
    "disk space. Free some, or set TMPDIR to a writable folder": re.compile(
        r"No space left on device|Disk quota exceeded|File too large|No usable temporary directory"
    ),
}


def as_shortage(error: BaseException, doing: str) -> AionnError | None:
    """The error to raise if `error` comes from a lack of resources, which is no model's or device's fault."""
    text = (error.strerror or "") if isinstance(error, OSError) else str(error)
    shortage: AionnError
    if lacking := next((name for name, words in _SHORTAGES.items() if words.search(text)), None):
        shortage = ResourceExhaustedError(f"{doing} failed, because the process is out of {lacking}.")
    elif isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        shortage = OutOfMemoryError(f"{doing} failed: {type(error).__name__}: {error}")
    else:
        return None
    shortage.__cause__ = error
    return shortage


def as_aionn_error(error: BaseException, doing: str) -> AionnError:
    """Return our own errors as they are, and wrap any other as the `__cause__` of one."""
    if isinstance(error, AionnError):
        return error
    wrapped = as_shortage(error, doing) or OpFailedError(f"{doing} failed: {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped


def over_memory_limit(cause: str, limit: int) -> ResourceExhaustedError:
    return ResourceExhaustedError(
        f"the call does not fit the engine's memory_limit of {limit:,} bytes: {cause}. "
        "Use smaller inputs, or raise the limit.",
        persistent=True,
    )
