"""What logs, errors and statistics call a model that is loaded from a file."""

from __future__ import annotations

import os
import re
from pathlib import Path

# What exporters call every model, with or without its part and its precision.
_GENERIC_STEM = re.compile(
    r"((encoder|decoder|decoder_with_past|text|vision)_)?model"
    r"([_.](merged|optimized|quantized|quant|q?u?int8|fp16|fp32|bnb4|q4|q4f16|o[1-4]))*",
    re.IGNORECASE,
)
_HUB_REPO = re.compile(r"models--(.+)")


def name_of_file(given: str | os.PathLike[str]) -> str:
    """The file's name, or for one such as `model.onnx`, which says nothing, its folder's or hub repo's."""
    # Links are not followed: in the hub's cache they lead to files that are named by their hashes.
    path = Path(os.path.abspath(os.path.expanduser(os.fsdecode(given))))
    if not _GENERIC_STEM.fullmatch(path.stem):
        return path.name
    parts = _place(path.parent.parts[1:])
    if not parts or path.stem.lower() != "model":
        parts.append(path.name)
    return "/".join(parts)


def _place(folders: tuple[str, ...]) -> list[str]:
    for index, folder in enumerate(folders):
        # The hub's cache has models--OWNER--REPO/snapshots/COMMIT/PATH.
        if (repo := _HUB_REPO.fullmatch(folder)) and folders[index + 1 : index + 2] == ("snapshots",):
            return [*repo[1].split("--"), *filter(_says_something, folders[index + 3 :])]
    return list(filter(_says_something, folders))[-1:]


def _says_something(folder: str) -> bool:
    """A number is a version, as in a server's NAME/VERSION/model.onnx."""
    return folder.lower() != "onnx" and not folder.isdecimal()
