"""Log events: through structlog where the application has set it up, else through `logging`."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
import sys
import traceback
from collections.abc import Callable
from typing import Any

from aionn.telemetry import outbox
from aionn.types.errors import AionnError, as_aionn_error

_stdlib = logging.getLogger("aionn")
trace_id: contextvars.ContextVar[str] = contextvars.ContextVar("trace_id")
"""That of the request which a server is working on. Events carry it."""


class _Structlog:
    """The level check of the application's logger, which is slow to look up anew for each call."""

    def __init__(self, structlog: Any, config: dict[str, Any]) -> None:
        self.config = config
        self.is_enabled_for: Callable[[int], bool] = lambda _level: True
        # Not every wrapper has a level, and one that has may wrap a logger that has none.
        with contextlib.suppress(Exception):
            check = functools.partial(
                config["wrapper_class"].is_enabled_for, structlog.get_logger("aionn").bind()
            )
            check(logging.DEBUG)
            self.is_enabled_for = check


_known: _Structlog | None = None


def _configured_structlog() -> Any:
    """An application that has not imported it has not configured it, and is spared its 6 MB."""
    structlog: Any = sys.modules.get("structlog")
    # Another thread may be importing it right now.
    return structlog if hasattr(structlog, "is_configured") and structlog.is_configured() else None


def is_enabled(level: int) -> bool:
    global _known
    if "structlog" not in sys.modules or (structlog := _configured_structlog()) is None:
        return _stdlib.isEnabledFor(level)
    known, config = _known, structlog.get_config()
    if known is None or known.config != config:
        known = _known = _Structlog(structlog, config)
    return known.is_enabled_for(level)


def emit(level: int, event: str, context: contextvars.Context | None = None, /, **fields: Any) -> bool:
    """Log `event` inside `context`, the caller's, whichever thread this is. False if its level is off."""
    if not is_enabled(level):
        return False
    # A copy, because two threads cannot be inside one context at a time.
    inside = contextvars.copy_context() if context is None else context.copy()
    outbox.send(functools.partial(inside.run, _write, level, event, fields))
    return True


def internal_error(fault: BaseException, context: contextvars.Context | None = None) -> AionnError:
    """Log an exception that aionn's own code did not expect, and give the error for the calls concerned."""
    trace = "".join(traceback.format_exception(fault))
    emit(logging.ERROR, "internal.error", context, error=repr(fault), traceback=trace)
    return as_aionn_error(fault.with_traceback(None), "the engine")


def as_internal_error(fault: BaseException, context: contextvars.Context | None = None) -> AionnError:
    return fault if isinstance(fault, AionnError) else internal_error(fault, context)


def _write(level: int, event: str, fields: dict[str, Any]) -> None:
    bound = getattr(sys.modules.get("structlog.contextvars"), "get_contextvars", dict)
    fields = {**bound(), **fields}
    if (trace := trace_id.get(None)) is not None:
        fields = {"trace_id": trace, **fields}
    # Unconfigured, structlog would print every level to stdout.
    if (structlog := _configured_structlog()) is not None:
        # By its name, as not every wrapper has `log`.
        getattr(structlog.get_logger("aionn"), logging.getLevelName(level).lower())(event, **fields)
    else:
        _stdlib.log(level, "%s %s", event, " ".join(f"{key}={value!r}" for key, value in fields.items()))
