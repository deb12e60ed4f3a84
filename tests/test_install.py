"""Installing the package outside the checkout, and the scripts that set a checkout up."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser
import pytest

ROOT = Path(__file__).parents[1]


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pip(command, *arguments):
    # The dependencies and the build back end are in this environment already, so nothing is fetched.
    output_of(
        sys.executable, "-m", "pip", command, "--no-deps", "--no-index", "--no-build-isolation", *arguments
    )


def built_wheel(folder):
    pip("wheel", "--wheel-dir", folder, ROOT)
    (wheel,) = folder.glob("aionn-*-py3-none-any.whl")
    return wheel


def git_url(folder):
    """A repository of the working tree, which need not be committed or even be a clone."""
    if not shutil.which("git"):
        pytest.skip("needs the git program")
    shutil.copytree(ROOT / "aionn", folder / "aionn")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", "pytest_aionn.py"):
        shutil.copy(ROOT / name, folder)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        output_of("git", *settings, *command, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_the_installed_command_runs_a_model(source, tmp_path):
    site = tmp_path / "site"
    pip("install", "--target", site, source(tmp_path / "source"))
    assert (site / "aionn" / "py.typed").exists()
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} - {"__pycache__"} == {
        "aionn",
        "bin",
        "pytest_aionn.py",
    }

    graph = '<ir_version: 10, opset_import: ["": 21]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", [1.0, -2.0])
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    imported = output_of(sys.executable, "-c", "import aionn; print(aionn.__file__)", **outside)
    assert Path(imported.strip()).is_relative_to(site)
    printed = output_of(
        shutil.which("aionn", path=site / "bin"), "run", "m.onnx", "x=x.npy", "--json", **outside
    )
    assert json.loads(printed)["outputs"]["y"]["value"] == [-1, 2]


def test_try_installs_once_for_each_extra_and_each_pyproject(tmp_path, monkeypatch):
    shutil.copy(ROOT / "try.py", tmp_path)
    (tmp_path / "pyproject.toml").write_text("# first")
    install = runpy.run_path(str(tmp_path / "try.py"))["install"]
    (tmp_path / ".venv").mkdir()
    requirements = []
    pip_status = 0

    def fake_pip(command, **options):
        requirements.append(command[-1])
        return pip_status

    monkeypatch.setitem(install.__globals__, "succeeds", lambda *command: True)
    monkeypatch.setattr(subprocess, "call", fake_pip)
    for extra in ("examples", "examples", "test", "examples"):
        install([extra])
    assert requirements == [".[examples]", ".[test]"]

    (tmp_path / "pyproject.toml").write_text("# second")
    pip_status = 1
    with pytest.raises(SystemExit, match="pip could not install"):
        install(["test"])
    pip_status = 0
    install(["test"])
    assert requirements[2:] == [".[test]", ".[test]"]


def test_try_refuses_an_old_python(monkeypatch):
    main = runpy.run_path(str(ROOT / "try.py"))["main"]
    monkeypatch.setitem(main.__globals__, "sys", SimpleNamespace(**vars(sys) | {"version_info": (3, 10, 0)}))
    with pytest.raises(SystemExit, match=r"needs Python 3\.11"):
        main("search")


def test_ci_allows_only_skips_that_need_a_gpu(tmp_path):
    skip_module = "import pytest\npytest.skip({!r}, allow_module_level=True)"
    skip_test = "import pytest\n@pytest.mark.skip(reason={!r})\ndef test_it(): pass"
    for folder, reason in [("allowed", "needs a GPU with CUDA"), ("refused", "needs a teapot")]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "test_module.py").write_text(skip_module.format(reason))
        (tmp_path / folder / "test_function.py").write_text(skip_test.format(reason))
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        output_of(
            sys.executable, "-m", "pytest", f"--junitxml={folder}.xml", folder, cwd=tmp_path, env=environment
        )

    check = runpy.run_path(str(ROOT / ".ci" / "check_skips.py"))["main"]
    check(tmp_path / "allowed.xml")
    with pytest.raises(SystemExit) as refusal:
        check(tmp_path / "refused.xml")
    assert str(refusal.value).count("needs a teapot") == 2
