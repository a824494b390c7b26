"""Phase retrieval as matrix sensing."""

from collections.abc import Iterator

import numpy as np

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array
from altmin.core.driver import State
from altmin.core.errors import InputError
from altmin.operators import RankOne
from altmin.solvers.lowrank_methods.trace_norm import trace_norm
from altmin.solvers.phase.problem import OneSignal
from altmin.solvers.sensing.scaling import normalize_problem

# The largest n for which the n × n lifted problem is solved.
MAX_SIGNAL_SIZE = 1024


def phaselift(problem: OneSignal, *, weight: float | None = None) -> Iterator[State[Array, None]]:
    """PhaseLift (Candès, Strohmer and Voroninski, 2013).

    It minimises trace(X) subject to ``a X aᴴ = y²`` and X ⪰ 0, and returns the leading
    eigenvector. For noisy data, `weight` makes the trace a penalty, as in `trace_norm`.
    """
    if problem.shape[1] > MAX_SIGNAL_SIZE:
        raise InputError(
            f"phaselift works on an n × n matrix, so it takes signals of up to {MAX_SIGNAL_SIZE:,} "
            f"entries, not {problem.shape[1]:,}. Use method='auto'."
        )
    real = problem.dtype.kind != "c"
    vectors = problem.matrix()
    A = RankOne(vectors if real else vectors.astype(problem.dtype))
    scaling, lifted_problem = normalize_problem(
        A,
        problem.intensities,
        None,
        ThreadExecutor(1),
        problem.rng,
        psd=True,
        real=real,
        whiten=False,
    )
    for state in trace_norm(lifted_problem, weight=weight):
        rank_one = scaling.to_user_units(state.estimate).truncated(1)
        left_norm = np.linalg.norm(rank_one.left)
        x = rank_one.left[:, 0] * (np.linalg.norm(rank_one.right) / (left_norm or 1)) ** 0.5
        yield State(x, problem.residual(x), stoppable=False)
