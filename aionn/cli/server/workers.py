"""`--workers`: several serving processes behind one port, and the parent that starts and stops them.

The kernel deals out the connections. A worker that dies ends the server, as a crash does with one process: a
new one might load other files than the rest have.
"""

from __future__ import annotations

import asyncio
import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import aionn
from aionn.cli.server import process
from aionn.cli.server.peers import join_peers
from aionn.cli.server.ports import Address, Ports
from aionn.cli.server.settings import Settings
from aionn.serve.core.server import Server


def run_workers(settings: Settings, ports: Ports) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    context = multiprocessing.get_context("spawn")
    workers: dict[Connection, BaseProcess] = {}
    stopping = threading.Event()

    def forward(number: int, _frame: object = None) -> None:
        if number == signal.SIGTERM:
            stopping.set()
        for worker in workers.values():
            if worker.pid is not None and worker.is_alive():
                os.kill(worker.pid, number)

    with tempfile.TemporaryDirectory(prefix="aionn-") as folder:
        sockets = [f"{folder}/{index}" for index in range(settings.workers)]
        # The workers inherit this, until they have their own handlers.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, forward)
        try:
            for own in sockets:
                link, theirs = context.Pipe()
                arguments = (
                    settings,
                    ports.addresses,
                    theirs,
                    own,
                    [each for each in sockets if each != own],
                )
                workers[link] = context.Process(target=_work, args=arguments, name="aionn-worker")
                workers[link].start()
                theirs.close()
            signal.signal(signal.SIGHUP, forward)
            _hear_from_all(workers)
            ports.release()
            for link in workers:
                link.send(None)
            _hear_from_all(workers)
            ports.announce(is_guarded=settings.token is not None)
            _hear_from_all(workers)
        except (aionn.AionnError, OSError):
            if not stopping.is_set():
                raise
        finally:
            _end(list(workers.values()), lambda: forward(signal.SIGTERM))


def _hear_from_all(workers: dict[Connection, BaseProcess]) -> None:
    """Each sends None when it has come one step further, or the message of its error."""
    waiting = list(workers)
    while waiting:
        ready = wait(list(workers))
        for link in [link for link in workers if link in ready]:
            try:
                message = link.recv()
            except (EOFError, OSError):
                workers[link].join()
                message = f"a worker ended with status {workers[link].exitcode}, so the server stops"
            if message is not None:
                raise aionn.OpFailedError(message)
            waiting.remove(link)


def _end(workers: Sequence[BaseProcess], ask: Callable[[], None]) -> None:
    started = [worker for worker in workers if worker.pid is not None]
    try:
        ask()
        for worker in started:
            worker.join()
    finally:  # A second Ctrl-C.
        for worker in started:
            worker.kill()


class _Parent:
    def __init__(self, link: Connection, own: str, others: Sequence[str]) -> None:
        self._link, self._own, self._others = link, own, others

    async def loaded(self, server: Server) -> None:
        self._peers = await join_peers(server, self._own, self._others)
        self._link.send(None)
        await asyncio.to_thread(self._link.recv)

    def listening(self, stop: Callable[[], object]) -> None:
        loop, descriptor = asyncio.get_running_loop(), self._link.fileno()

        def orphaned() -> None:
            loop.remove_reader(descriptor)
            stop()

        self._link.send(None)
        loop.add_reader(descriptor, orphaned)


def _work(
    settings: Settings, addresses: Sequence[Address], link: Connection, own: str, others: Sequence[str]
) -> None:
    # Ctrl-C reaches every process of the terminal, and the parent decides.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    process.start_logging()
    try:
        process.run_loop(process.serve(settings, addresses, _Parent(link, own, others)))
    except (aionn.AionnError, OSError, EOFError, MemoryError) as error:
        with contextlib.suppress(OSError):
            link.send(str(error))
        sys.exit(1)
