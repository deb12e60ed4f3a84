"""The package's own functions, which need no engine of the caller's."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from aionn.batching.settings import Batching
from aionn.concurrency import loops
from aionn.devices.contract import Device
from aionn.devices.registry import DeviceInfo, survey
from aionn.engine import CompiledModel, Engine
from aionn.graph import ModelSource, fetch
from aionn.graph.hub import Progress
from aionn.inputs import Table
from aionn.loading.load import download_with
from aionn.memory.memory import Memory
from aionn.sequences.generator import Generator
from aionn.types.codes import Priority
from aionn.types.precision import Precision
from aionn.types.tensors import TensorSpec
from aionn.types.usage import Health, Stats

_default: dict[None, Engine] = {}


def _default_engine() -> Engine:
    engine = _default.get(None)
    if engine is not None and engine._runtime.forked:
        _default.clear()
        engine = None
    # Two threads may each make one. An unused engine holds nothing, so the loser is just dropped.
    return engine or _default.setdefault(None, Engine())


async def load(
    source: ModelSource,
    *,
    devices: Iterable[str | Device] | None = None,
    fallback: bool | None = None,
    batch: bool | Batching | None = None,
    priority: Priority = Priority.MEDIUM,
    cache_dir: str | os.PathLike[str] | None = None,
    samples: Mapping[str, Any] | Table | Sequence[Mapping[str, Any] | Table] | None = None,
    name: str | None = None,
    columns: Iterable[str] | None = None,
    outputs: Sequence[str] | None = None,
    session_options: Mapping[str, Any] | None = None,
    op_libraries: Iterable[str | os.PathLike[str]] | None = None,
    lazy: bool = False,
    precision: str | Precision | None = None,
    state: Mapping[str, str] | None = None,
) -> CompiledModel:
    """Read a model and prepare it on the default engine.

    `source` is a path, bytes, an `onnx.ModelProto`, an `onnx_ir.Model` or "hf://owner/repo/path".
    With `devices` the model runs only there, unless `fallback` is true; without, it is placed
    automatically and may fall back to the CPU. With `batch`, calls that wait together share a run.
    `priority` is the default for its calls. `cache_dir` keeps compiled models and measurements between
    runs. `samples` are typical inputs, on which several candidate devices are timed and checked.
    `name` is what logs, errors and statistics call the model. `columns` names the columns of its one
    matrix input, in the order of training, so that a table's columns go by name. `outputs` keeps only
    these, and drops the nodes that they do not need. `session_options` are ONNX Runtime's configuration
    entries and its "graph_optimization_level". `op_libraries` are shared libraries of custom ops.
    With `lazy`, the model is only read, and its first call loads it. `precision` is "int8", "bf16" or a
    `Precision`: it is used if it proves close enough to the original on `samples`, and faster. `state` maps
    inputs to the outputs that feed them in the next call of a `Session`.
    """
    return await _default_engine().load(
        source,
        devices=devices,
        fallback=fallback,
        batch=batch,
        priority=priority,
        cache_dir=cache_dir,
        samples=samples,
        name=name,
        columns=columns,
        outputs=outputs,
        session_options=session_options,
        op_libraries=op_libraries,
        lazy=lazy,
        precision=precision,
        state=state,
    )


async def load_generator(
    source: str | os.PathLike[str], *, max_streams: int = 16, max_length: int | None = None, **options: Any
) -> Generator:
    """Load a language model, or an encoder with its decoder, on the default engine.

    `source` is a decoder's file, its folder, or "hf://owner/repo" with or without a path. `max_streams`
    streams run at once, and further ones wait. `max_length` bounds the tokens of each, its prompt included.
    By default it is what the model was made for, or less if the cache would take over a quarter of the
    engine's `memory_limit`. `options` are those of `load`, such as `precision` and `devices`.
    """
    return await _default_engine().load_generator(
        source, max_streams=max_streams, max_length=max_length, **options
    )


async def allocate(roles: Iterable[TensorSpec], shape: Sequence[int | None] | None = None) -> Memory:
    """`Engine.allocate` on the default engine."""
    return await _default_engine().allocate(roles, shape)


def stats() -> Stats:
    """`Engine.stats` of the default engine."""
    return _default_engine().stats()


def health() -> dict[str, Health]:
    """`Engine.health` of the default engine."""
    return _default_engine().health()


def register_op(op_type: str, function: Callable[..., Any], *, domain: str = "") -> None:
    """`Engine.register_op` on the default engine."""
    _default_engine().register_op(op_type, function, domain=domain)


async def download(url: str, progress: Progress | None = None) -> Path:
    """Fetch "hf://owner/repo[@revision]/path" into the Hugging Face cache, and return its path.

    `progress(done_bytes, total_bytes_or_None)` is called from another thread.
    """

    def work(check_stop: Progress) -> Path:
        return fetch(url, lambda *counts: (check_stop(*counts), progress and progress(*counts)))

    return await download_with(work, f"downloading {url}")


async def list_devices() -> list[DeviceInfo]:
    """Every device that aionn knows, with why it is absent where it is."""
    runtime = _default_engine()._runtime
    return await loops.result_of(runtime.background.call(lambda: survey(runtime.threads)))
