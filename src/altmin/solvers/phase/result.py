"""The result of phase retrieval."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from altmin.backends.device_results import preserve_device
from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.core.records import Key
from altmin.core.result import Result, Verdict
from altmin.metrics import aligned
from altmin.solvers.phase.problem import PhaseProblem

PHASE_AMBIGUITY = "global phase"
CONJUGATE_AMBIGUITY = "global phase, conjugate"
FOURIER_AMBIGUITY = "global phase, shift, twin"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PhaseResult(Result[Array]):
    """Recovered signals. The verdict of a batch is that of its worst signal."""

    verdicts: Annotated[Array, Key("verdicts")]
    """Each signal's verdict, as a string. This and the next two arrays have the batch shape."""
    error_estimates: Annotated[Array, Key("error_estimates")]
    """Each signal's estimated relative error, or NaN if it is unreliable."""
    noise_levels: Annotated[Array, Key("noise_levels")]
    """Each signal's noise standard deviation, in the units of y."""
    sparsity: Annotated[int | None, Key("sparsity")]
    """The largest number of non-zero entries or coefficients in a signal; None if dense."""
    noise_model: Annotated[str, Key("noise_model")]
    """"gaussian" on y as given; for intensities also "poisson", or "mixed" if it is both."""
    ambiguity: Annotated[str, Key("ambiguity")]
    """The transformations that preserve the magnitudes, which the verdict ignores."""

    @preserve_device()
    def aligned(self, reference: ArrayLike) -> Array:
        """Return the estimate, with each signal's `ambiguity` resolved to match `reference`."""
        return align_signals(self.estimate, reference, self.verdicts.ndim, self.ambiguity)

    def _mark_unreliable(self, reason: str) -> Self:
        verdicts = np.full(self.verdicts.shape, Verdict.UNRELIABLE.value)
        errors = np.full(self.verdicts.shape, np.nan)
        return replace(super()._mark_unreliable(reason), verdicts=verdicts, error_estimates=errors)

    def summary(self) -> dict[str, Any]:
        metadata = {name: getattr(self, name) for name in ("sparsity", "noise_model", "ambiguity")}
        if self.verdicts.ndim:
            metadata |= {
                f"{verdict}_signals": int((self.verdicts == verdict.value).sum())
                for verdict in Verdict
            }
        return super().summary() | metadata


def get_ambiguity(problem: PhaseProblem) -> str:
    """Return the value of `PhaseResult.ambiguity` for `problem`."""
    if problem.is_fourier:
        return FOURIER_AMBIGUITY
    return CONJUGATE_AMBIGUITY if problem.operator.has_conjugate_ambiguity else PHASE_AMBIGUITY


def align_signals(estimate: Array, reference: ArrayLike, batch_ndim: int, ambiguity: str) -> Array:
    """Align each signal with its reference. The first `batch_ndim` axes index the signals."""
    if np.shape(reference) != estimate.shape:
        raise InputError(f"Expected signals of shape {estimate.shape}, not {np.shape(reference)}.")
    pairs = zip(
        *(np.reshape(x, (-1, *estimate.shape[batch_ndim:])) for x in (estimate, reference)),
        strict=True,
    )
    options = {
        "fourier": ambiguity == FOURIER_AMBIGUITY,
        "conjugate": ambiguity == CONJUGATE_AMBIGUITY,
    }
    return np.reshape([aligned(*pair, **options) for pair in pairs], estimate.shape)
