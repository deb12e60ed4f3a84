"""`Source`: the files of a model, in a folder or a repository on the hub."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import posixpath
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import anyio
import anyio.to_thread

import aionn
from aionn import BadDataError

T = TypeVar("T")

MODEL_FILES = ("model.onnx", "onnx/model.onnx")


def optional_module(name: str) -> Any:
    """Blocks."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise aionn.BadStateError(
            f"aionn.text needs the package {error.name!r}. Install it with: pip install 'aionn[text]'"
        ) from error


class Source:
    """`root` holds the settings. A source that names an .onnx file has them beside it, or above "onnx".

    `refusal` is what the hub last said of a file that it did not give.
    """

    def __init__(self, given: Any) -> None:
        if not isinstance(given, str | os.PathLike):
            raise BadDataError(f"a text model is a folder or 'hf://owner/repo', not {given!r:.60}")
        self.given = os.fsdecode(given)
        self.is_on_hub = self.given.startswith("hf://")
        root = self.given.rstrip("/") if self.is_on_hub else os.path.abspath(os.path.expanduser(self.given))
        self._model = None
        if root.endswith(".onnx") and (self.is_on_hub or not os.path.isdir(root)):
            root, self._model = os.path.split(root)
            if os.path.basename(root) == "onnx":
                root, self._model = os.path.dirname(root), f"onnx/{self._model}"
        self.root = root
        self._found: dict[str, Path | None] = {}
        self.refusal = ""

    @property
    def name(self) -> str:
        return os.path.basename(self.root).partition("@")[0] or "model"

    async def find(self, name: str) -> Path | None:
        """None only if it is known to be absent. A hub that cannot be reached is an error."""
        if (name := posixpath.normpath(name)).startswith(("..", "/")):
            raise BadDataError(f"the settings of {self.given!r} name {name!r}, which is outside its folder")
        if name not in self._found:
            self._found[name] = await self._look_for(f"{self.root}/{name}")
        return self._found[name]

    async def _look_for(self, address: str) -> Path | None:
        if not self.is_on_hub:
            if not await anyio.Path(self.root).is_dir():
                raise BadDataError(f"{self.given!r} is not a folder. Give one, or 'hf://owner/repo'.")
            return Path(address) if await anyio.Path(address).is_file() else None
        try:
            return await aionn.download(address)
        except BadDataError as refusal:
            self.refusal = f" {refusal}"
            return None

    async def read(self, name: str, parse: Callable[[Path], T]) -> T | None:
        """`parse` runs in a thread."""
        if (path := await self.find(name)) is None:
            return None
        with self.understanding(name):
            return await anyio.to_thread.run_sync(parse, path)

    async def require(self, name: str, parse: Callable[[Path], T]) -> T:
        if (content := await self.read(name, parse)) is None:
            raise BadDataError(f"{self.given!r} has no {name}.{self.refusal}")
        return content

    async def settings(self, name: str) -> dict[str, Any]:
        """A JSON object, which is empty if the file is absent."""
        return await self.read(name, lambda path: dict(read_json(path))) or {}

    @contextlib.contextmanager
    def understanding(self, what: str) -> Iterator[None]:
        """For code that takes a file's content to be as its format says."""
        try:
            yield
        except aionn.AionnError:
            raise
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise BadDataError(
                f"{what} of {self.given!r} cannot be read ({problem:.300}). Fetch it again."
            ) from error

    async def model_file(self, task: str = "") -> Path:
        """`task` completes the advice for a source that has none."""
        for name in [self._model] if self._model else MODEL_FILES:
            if (path := await self.find(name)) is not None:
                return path
        if self._model or await self.find("config.json") is None:
            raise BadDataError(f"{self.given!r} has no {self._model or 'model.onnx'}.{self.refusal}")
        repo = self.root.removeprefix("hf://").partition("@")[0]
        raise BadDataError(
            f"{self.given!r} has no ONNX file. In an environment of its own, run `pip install "
            f"'optimum-onnx[onnxruntime]'` and `optimum-cli export onnx {task}--model {repo} FOLDER`. "
            f"Then load that folder with base={self.root!r}."
        )


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
