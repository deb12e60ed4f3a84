"""The OpenAPI description, made from the routes and the types that parse their requests."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import msgspec

import aionn
from aionn.serve.http.messages import Route

_FAILURES = {
    "404": "There is no such model or version.",
    "4XX": "The request is refused.",
    "5XX": "It failed.",
}


def describe_api(routes: Sequence[Route], root_path: str, *, is_guarded: bool) -> dict[str, Any]:
    types = [(route.request or Any, route.response, type(route.failure(500, ""))) for route in routes]
    schemas, components = msgspec.json.schema_components(
        [each for three in types for each in three], ref_template="#/components/schemas/{name}"
    )
    paths = {}
    for at, route in enumerate(routes):
        request, response, failure = (
            {"application/json": {"schema": s}} for s in schemas[3 * at : 3 * at + 3]
        )
        answer = {"text/plain": {}} if route.response is str else response
        if "stream" in getattr(route.request, "__struct_fields__", ()):
            answer = answer | {"text/event-stream": {}}
        operation: dict[str, Any] = {
            "summary": route.summary,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"{(\w+)}", route.path)
            ],
            "responses": {"200": {"description": route.summary, "content": answer}}
            | {status: {"description": meaning, "content": failure} for status, meaning in _FAILURES.items()},
        }
        if is_guarded and not route.is_open:
            operation["security"] = [{"token": []}]
        body = {"requestBody": {"required": route.does_work, "content": request}} if route.request else {}
        paths[route.path] = {
            method.lower(): operation | (body if method == "POST" else {})
            for method in route.methods
            if method != "HEAD"
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "aionn", "version": aionn.__version__},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
