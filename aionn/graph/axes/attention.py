"""Rules for the ops that do all of attention at once."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from aionn.graph.axes.arithmetic import is_drowned, leak, unsure_mask
from aionn.graph.axes.conditions import Kept
from aionn.graph.axes.contents import ANYTHING, ORDINARY, UNIT, ZERO, Content, spanning
from aionn.graph.axes.layers import by_sample
from aionn.graph.axes.rules import Refusal
from aionn.graph.axes.sizes import EMPTY, FOLLOWED, ONE, Size, added, constant, multiplied, negated
from aionn.graph.axes.step import Cell, Labels, Operand, Rule, Step, computed
from aionn.graph.axes.values import SOME_POSITION, Value, Zone

_SCORES = (0, None, "query", "key")
_PLAIN_ATTRIBUTES = ("scale", "q_num_heads", "kv_num_heads", "softmax_precision")
# Where each op takes the past keys and values, as (rows, heads, positions, size).
PAST_INPUTS = {
    "Attention": (4, 5),
    "com.microsoft.GroupQueryAttention": (3, 4),
    "com.microsoft.MultiHeadAttention": (6, 7),
}


def _unknown_under_padding() -> Refusal:
    return Refusal("is not known to ignore padding", certain=False)


def _attend(
    step: Step,
    sources: Sequence[Operand],
    masks: Sequence[Operand],
    output: Labels,
    *,
    is_additive: bool,
    is_causal: bool,
    sizes: Mapping[str, Size] | None = None,
) -> Value:
    """`sources` are the queries, the keys and the values. Padded keys must be hidden by the one mask."""
    operands = [*sources, *(_unstretched(*mask) for mask in masks)]
    keys = [value.sizes[labels.index("key")] for value, labels in operands if "key" in labels]
    if not step.subject.is_padding or not any(size.is_followed for size in keys):
        if is_causal and any(
            labels[axis] == "query" for value, labels in sources for axis in value.followed_axes
        ):
            raise step.crossing()
        return step.combine(operands, output, sizes=sizes)
    queries = sources[0][0].sizes[sources[0][1].index("query")]
    is_square = queries == FOLLOWED and all(size.bare == FOLLOWED for size in keys)
    if (is_causal and not is_square) or len(masks) > 1 or any(size.outer for size in keys):
        raise _unknown_under_padding()

    def content(cell: Cell) -> Content:
        given, padded = cell.contents(), cell.along(Zone.PADDING)
        is_finite = all(each.is_ordinary for each in given[: len(sources)])
        if not cell.is_real:
            # A query with no key gets zeros, or an average of the values.
            return ORDINARY if is_finite and given[-1].high < math.inf else ANYTHING
        if not all(each.is_ordinary for each in padded[: len(sources)]):
            raise leak()
        if is_causal and not masks:
            return ORDINARY if is_finite else ANYTHING
        hidden, kept = padded[-1], cell.kept(step.subject)[-1]
        if is_causal:  # It hides the padding, and is sure to show a query only itself.
            is_hidden = True
            is_safe = step.subject.kept is Kept.ALL and (kept.is_ordinary if is_additive else kept == UNIT)
        else:
            is_hidden = bool(masks) and (hidden.is_hugely_negative if is_additive else hidden == ZERO)
            is_safe = is_hidden and (is_drowned(step, hidden, kept) if is_additive else kept == UNIT)
        if not is_safe:
            raise unsure_mask() if is_hidden else leak()
        return ORDINARY if is_finite else ANYTHING

    return step.combine(operands, output, content, crossed="key", sizes=sizes)


def _unstretched(value: Value, labels: Labels) -> Operand:
    return value, [None if size == ONE else label for size, label in zip(value.sizes, labels, strict=True)]


def _sequence(value: Value, label: str) -> Operand:
    if value.rank not in (3, 4):
        raise Refusal("has packed inputs", certain=False)
    return value, [0, label, None] if value.rank == 3 else [0, None, label, None]


def _scores(value: Value) -> Operand:
    return value, _SCORES[4 - value.rank :]


def _by_sample_only(
    step: Step, samples: Sequence[int], biases: Sequence[int], ranks: Sequence[int]
) -> list[Value]:
    """With past keys, only rows are followed."""
    if step.subject.is_padding:
        raise _unknown_under_padding()
    operands = [by_sample(step.data(index)) for index in step.present(samples)]
    for bias in map(step.data, step.present(biases)):
        operands.append(_unstretched(bias, [0, None, None, None][4 - bias.rank :]))
    return [step.combine(operands, range(rank)) for rank in ranks]


def _is_padded_prompt(step: Step) -> bool:
    """Whether padding is followed, and there are no past keys."""
    pasts = map(step.data, step.present(PAST_INPUTS[step.node.key]))
    return step.subject.is_padding and all(past.sizes[2] == EMPTY for past in pasts)


def _presents(step: Step, sources: Sequence[Operand]) -> list[Value]:
    """The cache that a prompt leaves: its keys and its values."""
    return [step.combine([source], [0, "head", "key", "hidden"]) for source in sources]


def _attention(step: Step) -> list[Value]:
    query = step.data(0)
    has_cache = step.present(PAST_INPUTS["Attention"]) or any(step.wanted[1:])
    if step.given(6) or (has_cache and not _is_padded_prompt(step)):
        return _by_sample_only(step, [0, 1, 2, 4, 5, 6], [3], [query.rank, 4, 4, 4])
    sources = [_sequence(query, "query"), _sequence(step.data(1), "key"), _sequence(step.data(2), "key")]
    masks = [_scores(step.data(index)) for index in step.present([3])]
    output = [0, "query", "hidden"] if query.rank == 3 else [0, "head", "query", "hidden"]
    # Any other attribute, such as a window, may make the result depend on where a query lies.
    is_causal = step.has_attributes_besides(*_PLAIN_ATTRIBUTES, "softcap")
    if step.subject.is_padding and step.has_attributes_besides(*_PLAIN_ATTRIBUTES, "is_causal"):
        raise _unknown_under_padding()
    is_additive = bool(masks) and step.dtype_of(3).kind != "b"
    sizes = {"head": query.sizes[1], "hidden": step.data(2).sizes[3]} if query.rank == 4 else None
    result = _attend(step, sources, masks, output, is_additive=is_additive, is_causal=is_causal, sizes=sizes)
    return [result, *_presents(step, sources[1:] if has_cache else [])]


def _fused(step: Step, sources: Sequence[Operand], mask: int, bias: int) -> list[Value]:
    masks: list[Operand] = [_scores(step.data(index)) for index in step.present([bias])]
    if step.given(mask):
        value = step.data(mask)
        if value.rank not in (1, 2, 3) or not value.followed_axes:
            raise Refusal("has a mask that is not known to hold an entry for each row", certain=False)
        masks.append((value, (0, *("query", "key")[3 - value.rank :])))
        hidden = spanning([step.attribute("mask_filter_value", -1e4)])
        if step.subject.is_padding and not is_drowned(step, hidden, ZERO):
            raise leak()
    is_causal = bool(step.attribute("unidirectional") or step.attribute("do_rotary"))
    if is_causal and step.subject.is_padding:
        raise _unknown_under_padding()
    output = [0, "query", "hidden"]
    return [_attend(step, sources, masks, output, is_additive=not step.given(mask), is_causal=is_causal)]


def _self_attention(step: Step) -> list[Value]:
    if step.present([4, 6]):
        raise Refusal("keeps past keys", certain=False)
    data = step.data(0)
    return _fused(step, [_sequence(data, "query"), _sequence(data, "key")], 3, 5)


def _multi_head_attention(step: Step) -> list[Value]:
    has_cache = step.present([6, 7]) or any(step.wanted[1:])
    if step.present(range(8, len(step.inputs))) or (has_cache and not _is_padded_prompt(step)):
        return _by_sample_only(step, [0, 1, 2, 4, 6, 7], [5], [3, 4, 4])
    sources = [_sequence(step.data(index), label) for index, label in enumerate(("query", "key", "key"))]
    return [*_fused(step, sources, 4, 5), *_presents(step, sources[1:] if has_cache else [])]


def _group_query_attention(step: Step) -> list[Value]:
    if step.given(9) and not (step.given(3) and step.data(3).sizes[2] != EMPTY):
        raise Refusal("gives all rows of a prompt the positions of the first")
    if _is_padded_prompt(step):
        return _grouped_prompt(step)
    outputs = _by_sample_only(step, [0, 1, 2, 3, 4, 5, 9], [10], [3, 4, 4])
    if step.given(3):  # ONNX Runtime takes several tokens after past keys for one row only.
        tokens, past = (step.symbols.as_sum(step.data(at).sizes[axis]) for at, axis in ((0, 1), (3, 2)))
        step.symbols.require(multiplied(past, added(constant(1), negated(tokens))))
    return outputs


def _grouped_prompt(step: Step) -> list[Value]:
    """The op is causal, and reads each row only up to the last position that its input 5 gives.

    Exports count that from the mask. It is the last real position if the mask hides nothing else.
    """
    lasts, tokens = step.picks(5).indices, [step.data(index) for index in step.present([0, 1, 2])]
    is_counted = len(lasts) == 1 and (lasts[0].along, lasts[0].shift) == (SOME_POSITION, 0) and lasts[0].masks
    lengths = [*step.elements(6), *(value.sizes[1] for value in tokens)]
    if not is_counted or any(length != FOLLOWED for length in lengths) or step.given(10):
        raise _unknown_under_padding()
    step.notes.masks.update(dict.fromkeys(mask._replace(kept=Kept.ALL) for mask in lasts[0].masks))
    step.notes.crossed = True

    def content(cell: Cell) -> Content:
        return computed(cell) if cell.is_real else ANYTHING

    operands = [(value, [0, "position", None]) for value in tokens]
    cache = step.combine(operands, [0, "head", "position", "hidden"], content)
    return [step.combine(operands, [0, "position", "hidden"], content), cache, cache]


def _rotary_embedding(step: Step) -> list[Value]:
    data, positions = step.data(0), 1 if step.node.domain else 3
    operands = [_sequence(data, "position")]
    if not step.given(positions):
        operands += [_unstretched(step.data(index), [0, "position", None]) for index in (1, 2)]
    elif (given := step.data(positions)).rank == 2:
        operands.append((given, [0, "position"]))
    else:
        raise Refusal("counts positions from an offset", certain=False)
    output = [0, "position", "hidden"] if data.rank == 3 else [0, "head", "position", "hidden"]
    return [step.combine(operands, output, sizes=dict(zip(output, data.sizes, strict=True)))]


RULES: dict[str, Rule] = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
    "com.microsoft.Attention": _self_attention,
    "com.microsoft.GroupQueryAttention": _group_query_attention,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.RotaryEmbedding": _rotary_embedding,
}
