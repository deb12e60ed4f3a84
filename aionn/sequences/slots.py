"""`Slots`: which stream has which slot of the KV cache. `Waiting`: the streams that have none yet."""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict
from collections.abc import Sequence

from aionn.sequences import scheduler
from aionn.sequences.cache import KVCache
from aionn.sequences.decoder import Decoder
from aionn.sequences.layout import Layout
from aionn.sequences.stream import StreamState
from aionn.types.codes import Priority


class Waiting:
    """A queue for each priority, so that thousands may wait at no cost to a step. Any thread may use it."""

    def __init__(self) -> None:
        self.count = 0
        self._queues: dict[int, OrderedDict[StreamState, None]] = {each: OrderedDict() for each in Priority}
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def add(self, stream: StreamState) -> None:
        with self._lock:
            stream.number = next(self._numbers)
            self._queues[stream.priority][stream] = None
            self.count += 1

    def remove(self, stream: StreamState) -> bool:
        """False if it does not wait."""
        with self._lock:
            if waits := stream in (queue := self._queues[stream.priority]):
                del queue[stream]
                self.count -= 1
        return waits

    def oldest(self, count: int) -> list[StreamState]:
        """Up to so many of each priority."""
        with self._lock:
            return [stream for queue in self._queues.values() for stream in itertools.islice(queue, count)]


class Slots:
    """Each slot has room for `length` tokens.

    `free` has the tokens that each free slot still holds, the one that has been free longest first. Any
    thread may read its length, which is right even while a stream moves. That of `running` is not.
    """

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
