"""`aionn serve` beside FastAPI with to_thread, LitServe, mosec and MLServer, on loopback. It needs wrk."""

import argparse
import contextlib
import platform
import shutil
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.benchmarks.harness import Figure
from tests.benchmarks.serving import work as works
from tests.benchmarks.serving.load import drive
from tests.benchmarks.serving.servers import TUNINGS, running

_ROWS = ["mlp", "minilm", "mixed", "overload"]
_CONNECTIONS = 64
_ADMITTED = 128
_ROUNDS = 3
# The least ratio to a peer, with aionn's defaults.
_TARGETS = {("mlp", "mosec"): 0.7, ("mlp", "fastapi"): 3, ("minilm", "mosec"): 1.05, ("mixed", "mosec"): 1.3}


def warm_up(server, work):
    drive(server, _CONNECTIONS, 1)
    indices = [index % len(work.inputs) for index in range(32)]
    with ThreadPoolExecutor(16) as pool:  # Together, so that answers out of batches are checked too.
        for index, answer in zip(indices, pool.map(server.ask, indices), strict=True):
            work.check(answer, index)


def measure(server, seconds):
    """Requests a second at many connections, and the median latency at one."""
    alone, crowd = drive(server, 1, 1), drive(server, _CONNECTIONS, seconds)
    if any(result.refused or result.broken or not result.answers for result in (alone, crowd)):
        raise RuntimeError(f"requests failed: {alone}, {crowd}")
    server.ask()  # It has then worked off what was left in its queue.
    return crowd.rate, alone.median


def in_turns(work, options):
    """The median rate and latency of each server in each of its tunings."""
    with contextlib.ExitStack() as stack:
        servers = {}
        for name in options.servers:
            # MLServer's batching cannot pad.
            for tuning in TUNINGS[name][: 1 if name == "mlserver" and len(work.inputs) > 1 else None]:
                server = servers[name, tuning] = stack.enter_context(
                    running(name, tuning, work, options.folder)
                )
                with server.turn():
                    warm_up(server, work)
                    server.ask()
        samples = {key: [] for key in servers}
        for _ in range(_ROUNDS):
            for key, server in servers.items():
                with server.turn():
                    samples[key].append(measure(server, options.seconds))
    results = {
        key: [statistics.median(each) for each in zip(*taken, strict=True)] for key, taken in samples.items()
    }
    for (name, tuning), (rate, median) in results.items():
        print(
            f"{work.title}: {name} ({tuning}): {rate:,.0f} a second, {median * 1e3:.3f} ms", file=sys.stderr
        )
    return results


def compare(row, work, options):
    results = in_turns(work, options)
    peers = [name for name in options.servers if name != "aionn" and "aionn" in options.servers]
    own = {
        name: [result for (other, _), result in results.items() if other == name] for name in options.servers
    }
    title = f"{work.title}, {_CONNECTIONS} connections"
    for name in peers:
        best, least = max(own[name])[0], _TARGETS.get((row, name), 1)
        yield Figure(title, "calls/s", results["aionn", ""][0], name, best, at_least=least)
        if (row, name) == ("mlp", "mosec"):
            rate, tuning = max((results["aionn", tuning][0], tuning) for tuning in TUNINGS["aionn"])
            yield Figure(f"{title}, `{tuning or 'defaults'}`", "calls/s", rate, name, best, at_least=1)
    if peers and len(work.inputs) == 1:
        lowest, name = min((median, name) for name in peers for _, median in own[name])
        title = f"{work.title}, median at 1 connection"
        yield Figure(title, "ms", results["aionn", ""][1], f"{name}, the lowest peer", lowest, at_most=1)


def overload(row, work, options):
    def health(seconds):
        return drive(server, 1, seconds, pause_ms=10, path="/v2/health/ready").median

    def memory_after(seconds):
        time.sleep(seconds)
        return server.process.memory_info().rss

    flags, seconds = f"--max-requests {_ADMITTED}", 5 * options.seconds
    with running("aionn", flags, work, options.folder) as server, ThreadPoolExecutor() as pool:
        drive(server, _CONNECTIONS, 1)
        capacity = drive(server, _CONNECTIONS, options.seconds).rate
        work.check(server.ask())
        idle = health(2)
        # As many connections pause as the server holds, so the pause sets the rate of arrivals.
        pause_ms = round(1000 * _ADMITTED / (3 * capacity))
        early, late = pool.submit(memory_after, seconds / 3), pool.submit(memory_after, seconds - 0.2)
        probing = pool.submit(health, seconds)
        flood = drive(server, 2 * _ADMITTED, seconds, pause_ms=pause_ms)
    title = f"{work.title} at {flood.answers / flood.seconds / capacity:.1f} times capacity"
    yield Figure(f"{title}: answers", "calls/s", flood.rate, "capacity", capacity)
    yield Figure(f"{title}: median health check", "ms", probing.result(), "idle", idle, at_most=10)
    yield Figure(
        f"{title}: memory", "MB", late.result(), "a third of the way in", early.result(), at_most=1.1
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(_ROWS)} (default: all)")
    parser.add_argument("--servers", nargs="+", choices=list(TUNINGS), default=list(TUNINGS))
    parser.add_argument("--seconds", type=int, default=2, help="for each throughput (default: %(default)s)")
    parser.add_argument(
        "--folder",
        type=lambda text: Path(text).resolve(),
        default=Path.home() / ".cache" / "aionn-serving-benchmark",
        help="for the peers' environments, the models and the logs (default: %(default)s)",
    )
    options = parser.parse_args()
    if unknown := [row for row in options.rows if row not in _ROWS]:
        parser.error(f"no row {unknown[0]!r}; the rows are {', '.join(_ROWS)}")
    if shutil.which("wrk") is None:
        parser.error("wrk is not installed. On Debian or Ubuntu: sudo apt install wrk")
    options.folder.mkdir(parents=True, exist_ok=True)
    print(f"{platform.system()} {platform.machine()}, {psutil.cpu_count()} cores, shared with wrk\n")
    print("| Work | aionn | Compared with | Ratio | Target | Met |\n" + "| --- " * 6 + "|", flush=True)
    for row in options.rows or _ROWS:
        work = getattr(works, row, works.minilm)(options.folder)
        for figure in (overload if row == "overload" else compare)(row, work, options):
            print(figure, flush=True)


if __name__ == "__main__":
    main()
