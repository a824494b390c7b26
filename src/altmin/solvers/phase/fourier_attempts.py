"""Attempts for one image from its Fourier magnitudes, with a support that may be loose."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array, abs_squared, compute_rms, draw_gaussian, get_float_info
from altmin.core.thresholding import hard_threshold
from altmin.linalg.conjugate_gradient import solve_cg
from altmin.metrics import aligned
from altmin.solvers.phase.local_optimization import (
    LINEAR_REGIME_RMS,
    Candidate,
    Optimization,
    expand_support,
    map_candidates,
    minimize_on_support,
)
from altmin.solvers.phase.problem import PhaseProblem
from altmin.solvers.phase.projections import AVERAGING_WINDOW, run_projection_reflection
from altmin.solvers.phase.search import Attempt

# The iteration limit of each attempt.
ITERATION_LIMITS = (500, 500, 500, 1000, 1000, 1000, 2000, 2000, 2000)
# With sparsity="auto", attempts cycle through these numbers of measurements per non-zero.
MEASUREMENTS_PER_NONZERO = (40, 20, 80)


def generate_fourier_attempts(problem: PhaseProblem) -> Iterator[Attempt]:
    """Cycle through the estimated bounding box and the full support, with optional shrink-wrap."""
    m, n = problem.operator.shape
    full = np.ones(n, bool)
    if problem.start is not None:
        yield partial(_refine_image, problem.start, full)
    box = _estimate_bounding_box(problem)
    if box is None:
        # The support is already tight, so shrink-wrap comes last.
        variants = [(full, False), (full, False), (full, True)]
    else:
        variants = [(box, False), (box, True), (box, False), (full, True)]
    schedule = zip(ITERATION_LIMITS, cycle(variants), cycle(MEASUREMENTS_PER_NONZERO))
    for max_iter, (support, use_shrink_wrap), ratio in schedule:
        sparsity = max(m // ratio, 1) if isinstance(problem.sparsity, str) else problem.sparsity
        yield partial(_run_attempt, max_iter, support, use_shrink_wrap and not sparsity, sparsity)


def _run_attempt(
    max_iter: int,
    support: Array,
    use_shrink_wrap: bool,
    sparsity: int | None,
    problem: PhaseProblem,
) -> Optimization:
    """Run projection-reflection on `support` from a random image, and refine the result."""
    A = problem.operator if support.all() else problem.operator.restrict_support(support)
    B = A.equilibrated
    shrink_wrap = None
    if use_shrink_wrap:
        shrink_wrap = _ShrinkWrap(problem.embed_in_image(support), max_iter)

    def project(c: Array) -> Array:
        if shrink_wrap:
            c = shrink_wrap.project(c)
        if problem.nonnegative:
            c = np.maximum(c, 0)
        return hard_threshold(c, sparsity) if sparsity else c

    def should_stop(candidate: Candidate, _: Array) -> bool:
        return bool(candidate.residual_rms[0] < 3 * LINEAR_REGIME_RMS)

    m, n = B.shape
    c = project(draw_gaussian(problem.rng, (1, n), B.dtype) * (m / n) ** 0.5)
    optimization = run_projection_reflection(B, problem.data, c, max_iter, should_stop, project)
    x = (yield from map_candidates(optimization, partial(expand_support, support))).x
    return (yield from _refine_image(x, x[0] != 0 if sparsity and x.any() else support, problem))


class _ShrinkWrap:
    """A support that thresholds the blurred image (Marchesini and others, 2003).

    The threshold rises, to break the symmetry between the image and its twin, and then falls, to
    restore low-amplitude pixels.
    """

    def __init__(self, support: Array, max_iter: int) -> None:
        self.support = support
        self.max_iter = max_iter
        self.call_count = 0
        self.window_sum = np.zeros(support.sum(), np.float32)
        self.is_active = np.ones(support.sum(), bool)

    def project(self, c: Array) -> Array:
        from scipy.ndimage import gaussian_filter

        self.call_count += 1
        self.window_sum += np.abs(c[0])
        if self.call_count % AVERAGING_WINDOW == 0:
            image = np.zeros(self.support.shape, np.float32)
            image[self.support] = self.window_sum
            self.window_sum[:] = 0
            blurred = gaussian_filter(image, 1.0, mode="wrap")[self.support]
            progress = self.call_count / self.max_iter
            threshold = min(progress, 0.5) if progress < 0.7 else 0.15
            self.is_active = blurred >= threshold * compute_rms(blurred)
        return c * self.is_active


def _refine_image(x: Array, support: Array, problem: PhaseProblem) -> Optimization:
    """Minimise locally, first without the near-zero pixels, which permit subpixel shifts."""
    residual_rms = problem.data.compute_residual_rms(problem.operator.forward(x))[0]
    for _ in range(2):
        threshold = max(residual_rms**0.5, 1e-3) * compute_rms(x[:, support])
        tight_support = support & (np.abs(x[0]) > threshold)
        if residual_rms < 0.01 and 0 < tight_support.sum() < 0.98 * support.sum():
            candidate = yield from minimize_on_support(problem, x, tight_support, 200)
            if candidate.residual_rms[0] <= problem.precision:
                return candidate
        candidate = yield from minimize_on_support(problem, x, support)
        if not problem.precision < candidate.residual_rms[0] < residual_rms / 3:
            break
        x = candidate.x
        residual_rms = candidate.residual_rms[0]
    return candidate


class _Autocorrelation(NamedTuple):
    power: Array
    """The squared magnitude at each lag."""
    noise_floor: float
    """The mean of `power` at the lags that the support excludes."""


def is_noiseless(problem: PhaseProblem) -> bool:
    """Return whether the autocorrelation is zero at the lags that the support excludes."""
    autocorrelation = _compute_autocorrelation(problem)
    if autocorrelation is None:
        return False
    power, noise_floor = autocorrelation
    return noise_floor * power.size < 1e-10 * power.sum()


def _compute_autocorrelation(problem: PhaseProblem) -> _Autocorrelation | None:
    """Transform the intensities. Return None if the support excludes no lag."""
    support = problem.fourier_support
    data = problem.data
    if support is None or support.size != problem.operator.shape[0]:
        return None
    excluded_lags = np.fft.ifftn(abs_squared(np.fft.fftn(support))).real < 0.5
    if not excluded_lags.any():
        return None
    intensities = data.y**2 if data.intensities is None else data.intensities
    intensities = intensities.reshape(support.shape).astype(float)
    if data.valid_mask is not None:
        is_missing = ~data.valid_mask.reshape(support.shape)
        intensities = _impute_intensities(intensities, is_missing, excluded_lags)
    power = abs_squared(np.fft.ifftn(intensities))
    return _Autocorrelation(power, float(power[excluded_lags].mean()))


def _estimate_bounding_box(problem: PhaseProblem) -> Array | None:
    """Return a mask of the unknowns in a box of the object's size, if it tightens the support.

    An object is half as wide as its autocorrelation.
    """
    support = problem.fourier_support
    autocorrelation = _compute_autocorrelation(problem)
    if support is None or autocorrelation is None:
        return None
    power, noise_floor = autocorrelation
    noise_floor = max(noise_floor, get_float_info(problem.operator.dtype).eps ** 2 * power.max())
    box: Array = np.zeros(support.shape)
    box[tuple(slice(_estimate_width(power, axis, noise_floor)) for axis in range(box.ndim))] = 1
    box = aligned(box, support, fourier=True) > 0.5
    return box[support] if box.sum() < support.sum() and support[box].all() else None


def _estimate_width(power: Array, axis: int, noise_floor: float) -> int:
    """Return one more than the longest lag along `axis` that is well above `noise_floor`."""
    by_lag = np.moveaxis(power, axis, 0).reshape(power.shape[axis], -1)
    is_significant = (by_lag.mean(1) > 4 * noise_floor) | (by_lag.max(1) > 25 * noise_floor)
    return int(np.flatnonzero(is_significant[: len(by_lag) // 2 + 1]).max(initial=0)) + 1


def _impute_intensities(intensities: Array, is_missing: Array, excluded_lags: Array) -> Array:
    """Fill in the missing intensities that minimise the autocorrelation at `excluded_lags`."""

    def apply_gram(values: Array) -> Array:
        return np.fft.fftn(np.fft.ifftn(values) * excluded_lags).real * is_missing

    return intensities + solve_cg(apply_gram, -apply_gram(intensities), max_iter=60)
