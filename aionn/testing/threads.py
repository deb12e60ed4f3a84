"""Running a coroutine from a synchronous test, whatever loops its thread has."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def start_apart(function: Callable[[], T]) -> Future[T]:
    """Call `function` on a daemon thread, so that one which hangs does not hold up exit."""
    future: Future[T] = Future()

    def main() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=main, name="aionn-testing", daemon=True).start()
    return future


def result_within(future: Future[T], seconds: float, doing: str) -> T:
    try:
        future.exception(seconds)
    except TimeoutError:
        raise AssertionError(f"{doing} did not end within {seconds:g} s") from None
    return future.result()


def run_apart(function: Callable[[], Coroutine[Any, Any, T]], seconds: float, doing: str) -> T:
    """Run a coroutine function on a new loop in a new thread, and fail if it hangs."""
    return result_within(start_apart(lambda: asyncio.run(function())), seconds, doing)
