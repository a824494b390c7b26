"""The public MRI solvers, `mri` and `dynamic_mri`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from altmin.backends.device_results import preserve_device
from altmin.backends.devices import Device, find_remote_device, to_host
from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, Seed
from altmin.core.assessment import Assessment, build_result_fields
from altmin.core.context import Method, SolveContext, register_methods
from altmin.core.driver import RunOutcome, State
from altmin.core.result import get_working_precision, return_on_interrupt
from altmin.core.validation import validate_array, validate_image_start
from altmin.imaging._mri.assessment import (
    add_extrapolation_error,
    assess_aliasing,
    assess_exact_fit,
    assess_holdout,
    cap_unfolded_error,
    estimate_image_noise,
)
from altmin.imaging._mri.continuation import PriorSelection, iterate_default
from altmin.imaging._mri.device_problem import DeviceMRIProblem
from altmin.imaging._mri.holdout import ErrorBreakdown, Holdout
from altmin.imaging._mri.problem import MRIProblem, Samples
from altmin.imaging._mri.reference_methods import altgdmin_mri, tv, wavelets, zero_filled
from altmin.imaging._mri.result import MRIResult
from altmin.imaging._mri.scaling import MRIScaling, scale_samples
from altmin.imaging._mri.validation import validate_samples
from altmin.metrics import relative_error

IMAGE_METHODS: dict[str, Method] = {"tv": tv, "wavelets": wavelets, "zero_filled": zero_filled}
SERIES_METHODS: dict[str, Method] = {"altgdmin_mri": altgdmin_mri, "zero_filled": zero_filled}


class _Reconstruction(NamedTuple):
    """The outcome of the solve step, in internal units."""

    run: RunOutcome[Array, PriorSelection | None]
    images: Array
    naive: Array
    selection: PriorSelection | None
    breakdown: ErrorBreakdown | None


@register_methods(IMAGE_METHODS)
@preserve_device()
@return_on_interrupt
def mri(
    kspace: Any,
    mask: Any = None,
    *,
    sensitivities: Any = None,
    trajectory: Any = None,
    shape: tuple[int, int] | None = None,
    real: bool = False,
    method: str | Method = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    start: Any = None,
    rng: Seed = 0,
    workers: int | None = None,
    progress: bool | None = None,
    callback: Callable[[State], object] | None = None,
    truth: Any = None,
) -> MRIResult:
    """Reconstruct one image from part of its k-space.

    Parameters
    ----------
    kspace
        (y, x) or (coils, y, x), centred and orthonormal:
        ``fftshift(fft2(ifftshift(image), norm="ortho"))``. With a trajectory, ([coils,] …).
    mask
        True where k-space was measured. By default, wherever it is neither zero nor NaN.
    sensitivities
        The coils' maps, (coils, y, x). By default they are estimated from the centre of k-space.
    trajectory
        (…, 2): the (ky, kx) of each sample, in grid steps from −N/2 to N/2.
    shape
        The image's (y, x) for a trajectory. By default, the smallest that holds the trajectory.
    real
        Constrain the image to be real, which halves its degrees of freedom.
    method, tol, max_iter, start, rng, workers, progress, callback, truth
        The same for every solver; see docs/solvers.md.

    Returns
    -------
    MRIResult
        `estimate` is (y, x), in the units and precision of `kspace`.

    Notes
    -----
    The default method alternates a denoiser with gradient steps on the k-space residual. Held-out
    samples select the denoiser and its level, and estimate the error. See docs/mri.md.

    References
    ----------
    Uecker et al. (2014), for the ESPIRiT estimate of the coil maps.
    """
    context = SolveContext(IMAGE_METHODS, method, tol, max_iter, rng, workers, progress, callback)
    samples = validate_samples(kspace, mask, trajectory, shape, dynamic=False)
    return _reconstruct(context, samples, sensitivities, start, truth, real=real, dynamic=False)


@register_methods(SERIES_METHODS)
@preserve_device("kspace")
@return_on_interrupt
def dynamic_mri(
    kspace: Any,
    mask: Any = None,
    *,
    sensitivities: Any = None,
    trajectory: Any = None,
    shape: tuple[int, int] | None = None,
    real: bool = False,
    method: str | Method = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    start: Any = None,
    rng: Seed = 0,
    workers: int | None = None,
    progress: bool | None = None,
    callback: Callable[[State], object] | None = None,
    truth: Any = None,
) -> MRIResult:
    """Reconstruct a series of images, each from a small part of its k-space.

    Parameters
    ----------
    kspace
        (frames, y, x) or (frames, coils, y, x), centred and orthonormal. With a trajectory,
        (frames, [coils,] …).
    mask
        (frames, y, x), or (y, x) for all frames: true where k-space was measured. By default,
        wherever it is neither zero nor NaN.
    trajectory
        (frames, …, 2), or (…, 2) for all frames: the (ky, kx) of each sample, in grid steps.
    sensitivities, shape, real
        As for `mri`.
    method, tol, max_iter, start, rng, workers, progress, callback, truth
        The same for every solver; see docs/solvers.md. "altgdmin_mri" gives a quick preview.

    Returns
    -------
    MRIResult
        `estimate` is (frames, y, x), in the units and precision of `kspace`.

    Notes
    -----
    The default method is that of `mri`, with a denoiser that is locally low-rank in time.
    """
    context = SolveContext(SERIES_METHODS, method, tol, max_iter, rng, workers, progress, callback)
    samples = validate_samples(kspace, mask, trajectory, shape, dynamic=True)
    supports_device = samples.is_cartesian and samples.shape[0] > 1
    device = find_remote_device(kspace) if supports_device else None
    return _reconstruct(
        context, samples, sensitivities, start, truth, real=real, dynamic=True, device=device
    )


def _reconstruct(
    context: SolveContext,
    samples: Samples,
    sensitivities: Any,
    start: Any,
    truth: Any,
    *,
    real: bool,
    dynamic: bool,
    device: Device | None = None,
) -> MRIResult:
    """Scale, solve, assess and build the result, for validated `samples`."""
    with context.open_executor() as pool:
        scaling = scale_samples(samples, sensitivities, real, dynamic)
        problem = _build_problem(scaling, real, start, pool, context.rng, device)
        if truth is not None:
            context.set_truth(validate_array(truth, "truth", scaling.shape))
        reconstruction = _solve(context, problem, scaling)
    assessment = _assess(reconstruction, scaling, has_user_maps=sensitivities is not None)
    return _build_result(reconstruction, assessment, scaling, context).warn_if_unreliable()


def _build_problem(
    scaling: MRIScaling,
    real: bool,
    start: Any,
    pool: ThreadExecutor,
    rng: np.random.Generator,
    device: Device | None,
) -> MRIProblem:
    fields = scaling.samples, scaling.maps, real, pool, rng
    problem = DeviceMRIProblem(*fields, device=device) if device else MRIProblem(*fields)
    start = validate_image_start(start, scaling.shape)
    if start is None:
        return problem
    return replace(problem, start=problem.apply_constraint(scaling.to_internal_units(start)))


def _solve(context: SolveContext, problem: MRIProblem, scaling: MRIScaling) -> _Reconstruction:
    """Run the method, and estimate its error on the held-out samples."""
    method: Method = context.algorithm or iterate_default
    holdout = Holdout(problem.samples, problem.real, problem.rng)
    run = context.run_fit(
        method(problem, holdout),
        problem,
        scaling.dtype,
        label="MRI",
        to_user_units=scaling.to_user_units,
        compute_error=relative_error,
    )
    images = to_host(run.state.estimate)
    selection = run.state.learned if isinstance(run.state.learned, PriorSelection) else None
    refit = partial(_refit_without_samples, method, problem, context)
    squared_residuals = selection.squared_residuals if selection else refit(holdout.is_held_out)
    # Zero filling fits the noise, so its residual does not measure it.
    noise_variance = estimate_image_noise(problem, images) if method is zero_filled else None
    breakdown = holdout.estimate_errors(squared_residuals, images, noise_variance)
    naive = problem.compute_zero_filled()
    is_fully_sampled = problem.samples.is_cartesian and not holdout.missing_counts.any()
    is_piecewise_constant = bool(selection and selection.region_count)
    if method is iterate_default and is_fully_sampled and breakdown and not is_piecewise_constant:
        # No sample is missing, so return the inverse transform. Its error is the whole noise.
        breakdown = replace(breakdown, measured_energy=breakdown.noise_variance * naive.size)
        return _Reconstruction(run, naive, naive, None, breakdown)
    if breakdown and not is_piecewise_constant:
        breakdown = cap_unfolded_error(breakdown, problem, images)
        breakdown = add_extrapolation_error(breakdown, holdout, problem, refit)
    return _Reconstruction(run, images, naive, selection, breakdown)


def _refit_without_samples(
    method: Method, problem: MRIProblem, context: SolveContext, is_omitted: Array
) -> Array:
    """Run `method` without the samples `is_omitted`, and return every sample's squared residual."""
    training = replace(problem, samples=problem.samples.select(~is_omitted), start=None)
    steps = method(training, Holdout(training.samples, problem.real, problem.rng))
    run = context.run_refit(steps, training, np.float32)
    return problem.compute_squared_residuals(run.state.estimate)


