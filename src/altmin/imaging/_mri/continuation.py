"""The default MRI algorithm: plug-and-play iteration with continuation of the denoiser's level.

It seeks images x that make ``‖y − A x‖²_W`` small and that a denoiser D leaves nearly unchanged. A
applies the coil maps, the Fourier transform and the sampling, and W is `MRIProblem.weights`. The
prior is implicit in D, so there is no explicit penalty. With level τ, each step is

    x  ← D(v, τ)
    z' ← x + Aᴴ W (y − A x)
    v  ← z' + MOMENTUM (z' − z)

The selection stage omits the held-out samples and decreases τ geometrically, down to a multiple of
the noise that a step injects. It runs once for each prior, and the lowest held-out error wins. The
final stage uses all samples, anneals to the selected τ, and averages its last iterates.
"""

import math
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from altmin.backends.devices import to_host
from altmin.core.arrays import Array, abs_squared
from altmin.core.driver import State
from altmin.denoisers.patch_kernels import compute_garrote_gain
from altmin.imaging._mri import priors
from altmin.imaging._mri.holdout import Holdout
from altmin.imaging._mri.piecewise_constant import fit_regions
from altmin.imaging._mri.priors import Prior
from altmin.imaging._mri.problem import MRIProblem

# The first level of the selection stage, relative to the peak intensity.
INITIAL_LEVEL = 0.1
# The lowest level, relative to the peak intensity.
MIN_LEVEL = 1e-4
# The final stage starts at this multiple of the selected level,
RESTART_FACTOR = 5
# but at no more than this fraction of the peak intensity.
MAX_RESTART_LEVEL = 0.04
# The extrapolation weight of each step.
MOMENTUM = 0.9
# With much noise the level reaches its floor at once, while the iterate still depends on the start.
MIN_SELECTION_STEPS = 12


@dataclass(frozen=True)
class Schedule:
    """How the denoiser's level decreases."""

    decay_rate: float = 0.88
    """The factor on the level at each step of the selection stage."""
    annealing_steps: int = 32
    """The number of steps of the final stage in which the level decreases."""
    averaged_steps: int = 6
    """The number of further steps at the selected level."""
    noise_multiple: float = 1.5
    """The selected level, divided by the standard deviation of the noise that a step injects."""


SERIES_SCHEDULE = Schedule()
# A piecewise-constant image is recovered only if the level decreases slowly.
SINGLE_COIL_SCHEDULE = Schedule(decay_rate=0.95)
# Parallel imaging converges in fewer steps, and amplifies the noise.
MULTI_COIL_SCHEDULE = Schedule(decay_rate=0.85, annealing_steps=16, noise_multiple=2.6)


@dataclass(frozen=True, eq=False)
class PriorSelection:
    """The outcome of the selection stage for one prior."""

    prior: str
    level: float
    score: float
    """`Holdout.compute_score` of `squared_residuals`."""
    squared_residuals: Array
    """Of every sample, for the fit that omitted the held-out ones."""
    region_count: int | None = None
    """The number of regions, if a piecewise-constant image fits the data to rounding error."""


type ContinuationState = State[Array, PriorSelection]


class _Iteration:
    """The variables z (`images`) and v (`extrapolated`) for one prior."""

    def __init__(self, problem: MRIProblem, prior: Prior, start: Array) -> None:
        self.problem = problem
        self.denoise = prior(problem)
        self.images = self.extrapolated = problem.move_to_device(start)

    def step(self, weights: Array, level: float) -> tuple[Array, Array]:
        """Advance one step, and return x with the squared residual of each sample."""
        denoised = self.denoise(self.extrapolated, level)
        updated, squared_residuals = self.problem.step_towards_data(denoised, weights)
        self.extrapolated = self.problem.extrapolate(updated, self.images, MOMENTUM)
        self.images = updated
        return denoised, squared_residuals


def iterate_default(problem: MRIProblem, holdout: Holdout) -> Iterator[ContinuationState]:
    """Use the locally low-rank prior for a series, and the better of two priors for an image."""
    if problem.shape[0] > 1:
        candidates = {"local_low_rank": priors.build_local_low_rank_denoiser}
        return iterate_continuation(problem, holdout, candidates, SERIES_SCHEDULE)
    return iterate_single_image(
        problem,
        holdout,
        wavelets=priors.build_wavelet_denoiser,
        cosines_and_wavelets=priors.build_dct_wavelet_denoiser,
    )


def iterate_single_image(
    problem: MRIProblem, holdout: Holdout, **candidates: Prior
) -> Iterator[ContinuationState]:
    """Run `iterate_continuation` on one image, with the schedule for its number of coils."""
    schedule = SINGLE_COIL_SCHEDULE if len(problem.values) == 1 else MULTI_COIL_SCHEDULE
    return iterate_continuation(problem, holdout, candidates, schedule)


