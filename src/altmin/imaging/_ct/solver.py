"""The public CT solver, `ct`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, Seed, compute_rms
from altmin.core.assessment import build_result_fields
from altmin.core.context import Method, SolveContext, register_methods
from altmin.core.driver import State
from altmin.core.result import return_on_interrupt
from altmin.core.validation import validate_array, validate_image_start
from altmin.imaging._ct.assessment import assess_slice, estimate_noise_std
from altmin.imaging._ct.fbp import compute_fbp, fbp
from altmin.imaging._ct.primal_dual import HoldoutFit, iterate_default, tv
from altmin.imaging._ct.problem import CTProblem
from altmin.imaging._ct.result import CTResult
from altmin.imaging._ct.scaling import CTScaling
from altmin.imaging._ct.validation import (
    ScanSetup,
    detect_nonnegative,
    validate_scan,
    validate_setup,
)
from altmin.imaging.result import stack_results
from altmin.metrics import relative_error

METHODS: dict[str, Method] = {"fbp": fbp, "tv": tv}


@register_methods(METHODS)
@return_on_interrupt
def ct(
    sinogram: Any,
    angles: Any,
    *,
    size: int | None = None,
    centre: float | None = None,
    spacing: float = 1.0,
    source_distance: float | None = None,
    detector_distance: float = 0.0,
    detector: str = "flat",
    nonnegative: bool | None = None,
    method: str | Method = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    start: Any = None,
    rng: Seed = 0,
    workers: int | None = None,
    progress: bool | None = None,
    callback: Callable[[State], object] | None = None,
    truth: Any = None,
) -> CTResult:
    """Reconstruct a slice, or a stack of slices, from few or noisy projections.

    Parameters
    ----------
    sinogram
        Line integrals, (detectors, views) as from scikit-image's `radon`, or
        (slices, detectors, views).
    angles
        The angle of each view, in degrees.
    size
        The image's side, in pixels. By default, the number of detector cells.
    centre
        The cell that the ray through the axis meets. By default ``detectors // 2``, unless the
        data show that it is elsewhere.
    spacing
        The width of a detector cell. The image is in the sinogram's units per unit of `spacing`.
    source_distance, detector_distance
        For a fan beam: from the axis to the source, and to the detector, in the unit of `spacing`.
    detector
        "flat", or "arc" for cells at even angles about the source.
    nonnegative
        Constrain the image to be non-negative. By default, true unless the sinogram has negative
        values that noise does not explain.
    method, tol, max_iter, start, rng, workers, progress, callback, truth
        The same for every solver; see docs/solvers.md.

    Returns
    -------
    CTResult
        `estimate` is ([slices,] size, size). The verdict of a stack is on the whole volume.

    Notes
    -----
    The default method is primal-dual iteration with a denoiser in place of a proximal operator.
    Held-out views select the denoiser's level, and estimate the error. See docs/ct.md.

    References
    ----------
    Chambolle and Pock (2011), for the primal-dual iteration.
    """
    context = SolveContext(METHODS, method, tol, max_iter, rng, workers, progress, callback)
    values, degrees = validate_scan(sinogram, angles)
    fan = source_distance, detector_distance, detector
    setup = validate_setup(values, degrees, size, centre, spacing, *fan)
    shape = (*values.shape[:-2], setup.size, setup.size)
    start = validate_image_start(start, shape, real=True)
    truth = None if truth is None else validate_array(truth, "truth", shape, real=True)
    results = []
    with context.open_executor() as pool:
        for index in np.ndindex(values.shape[:-2]):
            context.set_truth(None if truth is None else truth[index])
            slice_start = None if start is None else start[index]
            results.append(
                _reconstruct_slice(context, pool, values[index], setup, nonnegative, slice_start)
            )
    result = stack_results(results, range(len(values))) if values.ndim > 2 else results[0]
    return result.warn_if_unreliable()


def _reconstruct_slice(
    context: SolveContext,
    pool: ThreadExecutor,
    sinogram: Array,
    setup: ScanSetup,
    nonnegative: bool | None,
    start: Array | None,
) -> CTResult:
    # Scale.
    scaling = CTScaling.from_sinogram(sinogram, setup)
    values = (sinogram / scaling.sinogram_scale).astype(np.float32)
    if nonnegative is None:
        nonnegative = detect_nonnegative(values)
    start = None if start is None else scaling.to_internal_units(start)
    problem = CTProblem(values, setup.geometry, nonnegative, pool, context.rng, start)

    # Solve.
    method: Method = context.algorithm or iterate_default
    is_fbp = method is fbp
    run = context.run_fit(
        method(problem),
        problem,
        sinogram.dtype,
        label="CT",
        to_user_units=scaling.to_user_units,
        compute_error=relative_error,
    )
    image = run.state.estimate

    # Assess.
    def refit(other: CTProblem) -> Array:
        return context.run_refit(method(other), other, np.float32).state.estimate

    holdout_fit = run.state.learned
    if not isinstance(holdout_fit, HoldoutFit):
        holdout_fit = _refit_without_holdout(problem, refit)
    assessment = assess_slice(
        problem,
        image,
        holdout_fit.residual,
        refit,
        is_denoised=not is_fbp,
        is_truncated=setup.is_truncated,
    )
    noise_level = estimate_noise_std(problem, holdout_fit.residual) * scaling.sinogram_scale
    assessment = replace(assessment, noise_level=noise_level)

    # Build the result.
    holdout_rms = compute_rms(values[:, problem.is_held_out])
    return CTResult(
        estimate=scaling.to_user_units(image),
        naive=scaling.to_user_units(image if is_fbp else compute_fbp(problem)),
        naive_method="filtered back-projection",
        holdout_error=compute_rms(holdout_fit.residual) / holdout_rms if holdout_rms else None,
        regularisation=holdout_fit.level and holdout_fit.level * scaling.image_scale,
        prior=holdout_fit.prior,
        centre=-float(setup.geometry.cells[0]),
        pixel=setup.pixel,
        nonnegative=nonnegative and not is_fbp,
        **build_result_fields(assessment, run, context.method_name),
    )


def _refit_without_holdout(problem: CTProblem, refit: Callable[[CTProblem], Array]) -> HoldoutFit:
    """Call `refit` without the held-out views, and return their residual."""
    image = refit(problem.select_views(~problem.is_held_out))
    return HoldoutFit((problem.forward(image) - problem.values)[:, problem.is_held_out])
