"""`Engine.trace`: a timeline in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any, Self

from aionn import loops
from aionn.errors import BadDataError, ResultCode
from aionn.execution.runtime import Runtime
from aionn.execution.timeline import Finished, Span
from aionn.signals import Once, Signal

FORMAT = 1
_MOST_CALLS = 200_000
_CALLS = "calls"

TraceEvent = dict[str, Any]


class Trace:
    """Records from now on. The file is written at the end of its `async with`, or when the engine closes."""

    def __init__(self, runtime: Runtime, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise BadDataError(f"trace takes the path of the file to write, not {path!r}")
        self._runtime = runtime
        self._path = Path(path)
        self._began = perf_counter()
        self._calls: list[tuple[str, float, float, ResultCode, int, tuple[Span, ...]]] = []
        self._dropped = 0
        self._written: Once[None] = Once()
        runtime.check_usable()
        runtime.traces[self._record] = self._finish

    async def __aenter__(self) -> Self:
        # Now, so that a wrong path does not cost a whole recording.
        opened = self._runtime.background.call(lambda: self._write([]))
        try:
            await loops.wait_to_the_end(opened)
            opened.result()
        except BaseException:
            self._runtime.traces.pop(self._record, None)
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        written = self._finish()
        await loops.wait_to_the_end(written)
        written.result()

    def _record(self, call: Finished) -> None:
        if len(self._calls) < _MOST_CALLS:
            self._calls.append(
                (call.model, call.began, call.ended, call.code, call.report.batch_size, tuple(call.spans))
            )
        else:
            self._dropped += 1

    def _finish(self) -> Signal[None]:
        self._runtime.traces.pop(self._record, None)
        return self._written.get(lambda: self._runtime.background.call(lambda: self._write(self._events())))

    def _write(self, events: Any) -> None:
        about = {"producer": "aionn", "format": FORMAT, "dropped_calls": self._dropped}
        try:
            with self._path.open("w", encoding="utf-8") as file:
                file.write(f'{{"otherData": {json.dumps(about)}, "traceEvents": [')
                # One by one, because a single dump of them all would hold the GIL.
                for index, event in enumerate(events):
                    file.write(f"{',' if index else ''}\n{json.dumps(event)}")
                file.write("\n]}\n")
        except OSError as error:
            raise BadDataError(f"cannot write the trace to {str(self._path)!r}: {error.strerror}") from error

    def _events(self) -> Iterator[TraceEvent]:
        """Each device is a process with its workers as threads. Waits overlap, so they are async slices."""
        processes: dict[str, int] = {_CALLS: 1}
        threads: dict[tuple[int, int], int] = {}
        shared: set[Span] = set()
        ids = itertools.count(1)
        for number, (model, began, ended, code, batch_size, spans) in enumerate(self._calls.copy(), start=1):
            about = {"model": model, "call": number}
            yield from self._slice(
                model,
                "call",
                1,
                next(ids),
                began,
                ended,
                about | {"code": code.name, "batch_size": batch_size},
            )
            outgrown: set[int | None] = set()
            for span in spans:
                if span.batch_size > 1:
                    if span in shared:
                        continue
                    shared.add(span)
                process = processes.setdefault(
                    f"device {span.device}" if span.device else _CALLS, len(processes) + 1
                )
                if span.kind in ("fence", "queue"):
                    yield from self._slice(
                        span.kind, span.kind, process, next(ids), span.began, span.ended, about
                    )
                    continue
                code_name = "PREEMPTED" if span.code is None else span.code.name
                details = about | {
                    "step": span.step,
                    "device": span.device,
                    "code": code_name,
                    "batch_size": span.batch_size,
                }
                thread = threads.setdefault((process, span.thread), 1000 + len(threads))
                event = {"pid": process, "tid": thread, "ts": self._micros(span.began), "args": details}
                if span.kind == "fallback":
                    yield event | {"ph": "i", "s": "p", "cat": "fallback", "name": "fallback"}
                    continue
                part = "full fallback" if span.step is None else f"step {span.step}"
                kind = "retry" if span.step in outgrown else "step"
                name = f"{model}: {part}{' retry' if kind == 'retry' else ''}"
                yield event | {
                    "ph": "X",
                    "cat": kind,
                    "name": name,
                    "dur": round((span.ended - span.began) * 1e6, 3),
                }
                outgrown.discard(span.step)
                if span.code is ResultCode.OUTPUT_INSUFFICIENT_SIZE:
                    outgrown.add(span.step)
        for name, process in processes.items():
            yield {
                "ph": "M",
                "name": "process_name",
                "pid": process,
                "tid": 0,
                "ts": 0,
                "args": {"name": name},
            }
        for (process, _), thread in threads.items():
            yield {
                "ph": "M",
                "name": "thread_name",
                "pid": process,
                "tid": thread,
                "ts": 0,
                "args": {"name": "thread"},
            }

    def _slice(
        self,
        name: str,
        kind: str,
        process: int,
        key: int,
        began: float,
        ended: float,
        details: dict[str, Any],
    ) -> Iterator[TraceEvent]:
        event = {"name": name, "cat": kind, "pid": process, "tid": 0, "id": key}
        yield event | {"ph": "b", "ts": self._micros(began), "args": details}
        yield event | {"ph": "e", "ts": self._micros(ended)}

    def _micros(self, moment: float) -> float:
        return round(max(0.0, moment - self._began) * 1e6, 3)
