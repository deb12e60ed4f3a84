"""What the Open Inference Protocol tells of a server and its models, over HTTP and gRPC alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct, field

import aionn
from aionn.serve.core.datatypes import describe
from aionn.serve.core.served import Served

_PLATFORM = "onnx_onnxv1"
_EXTENSIONS = (
    *("binary_tensor_data", "model_configuration", "model_repository"),
    *("schedule_policy", "sequence", "statistics"),
)
# What a model without a config tells clients that need a number. It takes more rows all the same.
_USUAL_BATCH_SIZE = 64


class ServerMetadata(Struct):
    name: str = "aionn"
    version: str = aionn.__version__
    extensions: list[str] = field(default_factory=lambda: list(_EXTENSIONS))


class TensorMetadata(Struct):
    """An open dimension is -1."""

    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(Struct):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class IndexEntry(Struct, kw_only=True, omit_defaults=True):
    name: str
    version: str = ""
    state: Literal["READY", "UNAVAILABLE"]
    reason: str = ""


class Duration(Struct):
    count: int
    ns: int


class BatchStatistics(Struct):
    """`batch_size` counts requests."""

    batch_size: int
    compute_infer: Duration


class ModelStatistics(Struct):
    name: str
    version: str
    inference_count: int
    execution_count: int
    inference_stats: dict[str, Duration]
    batch_stats: list[BatchStatistics]


class Statistics(Struct):
    model_stats: list[ModelStatistics]


def metadata_of(served: Served, versions: Iterable[str]) -> ModelMetadata:
    inputs, outputs = (
        [TensorMetadata(**describe(spec)) for spec in specs]
        for specs in (served.signature.listed, served.signature.outputs.values())
    )
    return ModelMetadata(served.name, list(versions), _PLATFORM, inputs, outputs)


def config_of(served: Served) -> dict[str, Any]:
    """In the form of Triton's `ModelConfig`."""
    signature, config = served.signature, served.config

    def tensor(spec: aionn.TensorSpec) -> dict[str, Any]:
        described = describe(spec)
        data_type = f"TYPE_{described['datatype']}".replace("BYTES", "STRING")
        return {"name": spec.name, "data_type": data_type, "dims": described["shape"][signature.has_rows :]}

    def input_tensor(spec: aionn.TensorSpec) -> dict[str, Any]:
        layout = config.inputs[spec.name].format if spec.name in config.inputs else None
        return tensor(spec) | {"optional": not spec.required, "format": layout or "FORMAT_NONE"}

    described = {
        "name": served.name,
        "platform": _PLATFORM,
        "backend": "aionn",
        # 0 tells clients that `dims` are whole shapes.
        "max_batch_size": config.max_batch_size or _USUAL_BATCH_SIZE * signature.has_rows,
        "input": list(map(input_tensor, signature.listed)),
        "output": list(map(tensor, signature.outputs.values())),
    }
    if served.sequences is not None:
        idle = round(served.sequences.idle_seconds * 1e6)
        return described | {"sequence_batching": {"max_sequence_idle_microseconds": idle}}
    return described | ({"dynamic_batching": {}} if served.model.batching.enabled else {})


def statistics_of(served: Served) -> ModelStatistics:
    usage = served.model.stats()
    done = usage.completed
    seconds = {
        "success": (done, usage.total_time),
        "fail": (sum(usage.errors.values()), 0.0),
        "queue": (done, usage.queued_time),
        # Inputs and outputs are not timed apart, and there is no cache of answers.
        "compute_input": (done, 0.0),
        "compute_infer": (done, usage.driver_time),
        "compute_output": (done, 0.0),
        "cache_hit": (0, 0.0),
        "cache_miss": (0, 0.0),
    }
    return ModelStatistics(
        served.name,
        served.version,
        done,
        sum(usage.batch_sizes.values()),
        {part: Duration(count, round(time * 1e9)) for part, (count, time) in seconds.items()},
        [BatchStatistics(size, Duration(runs, 0)) for size, runs in usage.batch_sizes.items()],
    )


def add_statistics(parts: list[ModelStatistics]) -> ModelStatistics:
    """Those of one model in several processes."""
    batches: Counter[int] = Counter()
    for part in parts:
        batches.update({batch.batch_size: batch.compute_infer.count for batch in part.batch_stats})
    durations = {key: [part.inference_stats[key] for part in parts] for key in parts[0].inference_stats}
    return ModelStatistics(
        parts[0].name,
        parts[0].version,
        sum(part.inference_count for part in parts),
        sum(part.execution_count for part in parts),
        {
            key: Duration(sum(d.count for d in each), sum(d.ns for d in each))
            for key, each in durations.items()
        },
        [BatchStatistics(size, Duration(runs, 0)) for size, runs in sorted(batches.items())],
    )
