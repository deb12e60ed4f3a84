"""Tiny decoders of each layout, and greedy decoding by a plain loop over bare ONNX Runtime."""

import json

import numpy as np
import onnx
import onnxruntime

from tests.support import models

VOCABULARY, END = 64, 63
_PAST = "float[n, 2, p, {0}] past_key, float[n, 2, p, {0}] past_value"
_OUTPUTS = f"float[n, s, {VOCABULARY}] logits, present_key, present_value"
_EMBED = "e = Gather(table, input_ids)"
_LAYER = "q = MatMul(h, wq) k = MatMul(h, wk) v = MatMul(h, wv)"
_HEAD = "r = Add(a, h) t = Tanh(r) {0} = MatMul(t, head)"
_GROUPED = f"""{_EMBED} h = Identity(e) {_LAYER}
m = ReduceSum<keepdims = 0>(attention_mask, one) l = Sub(m, one) last = Cast<to = 6>(l)
d = Shape<start = 1>(attention_mask) all = Cast<to = 6>(d)
a, present_key, present_value = com.microsoft.GroupQueryAttention
<num_heads = 2, kv_num_heads = 2, do_rotary = 1>(q, k, v, past_key, past_value, last, all, cosines, sines)
{_HEAD.format("logits")}"""
_APPENDING = f"""{_EMBED} pe = Gather(places, position_ids) h = Add(e, pe) {_LAYER}
ds = Shape<start = 1>(input_ids) n4 = Concat<axis = 0>(ones, ds, one)
b = Cast<to = 9>(attention_mask) u = Unsqueeze(b, middle) z = Expand(u, n4)
a, {{1}}, {{2}} = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(q, k, v, z {{3}}) {_HEAD}"""
_WITH_PAST = ", past_key, past_value"
_PLAIN = _APPENDING.format("logits", "present_key", "present_value", _WITH_PAST)
_MERGED = f"""logits, present_key, present_value = If<
then_branch = later () => (l1, k1, v1) {{ {_APPENDING.format("l1", "k1", "v1", _WITH_PAST)} }},
else_branch = first () => (l2, k2, v2) {{ {_APPENDING.format("l2", "k2", "v2", "")} }}>(use_cache_branch)"""
# It counts positions from the length of its cache, so it cannot be padded.
_COUNTING = f"""p1 = Shape<start = 2, end = 3>(past_key) p2 = Shape<start = 1>(attention_mask)
p3 = Squeeze(p1) p4 = Squeeze(p2) p5 = Squeeze(one) position_ids = Range(p3, p4, p5) {_PLAIN}"""
# Beyond `limit` tokens it takes other positions, as Phi-3 does.
_SWITCHING = f"""length = Shape<start = 1>(attention_mask) far = Greater(length, limit)
chosen = If<then_branch = long () => (t1) {{ t1 = Neg(places) }},
else_branch = short () => (t2) {{ t2 = Identity(places) }}>(far)
{_PLAIN.replace("Gather(places", "Gather(chosen")}"""
_TOKENS = "int64[n, s] input_ids, int64[n, total] attention_mask"
_POSITIONS = f"{_TOKENS}, int64[n, s] position_ids"
KINDS = {
    "grouped": (f"{_TOKENS}, {_PAST.format('size')}", _GROUPED),
    "appending": (f"{_POSITIONS}, {_PAST.format(16)}", _PLAIN),
    "merged": (f"{_POSITIONS}, {_PAST.format(16)}, bool[1] use_cache_branch", _MERGED),
    "counting": (f"{_TOKENS}, {_PAST.format(16)}", _COUNTING),
    "switching": (f"{_POSITIONS}, {_PAST.format(16)}", _SWITCHING),
}


def decoder(folder, kind="grouped", *, config=(), **changed):
    """Write it with a config, and give the folder. It never chooses `END` by itself."""
    rng, (inputs, body) = np.random.default_rng(0), KINDS[kind]
    shapes = {"table": (VOCABULARY, 32), "places": (2048, 32), "head": (32, VOCABULARY)}
    shapes |= dict.fromkeys(["wq", "wk", "wv"], (32, 32))
    constants = {name: (rng.standard_normal(shape) / 2).astype(np.float32) for name, shape in shapes.items()}
    constants["head"][:, END] = 0
    angles = np.outer(np.arange(2048), 0.7 ** np.arange(8)).astype(np.float32)
    constants |= {
        "cosines": np.cos(angles),
        "sines": np.sin(angles),
        "one": [1],
        "ones": [1, 1],
        "middle": [1, 2],
        "limit": [50],
    }
    used = {name: value for name, value in (constants | changed).items() if name in body}
    folder.mkdir(exist_ok=True)
    model = models.parse(f"g ({inputs}) => ({_OUTPUTS}) {{ {body} }}", 23, ["com.microsoft"], **used)
    onnx.save(model, folder / "model.onnx")
    settings = {"eos_token_id": END, "head_dim": 16, "max_position_embeddings": 2048, **dict(config)}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def open_session(path, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return onnxruntime.InferenceSession(str(path), options)


def plain_loop(session, prompt, count, head_size=16, end=(), margins=None, **encoded):
    """Yields the likeliest tokens. `encoded` has the inputs that come from an encoder.

    `margins` gets, for each token, by how much its logit was ahead of the next.
    """
    specs = {spec.name: spec.shape for spec in session.get_inputs()}
    names = [spec.name for spec in session.get_outputs()]
    feed = encoded | {
        name: np.zeros((1, shape[1], 0, shape[3] if isinstance(shape[3], int) else head_size), np.float32)
        for name, shape in specs.items()
        if name.startswith("past")
    }
    new, seen = list(prompt), 0
    for _ in range(count):
        feed |= {
            "input_ids": np.array([new]),
            "attention_mask": np.ones((1, seen + len(new)), np.int64),
            "position_ids": np.arange(seen, seen + len(new))[None],
            "use_cache_branch": np.array([seen > 0]),
        }
        out = dict(zip(names, session.run(None, {name: feed[name] for name in specs}), strict=True))
        for name in specs:
            if name.startswith("past") and not (seen and ".encoder." in name):
                feed[name] = out[name.replace("past_key_values", "past").replace("past", "present")]
        if margins is not None:
            margins.append(np.ptp(np.sort(out["logits"][0, -1])[-2:]))
        new, seen = [int(out["logits"][0, -1].argmax())], seen + len(new)
        if new[0] in end:
            return
        yield new[0]


def greedy(folder, prompt, count):
    return list(plain_loop(open_session(folder / "model.onnx"), prompt, count))


async def drain(stream):
    return [token async for token in stream]
