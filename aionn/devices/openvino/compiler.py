"""From a graph, or from a saved file, to a model that is compiled with its guards."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from onnx import ModelProto

from aionn.concurrency import process
from aionn.devices.openvino.guards import Check, add_guards
from aionn.devices.openvino.repairs import repair
from aionn.devices.openvino.runtime import native
from aionn.graph import Graph
from aionn.graph.writing import written_out
from aionn.types.errors import OpFailedError

FORMAT = 6
"""Of a saved file: a line of JSON, and then OpenVINO's export. New guards or repairs need a new one."""


class Compiled(NamedTuple):
    """`dynamic` says that some shape in it varies. `source` is what was compiled, or None if restored."""

    model: Any
    checks: list[Check]
    dynamic: bool
    source: Any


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

    def compile(self, graph: Graph, **settings: Any) -> Compiled:
        with _opened(graph) as onnx_model, native(f"compile {graph.name}"):
            source = self._core.read_model(onnx_model)
            repair(self._ov, source)
            full_range = self._config.get("INFERENCE_PRECISION_HINT") in ("f32", "bf16")
            checks = add_guards(self._ov, source, full_range=full_range)
            return Compiled(self._compile(source, settings), checks, source.is_dynamic(), source)

    def again(self, graph: Graph, earlier: Compiled, *, side_by_side: bool = False) -> Compiled:
        """`side_by_side` is for several runs at once, with one thread each."""
        settings = {"NUM_STREAMS": str(self.threads)} if side_by_side else {}
        if earlier.source is None:
            return self.compile(graph, **settings)
        with native(f"compile {graph.name}"):
            return earlier._replace(model=self._compile(earlier.source, settings))

    def compile_and_save(self, graph: Graph, path: Path) -> Compiled:
        """It writes no file if the device cannot export."""
        # By way of OpenVINO's own cache, because `export_model` copies the weights while it holds the GIL.
        with tempfile.TemporaryDirectory(prefix=process.scratch_prefix(os.getpid())) as folder:
            compiled = self.compile(graph, CACHE_DIR=folder)
            header = {"format": FORMAT, "checks": compiled.checks, "dynamic": compiled.dynamic}
            for entry in Path(folder).glob("*.blob"):
                with entry.open("rb") as export, path.open("wb") as file:
                    export.readline()  # That cache's own header.
                    file.write(json.dumps(header).encode() + b"\n")
                    shutil.copyfileobj(export, file)
        return compiled

    def restore(self, path: Path) -> Compiled:
        with path.open("rb") as file, native("import a compiled model"):
            header = json.loads(file.readline())
            if header["format"] != FORMAT:
                raise OpFailedError(f"{str(path)!r} has format {header['format']}, and not {FORMAT}")
            export = self._ov.Tensor(self._ov.Type.u8, [os.fstat(file.fileno()).st_size - file.tell()])
            file.readinto(export.data)
            model = self._core.import_model(export, self._device, self._settings())
        return Compiled(model, [Check(*check) for check in header["checks"]], header["dynamic"], None)

    def _compile(self, source: Any, settings: Mapping[str, Any]) -> Any:
        return self._core.compile_model(source, self._device, {**self._settings(), **settings})

    def _settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
        if self.threads is not None:
            # No pinning: the cores are shared with other models, and the calling threads are the engine's.
            settings |= {
                "INFERENCE_NUM_THREADS": self.threads,
                "NUM_STREAMS": "1",
                "ENABLE_CPU_PINNING": False,
            }
        return {**settings, **self._config}


def _opened(graph: Graph) -> contextlib.AbstractContextManager[str | bytes]:
    # OpenVINO takes a file for ONNX only if its first three fields differ, and two opsets might come first.
    model = ModelProto()
    model.CopyFrom(graph._skeleton)
    model.producer_name, model.producer_version = "aionn", str(FORMAT)
    return written_out(model, graph._blobs)
