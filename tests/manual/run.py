"""Run a page's Python blocks in order, in the current folder: `python tests/manual/run.py PAGE`."""

import asyncio
import inspect
import subprocess
import sys
from pathlib import Path

from blocks import blocks_of


def run_as_test_file(block):
    path = Path(f"test_line_{block.line}.py")
    path.write_text(block.source, "utf-8")
    subprocess.run([sys.executable, "-m", "pytest", "--quiet", path], check=True)


def run_page(page):
    namespace = {"__name__": "__main__"}
    # The loop runs only during a block that awaits, so another may call asyncio.run itself.
    with asyncio.Runner() as runner:
        for block in blocks_of(page):
            code = block.compile()
            if block.is_test_file:
                run_as_test_file(block)
            elif not block.is_excused and inspect.iscoroutine(awaiting := eval(code, namespace)):
                runner.run(awaiting)


if __name__ == "__main__":
    # As for a script in the reader's own folder.
    sys.path[0] = str(Path.cwd())
    run_page(Path(sys.argv[1]).resolve())
