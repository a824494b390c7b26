"""The verdict of an MRI reconstruction, from held-out error and from the sampling pattern."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from altmin.core.arrays import Array, abs_squared, compute_rms, draw_gaussian
from altmin.core.assessment import MAX_RELATIVE_ERROR, Assessment, BaselineCheck
from altmin.core.result import Verdict
from altmin.imaging._mri.artefacts import find_ghosts
from altmin.imaging._mri.holdout import ErrorBreakdown, Holdout
from altmin.imaging._mri.problem import MRIProblem, Samples
from altmin.imaging.artefacts import Artefact, assess_error
from altmin.linalg.conjugate_gradient import solve_cg

# Maps a mask of samples to every sample's squared residual, in a fit without the masked ones.
type Refit = Callable[[Array], Array]

# If the missing k-space accounts for a smaller relative error, the baseline check is waived.
MAX_UNRECOVERED_ERROR = MAX_RELATIVE_ERROR / 2
# The factor by which the remote points may make the squared error differ from its estimate before
# a refit measures them: a factor of 2 in the relative error.
MAX_ENERGY_RATIO = 4
# The energy deficit assumes an isotropic spectrum, so it is capped at this multiple of the squared
# error that the test of extrapolation finds: twice its norm.
MAX_DEFICIT_RATIO = 4
# Unfolding is tested only if the missing samples have this multiple of the measured ones' error.
MIN_UNFOLDING_RATIO = 4
# The iteration limit of that test, which is about the number of steps in the final stage.
UNFOLDING_CG_ITERATIONS = 25
# Limits on the largest sidelobe of the point spread function (PSF), relative to its peak. Aliasing
# is coherent if the first two are both exceeded, or if the third is.
# For the union of the frames' masks.
MAX_SIDELOBE = 0.5
# For the same mask with its densely sampled centre suppressed.
MAX_OUTER_SIDELOBE = 0.9
# For the space-time mask: a temporal prior removes an alias that varies, unless it is a full copy.
MAX_SPACE_TIME_SIDELOBE = 0.99


def assess_aliasing(samples: Samples, has_user_maps: bool) -> Assessment[None] | None:
    """Return an unreliable assessment if regular sampling causes coherent aliasing, else None.

    Held-out error cannot detect this, because the aliased image fits held-out samples too.
    """
    if not samples.is_cartesian:
        return None
    mask: Array = samples.counts.max(0) > 0
    remedy = "sample irregularly, or use more coils"
    if len(samples.values) > 1:
        if has_user_maps or mask[np.ix_(*[[-1, 0, 1]] * 2)].all():
            return None
        remedy = "sample the centre fully, or pass `sensitivities`"
    row_taper, column_taper = (
        np.minimum(np.abs(np.fft.fftfreq(side)) * 6, 1) ** 2 for side in mask.shape
    )
    outer_mask = mask * row_taper[:, None] * column_taper + 1e-12
    is_regular = (
        _compute_max_sidelobe(mask[None]) > MAX_SIDELOBE
        and _compute_max_sidelobe(outer_mask[None]) > MAX_OUTER_SIDELOBE
    )
    if is_regular or _compute_max_sidelobe(samples.counts) > MAX_SPACE_TIME_SIDELOBE:
        reason = f"Evenly spaced lines cause coherent aliasing, which no prior removes; {remedy}."
        return Assessment(Verdict.UNRELIABLE, reason)
    return None


def _compute_max_sidelobe(mask: Array) -> float:
    """Return the largest value of the PSF beyond 1/20 of the field of view, over its peak."""
    from scipy.fft import rfftn

    psf = np.abs(rfftn(mask.astype(np.float32)))
    height, width = mask.shape[1:]
    offsets = np.maximum(np.abs(np.fft.fftfreq(height))[:, None], np.fft.rfftfreq(width))
    return float(psf[:, offsets > 1 / 20].max() / psf[0, 0, 0])


def assess_exact_fit(region_count: int, samples: Samples, residual: float) -> Assessment[None]:
    """Assess a piecewise-constant image whose relative `residual` is at working precision."""
    reason = (
        f"A piecewise-constant image with {region_count:,} regions reproduces all "
        f"{len(samples.frames):,} samples to working precision."
    )
    return Assessment(Verdict.EXACT, reason, residual)


def assess_holdout(
    breakdown: ErrorBreakdown | None, images: Array, samples: Samples
) -> Assessment[None]:
    """Assess `images` by their held-out error, plus the errors that it does not show."""
    image_energy = images.size * compute_rms(images) ** 2
    if breakdown is None or not image_energy:
        return Assessment(
            Verdict.UNRELIABLE, "There are too few samples for a held-out test; measure more."
        )
    if not samples.counts[:, 0, 0].any():
        return Assessment(
            Verdict.UNRELIABLE,
            "The centre of k-space was never sampled, so the mean intensity is undetermined.",
        )
    artefacts = [
        Artefact(breakdown.spike_energy, "isolated spikes in k-space; set those samples to NaN"),
        Artefact(
            breakdown.extrapolation_energy, "a region of k-space with no samples; cover more of it"
        ),
    ]
    if samples.is_cartesian and len(images) == 1:
        artefacts.append(find_ghosts(images[0]))
    holdout_energy = breakdown.missing_energy + breakdown.measured_energy
    assessment = assess_error(holdout_energy, artefacts, image_energy)
    missing_error = (breakdown.missing_energy / image_energy) ** 0.5
    # The fit spreads a spike over its held-out neighbours, which invalidates the comparison.
    is_waived = missing_error <= MAX_UNRECOVERED_ERROR or breakdown.spike_energy > 0
    baseline = BaselineCheck(
        breakdown.beats_zero_filling or is_waived,
        "The fit predicts held-out samples no better than the zero-filled baseline, and the "
        f"missing k-space accounts for an error of {missing_error:.0%}; measure more, or try the "
        "default method.",
    )
    reason = assessment.reason
    empty_frames = np.flatnonzero(~samples.counts.any((1, 2)))
    if len(empty_frames):
        reason = (
            f"{reason[:-1]}; it can be larger in {len(empty_frames):,} frames with no samples, "
            f"the first at index {empty_frames[0]}."
        )
    return replace(assessment, reason=reason, baseline=baseline)


def add_extrapolation_error(
    breakdown: ErrorBreakdown, holdout: Holdout, problem: MRIProblem, refit: Refit
) -> ErrorBreakdown:
    """Add the squared error at the remote points of k-space to `breakdown`.

    A prior recovers nearly all of that energy for some images, and none for others, which bounds
    the total error on both sides. If one value is within `MAX_ENERGY_RATIO` of both bounds, the
    energy that the estimate lacks selects it. Otherwise, the recovered fraction is measured by a
    refit without the samples that border on the remote points.
    """
    holdout_energy = breakdown.missing_energy + breakdown.measured_energy
    upper_bound = holdout_energy + breakdown.remote_energy
    if upper_bound <= MAX_ENERGY_RATIO * holdout_energy:
        return breakdown
    lower_bound = holdout_energy - breakdown.deficit_energy
    if upper_bound <= MAX_ENERGY_RATIO**2 * lower_bound:
        # The error of a shrinkage estimate is nearly orthogonal to it, so their energies add.
        total_energy = np.clip(
            upper_bound - breakdown.recovered_remote_energy,
            upper_bound / MAX_ENERGY_RATIO,
            lower_bound * MAX_ENERGY_RATIO,
        )
        return replace(breakdown, extrapolation_energy=float(total_energy) - holdout_energy)
    is_boundary = holdout.select_boundary()
    if not is_boundary.any() or is_boundary.all():
        return replace(breakdown, extrapolation_energy=breakdown.remote_energy)
    noise = holdout.coil_count * breakdown.noise_variance
    error = refit(is_boundary)[is_boundary].mean() - noise
    signal = abs_squared(problem.values[:, is_boundary]).sum(0).mean() - noise
    energy = breakdown.remote_energy * (float(np.clip(error / signal, 0, 1)) if signal > 0 else 1.0)
    refuted = max(breakdown.deficit_energy - MAX_DEFICIT_RATIO * energy, 0)
    missing_energy = breakdown.missing_energy - refuted
    return replace(breakdown, missing_energy=missing_energy, extrapolation_energy=energy)


def cap_unfolded_error(
    breakdown: ErrorBreakdown, problem: MRIProblem, images: Array
) -> ErrorBreakdown:
    """Limit the errors in `breakdown` to that of least squares, where the coils allow it.

    Coils can fill the gaps between evenly spaced lines, but not the wider gap of a held-out cell.
    Least squares on a random image, with the residual of `images` as its noise level, measures
    both the null space and the amplification of noise.
    """
    residual_dof = problem.values.size - images.size
    if (
        problem.maps is None
        or residual_dof <= 0
        or breakdown.remote_energy > breakdown.missing_energy
        or breakdown.missing_energy <= MIN_UNFOLDING_RATIO * breakdown.measured_energy
    ):
        return breakdown
    noise_std = float(problem.compute_squared_residuals(images).sum() / residual_dof) ** 0.5
    probe = np.abs(images) * draw_gaussian(problem.rng, images.shape, images.dtype)
    noise = noise_std * draw_gaussian(problem.rng, problem.values.shape, np.complex64)
    recovered = solve_cg(
        lambda x: problem.adjoint(problem.forward(x)),
        problem.adjoint(problem.forward(probe) + noise),
        max_iter=UNFOLDING_CG_ITERATIONS,
    )
    bound = float(abs_squared(recovered - probe).sum())
    if bound >= breakdown.missing_energy + breakdown.measured_energy:
        return breakdown
    return replace(breakdown, missing_energy=bound, measured_energy=0.0, deficit_energy=0.0)


def estimate_image_noise(problem: MRIProblem, zero_filled: Array) -> float:
    """Estimate the noise variance of a sample from the `zero_filled` images, which fit them all.

    The median of the finest diagonal Haar coefficients ignores edges.
    """
    details = np.diff(np.diff(zero_filled, axis=1), axis=2) / 2
    # The median of a squared Gaussian value, over its variance.
    median_ratio = np.log(2) if np.iscomplexobj(details) else 0.455 / 2
    noise_gain = float(problem.weights @ problem.weights) / zero_filled.size
    return float(np.median(abs_squared(details)) / median_ratio) / noise_gain
