"""What each command prints: tables for people, or JSON for programs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import aionn
from aionn.cli.bench import Bench, Comparison, PrecisionRow, Timing
from aionn.cli.loading import Inputs, LoadedModel
from aionn.cli.terminal import duration, print_json, print_lines, print_table
from aionn.cli.values import dtype_name, jsonable, preview, range_text, type_json, type_text


def show_run(loaded: LoadedModel, inputs: Inputs, outputs: aionn.Outputs, *, as_json: bool) -> None:
    report = outputs.report
    if as_json:
        attempts = [asdict(attempt) | {"code": attempt.code.name} for attempt in report.attempts]
        results = {name: type_json(value) | {"value": jsonable(value)} for name, value in outputs.items()}
        details = {"outputs": results, "report": asdict(report) | {"attempts": attempts}}
        print_json(_model_json(loaded) | {"inputs": _inputs_json(inputs)} | details)
        return
    _print_inputs(inputs)
    print_table(
        ("Output", "Type", "Range", "Values"),
        ((name, type_text(value), range_text(value), preview(value)) for name, value in outputs.items()),
    )
    devices = ", ".join(
        dict.fromkeys(
            attempt.device
            if attempt.code is aionn.ResultCode.NO_ERROR
            else f"{attempt.device} ({attempt.code.name})"
            for attempt in report.attempts
        )
    )
    fallback = ", with fallback" if report.fell_back else ""
    print_lines(f"{_loaded_text(loaded)} Ran in {duration(report.total_time)} on {devices}{fallback}.")


def show_model(loaded: LoadedModel, *, as_json: bool) -> None:
    model = loaded.model
    if as_json:
        details = {
            "inputs": {
                name: _spec_json(spec) | {"required": spec.required} for name, spec in model.inputs.items()
            },
            "outputs": {name: _spec_json(spec) for name, spec in model.outputs.items()},
            "metadata": dict(model.metadata),
            "plan": model.plan.to_dict(),
        }
        print_json(_model_json(loaded) | details)
        return
    print_table(
        ("Input", "Type", "Required"),
        ((name, str(spec), "yes" if spec.required else "no") for name, spec in model.inputs.items()),
    )
    print_table(("Output", "Type"), ((name, str(spec)) for name, spec in model.outputs.items()))
    print_table(("Metadata", "Value"), ((key, preview(value)) for key, value in model.metadata.items()))
    print_lines(f"{model.plan}\n\n{_loaded_text(loaded)}")


def show_bench(bench: Bench, *, as_json: bool) -> None:
    loaded, inputs, results, compared = bench.loaded, bench.inputs, bench.results, bench.devices
    if as_json:
        details = {
            "inputs": _inputs_json(inputs),
            "results": [asdict(result) for result in results],
            "devices": [asdict(row) for row in compared],
            "precisions": [asdict(row) for row in bench.precisions],
        }
        print_json(_model_json(loaded) | details)
        return
    _print_inputs(inputs)
    rows = (
        (str(r.callers), f"{r.calls:,}", f"{r.calls_per_second:,.1f}", *map(duration, r.latency.values()))
        for r in results
    )
    print_table(("Callers", "Calls", "Calls/s", *results[0].latency), rows, numeric=True)
    devices = ", ".join(dict.fromkeys(step.device for step in loaded.model.plan.steps))
    print_lines(f"{_loaded_text(loaded)} Devices: {devices}. Threads: {loaded.threads}.")
    if fell_back := sum(result.fell_back for result in results):
        print_lines(f"Calls that fell back to the CPU: {fell_back:,}.")
    if bench.precisions:
        print_lines("")
        header = "Precision", "p50", f"Calls/s of {results[-1].callers}", "Speed", "Weights", "Error"
        print_table(header, (_precision_row(row, results[-1]) for row in bench.precisions))
        print_lines(bench.precisions[-1].reason or "")
    if compared:
        print_lines("")
        print_table(("Device", "Nodes on it", "Steps", "Load", "p50", "Note"), map(_comparison_row, compared))


def _precision_row(row: PrecisionRow, original: Timing) -> tuple[str, ...]:
    error = "" if row.error is None else f"{row.error:.2g}"
    if not row.results or row.weight_bytes is None:
        return row.precision, "not used", "", "", "", error
    rate = row.results[-1].calls_per_second
    speed, weights = f"{rate / original.calls_per_second:.2f} x", f"{row.weight_bytes / 1e6:,.1f} MB"
    return row.precision, duration(row.results[0].latency["p50"]), f"{rate:,.1f}", speed, weights, error


def _comparison_row(row: Comparison) -> tuple[str, ...]:
    if row.latency is None or row.load_time is None:
        return row.device, "", "", "", "", row.note
    return (
        row.device,
        f"{row.node_share:.0%}",
        str(row.steps),
        duration(row.load_time),
        duration(row.latency),
        row.note,
    )


def show_devices(devices: Sequence[aionn.DeviceInfo], *, as_json: bool) -> None:
    if as_json:
        print_json(
            {"devices": [{"name": d.name, "available": d.available, "detail": d.detail} for d in devices]}
        )
        return
    rows = ((device.name, "yes" if device.available else "no", device.detail) for device in devices)
    print_table(("Device", "Available", "Detail"), rows)


def _print_inputs(inputs: Inputs) -> None:
    rows = (
        (name, type_text(value), "made up" if name in inputs.made_up else "file")
        for name, value in inputs.values.items()
    )
    print_table(("Input", "Type", "Source"), rows)


def _inputs_json(inputs: Inputs) -> dict[str, Any]:
    return {
        name: type_json(value) | {"made_up": name in inputs.made_up} for name, value in inputs.values.items()
    }


def _loaded_text(loaded: LoadedModel) -> str:
    precision = f" {reason}" if (reason := loaded.model.precision.reason) else ""
    return f"Loaded {loaded.model.name} in {duration(loaded.load_time)}.{precision}"


def _model_json(loaded: LoadedModel) -> dict[str, Any]:
    facts = {"model": loaded.model.name, "threads": loaded.threads, "load_time": loaded.load_time}
    status = loaded.model.precision
    return facts | ({"precision": asdict(status)} if status.reason else {})


def _spec_json(spec: aionn.TensorSpec) -> dict[str, Any]:
    return {
        "type": str(spec),
        "kind": spec.kind,
        "dtype": None if spec.dtype is None else dtype_name(spec.dtype),
        "shape": spec.shape,
    }
