"""Reading a request's JSON. The long arrays of a large one stay text, and are parsed piece by piece."""

from __future__ import annotations

import json
import math
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from aionn import BadDataError
from aionn.serve.core.failures import too_large
from aionn.serve.core.limits import MIB
from aionn.serve.core.pacing import Steps
from aionn.serve.http.messages import Body

T = TypeVar("T")

PIECE_BYTES = 32 * 1024
_OUTLINE_BYTES = 256 * 1024
_LONGEST_VALUE = 4 * MIB
_FIRST_WINDOW = 512
_DEEPEST = 32

# Possessive, so that hostile text cannot make them backtrack.
_NEXT_STRING = re.compile(rb'[^"]*+("(?:[^"\\]++|\\.)*+")([ \t\r\n]*+:[ \t\r\n]*+\[)?', re.DOTALL)
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"[{")] = 1
_DEPTH_CHANGES[list(b"]}")] = -1


@dataclass(frozen=True)
class Schema(Generic[T]):
    """`example` is a valid document, for the message about one that is not."""

    decoder: msgspec.json.Decoder[T]
    example: str = ""


_ANY = Schema[Any](msgspec.json.Decoder())


@dataclass(frozen=True)
class LongArray:
    """A JSON array in `body`. `cuts` are its two brackets and some commas, each with the depth there."""

    body: Body
    cuts: list[tuple[int, int]]

    @property
    def most_items(self) -> int:
        return (self.cuts[-1][0] - self.cuts[0][0]) // 2

    def pieces(self) -> Iterator[tuple[int, list[Any]]]:
        """What lies between the cuts, each in the lists that are open there, with the depth at its start."""
        for (start, opened), (end, unclosed) in zip(self.cuts, self.cuts[1:], strict=False):
            yield opened, parse(b"[" * opened + self.body[start + 1 : end] + b"]" * unclosed, _ANY)


NO_ARRAYS: Mapping[str, LongArray] = {}


def long_array(items: list[Any], arrays: Mapping[str, LongArray]) -> LongArray | None:
    """The array that `read_long` has put these items in place of."""
    return arrays.get(items[0]) if len(items) == 1 and type(items[0]) is str else None


def parse(text: Body, schema: Schema[T]) -> T:
    try:
        try:
            return schema.decoder.decode(text)
        except msgspec.DecodeError as error:
            if isinstance(error, msgspec.ValidationError) or not (b"NaN" in text or b"Infinity" in text):
                raise
        # Python's clients write these bare, which is not JSON.
        document = json.loads(text.decode(), parse_float=_finite)
        if b"\\u" in text:  # It lets half of a surrogate pair through.
            json.dumps(document, ensure_ascii=False).encode()
        converted: T = msgspec.convert(document, schema.decoder.type)
        return converted
    except msgspec.ValidationError as error:
        advice = f". A valid one is {schema.example}" if schema.example else ""
        raise BadDataError(f"the request's JSON is wrong: {repr(str(error))[1:-1]}{advice}") from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        # A position would be that in a piece, so it could mislead.
        reason = error.msg if isinstance(error, json.JSONDecodeError) else str(error).partition(" (byte")[0]
        raise BadDataError(f"the request is not valid JSON: {reason}") from None


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError("a number is too large for any float")
    return number


def read_short(text: Body, schema: Schema[T]) -> T:
    if text.count(b"[") + text.count(b"{") > _DEEPEST:
        _check_depth(_Scanner().scan(text)[0].max())
    return parse(text, schema)


def read_long(
    body: Body, end: int, schema: Schema[T], name: bytes, *, whole_items: bool = False
) -> Steps[tuple[T, Mapping[str, LongArray]]]:
    """The document in `body[:end]`, with a key in place of the items of each array of this quoted `name`,
    and those arrays by key. With `whole_items`, no piece of an array ends inside an item."""
    outline, arrays = bytearray(), dict[str, LongArray]()
    # Random, so that no string of the client's can pass for a key.
    prefix = secrets.token_hex(8)
    scanner, position, scanned, paused = _Scanner(), 0, 0, 0
    while (room := _OUTLINE_BYTES - len(outline)) > 0:
        found = _NEXT_STRING.match(body, position, min(end, position + room))
        if found is None:
            break
        is_data = found[2] is not None and found[1] == name
        outline += body[position : found.end() - is_data]
        position = found.end()
        if is_data:
            scanner.scan(outline[scanned:])
            scanned = len(outline)
            array = yield from _find_array(body, position - 1, end, scanner.depth, whole_items)
            arrays[key := f"{prefix}{len(arrays)}"] = array
            outline += b'["%s"]' % key.encode()
            position = array.cuts[-1][0] + 1
            if end > PIECE_BYTES:
                yield
        if len(outline) - paused > PIECE_BYTES // 8:
            paused = len(outline)
            yield
    if end - position > room:
        depths, _ = _Scanner().scan(outline + body[position : position + PIECE_BYTES])
        _check_depth(depths.max())
        raise too_large(
            f"the request's JSON, without its data, is over the limit of {_OUTLINE_BYTES} bytes. "
            "If binary tensors follow it, send the header Inference-Header-Content-Length."
        )
    return read_short(outline + body[position:end], schema), arrays


def _find_array(body: Body, start: int, end: int, outer_depth: int, whole_items: bool) -> Steps[LongArray]:
    cuts, scanner = [(start, 1)], _Scanner()
    position, size = start, _FIRST_WINDOW
    while position < end:
        size = min(2 * size, PIECE_BYTES)
        window = body[position : min(end, position + size)]
        depths, commas = scanner.scan(window)
        closed = np.flatnonzero(depths == 0)
        length = int(closed[0]) + 1 if closed.size else len(window)
        _check_depth(outer_depth + depths[:length].max())
        if closed.size:
            return LongArray(body, [*cuts, (position + length - 1, 1)])
        if whole_items:
            commas = commas[depths[commas] == 1]
        if commas.size:
            cuts.append((position + int(commas[-1]), int(depths[commas[-1]])))
        position += length
        if position - cuts[-1][0] > _LONGEST_VALUE:
            raise too_large(
                f"a JSON value is over the limit of {_LONGEST_VALUE} bytes. Send it as binary data."
            )
        yield
    raise BadDataError("the request is not valid JSON: an array is never closed")


def _check_depth(depth: int) -> None:
    if depth > _DEEPEST:
        raise BadDataError(f"the request's JSON is nested deeper than the limit of {_DEEPEST}")


class _Scanner:
    """Follows the nesting of JSON text that comes in windows, and sees through strings."""

    depth = 0
    _in_string = _escaped = False

    def scan(self, window: Body) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
        """The depth after each byte, and the positions of the commas. `window` is not empty."""
        if self._escaped:
            window = b"_" + window[1:]
        if b"\\" in window:
            window = window.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaped = window.endswith(b"\\")
        codes = np.frombuffer(window, np.uint8)
        if self._in_string or b'"' in window:
            inside = np.logical_xor.accumulate(codes == ord('"')) ^ self._in_string
            self._in_string = bool(inside[-1])
            codes = codes * ~inside
        depths = np.cumsum(_DEPTH_CHANGES.take(codes), dtype=np.int32) + self.depth
        self.depth = int(depths[-1])
        return depths, np.flatnonzero(codes == ord(","))
