"""The scheduler's rules, with no model: no slot is shared, the budget is kept, and nobody starves."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from aionn.sequences import scheduler
from aionn.sequences.cache import KVCache
from aionn.sequences.layout import CacheTensor
from aionn.sequences.scheduler import CATCH_UP, PRIORITY_PLACES, Entry, Sharing
from aionn.sequences.slots import Slots

SEEDED = settings(derandomize=True, deadline=None, max_examples=60)


@SEEDED
@given(
    st.randoms(use_true_random=True),
    st.integers(1, 6),
    st.integers(1, 40),
    st.sampled_from(Sharing),
    st.booleans(),
)
def test_endless_arrivals(rng, slots, budget, sharing, in_chunks):
    free, running, waiting = dict.fromkeys(range(slots), ()), {}, []
    numbers, left, overtaken, idle = itertools.count(), {}, {}, {}
    for _ in range(400):
        while len(waiting) < 3:
            tokens = [rng.randrange(2) for _ in range(rng.randint(1, 30))]
            entry = Entry(
                tokens=tokens,
                number=next(numbers),
                priority=rng.choice([0, 2, 2, 2]),
                kind=rng.random() < 0.2,
            )
            waiting.append(entry)
            left[entry], overtaken[entry], idle[entry] = rng.randint(1, 20), 0, 0

        for entry, slot, reused in scheduler.admit(waiting, free):
            assert slot not in running
            assert list(free.pop(slot)[:reused]) == entry.tokens[:reused]
            assert reused < len(entry.tokens)
            running[slot], entry.cached = entry, reused if in_chunks else 0
            waiting.remove(entry)
            for other in waiting:
                overtaken[other] += other.number < entry.number
                assert overtaken[other] <= 2 * PRIORITY_PLACES
        assert not (waiting and free)

        for entry in running.values():
            entry.is_ready = rng.random() > 0.05
        step = scheduler.next_step(running.values(), budget, sharing, in_chunks=in_chunks)
        scheduler.note_decoded(running.values(), step.decoding)
        served = [*step.decoding, *(entry for entry, _ in step.chunks)]
        assert len(set(served)) == len(served)
        assert all(entry.is_ready for entry in served)
        assert served or not any(entry.is_ready for entry in running.values())
        assert sum(count for _, count in step.chunks) <= budget or (not in_chunks and len(step.chunks) == 1)
        assert len({entry.kind for entry in step.decoding}) <= 1
        assert len({entry.cached for entry in step.decoding}) <= 1 or sharing is Sharing.ANY
        assert len(step.decoding) <= 1 or sharing is not Sharing.NONE
        for entry in running.values():
            waits = entry.is_ready and entry.is_decoding and entry not in step.decoding
            idle[entry] = idle[entry] + 1 if waits else 0
            assert idle[entry] <= CATCH_UP + 2 * slots

        for entry, count in [*step.chunks, *((entry, 1) for entry in step.decoding)]:
            assert 0 < count <= len(entry.tokens) - entry.cached
            entry.cached += count
            if entry.cached == len(entry.tokens):
                entry.tokens.append(rng.randrange(2))
                left[entry] -= 1
        for slot, entry in list(running.items()):
            if not left[entry] or rng.random() < 0.01:
                free[slot] = running.pop(slot).tokens[: entry.cached]


def test_a_prompt_of_low_priority_is_prefilled_although_urgent_ones_keep_coming():
    low = Entry(tokens=[0] * 20, priority=0)
    firsts = (
        scheduler.next_step(
            [low, Entry(tokens=[0] * 20, number=n, priority=2)], 16, Sharing.ANY, in_chunks=True
        ).chunks[0][0]
        for n in (1, 2 * PRIORITY_PLACES + 1)
    )
    assert [first is low for first in firsts] == [False, True]


@SEEDED
@given(st.sets(st.integers(0, 15), min_size=1))
def test_gathering_makes_neighbours_with_the_fewest_moves(slots):
    moves = dict(scheduler.gather(slots))
    after = sorted(moves.get(slot, slot) for slot in slots)
    assert after == list(range(after[0], after[0] + len(slots)))
    assert 0 <= after[0] <= after[-1] <= 15
    assert len(moves) == min(len(slots - set(range(at, at + len(slots)))) for at in range(16))


@SEEDED
@given(st.randoms(use_true_random=True), st.integers(1, 8))
def test_no_slot_is_shared_or_lost_and_each_keeps_its_tokens(rng, count):
    slots, streams = Slots(count, 6), []
    cache = KVCache([CacheTensor("past", "present", 1, 1, np.dtype(np.int64))], count, 6)
    content = cache.views(0, count)["past"][:, 0, :, 0]
    for _ in range(200):
        move = rng.choice(["take", "release", "gather"])
        if move == "take" and slots.free:
            streams.append(stream := Entry(tokens=rng.sample(range(1, 1000), 6), cached=rng.randint(0, 6)))
            slots.take(rng.choice(list(slots.free)), stream)
            content[stream.slot] = stream.tokens
        elif move == "release" and streams:
            slots.release(streams.pop(rng.randrange(len(streams))))
        elif move == "gather" and streams:
            slots.gather(some := rng.sample(streams, rng.randint(1, len(streams))), cache)
            assert np.ptp([stream.slot for stream in some]) == len(some) - 1
        assert sorted([*slots.free, *(stream.slot for stream in streams)]) == list(range(count))
        assert slots.running == {stream.slot: stream for stream in streams}
        for slot, tokens in (
            slots.free | {each.slot: each.tokens[: each.cached] for each in streams}
        ).items():
            assert content[slot, : len(tokens)].tolist() == list(tokens)


def test_a_short_match_does_not_take_another_chats_slot():
    chat = [1, 2, *range(10, 30)]
    free = {0: chat, 1: ()}
    assert [each[1:] for each in scheduler.admit([Entry(tokens=[1, 2, 3])], free)] == [(1, 0)]
    assert [each[1:] for each in scheduler.admit([Entry(tokens=[*chat, 5])], free)] == [(0, len(chat))]
