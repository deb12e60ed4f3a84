"""What cutting a model into steps costs: at each call, in planning, and on the loop while it loads."""

import asyncio
from functools import partial
from time import perf_counter

import numpy as np
import onnx_ir

import aionn
from aionn import graph as graphs
from aionn.devices.cpu import CpuDevice
from aionn.planning import Candidate, partition
from tests.benchmarks.fences import race
from tests.benchmarks.harness import Figure, longest_stall, main, medians
from tests.benchmarks.peers import TO_THREAD, session
from tests.support import models

TINY = {"x": np.ones(32, np.float32)}


class Part(aionn.Device):
    """ONNX Runtime as another's driver, with all the checks that this brings, for some nodes only."""

    def __init__(self, name, threads, takes):
        self.name = name
        self.workers = threads
        self._takes = takes
        self._real = CpuDevice(threads)

    def supports(self, node):
        return self._takes(node)

    def prepare(self, graph):
        return self._real.prepare(graph)


def is_neg(node):
    return node.op_type == "Neg"


def chain(nodes, run=1):
    """`Neg` and `Abs` take turns, `run` nodes at a time."""
    values = ["x", *(f"v{at}" for at in range(1, nodes)), "y"]
    lines = (f"{values[at + 1]} = {'Abs' if at // run % 2 else 'Neg'}({values[at]})" for at in range(nodes))
    return models.parse(f"g (float[n] x) => (float[n] y) {{ {' '.join(lines)} }}").SerializeToString()


def quarters(path, threads):
    """Two devices that take turns at the quarters of a model's nodes."""
    names = [node.name for node in onnx_ir.load(path).graph]
    odd = {name for at, name in enumerate(names) if 4 * at // len(names) % 2}
    return [
        Part("first", threads, lambda node: node.name not in odd),
        Part("second", threads, lambda node: node.name in odd),
    ]


async def steps(quick):
    few, many = 2, 22
    async with aionn.Engine() as engine:
        calls = {TO_THREAD: partial(asyncio.to_thread, session(chain(1), 1).run, None, TINY)}
        for count in (few, many):
            model = await engine.load(chain(count), devices=[Part("neg", 1, is_neg)], fallback=True)
            assert len(model.plan.steps) == count
            calls[count] = partial(model.run, TINY)
        times = await race(calls, quick, 0.1, 15)
    further = (times[many] - times[few]) / (many - few)
    work = "Each further step of one node, on another device"
    yield Figure(work, "µs", further, f"one {TO_THREAD} call", times[TO_THREAD], at_most=1)


async def cut(quick):
    path = await aionn.download(models.MINILM)
    async with aionn.Engine() as engine:
        whole = await engine.load(path)
        pieces = await engine.load(path, devices=quarters(path, engine.threads))
        assert len(pieces.plan.steps) == 4
        for length in (16, 128):
            inputs = models.tokens(1, length)
            calls = {"cut": partial(pieces.run, inputs), "whole": partial(whole.run, inputs)}
            np.testing.assert_allclose(*[(await c())["last_hidden_state"] for c in calls.values()], atol=1e-4)
            times = await race(calls, quick, 0.3, 15)
            work = f"MiniLM, 1 x {length} tokens, in 4 steps on two devices"
            yield Figure(work, "ms", times["cut"], "the whole model", times["whole"], at_most=1.3)


async def planning(quick):
    candidates = [
        Candidate("cpu", lambda _: True, 1, 0, np.inf, 0),
        Candidate("neg", is_neg, 2, 0, np.inf, 0),
    ]

    async def plan(source):
        graph = graphs.read_graph(source)
        began = perf_counter()
        partition(graphs.analyse(graph), candidates)
        return perf_counter() - began

    plans = {nodes: partial(plan, chain(nodes, run=10)) for nodes in (1_000, 10_000)}
    times = await medians(plans, 1 if quick else 5)
    work = "Planning 10,000 nodes into 1,000 steps"
    yield Figure(work, "ms", times[10_000], "1,000 nodes", times[1_000], at_most=15)


async def stall(quick):
    path = await aionn.download(models.MINILM)
    async with aionn.Engine() as engine:
        devices = quarters(path, engine.threads)

        async def load():
            await (await engine.load(path, devices=devices)).aclose()

        works = {"aionn": load, "peer": partial(asyncio.to_thread, onnx_ir.load, path)}
        stalls = {name: lambda work=work: longest_stall(work()) for name, work in works.items()}
        times = await medians(stalls, 1 if quick else 7)
    work = "The loop's longest stall while MiniLM loads in 4 steps"
    yield Figure(work, "ms", times["aionn"], "`onnx_ir.load` in a thread", times["peer"], at_most=1)


if __name__ == "__main__":
    main(__doc__, [steps, cut, planning, stall])
