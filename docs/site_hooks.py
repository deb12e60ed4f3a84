"""MkDocs hooks: source files that pages link to become pages, and no page may load from another host."""

import logging
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
LINK_TO_SOURCE = re.compile(r"\]\(\.\./([^)#]+?)/?\)")
OUTSIDE_RESOURCE = re.compile(r"""<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)=["']((?:\w+:)?//[^"']*)""")

log = logging.getLogger("mkdocs.hooks")


def listing(target):
    sources = sorted(target.glob("*.py")) if target.is_dir() else [target]
    blocks = [f'````python title="{path.name}"\n{path.read_text("utf-8")}````' for path in sources]
    return "\n\n".join([f"# `{target.relative_to(ROOT).as_posix()}`", *blocks])


def on_files(files, config):
    pages = files.documentation_pages()
    for name in sorted({name for page in pages for name in LINK_TO_SOURCE.findall(page.content_string)}):
        # A link to a missing one is left for MkDocs to report.
        if (ROOT / name).exists():
            files.append(File.generated(config, f"source/{name}.md", content=listing(ROOT / name)))
    return files


def on_page_markdown(markdown, **_):
    return LINK_TO_SOURCE.sub(r"](source/\1.md)", markdown)


def on_post_page(output, page, **_):
    for address in OUTSIDE_RESOURCE.findall(output):
        log.warning("%s loads %s from another host", page.file.src_uri, address)
