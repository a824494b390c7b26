"""The default CT algorithm: primal-dual iteration with a denoiser as the prior.

It applies the method of Chambolle and Pock (2011) to ``‖A x − y‖² / (2 λ) + R(x)``, where A is the
projector and a denoiser D at level τ replaces the proximal operator of R. Each step is

    p ← p + (C + λ)⁻¹ (A (2 x − x_previous) − y − λ p)
    x ← P(D(x − Aᵀ p, τ))

where C is a filter along the detector that bounds ``A Aᵀ``, and P applies the constraints.

The selection stage omits the held-out views. Their error sets τ, and the estimated noise sets λ.
The final stage uses all views, anneals to the selected τ, and averages its last iterates.
"""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from altmin.core.arrays import Array, draw_gaussian
from altmin.core.driver import State
from altmin.denoisers.patches import denoise_image
from altmin.denoisers.total_variation import TotalVariationDenoiser
from altmin.imaging._ct.problem import CTProblem
from altmin.linalg.norm_estimate import estimate_norm

# The number of steps of the selection stage.
SELECTION_STEPS = 28
# The numbers of steps of the final stage: while the level decreases, and then at the last level.
ANNEALING_STEPS = 22
AVERAGED_STEPS = 12
# The first level, relative to the peak intensity.
INITIAL_LEVEL = 0.1
# The factor on the level at each step of the selection stage.
DECAY_RATE = 0.88
# The final stage starts at this multiple of the selected level.
RESTART_FACTOR = 2.5
# The number of power iterations that scale C, and the margin on their result, an underestimate.
POWER_STEPS = 4
NORM_MARGIN = 1.2
# High frequencies that the fit absorbs are detail, not noise. The piecewise-constant prior is tried
# if the training residual has less than this fraction of the held-out high-frequency power,
MAX_NOISE_RATIO = 0.6
# and is selected if it reduces the held-out error energy below this fraction.
MAX_ERROR_RATIO = 0.5


@dataclass(frozen=True)
class Prior:
    """A denoiser, with the constants that set its level."""

    name: str
    denoise: Callable[[Array, float], Array]
    error_multiple: float = 0.35
    """The selected level, divided by the per-pixel error that the held-out views indicate."""
    noise_multiple: float = 2.5
    """The level, divided by the noise that a step injects into the image."""


@dataclass(frozen=True)
class HoldoutFit:
    """The outcome of a fit without the held-out views."""

    residual: Array
    """Of the held-out views."""
    level: float | None = None
    prior: str | None = None


type PrimalDualState = State[Array, HoldoutFit]


class _Iteration:
    """The primal and dual variables for one prior, with running means."""

    def __init__(self, problem: CTProblem, prior: Prior, curvature: Array, image: Array) -> None:
        self.problem = problem
        self.prior = prior
        self.curvature = curvature
        self.dual = np.zeros_like(problem.values)
        self.restart(image)
        self.noise_variance = problem.measure_residual(self.residual).noise_variance
        self.holdout_energy = self.noise_variance

    def restart(self, image: Array) -> None:
        """Set the primal variable to `image`, and keep the dual variable."""
        self.image = self.mean = self.problem.apply_constraints(image)
        self.residual = self.problem.forward(self.image) - self.problem.values
        self.extrapolated_residual = self.mean_residual = self.residual

    def step(self, is_used: Array, level: float, mean_weight: float) -> None:
        """Advance one step on the views `is_used`, and add it to the means with `mean_weight`.

        Each step uses a different patch grid, so the mean cancels block artefacts.
        """
        problem = self.problem
        injected_noise = (self.noise_variance * int(is_used.sum())) ** 0.5
        damping = self.prior.noise_multiple * injected_noise / level  # λ
        gains = 1 / (self.curvature + damping)
        dual_gradient = self.extrapolated_residual - damping * self.dual
        self.dual += problem.apply_filter(dual_gradient, gains) * is_used
        updated = self.image - problem.adjoint(self.dual)
        self.image = problem.apply_constraints(self.prior.denoise(updated, level))
        residual = problem.forward(self.image) - problem.values
        self.extrapolated_residual = 2 * residual - self.residual
        self.residual = residual
        self.mean = self.mean + mean_weight * (self.image - self.mean)
        self.mean_residual = self.mean_residual + mean_weight * (residual - self.mean_residual)

    def build_state(self, loss: float, holdout_fit: HoldoutFit) -> PrimalDualState:
        return State(self.mean, self.mean_residual, stoppable=False, loss=loss, learned=holdout_fit)

    def run_selection_stage(self) -> Generator[PrimalDualState, None, HoldoutFit]:
        """Decrease the level, without the held-out views, to a multiple of their error."""
        problem = self.problem
        is_held_out = problem.is_held_out
        magnitudes = np.abs(self.image)
        peak = max(float(np.quantile(magnitudes, 0.999)), 0.1 * float(magnitudes.max()), 1e-6)
        level = INITIAL_LEVEL * peak
        pixel_count = int(problem.projector.disc.sum())
        for _ in range(SELECTION_STEPS):
            self.step(~is_held_out, level, 0.5)
            holdout_residual = self.mean_residual[:, is_held_out]
            training = problem.measure_residual(self.mean_residual[:, ~is_held_out])
            held_out = problem.measure_residual(holdout_residual) if is_held_out.any() else training
            self.noise_variance = min(training.noise_variance, held_out.noise_variance)
            self.holdout_energy = held_out.energy
            pixel_error = (self.holdout_energy / pixel_count) ** 0.5
            floor = max(self.prior.error_multiple * pixel_error, 1e-5 * peak)
            level = max(DECAY_RATE * level, min(floor, level))
            holdout_fit = HoldoutFit(holdout_residual, floor, self.prior.name)
            yield self.build_state(self.holdout_energy, holdout_fit)
        return holdout_fit


