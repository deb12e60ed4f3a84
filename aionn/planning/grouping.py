"""Merge the nodes of each device into as few steps as their dependencies allow.

Nodes are numbers in a valid order. Steps take turns: each takes every node of its device that can run by
then, which is never worse than leaving one for later. So all that is to be chosen is the order of turns.
Two devices can only alternate, and trying both starts is optimal. With more it is the shortest common
supersequence problem, which is NP-hard, so the longest remaining chain goes first.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import TypeAlias

Edges: TypeAlias = Sequence[Sequence[int]]
Devices: TypeAlias = Sequence[int | None]
Groups: TypeAlias = list[list[int]]


def group(devices: Devices, sources: Edges, late: Sequence[bool]) -> Groups:
    """The nodes of each step. A node with no device is a step of its own.

    `sources` lists the nodes that each one reads. A node that could be in several steps is in the first,
    unless it is `late`.
    """
    if not devices:
        return []
    if None not in devices and len(set(devices)) == 1:
        return [list(range(len(devices)))]
    readers = _readers(sources)
    heights = _heights(devices, readers)
    starts = {device for device, read in zip(devices, sources, strict=True) if not read}
    # A node with no device runs as soon as it can, so any device may be the first to have a turn.
    firsts = sorted(device for device in (set(devices) if None in starts else starts) if device is not None)
    openings: Devices = firsts if firsts else (None,)
    alternate = None not in devices and len(set(devices)) == 2
    longest_chain = max(heights) + 1
    best: Groups = []
    for first in openings:
        groups = _take_turns(devices, sources, readers, heights, first)
        if len(groups) > longest_chain and not alternate:
            groups = _merge(devices, sources, readers, groups)
        if not best or len(groups) < len(best):
            best = groups
        if len(best) == longest_chain:
            break
    return _postpone(devices, readers, best, late.__getitem__) if any(late) else best


def _readers(sources: Edges) -> Edges:
    readers: list[list[int]] = [[] for _ in sources]
    for node, read in enumerate(sources):
        for source in read:
            readers[source].append(node)
    return [tuple(nodes) for nodes in readers]


def _heights(devices: Devices, readers: Edges) -> list[int]:
    """How many steps must follow that of each node."""
    heights = [0] * len(devices)
    for node in reversed(range(len(devices))):
        device = devices[node]
        for reader in readers[node]:
            height = heights[reader] + (device is None or device != devices[reader])
            heights[node] = max(heights[node], height)
    return heights


def _take_turns(
    devices: Devices, sources: Edges, readers: Edges, heights: Sequence[int], first: int | None
) -> Groups:
    waiting = [len(read) for read in sources]
    ready: dict[int | None, list[int]] = {}
    urgency: dict[int | None, tuple[int, int]] = {}

    def offer(node: int) -> None:
        device = devices[node]
        ready.setdefault(device, []).append(node)
        highest, total = urgency.get(device, (0, 0))
        urgency[device] = max(highest, heights[node]), total + heights[node]

    for node, count in enumerate(waiting):
        if not count:
            offer(node)
    groups: Groups = []
    while ready:
        if None in ready:
            turn = None
        else:
            turn, first = first if first in ready else max(ready, key=urgency.__getitem__), None
        taken = ready[turn]
        for node in taken:  # It grows as nodes of this device become ready.
            for reader in readers[node]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    offer(reader)
        del ready[turn], urgency[turn]
        groups += [[node] for node in taken] if turn is None else [sorted(taken)]
    return groups


def _merge(devices: Devices, sources: Edges, readers: Edges, groups: Groups) -> Groups:
    """Slide all nodes to the last step that can take them and back again, which empties needless steps."""
    last = len(devices) - 1

    def mirrored(lists: Edges) -> Groups:
        return [[last - node for node in reversed(nodes)] for nodes in reversed(lists)]

    slid = _postpone(devices, readers, groups, lambda node: True)
    if len(slid) == len(groups):
        return groups
    return mirrored(_postpone(devices[::-1], mirrored(sources), mirrored(slid), lambda node: True))


def _postpone(devices: Devices, readers: Edges, groups: Groups, movable: Callable[[int], bool]) -> Groups:
    """Move nodes to the last step of their device that still precedes all their readers."""
    # Steps with a device are at even times. A node without one is at an odd time between two of them,
    # where several keep their own order.
    times = [0] * len(devices)
    turns: dict[int, list[int]] = {}
    now = 0
    for nodes in groups:
        if (device := devices[nodes[0]]) is not None:
            now += 2
            turns.setdefault(device, []).append(now)
        for node in nodes:
            times[node] = now + (device is None)
    for node in filter(movable, reversed(range(len(devices)))):
        limit = min((times[reader] for reader in readers[node]), default=now + 1)
        if (device := devices[node]) is None:
            times[node] = limit if limit % 2 else limit - 1
        else:
            times[node] = turns[device][bisect_right(turns[device], limit) - 1]
    at: dict[int, list[int]] = {}
    for node, time in enumerate(times):
        at.setdefault(time, []).append(node)
    moved: Groups = []
    for time in sorted(at):
        moved += [[node] for node in at[time]] if time % 2 else [at[time]]
    return moved
