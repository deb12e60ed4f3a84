"""Queues, workers and timers."""
