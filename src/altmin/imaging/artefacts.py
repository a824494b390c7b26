"""Errors that held-out measurements do not show, and how a verdict reports them."""

from collections.abc import Sequence
from typing import NamedTuple

from altmin.core.assessment import DEFAULT_REMEDY, Assessment
from altmin.core.result import Verdict

# An artefact is named as the cause from this fraction of the squared error: half of its norm.
MIN_CAUSE_FRACTION = 0.25
# A smaller relative error needs no cause.
MIN_EXPLAINED_ERROR = 0.01


class Artefact(NamedTuple):
    """A part of an image's error, with its likely cause."""

    energy: float
    """The squared norm of that part, in internal units."""
    cause: str
    """A noun phrase, followed by what to check."""


def assess_error(
    holdout_energy: float,
    artefacts: Sequence[Artefact],
    image_energy: float,
    remedy: str = DEFAULT_REMEDY,
) -> Assessment[None]:
    """Add `artefacts` to the squared error `holdout_energy`, and name the largest if it matters."""
    total = holdout_energy + sum(artefact.energy for artefact in artefacts)
    error = (total / image_energy) ** 0.5 if image_energy else 1.0
    reason = f"The estimated relative error is about {100 * error:.2g}%"
    largest = max(artefacts, default=None)
    if largest and error >= MIN_EXPLAINED_ERROR and largest.energy > MIN_CAUSE_FRACTION * total:
        part = error * (largest.energy / total) ** 0.5
        remedy = f"an error of {part:.1%} comes from {largest.cause}"
        reason += f": {remedy}"
    return Assessment(Verdict.APPROXIMATE, f"{reason}.", error, remedy=remedy)
