"""Sentences of the kinds that people embed and classify, written for these tests."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import aionn

SENTENCES = Path(__file__).with_suffix(".txt").read_text("utf-8").splitlines()


async def as_calls(model):
    """Each sentence as a call, in the vocabulary that MiniLM, e5-small and DistilBERT share."""
    path = await aionn.download("hf://intfloat/e5-small-v2/tokenizer.json")
    tokenizer, calls = Tokenizer.from_file(str(path)).compile(), []
    for sentence in SENTENCES:
        ids = np.array([list(tokenizer.encode(sentence).ids)], np.int64)
        call = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        calls.append({name: call[name] for name in model.inputs})
    return calls


async def answers(model, calls):
    """A row for each call: the mean of its tokens' vectors, or a classifier's scores."""
    results = [next(iter(out.values()))[0] async for out in model.map(calls)]
    return np.array([result.mean(0) if result.ndim > 1 else result for result in results])


def cosines(given, expected):
    return (given * expected).sum(1) / np.linalg.norm(given, axis=1) / np.linalg.norm(expected, axis=1)
