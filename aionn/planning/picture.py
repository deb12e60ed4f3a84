"""A plan as an SVG picture: a column of steps, with arcs for temporaries that skip a step."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from aionn.planning.data import PlanData, Step, Temporary
from aionn.planning.text import headline, step_title
from aionn.planning.words import counted, shorten, tally

_FILLS = ("#cfe3f7", "#fbdcb8", "#cdebcf", "#e6d5f2", "#f8d0d4", "#f5efb5", "#c5ebea", "#e2e2e2")
_INK = "#222222"
_EDGE = "#555555"

# Text is in a fixed-width font, so that its extent is known without measuring it.
_CHARACTER = 7.3
_LINE = 16
_PADDING = 10
_LANE = 10
_COLUMNS = 64
_BOX_WIDTH = round(_COLUMNS * _CHARACTER) + 2 * _PADDING

_STEPS = 60
_LANES = 16
_REASONS = 3
_LABELS = 3


def draw(plan: PlanData) -> str:
    return _Picture(plan).svg()


class _Picture:
    def __init__(self, plan: PlanData) -> None:
        self._plan = plan
        self._shapes: list[str] = []
        self._fills: dict[str, str] = {}
        self._steps_left = _STEPS
        self._right = 0.0

    def svg(self) -> str:
        title = headline(self._plan)
        top = 2 * _PADDING
        self._text(2 * _PADDING, top, title, bold=True)
        if any(temporary.dynamic for temporary in self._plan.temporaries):
            top += _LINE
            self._text(2 * _PADDING, top, "dashed: a temporary whose size depends on the data")
        height = self._column(self._plan, 2 * _PADDING, top + _LINE + _PADDING) + 2 * _PADDING
        width = round(self._right) + 2 * _PADDING
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" '
            f'font-size="12" role="img"><title>{escape(title)}</title>\n'
            f'<rect width="{width}" height="{height}" fill="#ffffff"/>\n'
            + "\n".join(self._shapes)
            + "\n</svg>\n"
        )

    def _column(self, plan: PlanData, left: int, top: int) -> int:
        """Draw `plan`, and give the bottom of it."""
        count = min(len(plan.steps), self._steps_left)
        self._steps_left -= count
        incoming: list[dict[int, list[Temporary]]] = [{} for _ in range(count)]
        for temporary in plan.temporaries:
            for reader in temporary.readers:
                if reader < count:
                    incoming[reader].setdefault(temporary.producer, []).append(temporary)
        lanes = _lanes(incoming)
        box_left = left + _LANE * (max(lanes.values(), default=-1) + 1) + (_PADDING if lanes else 0)
        bottoms: list[int] = []
        for index, step in enumerate(plan.steps[:count]):
            # Each edge ends at its own label, just above the step that reads it.
            edges = sorted(incoming[index].items(), reverse=True)
            inner = box_left + 2 * _PADDING
            entries = []
            top += _PADDING if index else 0
            for order, (producer, temporaries) in enumerate(edges):
                x = inner + _LANE * (len(edges) - 1 - order)
                entries.append((x, top + _LINE // 2))
                for label in _labels(temporaries, "" if producer == index - 1 else f"from {producer}: "):
                    self._text(inner + _LANE * len(edges), top, label)
                    top += _LINE
            top += _PADDING if index else 0
            for (producer, temporaries), (x, y) in zip(edges, entries, strict=True):
                if producer == index - 1:
                    route = f"M{x} {bottoms[producer]}"
                else:
                    lane = box_left - _PADDING - _LANE * lanes[producer]
                    route = f"M{box_left} {bottoms[producer] - _PADDING} H{lane} V{y} H{x}"
                self._arrow(route, x, top, dashed=any(temporary.dynamic for temporary in temporaries))
            top = self._box(index, step, box_left, top)
            bottoms.append(top)
        if count < len(plan.steps):
            self._text(box_left, top + _PADDING, f"and {counted(len(plan.steps) - count, 'more step')}")
            top += _PADDING + _LINE
        return top

    def _box(self, index: int, step: Step, left: int, top: int) -> int:
        fill = self._fills.setdefault(step.device, _FILLS[len(self._fills) % len(_FILLS)])
        behind = len(self._shapes)
        outer_right, self._right = self._right, left + _BOX_WIDTH - _PADDING
        x, y = left + _PADDING, top + _PADDING
        self._text(x, y, f"{step_title(index, step)}: {counted(len(step.nodes), 'node')}", bold=True)
        reasons = list(dict.fromkeys(node.reason for node in step.nodes))
        for line in (tally((node.op_type for node in step.nodes), 4), *reasons[:_REASONS]):
            y += _LINE
            self._text(x, y, shorten(line, _COLUMNS))
        y += _LINE
        for attribute, body in step.bodies:
            self._text(x, y + _PADDING, shorten(attribute), bold=True)
            y = self._column(body, x, y + _PADDING + _LINE + 4)
        self._right += _PADDING
        self._shapes.insert(
            behind,
            f'<rect x="{left}" y="{top}" width="{round(self._right) - left}" height="{y + _PADDING - top}" '
            f'rx="6" fill="{fill}" stroke="{_EDGE}"/>',
        )
        self._right = max(self._right, outer_right)
        return y + _PADDING

    def _arrow(self, route: str, x: int, y: int, *, dashed: bool) -> None:
        dashes = ' stroke-dasharray="5 3"' if dashed else ""
        self._shapes.append(f'<path d="{route} V{y - 6}" fill="none" stroke="{_EDGE}"{dashes}/>')
        self._shapes.append(f'<polygon points="{x - 4},{y - 7} {x + 4},{y - 7} {x},{y}" fill="{_EDGE}"/>')

    def _text(self, left: int, top: int, text: str, *, bold: bool = False) -> None:
        weight = ' font-weight="bold"' if bold else ""
        self._shapes.append(f'<text x="{left}" y="{top + 12}" fill="{_INK}"{weight}>{escape(text)}</text>')
        self._right = max(self._right, left + len(text) * _CHARACTER)


def _lanes(incoming: Sequence[dict[int, list[Temporary]]]) -> dict[int, int]:
    """A vertical track for each step that is read further on than by the next. They are reused."""
    last_reader = {
        producer: reader
        for reader, edges in enumerate(incoming)
        for producer in edges
        if producer < reader - 1
    }
    busy_until = [0] * _LANES
    lanes = {}
    for producer in sorted(last_reader):
        free = (lane for lane, until in enumerate(busy_until) if until <= producer)
        lanes[producer] = lane = next(free, _LANES - 1)
        busy_until[lane] = max(busy_until[lane], last_reader[producer])
    return lanes


def _labels(temporaries: Sequence[Temporary], prefix: str) -> list[str]:
    shown = sorted(temporaries, key=lambda temporary: not temporary.dynamic)[:_LABELS]
    labels = [
        f"{prefix}{shorten(temporary.name, 32)}: {shorten(str(temporary.spec), 48)}"
        + (", dynamic" if temporary.dynamic else "")
        for temporary in shown
    ]
    if len(temporaries) > _LABELS:
        labels[-1] += f" and {len(temporaries) - _LABELS:,} more"
    return labels
