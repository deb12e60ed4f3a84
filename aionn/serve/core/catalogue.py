"""The models on offer by name and version, and why others are not."""

from __future__ import annotations

from collections.abc import Iterator

from aionn.serve.core.failures import RequestError, quoted
from aionn.serve.core.served import Served


def no_such_model(name: str) -> RequestError:
    return RequestError(404, f"there is no model {quoted(name)}. /v2/repository/index lists them.")


class Catalogue:
    """`problems` has, by name and version, why a model was not loaded. The version "" stands for all."""

    def __init__(self) -> None:
        # By the version as a URL spells it, in ascending order.
        self._versions: dict[str, dict[str, Served]] = {}
        self.problems: dict[tuple[str, str], str] = {}

    def __iter__(self) -> Iterator[Served]:
        return (served for versions in self._versions.values() for served in versions.values())

    def versions(self, name: str) -> dict[str, Served]:
        if (versions := self._versions.get(name)) is None:
            for (other, _), problem in self.problems.items():
                if other == name:
                    raise RequestError(404, f"model {name!r} is not loaded: {problem}")
            raise no_such_model(name)
        return versions

    def find(self, name: str, version: str | None) -> Served:
        """Without a version, the highest."""
        versions = self.versions(name)
        if not version:
            return next(reversed(versions.values()))
        if version not in versions:
            raise RequestError(404, f"model {name!r} has no version {quoted(version)}, only {list(versions)}")
        return versions[version]

    def choose(self, name: str | None, version: str | None) -> list[Served]:
        """All that match, where nothing matches any."""
        if not name:
            return list(self)
        return [self.find(name, version)] if version else list(self.versions(name).values())

    def put(self, served: Served) -> Served | None:
        """Returns the one that it replaces."""
        versions = self._versions.get(served.name, {})
        ordered = sorted((versions | {served.version: served}).items(), key=lambda item: int(item[0]))
        self._versions[served.name] = dict(ordered)
        return versions.get(served.version)

    def pop(self, name: str, version: int) -> Served | None:
        versions = self._versions.get(name, {})
        served = versions.pop(str(version), None)
        if not versions:
            self._versions.pop(name, None)
        return served
