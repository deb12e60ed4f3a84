"""Stream an answer from SmolLM2-135M-Instruct. docs/generation.md has the command that exports it.

python examples/chat.py smollm2 "Why is the sky blue?"
"""

import argparse
import asyncio
import sys
from pathlib import Path

import aionn
from aionn.text import Chat


async def main(folder: Path, question: str, precision: str | None) -> None:
    async with await Chat.load(folder, precision=precision) as chat:
        stream = chat.stream(question, max_tokens=200)
        async for text in stream:
            print(text, end="", flush=True)
    print(f"\n[{stream.tokens} tokens, {stream.report.tokens_per_second or 0:.0f} a second]")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Ask a small language model.")
    parser.add_argument("folder", type=Path, help="the exported model")
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--precision", choices=["int8"])
    arguments = parser.parse_args()
    try:
        asyncio.run(main(arguments.folder, arguments.question, arguments.precision))
    except aionn.AionnError as error:
        sys.exit(f"error: {error}")
