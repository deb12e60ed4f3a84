"""Run conformance cases on aionn, or on one of its runtimes alone.

A runtime is a picklable function from a model to a context manager, which gives a function from
named inputs to a list of outputs.
"""

import contextlib
import copy
import functools
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import numpy as np

from aionn import backend
from aionn.devices.ort_runtime import QUIET, ort
from aionn.devices.ort_values import make_runner
from aionn.graph.specs import input_specs, output_specs
from tests.conformance.verdicts import Verdict, judge


class Result(NamedTuple):
    verdict: Verdict
    detail: str = ""


def on_aionn(**load_options):
    """For example `on_aionn(devices=["openvino"], fallback=True)`."""
    return functools.partial(_aionn, load_options)


@contextlib.contextmanager
def _aionn(load_options, model):
    with backend.prepare(model, **load_options) as prepared:
        yield lambda inputs: list(prepared.run(inputs))


@contextlib.contextmanager
def ort_alone(model):
    """With aionn's help only for the types that NumPy lacks, which bare `run` would fail on."""
    options = ort.SessionOptions()
    options.log_severity_level = QUIET
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    run = make_runner(session, input_specs(model), output_specs(model))
    yield lambda inputs: list(run(inputs, None).values())


@contextlib.contextmanager
def reference_alone(model):
    """Run this one isolated: it changes the process's locale."""
    from onnx.reference import ReferenceEvaluator

    def plain(value):
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value, object if value.dtype.kind == "U" else None)
        return value

    with warnings.catch_warnings(action="ignore"):
        evaluator = ReferenceEvaluator(model)
        yield lambda inputs: list(map(plain, evaluator.run(None, inputs)))


def run_case(runtime, case):
    failure = Verdict.REFUSED
    try:
        with runtime(case.model) as run:
            failure = Verdict.ERROR
            outputs = run(copy.deepcopy(case.inputs))
    except Exception as error:
        return Result(failure, f"{type(error).__name__}: {error}")
    return Result(judge(case, outputs))


def run_cases(runtime, cases, *, isolated=False):
    """The result of each case by name. `isolated` uses a child process, and a new one after a crash."""
    if not isolated:
        return {case.name: run_case(runtime, case) for case in cases}
    results = {}
    remaining = iter(cases)
    names = {case.name for case in cases}
    while len(results) < len(names):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            for case in remaining:
                try:
                    results[case.name] = child.submit(run_case, runtime, case).result()
                except BrokenProcessPool:
                    results[case.name] = Result(Verdict.CRASH)
                    break
    return results


def passed(results):
    return {name for name, result in results.items() if result.verdict is Verdict.PASS}
