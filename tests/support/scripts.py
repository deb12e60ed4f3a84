"""Programs that run in a process of their own, for what concerns a whole process."""

import contextlib
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import anyio

_PRELUDE = """
import asyncio, os, sys, threading, time
import numpy as np
import aionn
from tests.support import models, until
from tests.support.gate import Gate, begin, x
"""
# The WebGPU plugin prints these by itself, where it is allowed a software adapter.
_SOFTWARE_GPU_NOTICE = re.compile(
    r".*(ALLOW_SOFTWARE_ADAPTER=1: |PerPipelineLayout artificially reduced).*\n"
)


@contextlib.asynccontextmanager
async def started(program, *arguments):
    """The running process. It is killed if it outlasts the block, or a minute."""
    command = [sys.executable, "-u", "-c", _PRELUDE + textwrap.dedent(program), *map(str, arguments)]
    root = Path(__file__).parents[2]
    with anyio.fail_after(60):
        async with await anyio.open_process(command, stdin=subprocess.DEVNULL, cwd=root) as process:
            try:
                yield process
            finally:
                if process.returncode is None:
                    process.kill()


async def outcome(process):
    """Its exit status, and the rest of its stdout and stderr."""
    stdout, stderr = [b"".join([chunk async for chunk in pipe]) for pipe in (process.stdout, process.stderr)]
    return await process.wait(), stdout.decode(), stderr.decode()


async def output_of(program, *arguments):
    """The lines that it prints. It must exit with 0 and write nothing to stderr."""
    async with started(program, *arguments) as process:
        status, stdout, stderr = await outcome(process)
    stderr = _SOFTWARE_GPU_NOTICE.sub("", stderr)
    assert (status, stderr) == (0, ""), f"it ended with status {status}:\n{stderr}"
    return stdout.splitlines()
