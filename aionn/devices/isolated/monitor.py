"""The life of one child process, from its start to its reaping, on a thread that lasts as long."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from aionn.concurrency.process import scratch_prefix, start_thread
from aionn.concurrency.signals import Signal
from aionn.devices.hosting.answers import Lost
from aionn.devices.hosting.messages import Failure, Traits
from aionn.devices.isolated.channel import TICK_SECONDS, Channel
from aionn.devices.isolated.liveness import Liveness
from aionn.types.codes import ResultCode
from aionn.types.errors import UnavailableDeviceError, as_shortage

_BOOTSTRAP = Path(__file__).absolute().with_name("bootstrap.py")
_LONGEST_START = 120.0
_LONGEST_DEATH = 5.0
_ROUND_SECONDS = 0.25
# How often a silent child is asked, at the least, before it counts as stuck.
_PINGS = 8


class ProcessMonitor:
    """Linux kills the child when the thread that started it ends, so no worker may be that thread.

    Attributes:
        ready: Gives the traits of the device, once it is open.
        ended: Gives how the child ended, in words, once it has been reaped.
    """

    def __init__(self, name: str, order: tuple[str | bytes, int], stuck_seconds: float) -> None:
        self.ready: Signal[Traits] = Signal()
        self.ended: Signal[str] = Signal()
        self.ended_at = 0.0
        self._name = name
        self._order = order
        self._stuck_seconds = stuck_seconds
        self._was_stuck = False
        self._owner = os.getpid()
        self._process: subprocess.Popen[bytes] | None = None
        self._doomed = threading.Event()
        self.notes, self._their_notes = socket.socketpair(type=socket.SOCK_DGRAM)
        self.notes.setblocking(False)

    def start(self, delay: float, each_round: Callable[[], bool]) -> None:
        """`each_round` is called now and then, and tells whether the child owes an answer."""
        try:
            self._thread = start_thread(f"aionn-{self._name}-monitor", lambda: self._keep(delay, each_round))
        except BaseException:
            self._their_notes.close()
            raise

    @property
    def pid(self) -> int | None:
        return None if self._process is None or self.ended.done else self._process.pid

    @property
    def was_killed(self) -> bool:
        return self._process is not None and self._process.returncode == -signal.SIGKILL

    def kill(self) -> None:
        if os.getpid() == self._owner:
            # Set first and read second, while `_keep` does the reverse: one of the two kills.
            self._doomed.set()
            if self._process is not None:
                self._process.kill()

    def join(self, seconds: float | None = None) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join(seconds)

    def _keep(self, delay: float, each_round: Callable[[], bool]) -> None:
        refusal: BaseException | None = None
        with contextlib.ExitStack() as closing:
            closing.enter_context(self._their_notes)
            try:
                if not self._doomed.wait(delay):
                    ours, theirs = socket.socketpair()
                    lifeline = closing.enter_context(contextlib.closing(Channel(ours, asks=True)))
                    with theirs, self._their_notes:
                        self._process = self._spawn(theirs.fileno(), self._their_notes.fileno())
                    self.ready.settle(self._greet(lifeline, self._process))
                    self._watch(ours, self._process, each_round)
            except (EOFError, ConnectionError):
                pass
            except Exception as error:
                refusal = error
            fate = self._reap()
        refusal = None if self.ready.done else self._why_not_ready(refusal, fate)
        self.ended_at = time.monotonic()
        self.ended.settle(fate)
        self.ready.settle(error=refusal)

    def _spawn(self, lifeline: int, notes: int) -> subprocess.Popen[bytes]:
        if not sys.executable or getattr(sys, "frozen", False):
            raise UnavailableDeviceError("this program has no Python interpreter to start")
        # The last entry finds aionn even if it came from a working directory that has been left since.
        path = [*(entry for entry in sys.path if isinstance(entry, str)), str(_BOOTSTRAP.parents[3])]
        return subprocess.Popen(
            [sys.executable, "-P", str(_BOOTSTRAP), *map(str, (self._owner, lifeline, notes)), *path],
            stdin=subprocess.DEVNULL,
            pass_fds=(lifeline, notes),
            # Out of reach of the terminal's Ctrl-C, which is for the parent to handle.
            start_new_session=True,
            env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"},
        )

    def _greet(self, lifeline: Channel, child: subprocess.Popen[bytes]) -> Traits:
        deadline, liveness = time.monotonic() + _LONGEST_START, Liveness(child.pid, self._stuck_seconds)

        def tick() -> None:
            # It cannot answer a ping yet, and its imports may wait long for a disk.
            self._was_stuck = liveness.is_suspended() and liveness.is_stuck_after(TICK_SECONDS)
            if self._was_stuck or self._doomed.is_set() or child.poll() is not None:
                raise EOFError
            if time.monotonic() > deadline:
                raise UnavailableDeviceError(f"it did not open within {_LONGEST_START:g} s")

        lifeline.send(self._order, tick)
        answer: Traits | Failure = lifeline.receive(tick)
        if isinstance(answer, Failure):
            raise answer._replace(code=ResultCode.UNAVAILABLE_DEVICE).error()
        return answer

    def _watch(
        self, lifeline: socket.socket, child: subprocess.Popen[bytes], owes_answer: Callable[[], bool]
    ) -> None:
        lifeline.settimeout(seconds := min(_ROUND_SECONDS, self._stuck_seconds / _PINGS))
        liveness, was_pinged = Liveness(child.pid, self._stuck_seconds), False
        # Polled too, because a forked process may hold the child's end of the lifeline open.
        while not (self._was_stuck or self._doomed.is_set()) and child.poll() is None:
            try:
                if not lifeline.recv(64):
                    return
                was_pinged = False
            except TimeoutError:
                if not was_pinged:
                    liveness.reset()
                self._was_stuck = was_pinged and liveness.is_stuck_after(seconds)
                was_pinged = owes_answer()

    def _reap(self) -> str:
        """It must not raise, or nobody would learn of the child's end."""
        if self._process is None:
            return "was stopped"
        self._process.kill()
        try:
            status = self._process.wait(max(self._stuck_seconds, _LONGEST_DEATH))
        except subprocess.TimeoutExpired:
            return "hangs in the kernel, where it cannot be killed"
        with contextlib.suppress(OSError):  # There is no descriptor, or no temporary folder.
            for leftover in Path(tempfile.gettempdir()).glob(f"{scratch_prefix(self._process.pid)}*"):
                shutil.rmtree(leftover, ignore_errors=True)
        if self._was_stuck:
            return f"was killed, because it showed no sign of life for {self._stuck_seconds:g} s"
        if status >= 0:
            return f"exited with status {status}"
        names = {member.value: member.name for member in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"

    def _why_not_ready(self, error: BaseException | None, fate: str) -> BaseException:
        if error and (shortage := as_shortage(error, f"starting device {self._name!r}")):
            return shortage
        reason = None if error is None else str(error)
        with contextlib.suppress(OSError):
            reason = reason or self.notes.recv(4096).decode(errors="replace")
        if not reason and (self._process is None or self.was_killed):
            return Lost(begun=False)
        refusal = UnavailableDeviceError(
            f"device {self._name!r} cannot start: {reason or f'its process {fate}'}"
        )
        refusal.__cause__ = error and (error.__cause__ or error)
        return refusal