def _assess(
    reconstruction: _Reconstruction, scaling: MRIScaling, has_user_maps: bool
) -> Assessment[None]:
    """Check for aliasing, then for an exact fit, and otherwise use the held-out error."""
    run, images, _, selection, breakdown = reconstruction
    samples = scaling.samples
    noise_std = breakdown.noise_variance**0.5 if breakdown else 0.0
    region_count = selection.region_count if selection else None
    if aliasing := assess_aliasing(samples, has_user_maps):
        assessment = aliasing
    elif region_count and run.state.residual <= get_working_precision(scaling.dtype):
        noise_std = 0.0
        assessment = assess_exact_fit(region_count, samples, run.state.residual)
    else:
        assessment = assess_holdout(breakdown, images, samples)
    return replace(assessment, noise_level=noise_std * scaling.scale)


def _build_result(
    reconstruction: _Reconstruction,
    assessment: Assessment[None],
    scaling: MRIScaling,
    context: SolveContext,
) -> MRIResult:
    run, images, naive, selection, breakdown = reconstruction
    return MRIResult(
        estimate=scaling.to_user_units(images),
        naive=scaling.to_user_units(naive),
        naive_method="zero filling" if scaling.samples.is_cartesian else "gridding",
        holdout_error=breakdown.holdout_error if breakdown else None,
        regularisation=selection.level * scaling.median_pixel_scale if selection else None,
        prior=selection.prior if selection else None,
        sensitivities=scaling.sensitivities,
        **build_result_fields(assessment, run, context.method_name),
    )
