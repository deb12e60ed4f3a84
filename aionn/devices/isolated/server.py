"""The child process: a thread for each channel, one that reads notes, and the main one that frees things."""

from __future__ import annotations

import os
import queue
import socket
import threading
from typing import Any

from aionn.concurrency.signals import Signal
from aionn.devices.hosting.host import Host, open_device
from aionn.devices.hosting.messages import Failure, Traits
from aionn.devices.isolated.channel import Channel, receive_with
from aionn.devices.isolated.protocol import NOTE, Note
from aionn.types.errors import WorkCancelledError

# Only Linux kills the child along with its parent. Elsewhere the child has to look.
_ORPHAN_CHECK_SECONDS = 0.5


def serve(parent: int, lifeline_descriptor: int, notes_descriptor: int) -> None:
    """Return when told to quit. The lifeline stays open until the process ends, which is how that is seen."""
    lifeline = Channel(socket.socket(fileno=os.dup(lifeline_descriptor)), asks=False)
    server = _Server(parent, lifeline_descriptor, socket.socket(fileno=os.dup(notes_descriptor)))
    threading.Thread(target=server.read_notes, name="aionn-notes", daemon=True).start()
    inner, threads = lifeline.receive()
    try:
        device = open_device(inner, threads)
    except Exception as error:
        lifeline.send(Failure.of(error, "opening it"))
        return
    server.host = Host(device)
    lifeline.send(Traits.of(device))
    while (handle := server.unwanted.get()) is not None:
        server.host.free(handle)
    server.host.close()


class _Server:
    host: Host

    def __init__(self, parent: int, lifeline: int, notes: socket.socket) -> None:
        self._lifeline = lifeline
        self._parent = parent
        self._notes = notes
        self._desks: dict[int, _Desk] = {}
        # Freeing may block, and a cancellation must not wait behind it.
        self.unwanted: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def read_notes(self) -> None:
        self._notes.settimeout(_ORPHAN_CHECK_SECONDS)
        try:
            while os.getppid() == self._parent:
                descriptors: list[int] = []
                try:
                    notes = receive_with(self._notes, descriptors)
                except TimeoutError:
                    continue
                for kind, number, ticket in NOTE.iter_unpack(notes):
                    self._follow(kind, number, ticket, descriptors)
        finally:
            os._exit(1)

    def _follow(self, kind: int, number: int, ticket: int, descriptors: list[int]) -> None:
        if kind == Note.OPEN:
            self._desks[number] = _Desk(Channel(socket.socket(fileno=descriptors[0]), asks=False), self.host)
            threading.Thread(target=self._staff, args=(number,), name="aionn-channel", daemon=True).start()
        elif kind == Note.CANCEL:
            if (desk := self._desks.get(number)) is not None:
                desk.cancel(ticket)
        elif kind == Note.PING:
            os.write(self._lifeline, b".")
        else:
            self.unwanted.put(number if kind == Note.FREE else None)

    def _staff(self, number: int) -> None:
        desk = self._desks[number]
        try:
            while True:
                desk.answer_one()
        except (EOFError, ConnectionError):
            pass
        finally:
            del self._desks[number]
            desk.channel.close()


class _Desk:
    """Answers the requests of one channel, whose tickets only go up."""

    def __init__(self, channel: Channel, host: Host) -> None:
        self.channel = channel
        self._host = host
        self._cancelled = -1
        self._current: tuple[int, Signal[None]] = -1, Signal()

    def cancel(self, ticket: int) -> None:
        # A note can overtake its request. Each side writes first and reads second, so one sees the other.
        self._cancelled = max(self._cancelled, ticket)
        self._stop_if_cancelled()

    def answer_one(self) -> None:
        try:
            request = self.channel.receive()
        except (EOFError, ConnectionError):
            raise
        except Exception as error:
            self.channel.send(Failure.of(error, "reading a request in the child process"))
            return
        answer = self._answer(*request)
        try:
            self.channel.send(answer)
        except ConnectionError:
            raise
        except Exception as error:
            self.channel.send(Failure.of(error, "sending results from the child process"))

    def _answer(self, ticket: int, operation: str, arguments: tuple[Any, ...]) -> Any:
        stopped: Signal[None] = Signal()
        self._current = ticket, stopped
        self._stop_if_cancelled()
        try:
            if operation == "run":
                return self._host.run(stopped, *arguments)
            return getattr(self._host, operation)(*arguments)
        except BaseException as error:  # Even SystemExit, which would end only this thread.
            if self._host.is_lost:
                # The engine takes this for a crash, and starts another child.
                os.write(2, f"{error}\n".encode(errors="replace"))
                os._exit(1)
            return Failure.of(error, f"device {self._host.name!r}")

    def _stop_if_cancelled(self) -> None:
        ticket, stopped = self._current
        if ticket == self._cancelled:
            stopped.settle(error=WorkCancelledError("the run was cancelled"))
