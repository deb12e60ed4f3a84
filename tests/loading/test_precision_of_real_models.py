"""Lower precision on real weights and real sentences, with the defaults."""

import numpy as np
import pytest

import aionn
from tests.support import models
from tests.support.sentences import answers, as_calls, cosines
from tests.zoo import store
from tests.zoo.catalogue import E5_SMALL, MINILM, SENTIMENT

pytestmark = pytest.mark.usefixtures("any_speed")


async def original_and_lowered(engine, entry, precision):
    path = store.exported(entry)
    original = await engine.load(path, batch=True)
    calls = await as_calls(original)
    return calls, await answers(original, calls), await engine.load(path, precision=precision, batch=True)


@pytest.mark.parametrize("entry", [MINILM, E5_SMALL], ids=["minilm", "e5-small"])
async def test_embeddings_in_int8(engine, entry):
    calls, expected, model = await original_and_lowered(engine, entry, "int8")
    assert model.precision.kind == "int8"
    padded = await answers(model, calls)
    close = cosines(padded, expected)
    assert close.min() >= 0.99
    assert close.mean() >= 0.997

    assert model.batching == aionn.BatchingStatus(enabled=True, padding=True)
    assert max(model.stats().batch_sizes) > 4
    alone = np.concatenate([await answers(model, [call]) for call in calls[:60]])
    assert cosines(padded[:60], alone).min() > 0.9995

    if entry is MINILM:
        hub = await engine.load(models.QUANTIZED_MINILM, batch=True)
        theirs = cosines(await answers(hub, calls), expected)
        assert close.min() > theirs.min()
        assert close.mean() > theirs.mean()
        assert "precision='int8'" in hub.batching.reason


async def test_labels_in_int8(engine):
    calls, expected, model = await original_and_lowered(engine, SENTIMENT, "int8")
    assert model.precision.kind == "int8"
    assert np.mean((await answers(model, calls)).argmax(1) == expected.argmax(1)) >= 0.99


async def test_bf16_is_used_exactly_where_the_cpu_has_it(engine):
    from aionn.devices.openvino.runtime import runtime

    has_it = "BF16" in runtime.module().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    calls, expected, model = await original_and_lowered(engine, MINILM, "bf16")
    assert model.precision.kind == ("bf16" if has_it else None), model.precision
    assert cosines(await answers(model, calls), expected).min() >= 0.9999
