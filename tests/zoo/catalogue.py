"""The zoo's models, and what each should do. It is plain data, because the exporters import it too."""

from dataclasses import dataclass

# Each is an exporter and an opset. At opset 23 the dynamo exporter writes attention as one op.
SCRIPT, DYNAMO, DYNAMO_23 = "TorchScript 17", "dynamo 20", "dynamo 23"
OPTIMUM, GENAI, SKL2ONNX, ONNXMLTOOLS = "Optimum", "onnxruntime-genai", "skl2onnx", "onnxmltools"
SILERO_5, SILERO_6 = "silero-vad 5", "silero-vad 6"
BOTH = (SCRIPT, DYNAMO)
ALL = (*BOTH, DYNAMO_23)
OPTIMUM_CLI, BUILDER, BUILDER_4 = "optimum-cli", "genai builder fp32", "genai builder int4"
OPTIMUM_SCORES = "optimum-cli, scores"
_BUILDER = "python -m onnxruntime_genai.models.builder -m {repo} -o {folder} -p TYPE -e cpu"
COMMANDS = {
    OPTIMUM_CLI: "optimum-cli export onnx --model {repo} {folder}",
    OPTIMUM_SCORES: "optimum-cli export onnx --task text-classification --model {repo} {folder}",
    BUILDER: f"{_BUILDER.replace('TYPE', 'fp32')} --extra_options hf_token=false",
    BUILDER_4: f"{_BUILDER.replace('TYPE', 'int4')} --extra_options hf_token=false",
}


@dataclass(frozen=True)
class Entry:
    """One ONNX file.

    Attributes:
        kind: "text", "vision", "audio" or "table". It decides the inputs.
        architecture: A `model_type` of transformers, a hub repo, or a name that the exporter's script knows.
        head: What the model returns.
        batches: Whether it takes several rows, and they are independent.
        pads: Whether it has a mask that hides padding.
    """

    kind: str
    architecture: str
    head: str
    exporter: str
    batches: bool = True
    pads: bool = False

    @property
    def name(self):
        words = f"{self.architecture.rpartition('/')[2]} {self.head} {self.exporter}"
        return "-".join(words.lower().replace(",", "").split())


def _text(architecture, head, exporters, pads=True, batches=True):
    return [Entry("text", architecture, head, exporter, batches, pads) for exporter in exporters]


def _others(kind, architecture, head, exporters):
    return [Entry(kind, architecture, head, exporter) for exporter in exporters]


# Real weights, for the benchmarks.
MINILM = Entry("text", "sentence-transformers/all-MiniLM-L6-v2", "tokens", DYNAMO, pads=True)
MINILM_12 = Entry("text", "sentence-transformers/all-MiniLM-L12-v2", "tokens", DYNAMO, pads=True)
RESNET_50 = Entry("vision", "microsoft/resnet-50", "classifier", DYNAMO)
# Real weights, for the tests of lower precision.
E5_SMALL = Entry("text", "intfloat/e5-small-v2", "tokens", DYNAMO, pads=True)
SENTIMENT = Entry("text", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classifier", DYNAMO)
# For generation.
SMOL, SMOL_4, SMOL_OPTIMUM = (
    Entry("text", "HuggingFaceTB/SmolLM2-135M-Instruct", "logits, cache", exporter)
    for exporter in (BUILDER, BUILDER_4, OPTIMUM_CLI)
)
GPT2 = Entry("text", "gpt2", "logits, cache", OPTIMUM)
T5 = Entry("text", "t5", "translation", OPTIMUM)
# Whole folders, with their tokenizers, for `aionn.text`.
E5_FOLDER = Entry("text", "intfloat/e5-small-v2", "folder", OPTIMUM_CLI)
MPNET_FOLDER = Entry("text", "sentence-transformers/all-mpnet-base-v2", "folder", OPTIMUM_CLI)
MARCO_FOLDER = Entry("text", "cross-encoder/ms-marco-MiniLM-L6-v2", "folder", OPTIMUM_SCORES)
# The tests need these too, but the table does not show them.
UNLISTED = [E5_SMALL, SENTIMENT, SMOL, SMOL_4, SMOL_OPTIMUM, GPT2, T5, E5_FOLDER, MPNET_FOLDER, MARCO_FOLDER]

ENTRIES = [
    MINILM,
    *_text("bert", "tokens, mean", ALL),
    *_text("bert", "tokens", [OPTIMUM]),
    *_text("bert", "classifier", ALL),
    *_text("distilbert", "classifier", [*ALL, OPTIMUM]),
    *_text("roberta", "tokens, mean", ALL),
    *_text("roberta", "tokens", [OPTIMUM]),
    *_text("xlm-roberta", "token classifier", BOTH),
    *_text("albert", "tokens, mean", BOTH),
    *_text("electra", "token classifier", BOTH),
    *_text("mpnet", "tokens, mean", BOTH),
    *_text("mpnet", "tokens", [OPTIMUM]),
    *_text("deberta-v2", "classifier", [*BOTH, OPTIMUM]),
    *_text("t5", "tokens, mean", [SCRIPT]),
    *_text("roformer", "tokens, mean", BOTH),
    *_text("modernbert", "tokens, mean", BOTH),
    *_text("gpt2", "tokens, mean", BOTH),
    *_text("gpt2", "classifier", BOTH),
    *_text("llama", "tokens, mean", ALL),
    *_text("llama", "tokens, given positions", [DYNAMO_23]),
    *_text("modernbert", "tokens, given positions", [DYNAMO_23]),
    *_text("qwen3", "last unmasked token", BOTH),
    *_text("llama", "logits, cache", [OPTIMUM]),
    *_text("qwen2", "logits, cache", [GENAI]),
    # These have a mask, and let padding through all the same.
    *_text("bert", "unmasked mean", BOTH, pads=False),
    *_text("llama", "last token", BOTH, pads=False),
    *_text("convbert", "tokens, mean", BOTH, pads=False),
    # This one mixes its rows.
    *_text("bert", "similarities", BOTH, pads=False, batches=False),
    *_others("vision", "resnet", "classifier", BOTH),
    *_others("vision", "mobilenet_v2", "classifier", BOTH),
    *_others("vision", "convnext", "classifier", BOTH),
    *_others("vision", "vit", "classifier", [*ALL, OPTIMUM]),
    *_others("vision", "swin", "classifier", BOTH),
    *_others("vision", "segformer", "segmentation", BOTH),
    *_others("audio", "whisper", "encoder", ALL),
    *_others("audio", "wav2vec2", "letters", BOTH),
    *_others("audio", "lstm", "frames, state", BOTH),
    *_others("audio", "gru", "frames, state", BOTH),
    *_others("audio", "silero", "speech, state", [SILERO_5, SILERO_6]),
    *_others("table", "logistic regression", "classifier", [SKL2ONNX]),
    *_others("table", "random forest", "classifier", [SKL2ONNX]),
    *_others("table", "column transformer", "classifier", [SKL2ONNX]),
    *_others("table", "lightgbm", "classifier", [ONNXMLTOOLS]),
    *_others("table", "lightgbm", "regressor", [ONNXMLTOOLS]),
    *_others("table", "xgboost", "classifier", [ONNXMLTOOLS]),
    *_others("table", "xgboost", "regressor", [ONNXMLTOOLS]),
]
BY_NAME = {entry.name: entry for entry in [*ENTRIES, *UNLISTED, MINILM_12, RESNET_50]}
