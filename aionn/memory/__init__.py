"""Shared and device memory objects."""
