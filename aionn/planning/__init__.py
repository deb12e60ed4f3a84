"""Plans: which device runs which part of a model."""

from aionn.planning.candidates import Candidate
from aionn.planning.partitioner import partition, whole_plan
from aionn.planning.plan import Placement, Plan, Step, Temporary

__all__ = ["Candidate", "Placement", "Plan", "Step", "Temporary", "partition", "whole_plan"]
