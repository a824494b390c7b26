"""The result type that all solvers return."""

import inspect
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from numpy.typing import DTypeLike

from altmin.core.arrays import Array, get_float_info
from altmin.core.errors import InterruptedWarning, UnreliableWarning
from altmin.core.interrupts import get_interrupt_scope, open_interrupt_scope
from altmin.core.lowrank import LowRank
from altmin.core.records import Key

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Verdict(StrEnum):
    """Whether to trust an estimate, decided without the truth."""

    EXACT = "exact"
    APPROXIMATE = "approximate"
    UNRELIABLE = "unreliable"


def get_working_precision(dtype: DTypeLike) -> float:
    """Return the relative residual up to which an estimate reproduces its measurements."""
    return 1e-9 if get_float_info(dtype).bits == 64 else 2e-6


@dataclass(frozen=True, eq=False)
class History:
    """One value for each iteration of a solve."""

    seconds: Annotated[Array, Key("seconds")]
    calls: Annotated[Array, Key("calls")]
    """Passes over the measurements so far."""
    residual: Annotated[Array, Key("residual")]
    """The norm of the residual, relative to that of the measurements."""
    error: Annotated[Array | None, Key("error")]
    """The relative error, where the solver was given `truth`."""

    def __len__(self) -> int:
        return len(self.seconds)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result[Estimate: (LowRank, Array)]:
    """An estimate, with a verdict on it.

    Attributes
    ----------
    estimate
        An array or a `LowRank`, in the user's units.
    verdict, reason
        "exact", "approximate" or "unreliable", and one sentence on the cause and the remedy.
    error_estimate
        The estimated relative error against the noise-free truth, or None if it is unknown.
    noise_level
        The estimated standard deviation of the measurement noise.
    method
        The name of the algorithm.
    converged, interrupted
        How the run ended. A wrong estimate can converge too.
    history
        The time, the passes over the data, the residual and the error at each iteration.
    """

    estimate: Annotated[Estimate, Key("estimate")]
    verdict: Annotated[Verdict, Key("verdict")]
    reason: Annotated[str, Key("reason")]
    error_estimate: Annotated[float | None, Key("error_estimate")]
    noise_level: Annotated[float, Key("noise_level")]
    method: Annotated[str, Key("method")]
    converged: Annotated[bool, Key("converged")]
    interrupted: Annotated[bool, Key("interrupted")]
    history: Annotated[History, Key("history")]

    @property
    def iterations(self) -> int:
        return len(self.history)

    def summary(self) -> dict[str, Any]:
        """Return the fields that are not arrays, ready for JSON."""
        rank: dict[str, int] = (
            {"rank": self.estimate.rank} if isinstance(self.estimate, LowRank) else {}
        )
        return {
            "verdict": str(self.verdict),
            "reason": self.reason,
            "shape": list(self.estimate.shape),
            **rank,
            "error_estimate": self.error_estimate,
            "noise_level": self.noise_level,
            "method": self.method,
            "converged": self.converged,
            "interrupted": self.interrupted,
            "iterations": self.iterations,
            "seconds": float(self.history.seconds[-1]),
        }

    def plot(self) -> "Figure":
        """Return a Matplotlib figure of the convergence and of the evidence for the verdict."""
        from altmin import report

        return report.plot(self)

    def warn_if_unreliable(self) -> Self:
        """Warn at the user's call site if the result is unreliable or interrupted. Return self."""
        scope = get_interrupt_scope()
        if scope and scope.is_interrupted:
            return self  # `return_on_interrupt` announces the final result.
        if self.interrupted:
            message = "The solve was interrupted: the result holds its best iterate so far."
            warnings.warn(message, InterruptedWarning, stacklevel=_get_caller_stacklevel())
        if self.verdict is Verdict.UNRELIABLE:
            warnings.warn(self.reason, UnreliableWarning, stacklevel=_get_caller_stacklevel())
        return self

    def _mark_unreliable(self, reason: str) -> Self:
        """Return a copy with no confirmed verdict. A subclass updates its copies of the verdict."""
        return replace(self, verdict=Verdict.UNRELIABLE, reason=reason, error_estimate=None)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.estimate.shape}, {self.verdict}: {self.reason}>"


def return_on_interrupt[**Parameters, Solution: "Result[Any]"](
    solver: Callable[Parameters, Solution],
) -> Callable[Parameters, Solution]:
    """Make a solver function return its best iterate at the first interrupt, with a warning.

    A solver that is called within another `InterruptScope` leaves the decision to that scope.
    """

    @wraps(solver)
    def solve(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Solution:
        if get_interrupt_scope():
            return solver(*args, **kwargs)
        with open_interrupt_scope(returns_iterate=True) as scope:
            result = solver(*args, **kwargs)
        if not scope.is_interrupted:
            return result
        # A verdict allows for a truncated main run, but not for a truncated refit or pilot fit.
        if scope.truncated_run_count > result.interrupted:
            reason = (
                "The solve was interrupted before all of its fits had finished, so the estimate "
                "is unverified: run it to completion."
            )
            result = result._mark_unreliable(reason)
        return replace(result, interrupted=True).warn_if_unreliable()

    return solve


def _get_caller_stacklevel() -> int:
    """Return the `stacklevel` of the first frame outside this package."""
    package_prefix = f"{Path(__file__).parents[1]}{os.sep}"
    frame = inspect.currentframe()
    depth = 0
    while frame and frame.f_code.co_filename.startswith(package_prefix):
        frame = frame.f_back
        depth += 1
    return depth
