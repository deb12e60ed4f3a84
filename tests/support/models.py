"""Small models made on the spot, and the addresses of two real ones."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
QUANTIZED_MINILM = MINILM.replace("model.onnx", "model_quantized.onnx")
PIPER = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def parse(graph, opset=21, domains=(), **weights):
    """A model from ONNX's text syntax, with arrays as its initializers."""
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{graph}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items()
    )
    return model


def double():
    return parse("g (float[n] x) => (float[n] y) { y = Add(x, x) }")


def mlp(layers=2, width=32):
    rng = np.random.default_rng(0)
    weights, lines, value = {}, [], "x"
    for layer in range(layers):
        weights[f"w{layer}"] = (rng.standard_normal((width, width)) / width**0.5).astype(np.float32)
        weights[f"b{layer}"] = rng.standard_normal(width).astype(np.float32)
        result = "y" if layer == layers - 1 else f"h{layer}"
        lines.append(f"z{layer} = Gemm({value}, w{layer}, b{layer})  {result} = Relu(z{layer})")
        value = result
    header = f"mlp (float[batch, {width}] x) => (float[batch, {width}] y)"
    return parse(f"{header} {{ {' '.join(lines)} }}", **weights)


def counter():
    """Counts to `n` in a Loop, so a huge `n` makes it endless."""
    return parse("""
        g (int64 n) => (float total) {
            zero = Constant<value = float {0}>()
            go = Constant<value = bool {1}>()
            total = Loop(n, go, zero) <body = b (int64 i, bool c, float s) => (bool d, float t) {
                one = Constant<value = float {1}>()
                d = Identity(c)
                t = Add(s, one)
            }>
        }""")


ENDLESS = {"n": np.array(2**62)}


def tokens(rows, length, seed=0):
    ids = np.random.default_rng(seed).integers(1000, 20000, (rows, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def phonemes(length=30, seed=0):
    """Piper's inputs, with the noise scales at zero so that its output is repeatable."""
    return {
        "input": np.random.default_rng(seed).integers(1, 100, (1, length)),
        "input_lengths": np.array([length]),
        "scales": np.array([0, 1, 0], np.float32),
    }


def bare_run(model, inputs):
    """ONNX Runtime's own answer, by output name."""
    import onnxruntime

    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    return dict(
        zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True)
    )
