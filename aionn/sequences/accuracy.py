"""How a decoder's lower precision is measured: on text that it writes itself, by its chances for each token.

Random tokens would not do. A model has seen nothing like them, and its error on them says little.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from aionn.execution.context import Values
from aionn.loading.precision import Exam, Run
from aionn.sequences.decoder import Decoder
from aionn.sequences.layout import LOGITS, Layout
from aionn.sequences.probe import made_up_row
from aionn.sequences.sampling import Sampler
from aionn.types.tensors import Array

_TEXTS = 6
# Each text gives a prompt of each of these lengths, and a step after its cache.
_PROMPT_LENGTHS = (8, 14, 20)


def exam_for(layout: Layout, width: int) -> Exam:
    return Exam("text that the model wrote itself", partial(_samples, layout, width), _error)


async def _samples(layout: Layout, width: int, run: Run) -> list[Values]:
    decoder, random = Decoder(layout, 1, _PROMPT_LENGTHS[-1]), np.random.default_rng(0)
    steps, prompts = [], []
    for seed in range(_TEXTS):
        row, sampler = made_up_row(decoder, 0, 1, width, random), Sampler(1.0, 40, 1.0, seed, [])
        row.tokens[0] = row.tokens[0] if layout.start_token is None else layout.start_token
        encoded = dict(row.encoded)
        while len(row.tokens) < _PROMPT_LENGTHS[-1]:
            step = decoder.inputs([row], 1)
            row.tokens.append(sampler.choose(decoder.absorb([row], 1, await run(step))[0]))
        steps.append(step)
        row.cached, row.encoded = 0, encoded
        prompts += [decoder.inputs([row], length) for length in _PROMPT_LENGTHS]
    # Streams spend most of their time in steps, so half of the samples that are timed are those.
    return [*steps[::2], *prompts[:9], *steps[1::2], *prompts[9:]]


def _error(given: Sequence[Values], expected: Sequence[Values]) -> float:
    """The usual error, of the roots of the chances, and on average. Its square is about half their KL."""
    gaps = [
        np.sum((_roots(a[LOGITS]) - _roots(b[LOGITS])) ** 2) for a, b in zip(given, expected, strict=True)
    ]
    return math.sqrt(np.mean(gaps)) if np.isfinite(gaps).all() else math.inf


def _roots(logits: Array) -> Array:
    last = logits[0, -1].astype(np.float64)
    with np.errstate(all="ignore"):
        weights = np.exp(last - last.max())
        return np.asarray(np.sqrt(weights / weights.sum()))
