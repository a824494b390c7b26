"""The empirical Bayes model of signals that share a basis U, and L-BFGS on its objective.

Signal k is ``U @ b[k]`` with b[k] ~ N(0, I), and column j of U has a normal prior with learned
precision α[j]. With b marginalised and noise variance v, the objective is

    L(U) = Σ_k loss_k(A[k] @ U) + v Σ_j α[j] ‖U[:, j]‖²,

where `kernels` defines loss_k. The update of α is ``α[j] = n γ[j] / ‖U[:, j]‖²``, where γ[j] is
the fraction of column j that the data determines (MacKay, 1992).

The problem must be normalised: each row of y and each A[k] has entries of unit mean square.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np

from altmin.core.arrays import Array, abs_squared, draw_gaussian
from altmin.core.lowrank import LowRank
from altmin.core.records import NOT_STORED, Key, register_record
from altmin.linalg.lbfgs import CurvaturePairs, Point, iterate_lbfgs
from altmin.solvers.compressive.kernels import SignalFits
from altmin.solvers.compressive.problem import SignalMeasurements

# The lower bound on the noise variance, far below rounding error. It keeps every signal's ridge
# regression nonsingular.
MIN_VARIANCE = 1e-34


@register_record("shared_basis_state")
@dataclass(frozen=True, eq=False)
class SharedBasis:
    """A basis and each signal's fit. Signal k has noise variance ``variance / weights[k]**2``."""

    signals: Annotated[SignalMeasurements, NOT_STORED]
    basis: Annotated[Array, Key("basis")]
    fits: Annotated[SignalFits, Key("signal_fits")]
    variance: Annotated[float, Key("noise_variance")]
    weights: Annotated[Array, Key("signal_weights")]
    prior_precision: Annotated[Array, Key("prior_precision")]
    """The prior precision of the entries in each column of the basis."""
    memory: Annotated[CurvaturePairs, Key("lbfgs_memory")] = field(
        default_factory=lambda: deque(maxlen=20)
    )

    @classmethod
    def from_factors(
        cls, signals: SignalMeasurements, basis: Array, b: Array, variance: float
    ) -> Self:
        """Build an initial state for `iterate_lbfgs`, whose `fits` hold only the coefficients."""
        q, r = b.shape
        zeros = np.zeros(len(b))
        fits = SignalFits(b, np.zeros((q, r, r), b.dtype), signals.y, zeros, zeros)
        return cls(signals, basis, fits, variance, np.ones(q), np.zeros(r))

    @classmethod
    def from_estimate(cls, signals: SignalMeasurements, estimate: LowRank, variance: float) -> Self:
        """Build an initial state from `estimate`, with coefficients of unit variance."""
        left, singular_values, right = estimate.svd()
        scale = len(left) ** 0.5
        return cls.from_factors(signals, right * singular_values / scale, left * scale, variance)

    def with_signals(self, signals: Any) -> Self:
        """Return a copy with its own L-BFGS memory. Checkpoints pass None for `signals`."""
        return replace(self, signals=signals, memory=self.memory.copy())

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    @property
    def estimate(self) -> LowRank:
        return LowRank(self.fits.coefficients, self.basis)

    @property
    def squared_residual_norm(self) -> float:
        return float(self.fits.squared_residual_norm.sum())

    @cached_property
    def covariance_traces(self) -> Array:
        """The number of each signal's coefficients that the prior determines: tr(covariance)."""
        # Rounding can make it negative where a signal has fewer measurements than the rank.
        return np.maximum(np.einsum("kcc->k", self.fits.covariance).real, 0)

    @property
    def signal_residual_dof(self) -> Array:
        """Each signal's equation count minus its effective number of coefficients."""
        return np.maximum(self.signals.equation_counts - self.rank + self.covariance_traces, 0)

    @cached_property
    def _curvature_and_dof(self) -> tuple[Array, float]:
        """The loss's curvature per entry of each column, and the residual degrees of freedom."""
        signals = self.signals
        energy = abs_squared(self.basis).sum(0)
        signal_dof = self.signal_residual_dof
        total_dof = float(signal_dof.sum())
        curvature = (
            (signal_dof * self.weights**2)
            @ abs_squared(self.fits.coefficients)
            / (1 + signals.passes.real)
        )
        low = 0.0
        high = 1.0
        # The curvature depends on the fraction of degrees of freedom that the basis leaves, which
        # depends on the curvature. Find the fixed point by bisection.
        for _ in range(16):
            dof_fraction = (low + high) / 2
            strengths = dof_fraction * curvature * energy / (self.variance * signals.signal_size)
            effective_rank = _compute_determined_fraction(strengths).sum()
            remaining_dof = total_dof - effective_rank * (signals.signal_size - self.rank)
            if remaining_dof > dof_fraction * total_dof:
                low = dof_fraction
            else:
                high = dof_fraction
        return high * curvature, high * total_dof

    @property
    def strengths(self) -> Array:
        """Each column's signal-to-noise ratio: its energy over that of its estimation error."""
        return (
            self._curvature_and_dof[0]
            * abs_squared(self.basis).sum(0)
            / (self.variance * self.signals.signal_size)
        )

    @property
    def residual_dof(self) -> float:
        return max(self._curvature_and_dof[1], 1e-3)

    @property
    def residual_variance(self) -> float:
        """The noise variance estimated from the residual."""
        return self.squared_residual_norm / self.residual_dof

    def rotate_to_principal_axes(self) -> Self:
        """Reparametrise with orthogonal columns of decreasing energy and white coefficients."""
        b = self.fits.coefficients
        is_measured = self.signals.counts > 0
        moment = (b.T @ b.conj() + self.fits.covariance[is_measured].sum(0)) / is_measured.sum()
        values, vectors = np.linalg.eigh(moment)
        stds = np.sqrt(np.maximum(values, 1e-12 * values[-1] + 1e-100))
        rotation = np.linalg.svd(self.basis @ (vectors * stds), full_matrices=False)[2].conj().T
        whitened = self.transform_basis(
            vectors * stds @ rotation, rotation.conj().T @ (vectors / stds).conj().T
        )
        # The prior on the basis shifts the optimal scale of each column to this lower value.
        gamma = _compute_determined_fraction(whitened.strengths)
        scale = (1 + gamma * len(self.basis) / is_measured.sum()) ** -0.5
        return whitened.transform_basis(np.diag(scale), np.diag(1 / scale))

    def transform_basis(self, right: Array, left: Array) -> Self:
        """Replace U by ``U @ right`` and each b by ``left @ b``, also in the L-BFGS memory."""
        b = self.fits.coefficients @ left.T
        covariance = self.fits.covariance
        covariance = np.tensordot(np.tensordot(covariance, left, (1, 1)), left.conj(), (1, 1))
        memory: CurvaturePairs = deque(maxlen=self.memory.maxlen)
        for step, gradient_change, _ in self.memory:
            step = step @ right
            gradient_change = gradient_change @ left.conj().T
            if (product := float(np.vdot(step, gradient_change).real)) > 0:
                memory.append((step, gradient_change, product))
        fits = self.fits._replace(coefficients=b, covariance=covariance)
        return replace(self, basis=self.basis @ right, fits=fits, memory=memory)

    def select_components(self, column_mask: Array) -> Self:
        """Keep the columns in `column_mask`, and always the first."""
        selection = np.eye(self.rank)[column_mask | (np.arange(self.rank) == 0)]
        return self if len(selection) == self.rank else self.transform_basis(selection.T, selection)

    def update_hyperparameters(
        self, variance_scale: float = 1.0, *, equalize_signals: bool = False, converged: bool = True
    ) -> Self:
        """Update the priors and weights, and set `variance` to `variance_scale` × its estimate.

        A signal's noise variance has one term proportional to its energy and one that is
        constant in the user's units. If `equalize_signals`, the first term grows with ‖b‖², as
        the error of an unconverged basis does, so that no signal dominates a weak column. The
        second term is estimated only if `converged`.
        """
        signals = self.signals
        signal_dof = self.signal_residual_dof
        variance_profile = np.ones(len(self.weights))
        if equalize_signals:
            variance_profile = (
                abs_squared(self.fits.coefficients).sum(1) + self.covariance_traces + 2
            )
            variance_profile /= variance_profile.mean()
        squared_norms = self.fits.squared_residual_norm / self.weights**2
        is_measured = signals.counts > 0
        noise_floor = 0.0
        # Before convergence the residual is not noise, and weights from it would self-reinforce.
        if converged:
            noise_floor = estimate_noise_floor(
                squared_norms[is_measured], signal_dof[is_measured], signals.energy[is_measured]
            )
        precision = 1 / (variance_profile + noise_floor / signals.energy)
        # Cap the precisions, so that the signals near the cap suffice to determine the basis.
        order = np.argsort(-precision)
        sufficient_count = np.searchsorted(
            np.cumsum(signal_dof[order]), 2 * self.rank * signals.signal_size
        )
        precision = np.minimum(
            precision, 4 * precision[order[min(sufficient_count, is_measured.sum() - 1)]]
        )
        precision /= precision[is_measured].mean()
        energy = np.maximum(abs_squared(self.basis).sum(0), 1e-100)
        return replace(
            self,
            weights=np.sqrt(precision),
            variance=variance_scale * float(squared_norms @ precision) / self.residual_dof
            + MIN_VARIANCE,
            prior_precision=signals.signal_size
            * _compute_determined_fraction(self.strengths)
            / energy,
        )

    def perturb_basis(self, std_count: float, rng: np.random.Generator) -> Self:
        """Add Gaussian noise of `std_count` posterior standard deviations to the basis."""
        posterior_std = (self._curvature_and_dof[0] / self.variance + self.prior_precision) ** -0.5
        basis = self.basis + std_count * posterior_std * draw_gaussian(
            rng, self.basis.shape, self.basis.dtype
        )
        return replace(self, basis=basis, memory=deque(maxlen=self.memory.maxlen))

    def iterate_lbfgs(
        self, restart_count: int, rng: np.random.Generator
    ) -> Iterator[tuple[Self, float]]:
        """Yield states and their decreasing losses, at fixed hyperparameters.

        The first evaluation also tries `restart_count` random initial coefficients per signal.
        """
        signals = self.signals.scale_equations(self.weights[:, None])
        ridge = self.variance * self.prior_precision
        b = self.fits.coefficients

        def evaluate_objective(basis: Array, restart_count: int = 0) -> Point[SignalFits]:
            fits, gradient = signals.fit(
                basis, self.variance, signals.draw_initial_coefficients(b, restart_count, rng)
            )
            value = float(fits.loss.sum() + ridge @ abs_squared(basis).sum(0))
            return Point(basis, value, gradient + ridge * basis, fits)

        def precondition(gradient: Array) -> Array:
            return signals.passes.scale_basis(gradient, inverse_curvature)

        point = evaluate_objective(self.basis, restart_count)
        b = point.extra.coefficients
        weighted_dof = (
            np.maximum(signals.equation_counts - self.rank, 0.1 * signals.equation_counts)
            * self.weights**2
        )
        curvature = weighted_dof @ abs_squared(b) / (1 + signals.passes.real) + self.variance * len(
            b
        )
        inverse_curvature = 1 / (signals.passes.density[:, None] * curvature + ridge)
        yield replace(self, fits=point.extra), point.value
        for point in iterate_lbfgs(evaluate_objective, point, precondition, self.memory):  # noqa: B020
            b = point.extra.coefficients
            yield replace(self, basis=point.x, fits=point.extra), point.value


def _compute_determined_fraction(strengths: Array) -> Array:
    """Return γ, the fraction of each column that the data determines (MacKay, 1992)."""
    return 2 / (1 + np.sqrt(1 + 4 / np.maximum(strengths, 1e-100)))


def estimate_noise_floor(squared_norms: Array, residual_dof: Array, energy: Array) -> float:
    """Return the maximum-likelihood f for noise variances proportional to ``1 + f / energy``."""
    floors = np.append(0, np.geomspace(energy.min() / 10, energy.max() * 100, 15))
    profiles = 1 + floors[:, None] / energy
    cost = (
        residual_dof.sum() * np.log((squared_norms / profiles).sum(1) + 1e-300)
        + np.log(profiles) @ residual_dof
    )
    # Favour f = 0, so that weak signals are downweighted only on significant evidence.
    cost[0] -= 10
    return float(floors[cost.argmin()])
