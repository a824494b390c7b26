"""A benchmark instance, and the registry of the families that generate instances."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps

import numpy as np

from altmin.metrics import relative_error

FAMILIES = {}


@dataclass(frozen=True)
class Problem:
    """A solver call and its noise-free truth."""

    solve: Callable
    truth: np.ndarray
    metric: Callable = relative_error
    """Maps (estimate, truth) to the quantity that the solver's `error_estimate` estimates."""
    error_resolution: float = 0.0
    """The smallest non-zero value of a discrete `metric`."""
    is_single_precision: bool = False

    def compute_error(self, estimate):
        return float(self.metric(estimate, self.truth))


def bind_solver(solver, *arguments, **keywords):
    """Bind a call on one thread. `keywords` describe the measurements, and tune nothing."""
    return partial(solver, *arguments, **keywords, workers=1, progress=False)


def register_family(make_problem):
    """Register ``make_NAME(rng)`` as the family ``MODULE.NAME``, a function of an integer seed."""
    solver_name = make_problem.__module__.rpartition(".")[2]
    name = f"{solver_name}.{make_problem.__name__.removeprefix('make_')}"

    @wraps(make_problem)
    def make_seeded_problem(seed):
        # The name's checksum gives each family an independent random stream.
        return make_problem(np.random.default_rng([zlib.crc32(name.encode()), seed]))

    FAMILIES[name] = make_seeded_problem
    return make_seeded_problem
