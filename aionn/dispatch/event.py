"""The event of a started execution."""

from __future__ import annotations

import logging
import os
from functools import partial

from aionn.concurrency import loops
from aionn.concurrency.events import PendingOutput, ThreadBoundEvent
from aionn.concurrency.signals import Once
from aionn.dispatch.model import LoadedModel
from aionn.execution.call import Call
from aionn.inputs import check_chosen
from aionn.memory.tensor import DeviceValue
from aionn.telemetry import log
from aionn.types.errors import AionnError, BadStateError, WorkCancelledError
from aionn.types.outputs import Outputs


class ExecutionEvent(ThreadBoundEvent[Outputs]):
    """Done once its execution has ended and uses no buffer any more."""

    __slots__ = ("_call", "_chosen", "_downloaded", "_model", "_observed")

    def __init__(self, model: LoadedModel, call: Call, chosen: list[str] | None) -> None:
        super().__init__(call)
        self._model = model
        self._call = call
        self._chosen = chosen
        self._observed = False
        self._downloaded: Once[Outputs] | None = None
        # The callback keeps it alive to the end, so that `__del__` sees the outcome.
        call.subscribe(self.done)

    def set(self, value: Outputs | None = None) -> None:
        raise BadStateError("only its execution can signal this event. To stop it, use cancel().")

    def fail(self, error: Exception) -> None:
        raise BadStateError("only its execution can fail this event. To stop it, use cancel().")

    def cancel(self) -> None:
        if not self._signal.done and self._process == os.getpid():
            self._call.cancel()

    def output(self, name: str) -> PendingOutput:
        specs = self._model.graph.outputs
        check_chosen(specs if self._chosen is None else {each: specs[each] for each in self._chosen}, [name])
        self._downloaded = self._downloaded or Once()
        self._call.own_stats().kept_on_device += (name,)
        return PendingOutput(self, specs[name])

    async def wait(self) -> Outputs:
        await loops.wait(self._observe())
        if self._call.own_stats().has_logged:
            await loops.wait(self._model.runtime.logs_sent())
        try:
            outputs = await super().wait()
        except AionnError:
            self._observed = True
            raise
        if self._downloaded is not None and DeviceValue in map(type, outputs.values()):
            background = self._model.runtime.background
            downloaded = self._downloaded.get(partial(background.call, partial(_download, outputs)))
            await loops.wait(downloaded)
            outputs = downloaded.result()
        return outputs if self._chosen is None else outputs._only(self._chosen)

    def _take_failure(self) -> BaseException | None:
        self._observed = True
        return self._signal.error

    def __del__(self) -> None:
        error = self._signal.error
        if self._observed or not isinstance(error, AionnError) or isinstance(error, WorkCancelledError):
            return
        if self._process == os.getpid():
            fields = {"code": error.code.name, "error": str(error)}
            log.emit(logging.ERROR, "failure.unawaited", self._call.variables, **fields)


def _download(outputs: Outputs) -> Outputs:
    """Blocks. The outputs that stayed on their device for a later stage, as arrays."""
    values = {name: each.download() if type(each) is DeviceValue else each for name, each in outputs.items()}
    return Outputs(values, outputs._report)
