"""What differs between pandas, Polars and Arrow tables. They are known by their methods, and not imported."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from aionn.types.tensors import Array


class Table(Protocol):
    """A pandas or Polars `DataFrame`, or an Arrow `Table` or `RecordBatch`."""

    @property
    def columns(self) -> Any: ...


class Records:
    """A table made of JSON objects. Its columns have no order, and hold objects, with None for a null."""

    def __init__(self, columns: dict[str, Array], count: int) -> None:
        self.columns, self.cells, self._count = list(columns), list(columns.values()), count

    def __len__(self) -> int:
        return self._count


def _is_none(cells: Array) -> Array:
    return np.fromiter((cell is None for cell in cells), bool, len(cells))


@dataclass(frozen=True)
class TableLibrary:
    """`column` takes a table and a position, and gives that column's label and content."""

    labels: Callable[[Any], list[Hashable]]
    column: Callable[[Any, int], tuple[Hashable, Any]]
    rows: Callable[[Any, slice], Any]
    is_categorical: Callable[[Any], bool]
    has_nulls: Callable[[Any], bool]
    null_mask: Callable[[Any], Any]
    drop_nulls: Callable[[Any], Any]


PANDAS = TableLibrary(
    labels=lambda table: table.columns.tolist(),
    column=lambda table, position: ((column := table.iloc[:, position]).name, column),
    rows=lambda column, rows: column.iloc[rows],
    is_categorical=lambda column: column.dtype.name == "category" or "dictionary<" in column.dtype.name,
    has_nulls=lambda column: bool(column.array.isna().any()),
    null_mask=lambda column: column.isna(),
    drop_nulls=lambda column: column.dropna(),
)
POLARS = TableLibrary(
    labels=lambda table: table.columns,
    column=lambda table, position: ((column := table.to_series(position)).name, column),
    rows=lambda column, rows: column[rows],
    is_categorical=lambda column: type(column.dtype).__name__ in ("Categorical", "Enum"),
    has_nulls=lambda column: column.null_count() > 0,
    null_mask=lambda column: column.is_null(),
    drop_nulls=lambda column: column.drop_nulls(),
)
ARROW = TableLibrary(
    labels=lambda table: table.column_names,
    column=lambda table, position: (table.field(position).name, table.column(position)),
    rows=lambda column, rows: column[rows],
    is_categorical=lambda column: hasattr(column.type, "index_type"),
    has_nulls=lambda column: column.null_count > 0,
    null_mask=lambda column: column.is_null(),
    drop_nulls=lambda column: column.drop_null(),
)
RECORDS = TableLibrary(
    labels=lambda table: table.columns,
    column=lambda table, position: (table.columns[position], table.cells[position]),
    rows=lambda column, rows: column[rows],
    is_categorical=lambda column: False,
    has_nulls=lambda column: bool(_is_none(column).any()),
    null_mask=_is_none,
    drop_nulls=lambda column: column[~_is_none(column)],
)


def table_library(value: object) -> TableLibrary | None:
    """None if `value` is not a table."""
    kind: type = type(value)
    return _library_of_table(kind)


def is_table(value: object) -> bool:
    return table_library(value) is not None


def column_library(value: object) -> TableLibrary | None:
    """None if `value` is not one column of a table."""
    kind = type(value)
    if is_table(value):
        return None
    if hasattr(kind, "iloc"):
        return PANDAS
    if hasattr(kind, "null_count"):
        return POLARS if hasattr(kind, "drop_nulls") else ARROW if hasattr(kind, "drop_null") else None
    return None


@functools.lru_cache(maxsize=256)
def _library_of_table(kind: type) -> TableLibrary | None:
    if kind is Records:
        return RECORDS
    if hasattr(kind, "iloc") and hasattr(kind, "columns"):
        return PANDAS
    if hasattr(kind, "get_columns"):
        return POLARS
    return ARROW if hasattr(kind, "itercolumns") else None
