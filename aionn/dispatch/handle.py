"""`ModelHandle`: where a user's arguments become a `Call`, and where a task waits for one."""

from __future__ import annotations

import _thread
import contextlib
import weakref
from collections.abc import Awaitable
from typing import Any

from aionn.concurrency import loops
from aionn.dispatch import flow
from aionn.dispatch.model import LoadedModel
from aionn.execution.bindings import Bindings
from aionn.execution.call import Call
from aionn.execution.options import Options
from aionn.execution.profiles import signature
from aionn.inputs import check_chosen
from aionn.types.codes import Priority
from aionn.types.errors import AionnError
from aionn.types.outputs import Outputs


def _close_dropped(model: LoadedModel) -> None:
    # On a new thread, because the collector may have interrupted code that holds one of our locks.
    if model in model.runtime.models and model.runtime.refusal is None:
        with contextlib.suppress(RuntimeError):  # With no thread to be had, closing the engine closes it.
            _thread.start_new_thread(model.close, ("the model was dropped",))


class ModelHandle:
    """Whatever can still call the model holds this. When the last of them goes, the model is closed."""

    def __init__(self, model: LoadedModel, priority: Priority) -> None:
        self.model = model
        self.defaults = Options(None, priority, None)
        dropped = weakref.finalize(self, _close_dropped, model)
        dropped.atexit = False
        # A finalizer keeps its model for good if that leads back here, through a Python op or a traceback.
        model.closed.when_done(dropped.detach)

    def options(self, timeout: Any, priority: Any, loop_timeout: Any) -> Options:
        if timeout is None and priority is None and loop_timeout is None:
            return self.defaults
        return Options(timeout, self.defaults.priority if priority is None else priority, loop_timeout)

    def bind(self, inputs: Any, outputs: Any) -> Bindings:
        """Check names, types, shapes and overlap."""
        model = self.model
        model.check_usable()
        if (profile := model.profiles.get(signature(inputs))) is None:
            return Bindings(model.graph, model.matcher.resolve(inputs), outputs)
        return Bindings(model.graph, inputs, outputs, profile)

    def new_call(self, inputs: Any, buffers: Any, options: Options) -> Call:
        if buffers is None and (profile := self.model.profiles.get(signature(inputs))) is not None:
            return Call(options, inputs.copy(), profile, None)
        return Call.bound(options, self.bind(inputs, buffers))

    def run(self, inputs: Any, outputs: Any, options: Options) -> Awaitable[Outputs]:
        if outputs is not None and isinstance(outputs, list | tuple):
            return self._run_for(check_chosen(self.model.graph.outputs, outputs), inputs, options)
        return self.run_call(self.new_call(inputs, outputs, options))

    async def _run_for(self, chosen: list[str], inputs: Any, options: Options) -> Outputs:
        return (await self.run(inputs, None, options))._only(chosen)

    async def run_call(self, call: Call) -> Outputs:
        model = self.model
        flow.submit(model, call, on_loop=True)
        if not call.done:
            try:
                if call in call.profile.next_turn:
                    await loops.next_turn()
                    if not call.done:
                        flow.resume_on_loop(model, call)
                if not call.done:
                    await loops.wait(call)
            except BaseException as interruption:
                await loops.stop_and_wait(call, call.cancel, interruption)
        if call.stats and call.stats.has_logged:
            await loops.wait(model.runtime.logs_sent())
        try:
            return call.result()
        except AionnError as error:
            # This frame holds the error, and that cycle would keep the inputs until a collection.
            error.__traceback__ = None
            raise
