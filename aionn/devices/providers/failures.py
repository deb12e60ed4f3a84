"""The meaning of an accelerator's errors, and which accelerators this process has lost."""

from __future__ import annotations

import re

from aionn.devices.ort_runtime import is_out_of_memory, load_error, reason
from aionn.types.errors import AionnError, BadDataError, DeadObjectError, OpFailedError, OutOfMemoryError

_NO_DEVICE_MEMORY = re.compile(
    r"out of memory|OUT_?OF_?(DEVICE_|HOST_)?MEMORY|_ALLOC(ATION)?_FAILED|resource allocation failed"
    r"|CURAND failure 102:",
    re.IGNORECASE,
)
_BAD_INPUT = re.compile(
    r"cannot broadcast|Attempting to broadcast|cannot be reshaped|dimension mismatch|invalid expand shape"
    r"|out of data bounds|Got invalid dimensions|Invalid rank for input|Non concat axis dimensions"
    r"|(division|modulo) by zero"
)
_LIBRARY_FAILURE = re.compile(r"\bCU(DA|BLAS|DNN|FFT|RAND)\w* (failure -?\d+:|error cuda)")
# By the kind of memory: the faults after which all work fails. CUDA's come by number, name or description.
_LASTING = {
    "cuda": re.compile(
        r"CUDA failure (214|700|702|710|71[4-9]):"
        r"|cudaError(ECCUncorrectable|Illegal(Address|Instruction)|Launch(Timeout|Failure)|Assert"
        r"|HardwareStackError|MisalignedAddress|InvalidAddressSpace|InvalidPc)"
        r"|an illegal (memory access|instruction) was encountered|unspecified launch failure"
        r"|device-side assert triggered|misaligned address|launch timed out and was terminated"
    ),
    "webgpu": re.compile(r"VK_ERROR_DEVICE_LOST|DXGI_ERROR_DEVICE_(REMOVED|HUNG)|[Dd]evice\]? (is )?lost"),
}
# A model chooses the names that a message quotes, and must not make its own failure look like the GPU's.
_NODE_NAME = re.compile(r"Name:'.*?' Status Message:", re.DOTALL)
_NAMES = re.compile(r"(?<!\w)'[^'\n]*'|\([^()\n]*\)")

# All sessions of a process share one context, so a fault in one engine is a fault in all.
_lost: dict[str | None, str] = {}


class Failures:
    """Explains the errors of one provider. `memory` is the runtime's name for its memory, if it has any."""

    def __init__(self, provider: str, memory: str | None) -> None:
        self._provider = provider
        self._memory = memory

    @property
    def loss(self) -> str | None:
        """Why the GPU takes no more work from this process, if so."""
        return _lost.get(self._memory)

    def check(self) -> None:
        if (loss := self.loss) is not None:
            raise DeadObjectError(loss)

    def of_device(self, error: Exception, doing: str = "") -> AionnError | None:
        """An error that tells of the device's state, and nothing of the model or its inputs."""
        text = _NODE_NAME.sub("", str(error))
        if self._memory in _LASTING and _LASTING[self._memory].search(_NAMES.sub("", text)):
            fate = f"{self._provider} has lost the GPU, and only a new process can use it again"
            _lost.setdefault(self._memory, f"{fate}: {reason(error)}")
        if (loss := self.loss) is not None:
            return DeadObjectError(loss)
        if is_out_of_memory(error) or _NO_DEVICE_MEMORY.search(text):
            return OutOfMemoryError(f"{self._provider} ran out of memory{doing}: {reason(error)}")
        if _LIBRARY_FAILURE.search(text):
            return OpFailedError(f"{self._provider} failed{doing}: {reason(error)}")
        return None

    def of_load(self, error: Exception, model: str) -> AionnError:
        return self.of_device(error, f" while loading {model}") or load_error(error, model)

    def of_run(self, error: Exception) -> AionnError:
        """Unlike on the CPU, a kernel that refuses may only have met a limit of its own.

        So the inputs are blamed only by messages that are known. After any other, the CPU may take over.
        """
        if (failure := self.of_device(error)) is not None:
            return failure
        if _BAD_INPUT.search(str(error)):
            return BadDataError(f"the model refused its inputs: {reason(error)}")
        return OpFailedError(f"{self._provider} failed: {reason(error)}")
