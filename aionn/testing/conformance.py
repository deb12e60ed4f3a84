"""`DriverConformance`: the tests that every driver must pass."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from aionn.concurrency.signals import Signal
from aionn.devices import registry
from aionn.devices.contract import Device, Program, RunContext
from aionn.engine import Engine
from aionn.graph import read_graph
from aionn.testing.cases import CASES, CONV, ELEMENTWISE, GATHER, LOOP, MATMUL, Case
from aionn.testing.compare import arrays_in, expect, expect_same, is_numeric
from aionn.testing.threads import result_within, run_apart, start_apart
from aionn.types.codes import ResultCode
from aionn.types.errors import AionnError, OutputInsufficientSizeError

_THREADS = 2
_CONCURRENT_RUNS = 20
# The engine does these itself for a device that does not claim them.
_OPTIONAL_OPS = ("If", "Loop", "Scan")


class DriverConformance:
    """Subclass it as `TestSomething` and write `make_device`; pytest collects the rest.

    The tests are synchronous and run their own event loops, so they suit any async plugin or none.

    Attributes:
        tolerance: The relative and absolute error allowed in float32 results.
        timeout: The seconds after which a call into the driver counts as hung.
    """

    tolerance = 1e-4
    timeout = 60.0

    def make_device(self) -> Device | str:
        """A new device that has not been opened, or the name of one."""
        raise NotImplementedError(f"{type(self).__name__} must define make_device()")

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if "conformance_case" in metafunc.fixturenames:
            metafunc.parametrize("conformance_case", CASES, ids=[case.name for case in CASES])

    def test_describes_itself(self) -> None:
        with self._opened() as device:
            name = getattr(device, "name", None)
            expect(isinstance(name, str) and name, f"`name` must be a string, not {name!r}")
            expect(isinstance(device.workers, int) and device.workers >= 1, "`workers` must be at least 1")
            expect((device.speed is None or device.speed > 0), "`speed` must be above zero")
            expect(device.bytes_per_second > 0, "`bytes_per_second` must be above zero")
            expect(device.handoff_seconds >= 0, "`handoff_seconds` must not be negative")

    def test_computes_what_it_claims_and_the_rest_is_refused(self, conformance_case: Case) -> None:
        case = conformance_case
        with self._opened() as device:
            unclaimed = _unclaimed(device, case)
            runs = _runs_for(device, case)
            if not unclaimed:
                with self._prepared(device, case) as program:
                    self._check_runs(device, program, runs)
        required = [op_type for op_type in unclaimed if op_type not in _OPTIONAL_OPS]
        run_apart(lambda: self._check_in_engine(case, runs, required), self.timeout, "the engine's call")

    def test_runs_on_all_its_workers_at_once(self) -> None:
        with self._opened() as device, self._prepared(device, case := _claimed_case(device)) as program:
            runs = _runs_for(device, case)
            together = threading.Barrier(device.workers)

            def work(offset: int) -> None:
                together.wait()
                for turn in range(_CONCURRENT_RUNS):
                    inputs, wanted = runs[(offset + turn) % len(runs)]
                    results = _run(program, inputs, _buffers(device, wanted))
                    expect_same(results, wanted, self.tolerance, "the outputs of a concurrent run")

            for worker in [start_apart(functools.partial(work, n)) for n in range(device.workers)]:
                result_within(worker, self.timeout, "a concurrent run")

    def test_programs_are_independent(self) -> None:
        with self._opened() as device, self._prepared(device, case := _claimed_case(device)) as program:
            with self._prepared(device, _claimed_case(device, last=True)):
                self._check_runs(device, program, _runs_for(device, case))
            self._check_runs(device, program, _runs_for(device, case))

    def test_keeps_to_the_buffers(self) -> None:
        """A device that asks for buffers must fill them; the caller's own must work with any device."""
        with self._opened() as device, self._prepared(device, case := _claimed_case(device)) as program:
            inputs, wanted = case.runs()[0]
            answer = wanted["y"]
            if device.needs_buffers:
                roomy = np.full(answer.size + 3, 77, answer.dtype)
                results = self._call(lambda: _run(program, inputs, {"y": roomy}))
                expect_same(results, wanted, self.tolerance, "the outputs")
                expect_same(roomy[:-3], answer.ravel(), self.tolerance, "the start of a larger buffer")
                expect((roomy[-3:] == 77).all(), "it wrote past the end of its output")
                error = self._failure(lambda: _run(program, inputs, {"y": np.empty(1, answer.dtype)}))
                if not isinstance(error, OutputInsufficientSizeError):
                    raise AssertionError(f"a small buffer must raise OutputInsufficientSizeError: {error!r}")
                expect(error.shapes.get("y") in (None, answer.shape), f"it reported {error.shapes}")

        async def into_callers_buffer() -> None:
            async with Engine(threads=_THREADS) as engine:
                model = await engine.load(case.model(), devices=[self.make_device()])
                buffer = np.zeros(answer.shape, answer.dtype)
                await model.run(inputs, {"y": buffer})
                expect_same(buffer, answer, self.tolerance, "the caller's buffer")

        run_apart(into_callers_buffer, self.timeout, "the engine's call")

    def test_a_cancellation_stops_a_claimed_loop(self) -> None:
        with self._opened() as device:
            if _unclaimed(device, LOOP):
                return  # The engine interprets its loops, and stops them between iterations.
            with self._prepared(device, LOOP) as program:
                inputs, wanted = LOOP.runs()[0]
                endless = inputs | {"n": np.array(2**62, np.int64)}
                for head_start in (0, 0.1):
                    stopped: Signal[None] = Signal()
                    run = start_apart(
                        functools.partial(_run, program, endless, _buffers(device, wanted), stopped)
                    )
                    time.sleep(head_start)
                    stopped.settle()
                    with contextlib.suppress(TimeoutError):
                        run.exception(self.timeout)
                    expect(run.done(), "it claims Loop, but a cancellation does not stop one")
                    expect(run.exception(), "a cancelled Loop must raise, and not give a partial result")
                self._check_runs(device, program, LOOP.runs())

    def test_bad_data_is_an_error_and_the_next_run_works(self) -> None:
        with self._opened() as device:
            case, bad = GATHER, {"i": np.array([0, 4, 1], np.int64)}
            if _unclaimed(device, case):
                text = "(float[n] a, float[m] b) => (float[k] y) { y = Add(a, b) }"
                case = Case("Add", text, np.add, [(np.ones(3, np.float32), np.ones(3, np.float32))])
                bad = {"a": np.ones(3, np.float32), "b": np.ones(2, np.float32)}
            if _unclaimed(device, case):
                return  # The engine checks all that can be wrong with the other models' inputs.
            with self._prepared(device, case) as program:
                error = self._failure(lambda: _run(program, bad, _buffers(device, case.runs()[0][1])))
                expect(error, f"{case.name} gave an answer for inputs that have none: {bad}")
                self._check_runs(device, program, case.runs())

    def test_device_memory_if_it_has_any(self) -> None:
        with self._opened() as device, contextlib.ExitStack() as freeing:
            case = _claimed_case(device)
            inputs, wanted = case.runs()[0]

            def allocate(like: Any) -> Any:
                if (tensor := device.allocate(like.dtype, like.shape)) is not None:
                    freeing.callback(tensor.close)
                return tensor

            if (output := allocate(wanted["y"])) is None:
                return
            resident = {name: allocate(value) for name, value in inputs.items()}
            for name, tensor in resident.items():
                tensor.write(scratch := inputs[name].copy())
                scratch.fill(0)
                expect(tensor.shape == scratch.shape, "`write` must set `shape`")
                expect_same(tensor.read(), inputs[name], 0, "device memory after its source changed")
                tensor.read().fill(0)
                expect_same(tensor.read(), inputs[name], 0, "device memory after a copy of it changed")
            with self._prepared(device, case) as program:
                results = self._call(lambda: _run(program, resident, {"y": output}))
            expect(results.get("y") is output, "a run must return the device memory that it was given")
            (twin := allocate(wanted["y"])).copy_from(output)
            expect_same(output.read(), wanted["y"], self.tolerance, "an output in device memory")
            expect_same(twin.read(), output.read(), 0, "a copy of device memory")
            expect_same({n: t.read() for n, t in resident.items()}, inputs, 0, "the inputs after a run")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Device]:
        made = self.make_device()
        device = registry.make_device(made, _THREADS) if isinstance(made, str) else made
        expect(isinstance(device, Device), f"make_device() must give an aionn.Device or a name: {made!r}")
        self._call(device.open)
        try:
            yield device
        finally:
            self._call(device.close)

    @contextlib.contextmanager
    def _prepared(self, device: Device, case: Case) -> Iterator[Program]:
        with contextlib.closing(read_graph(case.model())) as graph:
            program = self._call(lambda: device.prepare(graph))
            yield program
            # Not after a failure: a run that hangs may still be using it.
            self._call(program.close)

    def _call(self, function: Callable[[], Any]) -> Any:
        """Each call has a thread of its own, as a driver must not count on any one thread."""
        return result_within(start_apart(function), self.timeout, "a call into the driver")

    def _failure(self, function: Callable[[], Any]) -> Exception | None:
        def caught() -> Exception | None:
            try:
                function()
            except Exception as error:
                return error
            return None

        failure: Exception | None = self._call(caught)
        return failure

    def _check_runs(self, device: Device, program: Program, runs: list[tuple[Any, Any]]) -> None:
        given = []
        for inputs, wanted in runs:
            lent = copy.deepcopy(inputs)
            results = self._call(functools.partial(_run, program, lent, _buffers(device, wanted)))
            expect_same(lent, inputs, 0, "the inputs after a run")
            expect_same(results, wanted, self.tolerance, "the outputs")
            given.append((results, wanted))
        for results, wanted in given:
            expect_same(results, wanted, self.tolerance, "the outputs of an earlier run")

    async def _check_in_engine(self, case: Case, runs: list[tuple[Any, Any]], unclaimed: list[str]) -> None:
        async with Engine(threads=_THREADS) as engine:
            try:
                model = await engine.load(case.model(), devices=[self.make_device()])
            except AionnError as error:
                if error.code is not ResultCode.BAD_DATA or not any(op in str(error) for op in unclaimed):
                    raise
                return
            expect(not unclaimed, f"the model loaded, so `supports` gives two answers for {unclaimed}")
            for inputs, wanted in runs:
                expect_same(await model.run(inputs), wanted, self.tolerance, "the outputs in an engine")


