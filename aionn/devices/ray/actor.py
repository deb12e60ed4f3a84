"""The Ray actor that is a replica. A method answers with a `Failure` and never raises."""

from __future__ import annotations

import sys
import threading
from collections import deque
from typing import Any

from aionn.concurrency.signals import Signal
from aionn.devices.hosting.host import Host, open_device
from aionn.devices.hosting.messages import Failure, Traits
from aionn.devices.ray.shipping import pack, unpack
from aionn.types.errors import UnavailableDeviceError, WorkCancelledError

# Beside the threads for runs. A cancellation must not wait behind a model that is being prepared.
THREAD_GROUPS = {"chores": 4, "endings": 1, "signals": 2}
GROUP_OF = {
    "open": "chores",
    "do": "chores",
    "free": "endings",
    "close": "endings",
    "cancel": "signals",
    "live": "signals",
}
_CANCELLATIONS_KEPT = 256


def own_version() -> str:
    return str(sys.modules["aionn"].__version__)


class AionnReplica:
    """Its name is what Ray's dashboard and the process list show."""

    _host: Host

    def __init__(self) -> None:
        self._running: dict[int, Signal[None]] = {}
        self._cancelled: deque[int] = deque(maxlen=_CANCELLATIONS_KEPT)

    def open(self, version: str, recipe: str | bytes, threads: int) -> tuple[Traits, str] | Failure:
        """The device's traits, and the node that it is on."""
        import ray

        try:
            if version != own_version():
                raise UnavailableDeviceError(
                    f"a node has aionn {own_version()}, and this program {version}. Install the same on all."
                )
            device = open_device(recipe, threads)
        except Exception as error:
            return Failure.of(error, "opening it")
        self._host = Host(device)
        return Traits.of(device), ray.get_runtime_context().get_node_id()

    def do(self, operation: str, *arguments: Any) -> Any:
        try:
            return getattr(self._host, operation)(*arguments)
        except BaseException as error:
            return Failure.of(error, f"device {self._host.name!r}")

    def free(self, handle: int) -> None:
        self._host.free(handle)

    def close(self) -> Any:
        return self.do("close")

    def run(self, request: Any) -> Any:
        ticket, *arguments = unpack(request)
        # A cancellation can overtake its run. Each side writes first and reads second, so one sees the other.
        stopped = self._running[ticket] = Signal()
        if ticket in self._cancelled:
            self._stop(ticket)
        try:
            answer = self._host.run(stopped, *arguments)
            return pack(answer, answer[0])
        except BaseException as error:  # Even SystemExit, by which Ray would end the actor.
            return Failure.of(error, f"device {self._host.name!r}")
        finally:
            del self._running[ticket]

    def cancel(self, ticket: int) -> None:
        self._cancelled.append(ticket)
        self._stop(ticket)

    def live(self) -> None:
        """Never returns. Ray fails the call when the actor dies, so even an idle one's death is seen."""
        threading.Event().wait()

    def _stop(self, ticket: int) -> None:
        if (stopped := self._running.get(ticket)) is not None:
            stopped.settle(error=WorkCancelledError("the run was cancelled"))
