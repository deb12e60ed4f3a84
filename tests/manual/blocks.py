"""The Python blocks of a Markdown page.

A comment on the line before a block changes what is done with it:

    <!-- not run: REASON -->    it is only compiled
    <!-- pytest -->             it is a test file, which pytest must pass
"""

import ast
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

_FENCE = re.compile(
    r"^(?:[ ]*<!-- (?P<marker>[^\n]*) -->\n+)?"
    r"(?P<fence>[ ]*(?:`{3,}|~{3,}))[ ]*(?P<language>\w*)[^\n]*\n(?P<source>.*?)^(?P=fence)[ ]*$",
    re.MULTILINE | re.DOTALL,
)
_PYTHON = {"python", "python3", "py"}


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    source: str
    marker: str

    @property
    def is_excused(self):
        return self.marker.startswith("not run: ")

    @property
    def is_test_file(self):
        return self.marker == "pytest"

    def compile(self):
        # Padded, so that a traceback names the page's own line.
        padded = "\n" * (self.line - 1) + self.source
        return compile(padded, str(self.page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


def blocks_of(page):
    text = page.read_text("utf-8")
    return [
        Block(
            page,
            text.count("\n", 0, match.start("source")) + 1,
            textwrap.dedent(match["source"]),
            match["marker"] or "",
        )
        for match in _FENCE.finditer(text)
        if match["language"].lower() in _PYTHON
    ]
