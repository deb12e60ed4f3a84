"""Download files from the Hugging Face Hub into its ordinary cache."""

from __future__ import annotations

import contextlib
import errno
import functools
import logging
import os
import posixpath
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

from aionn.graph.reading import weight_files_of
from aionn.types.errors import AionnError, BadDataError, OpFailedError

Progress: TypeAlias = Callable[[int, int | None], object]

# huggingface_hub's own grammar, whose parser only its later versions have.
_URL = re.compile(
    r"(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?/(?P<path>.+)"
)
_KINDS = ("model", "dataset", "space", "kernel")
_WEB_ROUTE = re.compile(r"(?:blob|resolve|raw|tree)/(?P<revision>[^/]+)/(?P<path>.+)")
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_LATER = "Try again later, or load a local file."
_CHECK_ENDPOINT = "Check the address, and HF_ENDPOINT if it is set."
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR)
_QUOTED = 300
_this_thread = threading.local()


class _Address(NamedTuple):
    kind: str
    repo: str
    revision: str | None
    path: str

    def __str__(self) -> str:
        kind = "" if self.kind == "model" else f"{self.kind}s/"
        return f"hf://{kind}{self.repo}{f'@{self.revision}' if self.revision else ''}/{self.path}"


def fetch(url: str, progress: Progress | None = None) -> Path:
    """The local path of "hf://[type/]owner/repo[@revision]/path", downloaded if need be. Blocks.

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
            _download(address._replace(revision=commit, path=beside), meter)
    return path


def _parse(url: str) -> _Address:
    body = url.removeprefix("hf://")
    first, _, rest = body.partition("/")
    kind = first.removesuffix("s")
    if kind == "bucket":
        raise BadDataError(
            f"{url!r} is in a bucket, and aionn reads only repositories. Copy the file and its weights "
            "with `hf buckets cp`, and load the copy."
        )
    if first in _KINDS:
        raise BadDataError(f"{url!r} needs its type in the plural: write hf://{first}s/{rest}.")
    kind, body = (kind, rest) if kind in _KINDS else ("model", body)
    match = _URL.fullmatch(body) if url.startswith("hf://") else None
    revision = unquote(match["revision"]) if match and match["revision"] else None
    if match is None or {"", ".", ".."} & set(re.split(r"[/\\]", f"{revision or 'main'}/{match['path']}")):
        raise BadDataError(
            f"{url!r} is not the address of a file on the hub. Write hf://owner/repo/path or "
            "hf://owner/repo@revision/path, such as hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx."
        )
    return _Address(kind, match["repo"], revision, match["path"])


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
            "An hf:// address needs huggingface_hub. Install it with: pip install 'aionn[hub]', "
            "or 'aionn[text]' for a model of text"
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
            address.repo,
            address.path,
            repo_type=address.kind,
            revision=address.revision,
            tqdm_class=meter.bar,
        )
    except Exception as error:
        if meter.stopped_by is None:
            kind, reason = _explain(error, address, hub)
            if kind is OpFailedError and _is_known_to_be_absent(address, hub):
                kind, reason = (
                    BadDataError,
                    f"the repository had no file {address.path!r} when it was cached.",
                )
            raise kind(f"Cannot fetch {address}: {reason}") from error
    finally:
        _this_thread.is_downloading = False
    if meter.stopped_by is not None:
        raise meter.stopped_by
    return Path(path)


def _is_known_to_be_absent(address: _Address, hub: Any) -> bool:
    """So that a model whose settings are optional files still loads from the cache without a network."""
    options = {"revision": address.revision, "repo_type": address.kind}
    with contextlib.suppress(OSError, ValueError):
        return hub.try_to_load_from_cache(address.repo, address.path, **options) is hub._CACHED_NO_EXIST
    return False


def _explain(error: Exception, address: _Address, hub: Any) -> tuple[type[AionnError], str]:
    """Nearly every failure comes as `LocalEntryNotFoundError`, with the real one among its causes."""
    errors = hub.errors
    for cause in _causes(error):
        # By name, because its versions use different HTTP libraries.
        kinds = {kind.__name__ for kind in type(cause).__mro__}
        if isinstance(cause, errors.HFValidationError):
            return BadDataError, f"{address.repo!r} is not a valid name for a repository."
        if isinstance(cause, errors.HfHubHTTPError):
            if (mistake := _mistake(cause, address, errors)) is not None:
                return BadDataError, mistake
            return _explain_status(cause.response, cause.server_message)
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return OpFailedError, "it is not in the cache, and HF_HUB_OFFLINE is set. Unset it to download."
        if isinstance(cause, errors.FileMetadataError):
            return OpFailedError, (
                "the server answered, but not as a hub does. Check HF_ENDPOINT, and whether a proxy or a "
                "login page is in the way."
            )
        if "ProxyError" in kinds:
            return OpFailedError, f"the proxy refused ({_quote(cause)}). Check HTTPS_PROXY and NO_PROXY."
        if "TimeoutException" in kinds:
            return OpFailedError, (
                "the hub did not answer in time. Check the network, or raise HF_HUB_DOWNLOAD_TIMEOUT."
            )
        if "TransportError" in kinds:
            return OpFailedError, _explain_connection(cause, "ConnectError" in kinds)
        if isinstance(cause, OSError) and cause.errno in _DISK_FAULTS:
            return OpFailedError, (
                f"the cache in {str(hub.constants.HF_HUB_CACHE)!r} cannot be written ({cause.strerror}). "
                "Put that right, or set HF_HOME to another folder."
            )
    return OpFailedError, f"{type(error).__name__}: {error}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _mistake(error: Any, address: _Address, errors: Any) -> str | None:
    """What is wrong with the address, where the hub has said so by a code of its own."""
    if isinstance(error, errors.GatedRepoError):
        said = _said(error.server_message)
        return f"the repository is gated. Accept its terms on the hub, then {_LOG_IN}.{said}"
    if isinstance(error, errors.DisabledRepoError):
        return "the hub has disabled the repository. Use another, or ask its owner."
    if isinstance(error, errors.RepositoryNotFoundError):
        # The hub answers a stranger with 401 whether a repository is private or absent.
        doubt = " A token that has expired has the same effect." if error.response.status_code == 401 else ""
        return f"the repository does not exist. If {address.repo!r} is private, {_LOG_IN}.{doubt}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the repository has no revision {address.revision or 'main'!r}. Write a '/' in one as %2F."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        route = _WEB_ROUTE.fullmatch(address.path)
        meant = route and address._replace(revision=route["revision"], path=route["path"])
        return f"the repository has no file {address.path!r}.{f' Did you mean {meant}?' if meant else ''}"
    return None


def _explain_status(response: Any, message: str | None) -> tuple[type[AionnError], str]:
    status = response.status_code
    kind: type[AionnError] = OpFailedError
    if status == 429 or response.headers.get("X-Error-Code") == "EgressLimitReached":
        wait = response.headers.get("Retry-After", "")
        when = f"in {wait} s" if wait.isdecimal() else "later"
        advice = f"You have reached its limit. Try again {when}. For a higher limit, {_LOG_IN}."
    elif status == 407:
        advice = "A proxy wants a login. Put it in HTTPS_PROXY or HTTP_PROXY."
    elif status == 408 or status >= 500:
        advice = f"The fault is the server's. {_LATER}"
    else:
        kind = BadDataError
        advice = {
            401: f"The token is missing, wrong or expired: {_LOG_IN}.",
            403: f"Access is denied. Give your token the right to read the repository, or {_LOG_IN}.",
            404: f"It has no such repository, revision or file. {_CHECK_ENDPOINT}",
            410: "The file has been removed. Use another revision or repository.",
            451: "The file is withheld for legal reasons. Use another repository.",
        }.get(status, _CHECK_ENDPOINT)
    # Only the host: the rest of the URL may hold a password or a signature.
    answer = f"{response.url.host} answered {status} {_quote(response.reason_phrase)}".rstrip()
    return kind, f"{answer}. {advice}{_said(message)}"


def _explain_connection(error: BaseException, never_connected: bool) -> str:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return (
            f"the server's certificate is not trusted ({_quote(error)}). If a proxy of yours signs it, "
            "set SSL_CERT_FILE to that proxy's certificate."
        )
    if never_connected:
        return (
            f"it is not in the cache, and the hub cannot be reached ({_quote(error)}). "
            "Check the network and HF_ENDPOINT, or load a local file."
        )
    return f"the transfer failed ({_quote(error)}). Check the network and HF_ENDPOINT. {_LATER}"


def _said(message: str | None) -> str:
    return f" It says: {_quote(message)}" if message and message.strip() else ""


def _quote(text: object) -> str:
    """Another's text as one short line, with nothing that a terminal would obey."""
    return " ".join("".join(c if c.isprintable() else " " for c in str(text)[:_QUOTED]).split())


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
