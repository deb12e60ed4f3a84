"""`Encoder`: runs a model's encoder for streams that have a slot, and counts the memory of its results."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from time import perf_counter

from aionn.concurrency.signals import Signal, settled
from aionn.dispatch import flow
from aionn.dispatch.model import LoadedModel
from aionn.execution.call import Call
from aionn.execution.options import Options
from aionn.sequences import scheduler
from aionn.sequences.decoder import Decoder
from aionn.sequences.layout import MASKS
from aionn.sequences.stream import StreamState
from aionn.types.codes import Priority
from aionn.types.errors import AionnError, ResourceExhaustedError

# A stream that waits for memory asks again this often, since another generator may give some back.
_POLL_SECONDS = 0.02


class Encoder:
    """It belongs to the generation loop, which `wake` tells of a change. `cache_bytes` are the KV cache's."""

    def __init__(self, model: LoadedModel, cache_bytes: int, wake: Callable[[], object]) -> None:
        self._model, self._cache_bytes, self._wake = model, cache_bytes, wake
        self._sizes: dict[StreamState, int] = {}
        self._pause: Signal[None] = settled()

    def collect(
        self, running: Collection[StreamState], decoder: Decoder
    ) -> Iterator[tuple[StreamState, AionnError]]:
        """Give streams their results, as far as there is room. Yields those that fail."""
        for stream in sorted((each for each in running if each.encoding), key=scheduler.turn):
            if (call := stream.encoding) is None or not call.done or (given := stream.encoder_inputs) is None:
                continue
            if isinstance(call.error, AionnError):
                yield stream, call.error
                continue
            states = next(iter(call.result().values()))
            if (refusal := self._refusal(nbytes := decoder.bytes_for(states))) is not None:
                yield stream, refusal
            elif self._try_hold(self._sizes | {stream: nbytes}):
                stream.encoding = stream.encoder_inputs = None
                stream.fell_back |= call.own_stats().fell_back
                decoder.take_encoding(stream, states, given.inputs.get(MASKS[0]))
            else:
                self._ask_again()
                return

    def start(self, running: Collection[StreamState]) -> None:
        """An encoder's run is long, so no more start than there are workers, and steps keep one of those.

        A result that waits for room keeps its place, so only these few are outside the memory limit.
        """
        workers = min((pool.workers for pool in self._model.deployment.pools), default=1)
        most = max(1, workers - any(each.is_ready for each in running))
        places = most - sum(each.encoding is not None for each in running)
        for stream in sorted((each for each in running if each.encoding is None), key=scheduler.turn):
            if places > 0 and stream.encoder_inputs is not None:
                places -= 1
                options = Options(None, Priority(stream.priority), None)
                stream.encoding = call = stream.variables.run(Call.bound, options, stream.encoder_inputs)
                call.admitted = True
                flow.submit(self._model, call)
                call.when_done(self._wake)

    def forget(self, stream: StreamState) -> None:
        """It has ended. If it waited for room, that gives up its place in the line too."""
        if stream.encoding is not None:
            stream.encoding.cancel()
        if stream.encoding is not None or stream in self._sizes:
            self._try_hold({each: nbytes for each, nbytes in self._sizes.items() if each is not stream})

    def _try_hold(self, sizes: dict[StreamState, int]) -> bool:
        # Streams that share a step need a second copy, in which each is padded to the longest.
        joined = len(sizes) * max(sizes.values()) if len(sizes) > 1 else 0
        if fits := self._model.runtime.state.try_lend(self, sum(sizes.values()) + joined):
            self._sizes = sizes
        return fits

    def _refusal(self, nbytes: int) -> AionnError | None:
        runtime = self._model.runtime
        if nbytes <= (room := runtime.state.lendable()):
            return None
        return ResourceExhaustedError(
            f"a stream keeps {nbytes:,} bytes for the output of {self._model.graph.name}, but caches and "
            f"sessions leave {room:,} of the engine's memory_limit of {runtime.memory_limit:,}. "
            "Shorten the input, lower max_streams or max_length, or raise the limit.",
            persistent=nbytes + self._cache_bytes > runtime.memory_limit,
        )

    def _ask_again(self) -> None:
        if self._pause.done:
            self._pause = self._model.runtime.clock.settle_at(perf_counter() + _POLL_SECONDS, Signal())
            self._pause.when_done(self._wake)
