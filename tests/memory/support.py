"""What the tests of memory share."""

import threading

import numpy as np

import aionn
from aionn.testing import FakeDevice
from aionn.testing.memory import FakeTensor


class Npu(FakeDevice):
    """Records what happens to its memory. Reads and writes wait for `open_way`, then raise `io_fault`."""

    def __init__(self, name="npu", **options):
        super().__init__(name, **options)
        self.log = []
        self.io_fault = None
        self.open_way = threading.Event()
        self.open_way.set()

    def allocate(self, dtype, shape):
        super().allocate(dtype, shape)
        return _WatchedTensor(self, dtype, shape)

    def close(self):
        self.log.append("closed")


class _WatchedTensor(FakeTensor):
    def read(self):
        self._note("read")
        return super().read()

    def write(self, array):
        self._note("write")
        super().write(array)

    def copy_from(self, source):
        self._note("copy")
        super().write(FakeTensor.read(source))

    def close(self):
        self.owner.log.append("freed")
        super().close()

    def _note(self, what):
        assert threading.current_thread() is not threading.main_thread(), "it would block the event loop"
        self.owner.log.append(what)
        self.owner.open_way.wait(30)
        if self.owner.io_fault is not None:
            raise self.owner.io_fault


def roles(model):
    return [*model.inputs.values(), *model.outputs.values()]


async def filled(engine, for_roles, array):
    memory = await engine.allocate(for_roles, np.shape(array))
    await aionn.copy(np.asarray(array, memory.dtype), memory)
    return memory


async def content(memory):
    array = np.empty(memory.shape, memory.dtype)
    await aionn.copy(memory, array)
    return array.tolist()
