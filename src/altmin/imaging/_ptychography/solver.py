"""The public function: validate, scale, solve, assess and build the result."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, Seed, compute_rms
from altmin.core.assessment import Assessment, append_corrections, build_result_fields
from altmin.core.context import Method, SolveContext, register_methods
from altmin.core.driver import State
from altmin.core.errors import InputError
from altmin.core.result import Verdict, return_on_interrupt
from altmin.core.validation import validate_array
from altmin.imaging._ptychography.assessment import assess_reconstruction
from altmin.imaging._ptychography.corrections import Correction, correct_model
from altmin.imaging._ptychography.fit import PtychographyFit
from altmin.imaging._ptychography.joint_recovery import (
    HoldoutEvaluation,
    JointState,
    recover_jointly,
)
from altmin.imaging._ptychography.model import resize_centered
from altmin.imaging._ptychography.optics import Optics
from altmin.imaging._ptychography.reference_methods import alternating_projections, epry
from altmin.imaging._ptychography.result import PtychographyResult
from altmin.imaging._ptychography.scaling import build_problem, build_scaling
from altmin.imaging._ptychography.validation import PtychographyInputs, validate_inputs
from altmin.metrics import summed_phase_distance

METHODS: dict[str, Method] = {"alternating_projections": alternating_projections, "epry": epry}


@register_methods(METHODS)
@return_on_interrupt
def fourier_ptychography(
    images: Any,
    optics: Optics | str | Path,
    *,
    leds: Any = None,
    rank: int | None = None,
    upsampling: int | None = None,
    squared: bool = True,
    pupil: Any = None,
    align: bool = True,
    method: str | Method = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    start: Any = None,
    rng: Seed = 0,
    workers: int | None = None,
    progress: bool | None = None,
    callback: Callable[[State], object] | None = None,
    truth: Any = None,
) -> PtychographyResult:
    """Recover a sample's amplitude and phase beyond the resolution of the objective.

    Parameters
    ----------
    images
        (LEDs, y, x), or (frames, shots, y, x) for a time series. Each image is lit by one LED.
    optics
        An `Optics`, or the path of a TOML file with its fields.
    leds
        The zero-based LED index of each image: (shots,) or (frames, shots). By default, all LEDs
        in order.
    rank
        The rank of a series. By default it is selected on held-out images.
    upsampling
        The ratio of the estimate's width to an image's. By default, ``optics.upsampling``.
    squared
        The images are intensities, as from a camera. If false, they are amplitudes.
    pupil
        The initial pupil, centred and of an image's shape.
    align
        Whether to fit the LED positions.
    method, tol, max_iter, start, rng, workers, progress, callback, truth
        The same for every solver; see docs/solvers.md.

    Returns
    -------
    PtychographyResult
        The complex sample, with the fitted pupil and each LED's brightness and direction.

    Notes
    -----
    The amplitude under LED l is ``gain[l] |F⁻¹(pupil · spectrum[window[l]])|``. The default method
    minimises the sum of the images' relative residual norms by reweighted L-BFGS. If the residuals
    contradict `squared`, or show a uniform background, it refits, and `reason` reports the change.
    """
    context = SolveContext(METHODS, method, tol, max_iter, rng, workers, progress, callback)
    inputs = validate_inputs(
        images,
        optics,
        leds=leds,
        rank=rank,
        upsampling=upsampling,
        squared=squared,
        pupil=pupil,
        align=align,
        start=start,
    )
    if rank and context.algorithm:
        raise InputError(f"method={context.method_name!r} does not support `rank`. Use 'auto'.")
    if truth is not None:
        context.set_truth(validate_array(truth, "truth", inputs.shape))
    with context.open_executor() as executor:
        fit_model = partial(_fit_model, rank=rank, executor=executor)
        correction = _correct_fit(fit_model(inputs, context), context, fit_model)
        fit = correction.fit
        holdout = _evaluate_holdout(fit, context)
        assessment = assess_reconstruction(fit, holdout)
    if correction.failure_reason:
        assessment = Assessment(
            Verdict.UNRELIABLE, correction.failure_reason, noise_level=assessment.noise_level
        )
    return _build_result(
        correction, assessment, holdout.losses, context.method_name
    ).warn_if_unreliable()


def _fit_model(
    inputs: PtychographyInputs, context: SolveContext, *, rank: int | None, executor: ThreadExecutor
) -> PtychographyFit:
    """Scale and solve."""
    scaling = build_scaling(inputs)
    problem, bright_field = build_problem(inputs, scaling, executor, context.rng)
    states: Iterator[JointState]
    if context.algorithm:
        states = context.algorithm(problem)
    else:
        states = recover_jointly(problem, rank, inputs.led_array)
    run = context.run_fit(
        states,
        problem,
        np.float32,
        label="Fitting",
        to_user_units=scaling.to_user_units,
        compute_error=_compute_error,
    )
    return PtychographyFit(inputs, scaling, problem, bright_field, run)


def _correct_fit(
    fit: PtychographyFit,
    context: SolveContext,
    fit_model: Callable[[PtychographyInputs, SolveContext], PtychographyFit],
) -> Correction:
    """Test the model of a converged default fit, which is repeated under a corrected model."""
    if context.algorithm or fit.run.interrupted or not fit.run.converged:
        return Correction(fit)
    try:
        correction = correct_model(fit, lambda inputs: fit_model(inputs, context.derive_pilot()))
    except KeyboardInterrupt:
        return Correction(replace(fit, run=replace(fit.run, interrupted=True)))
    if correction.fit is fit:
        return correction
    return replace(correction, fit=fit_model(correction.fit.inputs, context))


def _compute_error(estimate: Array, truth: Array) -> float:
    """Return the relative error, with a separate global phase for each frame."""
    frames = (images.reshape(-1, *images.shape[-2:]) for images in (estimate, truth))
    return summed_phase_distance(*frames) / (compute_rms(truth) * truth.size**0.5)


def _evaluate_holdout(fit: PtychographyFit, context: SolveContext) -> HoldoutEvaluation:
    """Return a fit that excludes the held-out images, with each image's loss under it."""
    problem = fit.problem
    model = fit.model
    holdout = fit.run.state.learned
    if isinstance(holdout, HoldoutEvaluation):
        return holdout
    # The default method has not used the held-out images yet. Other methods need a refit.
    if context.algorithm:
        training = problem.select_images(~problem.is_held_out)
        model = context.run_refit(context.algorithm(training), training, np.float32).state.estimate
    return HoldoutEvaluation(model, problem.compute_losses(model, problem.all_images))


