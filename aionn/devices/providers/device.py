"""`ProviderDevice`, and the names that stand for one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from aionn.devices.checks import name_or, threads_or_all
from aionn.devices.contract import Device, DeviceTensor, Program
from aionn.devices.providers.memory import ProviderMemory, ProviderTensor
from aionn.devices.providers.program import ProviderProgram
from aionn.devices.providers.provider import CUDA, WEBGPU, Provider
from aionn.graph import Graph
from aionn.types.errors import BadDataError, UnavailableDeviceError

if TYPE_CHECKING:
    import onnx_ir as ir

    from aionn.devices.providers.support import ProviderSupport

_SHORT_NAMES = {"webgpu": WEBGPU, "cuda": CUDA}
# Below that of any host device, so that it runs only for those who list it.
_EMULATED_SPEED = 0.001
# Guesses for a GPU on a PCIe bus. They only keep the planner from making tiny steps.
_HANDOFF_SECONDS = 1e-4
_BYTES_PER_SECOND = 8e9


class ProviderDevice(Device):
    """An execution provider of ONNX Runtime.

    Args:
        provider: The runtime's name for it, such as "CoreMLExecutionProvider".
        options: The provider's own options.
        name: Its name in plans and reports. The default is `ort:<provider>`.
        threads: The cores for a provider that computes in host memory. The default is all.
    """

    speed: float | None = None

    def __init__(
        self,
        provider: str,
        options: Mapping[str, str | int | float | bool] | None = None,
        *,
        name: str | None = None,
        threads: int | None = None,
    ) -> None:
        if not isinstance(provider, str) or not provider:
            raise BadDataError(f"provider must be a name such as {CUDA!r}, not {provider!r}")
        self.name = name_or(name, f"ort:{provider}")
        self.takes_empty_tensors = provider != WEBGPU  # Its Softmax and ReduceMax fail on them.
        self._provider_name = provider
        self._options = _as_text({} if options is None else options)
        self._threads = threads_or_all(threads)
        self._memory: ProviderMemory | None = None

    def __repr__(self) -> str:
        return f"<ProviderDevice {self.name!r}>"

    @property
    def alive(self) -> bool:
        return self._memory is None or self._memory.provider.failures.loss is None

    def open(self) -> None:
        provider = self._provider = Provider(self._provider_name, self._options, self.name)
        self._support: ProviderSupport | None = None
        self._memory = None if provider.memory is None else ProviderMemory(provider)
        self.description = provider.describe()
        self.version = f"{self.description}, {sorted(provider.options.items())}"
        if provider.emulated:
            self.speed = _EMULATED_SPEED
        if self._memory is not None:
            self.keeps_temporaries = True
            self.handoff_seconds, self.bytes_per_second = _HANDOFF_SECONDS, _BYTES_PER_SECOND

    def supports(self, node: ir.Node) -> bool:
        if self._support is None:
            from aionn.devices.providers.support import ProviderSupport  # It imports onnx-ir, which is slow.

            self._support = ProviderSupport(self._provider)
        return self._support.supports(node)

    def prepare(self, graph: Graph) -> Program:
        # What a GPU leaves to the host is too small for a thread pool.
        threads = self._threads if self._memory is None else 1
        return ProviderProgram(self._provider, self._memory, graph, threads)

    def allocate(self, dtype: np.dtype[Any], shape: tuple[int | None, ...] | None) -> DeviceTensor | None:
        if self._memory is None or dtype.hasobject:
            return None
        return ProviderTensor(self._memory, dtype, shape)

    def close(self) -> None:
        if self._memory is not None:
            self._memory.close()


def from_name(name: str, threads: int) -> ProviderDevice:
    """`webgpu`, `cuda`, `cuda:1` or `ort:Provider`, each perhaps with options, as in `cuda:1,key=value`."""
    driver, _, rest = name.partition(":")
    items = rest.split(",") if rest else []
    options = {}
    if driver in _SHORT_NAMES:
        provider = _SHORT_NAMES[driver]
        if driver == "cuda" and items and items[0].isdecimal():
            options["device_id"] = items.pop(0)
    elif items and items[0] and "=" not in items[0]:
        provider = items.pop(0)
    else:
        raise UnavailableDeviceError(f"{name!r} must go on with a provider's name, as in 'ort:{CUDA}'")
    for item in items:
        key, equals, value = item.partition("=")
        if not (key and equals):
            raise UnavailableDeviceError(f"an option of device {name!r} must be key=value, not {item!r}")
        options[key] = value
    return ProviderDevice(provider, options, name=name, threads=threads)


def _as_text(options: object) -> dict[str, str]:
    if not isinstance(options, Mapping) or not all(
        isinstance(key, str) and isinstance(value, str | int | float) for key, value in options.items()
    ):
        raise BadDataError(f"options must map names to strings, numbers or booleans, not {options!r}")
    return {key: str(int(value) if isinstance(value, bool) else value) for key, value in options.items()}
