"""Runs the tests in `inside/` against a real cluster in a network namespace, and reports each of them."""

import inspect
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.devices.ray.inside import calls, failures, sessions
from tests.devices.ray.namespace import NoNamespace, run_sealed

# The last one takes a node away.
MODULES = [calls, sessions, failures]
pytestmark = pytest.mark.timeout(900)


def names_in(module):
    classes = [member for name, member in vars(module).items() if name.startswith("Test")]
    members = [member for holder in (module, *classes) for member in inspect.getmembers(holder)]
    return [name for name, _ in members if name.startswith("test_")]


@pytest.fixture(scope="module")
def inner_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inside")
    report = folder / "report.xml"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--junitxml={report}"]
    command += [f"--basetemp={folder / 'tmp'}", *(module.__file__ for module in MODULES)]
    with (folder / "output").open("w+") as output:
        try:
            ended = run_sealed(command, timeout=840, stdout=output, stderr=subprocess.STDOUT)
        except NoNamespace as refusal:
            pytest.skip(str(refusal))
        output.seek(0)
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
        return ended.returncode, output.read(), cases


@pytest.mark.parametrize("name", [name for module in MODULES for name in names_in(module)])
def test_inside(inner_run, name):
    _, output, cases = inner_run
    own = [case for case in cases if case.get("name").partition("[")[0] == name]
    assert own, f"it did not run:\n{output}"
    faults = [
        f"{case.get('name')}: {child.tag}: {child.get('message')}\n{child.text}"
        for case in own
        for child in case
        if child.tag in ("failure", "error", "skipped")
    ]
    if faults:
        pytest.fail("\n\n".join(faults), pytrace=False)


def test_the_inner_run_ends_well(inner_run):
    status, output, cases = inner_run
    assert (status, bool(cases)) == (0, True), output
