"""What a model's runs cost for each set of input shapes, and which of them are tiny."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from aionn.memory.files import MAPPED, file_of

# About what the way to a worker and back costs.
_TINY_SECONDS = 0.0002
_NO_LONGER_TINY_SECONDS = 4 * _TINY_SECONDS
_RUNS_TO_TRUST = 2
# A smaller batch takes about as long as one call, however costly that is.
_FEWEST_TO_DIVIDE = 8
_MAX_PROFILES = 1024

_ndarray = np.ndarray


def signature(inputs: Any) -> Hashable | None:
    """Names, types and shapes, if every input is an array that a driver could take as it is."""
    if type(inputs) is not dict:
        return None
    key: tuple[Any, ...] = ()
    for name, value in inputs.items():
        if type(value) is not _ndarray or (MAPPED and file_of(value)):
            return None
        flags = value.flags
        if not (flags.c_contiguous and flags.aligned):
            return None
        key += (name, value.dtype, value.shape)
    return key


class BatchKey(NamedTuple):
    """Calls of one `kind` can share a run. `width` is the elements in one row at one position."""

    kind: Hashable
    rows: int
    length: int
    width: int

    @property
    def elements(self) -> int:
        return self.rows * self.length * self.width


class Profile:
    """A profile exists only for inputs that have passed the checks, so finding one stands in for them.

    `next_turn` has the calls with such inputs that wait for their event loop's next turn. `key` is
    `shape_key`, if no input's value matters to which calls they may share a run with.
    """

    __slots__ = ("_tiny_runs", "fastest", "key", "next_turn", "shape_key", "tiny")

    def __init__(self) -> None:
        self.fastest = math.inf
        self.key: BatchKey | None = None
        self.shape_key: BatchKey | None = None
        self.next_turn: dict[Any, bool] = {}
        self.tiny = False
        self._tiny_runs = 0

    def observe(self, seconds: float) -> None:
        if seconds < self.fastest:
            self.fastest = seconds
        if seconds < _TINY_SECONDS:
            self._tiny_runs += 1
            self.tiny = self._tiny_runs >= _RUNS_TO_TRUST

    def observe_batch(self, seconds: float, calls: int) -> None:
        """A model that is only ever batched must be found tiny too."""
        if seconds < _TINY_SECONDS:
            self.observe(seconds / calls if calls >= _FEWEST_TO_DIVIDE else seconds)

    def observe_inline(self, seconds: float) -> None:
        if seconds < self.fastest:
            self.fastest = seconds
        elif seconds > _NO_LONGER_TINY_SECONDS:  # It must prove itself tiny again.
            self.tiny, self._tiny_runs = False, 0


NO_PROFILE = Profile()
"""Stands in until a call's inputs have been read."""


class Profiles(dict[Hashable | None, Profile]):
    def of(self, values: dict[str, Any]) -> Profile:
        """The profile for checked inputs. Strings and containers get a blank one: their content matters."""
        key = signature(values)
        profile = self.get(key)
        if profile is None:
            profile = Profile()
            if key is not None and all(value.dtype.kind != "O" for value in values.values()):
                if len(self) >= _MAX_PROFILES:
                    self.clear()
                self[key] = profile
        return profile
