"""Errors as HTTP statuses and responses."""

from __future__ import annotations

import json

from starlette.responses import Response

from aionn import AionnError, ResultCode, WorkCancelledError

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
_RETRY = {"retry-after": "1"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: _RETRY, 503: _RETRY}
_LONGEST_MESSAGE = 2000


class HttpError(Exception):
    """A refusal that no result code stands for."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class ClientGoneError(WorkCancelledError):
    def __init__(self, message: str = "the client disconnected") -> None:
        super().__init__(message)


def http_status(error: BaseException) -> int:
    """The status that fits an aionn error. Any other exception is a 500."""
    if isinstance(error, HttpError):
        return error.status
    if isinstance(error, ClientGoneError):
        return 499
    # DEAD_OBJECT is a 500 too: the request may be what killed the device, so it invites no retry.
    return _STATUSES.get(error.code, 500) if isinstance(error, AionnError) else 500


async def error_response(request: object, error: Exception) -> Response:
    """An exception handler for Starlette and FastAPI: `{"error": "..."}`, with the status that fits."""
    status = http_status(error)
    message = str(error) if isinstance(error, AionnError | HttpError) else "internal server error"
    # As ASCII, because a message may quote text that has no UTF-8 form.
    body = json.dumps({"error": message[:_LONGEST_MESSAGE]})
    return Response(body, status, _HEADERS.get(status), "application/json")


def quoted(value: object) -> str:
    """A value from a request, short and with its control characters escaped."""
    text = repr(value[:81] if isinstance(value, str | list) else value)
    return text if len(text) <= 80 else f"{text[:77]}..."
