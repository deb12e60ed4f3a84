"""Random sequences of allocate, copy, execute, fail and close, against a small model of the rules."""

import asyncio
from dataclasses import dataclass

import numpy as np
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import aionn
from aionn import ResultCode
from tests.memory.support import Npu, content
from tests.support import models, until

# Both double their input. One is placed automatically on the npu, and the other is listed for the gpu.
MODELS = ("npu", "gpu")
ROLES = [(model, name) for model in MODELS for name in "xy"]
picks = st.integers(0, 5)
lengths = st.integers(1, 2)
role_sets = st.sampled_from([ROLES[:2], ROLES[:2], ROLES[2:], ROLES[:1], ROLES[1:3]])


@dataclass
class Twin:
    """What the rules say of one memory. Plain bytes have no roles, and uninitialised memory no values."""

    real: aionn.Memory
    length: int | None
    roles: list | None = None
    device: str | None = None
    values: list | None = None
    closed: bool = False

    def takes(self, values):
        return self.length in (None, len(values))

    def spoil(self):
        if self.roles:
            self.values = None


class Memories(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.devices = {name: Npu(name) for name in MODELS}
        self.engine = aionn.Engine([self.devices["npu"]], rest_seconds=0)
        self.models = {
            "npu": self.runner.run(self.engine.load(models.double())),
            "gpu": self.runner.run(self.engine.load(models.double(), devices=[self.devices["gpu"]])),
        }
        self.twins = []
        self.serial = 0

    def expect(self, code, coroutine):
        try:
            result = self.runner.run(coroutine)
        except aionn.AionnError as error:
            result = error
        assert (result.code.name if isinstance(result, aionn.AionnError) else None) == code, result
        return result

    def pick(self, at):
        return self.twins[-1 - at % len(self.twins)]

    @initialize()
    def begin(self):
        self.share(2)
        for roles in (ROLES[:2], ROLES[2:]):
            for length in (2, None):
                self.allocate(roles, length, broken=False)
                self.copy(len(self.twins) - 1, 0, broken=False)

    @rule(length=lengths)
    def share(self, length):
        memory, self.serial = aionn.Memory.shared(4 * length), self.serial + length
        memory.array("f4", length)[:] = values = list(range(self.serial, self.serial + length))
        self.twins.append(Twin(memory, length, values=values))

    @rule(roles=role_sets, length=st.none() | lengths, broken=st.booleans())
    def allocate(self, roles, length, broken):
        for device in self.devices.values():
            device.allocate_fault = ResultCode.OUT_OF_MEMORY if broken else None
        places = {model for model, _ in roles}
        device = next(iter(places)) if len(places) == 1 and not broken else None
        code = None
        if device is None and "gpu" in places:
            code = "OUT_OF_MEMORY" if len(places) == 1 else "OP_FAILED"
        elif device is None and length is None:
            code = "OP_FAILED"
        specs = [{**self.models[m].inputs, **self.models[m].outputs}[name] for m, name in roles]
        memory = self.expect(code, self.engine.allocate(specs, (length,)))
        if code is None:
            self.twins.append(Twin(memory, length, roles, device))

    @rule(first=picks, second=picks, broken=st.sampled_from([False, False, True]))
    def copy(self, first, second, broken):
        source, target = self.pick(first), self.pick(second)
        code = None
        if source.closed or target.closed:
            code = "BAD_STATE"
        elif source is target:
            pass
        elif source.values is None or not target.takes(source.values):
            code = "BAD_DATA"
        elif broken and (source.device or target.device):
            code = "OP_FAILED"
        for device in self.devices.values():
            device.io_fault = OSError("bus error") if broken else None
        self.expect(code, aionn.copy(source.real, target.real))
        for device in self.devices.values():
            device.io_fault = None
        if code is None:
            target.values = source.values
        else:
            target.spoil()

    @rule(
        name=st.sampled_from(MODELS),
        first=picks,
        second=picks,
        trouble=st.sampled_from([None, "fault", "fence"]),
        in_role=st.sampled_from([True, True, True, False]),
    )
    def execute(self, name, first, second, trouble, in_role):
        fitting = [twin for twin in self.twins if (name, "y") in (twin.roles or ()) and not twin.closed]
        source, target = self.pick(first), self.pick(second)
        if in_role and fitting:
            source, target = fitting[first % len(fitting)], fitting[second % len(fitting)]
        refusal = self.refusal(source, (name, "x")) or self.refusal(target, (name, "y"))
        code = refusal = refusal or ("BAD_DATA" if source is target else None)
        if refusal:
            pass
        elif trouble == "fence" or source.values is None or (trouble == "fault" and name == "gpu"):
            code = "OP_FAILED"
        elif not target.takes(source.values):
            code = "BAD_DATA" if len(source.values) < target.length else "OUTPUT_INSUFFICIENT_SIZE"

        async def run():
            fence = aionn.Event()
            execution = self.models[name].execution({"x": source.real}, {"y": target.real})
            event = execution.start_compute_with_dependencies([fence])
            fence.fail(KeyError()) if trouble == "fence" else fence.set()
            await event

        self.devices[name].faults = [ResultCode.OP_FAILED] if trouble == "fault" else []
        self.expect(code, run())
        if not refusal:
            target.values = None if code else [np.float32(2 * value) for value in source.values]

    def refusal(self, twin, role):
        return "BAD_STATE" if twin.closed else None if role in (twin.roles or ()) else "BAD_DATA"

    @rule(at=st.integers(0, 20))
    def close(self, at):
        if at < len(self.twins):
            self.twins[at].real.close()
            self.twins[at].closed = True

    @invariant()
    def each_is_as_the_rules_say(self):
        for twin in self.twins:
            assert twin.real.device == twin.device
            assert twin.real.initialized == (twin.values is not None and not twin.closed)
            if twin.real.initialized and twin.roles:
                assert self.runner.run(content(twin.real)) == twin.values
            elif twin.real.initialized:
                assert twin.real.array("f4", twin.length).tolist() == twin.values

    @invariant()
    def what_was_closed_is_freed(self):
        wanted = [sum(twin.closed for twin in self.twins if twin.device == name) for name in MODELS]
        self.runner.run(
            until(lambda: [self.devices[name].log.count("freed") for name in MODELS] == wanted, 5)
        )

    def teardown(self):
        with self.runner:
            self.runner.run(self.engine.aclose())
        for name, device in self.devices.items():
            assert device.log.count("freed") == sum(twin.device == name for twin in self.twins)


TestMemories = Memories.TestCase
TestMemories.settings = settings(
    derandomize=True,
    database=None,
    phases=[Phase.generate],  # Each step of shrinking would start an engine.
    deadline=None,
    max_examples=25,
    stateful_step_count=30,
    suppress_health_check=list(HealthCheck),
)
