"""Say what a file is, when it is not the ONNX model that was asked for."""

from __future__ import annotations

import codecs
import difflib
import itertools
import os
import re
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto

from aionn.graph.storage import Blob
from aionn.graph.wire import CutShortError

LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the file that it stands for. Run `git lfs pull` in its repository."
_FROM_PYTORCH = "Export it with `torch.onnx.export`."
_UNPACK = "Unpack it and load the .onnx file."
_SIGNATURES = {
    LFS_POINTER: LFS_ADVICE,
    b"GGUF": "is a GGUF file (llama.cpp), not an ONNX model. Look for an ONNX export of the same model.",
    b"\x89HDF\r\n": "is an HDF5 file (Keras), not an ONNX model. Convert it with tf2onnx.",
    b"\x93NUMPY": "is a NumPy array, not an ONNX model.",
    b"\x1f\x8b": f"is compressed with gzip. {_UNPACK}",
    b"BZh": f"is compressed with bzip2. {_UNPACK}",
    b"\xfd7zXZ": f"is compressed with xz. {_UNPACK}",
    b"\x28\xb5\x2f\xfd": f"is compressed with zstd. {_UNPACK}",
}
_FLATBUFFERS = {
    b"TFL3": "is a TFLite model, not an ONNX model. Convert it with tf2onnx.",
    b"ORTM": "is in ONNX Runtime's own .ort format. Load the .onnx file that it was made from.",
}
_HEAD = 1024
_ONNX_START = b"\x08"  # the tag of `ir_version`, which every exporter writes first


def foreign_format(blob: Blob) -> str | None:
    """The rest of a sentence about `blob`, if it is empty or has the signature of another format."""
    head = blob.read(0, _HEAD)
    if not head:
        return "is empty. If it was downloaded or copied, fetch it again."
    for signature, description in _SIGNATURES.items():
        if head.startswith(signature):
            return description
    if head.startswith(b"PK\x03\x04"):
        if b".pkl" in head or b"/data/" in head:
            return f"is a PyTorch file (a zip archive), not an ONNX model. {_FROM_PYTORCH}"
        return "is a zip archive, such as PyTorch and Keras write, not an ONNX model. Export it to ONNX."
    if head[0] == 0x80 and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return (
            "is a Python pickle, such as PyTorch and scikit-learn write, not an ONNX model. "
            "Export it with `torch.onnx.export` or skl2onnx."
        )
    if head[4:9] == b"\0\0\0\0{":
        return f"is a safetensors file, which holds weights but no graph. {_FROM_PYTORCH}"
    return None if head.startswith(_ONNX_START) else _FLATBUFFERS.get(head[4:8])


def unreadable(blob: Blob, error: DecodeError | None) -> str:
    """The rest of a sentence about a `blob` that did not parse, or that parsed and has no graph."""
    head = blob.read(0, _HEAD)
    if (text := _as_text(head)) is not None:
        if text.startswith("<") and "html" in text.lower():
            return "is an HTML page, not an ONNX model. Download the file itself, not the page about it."
        if text.startswith(("{", "[")):
            return "is JSON text, not an ONNX model in binary form."
        return f"is text, not an ONNX model in binary form. It starts with {text[:40]!r}."
    if error is None:
        return "has no graph. It is an empty model, the very start of one, or another kind of protobuf file."
    if not head.startswith(_ONNX_START):
        return f"is not an ONNX model. It starts with {head[:12]!r}."
    if not isinstance(error, CutShortError):
        return "is damaged, or is not an ONNX model: it cannot be parsed. Fetch or export it again."
    needed = f" of at least {error.needed:,}" if error.field == ModelProto.GRAPH_FIELD_NUMBER else ""
    return f"is cut short: it has only {blob.size:,} bytes{needed}. Fetch or copy it again."


def _as_text(head: bytes) -> str | None:
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(head)
    except UnicodeDecodeError:
        return None
    return text.strip() if "".join(text.split()).isprintable() else None


def folder_advice(folder: Path) -> str:
    found = itertools.chain(folder.glob("*.onnx"), folder.glob("*/*.onnx"))
    names = sorted(path.relative_to(folder).as_posix() for path in itertools.islice(found, 20))
    if not names:
        return "is a folder, and has no .onnx file in it. Give the path of a model file."
    return f"is a folder. Give the path of one model in it: {', '.join(names)}."


def missing_advice(given: str, path: Path) -> str:
    if given.startswith(("http:/", "https:/")):
        return "is a web address. Download the file first, or use hf://owner/repo/path."
    if given.startswith(("hf:/", "hf:\\")):
        return "does not exist. A hub address must be a str, not a Path, of the form hf://owner/repo/path."
    if path.is_symlink():
        return f"is a link to {os.readlink(path)!r}, which does not exist."
    place = "" if given == str(path) else f" (looked for {str(path)!r})"
    try:
        near = difflib.get_close_matches(path.name, [file.name for file in path.parent.glob("*.onnx")], n=1)
    except OSError:
        near = []
    if near:
        return f"does not exist{place}. Did you mean {near[0]!r}?"
    if re.fullmatch(r"\w[\w-]*/[\w.-]+", given) and path.suffix != ".onnx" and not path.parent.exists():
        return f"does not exist{place}. A model on the Hugging Face Hub is hf://{given}/PATH.onnx."
    return f"does not exist{place}."
