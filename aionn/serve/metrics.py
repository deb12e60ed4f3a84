"""The engine's statistics, for Prometheus."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from prometheus_client import Metric
from prometheus_client.registry import Collector

from aionn import Usage
from aionn.serve.catalogue import Catalogue
from aionn.serve.inference import Inference

Labels = dict[str, str]

_COUNTS = [
    ("queued", "gauge", "Waiting for a worker or a batch."),
    ("running", "gauge", "Begun and not queued."),
    ("completed", "counter", "Ended with success."),
    ("refusals", "counter", "Turned away by a full queue, or because they could not be in time."),
    ("fallbacks", "counter", "Moved to the CPU."),
    ("preemptions", "counter", "Stopped for a more urgent call, and begun again."),
]
_BATCH_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics(Collector):
    """Labels come only from the catalogue and the engine, so no request can add a series."""

    def __init__(self, catalogue: Catalogue, inference: Inference) -> None:
        self._catalogue = catalogue
        self._inference = inference

    def collect(self) -> Iterator[Metric]:
        models = [
            ({"model": served.name, "version": str(served.version)}, served) for served in self._catalogue
        ]
        yield _family(
            "aionn_model_ready",
            "gauge",
            "1 if it is warm, and every device that it needs works.",
            [(labels, served.ready) for labels, served in models],
        )
        loaded = [(labels, served.model.loaded) for labels, served in models]
        yield _family("aionn_model_loaded", "gauge", "1 if it holds its weights now.", loaded)
        yield from _usage("aionn_model", [(labels, served.model.stats()) for labels, served in models])
        engines = dict.fromkeys(served.model.engine for _, served in models)
        devices = [
            ({"engine": str(index), "device": name}, usage)
            for index, engine in enumerate(engines)
            for name, usage in engine.stats().devices.items()
        ]
        yield from _usage("aionn_device", devices)
        healthy = [
            ({"engine": str(index), "device": name}, health.ok)
            for index, engine in enumerate(engines)
            for name, health in engine.health().items()
        ]
        yield _family("aionn_device_healthy", "gauge", "0 if it is dead, stuck, failing or slow.", healthy)
        statuses, load = self._inference.statuses, self._inference.load
        yield _family(
            "aionn_http_responses",
            "counter",
            "Answers to inference requests. 499 is a client that disconnected.",
            [({"status": str(status)}, count) for status, count in sorted(statuses.items())],
        )
        yield _family(
            "aionn_http_requests", "gauge", "Inference requests in progress.", [({}, load.requests)]
        )
        yield _family("aionn_http_held_bytes", "gauge", "What those requests hold.", [({}, load.held)])


def _family(name: str, kind: str, meaning: str, samples: Sequence[tuple[Labels, int]]) -> Metric:
    family = Metric(name, meaning, kind)
    for labels, value in samples:
        family.add_sample(f"{name}_total" if kind == "counter" else name, labels, value)
    return family


def _usage(prefix: str, usages: list[tuple[Labels, Usage]]) -> Iterator[Metric]:
    for field, kind, meaning in _COUNTS:
        samples = [(labels, getattr(usage, field)) for labels, usage in usages]
        yield _family(f"{prefix}_{field}", kind, meaning, samples)
    errors = [
        (labels | {"code": code.name}, count)
        for labels, usage in usages
        for code, count in usage.errors.items()
    ]
    yield _family(f"{prefix}_errors", "counter", "Failures, by result code.", errors)
    latency = Metric(f"{prefix}_latency_seconds", "Of successes; quantiles are of the latest.", "summary")
    batches = Metric(f"{prefix}_batch_size", "Calls that shared a run.", "histogram")
    for labels, usage in usages:
        if recent := usage.latency:
            for quantile, seconds in (("0.5", recent.p50), ("0.95", recent.p95), ("0.99", recent.p99)):
                latency.add_sample(latency.name, labels | {"quantile": quantile}, seconds)
        latency.add_sample(f"{latency.name}_count", labels, usage.completed)
        latency.add_sample(f"{latency.name}_sum", labels, usage.total_time)
        sizes = usage.batch_sizes
        for bound in _BATCH_BUCKETS:
            within = sum(runs for size, runs in sizes.items() if size <= bound)
            batches.add_sample(f"{batches.name}_bucket", labels | {"le": f"{bound}.0"}, within)
        batches.add_sample(f"{batches.name}_bucket", labels | {"le": "+Inf"}, sum(sizes.values()))
        batches.add_sample(f"{batches.name}_count", labels, sum(sizes.values()))
        batches.add_sample(f"{batches.name}_sum", labels, sum(size * runs for size, runs in sizes.items()))
    yield latency
    yield batches
