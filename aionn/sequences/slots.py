"""`Slots`: which stream has which slot of the KV cache, and which tokens the free ones still hold."""

from __future__ import annotations

from collections.abc import Sequence

from aionn.sequences import scheduler
from aionn.sequences.cache import KVCache
from aionn.sequences.decoder import Decoder
from aionn.sequences.layout import Layout
from aionn.sequences.stream import StreamState


class Slots:
    """`free` has the slot that has been free longest first. Each slot has room for `length` tokens."""

    def __init__(self, count: int, length: int) -> None:
        self.count, self.length = count, length
        self.running: dict[int, StreamState] = {}
        self.free: dict[int, Sequence[int]] = dict.fromkeys(range(count), ())

    def take(self, slot: int, stream: StreamState) -> None:
        self.running[slot], stream.slot = stream, slot
        del self.free[slot]

    def release(self, stream: StreamState) -> None:
        if self.running.get(stream.slot) is stream:
            self.free[stream.slot] = stream.tokens[: stream.cached]
            del self.running[stream.slot]

    def gather(self, streams: Sequence[StreamState], cache: KVCache) -> None:
        """Move these streams into neighbouring slots. What was there takes their places. Blocks."""
        for source, target in scheduler.gather([stream.slot for stream in streams]):
            stream, other = self.running[source], self.running.get(target)
            cache.exchange({source: stream.cached, target: other.cached if other else len(self.free[target])})
            self.running[target], stream.slot = stream, target
            if other is not None:
                self.running[source], other.slot = other, source
            else:
                del self.running[source]
                self.free = {source if slot == target else slot: held for slot, held in self.free.items()}

    def clear(self, layout: Layout) -> Decoder:
        """A decoder with an empty cache, in which no slot holds anything."""
        self.free = dict.fromkeys(self.free, ())
        for stream in self.running.values():
            stream.cached = 0
        return Decoder(layout, self.count, self.length)
