"""How the workers of one server ask each other: a question and its answer over a Unix socket."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Sequence

import msgspec

from aionn.serve.core.server import Answer, Question, Server

# A load may take any time. For all else, a worker that needs longer is not well.
_PATIENCE_SECONDS = 3


async def join_peers(server: Server, own: str, others: Sequence[str]) -> asyncio.Server:
    """The sockets are in a folder that only this user may enter."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, msgspec.DecodeError):
            question = msgspec.msgpack.decode(await reader.read(), type=Question)
            writer.write(msgspec.msgpack.encode(await server.answer(question)))
            await writer.drain()

    def ask_all(question: Question) -> Awaitable[list[Answer]]:
        return asyncio.gather(*(_ask(path, question) for path in others))

    server.ask_peers = ask_all
    return await asyncio.start_unix_server(answer, own, backlog=1024)


async def _ask(path: str, question: Question) -> Answer:
    try:
        async with asyncio.timeout(None if question.topic in ("load", "unload") else _PATIENCE_SECONDS):
            reader, writer = await asyncio.open_unix_connection(path)
            with contextlib.closing(writer):
                writer.write(msgspec.msgpack.encode(question))
                writer.write_eof()
                return msgspec.msgpack.decode(await reader.read(), type=Answer)
    except (OSError, msgspec.DecodeError):
        return Answer(failure=(503, "another worker of this server does not answer"))
