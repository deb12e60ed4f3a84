"""The meaning of an accelerator's errors."""

from __future__ import annotations

import re

from aionn.devices.ort_runtime import is_out_of_memory, load_error, reason
from aionn.errors import AionnError, BadDataError, OpFailedError, OutOfMemoryError

_NO_DEVICE_MEMORY = re.compile(r"out of memory|OUT_OF_(DEVICE_)?MEMORY|_ALLOC_FAILED", re.IGNORECASE)
_BAD_INPUT = re.compile(
    r"cannot broadcast|Attempting to broadcast|cannot be reshaped|dimension mismatch|invalid expand shape"
    r"|out of data bounds|Got invalid dimensions|Invalid rank for input|Non concat axis dimensions"
    r"|(division|modulo) by zero"
)


def loading_error(error: Exception, provider: str, model: str) -> AionnError:
    if _NO_DEVICE_MEMORY.search(str(error)):
        return OutOfMemoryError(f"{provider} ran out of memory while loading {model}: {reason(error)}")
    return load_error(error, model)


def device_error(error: Exception, provider: str) -> AionnError:
    """Unlike on the CPU, a kernel that refuses may only have met a limit of its own.

    So the inputs are blamed only by messages that are known. After any other, the CPU may take over.
    """
    if is_out_of_memory(error) or _NO_DEVICE_MEMORY.search(str(error)):
        return OutOfMemoryError(f"{provider} ran out of memory: {reason(error)}")
    if _BAD_INPUT.search(str(error)):
        return BadDataError(f"the model refused its inputs: {reason(error)}")
    return OpFailedError(f"{provider} failed: {reason(error)}")
