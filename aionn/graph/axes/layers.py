"""Rules for the layers of neural networks and for classical models."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from aionn.graph.axes.arithmetic import leak
from aionn.graph.axes.contents import ANYTHING, ORDINARY, ZERO, Content
from aionn.graph.axes.layout import reshaped, size_of
from aionn.graph.axes.rules import Refusal, Unrunnable
from aionn.graph.axes.sizes import FOLLOWED, ONE, Size, product
from aionn.graph.axes.step import (
    Cell,
    Operand,
    Rule,
    Step,
    axis_of,
    computed,
    for_ops,
    from_the_right,
    without,
)
from aionn.graph.axes.values import SOME_POSITION, Unknown, Value, Zone

_PER_SAMPLE = """
AveragePool ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool
GroupNormalization InstanceNormalization LRN LpPool MaxPool QLinearConv SpaceToDepth com.microsoft.FusedConv
com.microsoft.QLinearAveragePool com.microsoft.QLinearGlobalAveragePool
"""
_PREDICTORS = "LinearRegressor SVMRegressor TreeEnsemble TreeEnsembleRegressor"
_CLASSIFIERS = "LinearClassifier SVMClassifier TreeEnsembleClassifier"


def by_sample(value: Value) -> Operand:
    """Labelled for an op that keeps only the first axis apart."""
    return value, [0, *[None] * (value.rank - 1)]


def _dividing(_cell: Cell) -> Content:
    """What an op gives that divides by a norm, which may be 0."""
    return ANYTHING


def _layer_content(step: Step) -> Callable[[Cell], Content]:
    return _dividing if step.attribute("epsilon") == 0 else computed


def _per_sample(step: Step) -> list[Value]:
    # The indices of MaxPool count the samples before, so there is no rule for that output.
    other_data = {"GridSample": 1, "FusedConv": 3}.get(step.op, 0)
    operands = [by_sample(step.data(index)) for index in step.present(sorted({0, other_data}))]
    return [step.combine(operands, range(operands[0][0].rank), _layer_content(step))]


def _conv(step: Step) -> list[Value]:
    """Padding of zeros is what a lone call's own edge holds, and a causal kernel never reaches it."""
    data, weights = step.data(0), step.given(1)
    if weights is None or weights.shape is None or weights.differs:
        return _per_sample(step)
    if weights.rank != data.rank:
        raise Unrunnable
    labels: list[int | None] = [0, *[None] * (data.rank - 1)]
    crossed, looks_ahead = None, False
    for axis in data.followed_axes:
        if axis < 2 or (reach := _reach(step, weights, axis)) is None:
            continue
        if reach != (0, 0):
            if crossed is not None or data.sizes[axis] != FOLLOWED:
                raise step.crossing()
            crossed, looks_ahead = step.crosses(data, [axis]), reach[1] > 0
        labels[axis] = axis

    def content(cell: Cell) -> Content:
        if looks_ahead and cell.is_real and cell.along(Zone.PADDING) != [ZERO]:
            raise leak()
        return computed(cell)

    return [
        step.combine(
            [(data, labels)], range(data.rank), content, crossed=crossed, sizes={1: weights.sizes[0]}
        )
    ]


def _reach(step: Step, weights: Value, axis: int) -> tuple[int, int] | None:
    """How far a Conv's kernel reaches back and ahead. None unless it gives one result for each position."""
    count, at = weights.rank - 2, axis - 2
    if (kernel := weights.sizes[axis].number) is None or step.attribute("strides", [1] * count)[at] != 1:
        return None
    span = (kernel - 1) * step.attribute("dilations", [1] * count)[at]
    if step.attribute("auto_pad", "").startswith("SAME"):
        return span, span
    back, ahead = step.attribute("pads", [0] * 2 * count)[at::count]
    return (back, ahead) if back + ahead == span else None


def _along(
    axes: Callable[[Step, Value], Iterable[int]], content: Callable[[Cell], Content] = computed
) -> Rule:
    """The rule of an op that keeps its input's shape and works across these axes."""

    def rule(step: Step) -> list[Value]:
        data = step.data(0)
        operands = [(data, without(data, axes(step, data)))]
        return [step.combine(operands, range(data.rank), content, sizes=dict(enumerate(data.sizes)))]

    return rule


def _batch_norm_axes(step: Step, data: Value) -> Iterable[int]:
    # Before opset 14 it trains if it has more outputs than one, whether or not they are used.
    if (
        step.attribute("training_mode")
        or len(step.wanted) > 1
        or (step.opset < 7 and not step.attribute("is_test"))
    ):
        raise Refusal(
            "is in training mode, and so uses the statistics of the whole batch",
            advice="Export the model in evaluation mode.",
        )
    if data.rank == 1:
        return []
    return [1] if step.attribute("spatial", 1) else range(1, data.rank)


