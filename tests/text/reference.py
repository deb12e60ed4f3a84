"""Write what sentence-transformers and transformers give into a folder. It runs in their environment."""

import json
import sys
from pathlib import Path

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoTokenizer

from tests.text import cases


def variant(folder, pooling, include_prompt, has_dense):
    layers = [modules.Transformer(cases.MINILM), modules.Pooling(384, pooling, include_prompt=include_prompt)]
    layers += [modules.Dense(384, 32), modules.Normalize()] if has_dense else []
    model = SentenceTransformer(modules=layers, prompts=cases.PROMPTS, default_prompt_name="query")
    model.max_seq_length, model.truncate_dim = 100, 16 if has_dense else None
    model.save(str(folder), create_model_card=False)
    (folder / "model.safetensors").unlink()
    return model.encode(cases.TEXTS).tolist()


def main(folder):
    torch.manual_seed(0)
    results = {
        repo: SentenceTransformer(repo).encode(cases.TEXTS, batch_size=2).tolist() for repo in cases.EMBEDDERS
    }
    results |= {name: variant(folder / name, *settings) for name, settings in cases.VARIANTS.items()}
    reranker, tokenizer = CrossEncoder(cases.RERANKER), AutoTokenizer.from_pretrained(cases.CHAT)
    results["scores"] = [
        reranker.predict([(query, text) for text in cases.TEXTS]).tolist() for query in cases.QUERIES
    ]
    results["prompts"] = [
        tokenizer.apply_chat_template(
            cases.CONVERSATIONS, chat_template=template, add_generation_prompt=True, return_dict=False
        )
        for template in cases.TEMPLATES
    ]
    (folder / "results.json").write_text(json.dumps(results))


main(Path(sys.argv[1]))
