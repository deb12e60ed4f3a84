"""Models over HTTP: an ASGI app for the Open Inference Protocol, and helpers for an app of your own."""

try:
    from aionn.serve.app import App, create_app
    from aionn.serve.connection import while_connected
    from aionn.serve.failures import error_response, http_status
    from aionn.serve.limits import Limits
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"serving needs the package {error.name!r}. Install it with: pip install 'aionn[serve]'",
        name=error.name,
    ) from error

__all__ = ["App", "Limits", "create_app", "error_response", "http_status", "while_connected"]
