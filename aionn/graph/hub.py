"""Download files from the Hugging Face Hub into its ordinary cache."""

from __future__ import annotations

import functools
import logging
import os
import posixpath
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

from aionn.errors import AionnError, BadDataError, OpFailedError
from aionn.graph.reading import weight_files_of

Progress: TypeAlias = Callable[[int, int | None], None]

_URL = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>refs/pr/\d+|[^/]+))?/(?P<path>.+)")
_this_thread = threading.local()


class _Address(NamedTuple):
    repo: str
    revision: str | None
    path: str

    def __str__(self) -> str:
        return f"hf://{self.repo}{f'@{self.revision}' if self.revision else ''}/{self.path}"


def fetch(url: str, progress: Progress | None = None) -> Path:
    """The local path of "hf://owner/repo[@revision]/path", downloaded if the cache lacks it. Blocks.

    An .onnx file comes with its weight files. `progress` gets the bytes done and the total known so far,
    and stops the download by raising.
    """
    address = _parse(url)
    meter = _Meter(progress)
    path = _download(address, meter)
    if address.path.lower().endswith(".onnx"):
        # A snapshot's folder is named after its commit, and the branch may have moved on since.
        commit = path.parents[address.path.count("/")].name
        for location in weight_files_of(path):
            beside = posixpath.normpath(posixpath.join(posixpath.dirname(address.path), location))
            _download(_Address(address.repo, commit, beside), meter)
    return path


def _parse(url: str) -> _Address:
    match = _URL.fullmatch(url)
    if match is None or {"", ".", ".."} & set(re.split(r"[/\\]", match["path"])):
        raise BadDataError(
            f"{url!r} is not the address of a file on the hub. Write hf://owner/repo/path or "
            "hf://owner/repo@revision/path, such as hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx."
        )
    return _Address(match["repo"], match["revision"] and unquote(match["revision"]), match["path"])


@functools.cache
def _hub() -> Any:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # Xet transfers run in native threads, where a progress callback cannot stop them.
    os.environ.setdefault("HF_HUB_DISABLE_XET", "1")
    try:
        import huggingface_hub
        import huggingface_hub.errors
        from huggingface_hub import constants
    except ImportError as error:
        raise OpFailedError(
            "An hf:// address needs huggingface_hub. Install it with: pip install 'aionn[hub]'"
        ) from error
    # The application may have imported it before the variable was set.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    # It installs a handler of its own that prints to stderr.
    for handler in huggingface_hub.logging.get_logger().handlers:
        handler.addFilter(_is_not_ours)
    return huggingface_hub


def _is_not_ours(record: logging.LogRecord) -> bool:
    return not getattr(_this_thread, "is_downloading", False)


def _download(address: _Address, meter: _Meter) -> Path:
    hub = _hub()
    _this_thread.is_downloading = True
    try:
        path = hub.hf_hub_download(
            address.repo, address.path, revision=address.revision, tqdm_class=meter.bar
        )
    except Exception as error:
        if meter.stopped_by is None:
            raise _explain(error, address, hub.errors) from error
    finally:
        _this_thread.is_downloading = False
    if meter.stopped_by is not None:
        raise meter.stopped_by
    return Path(path)


def _explain(error: Exception, address: _Address, errors: Any) -> AionnError:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    mistakes = {
        errors.HFValidationError: f"{address.repo!r} is not a valid name for a repository",
        errors.GatedRepoError: f"the repository is gated. Accept its terms on the hub, then {log_in}",
        errors.RepositoryNotFoundError: f"the repository does not exist. If it is private, {log_in}",
        errors.RevisionNotFoundError: f"the repository has no revision {address.revision!r}",
        errors.RemoteEntryNotFoundError: f"the repository has no file {address.path!r}",
    }
    for kind, reason in mistakes.items():
        if isinstance(error, kind):
            return BadDataError(f"Cannot fetch {address}: {reason}.")
    if isinstance(error, errors.LocalEntryNotFoundError):
        return OpFailedError(
            f"Cannot fetch {address}: it is not in the cache, and the hub cannot be reached. "
            "Check the network and HF_HUB_OFFLINE, or load a local file."
        )
    return OpFailedError(f"Cannot fetch {address}: {type(error).__name__}: {error}")


class _Meter:
    """Adds up the progress of the files of one fetch."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._bars: list[_Bar] = []
        self.stopped_by: Exception | None = None

    def bar(self, *, total: int | None = None, initial: int = 0, **_: object) -> _Bar:
        bar = _Bar(self._report, total, initial)
        # A Xet transfer opens a second bar for the same bytes.
        if not self._bars or self._bars[-1].is_closed:
            self._bars.append(bar)
        self._report()
        return bar

    def _report(self) -> None:
        if self._progress is None:
            return
        totals = [bar.total for bar in self._bars if bar.total is not None]
        try:
            done = sum(bar.n for bar in self._bars)
            self._progress(done, sum(totals) if len(totals) == len(self._bars) else None)
        except Exception as error:
            # Kept, because the hub may swallow it or take it for a fault of the network.
            self.stopped_by = error
            raise


class _Bar:
    """As much of tqdm's interface as the hub uses."""

    def __init__(self, report: Callable[[], None], total: int | None, initial: int) -> None:
        self._report = report
        self.total = total
        self.n = initial
        self.is_closed = False

    def __enter__(self) -> _Bar:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def update(self, count: int = 1) -> None:
        self.n += count
        self._report()

    def close(self) -> None:
        self.is_closed = True

    def _draw_nothing(self, *_: object, **__: object) -> None:
        """The caller's callback does all the drawing."""

    refresh = set_postfix_str = _draw_nothing
