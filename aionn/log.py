"""Log events: through structlog where the application has set it up, else through `logging`."""

from __future__ import annotations

import contextlib
import contextvars
import logging
from typing import Any

import structlog

_stdlib = logging.getLogger("aionn")


def wants_debug() -> bool:
    return structlog.is_configured() or _stdlib.isEnabledFor(logging.DEBUG)


def emit(level: int, event: str, context: contextvars.Context | None = None, /, **fields: Any) -> None:
    """Log `event` inside `context`, the caller's, whichever thread this is."""
    if context is not None:
        # A copy, because two threads cannot be inside one context at a time.
        context.copy().run(emit, level, event, **fields)
        return
    # A processor that raises must not fail a call, nor the worker that logs for it.
    with contextlib.suppress(Exception):
        fields = {**structlog.contextvars.get_contextvars(), **fields}
        # Unconfigured, structlog would print every level to stdout.
        if structlog.is_configured():
            structlog.get_logger("aionn").log(level, event, **fields)
        elif _stdlib.isEnabledFor(level):
            _stdlib.log(level, "%s %s", event, " ".join(f"{key}={value!r}" for key, value in fields.items()))
