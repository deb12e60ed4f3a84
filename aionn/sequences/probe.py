"""Find out by a few short runs which ways of computing a decoder's tokens give the same logits.

Exports differ in ways that their inputs do not show. Some take only one token after the first run, some
count positions from the length of the cache and so cannot be padded, and some scale a whole batch alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aionn.loading.precision import Run
from aionn.sequences.decoder import Decoder, Row
from aionn.sequences.layout import ENCODED, LOGITS, Layout
from aionn.sequences.scheduler import Sharing
from aionn.types.compare import relative_error
from aionn.types.errors import BadDataError, OpFailedError
from aionn.types.tensors import Array

_SHORT, _LONG = 4, 12
_ENCODED = 5
_AGREES = 1e-3
_AGREES_ROUGHLY = 0.1


class Abilities(NamedTuple):
    """`in_chunks` is whether it takes several tokens after a cache, which reusing a prefix needs too."""

    sharing: Sharing
    in_chunks: bool


async def probe(layout: Layout, width: int, run: Run, *, rounds: bool) -> Abilities:
    """`width` is that of the encoder's output, if there is an encoder. It raises if a plain run fails."""
    decoder, random = Decoder(layout, 4, _LONG + 1), np.random.default_rng(0)

    async def logits(rows: Sequence[Row], count: int) -> Array:
        return decoder.absorb(rows, count, await run(decoder.inputs(rows, count)))

    async def agrees(rows: Sequence[Row], count: int, expected: Sequence[Array]) -> bool:
        try:
            given = await logits(rows, count)
        except (BadDataError, OpFailedError):
            return False
        # A number that is added to all logits means nothing.
        first, second = (each - each.mean(-1, keepdims=True) for each in (given, np.concatenate(expected)))
        return relative_error([{LOGITS: first}], [{LOGITS: second}]) <= (
            _AGREES_ROUGHLY if rounds else _AGREES
        )

    short, long, other = rows = [
        made_up_row(decoder, slot, length + 1, width, random)
        for slot, length in enumerate((_SHORT, _LONG, _LONG))
    ]
    whole, alone = {}, {}
    for row in rows:
        whole[row] = await logits([row], len(row.tokens) - 1)
        alone[row] = await logits([row], 1)
    sharing = Sharing.NONE
    for pair, allowed in (([long, other], Sharing.EQUAL_LENGTHS), ([short, long], Sharing.ANY)):
        for row in pair:
            row.cached = len(row.tokens) - 1
        if not await agrees(pair, 1, [alone[row] for row in pair]):
            break
        sharing = allowed
    if layout.depends_on_length:
        return Abilities(Sharing.EQUAL_LENGTHS if sharing is Sharing.ANY else sharing, in_chunks=False)
    long.cached = _SHORT
    return Abilities(sharing, not layout.has_encoder and await agrees([long], _LONG - _SHORT, [whole[long]]))


def made_up_row(decoder: Decoder, slot: int, length: int, width: int, random: np.random.Generator) -> Row:
    layout = decoder.layout
    row = Row(tokens=random.integers(layout.vocabulary, size=length).tolist(), slot=slot)
    if layout.has_encoder:
        states = random.standard_normal((1, _ENCODED, width)).astype(layout.inputs[ENCODED].dtype)
        decoder.take_encoding(row, states, None)
    return row
