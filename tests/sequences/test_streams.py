"""A stream's life: its ends, sampling, reuse, overload, failures and closing."""

import asyncio
import collections
import contextlib
import gc
import json
import threading

import numpy as np
import onnx
import psutil
import pytest
import trio
from structlog.testing import capture_logs

import aionn
from aionn import Priority, ResultCode
from aionn.devices import ort_values
from aionn.dispatch import flow
from aionn.sequences.decoder import Decoder
from aionn.sequences.stream import StreamState
from aionn.testing import FakeDevice
from tests.batching.support import occupied
from tests.sequences.support import END, VOCABULARY, decoder, drain, greedy, open_session
from tests.support import fails, models, until
from tests.support.gate import begin

PROMPT = [5, 9, 2, 30]


@pytest.fixture(params=["grouped", "appending"])
def either_folder(request, tmp_path):
    return decoder(tmp_path / "lm", request.param)


@pytest.fixture
def folder(tmp_path):
    return decoder(tmp_path / "lm")


@pytest.fixture
async def lm(engine, folder):
    return await engine.load_generator(folder)


async def test_each_end_has_its_reason(engine, folder):
    lm, expected = (
        await engine.load_generator(folder / "model.onnx", max_length=12),
        greedy(folder, PROMPT, 8),
    )
    last = next(at for at, token in enumerate(expected) if at > 1 and token not in expected[:at])
    for options, tokens, reason in [
        ({"max_tokens": 3, "stop": None, "suppress": None}, expected[:3], "max_tokens"),
        ({"max_tokens": 99}, expected, "max_length"),
        ({"max_tokens": 99, "stop": {expected[last]}}, expected[:last], "stop"),
        ({"max_tokens": 99, "suppress": range(END)}, [], "stop"),
    ]:
        stream = lm.generate(np.array(PROMPT), **options)
        assert (await drain(stream), stream.finish_reason) == (tokens, reason)
        assert (stream.report.prompt_tokens, stream.report.tokens) == (4, len(tokens))
    stats = lm.stats()
    assert (stats.completed, stats.tokens, stats.running) == (4, 3 + 8 + last, 0)
    assert min(stats.first_token.p50, stats.tokens_per_second) > 0


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("hello", {}, "with a tokenizer"),
        ([], {}, "empty"),
        ([[1, 2], [3, 4]], {}, "flat list"),
        ([1.5], {}, "flat list"),
        (None, {}, "flat list"),
        ({3, 1}, {}, "flat list"),
        ({1: 2}, {}, "flat list"),
        (bytearray(b"\1"), {}, "with a tokenizer"),
        ([1], {"stop": [[1, 2]]}, "flat list"),
        ([1], {"suppress": {1: -100}}, "flat list"),
        ([VOCABULARY], {}, "are 0 to 63"),
        ([-1], {}, "are 0 to 63"),
        ([1] * 2048, {}, "has room for 2,048"),
        ([1], {"stop": "."}, "with a tokenizer"),
        ([1], {"stop": 5}, "flat list"),
        ([1], {"max_tokens": 0}, "max_tokens"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"top_k": -1}, "top_k"),
        ([1], {"seed": "a"}, "seed"),
        ([1], {"timeout": "1"}, "timeout"),
        ([1], {"inputs": {"x": 1}}, "no encoder"),
    ],
)
async def test_bad_arguments_are_refused_before_any_work(engine, lm, prompt, options, cause):
    with fails("BAD_DATA", match=cause):
        lm.generate(prompt, **{"max_tokens": 1, **options})
    assert engine.stats().models[lm.name].completed == lm.stats().waiting == 0


