"""Log events: through structlog where the application has set it up, else through `logging`."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

_stdlib = logging.getLogger("aionn")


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


def wants_debug() -> bool:
    global _known
    if "structlog" not in sys.modules or (structlog := _configured_structlog()) is None:
        return _stdlib.isEnabledFor(logging.DEBUG)
    known, config = _known, structlog.get_config()
    if known is None or known.config != config:
        known = _known = _Structlog(structlog, config)
    return known.is_enabled_for(logging.DEBUG)


def emit(level: int, event: str, context: contextvars.Context | None = None, /, **fields: Any) -> None:
    """Log `event` inside `context`, the caller's, whichever thread this is."""
    if context is not None:
        # A copy, because two threads cannot be inside one context at a time.
        context.copy().run(emit, level, event, **fields)
        return
    # A processor that raises must not fail a call, nor the worker that logs for it.
    with contextlib.suppress(Exception):
        bound = getattr(sys.modules.get("structlog.contextvars"), "get_contextvars", dict)
        fields = {**bound(), **fields}
        # Unconfigured, structlog would print every level to stdout.
        if (structlog := _configured_structlog()) is not None:
            # By its name, as not every wrapper has `log`.
            getattr(structlog.get_logger("aionn"), logging.getLevelName(level).lower())(event, **fields)
        elif _stdlib.isEnabledFor(level):
            _stdlib.log(level, "%s %s", event, " ".join(f"{key}={value!r}" for key, value in fields.items()))
