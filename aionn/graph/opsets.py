"""What an op means at each opset version."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from onnx import OperatorSetIdProto, defs


def plain_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def versions(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {plain_domain(entry.domain): entry.version for entry in imports}


@functools.lru_cache(maxsize=4096)
def schema_of(domain: str, op_type: str, version: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, min(version, 2**31 - 1), domain)
    except defs.SchemaError:
        return None


@functools.cache
def _newest_known() -> Mapping[str, int]:
    return {domain: newest for domain, (_, newest) in defs.C.schema_version_map().items()}


def means_the_same(domain: str, op_type: str, version: int, other: int) -> bool:
    """Whether the op has one definition at both versions. Ops that ONNX does not define never change."""
    if version == other:
        return True
    first, second = schema_of(domain, op_type, version), schema_of(domain, op_type, other)
    if first is None or second is None:
        return first is second
    # Nothing can be said of a version that the installed onnx package has never heard of.
    known = max(version, other) <= _newest_known().get(domain, 0)
    return known and first.since_version == second.since_version


# onnx registers all its schemas at the first lookup, with the GIL held. In a load, that would stall the loop.
schema_of("", "Identity", 1)
