"""Log events: silent by default, and in the caller's context when asked for."""

import asyncio
import logging
import threading

import pytest
import structlog
from structlog.contextvars import bound_contextvars
from structlog.testing import LogCapture

from tests.support import fails, models, scripts, until
from tests.support.gate import begin, gated, x


@pytest.fixture
def events():
    capture = LogCapture()
    structlog.configure(processors=[capture])
    yield capture.entries
    structlog.reset_defaults()


def named(events, name):
    return [event for event in events if event["event"] == name]


async def test_it_prints_nothing_and_configures_nothing():
    lines = await scripts.output_of("""
        import logging, structlog

        async def main():
            graph = "g (int64 i) => (float y) { y = Gather(table, i) }"
            lookup = await aionn.load(models.parse(graph, table=np.float32([1]), unused=np.float32([1])))
            counter = await aionn.load(models.counter())
            calls = [lookup(0), lookup(9), counter.run(models.ENDLESS, timeout=0.02), aionn.load(b"junk")]
            await asyncio.gather(*calls, return_exceptions=True)

        asyncio.run(main())
        print(structlog.is_configured(), logging.root.handlers, logging.getLogger("aionn").level)
        logging.basicConfig(level=logging.INFO)
        asyncio.run(main())
        structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.INFO))
        asyncio.run(main())
    """)
    assert lines == ["False [] 0"]


async def test_a_load_is_logged_in_the_callers_context(engine, events):
    with bound_contextvars(tenant="a"):
        model = await engine.load(models.double())
    (event,) = named(events, "model.loaded")
    assert (event["tenant"], event["model"], event["devices"]) == ("a", model.name, ["cpu"])
    assert event["log_level"] == "debug"
    assert event["seconds"] > 0


async def test_each_run_is_logged_once_in_its_own_callers_context(engine, events):
    model = await engine.load(models.double())

    async def call(request):
        with bound_contextvars(request=request):
            await model.run(x(1))

    await asyncio.gather(*map(call, range(50)))
    for request in range(50, 100):  # By now the model runs on the loop.
        await call(request)
    finished = named(events, "run.finished")
    assert sorted(event["request"] for event in finished) == list(range(100))
    assert all(event["driver_time"] > 0 and event["queued_time"] >= 0 for event in finished)


async def test_a_failure_is_logged_in_its_callers_context_whoever_causes_it(events):
    async with gated() as (gate, model):
        with bound_contextvars(request="closed"):
            running = await begin(model.run(x(1)))
        await gate.holds()
        with bound_contextvars(request="late"), pytest.raises(TimeoutError):
            await model.run(x(2), timeout=0.02)
        with bound_contextvars(request="closer", other=True):
            await model.aclose()
        with fails("CANCELLED"):
            await running
    failed = named(events, "run.failed")
    assert [(event["request"], event["code"]) for event in failed] == [
        ("late", "MISSED_DEADLINE_TRANSIENT"),
        ("closed", "CANCELLED"),
    ]
    assert not any("other" in event for event in failed)


async def test_without_structlog_set_up_events_go_to_the_standard_logger(engine, caplog):
    model = await engine.load(models.double())
    with caplog.at_level(logging.DEBUG, "aionn"), bound_contextvars(request=7):
        await model.run(x(1))
    (message,) = [message for message in caplog.messages if message.startswith("run.finished")]
    assert "request=7" in message


async def test_a_change_of_structlogs_level_holds_from_the_next_call(engine, events):
    model = await engine.load(models.double())
    for level, logged in [(logging.INFO, 0), (logging.DEBUG, 1), (logging.INFO, 1)]:
        structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(level))
        await model.run(x(1))
        assert len(named(events, "run.finished")) == logged


async def test_structlog_on_top_of_the_standard_logger_follows_its_level(engine, events, caplog):
    model = await engine.load(models.double())
    structlog.configure(
        wrapper_class=structlog.stdlib.BoundLogger, logger_factory=structlog.stdlib.LoggerFactory()
    )
    for level, logged in [(logging.INFO, 0), (logging.DEBUG, 1), (logging.INFO, 1)]:
        with caplog.at_level(level, "aionn"):
            await model.run(x(1))
        assert len(named(events, "run.finished")) == logged


async def test_structlogs_generic_wrapper_gets_events_too(engine, events):
    structlog.configure(wrapper_class=structlog.BoundLogger)
    await engine.load(models.double())
    assert [event["log_level"] for event in named(events, "model.loaded")] == ["debug"]


@pytest.mark.usefixtures("events")
async def test_a_processor_that_raises_fails_no_call(engine):
    structlog.configure(processors=[lambda *_: 1 / 0])
    model = await engine.load(models.double())
    for _ in range(10):
        assert (await model.run(x(1)))["y"].item() == 2


async def test_a_stuck_handler_holds_up_no_call_and_no_deadline():
    threads, may_return = [], threading.Event()

    def stuck(_logger, _level, event):
        if event["event"].startswith("run."):
            threads.append(threading.current_thread().name)
            assert may_return.wait(60)
        raise structlog.DropEvent

    async with gated(workers=2) as (gate, model):
        structlog.configure(processors=[stuck])
        try:
            async with asyncio.timeout(20):
                for _ in range(3):
                    with fails("MISSED_DEADLINE_TRANSIENT", "MISSED_DEADLINE_PERSISTENT"):
                        await model.run(x(1), timeout=0.05)
                gate.release()
                assert (await model.run(x(1)))["y"].tolist() == [2]
        finally:
            may_return.set()
        await until(lambda: len(threads) == 4)
    assert set(threads) == {"aionn-log"}
