"""What the tests of fences share."""

import select

import numpy as np

from tests.support import models


def increment():
    return models.parse("g (float[1] x) => (float[1] y) { y = Add(x, one) }", one=np.float32(1))


def chain(model, head, links):
    """The events of `links` executions, each of which reads the buffer that the one before fills."""
    values = np.zeros((links + 1, 1), np.float32)
    events = [head]
    for at in range(links):
        execution = model.execution({"x": values[at]}, {"y": values[at + 1]})
        events.append(execution.start_compute_with_dependencies([events[-1]]))
    return events[1:]


def readable(event, seconds=0):
    """Blocks the event loop for up to `seconds`."""
    return bool(select.select([event], [], [], seconds)[0])
