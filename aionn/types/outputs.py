"""`Outputs`: the results of a call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

from aionn.types.errors import BadDataError
from aionn.types.report import Report


class Outputs(Mapping[str, Any]):
    """A model's results by name, in the model's order or in the one that the call chose."""

    __slots__ = ("_gaps", "_report", "_values")

    def __init__(self, values: dict[str, Any], report: tuple[Any, ...], gaps: Any = None) -> None:
        self._values = values
        # A function and its arguments. A report costs a tenth of a tiny run, and even a `partial` shows.
        self._report = report
        # What its chain has left unwritten in buffers, for the stages after it.
        self._gaps = gaps

    @property
    def report(self) -> Report:
        """Where the call ran, what it tried, and how long each part took."""
        make, *arguments = self._report
        report: Report = make(*arguments)
        return report

    def _only(self, names: list[str]) -> Outputs:
        return Outputs({name: self._values[name] for name in names}, self._report)

    def __reduce__(self) -> tuple[Any, ...]:
        return Outputs, (self._values, (replace, self.report))

    def __getitem__(self, name: str) -> Any:
        try:
            return self._values[name]
        except KeyError:
            hint = " Ask by name, or unpack .values()." if isinstance(name, int) else ""
            raise KeyError(
                f"no output {name!r}: the model's outputs are {list(self._values)}.{hint}"
            ) from None

    def __array__(self, *_arguments: object, **_options: object) -> NoReturn:
        # NumPy would make an array of the names.
        raise BadDataError(
            f"this holds all outputs of a call. Pick one by its name, of {list(self._values)}."
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Outputs({self._values!r})"
