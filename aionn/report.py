"""What an execution gave, and what happened on the way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

from aionn.errors import BadDataError, ResultCode


@dataclass(frozen=True, slots=True)
class Attempt:
    """One try of one step on one device. `step` is None for a run of the whole model on the CPU."""

    step: int | None
    device: str
    code: ResultCode


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """The account of one execution. Times are seconds, summed over its attempts.

    Attributes:
        attempts: Each try of each step, in order.
        fell_back: A failed attempt or a rested device moved work to the CPU.
        fenced: It was started with dependencies, and its plan has no dynamic temporary.
        batch_size: How many calls shared its run.
        inline: It ran on the event loop.
        transfers: The tensors that were copied between the host and the memory of a device.
        queued_time: Waiting for a worker or a batch.
        driver_time: Inside drivers.
        device_time: On the hardware, if the driver measures that.
        total_time: From the call to its result.
    """

    attempts: tuple[Attempt, ...] = ()
    fell_back: bool = False
    fenced: bool = False
    batch_size: int = 1
    inline: bool = False
    transfers: int = 0
    queued_time: float = 0.0
    driver_time: float = 0.0
    device_time: float | None = None
    total_time: float = 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Measurement:
    """One plan that automatic placement tried. `note` says why it has no time, if it has none."""

    devices: tuple[str, ...]
    steps: int
    seconds: float | None = None
    chosen: bool = False
    note: str | None = None


class Outputs(Mapping[str, Any]):
    """A model's results by name, in the model's order or in the one that the call chose."""

    __slots__ = ("_report", "_values")

    def __init__(self, values: dict[str, Any], report: Callable[[], Report]) -> None:
        # Made when it is asked for, since it costs as much as a tenth of a tiny run.
        self._values = values
        self._report = report

    @property
    def report(self) -> Report:
        """Where the call ran, what it tried, and how long each part took."""
        return self._report()

    def _only(self, names: list[str]) -> Outputs:
        return Outputs({name: self._values[name] for name in names}, self._report)

    def __reduce__(self) -> tuple[Any, ...]:
        return Outputs, (self._values, partial(replace, self.report))

    def __getitem__(self, name: str) -> Any:
        try:
            return self._values[name]
        except KeyError:
            hint = " Ask by name, or unpack .values()." if isinstance(name, int) else ""
            raise KeyError(
                f"no output {name!r}: the model's outputs are {list(self._values)}.{hint}"
            ) from None

    def __array__(self, *_arguments: object, **_options: object) -> NoReturn:
        # NumPy would make an array of the names.
        raise BadDataError(
            f"this holds all outputs of a call. Pick one by its name, of {list(self._values)}."
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Outputs({self._values!r})"
