"""ONNX's node conformance suite, on aionn and on each of its two host runtimes alone."""

import contextlib
import dataclasses
import os

import numpy as np
import pytest

from tests.conformance.cases import node_cases
from tests.conformance.remaining import REMAINING
from tests.conformance.runner import on_aionn, ort_alone, passed, reference_alone, run_cases
from tests.conformance.verdicts import Verdict, judge

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def results():
    return run_cases(on_aionn(), node_cases())


@pytest.fixture(scope="module")
def passed_on_ort():
    return passed(run_cases(ort_alone, node_cases()))


def case_named(name):
    return next(case for case in node_cases() if case.name == name)


def test_exactly_the_listed_cases_remain(results):
    assert len(results) > 2200
    remaining = {name: result for name, result in results.items() if result.verdict is not Verdict.PASS}
    unlisted = {name: result for name, result in remaining.items() if REMAINING.get(name) != result.verdict}
    assert unlisted == {}
    assert REMAINING.keys() - remaining.keys() == set(), "these pass now: take them off the list"


def test_it_passes_all_that_onnx_runtime_passes_and_more(results, passed_on_ort):
    assert len(passed_on_ort) > 1700
    assert passed_on_ort - passed(results) == set()
    assert len(passed(results)) > len(passed_on_ort)


def test_it_passes_nearly_all_that_either_runtime_passes(results, passed_on_ort):
    others = [case for case in node_cases() if case.name not in passed_on_ort]
    either = passed_on_ort | passed(run_cases(reference_alone, others, isolated=True))
    assert len(either) > len(passed_on_ort)
    assert len(either & passed(results)) >= 0.975 * len(either)


@pytest.mark.parametrize(
    ("spoil", "verdict"),
    [
        (lambda y: y, Verdict.PASS),
        (lambda y: y + np.float32(2e-7), Verdict.ROUNDING),
        (lambda y: y + np.float32(1e-4), Verdict.WRONG),
        (lambda y: y.astype(np.float64), Verdict.WRONG),
        (lambda y: y[None], Verdict.WRONG),
        (lambda y: y * np.float32("nan"), Verdict.WRONG),
        (lambda y: [y], Verdict.WRONG),
    ],
)
def test_the_comparison_is_strict(spoil, verdict):
    case = case_named("test_relu")
    assert judge(case, [spoil(case.expected[0])]) is verdict


@contextlib.contextmanager
def dies_on_relu(model):
    if model.graph.node[0].op_type == "Relu":
        os._exit(1)
    with ort_alone(model) as run:
        yield run


def test_an_isolated_run_goes_on_after_a_crash():
    unfed = dataclasses.replace(case_named("test_neg"), inputs={})
    found = run_cases(dies_on_relu, [case_named("test_relu"), case_named("test_abs"), unfed], isolated=True)
    assert [result.verdict for result in found.values()] == [Verdict.CRASH, Verdict.PASS, Verdict.ERROR]
