"""Reading Triton's `config.pbtxt`. Each setting is followed, listed as unused, or refused by name."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import math
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from google.protobuf import text_format

from aionn import BadDataError
from aionn.serve.core import tensors
from aionn.serve.core.config import (
    MODEL_FILE,
    Control,
    ModelConfig,
    SequenceConfig,
    StateConfig,
    TensorConfig,
)
from aionn.serve.core.datatypes import DTYPES
from aionn.serve.core.pacing import finish_now

CONFIG_FILE = "config.pbtxt"

_FOLLOWED = {
    *("name", "platform", "backend", "version_policy", "max_batch_size", "default_model_filename"),
    *(f"{side}.{key}" for side in ("input", "output") for key in ("name", "data_type", "dims", "reshape")),
    "input.format",
    "input.optional",
    "dynamic_batching.max_queue_delay_microseconds",
    "dynamic_batching.default_priority_level",
    "dynamic_batching.default_queue_policy.default_timeout_microseconds",
    "dynamic_batching.default_queue_policy.timeout_action",
    "sequence_batching.control_input",
    "sequence_batching.direct.max_queue_delay_microseconds",
    "sequence_batching.max_sequence_idle_microseconds",
    "sequence_batching.oldest.max_queue_delay_microseconds",
    "sequence_batching.state",
}
# These and all inside them only tune Triton's speed, or serve a feature that a request is refused for.
_HARMLESS = (
    *("dynamic_batching", "instance_group", "metric_tags", "model_metrics", "model_warmup", "optimization"),
    *("output.label_filename", "parameters", "response_cache"),
    *("sequence_batching.direct", "sequence_batching.oldest"),
)
_ADVICE = {"model_operations": " Pass the library as --op-library instead."}
_CONTROLS: dict[int, Any] = {0: "start", 1: "ready", 2: "end", 3: "id"}
_TRITON_IDLE_MICROSECONDS = 1_000_000
_MOST_STATE_ELEMENTS = 1 << 28


@functools.cache
def _schema() -> Any:
    """tritonclient's, imported by itself, since the package around it needs grpcio."""
    package = importlib.util.find_spec("tritonclient")
    folders = [f"{folder}/grpc" for folder in (package and package.submodule_search_locations) or ()]
    spec = importlib.machinery.PathFinder.find_spec("model_config_pb2", folders)
    if spec is None or spec.loader is None:
        raise BadDataError("reading it needs tritonclient. Install it with: pip install 'aionn[serve]'")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def read_config(folder: Path) -> ModelConfig:
    """Blocks."""
    path = folder / CONFIG_FILE
    try:
        return _convert(text_format.Parse(path.read_text("utf-8-sig"), _schema().ModelConfig()), folder)
    except (OSError, ValueError, RecursionError, text_format.ParseError) as error:
        raise BadDataError(f"{path}: {error}") from error


def _settings(message: Any, prefix: str = "") -> Iterator[str]:
    """The path of each setting that is neither followed nor left at its default."""
    for field, value in message.ListFields():
        path = prefix + field.name
        if path in _FOLLOWED:
            continue
        if path == "model_transaction_policy" or any(known.startswith(f"{path}.") for known in _FOLLOWED):
            for item in [value] if hasattr(value, "ListFields") else value:
                yield from _settings(item, f"{path}.")
        else:
            yield path