async def test_a_seed_repeats_whatever_else_runs(lm):
    def start(seed):
        return lm.generate(PROMPT, max_tokens=40, temperature=1.5, top_p=0.95, top_k=30, seed=seed)

    alone = await drain(start(7))
    crowd = await asyncio.gather(*(drain(start(seed)) for seed in (1, 7, 2, None, None)))
    assert crowd[1] == alone
    assert len(set(map(tuple, crowd))) == 5


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.6), (8, 0.5)])
async def test_tokens_are_drawn_by_their_chances(lm, folder, top_k, top_p):
    past = np.zeros((1, 2, 0, 16), np.float32)
    feed = {"input_ids": [PROMPT], "attention_mask": [[1] * 4], "past_key": past, "past_value": past}
    logits = open_session(folder / "model.onnx").run(["logits"], feed)[0][0, -1]
    order = np.argsort(-logits)[: top_k or None]
    chances = np.exp(logits[order] / 2) / np.exp(logits[order] / 2).sum()
    kept = np.cumsum(chances) - chances < top_p
    expected = dict(zip(order[kept].tolist(), chances[kept] / chances[kept].sum(), strict=True))

    options = {"max_tokens": 1, "temperature": 2, "top_k": top_k, "top_p": top_p}
    drawn = await asyncio.gather(*(drain(lm.generate(PROMPT, seed=seed, **options)) for seed in range(1000)))
    counts = collections.Counter(tokens[0] if tokens else END for tokens in drawn)
    assert counts.keys() <= expected.keys()
    assert max(abs(counts[token] / 1000 - chance) for token, chance in expected.items()) < 0.05


async def test_a_chats_next_turn_reuses_its_history(engine, either_folder):
    lm = await engine.load_generator(either_folder, max_streams=3)
    chats = [[at + 1] * 5 for at in range(3)]
    for turn in range(4):
        streams = [lm.generate(chat, max_tokens=6 + 3 * at) for at, chat in enumerate(chats)]
        for chat, stream in zip(chats, streams, strict=True):
            answer = await drain(stream)
            assert answer == greedy(either_folder, chat, len(answer))
            assert stream.report.reused_tokens == (len(chat) - 3 if turn else 0)
            chat += [*answer, 7, 8]
    assert await drain(lm.generate([1, 1, 9], max_tokens=9)) == greedy(either_folder, [1, 1, 9], 9)


async def test_a_long_prompt_goes_in_chunks_between_the_steps_of_others(engine, either_folder, tmp_path):
    lm, long = await engine.load_generator(either_folder), [at % 60 for at in range(1500)]
    async with engine.trace(tmp_path / "trace.json"):
        async with occupied(engine):
            other, stream = lm.generate(PROMPT, max_tokens=60), lm.generate(long, max_tokens=3)
        first = await anext(stream)
        assert other.report.tokens >= 5
        assert [first, *await drain(stream)] == greedy(either_folder, long, 3)
        await other.aclose()
    assert lm.name in (tmp_path / "trace.json").read_text()


async def test_after_its_first_token_a_stream_waits_for_no_long_chunk(engine, lm, monkeypatch):
    runs, inputs = [], Decoder.inputs

    def noted(decoder, rows, count, **options):
        runs.append((rows[0].prompt_tokens, count))
        return inputs(decoder, rows, count, **options)

    monkeypatch.setattr(Decoder, "inputs", noted)
    async with occupied(engine):
        streams = [lm.generate([1] * length, max_tokens=2) for length in (300, 1000)]
    await asyncio.gather(*map(drain, streams))
    between = runs[runs.index((300, 44)) + 1 : runs.index((300, 1))]
    assert sum(count for _, count in between) <= 16


async def test_a_decoder_that_branches_on_the_length_is_neither_padded_nor_chunked(engine, tmp_path):
    folder, long = decoder(tmp_path, "switching", limit=[300]), [at % 60 for at in range(400)]
    lm = await engine.load_generator(folder)
    streams = [lm.generate(prompt, max_tokens=40) for prompt in (long, PROMPT)]
    assert [await drain(each) for each in streams] == [greedy(folder, each, 40) for each in (long, PROMPT)]


