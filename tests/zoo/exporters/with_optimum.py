"""What `optimum-cli export onnx` runs."""

from optimum.exporters.onnx import onnx_export_from_model

from tests.zoo.exporters.networks import transformer

TASKS = {
    ("text", "tokens"): "feature-extraction",
    ("text", "classifier"): "text-classification",
    ("text", "logits, cache"): "text-generation-with-past",
    ("text", "translation"): "text2text-generation-with-past",
    ("vision", "classifier"): "image-classification",
}


def export(entry, path):
    onnx_export_from_model(
        transformer(entry), path.parent, task=TASKS[entry.kind, entry.head], do_validation=False
    )