def _hardmax_axes(step: Step, data: Value) -> Iterable[int]:
    axis = axis_of(data, step.attribute("axis", -1 if step.opset >= 13 else 1))
    return [axis] if step.opset >= 13 else range(axis, data.rank)


def _layer_norm(step: Step) -> list[Value]:
    data = step.data(0)
    axis = axis_of(data, step.attribute("axis", -1))
    step.combine([(data, without(data, range(axis, data.rank)))], range(data.rank))
    operands = [from_the_right(step.data(index)) for index in step.present()]
    result = step.combine(operands, range(-data.rank, 0), _layer_content(step), stretch=True)
    statistics = step.make([*data.sizes[:axis], *[ONE] * (data.rank - axis)], lambda _: ANYTHING)
    return [result, statistics, statistics]


def _skip_layer_norm(step: Step) -> list[Value]:
    data, skip = step.data(0), step.data(1)
    step.combine([(data, without(data, [-1]))], range(data.rank))
    result = step.combine(
        [from_the_right(data), from_the_right(skip)], range(-data.rank, 0), _layer_content(step), stretch=True
    )
    statistics = step.make([*data.sizes[:-1], ONE], lambda _: ANYTHING)
    return [result, statistics, statistics, result]


def _embed_layer_norm(step: Step) -> list[Value]:
    if step.subject.is_padding:
        raise Refusal("is not known to ignore padding", certain=False)
    operands = [by_sample(step.data(index)) for index in step.present((0, 1, 7))]
    if (positions := step.given(8)) and positions.sizes[:1] != (ONE,):
        operands.append(by_sample(step.data(8)))
    result = step.combine(operands, range(3), sizes={1: operands[0][0].sizes[1]})
    return [result, step.combine(operands, [0]), result]


def _resize(step: Step) -> list[Value]:
    data = step.data(0)
    axes = [axis_of(data, axis) for axis in step.attribute("axes") or range(data.rank)]
    if step.attribute("coordinate_transformation_mode") in ("tf_crop_and_resize", "tf_half_pixel_for_nn"):
        raise Refusal("may shift every axis", certain=False)
    if step.given(3) and (wanted := step.elements(3)):
        if step.attribute("keep_aspect_ratio_policy", "stretch") != "stretch" and set(axes) & {
            *data.followed_axes
        }:
            raise step.crossing()
        sizes = {axis: size_of(step, element) for axis, element in zip(axes, wanted, strict=True)}
        changed = [axis for axis, size in sizes.items() if size != data.sizes[axis]]
        if any(sizes[axis].is_followed for axis in changed):
            raise step.counting()
    else:
        index = 2 if step.op == "Resize" and step.opset > 10 else 1
        scales = step.elements(index) if step.given(index) else step.attribute("scales")
        if any(size_of(step, scale).is_followed for scale in scales):
            raise step.counting()
        if any(
            scale is Unknown.STEADY and data.sizes[axis].is_followed
            for axis, scale in zip(axes, scales, strict=True)
        ):
            raise step.unreadable()
        changed = [axis for axis, scale in zip(axes, scales, strict=True) if scale != 1]
    result = step.combine([(data, without(data, changed))], range(data.rank))
    # Along an axis that keeps its size, a runtime still adds the neighbours times 0, and so their NaNs.
    interpolated = range(data.rank > 3, data.rank) if step.attribute("mode", "nearest") != "nearest" else ()
    if any(axis in interpolated for axis in data.followed_axes):
        step.doubt = Refusal(f"may carry a NaN or an infinity along {step.subject.axis}", certain=False)
    return [result]


