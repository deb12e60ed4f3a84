"""Receiving a request's body, and inflating it, within the limits."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import anyio.lowlevel
from starlette.types import Message, Receive

from aionn import BadDataError, ResourceExhaustedError
from aionn.serve.core.admission import Ticket
from aionn.serve.core.failures import ClientGoneError, RequestError, quoted, too_large
from aionn.serve.core.limits import Limits
from aionn.serve.core.pacing import STEP_BYTES, Steps
from aionn.serve.http.messages import Body

_COMPRESSED_STEP = 16 * 1024
_GZIP = 16 + zlib.MAX_WBITS


def read_length(name: str, value: bytes) -> int:
    if not value.isdigit() or len(value) > 20:
        raise BadDataError(
            f"the header {name} must be a number of bytes, not {quoted(value.decode('latin-1'))}"
        )
    return int(value)


def body_too_large(limits: Limits, when: str = "") -> ResourceExhaustedError:
    return too_large(f"the request's body is over the limit of {limits.body_bytes} bytes{when}")


async def receive_rest(message: Message, receive: Receive, ticket: Ticket) -> bytearray:
    """The body that begins with `message`. Only what has arrived counts: a promise of more costs nothing."""
    body = bytearray()
    with ticket.transfer(is_upload=True):
        while message["type"] == "http.request":
            chunk = message.get("body", b"")
            if len(body) + len(chunk) > ticket.limits.body_bytes:
                raise body_too_large(ticket.limits)
            ticket.reserve(len(chunk))
            ticket.note_moved(len(chunk))
            body += chunk
            if not message.get("more_body"):
                return body
            message = await receive()
            # It may have been dropped just as this message came, and then has no ticket to go on with.
            await anyio.lowlevel.checkpoint_if_cancelled()
        raise ClientGoneError
    raise ticket.load.cut_short(f"the request's body came too slowly: {len(body)} bytes of it had arrived")


def inflate(body: Body, encoding: bytes, ticket: Ticket) -> Steps[Body]:
    name = encoding.decode("latin-1").strip().lower()
    if name in ("", "identity"):
        return body
    if name not in ("gzip", "x-gzip", "deflate"):
        raise RequestError(415, f"the Content-Encoding {quoted(name)} is not supported. Use gzip or deflate.")
    # Measured first and kept only in a second pass, so that a bomb takes no memory.
    size = 0
    for piece in _pieces(body, name):
        if (size := size + len(piece)) > ticket.limits.body_bytes:
            raise body_too_large(ticket.limits, " once it is inflated")
        yield
    ticket.reserve(size)
    inflated = bytearray()
    for piece in _pieces(body, name):
        inflated += piece
        yield
    return inflated


def _pieces(body: Body, encoding: str) -> Iterator[bytes]:
    window = _GZIP
    if encoding == "deflate":
        # Some clients leave out the zlib header that the standard asks for.
        has_header = len(body) > 1 and body[0] & 15 == 8 and int.from_bytes(body[:2]) % 31 == 0
        window = zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS
    view, position = memoryview(body), 0
    stream = zlib.decompressobj(window)
    while not stream.eof or position < len(body):
        if stream.eof:  # gzip allows several members in a row.
            stream = zlib.decompressobj(window)
        given = view[position : position + _COMPRESSED_STEP]
        try:
            piece = stream.decompress(given, STEP_BYTES)
        except zlib.error as error:
            raise BadDataError(f"the request's body is not valid {encoding}: {error}") from error
        if not (piece or given or stream.eof):
            raise BadDataError(f"the request's {encoding} body is cut short")
        position += len(given) - len(stream.unused_data if stream.eof else stream.unconsumed_tail)
        yield piece
