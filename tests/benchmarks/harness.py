"""What the benchmarks share: fair timing on a noisy machine, fresh processes, and the table.

It imports no runtime, so that a fresh process holds only what its contender needs.
"""

import argparse
import asyncio
import importlib.metadata
import json
import platform
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, process_time

import psutil

_ROOT = Path(__file__).parents[2]
_UNITS = {"µs": 1e6, "ms": 1e3, "s": 1, "MB": 1e-6, "calls/s": 1, "texts/s": 1, "tokens/s": 1, "": 1}
_IDLE_SHARE = 0.15


@dataclass(frozen=True)
class Figure:
    """One line of the table. Values are in seconds, bytes or calls a second; targets bound their ratio."""

    work: str
    unit: str
    value: float
    peer: str
    peer_value: float
    at_most: float | None = None
    at_least: float | None = None

    def __str__(self):
        ratio = self.value / self.peer_value
        target = met = ""
        if self.at_most is not None:
            target, met = f"at most {self.at_most:.3g}", "yes" if ratio <= self.at_most else "NO"
        elif self.at_least is not None:
            target, met = f"at least {self.at_least:g}", "yes" if ratio >= self.at_least else "NO"
        peer = f"{self._amount(self.peer_value)}: {self.peer}"
        return f"| {self.work} | {self._amount(self.value)} | {peer} | {ratio:.3g} | {target} | {met} |"

    def _amount(self, value):
        scaled = value * _UNITS[self.unit]
        if not self.unit:
            return f"{value:.4g}"
        return f"{scaled:,.0f} {self.unit}" if scaled >= 100 else f"{scaled:.3g} {self.unit}"


async def quiet(window=0.02, patience=5.0):
    """Wait until this process stops computing, and return when the first idle window began."""
    deadline = perf_counter() + patience
    while True:
        began, used = perf_counter(), process_time()
        await asyncio.sleep(window)
        if process_time() - used < _IDLE_SHARE * window or began > deadline:
            return began


async def medians(contenders, rounds):
    """The median of what each async function measures: a number, or a dict of numbers.

    They take turns, so that a noisy moment hits all of them, and each starts only once the thread
    pools of the one before have stopped spinning.
    """
    samples = {name: [] for name in contenders}
    order = list(contenders)
    for _ in range(rounds):
        for name in order:
            await quiet()
            samples[name].append(await contenders[name]())
        order.reverse()
    return {name: _median(values) for name, values in samples.items()}


def _median(values):
    if isinstance(values[0], dict):
        return {key: statistics.median(value[key] for value in values) for key in values[0]}
    return statistics.median(values)


async def seconds_a_call(call, seconds, callers=1):
    """Wall time for each completed call, while `callers` tasks await `call()` for about `seconds`."""

    async def caller():
        count = 0
        while not count or perf_counter() < deadline:
            await call()
            count += 1
        return count

    await call()  # The first call after a pause pays for waking the cores.
    began = perf_counter()
    deadline = began + seconds
    counts = await asyncio.gather(*(caller() for _ in range(callers)))
    return (perf_counter() - began) / sum(counts)


async def longest_stall(work):
    """Await `work`, and return by how much a 1 ms timer was late at worst meanwhile."""
    task = asyncio.ensure_future(work)
    longest = 0.0
    while not task.done():
        began = perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, perf_counter() - began - 0.001)
    task.result()
    return longest


async def in_fresh_process(function, *arguments):
    """Await `function(*arguments)` in a new interpreter. Arguments and result travel as JSON."""
    program = (
        f"import asyncio, json, sys; from {function.__module__} import {function.__name__} as function; "
        "print(json.dumps(asyncio.run(function(*json.loads(sys.argv[1])))))"
    )
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", program, json.dumps(arguments), stdout=asyncio.subprocess.PIPE, cwd=_ROOT
    )
    output, _ = await child.communicate()
    if child.returncode:
        raise RuntimeError(f"{function.__name__} ended with status {child.returncode}")
    return json.loads(output)


def memory_now():
    return psutil.Process().memory_info().rss


def peak_memory():
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":
        # Not getrusage, whose peak starts at that of the parent process.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(description, rows):
    """Print the table. Each of `rows` is an async generator of figures that takes `quick`."""
    by_name = {row.__name__: row for row in rows}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(by_name)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the figures are noise")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in by_name]:
        parser.error(f"no row {unknown[0]!r}; the rows are {', '.join(by_name)}")

    async def measure(row):
        async for figure in row(arguments.quick):
            print(figure, flush=True)

    print(
        f"{platform.system()} {platform.machine()}, {psutil.cpu_count()} cores, "
        f"Python {platform.python_version()}, ONNX Runtime {importlib.metadata.version('onnxruntime')}\n"
    )
    print("| Work | aionn | Compared with | Ratio | Target | Met |\n" + "| --- " * 6 + "|", flush=True)
    for name in arguments.rows or by_name:
        asyncio.run(measure(by_name[name]))