def _recurrent(step: Step) -> list[Value]:
    data, is_batch_first = step.data(0), step.attribute("layout")
    if data.rank != 3:
        raise Unrunnable
    labels = ["batch", "time", None] if is_batch_first else ["time", "batch", None]
    state = ["batch", "way", "hidden"] if is_batch_first else ["way", "batch", "hidden"]
    steps = ["batch", "time", "way", "hidden"] if is_batch_first else ["time", "way", "batch", "hidden"]
    operands: list[Operand] = [(data, labels)]
    operands += [(step.data(index), ["batch"]) for index in step.present([4])]
    operands += [
        (step.data(index), [label if label == "batch" else None for label in state])
        for index in step.present([5, 6])
    ]
    crossed = None
    if step.crosses(data, [time := labels.index("time")]) is not None:
        is_stopped = _stops_at_the_padding(step)
        # Otherwise the real steps come before the padding only going forwards, and the last state after it.
        is_forward = step.attribute("direction", "forward") == "forward" and not step.given(4)
        if data.sizes[time].outer or not (is_stopped or (is_forward and not any(step.wanted[1:]))):
            raise step.crossing()
        crossed = "time"
    ways = {"way": Size(2 if step.attribute("direction") == "bidirectional" else 1)}
    sizes = ways | ({"hidden": Size(hidden)} if (hidden := step.attribute("hidden_size")) else {})
    last = step.combine(operands, state, crossed=crossed, sizes=sizes)
    return [step.combine(operands, steps, crossed=crossed, sizes=sizes), last, last]


def _stops_at_the_padding(step: Step) -> bool:
    """Whether a recurrent layer is given each row's length, and that is known to be within the real one."""
    lengths = step.given(4)
    if lengths is None or len(lengths.indices) != 1:
        return False
    (index,) = lengths.indices
    if index.along != SOME_POSITION or index.stride != ONE or index.differs or index.shift not in (0, 1):
        return False
    step.notes.masks.update(dict.fromkeys(index.masks))
    return True


def _last_axis(step: Step) -> list[Value]:
    data = step.data(0)
    return [step.combine([(data, without(data, [-1]))], range(data.rank))]


def _tabular(*ranks: int) -> Rule:
    """The rule of an op that takes tables. To these ops a vector is one sample, not a column."""

    def rule(step: Step) -> Sequence[Value]:
        tables = [step.data(index) for index in step.present()]
        if any(table.rank < 2 for table in tables):
            raise step.crossing()
        return [step.combine(list(map(by_sample, tables)), range(rank)) for rank in ranks]

    return rule


def _one_hot_encoder(step: Step) -> list[Value]:
    data = step.data(0)
    return [step.combine([(data, range(data.rank))], range(data.rank + 1), lambda _: ORDINARY)]


def _array_feature_extractor(step: Step) -> list[Value]:
    data, indices = step.data(0), step.data(1)
    picked = reshaped(step, indices, [product(indices.sizes)])
    output = [*(range(data.rank - 1) or ["one"]), "picked"]
    return [step.combine([(data, without(data, [-1])), (picked, ["picked"])], output, sizes={"one": ONE})]


def _distances(step: Step) -> list[Value]:
    return [step.combine([(step.data(0), [0, None]), (step.data(1), [1, None])], range(2))]


def _string_normalizer(step: Step) -> list[Value]:
    if step.attribute("stopwords"):
        raise Refusal("drops elements, so the size of its result depends on the data")
    return [step.data(0)]


def _in_ml(names: str) -> str:
    return " ".join(f"ai.onnx.ml.{name}" for name in names.split())


RULES: dict[str, Rule] = {
    **for_ops(f"{_PER_SAMPLE} GridSample", _per_sample),
    **for_ops("LayerNormalization RMSNormalization SimplifiedLayerNormalization", _layer_norm),
    **for_ops("GRU LSTM RNN", _recurrent),
    **for_ops("Resize Upsample", _resize),
    **for_ops(_in_ml(f"{_PREDICTORS} FeatureVectorizer") + " TfIdfVectorizer", _tabular(2)),
    **for_ops(_in_ml(_CLASSIFIERS), _tabular(1, 2)),
    **for_ops(_in_ml("Imputer Scaler"), _along(lambda _, data: range(data.rank > 1, data.rank))),
    "BatchNormalization": _along(_batch_norm_axes),
    "Conv": _conv,
    "Hardmax": _along(_hardmax_axes),
    "LpNormalization": _along(lambda step, _: [step.attribute("axis", -1)], _dividing),
    "MeanVarianceNormalization": _along(
        lambda step, data: step.attribute("axes", [0, 2, 3]) or range(data.rank), _dividing
    ),
    "StringNormalizer": _string_normalizer,
    "ai.onnx.ml.ArrayFeatureExtractor": _array_feature_extractor,
    "ai.onnx.ml.Normalizer": _along(lambda _, data: range(data.rank > 1, data.rank), _dividing),
    "ai.onnx.ml.OneHotEncoder": _one_hot_encoder,
    "ai.onnx.ml.ZipMap": _tabular(1),
    "com.microsoft.CDist": _distances,
    "com.microsoft.EmbedLayerNormalization": _embed_layer_norm,
    "com.microsoft.MatMulNBits": _last_axis,
    "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_layer_norm,
}
