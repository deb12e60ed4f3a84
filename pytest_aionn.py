"""aionn's pytest plugin. It lives outside the package, so that only a test which uses it imports aionn."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import aionn

_WATCHED: pytest.StashKey[aionn.Engine] = pytest.StashKey()
_CLOSE_SECONDS = 60


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "aionn(*, devices=(), allow_leaks=False, **options): the arguments of the aionn_engine fixture",
    )


@pytest.fixture
def aionn_devices() -> Sequence[str | aionn.Device]:
    """The devices of `aionn_engine`. Override it, or use `@pytest.mark.aionn(devices=[...])`."""
    return ()


@pytest.fixture
def aionn_engine(
    request: pytest.FixtureRequest, aionn_devices: Sequence[str | aionn.Device]
) -> Iterator[aionn.Engine]:
    """A fresh `aionn.Engine`. The test fails if an execution is still in flight when it returns.

    The fixture is synchronous and the engine belongs to no loop, so it suits every async plugin.
    """
    from aionn import Engine
    from aionn.testing.threads import run_apart

    options: dict[str, Any] = {"devices": aionn_devices}
    for marker in reversed(list(request.node.iter_markers("aionn"))):
        if marker.args:
            pytest.fail("the aionn marker takes only keywords, such as devices=[...]", pytrace=False)
        options.update(marker.kwargs)
    allow_leaks = options.pop("allow_leaks", False)
    engine = Engine(**options)
    run_apart(engine.__aenter__, _CLOSE_SECONDS, "opening the devices of aionn_engine")
    if not allow_leaks:
        request.node.stash[_WATCHED] = engine
    yield engine
    if _WATCHED in request.node.stash:
        del request.node.stash[_WATCHED]
    run_apart(engine.aclose, _CLOSE_SECONDS, "closing aionn_engine")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    # Not at teardown: by then the async plugin may have cancelled the leaked tasks, and so hidden them.
    result = yield
    engine = item.stash.get(_WATCHED, None)
    if engine is not None and (leaked := engine.in_flight):
        pytest.fail(
            f"the test leaked work: {leaked} execution(s) of aionn_engine had not ended when it returned. "
            "Await each one, or cancel it and await that.",
            pytrace=False,
        )
    return result
