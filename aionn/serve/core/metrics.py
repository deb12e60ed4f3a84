"""The statistics of a process as Prometheus metrics, and their sum over several."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import prometheus_client
from msgspec import Struct
from prometheus_client.registry import Collector

from aionn import Usage
from aionn.serve.core.admission import Load
from aionn.serve.core.catalogue import Catalogue
from aionn.text import Chat

Labels = dict[str, str]

_COUNTS = [
    ("queued", "gauge", "Waiting for a worker or a batch."),
    ("running", "gauge", "Begun and not queued."),
    ("completed", "counter", "Ended with success."),
    ("refusals", "counter", "Turned away by a full queue, or because they could not be in time."),
    ("fallbacks", "counter", "Moved to the CPU."),
    ("preemptions", "counter", "Stopped for a more urgent call, and begun again."),
]
_STREAM_COUNTS = [
    ("streams", "running", "gauge", "The streams of a language model that have a slot."),
    ("waiting_streams", "waiting", "gauge", "Those that wait for one."),
    ("prompt_tokens", "prompt_tokens", "counter", "The tokens of their prompts."),
    ("generated_tokens", "tokens", "counter", "The tokens that they have generated."),
]
_BATCH_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
# How the samples of several processes become one, where that is not their sum.
_MERGES: dict[str, Callable[[list[float]], float]] = {
    "aionn_model_ready": min,
    "aionn_model_loaded": max,
    "aionn_device_healthy": min,
    "aionn_model_latency_seconds": max,
    "aionn_device_latency_seconds": max,
}


class Family(Struct):
    """A sample has what it adds to the family's name, its labels and its value."""

    name: str
    kind: str
    meaning: str
    samples: list[tuple[str, Labels, float]]


def collect(catalogue: Catalogue, load: Load, statuses: Mapping[str, Mapping[Any, int]]) -> Iterator[Family]:
    """Labels come only from the catalogue and the engine, so no request can add a series."""
    models = [({"model": served.name, "version": served.version}, served) for served in catalogue]
    ready = [(labels, served.ready) for labels, served in models]
    yield _family(
        "aionn_model_ready", "gauge", "1 if it is warm, and every device that it needs works.", ready
    )
    loaded = [(labels, served.model.loaded) for labels, served in models]
    yield _family("aionn_model_loaded", "gauge", "1 if it holds its weights now.", loaded)
    sequences = [(labels, len(served.sequences.open)) for labels, served in models if served.sequences]
    yield _family("aionn_model_sequences", "gauge", "The open sequences of a model with state.", sequences)
    chats = [(labels, each.text.generator.stats()) for labels, each in models if isinstance(each.text, Chat)]
    for name, field, kind, meaning in _STREAM_COUNTS:
        yield _family(f"aionn_model_{name}", kind, meaning, [(ls, getattr(s, field)) for ls, s in chats])
    yield from _usage("aionn_model", [(labels, served.model.stats()) for labels, served in models])
    engines = list(enumerate(dict.fromkeys(served.model.engine for _, served in models)))
    devices = [
        ({"engine": str(index), "device": name}, usage)
        for index, engine in engines
        for name, usage in engine.stats().devices.items()
    ]
    yield from _usage("aionn_device", devices)
    healthy = [
        ({"engine": str(index), "device": name}, health.ok)
        for index, engine in engines
        for name, health in engine.health().items()
    ]
    yield _family("aionn_device_healthy", "gauge", "0 if it is dead, stuck, failing or slow.", healthy)
    for protocol, counts in statuses.items():
        answers = [({"status": str(status)}, count) for status, count in sorted(counts.items())]
        yield _family(f"aionn_{protocol}_responses", "counter", "Answers to inference requests.", answers)
    yield _family(
        "aionn_http_requests", "gauge", "Inference requests in progress.", [({}, len(load.tickets))]
    )
    yield _family("aionn_http_held_bytes", "gauge", "What those requests hold.", [({}, load.held)])


def _family(name: str, kind: str, meaning: str, samples: Iterable[tuple[Labels, int]]) -> Family:
    suffix = "_total" if kind == "counter" else ""
    return Family(name, kind, meaning, [(suffix, labels, float(value)) for labels, value in samples])


def _usage(prefix: str, usages: list[tuple[Labels, Usage]]) -> Iterator[Family]:
    for field, kind, meaning in _COUNTS:
        samples = [(labels, getattr(usage, field)) for labels, usage in usages]
        yield _family(f"{prefix}_{field}", kind, meaning, samples)
    errors = [
        (labels | {"code": code.name}, count)
        for labels, usage in usages
        for code, count in usage.errors.items()
    ]
    yield _family(f"{prefix}_errors", "counter", "Failures, by result code.", errors)
    latency = Family(f"{prefix}_latency_seconds", "summary", "Of successes; quantiles are of the latest.", [])
    batches = Family(f"{prefix}_batch_size", "histogram", "Calls that shared a run.", [])
    for labels, usage in usages:
        if recent := usage.latency:
            for quantile, seconds in (("0.5", recent.p50), ("0.95", recent.p95), ("0.99", recent.p99)):
                latency.samples.append(("", labels | {"quantile": quantile}, seconds))
        latency.samples += [("_count", labels, usage.completed), ("_sum", labels, usage.total_time)]
        sizes = usage.batch_sizes
        for bound in _BATCH_BUCKETS:
            within = sum(runs for size, runs in sizes.items() if size <= bound)
            batches.samples.append(("_bucket", labels | {"le": f"{bound}.0"}, within))
        batches.samples += [
            ("_bucket", labels | {"le": "+Inf"}, sum(sizes.values())),
            ("_count", labels, sum(sizes.values())),
            ("_sum", labels, sum(size * runs for size, runs in sizes.items())),
        ]
    yield latency
    yield batches


class Merged(Collector):
    """The families of one or more processes."""

    def __init__(self, families: Iterable[Family]) -> None:
        self._families: dict[str, list[Family]] = {}
        for family in families:
            self._families.setdefault(family.name, []).append(family)

    def collect(self) -> Iterator[prometheus_client.Metric]:
        for name, parts in self._families.items():
            values: dict[tuple[str, tuple[tuple[str, str], ...]], list[float]] = {}
            for suffix, labels, value in (sample for part in parts for sample in part.samples):
                values.setdefault((name + suffix, tuple(labels.items())), []).append(value)
            metric = prometheus_client.Metric(name, parts[0].meaning, parts[0].kind)
            for (sample, pairs), each in values.items():
                metric.add_sample(sample, dict(pairs), _MERGES.get(sample, sum)(each))
            yield metric

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self)
