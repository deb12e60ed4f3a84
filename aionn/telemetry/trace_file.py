"""Recorded calls as a file in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from aionn.telemetry.spans import Span
from aionn.types.codes import ResultCode
from aionn.types.errors import BadDataError, as_shortage

FORMAT = 1
_CALLS = "calls"

TraceEvent = dict[str, Any]


class TracedCall(NamedTuple):
    model: str
    began: float
    ended: float
    code: ResultCode
    batch_size: int
    spans: tuple[Span, ...]


def write_trace(path: Path, calls: Sequence[TracedCall], began: float, dropped: int) -> None:
    """Blocks. Times in the file count from `began`."""
    about = {"producer": "aionn", "format": FORMAT, "dropped_calls": dropped}
    try:
        with path.open("w", encoding="utf-8") as file:
            file.write(f'{{"otherData": {json.dumps(about)}, "traceEvents": [')
            # One by one, because a single dump of them all would hold the GIL.
            for index, event in enumerate(_Tracks(began).events(calls)):
                file.write(f"{',' if index else ''}\n{json.dumps(event)}")
            file.write("\n]}\n")
    except OSError as error:
        unwritable = BadDataError(f"cannot write the trace to {str(path)!r}: {error.strerror}")
        raise as_shortage(error, "writing the trace") or unwritable from error


class _Tracks:
    """Each device is a process with its workers as threads. Waits overlap, so they are async slices."""

    def __init__(self, began: float) -> None:
        self._began = began
        self._processes: dict[str, int] = {_CALLS: 1}
        self._threads: dict[tuple[int, int], int] = {}
        self._shared: set[Span] = set()
        self._ids = itertools.count(1)

    def events(self, calls: Sequence[TracedCall]) -> Iterator[TraceEvent]:
        for number, call in enumerate(calls, start=1):
            yield from self._of_call(call, {"model": call.model, "call": number})
        for name, process in self._processes.items():
            yield _naming("process_name", process, 0, name)
        for (process, _), thread in self._threads.items():
            yield _naming("thread_name", process, thread, "thread")

    def _of_call(self, call: TracedCall, about: dict[str, Any]) -> Iterator[TraceEvent]:
        outcome = {"code": call.code.name, "batch_size": call.batch_size}
        yield from self._slice(call.model, "call", self._processes[_CALLS], call, about | outcome)
        outgrown: set[int | None] = set()
        for span in call.spans:
            if span.batch_size > 1:
                if span in self._shared:
                    continue
                self._shared.add(span)
            track = f"device {span.device}" if span.device else _CALLS
            process = self._processes.setdefault(track, len(self._processes) + 1)
            if span.kind in ("fence", "queue"):
                yield from self._slice(span.kind, span.kind, process, span, about)
            elif span.kind == "fallback":
                moment = {"ph": "i", "s": "p", "cat": "fallback", "name": "fallback"}
                yield self._on_thread(span, process, about) | moment
            else:
                part = "full fallback" if span.step is None else f"step {span.step}"
                retry = span.step in outgrown
                yield self._on_thread(span, process, about) | {
                    "ph": "X",
                    "cat": "retry" if retry else "step",
                    "name": f"{call.model}: {part}{' retry' if retry else ''}",
                    "dur": round((span.ended - span.began) * 1e6, 3),
                }
                outgrown.discard(span.step)
                if span.code is ResultCode.OUTPUT_INSUFFICIENT_SIZE:
                    outgrown.add(span.step)

    def _on_thread(self, span: Span, process: int, about: dict[str, Any]) -> TraceEvent:
        details = about | {
            "step": span.step,
            "device": span.device,
            "code": "PREEMPTED" if span.code is None else span.code.name,
            "batch_size": span.batch_size,
        }
        thread = self._threads.setdefault((process, span.thread), 1000 + len(self._threads))
        return {"pid": process, "tid": thread, "ts": self._micros(span.began), "args": details}

    def _slice(
        self, name: str, kind: str, process: int, time: Span | TracedCall, details: dict[str, Any]
    ) -> Iterator[TraceEvent]:
        event = {"name": name, "cat": kind, "pid": process, "tid": 0, "id": next(self._ids)}
        yield event | {"ph": "b", "ts": self._micros(time.began), "args": details}
        yield event | {"ph": "e", "ts": self._micros(time.ended)}

    def _micros(self, moment: float) -> float:
        return round(max(0.0, moment - self._began) * 1e6, 3)


def _naming(kind: str, process: int, thread: int, name: str) -> TraceEvent:
    return {"ph": "M", "name": kind, "pid": process, "tid": thread, "ts": 0, "args": {"name": name}}
