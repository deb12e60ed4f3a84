"""ONNX's node suite with OpenVINO and fallback, in child processes because it can corrupt the heap."""

import asyncio
import contextlib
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


def has_a_claimed_node(case):
    with contextlib.closing(read_graph(case.model)) as graph:
        nodes = RecursiveGraphIterator(analyse(graph).nodes)
        return any(map(OpenVinoDevice().supports, nodes))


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
        return judge(case, list(outputs.values())), "NO_ERROR" in codes

    async def run_all():
        async with aionn.Engine(threads=1) as engine:
            return {case.name: await outcome(engine, case) for case in cases if has_a_claimed_node(case)}

    return asyncio.run(run_all())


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
