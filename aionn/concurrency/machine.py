"""The cores and the memory that this process may use."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_SPARE_SHARE = 1 / 16
# What cannot be evicted, as either version of cgroups calls it.
_PINNED = (("anon", "shmem"), ("total_rss", "total_shmem"))


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may use, by its CPU affinity and the quotas of its cgroups."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_cpu_quotas(root)])


@functools.cache
def _cpu_quotas(root: Path) -> list[int]:
    limits = [
        _numbers(folder / "cpu.max")
        or _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        for folder in _cgroup_folders(root, "cpu")
    ]
    return [math.ceil(limit[0] / limit[1]) for limit in limits if len(limit) == 2 and min(limit) > 0]


@functools.cache
def usable_memory(root: Path = Path("/")) -> int:
    """The bytes of memory that this process may use, or 8 GiB where the system does not say."""
    try:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        total = 8 << 30
    for folder in _cgroup_folders(root, "memory"):
        total = min([total, *_numbers(folder / "memory.max"), *_numbers(folder / "memory.limit_in_bytes")])
    return total


def can_spare(nbytes: int) -> bool:
    """Whether a second copy of so many bytes is a small enough price for speed."""
    return nbytes <= usable_memory() * _SPARE_SHARE


def free_memory() -> int:
    """Linux grants shared pages until its OOM killer acts, so ask before taking many."""
    return max(0, min(usable_memory(), *_headrooms(), sys.maxsize))


def _headrooms() -> Iterator[int]:
    if (available := _counters(Path("/proc/meminfo")).get("MemAvailable:")) is not None:
        yield available << 10
    for folder in _cgroup_folders(Path("/"), "memory"):
        for limit in _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes"):
            used = _counters(folder / "memory.stat")
            yield limit - max(sum(used.get(name, 0) for name in names) for names in _PINNED)


def _counters(file: Path) -> dict[str, int]:
    with contextlib.suppress(OSError, ValueError, IndexError):
        return {words[0]: int(words[1]) for words in map(str.split, file.read_text().splitlines())}
    return {}


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it, in either version of the hierarchy."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            for level in (path, *path.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _numbers(file: Path) -> list[int]:
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):  # No such file, or "max".
        return []


def return_free_memory() -> None:
    """Hand freed heap pages back to the system, which glibc does not do by itself."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(0)


# Read now, because engines are made on the event loop, where no file should be opened.
usable_cores()
usable_memory()