def iterate_continuation(
    problem: MRIProblem, holdout: Holdout, candidates: Mapping[str, Prior], schedule: Schedule
) -> Iterator[ContinuationState]:
    """Run the selection stage for each prior in `candidates`, and the final stage for the best."""
    start, peak = _compute_start(problem, holdout)
    outcomes = []
    for name, prior in candidates.items():
        iteration = _Iteration(problem, prior, start)
        selection = yield from _run_selection_stage(iteration, holdout, name, peak, schedule)
        if fit := fit_regions(problem, to_host(iteration.images), selection.level, peak):
            image, residual_norm, region_count = fit
            selection = PriorSelection(name, 0, 0, selection.squared_residuals, region_count)
            yield State(image, residual_norm, loss=0, learned=selection)
            return
        outcomes.append((selection, iteration))
    selection, iteration = min(outcomes, key=lambda outcome: outcome[0].score)
    yield from _run_final_stage(iteration, selection, peak, schedule)


def _compute_start(problem: MRIProblem, holdout: Holdout) -> tuple[Array, float]:
    """Return initial images that omit the held-out samples, and a robust peak intensity."""
    start = problem.compute_view_shared(~holdout.is_held_out)
    magnitudes = np.abs(start[:: len(start) // 4 + 1])
    peak = float(max(np.quantile(magnitudes, 0.999), magnitudes.max() / 3))
    if problem.start is not None:
        # The user's `start` may have been fitted to the held-out samples, so remove them from it.
        held_out = problem.forward(problem.start) * (problem.weights * holdout.is_held_out)
        start = problem.start - problem.adjoint(held_out)
    return start, peak


def _run_selection_stage(
    iteration: _Iteration, holdout: Holdout, prior_name: str, peak: float, schedule: Schedule
) -> Generator[ContinuationState, None, PriorSelection]:
    """Decrease the level, without the held-out samples, until it reaches the noise floor."""
    weights = iteration.problem.weights * ~holdout.is_held_out
    # A step turns k-space noise of variance σ² into image noise of variance noise_gain σ².
    noise_gain = float(weights @ weights) / math.prod(iteration.problem.shape)
    level = INITIAL_LEVEL * peak
    step_count = 0
    while True:
        step_count += 1
        denoised, squared_residuals = iteration.step(weights, level)
        score = holdout.compute_score(squared_residuals)
        selection = PriorSelection(prior_name, level, score, squared_residuals)
        residual_norm = squared_residuals.sum() ** 0.5
        yield State(denoised, residual_norm, stoppable=False, loss=score, learned=selection)
        noise_std = (noise_gain * holdout.estimate_noise_variance(squared_residuals)) ** 0.5
        floor = max(schedule.noise_multiple * noise_std, MIN_LEVEL * peak)
        level = max(level * schedule.decay_rate, floor)
        if level == floor and step_count >= MIN_SELECTION_STEPS:
            return PriorSelection(prior_name, floor, score, squared_residuals)


def _run_final_stage(
    iteration: _Iteration, selection: PriorSelection, peak: float, schedule: Schedule
) -> Iterator[ContinuationState]:
    """Anneal to `selection.level` on all samples. Zero loss supersedes the selection stage."""
    problem = iteration.problem
    iteration.extrapolated = mean = iteration.images
    final_level = selection.level
    first_level = max(min(MAX_RESTART_LEVEL * peak, RESTART_FACTOR * final_level), final_level)
    levels = np.geomspace(first_level, final_level, schedule.annealing_steps).tolist()
    levels += [final_level] * schedule.averaged_steps
    for step, level in enumerate(levels, 1 - schedule.annealing_steps):
        denoised, squared_residuals = iteration.step(problem.weights, level)
        # Each step uses a different patch grid, so the running mean cancels block artefacts.
        mean = denoised if step <= 0 else mean + (denoised - mean) / (step + 1)
        residual_norm = squared_residuals.sum() ** 0.5
        yield State(mean, residual_norm, stoppable=False, loss=0, learned=selection)
    if problem.shape[0] > 1 and problem.samples.is_cartesian:
        mean = _restore_detail(problem, to_host(mean))
        residual_norm = problem.compute_squared_residuals(mean).sum() ** 0.5
        yield State(mean, residual_norm, stoppable=False, loss=0, learned=selection)


def _restore_detail(problem: MRIProblem, series: Array) -> Array:
    """Add the back-projected residual where its local power exceeds the uniform noise floor."""
    from scipy.ndimage import uniform_filter

    correction = to_host(problem.step_towards_data(series, problem.weights)[0]) - series
    local_power = uniform_filter(abs_squared(correction).mean(0), 12)
    noise_floor = 1.2 * float(np.quantile(local_power, 0.1))
    return series + correction * compute_garrote_gain(local_power, noise_floor)
