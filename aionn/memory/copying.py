"""`copy`: between any two kinds of memory, off the event loop."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from aionn.concurrency import loops
from aionn.concurrency.signals import Signal
from aionn.memory.files import copy_into, in_halves, out_of_files
from aionn.memory.memory import Allocation, Memory
from aionn.memory.tensor import DeviceValue, Heap, on_host
from aionn.scheduling.pool import WorkerPool
from aionn.types.errors import BadDataError, WorkCancelledError, as_aionn_error
from aionn.types.tensors import Array, Shape, dtype_name, shape_fits, shape_text

# Up to this, copying is quicker than the way to a thread.
_SMALL_BYTES = 128 << 10
_CHUNK_BYTES = 16 << 20


class _Side:
    """One end of a copy. Plain bytes have no type and no shape of their own."""

    def __init__(self, role: str, value: Any) -> None:
        if not isinstance(value, Memory) and (
            type(value) not in (np.ndarray, np.memmap) or value.dtype.hasobject
        ):
            raise BadDataError(f"{role} must be a Memory or a NumPy array of numbers, not {value!r:.60}")
        held = value._open() if isinstance(value, Memory) else value
        self.allocation = held if isinstance(held, Allocation) else None
        self.content: Array | DeviceValue = held.content if isinstance(held, Allocation) else held
        self.typed = self.allocation is not None or not isinstance(value, Memory)

    @property
    def nbytes(self) -> int:
        return self.content.size * self.content.dtype.itemsize

    def mark(self, *, initialized: bool) -> None:
        if self.allocation is not None:
            self.allocation.initialized = initialized


async def copy(src: Memory | Array, dst: Memory | Array) -> None:
    """Copy all of `src` into `dst`. Both are borrowed until the await ends.

    Allocated `dst` ends up initialised if the copy succeeds, and uninitialised if it fails.
    """
    sides = [_Side("dst", dst)]
    if src is dst:
        return
    try:
        sides[0].mark(initialized=False)
        sides.insert(0, _Side("src", src))
        await _copy(*sides)
        sides[1].mark(initialized=True)
    except BaseException as error:
        # Its frames would keep closed memory alive for as long as the error lives.
        for failure in filter(None, (error, error.__cause__)):
            traceback.clear_frames(failure.__traceback__)
        raise
    finally:
        for side in sides:
            del side.content, side.allocation


async def _copy(source: _Side, target: _Side) -> None:
    shape = _check(source, target)
    stopped: Signal[None] = Signal()

    def transfer() -> None:
        _transfer(source.content, target.content, shape, stopped)

    heaps = [side.content.heap for side in (source, target) if isinstance(side.content, DeviceValue)]
    if not heaps and source.nbytes <= _SMALL_BYTES:
        transfer()
    else:
        await _off_the_loop(transfer, heaps, stopped)


async def _off_the_loop(transfer: Callable[[], None], heaps: list[Heap], stopped: Signal[None]) -> None:
    # Whoever settles this first decides: the worker, and the copy runs, or a cancellation, and it never does.
    claimed: Signal[None] = Signal()
    done: Signal[None] = Signal()

    def work() -> None:
        if claimed.settle():
            with contextlib.ExitStack() as uses:
                for heap in heaps:
                    uses.enter_context(heap.in_use())
                transfer()

    def stop() -> None:
        stopped.settle()
        if claimed.settle():
            done.settle()

    job = (heaps[0].offload if heaps else _host_pool(os.getpid()).call)(work)
    job.when_done(lambda: done.follow(job))
    await loops.wait_to_the_end(done, stop)
    done.result()


@functools.cache
def _host_pool(_process: int) -> WorkerPool:
    pool = WorkerPool("copy", 2)
    # No engine owns it, so its threads must not linger.
    pool.close()
    return pool


def _check(source: _Side, target: _Side) -> Shape:
    """The shape that `target` has afterwards."""
    given, room = source.content, target.content
    if source.allocation is not None and not source.allocation.initialized:
        raise BadDataError("src is uninitialised. Run an execution or a copy into it first.")
    if isinstance(room, np.ndarray) and not room.flags.writeable:
        raise BadDataError("dst is read-only")
    declared = room.declared if isinstance(room, DeviceValue) else room.shape
    if source.typed and target.typed:
        if given.dtype != room.dtype:
            raise BadDataError(f"src holds {given.dtype}, but dst holds {dtype_name(room.dtype)}")
        if not shape_fits(given.shape, declared):
            raise BadDataError(f"src has shape {shape_text(given.shape)}, but dst {shape_text(declared)}")
        return given.shape
    if declared is None or declared.count(None) > 1:
        raise BadDataError(
            f"plain bytes have no shape to give to dst, which has {shape_text(declared)}. "
            "Copy from src.array(dtype, shape) instead."
        )
    row = math.prod(size for size in declared if size is not None) * room.dtype.itemsize
    shape = tuple(source.nbytes // max(row, 1) if size is None else size for size in declared)
    if math.prod(shape) * room.dtype.itemsize != source.nbytes:
        holds = f"a multiple of {row:,}" if None in declared else f"{row:,}"
        raise BadDataError(f"src has {source.nbytes:,} bytes, but dst holds {holds}")
    return shape


def _transfer(
    source: Array | DeviceValue, target: Array | DeviceValue, shape: Shape, stopped: Signal[None]
) -> None:
    try:
        if isinstance(source, DeviceValue) and isinstance(target, DeviceValue) and source.heap is target.heap:
            target.tensor.copy_from(source.tensor)
            return
        array = on_host(source)
        if array.dtype != target.dtype or array.shape != shape:
            array = array if array.flags.c_contiguous else np.ascontiguousarray(out_of_files(array))
            array = array.reshape(-1).view(np.uint8).view(target.dtype).reshape(shape)
        if isinstance(target, DeviceValue):
            target.tensor.write(np.require(out_of_files(array), requirements=["C", "A"]))
        elif np.may_share_memory(array, target):
            copy_into(target, array)
        else:
            _copy_in_chunks(array, target, stopped)
    except Exception as failure:
        error = as_aionn_error(failure, "the copy")
        raise error from error.__cause__


def _copy_in_chunks(source: Array, target: Array, stopped: Signal[None]) -> None:
    if stopped.done:
        raise WorkCancelledError("the copy was cancelled")
    if target.nbytes <= _CHUNK_BYTES or target.size == 1:
        copy_into(target, source)
        return
    for halves in in_halves(source, target):
        _copy_in_chunks(*halves, stopped)