def _unclaimed(device: Device, case: Case) -> list[str]:
    # Imported late: they bring SymPy, which a suite that only wants `FakeDevice` may never need.
    from onnx_ir.traversal import RecursiveGraphIterator

    from aionn.graph import analyse

    with contextlib.closing(read_graph(case.model())) as graph:
        nodes = RecursiveGraphIterator(analyse(graph).nodes)  # type: ignore[arg-type]
        return [node.op_type for node in nodes if not device.supports(node)]


def _claimed_case(device: Device, *, last: bool = False) -> Case:
    cases = [*ELEMENTWISE, MATMUL, CONV]
    claimed = [case for case in cases if not _unclaimed(device, case)]
    expect(claimed, f"the suite needs a device that claims one of {[case.name for case in cases]} in float32")
    return claimed[-1 if last else 0]


def _runs_for(device: Device, case: Case) -> list[tuple[Any, Any]]:
    return [run for run in case.runs() if device.takes_empty_tensors or all(a.size for a in arrays_in(run))]


def _buffers(device: Device, wanted: Mapping[str, Any]) -> dict[str, Any]:
    if not device.needs_buffers:
        return {}
    return {name: np.zeros(value.size, value.dtype) for name, value in wanted.items() if is_numeric(value)}


def _run(
    program: Program,
    inputs: Mapping[str, Any],
    buffers: Mapping[str, Any],
    stopped: Signal[None] | None = None,
) -> Mapping[str, Any]:
    context = RunContext(stopped or Signal(), _THREADS, buffers)
    try:
        return program.run(inputs, context)
    finally:
        context._finish()
