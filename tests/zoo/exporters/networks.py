"""PyTorch modules with tiny random weights, and inputs to trace them with."""

import torch
import transformers

TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
# Larger weights than usual, so that a leak through attention is far above rounding.
TEXT = {**TINY, "vocab_size": 200, "initializer_range": 0.2}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
SETTINGS = {
    "albert": {**TEXT, "embedding_size": 16},
    "convbert": {**TEXT, "embedding_size": 32},
    "deberta-v2": {
        **TEXT,
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": ["p2c", "c2p"],
        "position_biased_input": False,
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
        "pooler_hidden_size": 32,
    },
    "distilbert": {"vocab_size": 200, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
    "gpt2": {"vocab_size": 200, "n_embd": 32, "n_layer": 2, "n_head": 4, "pad_token_id": 199},
    "llama": DECODER,
    "modernbert": {**TEXT, "local_attention": 8, "pad_token_id": 0},
    "qwen2": {**DECODER, "hidden_size": 64, "head_dim": 16, "bos_token_id": 1, "eos_token_id": 2},
    "qwen3": DECODER,
    "t5": {"vocab_size": 200, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4},
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
    "mobilenet_v2": {"depth_multiplier": 0.25, "image_size": 32, "initializer_range": 0.3},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "segformer": {"hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4, "num_attention_heads": [1, 1, 2, 2]},
    "swin": {
        "image_size": 32,
        "patch_size": 2,
        "embed_dim": 8,
        "depths": [2, 2],
        "num_heads": [2, 2],
        "window_size": 4,
    },
    "vit": {**TINY, "image_size": 32, "patch_size": 8},
    "wav2vec2": {
        **TINY,
        "conv_dim": [8, 8],
        "conv_stride": [5, 2],
        "conv_kernel": [10, 3],
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 2,
    },
    "whisper": {
        "d_model": 32,
        "encoder_layers": 2,
        "decoder_layers": 1,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 48,
        "decoder_ffn_dim": 48,
        "num_mel_bins": 8,
        "max_source_positions": 20,
    },
}
CLASSES = {
    ("text", "classifier"): "AutoModelForSequenceClassification",
    ("text", "token classifier"): "AutoModelForTokenClassification",
    ("text", "logits, cache"): "AutoModelForCausalLM",
    ("text", "translation"): "AutoModelForSeq2SeqLM",
    ("vision", "classifier"): "AutoModelForImageClassification",
    ("vision", "segmentation"): "AutoModelForSemanticSegmentation",
    ("audio", "letters"): "AutoModelForCTC",
}


def transformer(entry):
    torch.manual_seed(0)
    name = "AutoModelForTextEncoding" if entry.architecture == "t5" else "AutoModel"
    auto = getattr(transformers, CLASSES.get((entry.kind, entry.head), name))
    if "/" in entry.architecture:
        return auto.from_pretrained(entry.architecture).eval()
    config = transformers.AutoConfig.for_model(entry.architecture, **SETTINGS.get(entry.architecture, TEXT))
    config.use_cache = entry.head in ("logits, cache", "translation")
    if config.use_cache and entry.architecture in ("gpt2", "t5"):
        # With small or tied random weights, a model only ever repeats its last token.
        config.update({"tie_word_embeddings": False, "initializer_range": 0.2, "decoder_start_token_id": 0})
    return auto.from_config(config).eval()


def _mean(tokens, mask):
    weights = mask.unsqueeze(-1).to(tokens.dtype)
    return torch.nn.functional.normalize((tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9), dim=1)


# From a model's first result and the mask to the outputs.
HEADS = {
    "tokens": lambda x, mask: {"last_hidden_state": x},
    "tokens, given positions": lambda x, mask: {"last_hidden_state": x},
    "tokens, mean": lambda x, mask: {"last_hidden_state": x, "sentence_embedding": _mean(x, mask)},
    "unmasked mean": lambda x, mask: {"sentence_embedding": x.mean(1)},
    "last token": lambda x, mask: {"sentence_embedding": x[:, -1]},
    "last unmasked token": lambda x, mask: {
        "sentence_embedding": x[torch.arange(x.shape[0]), mask.sum(1) - 1]
    },
    "similarities": lambda x, mask: {"scores": _mean(x, mask) @ _mean(x, mask).T},
}


class Headed(torch.nn.Module):
    def __init__(self, body, head, names):
        super().__init__()
        self.body, self.head, self.names = body, head, names

    def named_outputs(self, *inputs):
        given = dict(zip(self.names, inputs, strict=True))
        first = self.body(**given)[0]
        return HEADS[self.head](first, given["attention_mask"]) if self.head in HEADS else {"output": first}

    def forward(self, *inputs):
        return tuple(self.named_outputs(*inputs).values())


class Recurrent(torch.nn.Module):
    """A streaming model: the caller passes the state back in, with the rows on its second axis."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.out = layer(8, 16, num_layers=2, batch_first=True), torch.nn.Linear(16, 3)

    def named_outputs(self, frames, *state):
        hidden, after = self.layer(frames, state if len(state) > 1 else state[0])
        after = after if len(state) > 1 else [after]
        return {"scores": self.out(hidden), **dict(zip(["hn", "cn"], after, strict=False))}

    def forward(self, *inputs):
        return tuple(self.named_outputs(*inputs).values())


def network(entry):
    """A module, its inputs by name, and for each input the names of the axes that vary."""
    if entry.architecture in ("lstm", "gru"):
        torch.manual_seed(0)
        states = ["h0", "c0"] if entry.architecture == "lstm" else ["h0"]
        inputs = {"frames": torch.randn(3, 5, 8), **{name: torch.randn(2, 3, 16) for name in states}}
        axes = {"frames": {0: "batch"}, **{name: {1: "batch"} for name in states}}
        return Recurrent(getattr(torch.nn, entry.architecture.upper())).eval(), inputs, axes
    body, varying = transformer(entry), {0: "batch"}
    if entry.kind == "text":
        ids = torch.randint(2, 100, (3, 7))
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        inputs["attention_mask"][0, 5:] = 0
        if getattr(body.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = torch.zeros_like(ids)
        if entry.head == "tokens, given positions":
            inputs["position_ids"] = torch.arange(7).repeat(3, 1)
        varying[1] = "sequence"
    elif entry.kind == "vision":
        inputs = {"pixel_values": torch.randn(3, 3, 32, 32)}
    elif entry.architecture == "whisper":
        body, inputs = body.encoder, {"input_features": torch.randn(3, 8, 40)}
    else:
        inputs, varying[1] = {"input_values": torch.randn(3, 400)}, "samples"
    return Headed(body, entry.head, list(inputs)).eval(), inputs, dict.fromkeys(inputs, varying)
