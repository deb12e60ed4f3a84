"""One compiled model and its inference requests."""

from __future__ import annotations

from typing import Any

import numpy as np

from aionn.devices.contract import RunContext
from aionn.devices.openvino.compiler import Compiled
from aionn.types.errors import WorkCancelledError
from aionn.types.tensors import Array


class Requests:
    """A request serves one run at a time.

    Attributes:
        spoilt: A run was cancelled or failed half way. That leaves some nodes of a dynamic model with the
            shapes of that run and others with those of the one before, for every request and for good.
    """

    def __init__(self, compiled: Compiled) -> None:
        self.compiled = compiled
        self.spoilt = False
        self._output_count = len(compiled.model.outputs)
        self._idle: list[Any] = []

    def run(self, arrays: list[Array], context: RunContext, *, interruptible: bool) -> list[Array]:
        try:
            request = self._idle.pop()
        except IndexError:
            request = self.compiled.model.create_infer_request()
        # Copied both ways: a request writes over memory that it has once shared, in later runs too.
        for position, array in enumerate(arrays):
            tensor = request.get_input_tensor(position)
            tensor.shape = array.shape
            np.copyto(tensor.data, array, casting="no")
        if not context.cancelled:
            self._infer(request, context, interruptible)
        # A cancellation may still be on its way to this request, so it must not serve another run.
        if context.cancelled:
            raise WorkCancelledError("the run was cancelled")
        results = [request.get_output_tensor(position).data.copy() for position in range(self._output_count)]
        self._idle.append(request)
        if (checks := self.compiled.checks) and (failed := results.pop()).any():
            raise checks[failed.argmax()].error()
        return results

    def _infer(self, request: Any, context: RunContext, interruptible: bool) -> None:
        running = [request]
        try:
            if interruptible:
                # Not `infer`, which ignores `cancel` if it has one thread, or has not quite begun.
                request.start_async()
                context.on_cancel(lambda: [each.cancel() for each in running])
                request.wait()
            else:
                request.infer(share_outputs=True)
        except Exception:
            self.spoilt = self.compiled.dynamic
            raise
        finally:
            running.clear()
