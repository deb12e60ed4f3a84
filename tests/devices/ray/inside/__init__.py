"""Tests that need a cluster. `test_inside.py` runs them in a network namespace, and reports each result."""
