import json
import sys
from pathlib import Path

import anyio
import pytest


@pytest.mark.timeout(300)
async def test_a_short_run_has_no_wrong_answer_no_hang_and_no_leak():
    command = [sys.executable, "-m", "tests.chaos", "--seconds", "15", "--seed", "1"]
    finished = await anyio.run_process(command, cwd=Path(__file__).parents[2], check=False)
    assert finished.stdout, finished.stderr.decode()
    summary = json.loads(finished.stdout)
    assert summary["violations"] == []
    counts = summary["counts"]
    assert min(counts["answered"], counts["CANCELLED"], counts["unloads"]) > 0