def iterate_default(problem: CTProblem) -> Iterator[PrimalDualState]:
    """Use the denoiser that shrinks local DCT coefficients and then Haar wavelets."""
    prior = Prior("cosines_and_wavelets", partial(denoise_image, rng=problem.rng))
    return iterate_primal_dual(problem, prior)


def tv(problem: CTProblem) -> Iterator[PrimalDualState]:
    """Total variation, as in Sidky, Jørgensen and Pan (2012), with its weight from the data."""
    return iterate_primal_dual(problem, _build_tv_prior(problem))


def iterate_primal_dual(problem: CTProblem, prior: Prior) -> Iterator[PrimalDualState]:
    """Run both stages with `prior`, or with a piecewise-constant prior if that predicts better."""
    is_held_out = problem.is_held_out
    curvature = _compute_curvature(problem)
    training_values = problem.values * (~is_held_out / np.float32(np.mean(~is_held_out)))
    initial_image = problem.adjoint(problem.apply_filter(training_values, 1 / curvature))
    iteration = _Iteration(problem, prior, curvature, initial_image)
    holdout_fit = yield from iteration.run_selection_stage()
    if is_held_out.any() and iteration.noise_variance < (
        MAX_NOISE_RATIO * problem.measure_residual(holdout_fit.residual).noise_variance
    ):
        piecewise_prior = replace(
            _build_tv_prior(problem), name="flat_regions", error_multiple=1.0, noise_multiple=0.3
        )
        alternative = _Iteration(problem, piecewise_prior, curvature, iteration.mean)
        alternative_fit = yield from alternative.run_selection_stage()
        if alternative.holdout_energy < MAX_ERROR_RATIO * iteration.holdout_energy:
            iteration = alternative
            holdout_fit = alternative_fit
    if problem.start is not None:
        # Only after selection, since the user's `start` may have been fitted to the held-out views.
        iteration.restart(problem.start)
    for step in range(1 - ANNEALING_STEPS, AVERAGED_STEPS + 1):
        level = (holdout_fit.level or 0) * RESTART_FACTOR ** max(-step / ANNEALING_STEPS, 0)
        iteration.step(np.ones_like(is_held_out), level, 1 / max(step, 1))
        # Zero loss supersedes the states of the selection stage.
        yield iteration.build_state(0, holdout_fit)


def _compute_curvature(problem: CTProblem) -> Array:
    """Return the filter C ≥ ``A Aᵀ``: the length of a ray, and the 1/|f| overlap of the views."""
    size = problem.geometry.size
    view_count = problem.values.shape[1]
    curvature = np.hypot(size, view_count / np.pi / np.maximum(problem.frequencies, 0.4 / size))
    probe = draw_gaussian(problem.rng, problem.projector.in_shape, np.float32)

    def apply_normal(image: Array) -> Array:
        return problem.adjoint(problem.apply_filter(problem.forward(image), 1 / curvature))

    return curvature * (NORM_MARGIN * estimate_norm(apply_normal, probe, max_iter=POWER_STEPS))


def _build_tv_prior(problem: CTProblem) -> Prior:
    dual = np.zeros((2, *problem.projector.in_shape), np.float32)
    return Prior("total_variation", TotalVariationDenoiser(dual, weight=0.3))
