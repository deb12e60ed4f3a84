import pytest


@pytest.fixture
def load(engine):
    return lambda model, fallback=False: engine.load(model, devices=["openvino"], fallback=fallback)
