"""`traceparent`, and the access log."""

import logging

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from aionn.serve import create_app
from tests.serve.helpers import INFER, client_of, data_of, scaler, x_is

TRACE, SPAN = "4b" * 16, "0f" * 8


@pytest.mark.parametrize(
    ("header", "is_valid"),
    [(f"00-{TRACE}-{SPAN}-01", True), (f"00-{'0' * 32}-{SPAN}-01", False), ("00-\x7f", False)],
)
async def test_a_run_is_a_child_of_the_clients_span(engine, monkeypatch, header, is_valid):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    client = client_of(create_app({"m": await engine.load(scaler(2))}))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    assert data_of(await client.post(INFER, json=x_is(1), headers={"traceparent": header})) == [2]
    (run,) = [span for span in exporter.get_finished_spans() if span.name == "aionn.run"]
    parent = run.parent and (f"{run.parent.trace_id:032x}", f"{run.parent.span_id:016x}")
    assert parent == ((TRACE, SPAN) if is_valid else None)


async def test_the_access_log_has_one_line_of_text_for_each_request(engine, caplog):
    model = await engine.load(scaler(2))
    with caplog.at_level(logging.INFO, "aionn"):
        await client_of(create_app({"m": model})).post(INFER, json=x_is(1))
        client = client_of(create_app({"m": model}, access_log=True))
        await client.post(INFER, json=x_is(1), headers={"traceparent": f"00-{TRACE}-{SPAN}-00"})
        await client.get("/a%0Ab%1B[2J?token=secret")
    served, refused = caplog.messages
    assert f"trace_id='{TRACE}' client='127.0.0.1' method='POST' path='{INFER}' status=200" in served
    assert (refused.isprintable(), "status=404" in refused, "secret" in refused) == (True, True, False)
