"""The symbols that stand for sizes during inference, and the formulas that they compile to."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import Any, TypeAlias

from aionn.graph.formula import OPERATIONS, ShapeFormula, Term, pooled

# A number, or an expression over the symbols of a `Symbols`.
Size: TypeAlias = int | str

# Longer expressions get a symbol of their own, or a deep model would take quadratic time.
LONGEST_EXPRESSION = 60


class Symbols:
    """Hands out symbols, and knows which of them follow from the shapes of the inputs."""

    def __init__(self) -> None:
        self._terms: dict[Term, int] = {}
        self._by_index: list[Term] = []
        self._compiled: dict[Size, int | None] = {}
        self._members: dict[Size, frozenset[Size]] = {}
        self._broadcasts: dict[frozenset[Size], str] = {}
        self._labels: dict[Size, str | None] = {}
        self._count = 0

    def unknown(self) -> str:
        self._count += 1
        return f"u{self._count}"

    def input_size(self, name: str, axis: int, label: str | None, default: int | None) -> str:
        # Never shared between axes of the same name: callers may give them different sizes.
        symbol = self._symbol(self._term("input", name, axis, default))
        self._labels[symbol] = label
        return symbol

    def label(self, size: Size) -> int | str | None:
        """The size as a spec shows it: a number, the model's name for it, or None."""
        return size if isinstance(size, int) else self._labels.get(size)

    def shortened(self, size: Size) -> Size:
        if isinstance(size, int) or len(size) <= LONGEST_EXPRESSION:
            return size
        return self._symbol(self._compile(size))

    def sliced(self, size: Size, start: Size, end: Size, step: Size) -> str:
        return self._symbol(self._apply("sliced", map(self._compile, (size, start, end, step))))

    def pooled(self, size: Size, extra: int, stride: int) -> Size:
        """`extra` is the padding less the span of the kernel."""
        if isinstance(size, int):
            return pooled(size + extra, stride)
        room = self._apply("Add", (self._compile(size), self._compile(extra)))
        return self._symbol(self._apply("pooled", (room, self._compile(stride))))

    def reshaped(self, wanted: str, zero_means: Size | None) -> str:
        """The size that a Reshape makes of a computed one, which may turn out to be 0 or -1."""
        terms = [self._compile(wanted)]
        if zero_means is not None and (term := self._compile(zero_means)) is not None:
            terms.append(term)
        symbol = self._symbol(self._apply("reshaped", terms))
        if zero_means is not None and self.label(wanted) == self.label(zero_means):
            self._labels[symbol] = self._labels.get(wanted)
        return symbol

    def broadcast(self, sizes: Iterable[Size]) -> Size:
        members = frozenset[Size]().union(*(self._members.get(size, {size}) for size in sizes)) - {1}
        if fixed := [size for size in members if isinstance(size, int)]:
            return fixed[0]
        if len(members) < 2:
            return next(iter(members), 1)
        if members not in self._broadcasts:
            symbol = self._symbol(self._apply("broadcast", map(self._compile, sorted(members, key=str))))
            self._broadcasts[members] = symbol
            if len(members) < 16:  # an ever larger set would make a long chain quadratic
                self._members[symbol] = members
            labels = {self._labels.get(member) for member in members}
            self._labels[symbol] = labels.pop() if len(labels) == 1 else None
        return self._broadcasts[members]

    def formula(self, parts: Iterable[str | tuple[Size, ...]]) -> ShapeFormula | None:
        compiled: list[str | tuple[int, ...]] = []
        for part in parts:
            if isinstance(part, str):
                compiled.append(part)
                continue
            indices = tuple(index for index in map(self._compile, part) if index is not None)
            if len(indices) < len(part):
                return None
            compiled.append(indices)
        needed = self._reachable(index for part in compiled if isinstance(part, tuple) for index in part)
        place = {index: position for position, index in enumerate(needed)}
        terms = [self._by_index[index] for index in needed]
        return ShapeFormula(
            tuple((term[0], *map(place.get, term[1:])) if term[0] in OPERATIONS else term for term in terms),
            tuple(part if isinstance(part, str) else tuple(place[at] for at in part) for part in compiled),
        )

    def _reachable(self, roots: Iterable[int]) -> list[int]:
        pending, seen = list(roots), set()
        while pending:
            if (index := pending.pop()) not in seen:
                seen.add(index)
                operation, *arguments = self._by_index[index]
                pending += arguments if operation in OPERATIONS else ()
        return sorted(seen)

    def _symbol(self, index: int | None) -> str:
        if index is None:
            return self.unknown()
        self._compiled[f"s{index}"] = index
        return f"s{index}"

    def _term(self, *term: Any) -> int:
        if term not in self._terms:
            self._terms[term] = len(self._by_index)
            self._by_index.append(term)
        return self._terms[term]

    def _apply(self, operation: str, arguments: Iterable[int | None]) -> int | None:
        known = list(arguments)
        return None if None in known or operation not in OPERATIONS else self._term(operation, *known)

    def _compile(self, size: Size) -> int | None:
        """The index of the size's term, or None if it depends on something other than input shapes."""
        if size not in self._compiled:
            try:
                self._compiled[size] = self._translate(ast.parse(str(size), mode="eval").body)
            except SyntaxError:
                self._compiled[size] = None
        return self._compiled[size]

    def _translate(self, node: ast.expr) -> int | None:
        match node:
            case ast.Constant(int(number)):
                return self._term("number", number)
            case ast.Name(symbol):
                return self._compiled.get(symbol)
            case ast.BinOp(left, operator, right):
                return self._apply(type(operator).__name__, map(self._translate, (left, right)))
            case ast.UnaryOp(sign, operand):
                return self._apply(type(sign).__name__, [self._translate(operand)])
            case ast.Call(ast.Name(function), arguments):
                return self._apply(function, map(self._translate, arguments))
        return None
