"""aionn's pytest plugin. It lives outside the package, so that only a test which uses it imports aionn."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping, Sequence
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


@pytest.fixture(scope="session")
def aionn_shared_options() -> Mapping[str, Any]:
    """The arguments of `aionn_shared_engine`. Override it in a conftest.py, with session scope."""
    return {}


@pytest.fixture(scope="session")
def aionn_shared_engine(aionn_shared_options: Mapping[str, Any]) -> Iterator[aionn.Engine]:
    """One `aionn.Engine` for the whole run, on which a module- or session-scoped fixture can load a model.

    A test that leaves an execution in flight fails, and that work is cancelled before the next test.
    """
    from aionn import Engine
    from aionn.testing.threads import run_apart

    engine = Engine(**aionn_shared_options)
    run_apart(engine.__aenter__, _CLOSE_SECONDS, "opening the devices of aionn_shared_engine")
    yield engine
    run_apart(engine.aclose, _CLOSE_SECONDS, "closing aionn_shared_engine")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    # Not at teardown: by then the async plugin may have cancelled the leaked tasks, and so hidden them.
    result = yield
    if (engine := item.stash.get(_WATCHED, None)) is not None:
        _fail_for_leaks(engine.in_flight, "aionn_engine")
    return result


@pytest.hookimpl(wrapper=True, specname="pytest_runtest_call")
def pytest_runtest_call_on_a_shared_engine(item: pytest.Item) -> Generator[None, object, object]:
    engine = getattr(item, "funcargs", {}).get("aionn_shared_engine")
    markers = [marker.kwargs for marker in item.iter_markers("aionn") if "allow_leaks" in marker.kwargs]
    if engine is None or (markers and markers[0]["allow_leaks"]):
        return (yield)
    from aionn.testing.leaks import calls_in_flight, cancel_and_wait
    from aionn.testing.threads import run_apart

    # What a fixture or an earlier test has started is not this test's.
    earlier = calls_in_flight(engine)
    try:
        result = yield
    finally:
        if leaked := calls_in_flight(engine) - earlier:
            run_apart(
                lambda: cancel_and_wait(leaked), _CLOSE_SECONDS, "cancelling the work that a test leaked"
            )
    _fail_for_leaks(len(leaked), "aionn_shared_engine")
    return result


def _fail_for_leaks(leaked: int, fixture: str) -> None:
    if leaked:
        pytest.fail(
            f"the test leaked work: {leaked} execution(s) of {fixture} had not ended when it returned. "
            "Await each one, or cancel it and await that.",
            pytrace=False,
        )
