"""Stream an answer from SmolLM2-135M-Instruct. docs/generation.md has the command that exports it.

python examples/chat.py smollm2 "Why is the sky blue?"
"""

import argparse
import asyncio
import sys
from pathlib import Path

from tokenizers import Tokenizer

import aionn


async def main(folder: Path, question: str, precision: str | None) -> None:
    lm = await aionn.load_generator(folder, precision=precision)
    tokenizer = await asyncio.to_thread(lambda: Tokenizer.from_file(str(folder / "tokenizer.json")).compile())
    prompt = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids
    stream, tokens, shown = lm.generate(list(prompt), max_tokens=200), [], 0
    async for token in stream:
        tokens.append(token)
        # A character may take several tokens.
        text = tokenizer.decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")
        print(text[shown:], end="", flush=True)
        shown = len(text)
    print(f"\n[{stream.report.tokens} tokens, {stream.report.tokens_per_second or 0:.0f} a second]")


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
