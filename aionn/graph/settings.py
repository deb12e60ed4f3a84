"""What a user asks of the runtime for one model. It travels with the graph and its pieces."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from aionn.types.errors import BadDataError

LEVEL_KEY = "graph_optimization_level"
_LEVELS = {"disable": 0, "basic": 1, "extended": 2, "layout": 3, "all": 99}


class SessionSettings(NamedTuple):
    """Configuration entries, the runtime's number for the optimisation level, and full paths.

    `memory_limit` is the engine's. It changes nothing that is compiled, so no cache key covers it.
    """

    entries: tuple[tuple[str, str], ...] = ()
    level: int | None = None
    libraries: tuple[str, ...] = ()
    memory_limit: int | None = None


def check_settings(options: Any, libraries: Any) -> SessionSettings:
    """It opens no file, so it may run on an event loop."""
    if not isinstance(options, Mapping | None):
        raise BadDataError(
            "session_options must be a dict, such as {'graph_optimization_level': 'basic', "
            f"'session.disable_prepacking': '1'}}, not {options!r:.60}"
        )
    entries = dict(options or {})
    level = _level(entries.pop(LEVEL_KEY)) if LEVEL_KEY in entries else None
    return SessionSettings(tuple(sorted(map(_entry, entries.items()))), level, _paths(libraries))


def _level(given: Any) -> int:
    """From a word, or from the runtime's own constant, its name or its number."""
    word = str(getattr(given, "name", given)).lower().removeprefix("ort_").removeprefix("enable_")
    by_word = {
        **_LEVELS,
        **{str(number): number for number in _LEVELS.values()},
        "disable_all": 0,
        "disabled": 0,
    }
    if word not in by_word:
        raise BadDataError(f"{LEVEL_KEY} must be one of {list(_LEVELS)}, not {given!r:.60}")
    return by_word[word]


def _entry(item: tuple[Any, Any]) -> tuple[str, str]:
    key, value = item
    # The runtime ignores a key that it does not know, so an attribute of SessionOptions would do nothing.
    if not isinstance(key, str) or "." not in key:
        advice = " Set the threads with Engine(threads=...)." if "threads" in str(key) else ""
        raise BadDataError(
            f"session_options takes {LEVEL_KEY!r} and configuration entries, such as "
            f"'session.disable_prepacking', but not {key!r}.{advice}"
        )
    if key in ("session.use_env_allocators", "session.use_device_allocator_for_initializers"):
        raise BadDataError(f"aionn sets {key!r} itself. Bound memory with Engine(memory_limit=...).")
    if not isinstance(value, str | int):
        raise BadDataError(
            f"the value of {key!r} in session_options must be text or a whole number, not {value!r:.60}"
        )
    return key, value if isinstance(value, str) else str(int(value))


def _paths(libraries: Any) -> tuple[str, ...]:
    if isinstance(libraries, str | os.PathLike):
        libraries = [libraries]
    paths = list(libraries) if isinstance(libraries, Iterable) else []
    is_list = libraries is None or isinstance(libraries, Iterable)
    if not is_list or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise BadDataError(f"op_libraries must be a list of paths of shared libraries, not {libraries!r:.60}")
    # A child process, or a later fallback, may have another working folder.
    return tuple(dict.fromkeys(os.path.abspath(os.path.expanduser(os.fsdecode(path))) for path in paths))
