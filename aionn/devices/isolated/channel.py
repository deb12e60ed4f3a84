"""Messages that take turns on a Unix socket, while their tensors lie in shared memory."""

from __future__ import annotations

import array
import contextlib
import functools
import io
import os
import pickle
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aionn.graph.storage import FileBlob
from aionn.memory.segment import Segment
from aionn.types.errors import ResourceExhaustedError
from aionn.types.tensors import Array

Tick = Callable[[], None]
"""Called now and then during a wait, which it may end by raising."""

NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
TICK_SECONDS = 0.05

# The bytes that follow, the descriptors that come with them, and whether the last is a new segment.
_HEADER = struct.Struct("<QI?")
_BLOCK = 1 << 16
_DESCRIPTORS_AT_ONCE = 128
_ALIGNMENT = 64
_SMALLEST_SEGMENT = 1 << 16
_MOST_HEADROOM = 16 << 20
_SMALL_MESSAGES_TO_SHRINK = 32
_NO_SEGMENT = np.empty(0, np.uint8)


class Channel:
    """One end. It writes tensors into a segment of its own, which it reuses, and reads the other end's.

    The arrays of a received message are views, good until this end sends again.
    """

    def __init__(self, end: socket.socket, *, asks: bool) -> None:
        end.setblocking(True)
        if asks:
            # The kernel's timeouts, as Python's cost a second system call for each transfer.
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                end.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(TICK_SECONDS * 1e6)))
        self._socket = end
        self._asks = asks
        self._outbox = self._inbox = _NO_SEGMENT
        self._small_messages = 0

    @property
    def shared_bytes(self) -> int:
        return self._outbox.size + self._inbox.size

    @property
    def taken(self) -> bool:
        """Whether the other end had begun on the last request. It can be read after that end has died."""
        return bool(self._outbox.size and self._outbox[0])

    def send(self, message: Any, tick: Tick = lambda: None) -> None:
        """If `message` cannot be packed, nothing was sent and the channel is still good."""
        stream = io.BytesIO()
        stream.write(bytes(_HEADER.size))
        packer = _Packer(stream, start=_ALIGNMENT if self._asks else 0)
        packer.dump(message)
        with contextlib.ExitStack() as closing:
            descriptors = packer.descriptors
            if fresh := self._needs_segment(packer.end):
                self._outbox = _NO_SEGMENT
                segment = Segment(_SMALLEST_SEGMENT + packer.end + min(packer.end // 4, _MOST_HEADROOM))
                closing.callback(segment.close)
                self._outbox = segment.bytes()
                descriptors.append(segment.fileno())
            if self._asks:
                self._outbox[0] = False
            for offset, tensor in packer.tensors:
                np.copyto(_view(self._outbox, offset, tensor.dtype, tensor.shape), tensor)
            data = stream.getbuffer()
            _HEADER.pack_into(data, 0, len(data) - _HEADER.size, len(descriptors), fresh)
            self._write(data, descriptors, tick)

    def receive(self, tick: Tick = lambda: None) -> Any:
        """Raises EOFError if the other end has gone."""
        descriptors: list[int] = []
        try:
            data = bytearray()
            while len(data) < _HEADER.size:
                data += self._read(descriptors, tick)
            length, count, fresh = _HEADER.unpack_from(data)
            while len(data) < _HEADER.size + length:
                data += self._read(descriptors, tick)
            if len(descriptors) < count:
                raise ResourceExhaustedError("too many open files. Raise the limit, with `ulimit -n`.")
            if fresh:
                self._inbox = _NO_SEGMENT
                with contextlib.closing(Segment.attach(descriptors.pop())) as segment:
                    self._inbox = segment.bytes()
            if not self._asks:
                self._inbox[0] = True
            return _Unpacker(io.BytesIO(memoryview(data)[_HEADER.size :]), self._inbox, descriptors).load()
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def close(self) -> None:
        # Closing alone would not tell the other end, if a forked process holds the socket too.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.disown()

    def disown(self) -> None:
        """Let go of this process's share, and leave the connection as it is."""
        self._socket.close()
        self._outbox = self._inbox = _NO_SEGMENT

    def _needs_segment(self, nbytes: int) -> bool:
        oversized = self._outbox.size > 4 * (nbytes + _SMALLEST_SEGMENT)
        self._small_messages = self._small_messages + 1 if oversized else 0
        return nbytes > self._outbox.size or self._small_messages > _SMALL_MESSAGES_TO_SHRINK

    def _write(self, data: memoryview, descriptors: list[int], tick: Tick) -> None:
        while data:
            try:
                if descriptors:
                    # Descriptors cannot travel without a byte.
                    sent = send_with(self._socket, data[:1], descriptors[:_DESCRIPTORS_AT_ONCE])
                    descriptors = descriptors[_DESCRIPTORS_AT_ONCE:]
                else:
                    sent = self._socket.send(data, NO_SIGNAL)
                data = data[sent:]
            except BlockingIOError:
                tick()

    def _read(self, descriptors: list[int], tick: Tick) -> bytes:
        while True:
            with contextlib.suppress(BlockingIOError):
                if data := receive_with(self._socket, descriptors):
                    return data
                raise EOFError
            tick()


def send_with(end: socket.socket, data: bytes | memoryview, descriptors: Sequence[int]) -> int:
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)
    return end.sendmsg([data], [rights], NO_SIGNAL)


def receive_with(end: socket.socket, descriptors: list[int]) -> bytes:
    """Some bytes. Descriptors that came with them are added to `descriptors`."""
    room = socket.CMSG_SPACE(4 * _DESCRIPTORS_AT_ONCE)
    data, extras, _, _ = end.recvmsg(_BLOCK, room, getattr(socket, "MSG_CMSG_CLOEXEC", 0))
    for _, kind, content in extras:
        if kind == socket.SCM_RIGHTS:
            descriptors += array.array("i", content)
    return data


def _view(segment: Array, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    return np.ndarray(shape, dtype, segment, offset)


def _file(descriptors: list[int], index: int, label: str) -> FileBlob:
    return FileBlob(os.dup(descriptors[index]), label)


class _Packer(pickle.Pickler):
    """Leaves tensors and open files out, with a note of where each will be."""

    def __init__(self, stream: io.BytesIO, start: int) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[tuple[int, Array]] = []
        self.descriptors: list[int] = []
        self.end = start

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            if not value.size:
                return np.empty, (value.shape, value.dtype)
            offset = self.end
            self.end += value.nbytes + -value.nbytes % _ALIGNMENT
            self.tensors.append((offset, value))
            return _view, (offset, value.dtype, value.shape)
        if isinstance(value, FileBlob):
            self.descriptors.append(value._descriptor)
            return _file, (len(self.descriptors) - 1, value._label)
        return NotImplemented


class _Unpacker(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, inbox: Array, descriptors: list[int]) -> None:
        super().__init__(stream)
        self._first_arguments = {_view.__name__: inbox, _file.__name__: descriptors}

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(found, self._first_arguments[name]) if module == __name__ else found
