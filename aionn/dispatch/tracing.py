"""`Engine.trace`: recording the calls that end while it is open."""

from __future__ import annotations

import os
from pathlib import Path
from time import perf_counter

from aionn.concurrency import loops
from aionn.concurrency.signals import Once, Signal
from aionn.execution.runtime import Runtime
from aionn.telemetry.spans import Finished
from aionn.telemetry.trace_file import TracedCall, write_trace
from aionn.types.errors import BadDataError

_MOST_CALLS = 200_000


class Trace:
    """Records from now on. The file is written at the end of its `async with`, or when the engine closes."""

    def __init__(self, runtime: Runtime, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise BadDataError(f"trace takes the path of the file to write, not {path!r}")
        self._runtime = runtime
        self._path = Path(path)
        self._began = perf_counter()
        self._calls: list[TracedCall] = []
        self._dropped = 0
        self._written: Once[None] = Once()
        runtime.check_usable()
        runtime.traces[self._record] = self._finish

    async def __aenter__(self) -> None:
        # Now, so that a wrong path does not cost a whole recording.
        opened = self._write([])
        try:
            await loops.wait_to_the_end(opened)
            opened.result()
        except BaseException:
            self._runtime.traces.pop(self._record, None)
            raise

    async def __aexit__(self, *exception: object) -> None:
        written = self._finish()
        await loops.wait_to_the_end(written)
        written.result()

    def _record(self, call: Finished) -> None:
        if len(self._calls) < _MOST_CALLS:
            size, spans = call.report.batch_size, tuple(call.spans)
            self._calls.append(TracedCall(call.model, call.began, call.ended, call.code, size, spans))
        else:
            self._dropped += 1

    def _finish(self) -> Signal[None]:
        self._runtime.traces.pop(self._record, None)
        return self._written.get(lambda: self._write(self._calls))

    def _write(self, calls: list[TracedCall]) -> Signal[None]:
        return self._runtime.background.call(
            lambda: write_trace(self._path, calls.copy(), self._began, self._dropped)
        )
