"""A Bernoulli-Gaussian-mixture prior, fitted by expectation-maximization.

``p(x) = (1 − Σₖ wₖ) δ(x) + Σₖ wₖ N(x; 0, vₖ)``, with separate weights w and variances v for each
signal and each group of columns.
"""

import math

import numpy as np
from numpy.typing import DTypeLike

from altmin.core.arrays import Array, abs_squared
from altmin.core.thresholding import compute_slab_posterior
from altmin.solvers.sparse.problem import SparseProblem

# With several components, each variance is at least this multiple of the noise variance.
MIN_VARIANCE_RATIO = 3
# The bin edges for the mean magnitude of a coefficient's neighbours, in noise standard deviations.
CONTEXT_EDGES = (0.9, 1.3, 2.2, 5.0)
CONTEXT_COUNT = len(CONTEXT_EDGES) + 1


class MixturePrior:
    """The prior, whose `weights` and `variances` have shape (components, signals, groups).

    The magnitudes of neighbouring wavelet coefficients are correlated, so each iteration splits
    each band into `CONTEXT_COUNT` groups by the magnitude of the neighbours.
    """

    def __init__(self, problem: SparseProblem, component_count: int) -> None:
        m, n = problem.A.shape
        signal_count = len(problem.y)
        self.is_nonnegative = problem.is_nonnegative
        self.wavelet_shape = None if problem.wavelet_bands is None else problem.wavelet_bands.shape
        context_count = 1 if self.wavelet_shape is None else CONTEXT_COUNT
        self.group_count = context_count * (int(problem.group_labels.max()) + 1)
        self.base_labels = (
            context_count * problem.group_labels
            + self.group_count * np.arange(signal_count)[:, None]
        )
        self.labels = self.base_labels
        # Start from geometrically spaced variances, scaled so that E‖x‖² = 1.
        density = min(problem.sparsity or 0.35 * m, 0.5 * n) / n
        shape = component_count, signal_count, self.group_count
        scales = 8.0 ** np.arange(component_count)[:, None, None]
        fractions = scales**-0.5 / (scales**-0.5).sum()
        self.weights = np.broadcast_to(density * fractions, shape)
        self.variances = np.broadcast_to(scales / (n * density * (fractions * scales).sum()), shape)

    def denoise(self, pseudo_data: Array, noise_variance: Array) -> tuple[Array, Array, Array]:
        """Return the posterior mean, variance and probability of ``x != 0``, and update the prior.

        The observation is ``pseudo_data = x + N(0, noise_variance)``.
        """
        real_dtype = pseudo_data.real.dtype
        if self.wavelet_shape is not None:
            self.labels = self.base_labels + _compute_contexts(
                pseudo_data, noise_variance, self.wavelet_shape
            )

        # E step: the responsibilities are a softmax of each component's log odds against zero.
        prior_log_odds = np.log(self.weights / (1 - self.weights.sum(0)))
        log_odds, means, variances = self._compute_component_posteriors(
            pseudo_data,
            noise_variance.astype(real_dtype),
            self._expand_groups(self.variances, real_dtype),
        )
        log_odds += self._expand_groups(prior_log_odds, real_dtype)
        shift = np.maximum(log_odds.max(0), 0)
        log_odds -= shift
        # The lower bound avoids subnormal numbers, which are slow.
        responsibilities = np.exp(np.maximum(log_odds, -30, out=log_odds), out=log_odds)
        responsibilities /= responsibilities.sum(0) + np.exp(-np.minimum(shift, 30))
        mean = (responsibilities * means).sum(0)
        support_probability = responsibilities.sum(0)
        variance = (responsibilities * (variances + abs_squared(means - mean))).sum(0)
        variance += np.maximum(1 - support_probability, 0) * abs_squared(mean)

        # M step. A component narrower than the noise is not identifiable, hence `min_variance`.
        counts = self._sum_groups(responsibilities)
        second_moments = self._sum_groups(responsibilities * (variances + abs_squared(means)))
        min_ratio = MIN_VARIANCE_RATIO if len(counts) > 1 else 0.1
        min_variance = min_ratio * np.median(noise_variance, axis=1, keepdims=True)
        # The pseudo-count keeps the variance of an empty group, which the next step may fill.
        self.variances = np.maximum(
            (second_moments + 0.01 * self.variances) / (counts + 0.01), min_variance
        )
        self.weights = (counts + 0.03) / (self._count_group_members() + 0.03 * len(counts) + 0.5)
        return mean, variance, support_probability

    def _compute_component_posteriors(
        self, pseudo_data: Array, noise_variance: Array, variances: Array
    ) -> tuple[Array, ...]:
        """Return each component's log likelihood ratio, posterior mean and posterior variance."""
        if self.is_nonnegative is None or self.is_nonnegative.all():
            return compute_slab_posterior(
                pseudo_data, noise_variance, variances, self.is_nonnegative is not None
            )
        one_sided = compute_slab_posterior(pseudo_data, noise_variance, variances, True)
        two_sided = compute_slab_posterior(pseudo_data, noise_variance, variances)
        return tuple(
            np.where(self.is_nonnegative, *pair) for pair in zip(one_sided, two_sided, strict=True)
        )

    def _expand_groups(self, group_values: Array, dtype: DTypeLike) -> Array:
        values = group_values.astype(dtype)
        if self.group_count == 1:
            return values
        return values.reshape(len(values), -1).take(self.labels, 1)

    def _count_group_members(self) -> Array | int:
        if self.group_count == 1:
            return self.labels.shape[1]
        label_count = len(self.labels) * self.group_count
        return np.bincount(self.labels.ravel(), minlength=label_count).reshape(-1, self.group_count)

    def _sum_groups(self, values: Array) -> Array:
        if self.group_count == 1:
            return values.sum(2, keepdims=True).astype(float)
        labels = self.labels.ravel()
        label_count = len(self.labels) * self.group_count
        sums = [np.bincount(labels, component.ravel(), label_count) for component in values]
        return np.reshape(sums, (len(values), -1, self.group_count))


def _compute_contexts(pseudo_data: Array, noise_variance: Array, shape: tuple[int, ...]) -> Array:
    """Bin the mean magnitude of each coefficient's neighbours by `CONTEXT_EDGES`."""
    size = math.prod(shape)
    magnitudes = np.abs(pseudo_data[:, :size]).reshape(-1, *shape)
    window_sums = magnitudes
    for axis in range(1, magnitudes.ndim):
        window_sums = window_sums + np.roll(window_sums, 1, axis) + np.roll(window_sums, -1, axis)
    neighbour_sums = (window_sums - magnitudes).reshape(len(pseudo_data), size)
    noise_std = np.sqrt(noise_variance.mean(1, keepdims=True)).astype(magnitudes.dtype)
    scale = (3 ** len(shape) - 1) * noise_std
    contexts = np.zeros(pseudo_data.shape, np.uint8)
    for edge in CONTEXT_EDGES:
        contexts[:, :size] += neighbour_sums > edge * scale
    return contexts
