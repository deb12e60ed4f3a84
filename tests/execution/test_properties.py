"""Random graphs, partitions and faults give the unpartitioned result, or the error that the rules name."""

import asyncio
import random

import numpy as np
import pytest

import aionn
from aionn import ResultCode
from aionn.testing import FakeDevice
from tests.execution.random_graphs import random_inputs, random_model
from tests.execution.support import OK, SMALL, assert_matches_ort, devices_of
from tests.support import attempts, models

NEVER_FALL_BACK = ["BAD_DATA", "CANCELLED"]
FALL_BACK = [code.name for code in ResultCode if code.name not in (OK, SMALL, *NEVER_FALL_BACK)]


def random_devices(rng, count):
    def supports(salt, share):
        return lambda node: random.Random(f"{salt} {node.outputs[0].name}").random() < share

    return [
        FakeDevice(
            f"npu{index}",
            supports=supports(rng.random(), rng.choice([0.2, 0.5, 0.9])),
            reports_shapes=rng.random() < 0.8,
            workers=rng.randint(1, 2),
        )
        for index in range(count)
    ]


def random_faults(rng, codes, chance, drawn):
    rng = random.Random(rng.random())

    def faults():
        while True:
            code = rng.choice(codes) if rng.random() < chance else None
            if code:
                drawn.append(code)
            yield code and ResultCode[code]

    return faults()


async def outcome(call):
    try:
        return await call
    except aionn.AionnError as error:
        return error


@pytest.mark.parametrize("seed", range(100))
async def test_a_random_plan_gives_the_whole_models_result_or_the_error_of_a_fault(seed):
    rng = random.Random(seed)
    graph, devices, fallback = random_model(rng), random_devices(rng, rng.randint(1, 3)), rng.random() < 0.7
    async with aionn.Engine(rest_seconds=1000) as engine:
        model = await engine.load(
            graph, devices=devices if fallback else [*devices, "cpu"], fallback=fallback
        )
        any_fault_so_far = False
        for codes, chance in [([], 0), (FALL_BACK, 0.3), ([*FALL_BACK, *NEVER_FALL_BACK * 3, SMALL], 0.2)]:
            drawn, inputs = [], random_inputs(rng)
            for device in devices:
                device.faults = random_faults(rng, codes, chance, drawn)
            result = await outcome(model.run(inputs, loop_timeout=100))
            fatal = {code for code in drawn if code in NEVER_FALL_BACK or (code != SMALL and not fallback)}
            if isinstance(result, aionn.AionnError):
                # A false "too small" fails a step only if it has no buffer that can grow.
                assert result.code.name in fatal | ({"OP_FAILED"} if SMALL in drawn else set()), result
            else:
                assert not fatal
                assert_matches_ort(result, graph, inputs, tolerance=0)
                if set(drawn) - {SMALL}:
                    assert result.report.fell_back
                elif not any_fault_so_far:
                    assert not result.report.fell_back
            any_fault_so_far |= bool(drawn)
            assert (engine.in_flight, sum(device.running for device in devices)) == (0, 0)


@pytest.mark.parametrize("seed", range(1000, 1015))
async def test_concurrent_calls_with_faults_and_cancellations_keep_their_own_answers(seed):
    rng = random.Random(seed)
    graph, devices = random_model(rng), random_devices(rng, 3)
    for device in devices:
        device.faults = random_faults(rng, FALL_BACK, 0.3, [])
        device.takes_empty_tensors = rng.random() < 0.5
    async with aionn.Engine(devices, rest_seconds=0.001) as engine:
        model = await engine.load(graph)
        samples = [random_inputs(rng) for _ in range(12)]
        calls = [asyncio.create_task(model.run(inputs, loop_timeout=100)) for inputs in samples]
        await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        cancelled = [call for call in calls[::3] if call.cancel()]
        await asyncio.wait(calls)
        assert engine.in_flight == 0
        for call, inputs in zip(calls, samples, strict=True):
            if call not in cancelled:
                assert_matches_ort(call.result(), graph, inputs, tolerance=0)


def by_the_rules(steps, faults, fallback, failures):
    """The attempts of one call of a chain, and its error. `failures` counts those in a row of each step."""
    made = []
    for step, device in enumerate(steps):
        if device != "cpu" and failures[step] < 3:
            code = next(faults[device], OK)
            made.append((step, device, code))
            if code == OK:
                failures[step] = 0
                continue
            if code == SMALL:
                return made, "OP_FAILED"
            if code in NEVER_FALL_BACK or not fallback:
                return made, code
            failures[step] += 1
        made.append((step if len(steps) > 1 else None, "cpu", OK))
    return made, None


@pytest.mark.parametrize("seed", range(60))
async def test_the_attempts_of_a_chain_are_exactly_those_of_the_rules(seed):
    rng = random.Random(seed)
    ops = {"a": "Add", "b": "Sub", "cpu": "Mul"}
    steps = [rng.choice("ab")]
    for _ in range(rng.randint(0, 5)):
        steps.append(rng.choice([device for device in ops if device != steps[-1]]))
    nodes = " ".join(f"v{index + 1} = {ops[device]}(v{index}, w)" for index, device in enumerate(steps))
    graph = models.parse(f"g (double[n] v0) => (double[n] v{len(steps)}) {{ {nodes} }}", w=3.0)
    pool = [OK] * rng.choice([3, 20]) + FALL_BACK + NEVER_FALL_BACK + [SMALL]
    faults = {name: rng.choices(pool, k=15) for name in "ab"}
    devices = [FakeDevice(n, supports={ops[n]}, faults=map(ResultCode, faults[n])) for n in "ab"]
    fallback, inputs = rng.random() < 0.8, {"v0": np.arange(4.0)}
    faults, failures = {name: iter(codes) for name, codes in faults.items()}, [0] * len(steps)
    async with aionn.Engine(devices, rest_seconds=1000) as engine:
        model = await engine.load(graph, fallback=fallback)
        assert devices_of(model) == steps
        for _ in range(6):
            made, code = by_the_rules(steps, faults, fallback, failures)
            result = await outcome(model.run(inputs))
            assert attempts(result.report) == made
            assert result.report.fell_back == any(
                device == "cpu" and steps[step or 0] != "cpu" for step, device, _ in made
            )
            if code is None:
                assert_matches_ort(result, graph, inputs, tolerance=0)
            else:
                assert result.code.name == code
