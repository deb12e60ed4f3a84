"""Which instruction set OpenVINO uses on this CPU. `ONEDNN_MAX_CPU_ISA` can lower it."""

from __future__ import annotations

from typing import Any

import numpy as np

from aionn.types.errors import UnavailableDeviceError


def cpu_kernel(ov: Any, core: Any) -> str:
    """Its name for the kernel of a Relu, such as "jit_avx2_f32". No property tells the instruction set."""
    x = ov.opset13.parameter([64], np.float32)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    compiled = core.compile_model(ov.Model([ov.opset13.relu(x)], [x]), "CPU", settings)
    relu = compiled.get_runtime_model().get_results()[0].input_value(0).get_node()
    return str(relu.get_rt_info()["primitiveType"].astype(str))


def refuse_if_before_avx2(kernel: str) -> None:
    """Its SSE kernels still load, but get `Softsign` and `Resize` wrong in silence."""
    if "sse" in kernel:
        raise UnavailableDeviceError(
            "OpenVINO needs AVX2 on an x86 CPU. This one lacks it, or ONEDNN_MAX_CPU_ISA rules it out."
        )
