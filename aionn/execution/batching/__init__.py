"""Letting calls that wait together share a run."""
