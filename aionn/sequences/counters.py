"""What the generation loop counts and times."""

from __future__ import annotations

from aionn.sequences.stream import StreamState
from aionn.telemetry.counters import Counters
from aionn.types.errors import AionnError, WorkCancelledError
from aionn.types.generation import GeneratorStats

# Prompts may take as long as this many decoding steps between two of those.
_STEPS_FOR_PROMPTS = 3
_FEWEST_TOKENS, _FIRST_TOKENS, MOST_TOKENS = 8, 16, 256


class PrefillBudget:
    """How many prompt tokens to compute between two decoding steps, by how long both have lately taken."""

    def __init__(self) -> None:
        self._step = self._token = 0.0

    def observe(self, prompt_tokens: int | None, seconds: float) -> None:
        """None stands for a decoding step."""
        if prompt_tokens is None:
            self._step = (self._step + seconds) / 2 if self._step else seconds
        elif prompt_tokens >= _FEWEST_TOKENS:
            self._token = seconds / prompt_tokens

    def tokens(self) -> int:
        fitting = (
            _STEPS_FOR_PROMPTS * self._step / self._token if self._step and self._token else _FIRST_TOKENS
        )
        return max(_FEWEST_TOKENS, min(int(fitting), MOST_TOKENS))


class StreamCounters:
    def __init__(self) -> None:
        self.first_tokens = Counters()
        self.completed = self.cancelled = self.failed = self.refusals = 0
        self.prompt_tokens = self.reused_tokens = self.tokens = 0
        self.busy_time = 0.0

    def admitted(self, stream: StreamState) -> None:
        self.prompt_tokens += stream.prompt_tokens
        self.reused_tokens += stream.reused

    def ended(self, outcome: str | AionnError) -> None:
        if isinstance(outcome, str):
            self.completed += 1
        elif isinstance(outcome, WorkCancelledError):
            self.cancelled += 1
        else:
            self.failed += 1

    def stats(self, *, waiting: int, free: int, slots: int) -> GeneratorStats:
        return GeneratorStats(
            waiting=waiting,
            running=slots - free,
            free_slots=free,
            completed=self.completed,
            cancelled=self.cancelled,
            failed=self.failed,
            refusals=self.refusals,
            prompt_tokens=self.prompt_tokens,
            reused_tokens=self.reused_tokens,
            tokens=self.tokens,
            tokens_per_second=self.tokens / self.busy_time if self.busy_time else 0.0,
            first_token=self.first_tokens.usage(queued=0, running=0).latency,
        )
