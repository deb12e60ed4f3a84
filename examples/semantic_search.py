"""Find the help articles that are closest in meaning to a question, with MiniLM.

python examples/semantic_search.py "my card was charged twice"
"""

import argparse
import asyncio
import sys
from pathlib import Path

import numpy as np
from tokenizers import CompiledTokenizer, Tokenizer

import aionn

HUB_FOLDER = "hf://Xenova/all-MiniLM-L6-v2"
ARTICLES = [
    "Reset a forgotten password from the sign-in page.",
    "Duplicate payments are refunded within five working days.",
    "Track a parcel with the number in your dispatch email.",
    "Send back clothes that do not fit within thirty days.",
    "Change the delivery address before the order leaves the warehouse.",
    "Close your account and erase your personal data.",
    "Download invoices for your tax records.",
    "Stop receiving our newsletter and other marketing emails.",
    "Gift vouchers stay valid for two years.",
    "Report an item that arrived broken, with a photo of the damage.",
]


async def locate(folder: str, name: str) -> Path:
    return await aionn.download(f"{folder}/{name}") if folder.startswith("hf://") else Path(folder, name)


async def embed(model: aionn.CompiledModel, tokenizer: CompiledTokenizer, text: str) -> np.ndarray:
    """The mean of the text's token vectors, scaled to length 1."""
    tokens = tokenizer.encode(text, padding=None)
    outputs = await model(
        input_ids=[tokens.ids], attention_mask=[tokens.attention_mask], token_type_ids=[tokens.type_ids]
    )
    vector = outputs["last_hidden_state"][0].mean(axis=0)
    return vector / np.linalg.norm(vector)


async def search(query: str, folder: str) -> list[tuple[float, str]]:
    """Every article with its similarity to `query`, best first."""
    model = await aionn.load(await locate(folder, "onnx/model.onnx"))
    vocabulary = await locate(folder, "tokenizer.json")
    tokenizer = await asyncio.to_thread(lambda: Tokenizer.from_str(vocabulary.read_text("utf-8")).compile())

    # One call a text, all at once: the engine spreads them over the cores.
    question, *articles = await asyncio.gather(
        *(embed(model, tokenizer, text) for text in [query, *ARTICLES])
    )
    return sorted(zip((np.stack(articles) @ question).tolist(), ARTICLES, strict=True), reverse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Search a few help articles by meaning.")
    parser.add_argument("query", nargs="*", default=["I can't log in"])
    parser.add_argument(
        "--model",
        default=HUB_FOLDER,
        metavar="FOLDER",
        help="holds onnx/model.onnx and tokenizer.json (default: %(default)s, a 90 MB download)",
    )
    arguments = parser.parse_args()
    query = " ".join(arguments.query)
    print(f"Searching for {query!r} with {arguments.model}", file=sys.stderr)
    try:
        ranked = asyncio.run(search(query, arguments.model))
    except (aionn.AionnError, OSError) as error:
        sys.exit(f"error: {error}")
    for similarity, article in ranked[:3]:
        print(f"{similarity:5.2f}  {article}")


if __name__ == "__main__":
    main()
