"""Resumption of an algorithm from a checkpoint, in another process."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from altmin.core.driver import DriverOptions, State


class ResumeTracker(NamedTuple):
    """The state to resume from, if any, and a function that records each later one.

    An algorithm starts from `saved_state` unless that is None, and calls `record` at each point
    from which it could resume. A recorded state holds everything that the following steps depend
    on, except the random generator, and must not be modified afterwards.
    """

    saved_state: Any = None
    record: Callable[[Any], None] = lambda _: None


NO_RESUME = ResumeTracker()


def make_resumable(
    method: Callable[[ResumeTracker], Iterator[State]],
    rng: np.random.Generator,
    options: DriverOptions,
) -> Iterator[State]:
    """Yield the states of `method`, each with the data needed to resume after it.

    With a saved checkpoint, `method` restarts at its last recorded state, and the steps between
    that and the checkpoint are replayed without being yielded.
    """
    if not options.store:
        yield from method(NO_RESUME)
        return
    resume_state, rng_state, replay_count = options.restore_resume_state() or (
        None,
        rng.bit_generator.state,
        0,
    )
    rng.bit_generator.state = rng_state
    step_count = 0

    def record_state(new_state: Any) -> None:
        nonlocal resume_state, rng_state, step_count
        resume_state = new_state
        rng_state = rng.bit_generator.state
        step_count = 0

    for count, state in enumerate(method(ResumeTracker(resume_state, record_state))):
        step_count += 1
        if count >= replay_count:
            yield replace(state, resume=(resume_state, rng_state, step_count))
