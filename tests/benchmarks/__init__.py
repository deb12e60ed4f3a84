"""Benchmarks against peers. They are run by hand: `python -m tests.benchmarks.calls`."""

import os

# The peers import ONNX Runtime without aionn, which would have done this.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
