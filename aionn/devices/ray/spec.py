"""What a pool is asked to be, and how that is written in a device's name."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aionn.inputs import nearest_hint
from aionn.types.errors import BadDataError, UnavailableDeviceError

_OPTIONS = ("replicas", "num_cpus", "num_gpus", "start_timeout")
_RESOURCE = "resources."
_OPTION_OF = {"CPU": "num_cpus", "GPU": "num_gpus"}


@dataclass(frozen=True)
class PoolSpec:
    """`recipe` makes the inner device. `needs` are the Ray resources of one replica."""

    name: str
    recipe: str | bytes
    replicas: int
    needs: Mapping[str, float]
    start_timeout: float

    def __post_init__(self) -> None:
        if not _is_number(self.replicas, numbers.Integral) or self.replicas < 1:
            raise BadDataError(f"replicas must be a whole number of at least 1, not {self.replicas!r}")
        if not _is_number(self.start_timeout) or not 0 < self.start_timeout < math.inf:
            raise BadDataError(f"start_timeout must be seconds above zero, not {self.start_timeout!r}")

    @property
    def threads(self) -> int:
        return max(1, int(self.needs.get("CPU", 0)))


def needs_of(num_cpus: Any, num_gpus: Any, resources: Any) -> dict[str, float]:
    if resources is None:
        resources = {}
    if not isinstance(resources, Mapping) or not all(isinstance(key, str) and key for key in resources):
        raise BadDataError(f"resources must map names to amounts, as in {{'tpu': 1}}, not {resources!r}")
    for key in _OPTION_OF.keys() & resources.keys():
        raise BadDataError(f"ask for {key} with {_OPTION_OF[key]}, not in resources")
    needs = {"CPU": num_cpus, "GPU": num_gpus, **resources}
    for key, amount in needs.items():
        if not _is_number(amount) or not 0 <= amount < math.inf:
            option = _OPTION_OF.get(key, _RESOURCE + key)
            raise BadDataError(f"{option} must be a number, zero or more, not {amount!r}")
    return {key: float(amount) for key, amount in needs.items() if amount}


def parse(name: str) -> tuple[str, dict[str, Any]]:
    """The inner device's name, and `RayDevice`'s keywords. Ours come last, as it may have commas too."""
    parts = name.partition(":")[2].split(",")
    options: dict[str, Any] = {}
    while parts and _is_ours(parts[-1]):
        key, _, text = parts.pop().strip().partition("=")
        into = options.setdefault("resources", {}) if key.startswith(_RESOURCE) else options
        if key.removeprefix(_RESOURCE) in into:
            raise BadDataError(f"{name!r} gives {key} twice")
        into[key.removeprefix(_RESOURCE)] = _number(text)
    if not any(parts):
        raise UnavailableDeviceError(f"{name!r} must go on with a device's name, as in 'ray:cpu,replicas=2'")
    if len(parts) > 1 and ":" not in parts[0]:
        key = parts[-1].partition("=")[0]
        raise BadDataError(
            f"{name!r} has no option {key!r}; the options are: {', '.join(_OPTIONS)} and {_RESOURCE}NAME."
            + nearest_hint(key, _OPTIONS)
        )
    return ",".join(parts), options


def _is_ours(part: str) -> bool:
    key = part.strip().partition("=")[0]
    return key in _OPTIONS or key.startswith(_RESOURCE)


def _number(text: str) -> int | float | str:
    """Text that is no number stays as it is, for the option's own check to refuse."""
    try:
        return int(text) if re.fullmatch(r"-?\d+", text) else float(text)
    except ValueError:
        return text


def _is_number(value: Any, kind: type = numbers.Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
