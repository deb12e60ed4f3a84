"""Reading CSV and Parquet files. Importing this needs the `tables` extra."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

import aionn
from aionn.cli.dialect import Dialect
from aionn.inputs import ColumnMatcher, read_value
from aionn.inputs.casts import DType, family
from aionn.inputs.columns import Columns
from aionn.inputs.describe import show

_DELIMITERS = {";": "';'", "\t": "tab", "|": "'|'", ",": "','"}
_MISSING = ["", "na", "n/a", "#n/a", "<na>", "null", "none"]
_NUMBER = r"^-?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
_WHOLE_NUMBER = r"^-?\d+(\.0*)?$"


@dataclass(frozen=True)
class TableFile:
    """With a `dialect` it is a CSV file, whose cells stay text until the model says which are numbers."""

    path: Path
    table: Any
    dialect: Dialect | None = None

    def feed(
        self,
        matcher: ColumnMatcher,
        specs: Mapping[str, aionn.TensorSpec],
        name: str | None,
        given: Mapping[str, Any],
    ) -> dict[str, Any]:
        """The value for the input `name`, or without one, for each input that is not `given`."""
        try:
            inputs: dict[str, Any] = (
                matcher.spread(self.table, given) if name is None else matcher.resolve({name: self.table})
            )
            if not inputs:
                raise aionn.BadDataError("the model has no input left for this table to feed")
            for key, value in inputs.items():
                if self.dialect is not None:
                    by_position = matcher.goes_by_position(key, self.table)
                    value = _typed(value, specs[key].dtype, self.dialect, by_position=by_position)
                inputs[key] = read_value(specs[key], value)
            return inputs
        except aionn.BadDataError as error:
            has_gaps = self.dialect is not None and "" in self.table.column_names[1:]
            title = " Its first row has empty cells: if that is a title, delete it." if has_gaps else ""
            raise aionn.BadDataError(f"{self.path}: {error}{title}") from error


def read_parquet(path: Path) -> TableFile:
    with path.open("rb") as file:
        table = pyarrow.parquet.ParquetFile(file).read()
    of_pandas = table.schema.pandas_metadata or {}
    # Parquet gives categories of numbers back as plain numbers, which a matrix would take without asking.
    categorical = {
        c.get("field_name") for c in of_pandas.get("columns", ()) if c["pandas_type"] == "categorical"
    }
    for position, name in enumerate(table.column_names):
        if name in categorical:
            table = table.set_column(position, name, table.column(position).dictionary_encode())
    # pandas stores an index that is not a plain range as a column, which would shift a matrix.
    index = [name for name in of_pandas.get("index_columns", ()) if name in table.column_names]
    return TableFile(path, table.drop_columns(index))


def read_csv(path: Path, dialect: Dialect) -> TableFile:
    uneven: list[Any] = []

    def note_uneven(row: Any) -> str:
        if not uneven and row.text.strip(f" \t{dialect.delimiter}"):
            uneven.append(row)
        return "skip"

    try:
        text = path.read_text(dialect.encoding)
    except UnicodeError as error:
        raise ValueError(
            f"it is not {dialect.encoding.upper()} text. Save it as CSV UTF-8, or name its encoding, as in"
            " --encoding cp1252 or --encoding utf-16"
        ) from error
    if not text.strip("\ufeff \t\n"):
        raise ValueError("it is empty")
    data = f"{text}\n".encode()
    table = pyarrow.csv.read_csv(
        pa.py_buffer(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=min(len(data), 1 << 30)),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter, newlines_in_values=True, invalid_row_handler=note_uneven
        ),
        pyarrow.csv.ConvertOptions(
            default_column_type=pa.string(),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    _check_layout(table.column_names, uneven, dialect)
    table = _without_blanks(table.rename_columns([name.strip() for name in table.column_names]))
    if not table.num_rows:
        raise ValueError(
            "it has no rows of data. The first row must name the columns, and the data follow it"
        )
    return TableFile(path, table, dialect)


def _check_layout(names: list[str], uneven: list[Any], dialect: Dialect) -> None:
    if names[0].lower().startswith("sep="):
        raise ValueError("its first line is Excel's `sep=`. Delete that line, and pass --delimiter instead")
    if len(names) == 1 or uneven:
        for delimiter, option in _DELIMITERS.items():
            if delimiter != dialect.delimiter and delimiter in names[0]:
                decimals = "" if delimiter == "," else ", and --decimal-comma if 1,5 means 1.5"
                raise ValueError(
                    f"its first row, {show(names[0])}, is separated by {delimiter!r}."
                    f" Pass --delimiter {option}{decimals}"
                )
    if uneven:
        [row] = uneven
        raise ValueError(
            f"the row {show(row.text)} has {row.actual_columns} cells, but the first row has"
            f" {row.expected_columns}. The first row must name the columns, with no title above it, and a"
            f" cell that holds {dialect.delimiter!r} needs quotes or another --delimiter."
            " If 1,5 means 1.5, pass --delimiter ';' and --decimal-comma"
        )
    if not any(name.strip() for name in names):
        raise ValueError("its first row is blank, and must name the columns. Delete the rows above the names")


def _without_blanks(table: Any) -> Any:
    """A spreadsheet saves empty rows and columns that were once formatted."""
    if table.num_columns == 1:  # pandas writes a missing value as "" here, so that its row is not blank.
        cells = table.column(0)
        return table.filter(pc.invert(pc.fill_null(pc.utf8_is_space(cells), True)))
    kept, filled_rows = [], pa.repeat(False, table.num_rows)
    for position, name in enumerate(table.column_names):
        filled = pc.fill_null(pc.not_equal(pc.utf8_trim_whitespace(table.column(position)), ""), False)
        if name or pc.any(filled).as_py():
            kept.append(position)
            filled_rows = pc.or_(filled_rows, filled)
    return table.select(kept).filter(filled_rows)


def _typed(value: Any, dtype: DType | None, dialect: Dialect, *, by_position: bool) -> Any:
    if not isinstance(value, Columns) or dtype is None:
        return value
    names = [str(label) for label in value.labels.values()]
    if by_position:
        _check_header(names)
    if dtype.kind == "O":
        return value
    columns = [
        _numbers(value.table.column(position), name, dtype, dialect)
        for position, name in zip(value.labels, names, strict=True)
    ]
    return Columns(value.library, pa.table(columns, names), dict(enumerate(names)), value.is_matrix)


def _check_header(names: list[str]) -> None:
    """By position no name is looked up, so nothing else would notice that the first row is not the names."""
    if all(re.match(_NUMBER, name.lower().replace(",", ".")) for name in names if name):
        raise aionn.BadDataError(
            f"its first row holds numbers, such as {show(max(names))}, where the columns' names belong. Add a"
            " row of names above it. If these are the names, list them in --columns."
        )
    if "" in names:
        raise aionn.BadDataError(
            f"column {names.index('') + 1} has no name in the first row, so it may be an index, or that row"
            " a title. Name it or delete it, or choose the columns with --columns."
        )


def _numbers(cells: Any, name: str, dtype: DType, dialect: Dialect) -> Any:
    text = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
    text = pc.if_else(pc.is_in(text, pa.array(_MISSING)), None, text)
    if dialect.decimal_comma:
        # Swapped, so that a point, which would group thousands here, is refused below.
        text = pc.replace_substring(pc.replace_substring(text, ".", "_"), ",", ".")
    for pattern, replacement in (
        ("^\u2212", "-"),
        (r"^\+([\d.i])", r"\1"),
        ("^true$", "1"),
        ("^false$", "0"),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    row = pc.index(pc.match_substring_regex(text, _NUMBER), False).as_py()
    if row >= 0:
        cell = cells[row].as_py()
        raise aionn.BadDataError(
            f"column {name!r} has {show(cell)} in data row {row + 1}, which is not a number."
            f" {_number_advice(cell, dialect)}"
        )
    if family(dtype) == "integer" and pc.all(pc.match_substring_regex(text, _WHOLE_NUMBER)).as_py():
        # Not through float64, which would round the large ones.
        digits = pc.replace_substring_regex(text, r"\.0*$", "")
        try:
            return digits.cast(pa.uint64() if dtype.name == "uint64" else pa.int64())
        except pa.ArrowInvalid as error:
            raise aionn.BadDataError(f"column {name!r} has a number outside {dtype.name}: {error}") from error
    return text.cast(pa.float64())


def _number_advice(cell: str, dialect: Dialect) -> str:
    if cell.startswith("#") or not re.search(r"\d", cell):
        return "Leave a cell empty if its value is missing."
    if "," in cell and "." in cell:
        return "Save it without thousands separators."
    if dialect.decimal_comma and "." in cell:
        return "Drop --decimal-comma if the point marks decimals, or save without thousands separators."
    if not dialect.decimal_comma and "," in cell:
        return "Pass --decimal-comma if the comma marks decimals, or save without thousands separators."
    return "Save plain numbers such as -1234.5, without units, percent signs or thousands separators."
