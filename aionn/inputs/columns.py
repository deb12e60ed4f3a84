"""Reading the columns of a table as a tensor."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from aionn.inputs.arrays import ROW_TYPES, check_not_categorical, join_pieces, read_tensor
from aionn.inputs.casts import DType, cast_numbers, family
from aionn.inputs.describe import UnfitError, show
from aionn.inputs.foreign import to_array
from aionn.inputs.frames import PANDAS, TableLibrary
from aionn.types.tensors import Array, Shape

# Rows for one call into the table's library, which may hold the GIL while it makes an object of each cell.
_ROWS_AT_ONCE = 1 << 14


@dataclass(frozen=True, eq=False)
class Columns:
    """Some columns of a table, chosen for one input. Their cells are not touched until the input is read.

    Attributes:
        labels: The label of each chosen column by its position in the table, in the order of the input.
        is_matrix: They lie side by side in a matrix. Otherwise it is one column, named like the input.
    """

    library: TableLibrary
    table: Any
    labels: Mapping[int, Hashable]
    is_matrix: bool

    @classmethod
    def all_of(cls, library: TableLibrary, table: Any) -> Columns:
        return cls(library, table, dict(enumerate(library.labels(table))), is_matrix=True)

    @property
    def shape(self) -> Shape:
        return (len(self.table), len(self.labels)) if self.is_matrix else (len(self.table),)

    def read(self, target: DType) -> Array:
        if not self.is_matrix:
            [position] = self.labels
            with self._column(position) as column:
                return read_column(self.library, column, target)
        if (matrix := self._read_whole(target)) is not None:
            return matrix
        matrix = np.empty(self.shape, target)
        for index, position in enumerate(self.labels):
            with self._column(position) as column:
                check_not_categorical(self.library, column, target)
                cells = read_column(self.library, column, target)
                if cells.ndim != 1:
                    raise UnfitError("has nested values")
            matrix[:, index] = cells
        return matrix

    def _read_whole(self, target: DType) -> Array | None:
        """A shortcut for pandas, which is slow to give single columns.

        Only for columns of one plain type: a cast to a common type would round int64.
        """
        if self.library is not PANDAS:
            return None
        table, labels = self.table, dict(enumerate(PANDAS.labels(self.table)))
        if any(position not in labels or labels[position] != own for position, own in self.labels.items()):
            return None
        if list(self.labels) != list(labels):
            table = table.take(list(self.labels), axis=1)
        dtypes = set(table.dtypes)
        if len(dtypes) == 1 and isinstance(dtype := dtypes.pop(), np.dtype) and dtype.kind in "biuf":
            # After a failure, reading one by one finds the column to blame.
            with contextlib.suppress(UnfitError):
                return read_tensor(table.to_numpy(), target)
        return None

    @contextlib.contextmanager
    def _column(self, position: int) -> Iterator[Any]:
        """Gives the column, and names it in whatever is found wrong with it."""
        label = self.labels[position]
        try:
            try:
                found, column = self.library.column(self.table, position)
            except IndexError:
                found = column = None
            # Compared as text, because pandas allows NaN as a label.
            if column is None or str(found) != str(label):
                raise UnfitError(
                    "was moved or dropped after the call began", "Keep the table's columns until it ends."
                )
            yield column
        except UnfitError as unfit:
            unfit.place = f", column {show(label)},"
            raise


def read_column(library: TableLibrary, column: Any, target: DType) -> Array:
    """A row for each cell. A null becomes NaN if `target` has one."""
    count = len(column)
    if count <= _ROWS_AT_ONCE:
        return _read_cells(library, column, target, 0)
    pieces = [
        _read_cells(library, library.rows(column, slice(start, start + _ROWS_AT_ONCE)), target, start)
        for start in range(0, count, _ROWS_AT_ONCE)
    ]
    cell_shape = pieces[0].shape[1:]
    if any(piece.shape[1:] != cell_shape for piece in pieces):
        raise UnfitError("is ragged: its rows differ in length", "Pad them to one length.")
    return join_pieces((piece.reshape(-1) for piece in pieces), (count, *cell_shape), target)


def _read_cells(library: TableLibrary, column: Any, target: DType, first_row: int) -> Array:
    if not library.has_nulls(column):
        return _read_present(column, target)
    nulls = np.asarray(library.null_mask(column), bool)
    if family(target) not in ("float", "complex"):
        raise UnfitError(
            f"holds a missing entry (a null in row {first_row + int(nulls.argmax())}, counted from 0)",
            "Only a float input takes a null, as NaN. Fill it in or drop the row first.",
        )
    present = np.empty(0, target) if nulls.all() else _read_present(library.drop_nulls(column), target)
    cells = np.empty((len(nulls), *present.shape[1:]), target)
    cells[nulls] = cast_numbers(np.array([np.nan]), target)
    cells[~nulls] = present
    return cells


def _read_present(column: Any, target: DType) -> Array:
    cells = to_array(column)
    if cells.dtype.kind == "O" and cells.size and isinstance(cells[0], (*ROW_TYPES, np.ndarray)):
        return read_tensor(list(cells), target)
    return read_tensor(cells, target)
