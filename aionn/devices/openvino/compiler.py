"""From a graph, or from a saved file, to a model that is compiled with its guards."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aionn.devices.openvino.guards import Check, add_guards
from aionn.devices.openvino.runtime import native
from aionn.errors import OpFailedError
from aionn.graph import Graph

FORMAT = 1
"""Of a saved file: a line of JSON, and then OpenVINO's export. A change to the guards needs a new one."""


class Compiled(NamedTuple):
    model: Any
    checks: list[Check]


class Compiler:
    """`threads` is how many cores to use, or None for a device that is not the CPU."""

    def __init__(
        self, ov: Any, core: Any, device: str, config: Mapping[str, Any], threads: int | None
    ) -> None:
        self.threads = threads
        self._ov = ov
        self._core = core
        self._device = device
        self._config = config

    def compile(self, graph: Graph, *, side_by_side: bool = False) -> Compiled:
        """`side_by_side` is for several runs at once, with one thread each."""
        with graph.open() as source, native(f"compile {graph.name}"):
            model = self._core.read_model(source)
            checks = add_guards(self._ov, model)
            return Compiled(
                self._core.compile_model(model, self._device, self._settings(side_by_side)), checks
            )

    def save(self, compiled: Compiled, path: Path) -> None:
        with path.open("wb") as file, native("export a compiled model"):
            file.write(json.dumps({"format": FORMAT, "checks": compiled.checks}).encode() + b"\n")
            export = io.BytesIO()
            compiled.model.export_model(export)
            file.write(export.getbuffer())

    def restore(self, path: Path) -> Compiled:
        with path.open("rb") as file, native("import a compiled model"):
            header = json.loads(file.readline())
            if header["format"] != FORMAT:
                raise OpFailedError(f"{str(path)!r} has format {header['format']}, and not {FORMAT}")
            export = self._ov.Tensor(self._ov.Type.u8, [path.stat().st_size - file.tell()])
            file.readinto(np.asarray(export.data).data)
            model = self._core.import_model(export, self._device, self._settings(side_by_side=False))
        return Compiled(model, [Check(*check) for check in header["checks"]])

    def _settings(self, side_by_side: bool) -> dict[str, Any]:
        settings: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
        if self.threads is not None:
            settings |= {
                "INFERENCE_NUM_THREADS": self.threads,
                "NUM_STREAMS": str(self.threads if side_by_side else 1),
                # The cores are shared with other models, and the threads that call it are the engine's.
                "ENABLE_CPU_PINNING": False,
            }
        return settings | dict(self._config)
