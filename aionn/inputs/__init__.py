"""Checking what callers pass, and converting it without loss to what a model declares."""

from aionn.inputs.describe import describe_shapes
from aionn.inputs.frames import Records, Table, is_table
from aionn.inputs.names import check_chosen, check_names, nearest_hint
from aionn.inputs.tables import ColumnMatcher, check_columns
from aionn.inputs.values import check_value, read_value

__all__ = [
    "ColumnMatcher",
    "Records",
    "Table",
    "check_chosen",
    "check_columns",
    "check_names",
    "check_value",
    "describe_shapes",
    "is_table",
    "nearest_hint",
    "read_value",
]
