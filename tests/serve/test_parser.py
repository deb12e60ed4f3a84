"""The request parser: examples, properties and fuzzing."""

import gzip
import json
import random
import zlib
from types import SimpleNamespace
from unittest import mock

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import aionn
from aionn.serve import Limits
from aionn.serve.core.admission import Load, Ticket
from aionn.serve.core.datatypes import DTYPES
from aionn.serve.core.pacing import finish_now as finish
from aionn.serve.http import documents
from aionn.serve.http.body import inflate
from aionn.serve.v2.request import parse_request
from aionn.serve.v2.response import opening, write_response
from aionn.serve.v2.schema import InferResponse

SPECS = {name: aionn.TensorSpec(name, None, None) for name in ("x", "data")}
WHOLE = documents.PIECE_BYTES


def parse(body, json_length=None, piece_bytes=WHOLE):
    """With small `piece_bytes`, a short body takes the way of a long one, and is cut in many places."""
    with mock.patch.object(documents, "PIECE_BYTES", piece_bytes):
        return finish(
            parse_request(
                body,
                json_length,
                SimpleNamespace(inputs=SPECS, outputs=SPECS, listed=[]),
                Ticket(Load(Limits())),
            )
        )


def contents(array):
    if array.dtype.kind == "f":
        array = np.where(np.isnan(array), np.nan, array)
    return array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes()


def outcome(body, json_length, piece_bytes):
    try:
        request = parse(body, json_length, piece_bytes)
    except (aionn.BadDataError, aionn.ResourceExhaustedError) as error:
        assert str(error).isprintable()  # noqa: PT017 (either outcome is fine)
        return None
    return {name: contents(array) for name, array in request.inputs.items()}, request.outputs, request.id


@st.composite
def tensors(draw):
    datatype = draw(st.sampled_from(list(DTYPES)))
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3))
    if datatype == "BYTES":
        text = st.text('"\\[]{},:adté\0😀', max_size=6) | st.just('"data":[')
        return datatype, draw(arrays.arrays(object, shape, elements=text))
    if datatype == "BF16":
        return datatype, draw(arrays.arrays(np.int8, shape)).astype(DTYPES[datatype])
    return datatype, draw(arrays.arrays(DTYPES[datatype], shape))


def encode(named, forms, **json_options):
    entries, raw = [], b""
    for (name, (datatype, array)), form in zip(named.items(), forms, strict=False):
        entry = {"name": name, "datatype": datatype, "shape": array.shape}
        if form == "binary":
            data = array.tobytes()
            if datatype == "BYTES":
                data = b"".join(len(s.encode()).to_bytes(4, "little") + s.encode() for s in array.flat)
            entries.append(entry | {"parameters": {"binary_data_size": len(data)}})
            raw += data
        else:
            entries.append(
                {"data": (array if form == "nested" and array.ndim else array.ravel()).tolist()} | entry
            )
    head = json.dumps({"inputs": entries}, **json_options).encode()
    return head + raw, len(head)


@settings(derandomize=True, max_examples=250, deadline=None, database=None)
@given(
    named=st.dictionaries(st.sampled_from(list(SPECS)), tensors(), min_size=1),
    forms=st.lists(st.sampled_from(["flat", "nested", "binary"]), min_size=2, max_size=2),
    indent=st.sampled_from([None, 0, 2]),
    escaped=st.booleans(),
    piece_bytes=st.integers(1, 40),
    binary_output=st.booleans(),
)
def test_any_tensors_survive_a_request_and_an_answer(
    named, forms, indent, escaped, piece_bytes, binary_output
):
    body, length = encode(named, forms, indent=indent, ensure_ascii=escaped)
    expected = {name: contents(array) for name, (_, array) in named.items()}
    assert outcome(body, length, WHOLE)[0] == outcome(body, length, piece_bytes)[0] == expected

    request = parse(body, length)
    request.outputs = dict.fromkeys(named, binary_output)
    reply = finish(write_response(opening("m", "1", request), request, request.inputs))
    answer = b"".join(reply.parts)
    length = int(dict(reply.headers).get(b"inference-header-content-length", len(answer)))
    msgspec.json.decode(answer[:length], type=InferResponse)
    assert outcome(answer.replace(b'"outputs"', b' "inputs"', 1), length, WHOLE)[0] == expected


TOKENS = [
    *(bytes([byte]) for byte in b'[]{}",:\\-.e0 \0\xff'),
    *b'null true NaN -Infinity 1e999 1.5 -1 "data" [] [[ ]] ],[ "x" "\\ud800" 18446744073709551616'.split(),
]


