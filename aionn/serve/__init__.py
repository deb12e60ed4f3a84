"""Models over HTTP: an ASGI app for the Open Inference Protocol, and helpers for an app of your own."""

try:
    from aionn.serve.app import App, create_app
    from aionn.serve.core.failures import http_status
    from aionn.serve.core.limits import Limits
    from aionn.serve.http.connection import while_connected
    from aionn.serve.http.messages import error_response
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"serving needs the package {error.name!r}. Install it with: pip install 'aionn[serve]'",
        name=error.name,
    ) from error

__all__ = ["App", "Limits", "create_app", "error_response", "http_status", "while_connected"]
