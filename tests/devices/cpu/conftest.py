import pytest

from aionn.testing import FakeDevice


@pytest.fixture(params=["cpu", "isolated:cpu", "split"])
def devices(request):
    """Each way that a model reaches ONNX Runtime: whole, in a child, and in pieces."""
    if request.param == "split":
        return [FakeDevice("npu", supports=lambda node: node.op_type in ("Neg", "Abs")), "cpu"]
    return [request.param]
