"""Systematic errors in a sinogram, which the image absorbs and held-out views share.

Each function returns None if its error is not significant.
"""

import numpy as np

from altmin.core.arrays import Array
from altmin.core.residuals import MIN_Z_SCORE
from altmin.imaging._ct.problem import CTProblem
from altmin.imaging.artefacts import Artefact

# Stripes have at least this multiple of the power that independent residuals leave in their mean
# over the views. On the structured benchmark it is under 2 without stripes, and over 12 with them.
MIN_STRIPE_RATIO = 4
# The outermost cell sees air if it has this fraction of the next cell's value. The chords of an
# object that fills the disc give at most √(1/2).
MIN_AIR_FLATNESS = 0.85
# The first and last views disagree if both have this multiple of the median view's residual
# energy. On the structured benchmark, no view of a consistent scan exceeds 3.
MIN_CLOSURE_RATIO = 4
# The regression over views needs this many.
MIN_REGRESSION_VIEWS = 8


def extract_stripes(residual: Array) -> Array:
    """Return the mean of `residual` over the views, or zeros if chance explains it."""
    stripes = residual.mean(1, keepdims=True)
    chance_power = np.mean(residual**2) / residual.shape[1]
    return stripes * (np.mean(stripes**2) > MIN_STRIPE_RATIO * chance_power)


def find_artefacts(problem: CTProblem, residual: Array, stripes: Array) -> list[Artefact]:
    """Return the systematic errors in `problem.values`, the final `residual` and its `stripes`."""
    rings = Artefact(
        problem.compute_image_energy(stripes),
        "residuals that all views share, as ring artefacts do; check the flat field for dead cells",
    )
    others = _find_nonlinearity(problem), _find_offset(problem), _find_drift(problem, residual)
    return [rings, *filter(None, others)]


def _find_nonlinearity(problem: CTProblem) -> Artefact | None:
    """Fit true line integrals ``y + β y²``, whose sum must be the same in every parallel view."""
    values = problem.values.astype(float)
    view_count = values.shape[1]
    if problem.geometry.source_distance is not None or view_count < MIN_REGRESSION_VIEWS:
        return None
    sums = values.sum(0) - values.sum(0).mean()
    squares = (values**2).sum(0) - (values**2).sum(0).mean()
    if not squares.any():
        return None
    beta = -float(sums @ squares / (squares @ squares))
    residual_variance = np.sum((sums + beta * squares) ** 2) / (view_count - 2)
    if beta <= MIN_Z_SCORE * (residual_variance / (squares @ squares)) ** 0.5:
        return None
    return Artefact(
        problem.compute_image_energy(beta * values**2),
        "long paths that attenuate too little; correct beam hardening, scatter or saturation",
    )


def _find_offset(problem: CTProblem) -> Artefact | None:
    """Measure the level of the rays that miss the object, at the ends of the detector."""
    profile = problem.values.mean(1)
    outer = profile[[0, -1]]
    if (np.abs(outer) <= MIN_AIR_FLATNESS * np.abs(profile[[1, -2]])).all():
        return None
    return Artefact(
        problem.compute_image_energy(np.full((len(profile), 1), np.abs(outer).min())),
        "rays through air that are not zero; check the flat field",
    )


def _find_drift(problem: CTProblem, residual: Array) -> Artefact | None:
    """Compare the ends of the scan, the only views that a gradual change makes inconsistent."""
    angles = problem.geometry.angles
    energies = problem.compute_view_energies(residual)
    end_energy = float(energies[[angles.argmin(), angles.argmax()]].min())
    if end_energy <= MIN_CLOSURE_RATIO * np.median(energies):
        return None
    return Artefact(
        end_energy,
        "first and last views that disagree; check `angles`, `centre` and whether the object moved",
    )
