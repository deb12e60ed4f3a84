"""Signals, fibers, events and threads, and the bridge to event loops."""
