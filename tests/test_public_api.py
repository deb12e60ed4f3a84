"""What has been released stays, and errors are what the manual says."""

import copy
import inspect
import pickle
from importlib.resources import files

import pytest

import aionn
from tests.support import models
from tests.support.gate import x

ERRORS = [
    (aionn.BadDataError("why"), "BAD_DATA", ValueError),
    (aionn.BadStateError("why"), "BAD_STATE", RuntimeError),
    (aionn.OpFailedError("why"), "OP_FAILED", RuntimeError),
    (aionn.OutputInsufficientSizeError("why", {"y": (3,)}), "OUTPUT_INSUFFICIENT_SIZE", ValueError),
    (aionn.OutOfMemoryError("why"), "OUT_OF_MEMORY", MemoryError),
    (aionn.UnmappableError("why"), "UNMAPPABLE", RuntimeError),
    (aionn.UnavailableDeviceError("why"), "UNAVAILABLE_DEVICE", RuntimeError),
    (aionn.DeadObjectError("why"), "DEAD_OBJECT", RuntimeError),
    (aionn.WorkCancelledError("why"), "CANCELLED", RuntimeError),
    (aionn.MissedDeadlineError("why"), "MISSED_DEADLINE_TRANSIENT", TimeoutError),
    (aionn.MissedDeadlineError("why", persistent=True), "MISSED_DEADLINE_PERSISTENT", TimeoutError),
    (aionn.ResourceExhaustedError("why"), "RESOURCE_EXHAUSTED_TRANSIENT", RuntimeError),
    (aionn.ResourceExhaustedError("why", persistent=True), "RESOURCE_EXHAUSTED_PERSISTENT", RuntimeError),
]
MEMBERS = {
    "AionnError": "code report",
    "Attempt": "step device code",
    "CompiledModel": "name inputs outputs plan run execution aclose __call__ __aenter__",
    "Device": "workers open supports prepare close",
    "DeviceInfo": "name available detail",
    "Engine": "threads load aclose __aenter__",
    "Execution": "compute",
    "Outputs": "report keys values items",
    "Plan": "steps",
    "Priority": "LOW MEDIUM HIGH",
    "Report": "attempts fell_back fenced batch_size inline queued_time driver_time device_time total_time",
    "ResultCode": " ".join(["NO_ERROR", *(code for _, code, _ in ERRORS)]),
    "Step": "device",
    "TensorSpec": "name dtype shape kind element key_dtype has_default required",
}
PARAMETERS = {
    aionn.load: "source devices fallback priority",
    aionn.download: "url progress",
    aionn.list_devices: "",
    aionn.Engine: "devices threads max_pending inline",
    aionn.Engine.load: "source devices fallback priority",
    aionn.CompiledModel.run: "inputs outputs timeout priority loop_timeout",
    aionn.CompiledModel.execution: "inputs outputs timeout priority loop_timeout",
}


def test_released_names_are_exported():
    errors = {type(error).__name__ for error, _, _ in ERRORS}
    assert {*MEMBERS, *errors, "load", "download", "list_devices"} <= set(aionn.__all__) <= set(dir(aionn))


@pytest.mark.parametrize("name", MEMBERS)
def test_released_members_stay(name):
    kind = getattr(aionn, name)
    assert set(MEMBERS[name].split()) <= {*dir(kind), *getattr(kind, "__dataclass_fields__", ())}


@pytest.mark.parametrize("function", PARAMETERS, ids=lambda function: function.__qualname__)
def test_released_parameters_stay(function):
    assert set(PARAMETERS[function].split()) <= set(inspect.signature(function).parameters)


def test_the_package_is_typed():
    assert files("aionn").joinpath("py.typed").is_file()


@pytest.mark.parametrize(("error", "code", "builtin"), ERRORS, ids=[code for _, code, _ in ERRORS])
def test_each_error_has_its_code_and_builtin_also_after_pickling(error, code, builtin):
    for same in (error, pickle.loads(pickle.dumps(error)), copy.copy(error)):
        assert type(same) is type(error)
        assert isinstance(same, aionn.AionnError)
        assert isinstance(same, builtin)
        assert (str(same), same.code, same.report) == ("why", aionn.ResultCode[code], None)
        assert getattr(same, "persistent", False) == code.endswith("PERSISTENT")
        assert vars(same) == vars(error)


async def test_a_failed_call_pickles_with_its_report(engine):
    model = await engine.load(models.counter())
    with pytest.raises(aionn.MissedDeadlineError) as caught:
        await model.run(models.ENDLESS, timeout=0.02)
    restored = pickle.loads(pickle.dumps(caught.value))
    assert (str(restored), restored.code) == (str(caught.value), caught.value.code)
    assert restored.report == caught.value.report is not None


async def test_outputs_pickle_from_a_worker_and_from_the_loop(engine):
    model = await engine.load(models.double())
    for _ in range(20):
        outputs = await model.run(x(1, 2))
        restored = pickle.loads(pickle.dumps(outputs))
        assert (restored["y"].tolist(), restored.report) == ([2, 4], outputs.report)
