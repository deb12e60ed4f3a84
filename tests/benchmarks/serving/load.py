"""The load generator: wrk."""

import json
import subprocess
import tempfile
from dataclasses import dataclass

from tests.benchmarks.serving.servers import HOST

_REPORT = """
function done(summary, latency)
    local errors = summary.errors
    print(string.format("[%d, %d, %d, %f, %f]", summary.requests, errors.status,
        errors.connect + errors.read + errors.write + errors.timeout,
        summary.duration / 1e6, latency:percentile(50) / 1e6))
end
"""
_POST = """
bodies = {BODIES}
wrk.method, wrk.body, wrk.headers["Content-Type"] = "POST", bodies[1], "application/json"
"""
_IN_TURN = """
sent = 0
function request()
    sent = sent + 1
    return wrk.format(nil, nil, nil, bodies[sent % #bodies + 1])
end
"""


@dataclass(frozen=True)
class Result:
    answers: int
    refused: int
    broken: int
    seconds: float
    median: float

    @property
    def rate(self):
        """Successes a second."""
        return (self.answers - self.refused) / self.seconds


def drive(server, connections, seconds, *, pause_ms=0, path=None):
    """Each connection sends the server's requests, or a GET of `path`, and pauses after each answer."""
    script = _REPORT
    if path is None:
        bodies = ", ".join(f"[==[{body}]==]" for body in server.bodies)
        script += _POST.replace("BODIES", bodies) + (_IN_TURN if len(server.bodies) > 1 else "")
    if pause_ms:
        # Uneven, or the connections would come in waves.
        script += f"function delay() return math.random(0, {2 * pause_ms}) end\n"
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as file:
        file.write(script)
        file.flush()
        url = f"http://{HOST}:{server.port}{path or server.path}"
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", "-s", file.name, url]
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=seconds + 30)
    return Result(*json.loads(output.stdout.splitlines()[-1]))
