"""Outputs as a CSV file that a spreadsheet opens without changing their text."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from aionn.cli.dialect import Dialect
from aionn.cli.values import standard_array, type_text

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
# What a spreadsheet would run as a formula, or turn into a number, a date, an error or a truth value.
_NOT_LEFT_AS_TEXT = re.compile(
    rf"[\t\r\n']|\s*[-=+@#\uff0b\uff0d\uff1d\uff20]|\s*(true|false)\s*$"
    rf"|(?=.*\d)([-+\d\s.,:/%()$€£¥et]|[ap]m|{_MONTH})+$",
    re.IGNORECASE | re.DOTALL,
)


def to_csv(outputs: Mapping[str, Any], dialect: Dialect) -> bytes:
    """The outputs side by side. Raises `ValueError` for those that are not rows and columns."""
    columns = [column for name, value in outputs.items() for column in _columns(name, value)]
    if len({len(cells) for _, cells in columns}) > 1:
        sizes = ", ".join(f"{name!r} is {type_text(value)}" for name, value in outputs.items())
        raise ValueError(f"their rows differ in number ({sizes}), so save each as NAME=FILE")
    sheet = io.StringIO()
    writer = csv.writer(sheet, delimiter=dialect.delimiter, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_cell(name, dialect) for name, _ in columns)
    rows = zip(*(cells for _, cells in columns), strict=True)
    writer.writerows([_cell(value, dialect) for value in row] for row in rows)
    text = sheet.getvalue()
    # Without a byte-order mark, Excel reads the machine's code page.
    return text.encode("ascii" if text.isascii() else "utf-8-sig")


def _columns(name: str, value: Any) -> list[tuple[str, list[Any]]]:
    if isinstance(value, list) and all(isinstance(row, Mapping) for row in value):
        keys = dict.fromkeys(key for row in value for key in row)
        return [(f"{name}_{key}", [row.get(key, "") for row in value]) for key in keys]
    if not isinstance(value, np.ndarray) or value.ndim > 2 or value.dtype.kind == "c":
        raise ValueError(f"{name!r} is {type_text(value)}, and CSV holds only rows and columns; use .json")
    array = value if value.dtype.kind == "O" else standard_array(value)
    if array.dtype.kind == "f":
        array = array.astype(str).astype(np.float64)  # 0.1, where float32's own value is 0.10000000149...
    if array.ndim < 2 or array.shape[1] == 1:
        return [(name, array.reshape(-1).tolist())]
    return [(f"{name}_{index}", cells) for index, cells in enumerate(array.T.tolist())]


def _cell(value: Any, dialect: Dialect) -> Any:
    if isinstance(value, str):
        return f"'{value}" if _NOT_LEFT_AS_TEXT.match(value) else value
    if isinstance(value, float) and dialect.decimal_comma:
        return repr(value).replace(".", ",")
    return value
