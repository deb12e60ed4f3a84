"""Why a request fails. Every protocol takes its own codes from the HTTP status."""

from __future__ import annotations

import logging

from aionn import AionnError, ResourceExhaustedError, ResultCode, WorkCancelledError
from aionn.telemetry import log

_STATUSES = {
    ResultCode.BAD_DATA: 400,
    ResultCode.RESOURCE_EXHAUSTED_PERSISTENT: 413,
    ResultCode.RESOURCE_EXHAUSTED_TRANSIENT: 429,
    ResultCode.BAD_STATE: 503,
    ResultCode.CANCELLED: 503,
    ResultCode.OUT_OF_MEMORY: 503,
    ResultCode.UNAVAILABLE_DEVICE: 503,
    ResultCode.MISSED_DEADLINE_TRANSIENT: 504,
    ResultCode.MISSED_DEADLINE_PERSISTENT: 504,
}
_LONGEST_MESSAGE = 2000


class RequestError(Exception):
    """A refusal that no result code stands for."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class ClientGoneError(WorkCancelledError):
    def __init__(self, message: str = "the client disconnected") -> None:
        super().__init__(message)


def too_large(message: str) -> ResourceExhaustedError:
    return ResourceExhaustedError(message, persistent=True)


def http_status(error: BaseException) -> int:
    """The status that fits an aionn error. Any other exception is a 500."""
    if isinstance(error, RequestError):
        return error.status
    if isinstance(error, ClientGoneError):
        return 499
    # DEAD_OBJECT is a 500 too: the request may be what killed the device, so it invites no retry.
    return _STATUSES.get(error.code, 500) if isinstance(error, AionnError) else 500


def message_of(error: BaseException) -> str:
    """What a client may read. A message may quote text that has no UTF-8 form."""
    text = str(error) if isinstance(error, AionnError | RequestError) else "internal server error"
    return text[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()


def report(error: Exception, request: str) -> tuple[int, str]:
    """The status and message for a request that has failed. A fault of the server's is logged."""
    if isinstance(error, MemoryError) and not isinstance(error, AionnError):
        error = RequestError(503, "the server is out of memory. Try again later.")
    if not isinstance(error, AionnError | RequestError):
        log.internal_error(error)
    elif http_status(error) == 500:
        log.emit(logging.ERROR, "serve.failed", request=request, reason=str(error))
    # The traceback's frames hold the request's data, and are in a cycle with the error.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return http_status(error), message_of(error)


def quoted(value: object) -> str:
    """A value from a request, short and with its control characters escaped."""
    text = repr(value[:81] if isinstance(value, str | list) else value)
    return text if len(text) <= 80 else f"{text[:77]}..."
