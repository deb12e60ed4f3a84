"""Find the help articles that are closest in meaning to a question, with MiniLM.

python examples/semantic_search.py "my card was charged twice"
"""

import argparse
import asyncio
import sys

import aionn
from aionn.text import Embedder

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


async def search(query: str, folder: str) -> list[tuple[float, str]]:
    """Every article with its similarity to `query`, best first."""
    async with await Embedder.load(folder, truncate=True) as embedder:
        vectors = await embedder.embed([query, *ARTICLES])
    return sorted(zip((vectors[1:] @ vectors[0]).tolist(), ARTICLES, strict=True), reverse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Search a few help articles by meaning.")
    parser.add_argument("query", nargs="*", default=["I can't log in"])
    parser.add_argument(
        "--model",
        default=HUB_FOLDER,
        metavar="FOLDER",
        help="an embedding model (default: %(default)s, a 90 MB download)",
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
