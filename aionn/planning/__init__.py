"""Plans: which device runs which part of a model."""

from aionn.planning.candidates import Candidate
from aionn.planning.partitioner import partition, whole_plan
from aionn.planning.plan import PlacedNode, Plan, Step, Temporary

__all__ = ["Candidate", "PlacedNode", "Plan", "Step", "Temporary", "partition", "whole_plan"]