@pytest.mark.parametrize(
    ("kind", "config", "found"),
    [
        ("merged", {}, ("any", True)),
        ("grouped", {"rope_scaling": {"rope_type": "yarn"}}, ("any", True)),
        ("grouped", {"rope_scaling": {"type": "longrope"}}, ("equal_lengths", False)),
        ("appending", {"rope_parameters": {"full": {"rope_type": "dynamic"}}}, ("equal_lengths", False)),
    ],
)
async def test_what_a_decoder_allows_is_logged_once(engine, tmp_path, kind, config, found):
    with capture_logs() as logs:
        lm = await engine.load_generator(decoder(tmp_path, kind, config=config))
        await drain(lm.generate(PROMPT, max_tokens=1))
        await lm.aclose()
    (event,) = [each for each in logs if each["event"] == "generator.loaded"]
    assert (event["model"], event["shares_steps"], event["chunks_prompts"]) == (lm.name, *found)


async def test_a_slow_reader_pauses_only_its_own_stream(engine, either_folder):
    lm = await engine.load_generator(either_folder)
    before, slow, after = (lm.generate([at], max_tokens=300) for at in (1, 2, 3))
    assert await asyncio.gather(drain(before), drain(after)) == [
        greedy(either_folder, [at], 300) for at in (1, 3)
    ]
    assert (slow.report.tokens, slow.finish_reason) == (64, None)
    assert await drain(slow) == greedy(either_folder, [2], 300)


