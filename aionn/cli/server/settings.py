"""What the options of `aionn serve` come to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aionn.serve import Limits
from aionn.serve.core.repository import LoadOptions


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`engine` and `limits` are those of each worker."""

    models: Sequence[str]
    workers: int
    token: str | None
    engine: Mapping[str, Any]
    loading: LoadOptions
    limits: Limits
    timeout: float | None
    max_connections: int
    drain_seconds: int
    access_log: bool
