"""Checks that are compiled into a model, for the values that OpenVINO would get wrong in silence.

They become one more output, with an element for each check, which is true if it has failed.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from aionn.devices.openvino.admission import SLICE_BOUNDS, fits_32_bits
from aionn.devices.openvino.domains import HIDING, Domains
from aionn.devices.openvino.ranges import Ranges
from aionn.types.errors import AionnError, BadDataError, OpFailedError

# It does some integer work in float32, which is exact below this.
_EXACT = 2.0**24
_ARITHMETIC = {"Add": "add", "Subtract": "subtract", "Multiply": "multiply"}
_COMPUTING = {
    *_ARITHMETIC,
    "Divide",
    "Equal",
    "Greater",
    "GreaterEqual",
    "Less",
    "LessEqual",
    "Range",
    "Select",
}
# From inputs that are not empty, only these make an empty tensor.
_SHRINKING = {"Broadcast", "Pad", "Range", "Slice", "StridedSlice", "VariadicSplit"}


class Check(NamedTuple):
    """What it means that a check has failed. If it `derails`, the shapes after it may be wrong too."""

    message: str
    bad_data: bool = False
    derails: bool = False

    def error(self) -> AionnError:
        return BadDataError(self.message) if self.bad_data else OpFailedError(self.message)


def add_guards(ov: Any, model: Any, *, full_range: bool) -> list[Check]:
    """Add the output, unless there is nothing to check. A check comes after those of the values it reads."""
    nodes = model.get_ordered_ops()
    guards = _Guards(ov.opset13, Domains(ov.opset13, nodes), Ranges(ov.opset13, full_range=full_range))
    found = [guard for node in nodes for guard in guards.of(node)]
    if found:
        model.add_results([ov.opset13.result(ov.opset13.concat([flag for _, flag in found], 0))])
    return [check for check, _ in found]


class _Guards:
    def __init__(self, ops: Any, domains: Domains, ranges: Ranges) -> None:
        self._ops = ops
        self._domains = domains
        self._ranges = ranges

    def of(self, node: Any) -> Iterator[tuple[Check, Any]]:
        kind = node.get_type_name()
        if kind == "Constant":
            _refuse_if_wide(node)
            if self._domains.holds_hidden_nan(node):
                raise OpFailedError(
                    f"OpenVINO would turn the NaN in {node.get_friendly_name()!r} into a number"
                )
        elif kind != "Parameter":
            yield from self._against_hiding(kind, node)
        # A value without a name is OpenVINO's own, from its translation of one node.
        if kind in ("Constant", "Result") or not (names := node.output(0).get_names()):
            return
        where = f"the {kind} that gives {min(names)!r}"
        for output in node.outputs():
            shape = output.get_partial_shape()
            if shape.rank.is_static and any(size.is_static and not size.get_length() for size in shape):
                raise OpFailedError(f"OpenVINO takes no empty tensors, and {where} makes one")
            if kind in _SHRINKING and shape.is_dynamic:
                message = f"OpenVINO takes no empty tensors, and {where} made one"
                yield Check(message, derails=kind == "Range"), self._empty(kind, node, output)
        if kind == "Gather" and (flag := self._out_of_range(node)) is not None:
            message = f"the model refused its inputs: an index is out of range in {where}"
            yield Check(message, bad_data=True), flag
        if kind == "Squeeze" and (flag := self._not_one(node)) is not None:
            message = f"the model refused its inputs: an axis has a size other than 1 in {where}"
            yield Check(message, bad_data=True), flag
        if kind == "Pad" and (flag := self._disarm_crop(node)) is not None:
            yield Check(f"OpenVINO cannot crop a whole axis away, as {where} does", derails=True), flag
        if (flags := self._domains.left_by(node)) is not None:
            yield (
                Check(f"OpenVINO would turn a NaN or infinity from {where} into a number"),
                self._any([flags]),
            )
        if values := self._must_be_exact(kind, node):
            message = f"OpenVINO is exact only for integers below {_EXACT:,.0f}, and {where} met a larger one"
            yield Check(message, derails=True), self._any([self._too_large(value) for value in values])

    def _against_hiding(self, kind: str, node: Any) -> Iterator[tuple[Check, Any]]:
        goes_on = self._domains.is_watched(node)
        hides = kind in HIDING and node.output(0).get_element_type().is_real()
        if flags := list(self._ranges.checks(node, hides=hides, goes_on=goes_on)):
            name = min(node.output(0).get_names(), default=node.get_friendly_name())
            where = f"the {kind} that gives {name!r}"
            message = f"OpenVINO could turn a NaN into a number: {where} met one, or a huge value"
            yield Check(message), self._any(flags)
        if goes_on:
            self._ranges.follow(node)

    def _must_be_exact(self, kind: str, node: Any) -> list[Any]:
        inputs = node.input_values()
        if kind == "Convert":
            truncates = inputs[0].get_element_type().is_real() and _is_integer(node.output(0))
            return inputs if truncates else []
        if kind not in _COMPUTING:
            return []
        values = [self._ops.convert(value, "f32") for value in inputs if _is_integer(value)]
        if values and kind in _ARITHMETIC:
            # Done again in floats, because a result that has wrapped around may look small.
            values.append(getattr(self._ops, _ARITHMETIC[kind])(*values))
        return values

    def _too_large(self, floats: Any) -> Any:
        # Not `greater_equal`, so that NaN counts too.
        return self._ops.logical_not(self._ops.less(self._ops.absolute(floats), np.float32(_EXACT)))

    def _out_of_range(self, gather: Any) -> Any:
        ops = self._ops
        table, indices, axis = gather.input_values()
        shape, position = table.get_partial_shape(), int(axis.get_node().get_data().item())
        if shape.rank.is_static and shape[position].is_static and _is_constant(indices):
            known, size = indices.get_node().get_data(), shape[position].get_length()
            if -size <= known.min() and known.max() < size:
                return None
        size = ops.convert(ops.gather(ops.shape_of(table), np.int64(position), np.int64(0)), "i32")
        indices = ops.convert(indices, "i32")
        # Differences, as they are exact where it compares in floats. One that wraps is of a bad index.
        below = ops.less(ops.add(indices, size), np.int32(0))
        above = ops.greater_equal(ops.subtract(indices, size), np.int32(0))
        return self._any([ops.logical_or(below, above)])

    def _not_one(self, squeeze: Any) -> Any:
        """It skips such an axis, or drops the whole node."""
        ops = self._ops
        data, *axes = squeeze.input_values()
        if not axes or data.get_partial_shape().is_static:
            return None
        return self._any([ops.not_equal(ops.gather(ops.shape_of(data), axes[0], np.int64(0)), np.int64(1))])

    def _disarm_crop(self, pad: Any) -> Any:
        """It would write out of bounds, so the node is also changed to pad nothing in that case."""
        ops = self._ops
        data, *sides = pad.input_values()[:3]
        if all(_is_constant(side) and side.get_node().get_data().min() >= 0 for side in sides):
            return None
        left = ops.shape_of(data)
        for side in sides:
            left = ops.add(left, ops.minimum(side, np.int64(0)))
        flag = self._any([ops.less_equal(left, np.int64(0))])
        for position, side in enumerate(sides, 1):
            pad.input(position).replace_source_output(ops.select(flag, np.int64(0), side).output(0))
        return flag

    def _empty(self, kind: str, node: Any, output: Any) -> Any:
        ops = self._ops
        if kind == "Range":  # It gives elements even if the end is before the start. The step is 1.
            return self._any([ops.less_equal(node.input_value(1), node.input_value(0))])
        return self._any([ops.equal(ops.shape_of(output), np.int64(0))])

    def _any(self, flags: list[Any]) -> Any:
        ops = self._ops
        flat = [ops.reshape(flag, np.array([-1]), special_zero=False) for flag in flags]
        return ops.reduce_logical_or(ops.concat(flat, 0), np.array([0]), keep_dims=True)


def _is_integer(value: Any) -> bool:
    return value.get_element_type().get_type_name() in ("i32", "i64")


def _is_constant(value: Any) -> bool:
    return bool(value.get_node().get_type_name() == "Constant")


def _refuse_if_wide(constant: Any) -> None:
    if not _is_integer(constant.output(0)) or fits_32_bits(constant.get_data()):
        return
    for use in constant.output(0).get_target_inputs():
        if (
            use.get_node().get_type_name() not in ("Slice", "StridedSlice")
            or use.get_index() not in SLICE_BOUNDS
        ):
            raise OpFailedError(
                f"OpenVINO holds int64 in 32 bits, too few for the constant {constant.get_friendly_name()!r}"
            )
