"""How the user says that CSV files are written."""

from __future__ import annotations

from dataclasses import dataclass

import aionn


@dataclass(frozen=True)
class Dialect:
    """`encoding` is that of the files that are read. Saved files are UTF-8."""

    delimiter: str
    decimal_comma: bool
    encoding: str

    @classmethod
    def from_options(cls, delimiter: str, decimal_comma: bool, encoding: str) -> Dialect:
        delimiter = "\t" if delimiter in ("tab", r"\t") else delimiter
        if len(delimiter) != 1 or not delimiter.isascii() or delimiter.isalnum() or delimiter in '"\r\n':
            raise aionn.BadDataError(
                f"--delimiter wants one character such as ';', or tab, got {delimiter!r}"
            )
        try:
            "".encode(encoding)
        except (LookupError, ValueError) as error:
            raise aionn.BadDataError(
                f"--encoding wants a name such as utf-8, utf-16 or cp1252, got {encoding!r}"
            ) from error
        return cls(delimiter, decimal_comma, encoding)
