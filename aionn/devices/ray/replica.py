"""Talking to one actor. No thread waits inside Ray: each answer settles a signal."""

from __future__ import annotations

import contextlib
import functools
import time
from concurrent.futures import Future
from typing import Any

from aionn.concurrency.signals import Signal
from aionn.devices.hosting.answers import Lost
from aionn.devices.hosting.messages import Failure
from aionn.devices.ray.actor import GROUP_OF, THREAD_GROUPS, AionnReplica, own_version
from aionn.devices.ray.session import Session
from aionn.devices.ray.spec import PoolSpec

# How long a cancelled run may go on before its replica is replaced, which takes seconds too.
_GRACE = 2.0
# An actor's threads are fixed before its device can say how many runs it takes.
_LEAST_THREADS = 8


class Replica:
    """It starts as soon as the cluster has room for it.

    Attributes:
        opened: What the actor's `open` gave.
        gone: Why it is of no more use.
        dead: Fails once Ray has seen its process end.
        busy: The runs that it was given and has not finished, cancelled ones too.
        programs: What it has been asked to prepare, by handle.
        served: It has finished a run, so it is no part of a crash loop.
    """

    def __init__(self, session: Session, spec: PoolSpec) -> None:
        self.node = ""
        self.busy = 0
        self.programs: dict[int, Signal[Any]] = {}
        self.served = False
        self.most_runs = max(_LEAST_THREADS, spec.threads)
        self.gone: Signal[str] = Signal()
        self._session = session
        self._name = spec.name
        self._cancelled_at: dict[Signal[Any], float] = {}
        self._blameless = False
        needs = dict(spec.needs)
        with session as ray:
            self._actor = (
                _actor_class(ray)
                .options(
                    num_cpus=needs.pop("CPU", 0),
                    num_gpus=needs.pop("GPU", 0),
                    resources=needs,
                    max_concurrency=self.most_runs,
                    scheduling_strategy="SPREAD",
                    enable_task_events=False,
                )
                .remote()
            )
        self.opened = self.ask("open", own_version(), spec.recipe, spec.threads)
        self.dead = self.ask("live", outlasts_us=True)

    def ask(self, method: str, *arguments: Any, outlasts_us: bool = False) -> Signal[Any]:
        """Call the actor. The signal fails with `Lost` once it is gone, or only once Ray says so too."""
        answer: Signal[Any] = Signal()
        if self.gone.done:
            answer.settle(error=Lost(begun=False))
            return answer
        lose = functools.partial(self._lose, answer)
        hear = functools.partial(self._hear, answer, lose)
        try:
            with self._session:
                getattr(self._actor, method).remote(*arguments).future().add_done_callback(hear)
        except Exception as error:
            self._fail(answer, error)
            return answer
        if not outlasts_us:
            self.gone.when_done(lose)
            if answer.done:
                self.gone.unsubscribe(lose)
        return answer

    def cancel(self, ticket: int, answer: Signal[Any]) -> None:
        self._cancelled_at[answer] = time.monotonic()
        answer.when_done(lambda: self._cancelled_at.pop(answer))
        self.ask("cancel", ticket)

    def check(self) -> None:
        """Give it up if its session has ended, or a cancelled run will not stop."""
        if self._session.ended:
            self.gone.settle("the Ray session has ended")
        elif any(time.monotonic() - at > _GRACE for at in self._cancelled_at.copy().values()):
            self._blameless = not self.gone.done
            self.gone.settle("a cancelled run did not stop")

    def kill(self) -> None:
        self.gone.settle("its device was closed")
        # Without a session, or without an actor, there is nothing left to end.
        with contextlib.suppress(Exception), self._session as ray:
            ray.kill(self._actor)

    def _lose(self, answer: Signal[Any]) -> None:
        # If we ended it for another run's sake, this one cannot be why.
        answer.settle(error=Lost(begun=not self._blameless))

    def _hear(self, answer: Signal[Any], lose: Any, future: Future[Any]) -> None:
        self.gone.unsubscribe(lose)
        if (error := future.exception()) is not None:
            self._fail(answer, error)
        elif isinstance(result := future.result(), Failure):
            answer.settle(error=result.error())
        else:
            answer.settle(result)

    def _fail(self, answer: Signal[Any], error: BaseException) -> None:
        kinds = self._session.ray.exceptions
        deaths = (
            kinds.RayActorError,
            kinds.ActorHandleNotFoundError,
            kinds.ActorUnschedulableError,
            kinds.NodeDiedError,
            kinds.ObjectLostError,
            kinds.OutOfMemoryError,
            kinds.RuntimeEnvSetupError,
        )
        if self._session.ended or (isinstance(error, deaths) and not isinstance(error, kinds.RayTaskError)):
            self.gone.settle(" ".join(str(error).split()))
            self._lose(answer)
        else:
            answer.settle(
                error=self._session.translated(error, f"a call to a replica of device {self._name!r}")
            )


@functools.cache
def _actor_class(ray: Any) -> Any:
    for method, group in GROUP_OF.items():
        ray.method(concurrency_group=group)(getattr(AionnReplica, method))
    return ray.remote(concurrency_groups=THREAD_GROUPS)(AionnReplica)
