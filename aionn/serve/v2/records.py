"""Records in and predictions out: the route for models of tables. It does no I/O."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
import orjson

from aionn import BadDataError
from aionn.inputs import Records
from aionn.serve.core.admission import Ticket
from aionn.serve.core.as_json import append_list, json_list, plain
from aionn.serve.core.failures import quoted, too_large
from aionn.serve.core.pacing import STEP_ITEMS, Steps
from aionn.serve.core.request import NO_PARAMETERS, Request, check_name
from aionn.serve.core.signature import Signature
from aionn.serve.core.tensors import Parts, layout
from aionn.serve.http import documents
from aionn.serve.http.messages import JSON, Body, Reply
from aionn.serve.v2.schema import RecordsRequest

_SCHEMA = documents.Schema(msgspec.json.Decoder(RecordsRequest), '{"records": [{"age": 41, "city": null}]}')
# What a byte of JSON may take as Python's objects, in a table of short numbers.
_GROWTH = 4
_MOST_COLUMNS = 10_000


def parse_records(body: Body, signature: Signature, ticket: Ticket) -> Steps[Request]:
    if _GROWTH * len(body) > ticket.limits.tensor_bytes:
        most = ticket.limits.tensor_bytes // _GROWTH
        raise too_large(f"the records are over the limit of {most} bytes. Send fewer at a time.")
    ticket.reserve(_GROWTH * len(body))
    document, arrays = yield from documents.read_long(
        body, len(body), _SCHEMA, b'"records"', whole_items=True
    )
    long = documents.long_array(document.records, arrays)
    pieces: Iterable[list[Any]] = [document.records] if long is None else (each for _, each in long.pieces())
    columns: dict[str, list[Any]] = {}
    count = 0
    for records in pieces:
        for record in records:
            if type(record) is not dict:
                raise BadDataError(f"record {count} must be an object of columns, not {quoted(record)}")
            if len(record) > _MOST_COLUMNS:
                raise too_large(f"record {count} is over the limit of {_MOST_COLUMNS} columns")
            if not count:
                columns = {name: [] for name in record}
            elif odd := record.keys() ^ columns.keys():
                raise BadDataError(
                    f"only one of the records 0 and {count} has the column {quoted(min(odd))}. "
                    "Give each record every column, with null for a missing value."
                )
            for name, cells in columns.items():
                cells.append(record[name])
            count += 1
        if long is not None and len(long.cuts) > 2:
            if not records:
                raise BadDataError("the request is not valid JSON: its records have a stray comma")
            yield
    if not count:
        raise BadDataError("the request has no record. Send at least one.")
    table = {}
    for name, cells in columns.items():
        table[name] = np.fromiter(cells, object, count)
        if count > STEP_ITEMS:
            yield
    outputs: dict[str, bool] = {}
    for name in document.outputs or signature.outputs:
        check_name(name, "output", signature.outputs, outputs)
        outputs[name] = False
    return Request(Records(table, count), outputs, document.id, document.parameters or NO_PARAMETERS)


def write_predictions(start: bytes, request: Request, values: Mapping[str, Any]) -> Steps[Reply]:
    count = len(request.inputs)
    chosen = {name: values[name] for name in request.outputs if values[name] is not None}
    for name, value in chosen.items():
        if not (isinstance(value, list) or np.ndim(value)) or len(value) != count:
            raise BadDataError(
                f'output {name!r} has no row for each record. Name the others in "outputs", or use /infer.'
            )
    text: Parts = [start, b',"predictions":[']
    keys, written = {name: orjson.dumps(name) + b":" for name in chosen}, 0
    for row in range(count):
        parts: Parts = [b",{" if row else b"{"]
        for index, (name, value) in enumerate(chosen.items()):
            parts.append(b"," + keys[name] if index else keys[name])
            if isinstance(value, list):
                parts.append(orjson.dumps(plain(value[row])))
            else:
                yield from _append_nested(parts, value[row : row + 1])
        text.append(b"".join([*parts, b"}"]))
        if (written := written + 64 + len(text[-1])) > 8 * STEP_ITEMS:
            written = 0
            yield
    return Reply([JSON], [*text, b"]}"])


def _append_nested(text: Parts, one_row: Any) -> Steps[None]:
    _, (_, *shape), flat = layout(one_row)
    if flat.size <= STEP_ITEMS:
        text.append(json_list(flat.reshape(1, *shape))[1:-1])
    elif len(shape) == 1:
        yield from append_list(text, flat)
    else:
        for index, inner in enumerate(flat.reshape(shape)):
            text.append(b"," if index else b"[")
            yield from _append_nested(text, inner[np.newaxis])
            yield
        text.append(b"]")
