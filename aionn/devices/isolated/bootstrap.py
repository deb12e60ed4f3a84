"""The child's first lines. It is run by its path, so that it is tied to its parent before any slow import.

Arguments: the parent's pid, the descriptors of the lifeline and of the notes, and then `sys.path`.
"""

import contextlib
import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1
_LONGEST_REASON = 2000


def main(parent: int, lifeline: int, notes: int) -> None:
    if sys.platform == "linux":
        # The kernel does the killing, so neither a held GIL nor an inherited descriptor can prevent it.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), *[ctypes.c_ulong(0)] * 3)
    if os.getppid() != parent:
        return
    for descriptor in (lifeline, notes):
        os.set_inheritable(descriptor, False)
    try:
        from aionn.devices.isolated.server import serve

        serve(parent, lifeline, notes)
    except BaseException as error:
        os.write(notes, f"{type(error).__name__}: {error}".encode(errors="replace")[:_LONGEST_REASON])


if __name__ == "__main__":
    try:
        numbers, sys.path[:] = sys.argv[1:4], sys.argv[4:]
        del sys.argv[1:]
        main(*map(int, numbers))
    finally:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        # An ordinary exit would wait for threads that are in a kernel, or abort under them.
        os._exit(0)
