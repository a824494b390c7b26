"""The result type that the imaging solvers share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from altmin.core.arrays import Array, compute_rms
from altmin.core.assessment import Assessment, decide_verdict, exceeds_error_limit
from altmin.core.result import Result, Verdict
from altmin.io.formatting import format_names


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ImageResult(Result[Array]):
    """An image (y, x) or a series (frames, y, x), in the data's own units."""

    naive: Array
    """The baseline reconstruction, with the shape of the estimate."""
    naive_method: str
    """The name of the baseline, such as "zero filling"."""
    regularisation: float | None = None
    """The strength of the prior, in the units of the image."""
    holdout_error: float | None = None
    """The relative error on held-out measurements."""

    def summary(self) -> dict[str, Any]:
        fields = {"regularisation": self.regularisation, "holdout_error": self.holdout_error}
        return super().summary() | fields


def stack_results[Slice: ImageResult](results: list[Slice], slices: Sequence[int]) -> Slice:
    """Stack the `results` of the slices with indices `slices`, and assess the whole volume.

    Each slice counts by its energy, so an empty one has no effect on the verdict. The fields that
    differ by slice are those of the slice with the most energy, which the reason names.
    """
    magnitudes = np.array([compute_rms(result.estimate) for result in results])
    energies = (magnitudes / magnitudes.max()) ** 2 if magnitudes.any() else np.ones(len(results))
    numbers = np.add(slices, 1)
    assessment = _assess_stack(results, energies / energies.sum(), numbers)
    verdict, reason = decide_verdict(assessment)
    brightest = int(energies.argmax())
    return replace(
        results[brightest],
        estimate=np.stack([result.estimate for result in results], -3),
        naive=np.stack([result.naive for result in results], -3),
        verdict=verdict,
        reason=f"{reason} The settings and history are those of slice {numbers[brightest]}.",
        error_estimate=assessment.error_estimate,
        noise_level=float(np.median([result.noise_level for result in results])),
        converged=all(result.converged for result in results),
        interrupted=any(result.interrupted for result in results),
    )


def _assess_stack(
    results: Sequence[ImageResult], energy_fractions: Array, numbers: Array
) -> Assessment[None]:
    """Pool the error estimates of `results`. A slice without one counts as entirely wrong."""
    errors = np.array([result.error_estimate for result in results], float)
    is_unknown = np.isnan(errors)
    squared_errors = np.where(is_unknown, 1, errors**2) * energy_fractions
    error = float(squared_errors.sum()) ** 0.5
    is_unreliable = np.array([result.verdict is Verdict.UNRELIABLE for result in results])
    unreliable_fraction = float(energy_fractions[is_unreliable].sum())
    names = format_names([str(number) for number in numbers[is_unreliable]])
    summary = f"slices with {unreliable_fraction:.1%} of the energy are unreliable ({names})"
    worst = int(np.where(is_unreliable, squared_errors, -1).argmax())
    worst_reason = results[worst].reason.removesuffix(".")
    cause = f"{summary}; for slice {numbers[worst]}, {worst_reason[0].lower()}{worst_reason[1:]}"
    if exceeds_error_limit(unreliable_fraction**0.5):
        reason = f"{cause[0].upper()}{cause[1:]}."
        return Assessment(Verdict.UNRELIABLE, reason, None if is_unknown.any() else error)
    if all(
        result.verdict is Verdict.EXACT or not fraction
        for result, fraction in zip(results, energy_fractions, strict=True)
    ):
        return Assessment(Verdict.EXACT, "Every slice with any signal is exact.", error)
    reason = f"The estimated relative error of the whole stack is about {100 * error:.2g}%"
    if is_unreliable.any():
        reason += f"; {summary}"
    return Assessment(Verdict.APPROXIMATE, f"{reason}.", error, remedy=cause)
