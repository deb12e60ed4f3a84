"""Which columns of a table feed which input of a model."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import Any

from aionn.inputs.columns import Columns
from aionn.inputs.describe import show, show_all
from aionn.inputs.frames import PANDAS, RECORDS, column_library, is_table, table_library
from aionn.inputs.names import name_arguments, nearest_hint
from aionn.types.errors import BadDataError
from aionn.types.tensors import TensorSpec

_MOST_ORDERS = 1024


def check_columns(columns: Any) -> tuple[str, ...] | None:
    """The `columns` of `load`, as text, which is how labels are compared."""
    if columns is None:
        return None
    ordered = isinstance(columns, Iterable) and not isinstance(columns, str | bytes | set | frozenset)
    labels = list(columns) if ordered and not is_table(columns) else []
    if not labels or not all(isinstance(label, str) or hasattr(label, "__index__") for label in labels):
        raise BadDataError(f"columns must be a list of names, in the model's order, not {show(columns)}")
    names = tuple(map(str, labels))
    [(commonest, count)] = Counter(names).most_common(1)
    if count > 1:
        raise BadDataError(f"columns names {commonest!r} twice. Name each column once.")
    return names


class ColumnMatcher:
    """Turns the tables in one model's calls into `Columns`. It reads only their labels, on any thread."""

    def __init__(self, specs: Mapping[str, TensorSpec], columns: Sequence[str] | None = None) -> None:
        self._specs = specs
        self._required = [name for name, spec in specs.items() if spec.required]
        self._columns = {} if columns is None else {_matrix_input(specs, len(columns)): columns}
        # The order in which each input first got each set of names by position.
        self._orders: dict[tuple[str, int, Set[str]], list[str]] = {}

    def name_arguments(self, values: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        """The inputs of a call's short form. A lone table feeds those that are not given by name."""
        if len(values) == 1 and is_table(values[0]):
            return self.spread(values[0], named) | named
        return name_arguments(self._specs, values, named)

    def resolve(self, inputs: Any) -> Any:
        """What `run` was given, with `Columns` for its tables. Itself if it has none."""
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            return self.spread(inputs, ()) if is_table(inputs) else inputs
        resolved = inputs
        for name, value in inputs.items():
            if is_table(value) and name in self._specs and _is_tensor(self._specs[name]):
                resolved = {**resolved, name: self._choose(name, _Header(value))}
            elif name in self._columns:
                _check_labelled_rows(name, value, self._columns[name])
        return resolved

    def spread(self, table: Any, given: Iterable[str]) -> dict[str, Any]:
        """The columns for each input that is not among `given`."""
        header, given = _Header(table), set(given)
        wanted = [name for name in self._required if name not in given]
        if len(wanted) == 1 and not self._has_own_column(wanted[0], header):
            [name] = wanted
            return {name: self._choose(name, header) if _is_tensor(self._specs[name]) else table}
        if missing := [name for name in wanted if name not in self._columns and not header.has(name)]:
            raise header.lacks(missing, wanted, "The model takes each input from the column of its name.")
        inputs = {
            name: self._choose(name, header) if name in self._columns else header.column(name)
            for name in self._specs
            if name not in given and (name in self._columns or header.has(name))
        }
        for name in inputs:
            if not _is_tensor(self._specs[name]):
                raise BadDataError(
                    f"Input {name!r} is a {self._specs[name]}, which a column cannot feed. Pass it by name."
                )
        return inputs

    def goes_by_position(self, name: str, table: Any) -> bool:
        """Whether this input takes all the columns of `table`, whatever their names."""
        return name not in self._columns and not self._has_own_column(name, _Header(table))

    def _has_own_column(self, name: str, header: _Header) -> bool:
        spec = self._specs[name]
        if name in self._columns or not _is_tensor(spec) or spec.shape is None:
            return False
        if len(spec.shape) == 2 and spec.shape[1] != 1:
            return False
        return header.has(name)

    def _choose(self, name: str, header: _Header) -> Columns:
        """For a table that is given to this one input."""
        if (columns := self._columns.get(name)) is not None:
            if missing := [column for column in columns if not header.has(column)]:
                raise header.lacks(missing, columns, f"Input {name!r} takes the columns named in `columns`.")
            return header.matrix(columns)
        if self._has_own_column(name, header):
            return header.column(name)
        shape, width = self._specs[name].shape, len(header.names)
        if header.library is RECORDS:
            raise BadDataError(
                f"The records have no key {name!r} for that input alone, and their keys have no order. Name"
                " its columns in the order of training, with load(..., columns=[...]) or --columns."
            )
        if shape is not None and len(shape) == 2 and type(shape[1]) is int and shape[1] != width:
            raise BadDataError(
                f"Input {name!r} is a table of shape {(len(header.table), width)}, with the columns"
                f" {show_all(header.names)}; the model wants {self._specs[name]}. Pass only the model's"
                " columns, or name them with load(..., columns=[...]) or --columns."
            )
        self._check_order(name, header.names)
        is_vector = shape is not None and len(shape) == width == 1
        return Columns(header.library, header.table, dict(enumerate(header.labels)), is_matrix=not is_vector)

    def _check_order(self, name: str, names: list[str]) -> None:
        key, orders = (name, len(names), frozenset(names)), self._orders
        first = orders.setdefault(key, names) if len(orders) < _MOST_ORDERS else orders.get(key, names)
        if first != names:
            raise BadDataError(
                f"Input {name!r} is a table with the columns {show_all(names)}, but an earlier call had them"
                f" in another order: {show_all(first)}. Columns go by position, so one of the two is wrong."
                " Give the order of training with load(..., columns=[...]), and they go by name."
            )


class _Header:
    """The labels of one table, to look names up in."""

    def __init__(self, table: Any) -> None:
        library = table_library(table)
        assert library is not None
        self.library = library
        self.table = table
        self.labels: list[Hashable] = library.labels(table)
        self.names = list(map(str, self.labels))
        self._exact = _positions(self.names)
        self._respelt: dict[str, list[int]] | None = None

    def has(self, name: str) -> bool:
        return bool(self._find(name))

    def column(self, name: str) -> Columns:
        return Columns(self.library, self.table, self._labels_of([name]), is_matrix=False)

    def matrix(self, names: Sequence[str]) -> Columns:
        return Columns(self.library, self.table, self._labels_of(names), is_matrix=True)

    def lacks(self, missing: Sequence[str], wanted: Iterable[str], rule: str) -> BadDataError:
        hint = nearest_hint(missing[0], sorted(set(self.names).difference(wanted)))
        return BadDataError(
            f"The table has no column{'s' if len(missing) > 1 else ''} {show_all(missing)}.{hint} {rule}"
            f" The table's columns are {show_all(self.names)}."
        )

    def _find(self, name: str) -> list[int]:
        if name in self._exact:
            return self._exact[name]
        if self._respelt is None:
            self._respelt = _positions(map(_as_skl2onnx_spells, self.names))
        return self._respelt.get(name, [])

    def _labels_of(self, names: Sequence[str]) -> dict[int, Hashable]:
        labels = {}
        for name in names:
            position, *others = found = self._find(name)
            if others:
                raise BadDataError(
                    f"The table has {len(found)} columns that could be {name!r}:"
                    f" {show_all([self.names[at] for at in found])}. Drop or rename all but one."
                )
            if position in labels:
                raise BadDataError(f"`columns` names the column {self.names[position]!r} twice, as {name!r}.")
            labels[position] = self.labels[position]
        return labels


def _check_labelled_rows(name: str, value: Any, columns: Sequence[str]) -> None:
    """A pandas `Series`, such as `table.iloc[0]`, is read by position whatever its labels are."""
    rows = value if isinstance(value, list | tuple) else [value]
    for row in rows if rows and column_library(rows[0]) is PANDAS else ():
        if column_library(row) is PANDAS and len(row) == len(columns):
            labels = list(map(str, row.index))
            if (
                labels != list(columns)
                and not set(labels).isdisjoint(columns)
                and row.index.dtype.kind != "i"
            ):
                raise BadDataError(
                    f"Input {name!r} has a row with the labels {show_all(labels)}, but `columns` is"
                    f" {show_all(columns)}. Pass a table, such as table.iloc[[0]], and they go by name."
                )


def _positions(names: Iterable[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        positions.setdefault(name, []).append(position)
    return positions


def _as_skl2onnx_spells(name: str) -> str:
    name = re.sub(r"[^\w+]", "_", name)
    return f"_{name}" if re.match("[0-9]", name) else name


def _is_tensor(spec: TensorSpec) -> bool:
    if spec.kind == "optional" and spec.element is not None:
        return _is_tensor(spec.element)
    return spec.kind == "tensor" and spec.dtype is not None


def _matrix_input(specs: Mapping[str, TensorSpec], width: int) -> str:
    """The input that `columns` describes. Inputs of one column may stand beside it."""
    widths = {
        name: spec.shape and spec.shape[1]
        for name, spec in specs.items()
        if spec.required and _is_tensor(spec) and (spec.shape is None or len(spec.shape) == 2)
    }
    if len(widths) > 1:
        widths = {name: own for name, own in widths.items() if own != 1}
    if len(widths) != 1:
        inputs = show_all([f"{name}: {spec}" for name, spec in specs.items() if spec.required])
        raise BadDataError(
            f"columns is for a model with one matrix input, but this one takes {inputs}. Leave it out:"
            " a table then feeds each input from the column of its name."
        )
    [(name, own)] = widths.items()
    if type(own) is int and own != width:
        raise BadDataError(
            f"columns has {width} names, but input {name!r} is {specs[name]}. Name all {own}, in the order"
            " of training."
        )
    return name
