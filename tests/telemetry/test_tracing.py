"""`engine.trace`, and OpenTelemetry spans."""

import asyncio
import json

import numpy as np
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import aionn
from aionn.testing import FakeDevice
from tests.support import fails, models

X = {"x": np.array([1, 0, 2], np.float32)}
SPARSE = "g (float[n] x) => (int64[1, m] y) { found = NonZero(x)  y = Neg(found) }"


def events_in(path, **wanted):
    return [e for e in json.loads(path.read_text())["traceEvents"] if wanted.items() <= e.items()]


async def test_a_trace_shows_fences_queueing_retries_and_fallback_on_each_device(tmp_path):
    path, gate = tmp_path / "trace.json", aionn.Event()
    fake = FakeDevice("npu", supports={"NonZero"}, faults=[None, aionn.ResultCode.OP_FAILED])
    async with aionn.Engine([fake]) as engine:
        model = await engine.load(models.parse(SPARSE))
        async with engine.trace(path):
            event = model.execution(X).start_compute_with_dependencies([gate])
            gate.set()
            await event
        await model.run(X)
    names = {event["pid"]: event["args"]["name"] for event in events_in(path, name="process_name")}
    runs = events_in(path, ph="X")
    assert [(names[run["pid"]], run["name"], run["args"]["code"]) for run in runs] == [
        ("device npu", "g: step 0", "OUTPUT_INSUFFICIENT_SIZE"),
        ("device npu", "g: step 0 retry", "OP_FAILED"),
        ("device cpu", "g: step 0", "NO_ERROR"),
        ("device cpu", "g: step 1", "NO_ERROR"),
    ]
    (fallback,) = events_in(path, name="fallback")
    fence, call = events_in(path, cat="fence"), events_in(path, cat="call")
    moments = [call[0], fence[0], fence[1], *runs[:2], fallback, *runs[2:], call[1]]
    assert [event["ts"] for event in moments] == sorted(event["ts"] for event in moments)
    assert [names[event["pid"]] for event in events_in(path, cat="queue", ph="b")].count("device npu") == 2
    assert json.loads(path.read_text())["otherData"]["format"] == 1


async def test_a_batch_is_one_run_and_an_inline_call_is_a_run_too(tmp_path, engine):
    path, x, fake = tmp_path / "trace.json", np.ones((1, 32), np.float32), FakeDevice("npu")
    batched, tiny = (
        await engine.load(models.mlp(), devices=[fake], batch=True),
        await engine.load(models.mlp()),
    )
    async with engine.trace(path):
        async with fake.hold():
            first = batched.execution({"x": x}).start_compute()
            await fake.started()
            others = [batched.execution({"x": x}).start_compute() for _ in range(5)]
        await asyncio.gather(first, *others)
        calls = 1
        while not (await tiny(x)).report.inline:
            calls += 1
    assert [run["args"]["batch_size"] for run in events_in(path, ph="X")] == [1, 5] + [1] * calls
    assert len(events_in(path, cat="call", ph="b")) == 6 + calls


async def test_a_trace_that_is_left_open_is_written_when_the_engine_closes(tmp_path):
    async with aionn.Engine() as engine:
        engine.trace(tmp_path / "trace.json")
        with fails("MISSED_DEADLINE_PERSISTENT"):
            await (await engine.load(models.double())).run(X, timeout=0)
    (call,) = events_in(tmp_path / "trace.json", ph="b")
    assert call["args"]["code"] == "MISSED_DEADLINE_PERSISTENT"


async def test_a_wrong_path_fails_before_anything_is_recorded(tmp_path, engine):
    with fails("BAD_DATA", match="cannot write the trace"):
        async with engine.trace(tmp_path / "missing" / "trace.json"):
            pytest.fail("the block ran")


async def test_opentelemetry_spans_are_children_of_the_callers_span(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    async with aionn.Engine([FakeDevice("npu", faults=[None, aionn.ResultCode.OP_FAILED])]) as engine:
        model = await engine.load(models.double())
        await model.run(X)
        # The global provider can be set only once in a process.
        monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
        with provider.get_tracer("app").start_as_current_span("request") as request:
            await model.run(X)
    spans = exporter.get_finished_spans()
    (run,) = [span for span in spans if span.name == "aionn.run"]
    assert run.parent.span_id == request.get_span_context().span_id
    assert run.attributes["aionn.fell_back"]
    assert [event.name for event in run.events] == ["aionn.fallback"]
    steps = [span for span in spans if span.name == "aionn.step"]
    assert [(s.attributes["aionn.device"], s.status.is_ok) for s in steps] == [("npu", False), ("cpu", True)]
    assert all(run.start_time <= s.start_time <= s.end_time <= run.end_time for s in steps)
