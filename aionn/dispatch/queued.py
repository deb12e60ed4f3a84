"""The choice of a short way for a call that has to wait."""

from __future__ import annotations

from aionn.dispatch.job import PlainJob
from aionn.dispatch.model import LoadedModel
from aionn.dispatch.observers import is_watched
from aionn.dispatch.seat import PlainSeat
from aionn.execution.options import Options
from aionn.execution.profiles import Profile
from aionn.execution.runner import Values

Plain = PlainJob | PlainSeat


def start_plain(model: LoadedModel, inputs: Values, profile: Profile, options: Options) -> Plain | None:
    """None if the call must be an execution from the start."""
    if options.timeout is not None or options.loop_timeout is not None or is_watched(model.runtime):
        return None
    plain: Plain
    batcher, work = model.batcher, model.on_cpu
    if batcher is not None and profile.fit is None and batcher.is_oversized(inputs):
        return None
    if batcher is not None and batcher.has_company():
        if profile.fit is None:
            return None
        plain = PlainSeat(model, batcher, inputs.copy(), profile, profile.fit, options)
    elif work is not None:
        plain = PlainJob(model, work, inputs.copy(), profile, options)
    else:
        return None
    begun = False
    try:
        # Listed first and checked second, while closing and a change of plan do the reverse.
        model.running[plain] = plain
        if model.on_cpu is work and model.refusal is None and model.runtime.refusal is None:
            begun = plain.begin()
    except BaseException:  # Ctrl-C. It may be queued already, or never will be.
        plain.cancel()
        raise
    finally:
        if not begun:
            model.running.pop(plain, None)
            plain.settle()
    return plain if begun else None
