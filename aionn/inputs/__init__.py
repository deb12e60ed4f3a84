"""Checking what callers pass, and converting it without loss to what a model declares."""

from aionn.inputs.describe import describe_shapes
from aionn.inputs.names import check_names, name_arguments, nearest_hint
from aionn.inputs.values import check_value, read_value

__all__ = ["check_names", "check_value", "describe_shapes", "name_arguments", "nearest_hint", "read_value"]
