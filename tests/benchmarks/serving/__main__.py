"""`aionn serve` beside FastAPI with to_thread, LitServe, mosec and MLServer, on loopback. It needs wrk."""

import argparse
import platform
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.benchmarks.harness import Figure
from tests.benchmarks.serving import work as works
from tests.benchmarks.serving.load import drive
from tests.benchmarks.serving.servers import TUNINGS, running

_ROWS = ["mlp", "minilm", "overload"]
_CONNECTIONS = 64
_ADMITTED = 128


def measure(name, tuning, work, options):
    """Requests a second at many connections, and the median latency at one."""
    with running(name, tuning, work, options.folder) as server:
        drive(server, _CONNECTIONS, 1)
        with ThreadPoolExecutor(16) as pool:  # Together, so that answers out of batches are checked too.
            for answer in pool.map(lambda _: server.ask(), range(32)):
                work.check(answer)
        alone = drive(server, 1, 1)
        crowd = drive(server, _CONNECTIONS, options.seconds)
    if any(result.refused or result.broken or not result.answers for result in (alone, crowd)):
        raise RuntimeError(f"{name} failed requests: {alone}, {crowd}")
    figures = f"{crowd.rate:,.0f} a second, {alone.median * 1e3:.3f} ms"
    print(f"{work.title}: {name} ({tuning or 'defaults'}): {figures}", file=sys.stderr)
    return crowd.rate, alone.median


def compare(work, options):
    rates, latencies = {}, {}
    for name in options.servers:
        results = [measure(name, tuning, work, options) for tuning in TUNINGS[name]]
        rates[name], latencies[name] = max(rate for rate, _ in results), min(median for _, median in results)
    peers = [name for name in options.servers if name != "aionn" and "aionn" in options.servers]
    for name in peers:
        title, least = f"{work.title}, {_CONNECTIONS} connections", 1.3 if name == "fastapi" else 1
        yield Figure(title, "calls/s", rates["aionn"], name, rates[name], at_least=least)
    for name in peers:
        title = f"{work.title}, median at 1 connection"
        yield Figure(title, "ms", latencies["aionn"], name, latencies[name], at_most=1)


def overload(work, options):
    def health(seconds):
        return drive(server, 1, seconds, pause_ms=10, path="/v2/health/ready").median

    def memory_after(seconds):
        time.sleep(seconds)
        return server.process.memory_info().rss

    flags, seconds = ["--max-requests", str(_ADMITTED)], 5 * options.seconds
    with running("aionn", None, work, options.folder, flags) as server, ThreadPoolExecutor() as pool:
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
    parser.add_argument("--seconds", type=int, default=3, help="for each throughput (default: %(default)s)")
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
        work = (works.mlp if row == "mlp" else works.minilm)(options.folder)
        for figure in (overload if row == "overload" else compare)(work, options):
            print(figure, flush=True)


if __name__ == "__main__":
    main()
