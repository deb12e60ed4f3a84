"""Telling a child that is stuck from one that is merely busy."""

from __future__ import annotations

import math
import os
from pathlib import Path

# A child that uses less of a core than this is only waking up to wait again.
_BUSY_SHARE = 0.1


class Liveness:
    """Counts the seconds that the parent has waited, so a pause of the whole machine does not count."""

    def __init__(self, pid: int, stuck_seconds: float) -> None:
        self._pid = pid
        self._stuck_seconds = stuck_seconds
        self._silent_for = self._cpu_before = 0.0

    def reset(self) -> None:
        self._silent_for = 0.0

    def is_stuck_after(self, seconds: float) -> bool:
        """Add a wait with no answer to a ping. A driver that holds the GIL gives none, but uses CPU time."""
        if not self._silent_for:
            self._cpu_before = self._cpu_seconds()
        self._silent_for += seconds
        if self._silent_for < self._stuck_seconds:
            return False
        self.reset()
        return self._cpu_seconds() - self._cpu_before < _BUSY_SHARE * self._stuck_seconds

    def is_suspended(self) -> bool:
        return (self._status() or [])[:1] == ["T"]

    def _cpu_seconds(self) -> float:
        """NaN if a lack of descriptors hides it, so that the child does not look idle."""
        if (status := self._status()) is None:
            return math.nan
        return sum(map(int, status[11:13])) / os.sysconf("SC_CLK_TCK")

    def _status(self) -> list[str] | None:
        """The fields of proc_pid_stat(5) from the state on, which are empty on a system without it."""
        try:
            return Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        except FileNotFoundError:
            return []
        except OSError:
            return None
