"""The OpenAPI description of the app."""

from __future__ import annotations

import re
from typing import Any

import aionn
from aionn.serve.datatypes import DTYPES

Json = dict[str, Any]

_TEXT, _COUNT, _FLAG = {"type": "string"}, {"type": "integer", "minimum": 0}, {"type": "boolean"}
_INFER_FAILURES = {
    "400": "The request or its data is wrong.",
    "408": "The body came too slowly.",
    "413": "The request is over a limit.",
    "415": "The Content-Encoding is not gzip or deflate.",
    "429": "The server is overloaded. See Retry-After.",
    "500": "A device failed or died.",
    "503": "The model is closed, or memory ran out. See Retry-After.",
    "504": "The deadline passed, or could not have been met.",
}


def _object(*required: str, **properties: Json) -> Json:
    return {"type": "object", "required": list(required), "properties": properties}


def _list(items: Json) -> Json:
    return {"type": "array", "items": items}


def _named(schema: str) -> Json:
    return {"$ref": f"#/components/schemas/{schema}"}


_TYPED: Json = {"name": _TEXT, "datatype": {"enum": list(DTYPES)}}
_SCHEMAS = {
    "Error": _object("error", error=_TEXT),
    "Tensor": _object(
        *("name", "datatype", "shape"),
        **_TYPED,
        shape=_list(_COUNT),
        data=_list({}) | {"description": "Flat in row-major order, or nested. Absent for binary data."},
        parameters=_object(binary_data_size=_COUNT),
    ),
    "TensorMetadata": _object("name", "datatype", "shape", **_TYPED, shape=_list({"type": "integer"})),
    "InferRequest": _object(
        "inputs",
        id=_TEXT,
        inputs=_list(_named("Tensor")),
        outputs=_list(_object("name", name=_TEXT, parameters=_object(binary_data=_FLAG))),
        parameters=_object(
            binary_data_output=_FLAG,
            timeout=_COUNT | {"description": "Microseconds. 0 is none."},
            priority=_COUNT | {"description": "1 is high, 2 medium, and more is low. 0 is the default."},
        ),
    ),
    "InferResponse": _object(
        *("model_name", "model_version", "outputs"),
        model_name=_TEXT,
        model_version=_TEXT,
        id=_TEXT,
        outputs=_list(_named("Tensor")),
    ),
    "ModelMetadata": _object(
        *("name", "versions", "platform", "inputs", "outputs"),
        name=_TEXT,
        versions=_list(_TEXT),
        platform=_TEXT,
        inputs=_list(_named("TensorMetadata")),
        outputs=_list(_named("TensorMetadata")),
    ),
}


def _content(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def _operation(summary: str, answer: Json, failures: dict[str, str] | None = None) -> Json:
    responses = {"200": {"description": "Success.", "content": _content(answer)}}
    for status, meaning in (failures or {}).items():
        responses[status] = {"description": meaning, "content": _content(_named("Error"))}
    return {"summary": summary, "responses": responses}


def _infer(failures: dict[str, str]) -> Json:
    binary: Json = {"application/octet-stream": {}}
    operation = _operation("Run the model", _named("InferResponse"), failures | _INFER_FAILURES)
    operation["responses"]["200"]["content"] |= binary
    header = {
        "name": "Inference-Header-Content-Length",
        "in": "header",
        "description": "The length of the JSON, before compression, if binary tensors follow it.",
        "schema": _COUNT,
    }
    body = {"required": True, "content": _content(_named("InferRequest")) | binary}
    return operation | {"parameters": [header], "requestBody": body}


def describe_api(root_path: str, *, guarded: bool) -> Json:
    missing, not_ready = {"404": "There is no such model or version."}, {"503": "Not ready."}
    statistics = _object(model_stats=_list(_object(name=_TEXT, version=_TEXT, inference_count=_COUNT)))
    index = _list(_object(name=_TEXT, version=_TEXT, state={"enum": ["READY", "UNAVAILABLE"]}, reason=_TEXT))
    config = _object(name=_TEXT, input=_list(_object()), output=_list(_object()))
    unguarded: Json = {"security": []}
    metrics = {"200": {"description": "Success.", "content": {"text/plain": {"schema": _TEXT}}}}
    paths: dict[str, Json] = {
        "/v2": {"get": _operation("The server", _object(name=_TEXT, version=_TEXT, extensions=_list(_TEXT)))},
        "/v2/health/live": {"get": _operation("Liveness", _object(live=_FLAG)) | unguarded},
        "/v2/health/ready": {"get": _operation("Readiness", _object(ready=_FLAG), not_ready) | unguarded},
        "/v2/models/stats": {"get": _operation("Statistics of all models", statistics)},
        "/v2/repository/index": {"post": _operation("All models and versions", index)},
        "/v2/repository/models/{name}/load": {
            "post": _operation(
                "Load the model again from its source",
                _object(name=_TEXT, versions=_list(_TEXT)),
                missing | {"400": "It cannot be loaded. The old one is still served."},
            )
        },
        "/metrics": {"get": {"summary": "Metrics for Prometheus", "responses": metrics}},
    }
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        paths |= {
            model: {"get": _operation("Inputs and outputs", _named("ModelMetadata"), missing)},
            f"{model}/ready": {"get": _operation("Readiness", _object(ready=_FLAG), missing | not_ready)},
            f"{model}/config": {"get": _operation("The configuration, in Triton's terms", config, missing)},
            f"{model}/stats": {"get": _operation("Statistics", statistics, missing)},
            f"{model}/infer": {"post": _infer(missing)},
        }
    for path, item in paths.items():
        names = re.findall(r"{(\w+)}", path)
        item["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": _TEXT} for name in names
        ]
    return {
        "openapi": "3.1.0",
        "info": {"title": "aionn: Open Inference Protocol v2", "version": aionn.__version__},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {
            "schemas": _SCHEMAS,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}] if guarded else [],
    }
