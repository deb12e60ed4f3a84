"""Random cancels, faults, hangs, kills, unloads and shortages: `python -m tests.chaos --seconds 1200`."""
