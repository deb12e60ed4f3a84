"""`aionn serve` beside other servers: `python -m tests.benchmarks.serving`."""
