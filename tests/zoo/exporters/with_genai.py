"""onnxruntime-genai's model builder, which writes `GroupQueryAttention`."""

import tempfile

import tokenizers
import transformers
from onnxruntime_genai.models import builder

from tests.zoo.exporters.networks import transformer


def export(entry, path):
    with tempfile.TemporaryDirectory() as source:
        transformer(entry).save_pretrained(source)
        # The builder insists on a tokenizer to copy.
        words = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
        folder = str(path.parent)
        options = builder.parse_extra_options(None, source, folder, "fp32", "cpu", source, ["hf_token=false"])
        builder.create_model(None, source, folder, "fp32", "cpu", source, **options)
