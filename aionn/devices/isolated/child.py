"""Talking to one child process. Whoever has a request takes a channel, and blocks on it."""

from __future__ import annotations

import contextlib
import itertools
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from aionn.devices.contract import RunContext
from aionn.devices.hosting.answers import Lost
from aionn.devices.hosting.messages import Failure
from aionn.devices.isolated.channel import NO_SIGNAL, TICK_SECONDS, Channel, Tick, send_with
from aionn.devices.isolated.monitor import ProcessMonitor
from aionn.devices.isolated.protocol import NOTE, Note
from aionn.types.codes import ResultCode
from aionn.types.errors import DeadObjectError

T = TypeVar("T")

# How long a cancelled run may go on before its process is killed, and how long if that loses tensors.
_GRACE = 0.5
_GRACE_WITH_TENSORS = 3.0
_QUIT_SECONDS = 2.0
_DYING_SECONDS = 5.0
# A channel that has not been used for this long gives up its segments, unless they are small.
_IDLE_SECONDS = 3.0
_SMALL_BYTES = 1 << 20
# And after this share of that time if they are as large as this.
_LARGE_IDLE_SHARE = 1 / 6
_LARGE_BYTES = 32 << 20
_NOTES_AT_ONCE = 64
# After these, the two ends of a channel may disagree on its segments.
_SPOILING = (ResultCode.UNMAPPABLE, ResultCode.RESOURCE_EXHAUSTED_TRANSIENT)


class _Line(Channel):
    def __init__(self, end: socket.socket, number: int) -> None:
        super().__init__(end, asks=True)
        self.number = number
        self.used_at = 0.0