def _convert(config: Any, folder: Path) -> ModelConfig:
    for key, wanted in (("platform", "onnxruntime_onnx"), ("backend", "onnxruntime")):
        if getattr(config, key) not in ("", wanted):
            raise BadDataError(f"{key} is {getattr(config, key)!r}, but aionn serves only ONNX models")
    unused = list(dict.fromkeys(_settings(config)))
    for path in unused:
        if not any(f"{path}.".startswith(f"{harmless}.") for harmless in _HARMLESS):
            raise BadDataError(
                f"aionn does not support the setting {path}, which may change answers.{_ADVICE.get(path, '')}"
            )
    if config.max_batch_size < 0:
        raise BadDataError(f"max_batch_size must be 0 or more, not {config.max_batch_size}")
    policy, dynamic, sequence = config.version_policy, config.dynamic_batching, config.sequence_batching
    queue = dynamic.default_queue_policy
    if config.name not in ("", folder.resolve().name):
        unused.append("name")
    if queue.timeout_action != queue.REJECT:
        unused.append("dynamic_batching.default_queue_policy.timeout_action")
    delay = max(each.max_queue_delay_microseconds for each in (dynamic, sequence.direct, sequence.oldest))
    return ModelConfig(
        file=_inside(config.default_model_filename or MODEL_FILE, "default_model_filename"),
        latest=policy.latest.num_versions or 1 if policy.HasField("latest") else None,
        specific=tuple(policy.specific.versions) if policy.HasField("specific") else None,
        max_batch_size=config.max_batch_size,
        max_wait=delay / 1e6,
        timeout=(queue.timeout_action == queue.REJECT and queue.default_timeout_microseconds / 1e6) or None,
        priority=dynamic.default_priority_level,
        inputs={entry.name: _tensor(entry) for entry in config.input},
        outputs={entry.name: _tensor(entry) for entry in config.output},
        sequences=_sequences(sequence, folder) if config.HasField("sequence_batching") else None,
        unused=tuple(unused),
    )


def _inside(name: str, setting: str) -> str:
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts or "\0" in name:
        raise BadDataError(f"{setting} is {name!r}, which leads out of its folder. Give a file's name.")
    return name


def _datatype(entry: Any, name: str) -> str:
    if not entry.data_type:
        raise BadDataError(f"{name!r} needs a data_type")
    return str(_schema().DataType.Name(entry.data_type)).removeprefix("TYPE_").replace("STRING", "BYTES")


def _tensor(entry: Any) -> TensorConfig:
    dims = tuple(entry.dims)
    reshape = tuple(entry.reshape.shape) if entry.HasField("reshape") else None
    if min((*dims, *(reshape or ())), default=0) < -1:
        raise BadDataError(f"the sizes of {entry.name!r} must be -1 or more")
    if reshape is not None and _runs(dims) != _runs(reshape):
        raise BadDataError(f"{entry.name!r} has the dims {list(dims)}, which cannot become {list(reshape)}")
    layout = entry.Format.Name(entry.format) if getattr(entry, "format", 0) else None
    return TensorConfig(
        _datatype(entry, entry.name), dims, reshape, layout, getattr(entry, "optional", False)
    )


def _runs(shape: tuple[int, ...]) -> list[int]:
    """The number of elements before, between and after the open sizes. A reshape must keep these."""
    runs = [1]
    for size in shape:
        runs = [*runs, 1] if size < 0 else [*runs[:-1], runs[-1] * size]
    return runs


def _sequences(batching: Any, folder: Path) -> SequenceConfig:
    return SequenceConfig(
        idle_seconds=(batching.max_sequence_idle_microseconds or _TRITON_IDLE_MICROSECONDS) / 1e6,
        controls={entry.name: _control(entry) for entry in batching.control_input},
        states={entry.input_name: _state(entry, folder) for entry in batching.state},
    )


def _control(entry: Any) -> Control:
    if len(entry.control) != 1:
        raise BadDataError(f"the control_input {entry.name!r} must have one control")
    (control,) = entry.control
    values = (*control.int32_false_true, *control.fp32_false_true, *control.bool_false_true)
    if (kind := _CONTROLS[control.kind]) != "id" and len(values) != 2:
        raise BadDataError(
            f"the control_input {entry.name!r} needs two values, as in int32_false_true: [0, 1]"
        )
    return Control(kind, values)


def _state(entry: Any, folder: Path) -> StateConfig:
    name, initial = entry.input_name, next(iter(entry.initial_state), None)
    datatype = _datatype(entry, name)
    # Without `initial_state`, Triton gives an open axis one element.
    shape = [abs(size) for size in (entry if initial is None else initial).dims]
    if math.prod(size or 1 for size in shape) > _MOST_STATE_ELEMENTS:
        raise BadDataError(f"the state {name!r} has over {_MOST_STATE_ELEMENTS} elements")
    if initial is None or not initial.data_file:
        zero = "" if datatype == "BYTES" else 0
        return StateConfig(entry.output_name, np.full(shape, zero, DTYPES[datatype]))
    file = f"initial_state/{_inside(initial.data_file, 'data_file')}"
    data = memoryview((folder / file).read_bytes())
    return StateConfig(entry.output_name, finish_now(tensors.from_bytes(name, datatype, shape, data)), file)
