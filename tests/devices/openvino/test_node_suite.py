"""ONNX's node suite with OpenVINO and fallback, in child processes because it can corrupt the heap."""

import asyncio
import contextlib
import dataclasses
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest
from onnx_ir.traversal import RecursiveGraphIterator

import aionn
from aionn.devices import OpenVinoDevice
from aionn.graph import analyse, read_graph
from tests.conformance.cases import node_cases
from tests.conformance.remaining import REMAINING
from tests.conformance.verdicts import Verdict, judge

_CHILDREN = 2
# The GeGLU cases take the Gelu of numbers well below 0, where 1 + erf leaves only the last bits of erf.
# Those depend on the instruction set: AVX-512 is off by 5e-7, and the cases themselves allow only 1e-7.
_GEGLU_ATOL = 2e-6


def has_a_claimed_node(case):
    with contextlib.closing(read_graph(case.model)) as graph:
        nodes = RecursiveGraphIterator(analyse(graph).nodes)
        return any(map(OpenVinoDevice().supports, nodes))


def verdict_on(case, outputs):
    if case.name.startswith("test_geglu"):
        case = dataclasses.replace(case, atol=_GEGLU_ATOL)
    return judge(case, outputs)


def outcomes_of(cases):
    """For each case with a claimed node: its verdict, and whether OpenVINO had a part in the answer."""

    async def outcome(engine, case):
        try:
            model = await engine.load(case.model, devices=["openvino"], fallback=True)
            outputs = await model.run(case.inputs)
        except aionn.AionnError as error:
            return str(error), False
        await model.aclose()
        codes = {attempt.code.name for attempt in outputs.report.attempts if attempt.device == "openvino"}
        return verdict_on(case, list(outputs.values())), "NO_ERROR" in codes

    async def run_all():
        async with aionn.Engine(threads=1) as engine:
            return {case.name: await outcome(engine, case) for case in cases if has_a_claimed_node(case)}

    return asyncio.run(run_all())


@pytest.mark.parametrize(
    ("name", "error", "passes"),
    [
        ("test_geglu_expanded", 5e-7, True),
        ("test_geglu_expanded", 5e-6, False),
        ("test_geglu_float16_expanded", 5e-7, True),
        ("test_geglu_float16_expanded", 5e-6, False),
        ("test_relu", 5e-7, False),
    ],
)
def test_only_the_rounding_of_a_geglu_is_let_pass(name, error, passes):
    case = next(case for case in node_cases() if case.name == name)
    outputs = [case.expected[0] + error]
    assert judge(case, outputs) is not Verdict.PASS
    assert (verdict_on(case, outputs) is Verdict.PASS) is passes


@pytest.mark.timeout(900)
def test_every_case_that_passes_without_it_passes_with_it():
    shares = [node_cases()[start::_CHILDREN] for start in range(_CHILDREN)]
    with ProcessPoolExecutor(_CHILDREN, multiprocessing.get_context("spawn")) as children:
        outcomes = {
            name: found for share in children.map(outcomes_of, shares) for name, found in share.items()
        }
    worse = {
        name: verdict
        for name, (verdict, _) in outcomes.items()
        if verdict not in (Verdict.PASS, REMAINING.get(name))
    }
    assert worse == {}
    assert Counter(outcomes.values())[Verdict.PASS, True] > 600
