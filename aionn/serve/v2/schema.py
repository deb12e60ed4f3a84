"""The JSON of the routes' requests and answers. These types parse, check and describe it."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta, Struct

from aionn.serve.core.datatypes import DTYPES
from aionn.serve.core.request import Parameters, TensorParameters

# `declared_bytes` checks these for every protocol, with a message that lists the choices.
_Datatype = Annotated[str, Meta(extra_json_schema={"enum": list(DTYPES)})]
_Data = Annotated[list[Any], Meta(description='Flat or nested. NaN is "NaN", and so on.')]


class RequestInput(Struct, gc=False):
    """It has either `data`, or a `binary_data_size` among its parameters."""

    name: str
    datatype: _Datatype
    shape: list[int]
    data: _Data | None = None
    parameters: TensorParameters | None = None


class RequestOutput(Struct, gc=False):
    name: str
    parameters: TensorParameters | None = None


class InferRequest(Struct, gc=False):
    inputs: list[RequestInput]
    outputs: list[RequestOutput] | None = None
    id: str | None = None
    parameters: Parameters | None = None


class ResponseOutput(Struct):
    name: str
    datatype: _Datatype
    shape: list[int]
    data: _Data = []
    parameters: dict[str, int] = {}


class InferResponse(Struct):
    model_name: str
    model_version: str
    outputs: list[ResponseOutput]
    id: str = ""


class RecordsRequest(Struct):
    """Each record has a value for each column, or null."""

    records: Annotated[list[Any], Meta(extra_json_schema={"items": {"type": "object"}})]
    outputs: list[str] | None = None
    id: str | None = None
    parameters: Parameters | None = None


class RecordsResponse(Struct):
    """For each record, its part of each output."""

    model_name: str
    model_version: str
    predictions: list[dict[str, Any]]
    id: str = ""


class IndexRequest(Struct):
    ready: bool = False


class ManageRequest(Struct):
    parameters: dict[str, Any] = {}
