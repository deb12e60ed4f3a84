"""The manual's code runs, and its reference lists the public API."""

import importlib
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import aionn
from tests.manual.blocks import blocks_of
from tests.zoo import catalogue, store

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
PUBLIC_MODULES = ["aionn", "aionn.backend", "aionn.devices", "aionn.serve", "aionn.testing", "aionn.text"]
MOST_BLOCKS_NOT_RUN = 5
SILERO = next(entry for entry in catalogue.ENTRIES if entry.exporter == catalogue.SILERO_6)
# What the manual tells its reader to export or fetch.
EXPORTS = {"smollm2": catalogue.SMOL, "marco": catalogue.MARCO_FOLDER, "silero_vad.onnx": SILERO}


def run(page, folder):
    command = [sys.executable, ROOT / "tests/manual/run.py", page]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # One page imports ONNX Runtime before aionn has turned its telemetry off.
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    return subprocess.run(command, cwd=folder, env=environment, text=True, timeout=240, **options)


def run_text(text, folder):
    (folder / "page.md").write_text(text, "utf-8")
    return run(folder / "page.md", folder)


def fenced(source, marker=None):
    return (f"<!-- {marker} -->\n" if marker else "") + f"```python\n{source}\n```\n\n"


@pytest.fixture(scope="module")
def example_models(tmp_path_factory):
    """The files that the manual tells its reader to make."""
    folder = tmp_path_factory.mktemp("models")
    (block,) = [block for block in blocks_of(DOCS / "getting-started.md") if "onnx.save" in block.source]
    subprocess.run([sys.executable, "-c", block.source], cwd=folder, check=True)
    return folder


def programs():
    """A page is one program, but each recipe must run by itself."""
    for page in PAGES:
        if page.name == "recipes.md":
            for section in page.read_text("utf-8").split("\n## ")[1:]:
                yield pytest.param(section, id=section.partition("\n")[0])
        elif blocks_of(page):
            yield pytest.param(page.read_text("utf-8"), id=page.name)


@pytest.mark.parametrize("text", list(programs()))
def test_the_code_of_a_page_runs(text, example_models, tmp_path):
    shutil.copytree(example_models, tmp_path, dirs_exist_ok=True)
    for name, entry in EXPORTS.items():
        if f'"{name}"' in text:
            path = store.exported(entry)
            (tmp_path / name).symlink_to(path if name.endswith(".onnx") else path.parent)
    result = run_text(text, tmp_path)
    assert result.returncode == 0, result.stdout
    assert not re.search(r"Traceback|never awaited|failure\.unawaited", result.stdout), result.stdout


@pytest.mark.parametrize(
    ("page", "entry", "folder"),
    [
        ("generation.md", catalogue.SMOL, "smollm2"),
        ("generation.md", catalogue.SMOL_OPTIMUM, "smollm2"),
        ("text.md", catalogue.E5_FOLDER, "e5"),
        ("text.md", catalogue.MARCO_FOLDER, "marco"),
    ],
)
def test_the_export_commands_are_those_that_the_zoo_runs(page, entry, folder):
    command = catalogue.COMMANDS[entry.exporter].format(repo=entry.architecture, folder=folder)
    assert command in (DOCS / page).read_text("utf-8")


def test_few_blocks_are_not_run():
    excused = [f"{page.name}:{block.line}" for page in PAGES for block in blocks_of(page) if block.is_excused]
    assert len(excused) <= MOST_BLOCKS_NOT_RUN, excused


def test_blocks_share_their_names_and_their_loop(tmp_path):
    page = (
        fenced("import asyncio\nawait asyncio.sleep(0)\ntask = asyncio.create_task(asyncio.sleep(0.01, 7))")
        + fenced("print(asyncio.run(asyncio.sleep(0, 6)))")
        + fenced("print('never')", "not run: needs a GPU")
        + "```text\nprint('nor this')\n```\n\n"
        + "1. In a list:\n\n    ```python\n    print(await task)\n    ```\n"
    )
    assert run_text(page, tmp_path).stdout.split() == ["6", "7"]


@pytest.mark.parametrize(
    ("page", "symptom"),
    [
        (fenced("x = 1") + fenced("assert x == 2"), 'page.md", line 6'),
        (fenced("import asyncio\nawait asyncio.sleep(0)\n1 / 0"), "ZeroDivisionError"),
        (fenced("def broken(:", "not run: needs a GPU"), "SyntaxError"),
        (fenced("1 / 0", "not run:"), "ZeroDivisionError"),
        (fenced("def test_it():\n    assert False", "pytest"), "1 failed"),
    ],
    ids=["assertion", "after an await", "only compiled", "no reason", "test file"],
)
def test_a_wrong_block_fails(page, symptom, tmp_path):
    result = run_text(page, tmp_path)
    assert result.returncode != 0
    assert symptom in result.stdout


def public_names():
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def test_the_reference_lists_exactly_the_public_names():
    # A second name for the same thing has a plain heading.
    listed = re.findall(r"^(?::::|###) (\S+)$", (DOCS / "api.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(name for name, _ in public_names())


def test_every_public_name_and_member_has_a_docstring():
    def lacks_one(thing):
        # A dataclass without one is given its signature.
        return not thing.__doc__ or thing.__doc__.startswith(f"{thing.__name__}(")

    missing = [name for name, thing in public_names() if lacks_one(thing)]
    missing += [
        f"{name}.{member}"
        for name, kind in public_names()
        if inspect.isclass(kind)
        for member, value in vars(kind).items()
        if not member.startswith(("_", "test_", "pytest_"))
        and (inspect.isroutine(value) or isinstance(value, property))
        and not inspect.getdoc(getattr(kind, member))
    ]
    assert not missing


def test_the_manual_names_every_result_code_and_report_field():
    errors, running = ((DOCS / name).read_text("utf-8") for name in ("errors.md", "running.md"))
    assert [code.name for code in aionn.ResultCode if f"`{code.name}`" not in errors] == []
    assert [field for field in aionn.Report.__dataclass_fields__ if f"`{field}`" not in running] == []
