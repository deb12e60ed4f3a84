"""`Generator`: a decoder that streams tokens for many prompts at once."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterable, Mapping, Set
from functools import partial
from typing import Any, Protocol, Self

import numpy as np

from aionn.concurrency import loops
from aionn.dispatch.handle import ModelHandle
from aionn.execution.bindings import Bindings
from aionn.execution.options import check_priority
from aionn.execution.runtime import Runtime
from aionn.graph import Graph, read_graph
from aionn.loading.load import download_with
from aionn.loading.naming import name_of_file
from aionn.planning import Plan
from aionn.sequences.accuracy import exam_for
from aionn.sequences.decoder import Decoder
from aionn.sequences.folder import Files, find_files
from aionn.sequences.layout import ENCODED, IDS, MASKS, Layout, read_layout
from aionn.sequences.loop import GenerationLoop
from aionn.sequences.sampling import Sampler
from aionn.sequences.slots import Slots
from aionn.sequences.stream import Stream, StreamState
from aionn.sequences.trimming import trimmed
from aionn.types.arguments import check_count, check_seconds
from aionn.types.codes import Priority
from aionn.types.errors import BadDataError
from aionn.types.generation import GeneratorStats
from aionn.types.precision import PrecisionStatus

# For a model whose settings do not say how long a text it takes.
_USUAL_LENGTH = 2048
# By default the cache takes no more than this share of the engine's `memory_limit`.
_CACHE_SHARE = 0.25
# The runtime's threads stay awake from one step to the next, which takes a tenth off each.
_BETWEEN_STEPS = {"session.intra_op.spin_duration_us": "3000"}
_NOT_FOR_GENERATORS = ("batch", "columns", "outputs", "samples", "state")


class Model(Protocol):
    """What a generator needs of a `CompiledModel`."""

    _handle: ModelHandle

    @property
    def alive(self) -> bool: ...

    @property
    def plan(self) -> Plan: ...

    async def aclose(self) -> None: ...


class Generator:
    """A loaded decoder. Any number of tasks, on any number of event loops, may generate with it at once."""

    def __init__(self, model: Model, encoder: Model | None, layout: Layout, loop: GenerationLoop) -> None:
        self._model, self._encoder, self._layout, self._loop = model, encoder, layout, loop

    @property
    def name(self) -> str:
        """What messages, logs and statistics call it."""
        return self._model._handle.model.graph.name

    @property
    def model(self) -> Any:
        """The decoder's `CompiledModel`, for its `stats()`, `engine` or `loaded`. Do not run or close it."""
        return self._model

    @property
    def has_encoder(self) -> bool:
        """Whether it is an encoder-decoder, for which `generate` needs `inputs`."""
        return self._encoder is not None

    @property
    def max_streams(self) -> int:
        """How many streams run at once. Further ones wait."""
        return self._loop.slots.count

    @property
    def max_length(self) -> int:
        """The most tokens in a stream, its prompt included."""
        return self._loop.slots.length

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The tokens that end a stream, from the model's config files."""
        return self._layout.end_tokens

    @property
    def plan(self) -> Plan:
        """Which device runs which nodes of the decoder."""
        return self._model.plan

    @property
    def precision(self) -> PrecisionStatus:
        """As `CompiledModel.precision`, for the decoder."""
        return self._model._handle.model.precision

    @property
    def alive(self) -> bool:
        """As `CompiledModel.alive`."""
        return self._model.alive and (self._encoder is None or self._encoder.alive)

    def __repr__(self) -> str:
        return f"<Generator {self.name}: {self.max_streams} streams of {self.max_length} tokens>"

    def generate(
        self,
        prompt: Iterable[int],
        *,
        max_tokens: int,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Iterable[int] | None = None,
        suppress: Iterable[int] | None = None,
        inputs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        priority: Priority | None = None,
    ) -> Stream:
        """Start a stream of up to `max_tokens` token ids that follow `prompt`.

        A `temperature` of 0 takes the likeliest token. Above that, one is drawn from the `top_k` likeliest
        (0 for all), and of those from the fewest whose chances add up to `top_p`. A `seed` makes that repeat.
        The stream ends at a token in `stop` or `end_tokens`, which it does not yield. Tokens in `suppress`
        are never chosen. `inputs` feed the model's encoder, and are copied. `timeout` bounds the wait for
        the first token.
        """
        handle, layout, loop = self._model._handle, self._layout, self._loop
        handle.model.check_usable()
        if isinstance(prompt, list | tuple) and len(prompt) >= self.max_length:  # Before it is converted.
            raise self._too_long(len(prompt))
        tokens = self._ids("prompt", prompt)
        if not tokens and layout.has_encoder and layout.start_token is not None:
            tokens = [layout.start_token]
        if not tokens:
            raise BadDataError("the prompt is empty. Give at least one token, such as the model's first.")
        if len(tokens) >= self.max_length:
            raise self._too_long(len(tokens))
        state = StreamState(
            tokens=tokens,
            prompt_tokens=len(tokens),
            priority=handle.defaults.priority if priority is None else check_priority(priority),
            max_tokens=check_count("max_tokens", max_tokens, least=1),
            stop_tokens=frozenset([*layout.end_tokens, *self._ids("stop", stop)]),
            sampler=Sampler(temperature, top_k, top_p, seed, self._ids("suppress", suppress)),
            encoder_inputs=self._bind(inputs),
            on_stop=loop.note_stop,
        )
        loop.add(state, check_seconds("timeout", timeout))
        return Stream(state, loop.wake, self)

    def stats(self) -> GeneratorStats:
        """Its streams, their tokens and their times. `Engine.stats` counts each step as a call."""
        loop = self._loop
        return loop.counters.stats(
            waiting=loop.waiting.count, free=len(loop.slots.free), slots=loop.slots.count
        )

    async def aclose(self) -> None:
        """Cancel its streams and free its memory."""
        async with contextlib.AsyncExitStack() as stack:
            for model in filter(None, (self._encoder, self._model)):
                stack.push_async_callback(model.aclose)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _too_long(self, count: int) -> BadDataError:
        return BadDataError(
            f"the prompt has {count:,} tokens, and {self.name} has room for {self.max_length:,} with "
            "the answer. Shorten it, or raise max_length."
        )

    def _ids(self, what: str, given: Any) -> list[int]:
        is_prompt = what == "prompt"
        if given is None and not is_prompt:
            return []
        advice = " Turn text into ids with a tokenizer." if isinstance(given, str | bytes | bytearray) else ""
        wrong = BadDataError(f"{what} must be a flat list of token ids, not {_short(given)}.{advice}")
        if (
            advice
            or not isinstance(given, Iterable)
            or isinstance(given, Mapping | Set if is_prompt else Mapping)
        ):
            raise wrong
        try:
            ids = np.asarray(given if isinstance(given, np.ndarray) else list(given))
        except (TypeError, ValueError):
            raise wrong from None
        # A tokenizer gives a prompt as one row. In `stop`, a row would look like a sequence to match.
        ids = ids[0] if is_prompt and ids.ndim == 2 and len(ids) == 1 else ids
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise wrong
        if (outside := ids[(ids < 0) | (ids >= self._layout.vocabulary)] if ids.size else ids).size:
            raise BadDataError(
                f"{what} has the token {outside[0]}, but those of {self.name} are 0 to "
                f"{self._layout.vocabulary - 1}. Use the model's own tokenizer."
            )
        return list(ids.tolist())

    def _bind(self, inputs: Any) -> Bindings | None:
        if self._encoder is None:
            if inputs is not None:
                raise BadDataError(f"{self.name} has no encoder, so it takes no `inputs`")
            return None
        if inputs is None:
            names = list(self._encoder._handle.model.graph.inputs)
            raise BadDataError(f"{self.name} has an encoder. Pass `inputs` for {names}.")
        bindings = self._encoder._handle.bind(inputs, None)
        if bindings.has_memory or bindings.pending:
            raise BadDataError("the inputs of an encoder must be arrays, not Memory or the outputs of events")
        bindings.copy_inputs()  # The encoder runs later, when the caller may have refilled them.
        given = bindings.inputs
        if any(getattr(value, "shape", ())[:1] not in ((), (1,)) for value in given.values()):
            raise BadDataError("the inputs of an encoder must have one row. Start a stream for each.")
        if (mask := given.get(MASKS[0])) is not None:
            if IDS in given and mask.shape != given[IDS].shape:
                raise BadDataError(
                    f"the {MASKS[0]} has shape {mask.shape}, but must have that of {IDS}, {given[IDS].shape}"
                )
            if not mask.any():
                raise BadDataError(
                    f"the {MASKS[0]} hides all of the input. It needs a 1 for each real token."
                )
        return bindings


