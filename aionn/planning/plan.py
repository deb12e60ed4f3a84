"""A plan is plain data."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """A part of the model that runs on one device."""

    device: str


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]

    def __str__(self) -> str:
        return "\n".join(f"step {index} on {step.device}" for index, step in enumerate(self.steps))
