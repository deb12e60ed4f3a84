"""`Signature`: a model's inputs and outputs as its clients see them, which its config may change."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from aionn import BadDataError, CompiledModel, OpFailedError, TensorSpec
from aionn.inputs import Records, nearest_hint
from aionn.serve.core.config import ModelConfig, TensorConfig
from aionn.serve.core.datatypes import can_be_sent, content_of, datatype_of
from aionn.types.tensors import Array, Shape, shape_fits


class Signature:
    """Making one raises if the model cannot be served, or contradicts its config.

    Attributes:
        listed: The inputs that metadata shows. Tools such as perf_analyzer make up a value for each.
        has_rows: The first axis of every input and output is the batch.
        is_adapted: Its requests need `to_model`, and their outputs `from_model`.
    """

    def __init__(self, model: CompiledModel, config: ModelConfig) -> None:
        self._config = config
        controls = config.sequences.controls if config.sequences else {}
        for name in controls:
            _find(model.inputs, name, "control_input")
        for name, state in (config.sequences.states if config.sequences else {}).items():
            initial = state.for_input(spec := _find(model.inputs, name, "state"))
            if initial.dtype != spec.dtype or not shape_fits(initial.shape, spec.shape):
                raise BadDataError(
                    f"its config declares the state {name!r} as {datatype_of(initial.dtype)} "
                    f"{list(initial.shape)}, but the model has {spec}"
                )
        inputs = {k: spec for k, spec in model.inputs.items() if k not in model.state and k not in controls}
        outputs = {k: spec for k, spec in model.outputs.items() if k not in model.state.values()}
        for spec in inputs.values():
            if spec.required and not can_be_sent(spec):
                raise BadDataError(
                    f"its input {spec.name!r} is a {spec}, which the protocol cannot carry. "
                    "Call it from a route of your own."
                )
        declared = [(_find(inputs, name, "input"), each) for name, each in config.inputs.items()]
        declared += [(_find(model.outputs, name, "output"), each) for name, each in config.outputs.items()]
        # As Triton does, take an axis that `dims` leave out for the batch.
        self._adds_rows = bool(config.max_batch_size) or any(
            spec.kind == "tensor" and len(spec.shape or ()) == len(_inner(each)) + 1
            for spec, each in declared
        )
        declared = [(spec, self._with_implied_reshape(spec, each)) for spec, each in declared]
        self._inputs = {spec.name: each for spec, each in declared[: len(config.inputs)]}
        self._outputs = {spec.name: each for spec, each in declared[len(config.inputs) :]}
        seen = [self._seen(spec, each) for spec, each in declared]
        self.inputs = inputs | {spec.name: spec for spec in seen[: len(config.inputs)]}
        self.outputs = {spec.name: spec for spec in seen[len(config.inputs) :]} or outputs
        self.listed = [spec for spec in self.inputs.values() if spec.required or spec.name in config.inputs]
        self.has_rows = self._adds_rows or (
            not declared and bool(self.listed) and all(map(_has_rows, [*self.listed, *self.outputs.values()]))
        )
        for spec in (inputs[each.name] for each in self.listed) if config.max_batch_size > 1 else ():
            if spec.shape is not None and not _has_rows(spec):
                raise BadDataError(
                    f"its config has a max_batch_size, but its input {spec.name!r} is a {spec}"
                )
        self.is_adapted = bool(declared or config.max_batch_size)

    def to_model(self, inputs: dict[str, Array] | Records) -> dict[str, Array] | Records:
        if isinstance(inputs, Records):
            self._check_rows({len(inputs)})
            return inputs
        adapted = dict(inputs)
        for name, value in inputs.items():
            if (each := self._inputs.get(name)) is not None:
                if not shape_fits(value.shape, self.inputs[name].shape):
                    wanted = [-1] * self._adds_rows + list(each.dims)
                    raise BadDataError(
                        f"input {name!r} has shape {list(value.shape)}, but the model's config wants {wanted}"
                    )
                adapted[name] = self._reshaped(value, each.dims, _inner(each))
        if self._adds_rows:
            self._check_rows(
                {len(inputs[spec.name]) for spec in self.listed if np.ndim(inputs.get(spec.name, 0))}
            )
        return adapted

    def _check_rows(self, counts: set[int]) -> None:
        config, rows = self._config, max(counts, default=1)
        if len(counts) > 1:
            raise BadDataError(f"the inputs have {sorted(counts)} rows. Give all the same batch size.")
        if config.sequences is not None and rows != 1:
            raise BadDataError(f"a request of a sequence must have one row, not {rows}")
        if 0 < config.max_batch_size < rows:
            raise BadDataError(
                f"the request has {rows} rows, and the model's max_batch_size is {config.max_batch_size}. "
                "Send fewer at a time."
            )

    def from_model(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        adapted = dict(values)
        for name, each in self._outputs.items():
            if each.reshape is not None and (value := values.get(name)) is not None:
                if not shape_fits(np.shape(value), self._shape(each.reshape)):
                    raise OpFailedError(
                        f"output {name!r} has shape {list(np.shape(value))}, which does not fit the "
                        f"reshape {list(each.reshape)} in the model's config"
                    )
                adapted[name] = self._reshaped(value, each.reshape, each.dims)
        return adapted

    def _shape(self, dims: Shape) -> tuple[int | None, ...]:
        return (None,) * self._adds_rows + tuple(None if size < 0 else size for size in dims)

    def _reshaped(self, value: Array, old: Shape, new: Shape) -> Array:
        """Open sizes keep their order."""
        rows, sizes = value.shape[: self._adds_rows], value.shape[self._adds_rows :]
        opened = (size for size, declared in zip(sizes, old, strict=True) if declared < 0)
        return value.reshape([*rows, *(next(opened) if size < 0 else size for size in new)])

    def _with_implied_reshape(self, spec: TensorSpec, config: TensorConfig) -> TensorConfig:
        """Triton's `dims` cannot be empty, so a scalar has ones."""
        is_scalar = spec.shape is not None and len(spec.shape) == self._adds_rows
        return replace(config, reshape=()) if is_scalar and set(_inner(config)) == {1} else config

    def _seen(self, spec: TensorSpec, config: TensorConfig) -> TensorSpec:
        content, inner = content_of(spec), self._shape(_inner(config))
        if content.kind != "tensor":
            raise BadDataError(f"its config declares {spec.name!r} as a tensor, but it is a {spec}")
        if config.is_optional and spec.required:
            raise BadDataError(
                f"its config makes {spec.name!r} optional, but the model has no default for it"
            )
        fits = content.shape is None or (
            len(content.shape) == len(inner)
            and all(b in (None, a) for a, b in zip(content.shape, inner, strict=True) if type(a) is int)
        )
        if not fits or datatype_of(content.dtype) != config.datatype:
            raise BadDataError(
                f"its config declares {spec.name!r} as {config.datatype} "
                f"{[-1 if size is None else size for size in inner]}, but the model has {spec}"
            )
        seen = replace(content, shape=self._shape(config.dims))
        return seen if content is spec else replace(spec, shape=seen.shape, element=seen)


def _inner(config: TensorConfig) -> Shape:
    return config.dims if config.reshape is None else config.reshape


def _has_rows(spec: TensorSpec) -> bool:
    content = content_of(spec)
    if content.kind != "tensor":
        return content.kind == "sequence"
    return bool(content.shape) and type((content.shape or ())[0]) is not int


def _find(specs: Mapping[str, TensorSpec], name: str, kind: str) -> TensorSpec:
    if name not in specs:
        hint = nearest_hint(name, specs)
        raise BadDataError(f"its config has the {kind} {name!r}, but the model has {list(specs)}.{hint}")
    return specs[name]
