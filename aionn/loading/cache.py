"""The files in `cache_dir`: compiled programs, measurements and int8 models, safe to share between processes.

A record is a line with the SHA-256 of the JSON that follows it. It is replaced in one step, and names
its payload by content, so a reader sees a whole entry or none. Anything else is a miss.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import time
import uuid
import zlib
from pathlib import Path
from time import perf_counter
from typing import Any

from aionn.devices.contract import Device, Program
from aionn.graph import Graph, read_graph
from aionn.graph.declarations import has_doubtful_declarations
from aionn.graph.divisions import risky_divisions
from aionn.graph.settings import SessionSettings
from aionn.graph.storage import Blob, FileBlob, Span, blocks, pin_file, write_all
from aionn.graph.writing import with_weights
from aionn.telemetry import log
from aionn.types.errors import BadDataError

FORMAT = 1

# A file this fresh could change again within one tick of its timestamps, so they do not identify it.
_SETTLED_SECONDS = 2.0
# No compilation takes this long, so a scratch file of this age was left by a process that died.
_ABANDONED_SECONDS = 24 * 3600
_BLOCK = 1 << 20


def check_cache_dir(cache_dir: Any) -> Path | None:
    if cache_dir is None:
        return None
    text = os.fspath(cache_dir) if isinstance(cache_dir, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise BadDataError(f"cache_dir must be the path of a folder, not {cache_dir!r}")
    return Path(cache_dir)


class Cache:
    """Blocks. A cache that cannot be written costs time, and never fails a load."""

    def __init__(self, folder: Path) -> None:
        try:
            folder = folder.expanduser().absolute()
        except RuntimeError as error:
            raise BadDataError(f"cache_dir {str(folder)!r} names an unknown user's home folder") from error
        if os.path.isfile(folder):
            raise BadDataError(f"cache_dir {str(folder)!r} is a file. Give a folder.")
        self._root = folder / f"v{FORMAT}"
        self._digests: dict[Blob, str] = {}
        self._warned = False

    def key(self, graph: Graph, *facts: object) -> str:
        """Covers the graph's content, its weights, its settings and whatever else is given."""
        content = [self._digest(blob) for _, blob in sorted(graph._blobs.items())]
        skeleton = hashlib.sha256(graph._skeleton.SerializeToString(deterministic=True)).hexdigest()
        if (settings := graph._settings._replace(memory_limit=None)) != SessionSettings():
            libraries = [self._digest(pin_file(Path(path))) for path in settings.libraries]
            facts = (*facts, settings.entries, settings.level, libraries)
        return _sha256(json.dumps([skeleton, content, facts]).encode())

    def read(self, kind: str, key: str) -> Any:
        """The record, or None."""
        try:
            checksum, _, text = (self._root / kind / key / "record").read_bytes().partition(b"\n")
        except OSError:
            return None
        return json.loads(text) if checksum == _sha256(key.encode() + text).encode() else None

    def write(self, kind: str, key: str, record: Any) -> None:
        text = json.dumps(record).encode()
        try:
            scratch = self._scratch(kind, key)
            scratch.write_bytes(_sha256(key.encode() + text).encode() + b"\n" + text)
            os.replace(scratch, scratch.with_name("record"))
        except OSError as error:
            self._warn(error)

    def prepare(self, name: str, driver: Device, graph: Graph) -> Program:
        if driver.version is None:
            return driver.prepare(graph)
        # What was compiled from such a graph as it stood may be wrong or fatal, so it has a key of its own.
        is_rewritten = has_doubtful_declarations(graph._skeleton) or risky_divisions(graph._skeleton)
        key = self.key(graph, name, driver.version, *(["rewritten"] if is_rewritten else []))
        record = self.read("compiled", key)
        if record is None:
            return self._compile(key, driver, graph)
        if record["payload"] is None:
            return driver.prepare(graph)
        began, path = perf_counter(), self._root / "compiled" / key / record["payload"]
        if _payload_name(path) != path.name:
            return self._compile(key, driver, graph)
        try:
            program = driver.restore(graph, path)
        except Exception as error:
            log.emit(logging.DEBUG, "cache.unusable", model=graph.name, device=name, reason=str(error))
            return self._compile(key, driver, graph)
        log.emit(logging.DEBUG, "cache.hit", model=graph.name, device=name, seconds=perf_counter() - began)
        return program

    def _compile(self, key: str, driver: Device, graph: Graph) -> Program:
        try:
            scratch = self._scratch("compiled", key)
            scratch.touch()
            scratch.unlink()
        except OSError as error:
            self._warn(error)
            return driver.prepare(graph)
        try:
            try:
                program = driver.prepare_and_save(graph, scratch)
            except Exception as error:  # A full disk, perhaps. If it is the graph, this fails again.
                program = driver.prepare(graph)
                self._warn(error)
            else:
                self._store("compiled", key, scratch, {})
            return program
        finally:
            with contextlib.suppress(OSError):
                scratch.unlink()

    def read_model(self, kind: str, key: str) -> tuple[Any, Graph | None] | None:
        """What `write_model` stored."""
        if (record := self.read(kind, key)) is None:
            return None
        if record["payload"] is None:
            return record, None
        path = self._root / kind / key / record["payload"]
        with contextlib.suppress(BadDataError):
            graph = read_graph(path)
            # Checked after it is open, so that a file which is swapped in meanwhile is not believed.
            if _payload_name(path) == path.name:
                return record, graph
        return None

    def write_model(self, kind: str, key: str, record: dict[str, Any], graph: Graph | None) -> None:
        """A record, and with it a complete model if there is one."""
        try:
            scratch = self._scratch(kind, key)
        except OSError as error:
            return self._warn(error)
        try:
            if graph is not None:
                with scratch.open("wb", buffering=0) as file:
                    write_all(file.fileno(), with_weights(graph._skeleton, graph._blobs))
            self._store(kind, key, scratch, record)
        except OSError as error:
            self._warn(error)
        finally:
            with contextlib.suppress(OSError):
                scratch.unlink()
        return None

    def _store(self, kind: str, key: str, scratch: Path, record: dict[str, Any]) -> None:
        try:
            if (payload := _payload_name(scratch)) is not None:
                os.replace(scratch, scratch.with_name(payload))
            self.write(kind, key, {"payload": payload, **record})
            for other in scratch.parent.iterdir():
                is_old = other.suffix == ".tmp" and time.time() - other.stat().st_mtime > _ABANDONED_SECONDS
                if is_old or (other.suffix == ".bin" and other.name != payload):
                    other.unlink(missing_ok=True)
        except FileNotFoundError:  # Another process is storing the same entry.
            pass
        except OSError as error:
            self._warn(error)

    def _digest(self, blob: Blob) -> str:
        if blob not in self._digests:
            # Hashing takes about as long as loading, so a file's digest is kept by its identity.
            identity = blob.identity(_SETTLED_SECONDS) if isinstance(blob, FileBlob) else None
            key = _sha256(json.dumps(identity).encode())
            digest = None if identity is None else self.read("files", key)
            if digest is None:
                hasher = hashlib.sha256()
                for block in blocks([Span(blob, 0, blob.size)]):
                    hasher.update(block)
                digest = hasher.hexdigest()
                if identity is not None:
                    self.write("files", key, digest)
            self._digests[blob] = digest
        return self._digests[blob]

    def _scratch(self, kind: str, key: str) -> Path:
        folder = self._root / kind / key
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{uuid.uuid4().hex}.tmp"

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            log.emit(logging.WARNING, "cache.unwritable", folder=str(self._root.parent), reason=str(error))


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _payload_name(path: Path) -> str | None:
    """What a file of this content is called, or None if it cannot be read."""
    checksum = size = 0
    try:
        with path.open("rb", buffering=0) as file:
            while block := file.read(_BLOCK):
                checksum = zlib.crc32(block, checksum)
                size += len(block)
    except OSError:
        return None
    return f"{size}-{checksum:08x}.bin"
