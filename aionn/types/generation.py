"""What a token stream and a generator tell of their work."""

from __future__ import annotations

from dataclasses import dataclass

from aionn.types.usage import Latency


@dataclass(frozen=True, kw_only=True)
class StreamReport:
    """The account of one stream so far. Times are seconds from the call of `generate`.

    Attributes:
        reused_tokens: Those of the prompt that were in the cache already.
        tokens: How many it has generated, without a stop token.
        queued_time: Waiting for a free slot.
        first_token_time: None until there is a token.
        tokens_per_second: From the first token to the latest. None until there are two.
        batch_size: The most streams that shared one of its steps.
        fell_back: A device failed in one of its steps, and the CPU took over.
        precision: The lower precision of its latest step, if any.
    """

    prompt_tokens: int
    reused_tokens: int
    tokens: int
    queued_time: float
    first_token_time: float | None
    total_time: float
    tokens_per_second: float | None
    batch_size: int
    fell_back: bool
    precision: str | None


@dataclass(frozen=True, kw_only=True)
class GeneratorStats:
    """The state of a generator, and its counts since it was loaded.

    Attributes:
        waiting: Streams that wait for a slot, and `running` those that have one.
        completed: Streams that reached a stop token or a limit.
        refusals: Streams that were turned away because too many waited, or for too long.
        reused_tokens: Those of `prompt_tokens` that were in the cache already.
        tokens: Generated, by all streams.
        tokens_per_second: Of all streams together, over the time in which the generator had work.
        first_token: The time to a stream's first token, for the most recent ones. None before the first.
    """

    waiting: int
    running: int
    free_slots: int
    completed: int
    cancelled: int
    failed: int
    refusals: int
    prompt_tokens: int
    reused_tokens: int
    tokens: int
    tokens_per_second: float
    first_token: Latency | None
