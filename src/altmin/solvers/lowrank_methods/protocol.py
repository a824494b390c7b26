"""The interface that the low-rank reference methods, and custom methods, use of a problem."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle
from typing import Any, Protocol, Self

import numpy as np

from altmin.core.arrays import Array
from altmin.core.context import Method
from altmin.core.driver import DriverOptions, State
from altmin.core.lowrank import LowRank
from altmin.core.validation import check_count


class SensingProblem(Protocol):
    """Linear measurements ``y = A(X)`` of a matrix X."""

    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def rng(self) -> np.random.Generator: ...

    @property
    def start(self) -> LowRank | None:
        """The user's initial estimate, if any."""

    @property
    def step(self) -> float:
        """The scalar that makes ``step * A*(A(X))`` close to X for a typical low-rank X."""

    @property
    def lipschitz(self) -> float:
        """The largest eigenvalue of A*A."""

    def residual(self, estimate: LowRank) -> Array:
        """Return ``A(estimate) − y``."""

    def adjoint(self, values: Array) -> Any:
        """Return ``A*(values)``: an object with `shape`, `dtype`, ``@``, ``.T``, scalar ``*``."""

    def spectral_start(self, rank: int) -> LowRank:
        """Return an initial estimate of `rank` from the top singular vectors of A*(y)."""

    def best_left(self, estimate: LowRank) -> Array:
        """Return the least-squares left factor for ``estimate.right``, from ``estimate.left``."""

    def best_right(self, estimate: LowRank) -> Array:
        """Return the least-squares right factor for ``estimate.left``, from ``estimate.right``."""

    def split(self, count: int) -> list[Self]:
        """Return problems on `count` disjoint random subsets of the measurements."""


def is_psd(problem: SensingProblem) -> bool:
    """Return whether X is positive semi-definite, from the optional attribute `psd`."""
    return bool(getattr(problem, "psd", False))


def get_initial_estimate(problem: SensingProblem, rank: int) -> LowRank:
    """Return the user's start truncated to `rank`, or else the spectral start."""
    return problem.spectral_start(rank) if problem.start is None else problem.start.truncated(rank)


def cycle_subproblems(
    problem: SensingProblem, subset_count: int | None
) -> Iterator[SensingProblem]:
    """Cycle through `subset_count` disjoint subproblems, or repeat `problem` if it is None."""
    check_count("fresh_samples", subset_count)
    return cycle(problem.split(subset_count) if subset_count else [problem])


def run_restartable(
    method: Method, problem: Any, rank: int | None, options: DriverOptions
) -> Iterator[State[LowRank, Any]]:
    """Yield the states of `method`, starting from the checkpoint's estimate if there is one."""
    user_start = problem.start
    problem.start = options.restore_resume_state() or user_start
    for state in method(problem, rank):
        problem.start = user_start
        yield replace(state, resume=state.estimate)
