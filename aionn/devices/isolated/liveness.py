"""Telling a child that is stuck from one that is merely busy."""

from __future__ import annotations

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
        """Add a wait in which the child said nothing. A driver that computes with the GIL held cannot."""
        if not self._silent_for:
            self._cpu_before = self._cpu_seconds()
        self._silent_for += seconds
        if self._silent_for < self._stuck_seconds:
            return False
        self.reset()
        return self._cpu_seconds() - self._cpu_before < _BUSY_SHARE * self._stuck_seconds

    def is_suspended(self) -> bool:
        return self._status()[:1] == ["T"]

    def _cpu_seconds(self) -> float:
        return sum(map(int, self._status()[11:13])) / os.sysconf("SC_CLK_TCK")

    def _status(self) -> list[str]:
        """The fields of proc_pid_stat(5) from the state on, or none where they cannot be read."""
        try:
            return Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        except OSError:
            return []
