"""Read the equation of an Einsum node."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TypeVar

S = TypeVar("S")


def einsum_labels(equation: str, ranks: Sequence[int]) -> tuple[list[list[Hashable]], list[Hashable]]:
    """A label for each axis of each input, and of the output. Those of "..." are numbered from the right."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    inputs = [_labels(term, rank) for term, rank in zip(terms.split(","), ranks, strict=True)]
    if not arrow:
        once = (letter for letter in terms if letter.isalpha() and terms.count(letter) == 1)
        result = "..." + "".join(sorted(once))
    hidden = max(sum(isinstance(label, int) for label in labels) for labels in inputs)
    return inputs, _labels(result, len(result.replace("...", "")) + hidden)


def sizes_by_label(
    equation: str, shapes: Sequence[Sequence[S]]
) -> tuple[dict[Hashable, list[S]], list[Hashable]]:
    """The sizes that the inputs have for each label, and the labels of the output."""
    columns: dict[Hashable, list[S]] = {}
    inputs, output = einsum_labels(equation, list(map(len, shapes)))
    for labels, shape in zip(inputs, shapes, strict=True):
        for label, size in zip(labels, shape, strict=True):
            columns.setdefault(label, []).append(size)
    return columns, output


def _labels(term: str, rank: int) -> list[Hashable]:
    before, dots, after = term.partition("...")
    return [*before, *(range(len(before) + len(after) - rank, 0) if dots else ()), *after]
