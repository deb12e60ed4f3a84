"""Plans: which device runs which part of a model."""

from aionn.planning.plan import Plan, Step

__all__ = ["Plan", "Step"]
