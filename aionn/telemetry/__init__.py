"""Counters, logs and traces."""