def test_a_damaged_request_is_refused_or_read_alike_whole_and_in_pieces():
    generator = random.Random(0)
    samples = [
        ("FP32", np.float32([[[1, 2], [np.nan, 4]], [[5, 6], [7, 8.5]]])),
        ("INT64", np.arange(6).reshape(3, 2)),
        ("BOOL", np.array([[True], [False]])),
        ("UINT8", np.zeros((2, 0), np.uint8)),
        ("BYTES", np.array([["a,", '"]'], ["\\", "é"]], object)),
    ]
    accepted = 0
    for _ in range(5000):
        named = dict(zip(SPECS, generator.sample(samples, generator.randint(1, 2)), strict=False))
        body, length = encode(named, generator.choices(["flat", "nested", "nested", "binary"], k=2))
        for _ in range(generator.randint(1, 2)):
            start = generator.randrange(generator.choice([min(70, len(body)), len(body)]))
            end, new = start + generator.choice([0, 1, 1, 3]), generator.choice([b"", *TOKENS])
            damaged = body[:start] + new + body[end:]
            length += (len(damaged) - len(body)) * (start < length)
            body = damaged
        whole = outcome(body, length, WHOLE)
        assert whole == outcome(body, length, generator.randint(4, 30)), body
        accepted += whole is not None
    assert 100 < accepted < 2500


ANY_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["x", "FP16", "BYTES", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["name", "timeout", "priority", "binary_data_size", "data"]), inner)
    ),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(
    field=st.sampled_from(["name", "datatype", "shape", "data", "parameters", "id", "outputs", "inputs"]),
    value=ANY_JSON,
    datatype=st.sampled_from(list(DTYPES)),
)
def test_any_value_in_any_field_is_taken_or_clearly_refused(field, value, datatype):
    entry = {"name": "x", "datatype": datatype, "shape": [1], "data": [value]} | {field: value}
    body = json.dumps({"inputs": [entry]} | {field: value}).encode()
    assert outcome(body, None, WHOLE) == outcome(body, None, 8)


@pytest.mark.parametrize("piece_bytes", [WHOLE, 3, 7])
@pytest.mark.parametrize(
    ("datatype", "shape", "data", "reason"),
    [
        ("FP32", [2, 3], "[[1,2],[3,4],[5,6]]", "nested as its shape"),
        ("FP32", [2, 2], "[[1,2,3],[4]]", "nested as its shape"),
        ("FP32", [2], "[1,[2]]", "nested"),
        ("FP32", [2], "[1,2,]", "JSON|has more"),
        ("FP32", [2], "[1,2,3]", "takes 2 values"),
        ("FP32", [2], "[1,null]", "has null"),
        ("FP32", [1], '["1"]', "has '1'"),
        ("FP32", [1], "[1e39]", "does not fit FP32"),
        ("FP16", [1], "[70000]", "does not fit FP16"),
        ("FP64", [2], "[NaN,1e999]", "too large|out of range"),
        ("INT32", [1], "[1.5]", "has 1.5"),
        ("UINT8", [3], "[1,256,2]", "has 256"),
        ("INT64", [1], "[-9223372036854775809]", "does not fit INT64"),
        ("INT64", [1], "[9007199254740993.0]", "no exact INT64"),
        ("BOOL", [1], "[2]", "does not fit BOOL"),
        ("BYTES", [1], "[1]", "does not fit BYTES"),
        ("FP8", [1], "[1]", "Use one of"),
        ("FP32", [-1], "[1]", "list of up to 32 sizes"),
    ],
)
def test_wrong_data_is_named(datatype, shape, data, reason, piece_bytes):
    body = f'{{"inputs":[{{"name":"x","datatype":"{datatype}","shape":{shape},"data":{data}}}]}}'
    with pytest.raises(aionn.BadDataError, match=reason):
        parse(body.encode(), None, piece_bytes)


def test_wrong_binary_data_is_named():
    body, length = encode({"x": ("BYTES", np.array(["ab"], object))}, ["binary"])
    for damaged, json_length, reason in [
        (body + b"?", length, "belong to no input"),
        (body[:-1], length, "5 bytes are left"),
        (body[:-1] + b"\xff", length, "not UTF-8"),
        (body[:-6] + b"\xff\xff\xff\xffab", length, "not 1 strings"),
        (body, len(body) + 1, "the body has"),
    ]:
        with pytest.raises(aionn.BadDataError, match=reason):
            parse(damaged, json_length)
    body, length = encode({"x": ("BOOL", np.uint8([0, 2]))}, ["binary"])
    assert parse(body, length).inputs["x"].tobytes() == b"\0\1"


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        (b"gzip", gzip.compress),
        (b"GZIP", lambda body: gzip.compress(body[:9]) + gzip.compress(body[9:])),
        (b"deflate", zlib.compress),
        (b"deflate", lambda body: zlib.compress(body, wbits=-15)),
    ],
)
def test_inflating_is_exact_and_notices_damage(encoding, compress):
    def inflated(body):
        return finish(inflate(body, encoding, Ticket(Load(Limits()))))

    body = random.Random(0).randbytes(100_000) + bytes(1_000_000)
    packed = compress(body)
    assert inflated(packed) == body
    for damaged in (b"", packed[:-3], packed + b"junk", b"\xff" * 20):
        with pytest.raises(aionn.BadDataError, match="the request's"):
            inflated(damaged)
