"""Making ONNX Runtime's CUDA provider known, from whichever package has it."""

from __future__ import annotations

import importlib.util
import re
import threading
import types

from aionn.devices.ort_runtime import ort

_PLUGIN = "onnxruntime_ep_cuda"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")

_lock = threading.Lock()


def preload_libraries() -> str:
    """Load CUDA and cuDNN from where pip has put them, and give what the runtime would have printed."""
    said: list[str] = []
    preload = ort.preload_dlls
    if isinstance(preload, types.FunctionType):
        # A copy with a `print` of its own. Replacing `sys.stdout` would swallow other threads' output too.
        names = preload.__globals__ | {"print": lambda *parts, **_: said.extend(map(str, parts))}
        quiet = types.FunctionType(preload.__code__, names, None, preload.__defaults__, preload.__closure__)
        quiet.__kwdefaults__ = preload.__kwdefaults__
        preload = quiet
    preload()
    return " ".join(_COLOUR.sub("", line).rstrip(".") + "." for line in said)


def register_plugin(provider: str) -> bool:
    """Whether the plugin package supplies `provider`. Raises if its library cannot be loaded."""
    with _lock:
        known = {*ort.get_available_providers(), *(entry.ep_name for entry in ort.get_ep_devices())}
        if provider in known or importlib.util.find_spec(_PLUGIN) is None:
            return False
        plugin = importlib.import_module(_PLUGIN)
        try:
            ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
        except Exception as error:
            # A library that found no GPU is registered, but in neither list.
            if "already registered" not in str(error):
                raise
        return True
