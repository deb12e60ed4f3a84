"""What happened in a call, and in a measurement."""

from __future__ import annotations

from dataclasses import dataclass

from aionn.types.codes import ResultCode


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
        precision: The lower precision that it ran in. None for the original, as after a fallback from bf16.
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
    precision: str | None = None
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
