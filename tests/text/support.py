"""Tiny models of text whose answers can be worked out by hand."""

import json

import numpy as np
from tokenizers import Tokenizer

from tests.serve.helpers import save
from tests.support import models

XENOVA = "hf://Xenova/all-MiniLM-L6-v2"
SPECIAL = ["<s>", "</s>", "<|turn|>"]
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.content | replace('X', '') }}{% endfor %}<|turn|>"
_IDS = "int64[n, t] input_ids, int64[n, t] attention_mask"


def _byte_characters():
    """How a byte-level vocabulary spells each byte."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    return [chr(byte if byte in printable else next(others)) for byte in range(256)]


def write_tokenizer(folder, **config):
    """A token for each byte, whose id it is. The special ones follow."""
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    vocabulary = {character: byte for byte, character in enumerate(_byte_characters())}
    stored = {
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    tokenizer = Tokenizer.from_str(json.dumps({"version": "1.0", "added_tokens": [], **stored}))
    tokenizer.add_special_tokens(SPECIAL)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(folder / "tokenizer.json")
    write_json(folder, "tokenizer_config.json", {"model_max_length": 64, "eos_token": "</s>"} | config)


def write_json(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(content))


def embedder_folder(folder, *, leaks=False, modules=("Transformer", "Pooling")):
    """A token's vector is its id and 1. If it `leaks`, the padded length takes the place of that 1."""
    second = "size = Shape<start=1>(input_ids)  b = Cast<to=1>(size)" if leaks else "b = Identity(one)"
    graph = f"""g ({_IDS}) => (float[n, t, 2] last_hidden_state) {{
        f = Cast<to=1>(input_ids)  a = Unsqueeze(f, last)  {second}  zero = Sub(a, a)  c = Add(zero, b)
        last_hidden_state = Concat<axis=2>(a, c) }}"""
    save(models.parse(graph, last=np.array([2]), one=np.float32([1])), folder / "model.onnx")
    write_tokenizer(folder)
    if modules:
        listed = [
            {"path": kind * (kind != "Transformer"), "type": f"sentence_transformers.models.{kind}"}
            for kind in modules
        ]
        write_json(folder, "modules.json", listed)
        write_json(folder, "Pooling/config.json", {"pooling_mode_mean_tokens": True})
    return folder


def reranker_folder(folder):
    """A pair's logit is a hundredth of its number of tokens."""
    graph = f"""g ({_IDS}) => (float[n, 1] logits) {{
        f = Cast<to=1>(attention_mask)  count = ReduceSum(f, last)  logits = Mul(count, scale) }}"""
    save(models.parse(graph, last=np.array([1]), scale=np.float32(0.01)), folder / "model.onnx")
    write_tokenizer(folder)
    write_json(folder, "config.json", {"architectures": ["BertForSequenceClassification"]})
    return folder


def chat_folder(folder, says="Ok: é東🙂!", *, ends=True, **config):
    """A decoder whose next token depends on the last alone. After a turn it says `says`, once or for ever."""
    said = list(says.encode())
    assert len(set(said)) == len(said)
    table = np.zeros((259, 259), np.float32)
    table[:, said[0]] = 50
    for token, following in zip(said, [*said[1:], 257 if ends else said[0]], strict=True):
        table[token, following] = 100
    past, present = "float[n, 1, p, 1] past_key_values.0.", "float[n, 1, q, 1] present.0."
    graph = f"""g (int64[n, t] input_ids, int64[n, q] attention_mask, {past}key, {past}value)
        => (float[n, t, 259] logits, {present}key, {present}value) {{
        logits = Gather(table, input_ids)  f = Cast<to=1>(input_ids)  new = Unsqueeze(f, axes)
        present.0.key = Concat<axis=2>(past_key_values.0.key, new)
        present.0.value = Concat<axis=2>(past_key_values.0.value, new) }}"""
    quoted = graph
    for name in (f"{side}.0.{part}" for side in ("past_key_values", "present") for part in ("key", "value")):
        quoted = quoted.replace(name, f'"{name}"')
    save(models.parse(quoted, table=table, axes=np.array([1, 3])), folder / "model.onnx")
    write_tokenizer(folder, **{"chat_template": TEMPLATE} | config)
    write_json(
        folder, "config.json", {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 100_000}
    )
    return folder