async def test_streams_that_are_cancelled_closed_or_dropped_leave_nothing_behind(engine, lm, folder):
    async def cancelled():
        stream = lm.generate(PROMPT, max_tokens=2000)
        reading = await begin(drain(stream))
        await until(lambda: stream.report.tokens)
        reading.cancel()
        await asyncio.wait([reading])
        assert stream.finish_reason == "cancelled"

    async def closed():
        async with lm.generate(PROMPT, max_tokens=2000) as stream:
            await anext(stream)
        assert (stream.finish_reason, await drain(stream)) == ("cancelled", [])

    async def dropped():
        async for _ in lm.generate(PROMPT, max_tokens=2000):
            break

    async def at_once():
        await lm.generate(PROMPT, max_tokens=2000).aclose()

    async def memory_after(count):
        for _ in range(count // 20):
            await asyncio.gather(*(way() for way in (cancelled, closed, dropped, at_once) * 5))
        await until(lambda: lm.stats().free_slots == 16 and not lm.stats().waiting)
        gc.collect()
        return psutil.Process().memory_info().rss

    await memory_after(200)
    # A list of all objects takes megabytes, so none is made between the two readings of memory.
    objects, early = len(gc.get_objects()), await memory_after(0)
    late, more_objects = await memory_after(1000), len(gc.get_objects())
    assert late - early < 4 << 20
    assert more_objects - objects < 300
    assert (lm.stats().cancelled, engine.in_flight) == (1200, 0)
    steps = engine.stats().models[lm.name].completed
    assert await drain(lm.generate([3], max_tokens=5)) == greedy(folder, [3], 5)
    assert engine.stats().models[lm.name].completed == steps + 5


async def test_the_cost_of_cancelling_a_stream_does_not_grow_with_the_queue(engine, folder, monkeypatch):
    lm, reads = await engine.load_generator(folder, max_streams=1), collections.Counter()

    def counted(state, name):
        reads[count] += 1
        return object.__getattribute__(state, name)

    for count in (50, 500):
        streams = [lm.generate(PROMPT, max_tokens=2000) for _ in range(count)]
        await until(lambda: streams[0].report.tokens == 64)  # noqa: B023 (it is awaited here)
        with monkeypatch.context() as patch:
            patch.setattr(StreamState, "__getattribute__", counted, raising=False)
            async with occupied(engine):
                for stream in streams:
                    await stream.aclose()
    assert reads[500] / 500 < 2 * reads[50] / 50


@contextlib.asynccontextmanager
async def stuck_step(lm, monkeypatch):
    """One step of `lm` is written off. When it is let go, it spoils the cache that it was given."""
    entered, released, run_in_place = threading.Event(), threading.Event(), ort_values._run_in_place

    def hang_once(session, names, feeds, options):
        if not entered.is_set():
            entered.set()
            released.wait(20)
            feeds["past_key"].base[...] = np.nan
        return run_in_place(session, names, feeds, options)

    monkeypatch.setattr(ort_values, "_run_in_place", hang_once)
    try:
        async with lm.generate([1], max_tokens=1):
            await until(entered.is_set)
        yield released
    finally:
        released.set()


async def test_another_models_stuck_run_ends_no_stream(folder, monkeypatch):
    async with aionn.Engine(stuck_seconds=0.05) as engine:
        lm, other = [await engine.load_generator(folder) for _ in range(2)]
        paused = lm.generate(PROMPT, max_tokens=100)
        await until(lambda: paused.report.tokens == 64)
        async with stuck_step(other, monkeypatch):
            async with occupied(engine):
                await lm.generate([1], max_tokens=1).aclose()
            assert await drain(paused) == greedy(folder, PROMPT, 100)


@pytest.mark.parametrize(("rest_seconds", "returns"), [(0.05, False), (600, True)])
async def test_streams_outlive_a_step_that_is_written_off(folder, monkeypatch, rest_seconds, returns):
    async with aionn.Engine(stuck_seconds=0.05, rest_seconds=rest_seconds) as engine:
        lm = await engine.load_generator(folder)
        paused = lm.generate(PROMPT, max_tokens=100)
        await until(lambda: paused.report.tokens == 64)
        async with stuck_step(lm, monkeypatch) as released:
            early = [await anext(paused) for _ in range(64)]
            if returns:
                released.set()
            assert early + await drain(paused) == greedy(folder, PROMPT, 100)


async def test_a_stream_that_was_cancelled_never_looks_complete(engine, lm):
    async with occupied(engine):
        stream = lm.generate(PROMPT, max_tokens=5)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
    with fails("CANCELLED"):
        await drain(stream)


async def test_overload_refuses_new_streams_and_finishes_those_that_began(folder):
    async with aionn.Engine(max_pending=2) as engine:
        lm = await engine.load_generator(folder, max_streams=1)
        first = lm.generate(PROMPT, max_tokens=100)
        await until(lambda: first.report.tokens == 64)
        low, high = (lm.generate([1], max_tokens=2, priority=each) for each in (Priority.LOW, Priority.HIGH))
        with fails("RESOURCE_EXHAUSTED_TRANSIENT", match="max_streams"):
            lm.generate(PROMPT, max_tokens=1)
        assert (lm.stats().waiting, lm.stats().refusals) == (2, 1)
        assert await drain(first) == greedy(folder, PROMPT, 100)
        await asyncio.gather(drain(low), drain(high))
        assert high.report.queued_time < low.report.queued_time


async def test_a_stream_is_refused_while_one_before_it_has_waited_too_long(folder):
    async with aionn.Engine(max_queue_seconds=0.05) as engine:
        lm = await engine.load_generator(folder, max_streams=1)
        first = lm.generate(PROMPT, max_tokens=100)
        await until(lambda: first.report.tokens == 64)
        second = lm.generate([1], max_tokens=2)
        await until(lambda: second.report.queued_time > 0.05)
        for priority in (Priority.LOW, Priority.MEDIUM):
            with fails("RESOURCE_EXHAUSTED_TRANSIENT", match="max_queue_seconds"):
                lm.generate([1], max_tokens=2, priority=priority)
        urgent = lm.generate([1], max_tokens=2, priority=Priority.HIGH)
        assert [len(await drain(each)) for each in (first, second, urgent)] == [100, 2, 2]
        assert (len(await drain(lm.generate([1], max_tokens=2))), lm.stats().refusals) == (2, 2)


async def test_a_timeout_bounds_only_the_wait_for_the_first_token(engine, folder):
    lm = await engine.load_generator(folder, max_streams=1)
    await drain(lm.generate(PROMPT, max_tokens=1))
    first = lm.generate(PROMPT, max_tokens=100, timeout=0.5)
    late = lm.generate(PROMPT, max_tokens=1, timeout=0.6)
    with fails("MISSED_DEADLINE_TRANSIENT", match="no first token"):
        await drain(late)
    assert (late.finish_reason, len(await drain(first))) == ("error", 100)


async def test_a_timeout_holds_while_the_device_is_busy(engine, lm):
    async with occupied(engine):
        with fails("MISSED_DEADLINE_TRANSIENT"):
            await drain(lm.generate(PROMPT, max_tokens=1, timeout=0.02))
        other = lm.generate(PROMPT, max_tokens=1)
        await until(lambda: lm.stats().running)
        with fails("MISSED_DEADLINE_TRANSIENT"):
            await drain(lm.generate(PROMPT, max_tokens=1, timeout=0.02))
        await lm.generate(PROMPT, max_tokens=1).aclose()
    assert len(await drain(other)) == 1


async def test_a_stream_goes_on_where_it_was_when_its_device_fails(engine, either_folder):
    device = FakeDevice("npu", supports={"MatMul"}, faults=[*[None] * 9, *[ResultCode.DEAD_OBJECT] * 2])
    lm = await engine.load_generator(either_folder, devices=[device], fallback=True)
    streams = [lm.generate(PROMPT[:count], max_tokens=20) for count in (4, 2)]
    assert [await drain(each) for each in streams] == [greedy(either_folder, PROMPT[:n], 20) for n in (4, 2)]
    assert any(each.report.fell_back for each in streams)


async def test_a_stream_outlives_its_child_process(engine, either_folder):
    others = psutil.Process().children()
    lm = await engine.load_generator(either_folder, devices=["isolated:cpu"], fallback=True)
    stream = lm.generate(PROMPT, max_tokens=100)
    await until(lambda: stream.report.tokens == 64)
    (child,) = set(psutil.Process().children()) - set(others)
    child.kill()
    assert await drain(stream) == greedy(either_folder, PROMPT, 100)


async def test_a_stream_that_the_model_fails_on_ends_alone(engine, tmp_path):
    folder = decoder(tmp_path, "appending", places=np.ones((30, 32), np.float32))
    lm = await engine.load_generator(folder)
    long, short = lm.generate([1] * 25, max_tokens=20), lm.generate([2], max_tokens=20)
    with fails("BAD_DATA"):
        await drain(long)
    assert (long.report.tokens, await drain(short)) == (6, greedy(folder, [2], 20))


async def test_logits_that_are_nan_give_no_token(engine, tmp_path):
    places = np.ones((2048, 32), np.float32)
    places[20:] = np.nan
    lm = await engine.load_generator(decoder(tmp_path, "appending", places=places))
    with fails("OP_FAILED", match="nan"):
        await drain(lm.generate([1] * 25, max_tokens=1))


async def test_a_step_that_meets_a_closing_model_cancels_its_stream(lm, monkeypatch):
    submit = flow.submit

    def as_closing_begins(model, call):
        model.refusal = "it is closed"  # Closing sets this first, and stops the work a moment later.
        submit(model, call)

    monkeypatch.setattr(flow, "submit", as_closing_begins)
    with fails("CANCELLED"):
        await drain(lm.generate(PROMPT, max_tokens=5))


@pytest.mark.parametrize("closed", ["generator", "engine"])
async def test_closing_cancels_running_paused_and_waiting_streams(engine, folder, closed):
    lm = await engine.load_generator(folder, max_streams=2)
    streams = [lm.generate(PROMPT, max_tokens=2000) for _ in range(3)]
    await until(lambda: streams[0].report.tokens == 64)
    await (lm if closed == "generator" else engine).aclose()
    for stream in streams:
        with fails("CANCELLED"):
            await drain(stream)
    with fails("BAD_STATE"):
        lm.generate(PROMPT, max_tokens=1)


async def test_a_stream_keeps_its_generator_open_and_dropping_both_closes_it(engine, folder):
    stream = (await engine.load_generator(folder)).generate(PROMPT, max_tokens=100)
    gc.collect()
    assert len(await drain(stream)) == 100
    del stream
    await until(lambda: gc.collect() is None or not engine.stats().models)


async def test_a_lazy_generator_loads_for_its_streams_and_is_unloaded_between_them(folder):
    async with aionn.Engine(keep_alive=0) as engine:
        lm = await engine.load_generator(folder, lazy=True)
        for _ in range(2):
            await until(lambda: not engine._runtime.budget.used)
            assert await drain(lm.generate(PROMPT, max_tokens=5)) == greedy(folder, PROMPT, 5)


async def test_unloading_drops_the_cache(folder):
    async with aionn.Engine(keep_alive=0) as engine:
        lm = await engine.load_generator(folder)
        for _ in range(3):
            stream = lm.generate(PROMPT, max_tokens=5)
            assert (await drain(stream), stream.report.reused_tokens) == (greedy(folder, PROMPT, 5), 0)
            await until(lambda: not lm.model.loaded)


@pytest.mark.parametrize("batch", [False, True])
async def test_a_generator_shows_its_decoder(engine, folder, batch):
    lm = await engine.load_generator(folder, batch=batch)
    await drain(lm.generate(PROMPT, max_tokens=3))
    assert isinstance(lm.model, aionn.CompiledModel)
    assert (lm.model.stats().completed, lm.has_encoder) == (3, False)


async def test_the_cache_counts_toward_the_memory_limit(folder):
    async with aionn.Engine(memory_limit=8 << 20) as engine:
        assert (await engine.load_generator(folder)).max_length == 512
        with fails("RESOURCE_EXHAUSTED_PERSISTENT", match="Lower max_streams or max_length"):
            await engine.load_generator(folder, max_streams=32, max_length=2048)
        async with await engine.load_generator(folder, max_length=1500):
            with fails("RESOURCE_EXHAUSTED_TRANSIENT"):
                await engine.load_generator(folder, max_length=1500)
        await engine.load_generator(folder, max_length=1500)


def test_it_works_on_trio(folder):
    async def main():
        async with aionn.Engine() as engine:
            lm = await engine.load_generator(folder)
            with trio.move_on_after(0.01):
                await drain(lm.generate(PROMPT, max_tokens=2000))
            assert lm.stats().running == 0
            return await drain(lm.generate(PROMPT, max_tokens=9))

    assert trio.run(main) == greedy(folder, PROMPT, 9)


def renamed(folder, old, new):
    text = onnx.printer.to_text(onnx.load(folder / "model.onnx")).replace(old, new)
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: (folder / "model.onnx").unlink(), "no file for a decoder.*optimum-cli"),
        (lambda folder: (folder / "config.json").unlink(), "sizes of 'past_key'.*genai_config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot be read as JSON"),
        (
            lambda folder: (folder / "config.json").write_text(
                json.dumps({"head_dim": 16, "eos_token_id": "a"})
            ),
            "eos_token_id",
        ),
        (lambda folder: onnx.save(models.mlp(), folder / "model.onnx"), "needs an input 'input_ids'"),
        (lambda folder: renamed(folder, "attention_mask", "image"), "what to feed to its input 'image'"),
        (lambda folder: renamed(folder, "present_key", "other"), "no output 'present_key'"),
    ],
)
async def test_another_model_gets_an_error_that_says_what_is_missing(engine, folder, spoil, cause):
    spoil(folder)
    with fails("BAD_DATA", match=cause):
        await engine.load_generator(folder)
    assert not engine.stats().models


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_length": 5000}, "made for 2,048"),
        ({"max_streams": 0}, "max_streams"),
        ({"outputs": ["a"]}, "no outputs"),
        ({"samples": np.ones(3)}, "no samples"),
        ({"state": True}, "no state"),
        ({"batch": aionn.Batching()}, "no batch"),
    ],
)
async def test_wrong_options_are_refused(engine, folder, options, cause):
    with fails("BAD_DATA", match=cause):
        await engine.load_generator(folder, **options)