def _build_result(
    correction: Correction, assessment: Assessment[None], holdout_losses: Array, method_name: str
) -> PtychographyResult:
    fit = correction.fit
    inputs = fit.inputs
    scaling = fit.scaling
    problem = fit.problem
    optics = inputs.optics
    image_shape = inputs.amplitudes.shape[1:]
    model = fit.run.state.estimate
    canonical = scaling.fix_gauge(model)
    holdout_error = None
    if holdout_energy := float(problem.energies[problem.is_held_out].sum()):
        holdout_error = float(holdout_losses[problem.is_held_out].sum() / holdout_energy) ** 0.5
    fields = build_result_fields(assessment, fit.run, method_name)
    fields["reason"] = append_corrections(fields["reason"], correction.descriptions)
    return PtychographyResult(
        estimate=scaling.to_user_units(model),
        naive=scaling.to_user_units(fit.bright_field),
        naive_method="bright field",
        holdout_error=holdout_error,
        pupil=resize_centered(canonical.pupil, image_shape).astype(scaling.dtype),
        brightness=canonical.gains**2,
        sines=(model.shifts / optics.steps(image_shape))[:, ::-1],
        pixel_um=optics.pixel_um / optics.magnification / scaling.upsampling,
        overlap=inputs.overlap,
        misfit=float(fit.losses.sum()) ** 0.5 / problem.norm,
        rank=len(model.basis) if len(inputs.shape) == 3 else None,
        **fields,
    )
