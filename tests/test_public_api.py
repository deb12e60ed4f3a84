"""What has been released stays, and errors are what the manual says."""

import copy
import importlib
import inspect
import pickle
from importlib.resources import files

import pytest

import aionn
from aionn.testing import FakeDevice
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
    "Batching": "max_size pad verify axes",
    "BatchingStatus": "enabled padding reason",
    "Burst": "run __call__ __aenter__",
    "CompiledModel": "name inputs outputs plan batching run execution map burst warm_up measured stats "
    "aclose __call__ __aenter__",
    "Device": "workers speed description version handoff_seconds bytes_per_second needs_buffers remote "
    "keeps_temporaries takes_empty_tensors open supports prepare prepare_and_save restore allocate close",
    "DeviceInfo": "name available detail",
    "Engine": "threads in_flight load allocate register_op stats trace aclose __aenter__",
    "Event": "wait set fail done cancel fileno from_fd __await__",
    "Execution": "compute start_compute start_compute_with_dependencies",
    "Latency": "p50 p95 p99",
    "Measurement": "devices steps seconds chosen note",
    "Memory": "shared from_file array device initialized dtype shape nbytes close",
    "Outputs": "report keys values items",
    "PlacedNode": "name op_type reason",
    "Plan": "steps temporaries dropped simple to_dict to_svg",
    "Priority": "LOW MEDIUM HIGH",
    "Report": "attempts fell_back fenced batch_size inline transfers "
    "queued_time driver_time device_time total_time",
    "ResultCode": " ".join(["NO_ERROR", *(code for _, code, _ in ERRORS)]),
    "Stats": "models devices",
    "Step": "device kind nodes inputs outputs after bodies left_on_cpu",
    "Temporary": "name spec producer readers dynamic",
    "TensorSpec": "name dtype shape kind element key_dtype has_default required",
    "Usage": "queued running completed errors refusals fallbacks preemptions batch_sizes total_time latency",
}
FUNCTIONS = {"load", "download", "list_devices", "allocate", "copy", "register_op", "stats"}
MODULES = {
    "aionn.devices": "Device DeviceTensor Graph Program RunContext "
    "IsolatedDevice OpenVinoDevice ProviderDevice",
    "aionn.testing": "DriverConformance FakeDevice",
}
PARAMETERS = {
    aionn.load: "source devices fallback batch priority cache_dir samples",
    aionn.allocate: "roles shape",
    aionn.copy: "src dst",
    aionn.register_op: "op_type function domain",
    aionn.download: "url progress",
    aionn.list_devices: "",
    aionn.Engine: "devices threads max_pending inline memory_limit rest_seconds",
    aionn.Engine.load: "source devices fallback batch priority cache_dir samples",
    aionn.Engine.allocate: "roles shape",
    aionn.Engine.register_op: "op_type function domain",
    aionn.CompiledModel.run: "inputs outputs timeout priority loop_timeout",
    aionn.CompiledModel.execution: "inputs outputs timeout priority loop_timeout",
    aionn.CompiledModel.map: "items concurrency timeout priority loop_timeout return_errors",
    aionn.CompiledModel.warm_up: "inputs",
    aionn.Burst.run: "inputs outputs timeout priority loop_timeout",
    aionn.Execution.start_compute_with_dependencies: "events timeout_after_fence",
    aionn.Memory.shared: "nbytes",
    aionn.Memory.from_file: "path writable",
    aionn.Memory.array: "dtype shape offset",
    FakeDevice: "name supports faults delay",
}


def test_released_names_are_exported():
    errors = {type(error).__name__ for error, _, _ in ERRORS}
    assert {*MEMBERS, *errors, *FUNCTIONS} <= set(aionn.__all__) <= set(dir(aionn))


@pytest.mark.parametrize("name", MODULES)
def test_released_names_of_other_modules_are_exported(name):
    module = importlib.import_module(name)
    for member in MODULES[name].split():
        assert member in module.__all__
        assert getattr(module, member).__name__ == member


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
