"""Events as file descriptors, and file descriptors as events."""

import asyncio
import gc
import io
import os
import socket
import sys
import threading

import pytest

import aionn
from tests.dispatch.fences.support import chain, increment, readable
from tests.support import fails, models, scripts, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's eventfd, pipes and fork")


@pytest.fixture
def pipe():
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as reader, open(writing, "wb", buffering=0) as writer:
        yield reader, writer


def watchers():
    return [thread for thread in threading.enumerate() if thread.name == "aionn-fds"]


@pytest.mark.parametrize("end", [aionn.Event.set, aionn.Event.cancel, lambda event: event.fail(KeyError())])
def test_an_events_descriptor_is_readable_from_its_end_on(end):
    early, late = aionn.Event(), aionn.Event()
    assert early.fileno() == early.fileno()
    assert not readable(early)
    for event in (early, late):
        end(event)
        os.read(event.fileno(), 8)
        assert readable(event)


async def test_an_eventfd_opens_a_chain_and_is_not_read(engine):
    counter = os.eventfd(0)
    tail = chain(await engine.load(increment()), aionn.Event.from_fd(counter), 3)[-1]
    gc.collect()
    assert not readable(tail, 0.01)
    os.eventfd_write(counter, 5)
    assert (await tail)["y"] == 3
    assert os.eventfd_read(counter) == 5
    os.close(counter)


async def test_it_watches_a_duplicate(pipe):
    reader, writer = pipe
    event = aionn.Event.from_fd(reader)
    reader.close()
    writer.write(b"!")
    assert await event is None


async def test_another_process_signals_through_a_pipe_and_waits_for_the_answer(engine, pipe):
    reader, writer = pipe
    tail = chain(await engine.load(increment()), aionn.Event.from_fd(reader), 2)[-1]
    program = (
        f"import os, select; os.write({writer.fileno()}, b'!'); select.select([{tail.fileno()}], [], [])"
    )
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", program, pass_fds=[writer.fileno(), tail.fileno()]
    )
    assert await child.wait() == 0
    assert tail.done()
    assert (await tail)["y"] == 2


async def test_a_writer_that_dies_without_writing_fails_the_event(pipe):
    reader, writer = pipe
    event = aionn.Event.from_fd(reader)
    child = await asyncio.create_subprocess_exec(sys.executable, "-c", "", stdout=writer)
    writer.close()
    with fails("DEAD_OBJECT"):
        await event
    await child.wait()


async def test_a_writer_that_writes_and_closes_signals(pipe):
    reader, writer = pipe
    writer.write(b"!")
    writer.close()
    await aionn.Event.from_fd(reader)
    assert reader.read() == b"!"


async def test_a_socket_and_another_event_can_be_watched():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        second = aionn.Event.from_fd(aionn.Event.from_fd(ours))
        gc.collect()
        assert not readable(second, 0.01)
        theirs.send(b"!")
        await second


def test_what_can_never_be_read_is_refused(pipe):
    reader, writer = pipe
    reader.close()
    for source in (-1, 10**6, 2**70, True, "0", None, 1.5, io.BytesIO(), reader, writer):
        with fails("BAD_DATA", match="not a file descriptor that can be read"):
            aionn.Event.from_fd(source)


async def test_one_thread_watches_all_and_nothing_is_left_behind(pipe, engine):
    reader, writer = pipe
    await engine.load(models.double())  # An event loop keeps one descriptor from its first wait on.
    gc.collect()
    await until(lambda: not watchers())
    before = len(os.listdir("/proc/self/fd"))
    signalled, cancelled, dropped = ([aionn.Event.from_fd(reader) for _ in range(30)] for _ in range(3))
    pending = aionn.Event()
    assert not any(readable(event) for event in [pending, *signalled, *cancelled])
    assert len(watchers()) == 1
    del dropped, pending
    while cancelled:
        cancelled.pop().cancel()
    await until(lambda: len(os.listdir("/proc/self/fd")) <= before + 2 * len(signalled) + 2)
    writer.write(b"!")
    await asyncio.gather(*signalled)
    signalled.clear()
    await until(lambda: not watchers() and len(os.listdir("/proc/self/fd")) <= before)


async def test_running_out_of_descriptors_is_a_clear_error_that_passes():
    lines = await scripts.output_of("""
        import resource

        async def main():
            reader, writer = os.pipe()
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            for room in (0, 1):
                resource.setrlimit(resource.RLIMIT_NOFILE, (writer + 1 + room, limits[1]))
                try:
                    aionn.Event.from_fd(reader)
                except aionn.AionnError as error:
                    print(error.code.name)
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            os.write(writer, b"!")
            print(await aionn.Event.from_fd(reader))

        asyncio.run(main())
    """)
    assert lines == ["RESOURCE_EXHAUSTED_TRANSIENT", "RESOURCE_EXHAUSTED_TRANSIENT", "None"]


async def test_after_a_fork_pending_events_say_why_not_and_fresh_ones_work():
    lines = await scripts.output_of("""
        import gc, signal, warnings

        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        reader, writer = os.pipe()

        async def start():
            model = await aionn.load(models.double())
            ended, fence = model.execution(x(1)).start_compute(), aionn.Event.from_fd(reader)
            await ended
            return ended, fence, model.execution(x(2)).start_compute_with_dependencies([fence])

        async def child():
            print("ended:", (await ended)["y"])
            for event in (fence, waiting):
                try:
                    await event
                except aionn.BadStateError as error:
                    print("refused:", "fork" in str(error))
            waiting.cancel()
            fresh = aionn.Event.from_fd(reader)
            os.write(writer, b"!")
            print("fresh:", await fresh)

        ended, fence, waiting = asyncio.run(start())
        if not (pid := os.fork()):
            signal.alarm(30)
            asyncio.run(child())
            del ended, fence, waiting
            gc.collect()
            os._exit(0)
        print("status:", os.waitpid(pid, 0)[1], asyncio.run(waiting.wait())["y"])
    """)
    assert lines == ["ended: [2.]", "refused: True", "refused: True", "fresh: None", "status: 0 [4.]"]
