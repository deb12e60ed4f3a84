"""Testing a program against a failing accelerator. Run it with `pytest examples/testing`."""

import anyio
import pytest
from scorer import MODEL, Scorer

from aionn import ResultCode
from aionn.testing import FakeDevice

pytestmark = pytest.mark.anyio


@pytest.fixture
def npu():
    return FakeDevice("npu", supports={"MatMul"})


@pytest.fixture
def aionn_devices(npu):
    return [npu]


async def test_the_accelerator_does_the_heavy_part(aionn_engine, npu):
    scorer = Scorer(await aionn_engine.load(MODEL))
    assert await scorer.score(3, 3) == 0.5
    assert [step.device for step in scorer.model.plan.steps] == ["npu", "cpu"]
    assert npu.runs == 1


async def test_a_fault_is_noticed_and_changes_no_score(aionn_engine, npu):
    scorer = Scorer(await aionn_engine.load(MODEL))
    npu.faults = [ResultCode.OUT_OF_MEMORY]
    assert await scorer.score(3, 3) == 0.5
    assert scorer.degraded
    assert await scorer.score(3, 3) == 0.5
    assert not scorer.degraded


async def test_a_stuck_accelerator_gives_no_score(aionn_engine, npu):
    scorer = Scorer(await aionn_engine.load(MODEL), budget=0.05)
    async with npu.hold():
        assert await scorer.score(3, 3) is None


async def test_a_caller_that_leaves_frees_the_accelerator(aionn_engine, npu):
    scorer = Scorer(await aionn_engine.load(MODEL))
    async with npu.hold():
        async with anyio.create_task_group() as callers:
            callers.start_soon(scorer.score, 3, 3)
            await npu.started()
            callers.cancel_scope.cancel()
        assert npu.running == 0
