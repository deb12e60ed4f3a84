"""Keep lists and names short in messages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence


def shorten(text: str, limit: int = 60) -> str:
    """One printable line of at most `limit` characters. Exporters' names differ at both ends."""
    if len(text) > limit:
        head = (limit - 3) // 2
        text = f"{text[:head]}...{text[head + 3 - limit :]}"
    return "".join(character if character.isprintable() else " " for character in text)


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def listed(items: Sequence[str], limit: int) -> str:
    shown = ", ".join(map(shorten, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def tally(op_types: Iterable[str], limit: int) -> str:
    counts = Counter(op_types).most_common()
    return listed([op if count == 1 else f"{op} x{count}" for op, count in counts], limit)
