"""Plans: which device runs which part of a model."""

from aionn.planning.candidates import Candidate
from aionn.planning.data import PlacedNode, Step, Temporary
from aionn.planning.partitioner import partition, whole_plan
from aionn.planning.plan import Plan

__all__ = ["Candidate", "PlacedNode", "Plan", "Step", "Temporary", "partition", "whole_plan"]