def _short(value: Any) -> str:
    return (
        f"an array of shape {value.shape} and type {value.dtype}"
        if isinstance(value, np.ndarray)
        else f"{value!r:.60}"
    )


async def open_generator(
    runtime: Runtime,
    load: Callable[..., Awaitable[Model]],
    source: Any,
    max_streams: Any,
    max_length: Any,
    options: dict[str, Any],
) -> Generator:
    """`load` is the engine's."""
    runtime.check_usable()
    max_streams = check_count("max_streams", max_streams, least=1)
    max_length = None if max_length is None else check_count("max_length", max_length, least=2)
    if isinstance(options.get("batch"), bool):
        del options["batch"]
    if unsuited := [name for name in _NOT_FOR_GENERATORS if options.pop(name, None) is not None]:
        raise BadDataError(
            f"a generator takes no {unsuited[0]}. It batches its streams and keeps their state itself."
        )
    files = await download_with(partial(find_files, source), f"finding the files of {source}")
    graph, layout = await loops.result_of(runtime.loads.call(partial(_read, files), "reading the model"))
    name = options.pop("name", None) or graph.name
    length = _length(layout, max_streams, max_length, runtime.memory_limit)
    async with contextlib.AsyncExitStack() as stack:
        nbytes = max_streams * length * layout.bytes_a_token
        runtime.state.reserve(
            nbytes,
            0,
            f"the cache of {max_streams} streams of {length:,} tokens",
            "Lower max_streams or max_length",
        )
        give_back = partial(runtime.state.release, nbytes)
        stack.callback(give_back)
        encoder, width = None, 0
        if layout.has_encoder:
            path = await download_with(
                lambda _progress: files.find_encoder(), f"fetching the encoder of {name}"
            )
            encoder = await load(path, name=f"{name} encoder", **options)
            stack.push_async_callback(encoder.aclose)
            width = _width(layout, encoder._handle.model.graph)
        if isinstance(settings := options.get("session_options") or {}, Mapping):
            options["session_options"] = {**_BETWEEN_STEPS, **settings}
        model = await load(graph, name=name, samples=exam_for(layout, width), **options)
        stack.push_async_callback(model.aclose)
        loaded = model._handle.model
        decoder = await loops.result_of(
            runtime.background.call(partial(Decoder, layout, max_streams, length))
        )
        loop = GenerationLoop(
            loaded,
            None if encoder is None else encoder._handle.model,
            width,
            decoder,
            Slots(max_streams, length),
        )
        if not options.get("lazy"):
            await loops.result_of(loop.abilities())
        stack.pop_all()
    loaded.closed.when_done(give_back)
    loaded.closed.when_done(loop.free_cache)
    return Generator(model, encoder, layout, loop)


def _read(files: Files) -> tuple[Graph, Layout]:
    graph = read_graph(files.decoder)
    try:
        graph.name = name_of_file(files.decoder)
        layout = read_layout(graph, files.settings)
        return trimmed(graph, layout), layout
    finally:
        graph.close()


def _length(layout: Layout, streams: int, wanted: int | None, memory_limit: int) -> int:
    if wanted is None:
        fitting = int(_CACHE_SHARE * memory_limit) // (streams * layout.bytes_a_token)
        return max(2, min(layout.context or _USUAL_LENGTH, fitting))
    if layout.context is not None and wanted > layout.context:
        raise BadDataError(f"max_length is {wanted:,}, but the model was made for {layout.context:,} tokens")
    return wanted


def _width(layout: Layout, encoder: Graph) -> int:
    shapes = (spec.shape for spec in (layout.inputs[ENCODED], next(iter(encoder.outputs.values()))))
    for shape in shapes:
        if shape and isinstance(shape[-1], int):
            return shape[-1]
    raise BadDataError(f"neither {encoder.name} nor its decoder declares the width of the encoder's output")