class Child:
    """It starts after `delay` seconds, and takes requests once its monitor is ready.

    Attributes:
        tensors: The handles of the tensors that live in it.
        served: It has finished a run, so it is no part of a crash loop.
    """

    def __init__(self, name: str, order: tuple[str | bytes, int], delay: float, stuck_seconds: float) -> None:
        self.name = name
        self.tensors: set[int] = set()
        self.served = False
        self.numbers = itertools.count()
        self.monitor = ProcessMonitor(name, order, stuck_seconds)
        self._disowned = self._overdue = False
        self._unanswered: set[int] = set()
        self._idle: deque[_Line] = deque()
        self._unsent: deque[bytes] = deque()
        # Keeps the socket from closing under a sender. Reentrant, because finalizers send notes.
        self._noting = threading.RLock()
        self.monitor.ended.when_done(self._hang_up)
        try:
            self.monitor.start(delay, self._each_round)
        except BaseException:
            self._hang_up()
            raise

    @property
    def gone(self) -> bool:
        return self._disowned or self.monitor.ended.done

    @property
    def replaced(self) -> bool:
        """Whether it ended because a cancelled run would not stop, and so through no other run's fault."""
        return self._overdue and self.monitor.was_killed

    def death(self, consequence: str = "") -> DeadObjectError:
        if self._disowned:
            fate = "belongs to the process that this one was forked from"
        elif self.replaced:
            fate = "was replaced, because a cancelled run did not stop"
        else:
            fate = self.monitor.ended.result()
        return DeadObjectError(f"the process of device {self.name!r} {fate}{consequence}")

    def ask(
        self,
        operation: str,
        arguments: tuple[Any, ...],
        take: Callable[[Any], T],
        context: RunContext | None = None,
    ) -> T:
        """Have the child's `Host` do `operation`. The answer's arrays are good only inside `take`."""
        if self.gone:
            raise Lost(begun=False)
        tick, ticket = self._ticker(context), next(self.numbers)
        line = None
        try:
            self._unanswered.add(ticket)
            line = self._take_line(tick)
            if context is not None:
                number = line.number
                context.on_cancel(lambda: self.note(Note.CANCEL, number, ticket))
            line.send((ticket, operation, arguments), tick)
            answer = line.receive(tick)
        except BaseException as error:
            lost = isinstance(error, EOFError | ConnectionError)
            if lost:
                self.end(_DYING_SECONDS)
            begun = line is not None and line.taken
            if line is not None:
                line.close()
            if lost:
                raise Lost(begun) from None
            raise
        finally:
            self._unanswered.discard(ticket)
        failed = isinstance(answer, Failure)
        try:
            if failed:
                raise answer.error()
            return take(answer)
        finally:
            if failed and answer.code in _SPOILING:
                line.close()
            else:
                self._put_back(line)

    def note(self, kind: Note, number: int = 0, ticket: int = 0) -> None:
        """Never waits for the child. What it has no room for now is sent later."""
        if not self.gone:
            self._unsent.append(NOTE.pack(kind, number, ticket))
            self._send_notes()

    def quit(self) -> None:
        """Ask it to close its device and exit, or kill it if it has not opened one yet."""
        if self.monitor.ready.done:
            self.note(Note.QUIT)
        else:
            self.monitor.kill()

    def end(self, patience: float = _QUIT_SECONDS) -> None:
        """Wait for it to end by itself, then kill it, and return when it has been reaped."""
        self.monitor.join(patience)
        self.monitor.kill()
        self.monitor.join()

    def disown(self) -> None:
        """In a forked process, whose copies of the sockets and segments must not keep them alive."""
        self._disowned = True
        self.monitor.notes.close()
        while self._idle:
            self._idle.pop().disown()

    def _ticker(self, context: RunContext | None) -> Tick:
        cancelled_at = None

        def tick() -> None:
            nonlocal cancelled_at
            if self.gone:
                raise EOFError
            self._send_notes()
            if context is not None and context.cancelled:
                cancelled_at = cancelled_at or time.monotonic()
                if time.monotonic() - cancelled_at > (_GRACE_WITH_TENSORS if self.tensors else _GRACE):
                    self._overdue = True
                    self.monitor.kill()

        return tick

    def _take_line(self, tick: Tick) -> _Line:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        number = next(self.numbers)
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            while not self._try_to_send(NOTE.pack(Note.OPEN, number, 0), theirs):
                time.sleep(TICK_SECONDS)
                tick()
            on_failure.pop_all()
        return _Line(ours, number)

    def _put_back(self, line: _Line) -> None:
        line.used_at = time.monotonic()
        self._idle.append(line)
        # Add it before checking `gone`. The monitor sets that before it closes the lines, so one does.
        if self.gone:
            self._close_lines()

    def _try_to_send(self, notes: bytes, end: socket.socket | None = None) -> bool:
        with self._noting:
            try:
                if end is None:
                    self.monitor.notes.send(notes, NO_SIGNAL)
                else:
                    send_with(self.monitor.notes, notes, [end.fileno()])
            except OSError:  # It is full, or the child is gone, which the monitor will see.
                return False
        return True

    def _send_notes(self) -> None:
        while self._unsent:
            notes: list[bytes] = []
            with contextlib.suppress(IndexError):
                while len(notes) < _NOTES_AT_ONCE:
                    notes.append(self._unsent.popleft())
            if notes and not self._try_to_send(b"".join(notes)):
                self._unsent.extendleft(notes)
                return

    def _each_round(self) -> bool:
        """Whether it owes an answer. It is then asked for a sign of life."""
        self._tidy()
        if owes := bool(self._unanswered):
            self.note(Note.PING)
        return owes

    def _tidy(self) -> None:
        self._send_notes()
        for line in self._idle.copy():
            patience = _IDLE_SECONDS * (_LARGE_IDLE_SHARE if line.shared_bytes > _LARGE_BYTES else 1)
            if line.shared_bytes > _SMALL_BYTES and time.monotonic() - line.used_at > patience:
                with contextlib.suppress(ValueError, IndexError):  # Someone has just taken one.
                    self._idle.remove(line)
                    line.close()

    def _hang_up(self) -> None:
        with self._noting:
            self.monitor.notes.close()
        self._close_lines()

    def _close_lines(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()
