"""`Layout`: what each input and output of a decoder is for, read from its graph and its settings."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from aionn.graph import Graph
from aionn.graph.axes.outline import Outline, with_bodies
from aionn.graph.nesting import nodes_of
from aionn.sequences.folder import EXPORT
from aionn.types.errors import BadDataError
from aionn.types.tensors import TensorSpec

IDS, LOGITS, POSITIONS, BRANCH = "input_ids", "logits", "position_ids", "use_cache_branch"
ENCODED, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
MASKS = ("attention_mask", "decoder_attention_mask")
CACHE_POSITIONS, LOGITS_TO_KEEP = "cache_position", "num_logits_to_keep"
_KNOWN = {IDS, POSITIONS, BRANCH, ENCODED, ENCODER_MASK, CACHE_POSITIONS, LOGITS_TO_KEEP, *MASKS}
_PAST = re.compile(r"^past(_key_values)?")
_CONTEXT_KEYS = ("context_length", "max_target_positions", "max_position_embeddings", "n_positions")
_PAST_KEYS = 3
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
# "su" is an older name of "longrope".
_ROPES_BY_LENGTH = ("dynamic", "longrope", "su")
_ROUNDING_OPS = ("MatMulNBits", "MatMulIntegerToFloat")


class CacheTensor(NamedTuple):
    """Keys or values of one layer, as (rows, heads, positions, size)."""

    past: str
    present: str
    heads: int
    size: int
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Layout:
    """A decoder's interface.

    Attributes:
        own: The cache of the decoder's own tokens. `cross` is an encoder's, which the first run makes.
        is_grouped: `GroupQueryAttention` takes all of `own`. It wants rows padded on the right, and can
            update them in place. Any other decoder wants them padded on the left, and appends to a copy.
        depends_on_length: What it computes may change with the length of the longest row, as a position
            encoding for long texts does. The short runs of `probe` would not show that.
        rounds: It computes in fewer bits than float32, so runs of different shapes agree only roughly.
        context: The most positions that it was made for, if its settings say.
    """

    inputs: Mapping[str, TensorSpec]
    own: tuple[CacheTensor, ...]
    cross: tuple[CacheTensor, ...]
    is_grouped: bool
    depends_on_length: bool
    rounds: bool
    vocabulary: int
    context: int | None
    start_token: int | None
    end_tokens: tuple[int, ...]

    @property
    def has_encoder(self) -> bool:
        return ENCODED in self.inputs

    @property
    def bytes_a_token(self) -> int:
        return sum(each.heads * each.size * each.dtype.itemsize for each in self.own)


def read_layout(graph: Graph, settings: Mapping[str, Any]) -> Layout:
    def refusal(lack: str) -> BadDataError:
        return BadDataError(f"{graph.name} cannot generate: {lack} {EXPORT}")

    inputs, outputs = graph.inputs, graph.outputs
    if IDS not in inputs or LOGITS not in outputs or len(shape := outputs[LOGITS].shape or (None,) * 3) != 3:
        raise refusal(
            f"it needs an input {IDS!r}, and an output {LOGITS!r} of shape (batch, tokens, vocabulary). "
            f"It has {_few(inputs)} and gives {_few(outputs)}."
        )
    pasts = [name for name in inputs if _PAST.match(name)]
    if unknown := [name for name, spec in inputs.items() if spec.required and name not in {*_KNOWN, *pasts}]:
        raise refusal(f"aionn does not know what to feed to its input {unknown[0]!r}.")
    tensors = [_cache_tensor(graph, name, settings) for name in pasts]
    if lacks := [each for each in tensors if isinstance(each, str)]:
        raise refusal(lacks[0])
    own, cross = (
        tuple(
            each
            for each in tensors
            if isinstance(each, CacheTensor) and (".encoder." in each.past) == is_cross
        )
        for is_cross in (False, True)
    )
    if not own:
        raise refusal("it has no inputs for past keys and values, such as 'past_key_values.0.key'.")
    if cross and not (BRANCH in inputs and ENCODED in inputs):
        raise refusal("it is the half of a decoder for later steps. Load decoder_model_merged.onnx.")
    if (vocabulary := _size(shape[2], settings, "vocab_size")) is None:
        raise refusal("the size of its vocabulary is neither in the graph nor in a config.json beside it.")
    nodes = list(nodes_of(graph._skeleton))
    grouped = [node.input for node in graph._skeleton.graph.node if node.op_type == "GroupQueryAttention"]
    branches = any(node.op_type == "If" and node.input[:] != [BRANCH] for node in nodes)
    return Layout(
        inputs,
        own,
        cross,
        is_grouped={each.past for each in own}
        == {name for reads in grouped for name in reads[_PAST_KEYS:][:2]},
        depends_on_length=_scales_by_length(settings) or (branches and _branches_on_length(graph)),
        rounds=own[0].dtype.itemsize < 4 or any(node.op_type in _ROUNDING_OPS for node in nodes),
        vocabulary=vocabulary,
        context=_size(None, settings, *_CONTEXT_KEYS),
        start_token=next(iter(_tokens(settings, "decoder_start_token_id")), None),
        end_tokens=tuple(token for token in _tokens(settings, "eos_token_id") if 0 <= token < vocabulary),
    )


def _scales_by_length(settings: Mapping[str, Any], *, is_rope: bool = False) -> bool:
    """The settings may be nested: for the text part of a model, or for each kind of layer."""
    if is_rope and any(settings.get(key) in _ROPES_BY_LENGTH for key in ("rope_type", "type")):
        return True
    return any(
        _scales_by_length(inner, is_rope=is_rope or key in _ROPE_KEYS)
        for key, inner in settings.items()
        if isinstance(inner, dict)
    )


def _branches_on_length(graph: Graph) -> bool:
    """Whether the condition of any `If` stems from an input that can tell how many tokens there are."""
    outline = Outline(graph)
    seen = {BRANCH, ENCODED, ENCODER_MASK, LOGITS_TO_KEEP, *outline.constants}
    pending = [node.inputs[0] for node in with_bodies(outline.nodes) if node.key == "If"]
    while pending:
        if (name := pending.pop()) not in seen:
            if name not in outline.producers:
                return True
            seen.add(name)
            pending += outline.producers[name].reads
    return False


def _cache_tensor(graph: Graph, past: str, settings: Mapping[str, Any]) -> CacheTensor | str:
    """A sentence in its place says what is missing."""
    spec, names = graph.inputs[past], (_PAST.sub("present", past), past.replace("past", "present", 1))
    if (present := next((name for name in names if name in graph.outputs), None)) is None:
        half = " If it is the half of a decoder for later steps, load decoder_model_merged.onnx."
        return f"it has no output {names[0]!r} for its input {past!r}.{half}"
    if spec.dtype is None or len(shape := spec.shape or ()) != 4 or isinstance(shape[2], int):
        return f"its input {past!r} is a {spec}, and not (batch, heads, any number of positions, size)."
    heads = _size(shape[1], settings, "num_key_value_heads", "num_attention_heads")
    size = _size(shape[3], settings, "head_size", "head_dim")
    if heads is None or size is None:
        return f"the sizes of {past!r} are neither in the graph nor in a genai_config.json beside it."
    return CacheTensor(past, present, heads, size, spec.dtype)


def _size(declared: object, settings: Mapping[str, Any], *keys: str) -> int | None:
    return next(
        (size for size in (declared, *map(settings.get, keys)) if type(size) is int and size > 0), None
    )


def _tokens(settings: Mapping[str, Any], key: str) -> tuple[int, ...]:
    tokens = found if isinstance(found := settings.get(key, []), list) else [found]
    if any(type(token) is not int for token in tokens):
        raise BadDataError(f"the model's config gives {key} as {found!r:.60}, and not as token ids")
    return tuple(tokens)


def _few(names: Mapping[str, object]) -> str:
    return f"{list(names)[:4]}{' and more' * (len(names) > 4)}"
