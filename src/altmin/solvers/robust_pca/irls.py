"""Robust PCA by iteratively reweighted least squares (IRLS), with automatic rank and threshold.

With the scaled residual ``Z[i, j] = (X - U @ V.T)[i, j] / (rows[i] * cols[j])``, the objective is
the Cauchy loss ``Σ log(1 + |Z[i, j]|²)`` over the observed entries. One pass over `X`:

1. computes the weights ``W = 1 / (1 + |Z|²)``;
2. takes a weighted least-squares step in `U`, and then in `V`;
3. re-estimates the scales `rows` and `cols`, which decrease as the fit improves;
4. advances a block power iteration on ``W * Z``, adds the probe vectors whose singular values
   exceed the noise edge to the factors, and prunes the components below it.

On noiseless data the scale decreases to rounding level. On noisy data it converges, and refinement
passes with the hard weights ``W = |Z| < cutoff`` follow.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Annotated, Any, Self

import numpy as np

from altmin.core.arrays import Array, abs_squared, draw_gaussian
from altmin.core.driver import RunOutcome, State
from altmin.core.lowrank import LowRank
from altmin.core.records import NOT_STORED, Key, register_record
from altmin.core.resume import NO_RESUME, ResumeTracker
from altmin.core.stall import StallCounter
from altmin.linalg.gram_systems import solve_gram_systems
from altmin.solvers.robust_pca.kernels import (
    DAMPING,
    ColumnSums,
    RowUpdate,
    compute_damped_curvature,
)
from altmin.solvers.robust_pca.problem import RobustPCAProblem
from altmin.solvers.robust_pca.residual_scales import ScaleModel

# Widths of the power iteration: initially, beyond the significant vectors, and at most.
INITIAL_PROBE_COUNT = 12
EXTRA_PROBE_COUNT = 4
MAX_PROBE_COUNT = 128
# Multiples of the noise edge, which is the largest singular value expected of noise. A probe is
# added only above ADD_THRESHOLD, and a component is pruned below PRUNE_THRESHOLD.
ADD_THRESHOLD = 1.12
PRUNE_THRESHOLD = 1.0
# Above this multiple of the noise edge, a probe needs no spectral gap.
STRONG_SIGNAL_THRESHOLD = 2.0
# Ratios to the next singular value that count as a gap: at a low rank, and at any rank.
MIN_GAP_RATIO = 1.15
LARGE_GAP_RATIO = 2.5
# An added probe exceeds this fraction of the strongest probe, and of the norm of the last step.
MIN_RELATIVE_STRENGTH = 0.5
# A vector concentrated on up to this many rows or columns is treated as fitting outliers.
MAX_LOCALIZED_SUPPORT = 8
# Annealing has converged when the log scale and the factors change by less than this per pass.
CONVERGENCE_TOL = 0.01
# Annealing also stops after this many passes in which the scale has not halved.
MAX_STALLED_ITERATIONS = 80
# The rank update is skipped while each pass multiplies the scale by less than this.
FAST_DECAY_RATIO = 0.3
# The maximum number of passes with hard weights.
MAX_REFINEMENT_PASSES = 30
# Above this rank, every step is a scaled gradient step, with no per-row Gram matrix.
MAX_EXACT_STEP_RANK = 40
# The limit on scale factors after a restart. Without one, a row that has many outliers would raise
# its scale until it fitted them again.
MAX_RESTART_FACTOR = 1.5

type RobustState = State[LowRank, ScaleModel]
type RobustRun = RunOutcome[LowRank, ScaleModel]


def iterate_irls(
    problem: RobustPCAProblem,
    rank: int | None,
    threshold: float | None = None,
    resume_tracker: ResumeTracker = NO_RESUME,
) -> Iterator[RobustState]:
    """Anneal the scale with Cauchy weights, then refine with hard weights.

    If annealing ends below a specified `rank`, it is repeated with that rank forced.
    """
    state = (
        replace(resume_tracker.saved_state, problem=problem)
        if resume_tracker.saved_state
        else _IRLSState.from_problem(problem, rank)
    )
    if not state.refinement_count:
        yield from state.anneal_scale(resume_tracker)
        if rank and state.estimate.rank < rank and not state.is_rank_forced:
            state.is_rank_forced = True
            yield from state.anneal_scale(resume_tracker)
    yield from state.refine_estimate(threshold, resume_tracker)


def iterate_restart(
    problem: RobustPCAProblem, start: LowRank, threshold: float | None
) -> Iterator[RobustState]:
    """Anneal and refine from a `start` that is near a solution, at no higher rank."""
    state = _IRLSState.from_problem(problem, start.rank, start)
    state.is_convergence_slow = True
    state.max_factor = MAX_RESTART_FACTOR
    yield from state.anneal_scale(NO_RESUME)
    yield from state.refine_estimate(threshold, NO_RESUME)


def iterate_ranks(problem: RobustPCAProblem, pass_count: int) -> Iterator[LowRank]:
    """Yield a coarse estimate of rank 1, 2, ..., after `pass_count` passes at each rank."""
    state = _IRLSState.from_problem(problem, 1)
    state.is_rank_forced = True
    state.run_pass(0.0)
    for rank in range(1, min(problem.shape) + 1):
        for remaining_passes in range(pass_count, 0, -1):
            # The last pass appends the next component, with a zero left factor.
            state.max_rank = min(rank + (remaining_passes == 1), *problem.shape)
            state.run_pass(0.0)
        yield LowRank(state.estimate.left[:, :rank], state.estimate.right[:, :rank])


def estimate_scale_model(problem: RobustPCAProblem, estimate: LowRank) -> ScaleModel:
    """Estimate the residual scales of a fixed `estimate`, such as that of a reference method."""
    state = _IRLSState.from_problem(problem, None, estimate)
    state.probe = state.probe[:, :0]
    for _ in range(6):
        state.estimate = estimate
        state.run_pass(0.0)
    return state.scale_model


@register_record("robust_pca_state")
@dataclass(eq=False)
class _IRLSState:
    """The mutable state of `iterate_irls`, as checkpoints store it."""

    problem: Annotated[RobustPCAProblem, NOT_STORED]
    max_rank: Annotated[int, Key("max_rank")]
    estimate: Annotated[LowRank, Key("estimate")]
    scale_model: Annotated[ScaleModel, Key("residual_scale")]
    probe: Annotated[Array, Key("probe_vectors")]
    is_rank_forced: Annotated[bool, Key("is_rank_forced")] = False
    is_convergence_slow: Annotated[bool, Key("is_convergence_slow")] = False
    is_convergence_fast: Annotated[bool, Key("is_convergence_fast")] = False
    factor_change: Annotated[float, Key("factor_change")] = np.inf
    pass_count: Annotated[int, Key("pass_count")] = 0
    refinement_count: Annotated[int, Key("refinement_count")] = 0
    annealing_counters: Annotated[tuple[Any, ...], Key("annealing_counters")] = ()
    """The loop variables of `anneal_scale`. Empty except in a saved state."""
    max_factor: Annotated[float | None, NOT_STORED] = None
    """The limit on the scale factor of a row or column."""

    @classmethod
    def from_problem(
        cls, problem: RobustPCAProblem, rank: int | None, start: LowRank | None = None
    ) -> Self:
        start = start or problem.start or LowRank.zeros(problem.shape, problem.dtype)
        start = start.truncated(rank, tol=1e-12) if start.rank else start
        scale_model = ScaleModel.from_estimate(problem, start)
        probe = _draw_probes(problem, INITIAL_PROBE_COUNT)
        return cls(problem, rank or _compute_max_rank(problem), start, scale_model, probe)

    def _save_resume_state(self, resume_tracker: ResumeTracker, *counters: Any) -> None:
        resume_tracker.record(replace(self, problem=None, annealing_counters=counters))  # type: ignore[arg-type]

    def anneal_scale(self, resume_tracker: ResumeTracker) -> Iterator[RobustState]:
        """Run passes with Cauchy weights until the scale, rank and factors converge or stall."""
        counters = self.annealing_counters or (0, 0, 0, np.inf, 0, 0)
        first_iteration, converged_count, slow_count = counters[:3]
        reference_scale, improved_iteration, highest_rank = counters[3:]
        self.annealing_counters = ()
        # Checkpoints store the iteration of the last improvement, not the count since it.
        stall = StallCounter(0.5, reference_scale, first_iteration - 1 - improved_iteration)
        for iteration in count(first_iteration):
            improved_iteration = iteration - 1 - stall.count
            self._save_resume_state(
                resume_tracker,
                iteration,
                converged_count,
                slow_count,
                stall.reference,
                improved_iteration,
                highest_rank,
            )
            previous_scale = self.scale_model.global_scale
            rank = self.estimate.rank
            probe_count = self.probe.shape[1]
            yield self.run_pass(0.0)
            log_scale_change = np.log(self.scale_model.global_scale / previous_scale)
            is_rank_stable = self.estimate.rank == rank and not self.scale_model.is_frozen
            is_rank_stable &= self.probe.shape[1] < probe_count + EXTRA_PROBE_COUNT
            is_scale_stable = abs(log_scale_change) < CONVERGENCE_TOL
            is_converged = (
                is_rank_stable and is_scale_stable and self.factor_change < CONVERGENCE_TOL
            )
            converged_count = converged_count + 1 if is_converged else 0
            is_moving = self.scale_model.is_frozen or self.factor_change > 5 * CONVERGENCE_TOL
            is_slow = is_moving and log_scale_change > -0.6 and self.estimate.rank <= highest_rank
            slow_count = slow_count + 1 if is_slow else 0
            self.is_convergence_slow |= slow_count >= 4
            stall.update(
                self.scale_model.global_scale, force_reset=self.estimate.rank > highest_rank
            )
            highest_rank = max(highest_rank, self.estimate.rank)
            if converged_count >= 3 or stall.count > MAX_STALLED_ITERATIONS:
                return

    def refine_estimate(
        self, threshold: float | None, resume_tracker: ResumeTracker
    ) -> Iterator[RobustState]:
        """Run passes with hard weights, at `threshold` or else at an estimated cutoff."""
        if not self.refinement_count:
            if threshold:
                self.scale_model = self.scale_model.make_uniform(threshold / 3)
            else:
                self.scale_model = self.scale_model.drop_insignificant_factors()
            self.probe = self.probe[:, :0]
        while self.refinement_count < MAX_REFINEMENT_PASSES:
            if self.refinement_count:
                self._save_resume_state(resume_tracker)
            self.refinement_count += 1
            cutoff = self.problem.estimate_cutoff(self.estimate, self.scale_model.scales).threshold
            yield self.run_pass(3.0 if threshold else max(cutoff, 1.0))
            if self.factor_change < CONVERGENCE_TOL / 10:
                return

    def run_pass(self, cutoff: float) -> RobustState:
        """Update both factors. With `cutoff` 0 (Cauchy weights), also the scales and the rank."""
        problem = self.problem
        scales = self.scale_model.scales
        rank = self.estimate.rank
        scaled = scales.to_internal_units(self.estimate)
        search_basis = (
            scaled.right if self.is_convergence_fast else np.hstack([scaled.right, self.probe])
        )
        directions, R = np.linalg.qr(search_basis)
        V, probe = directions[:, :rank], directions[:, rank:]
        U = scaled.left @ R[:rank, :rank].T
        is_undersampled = problem.entry_count < 12 * rank * max(problem.shape)
        use_exact_step = 0 < rank <= MAX_EXACT_STEP_RANK and (
            is_undersampled or self.is_convergence_slow
        )
        row_update, column_sums = problem.sweep_rows(
            LowRank(U, V), scales, probe, use_exact_step, cutoff
        )
        basis, R = np.linalg.qr(row_update.left_and_probe)
        left, R_leading = basis[:, :rank], R[:rank, :rank]
        # With [U, probe images] = basis @ R, the right-hand side for `basis` is R^-H @ rhs.
        rhs = (_compute_scaled_pinv(R).conj().T @ column_sums.rhs).T
        if use_exact_step:
            # If a probe image is in the span of U, as for repeated rows, R is singular, and the
            # leading block of its pseudo-inverse is not the inverse of `R_leading`.
            inverse_adjoint = _compute_scaled_pinv(R_leading).conj().T
            gram_transform = np.kron(inverse_adjoint, inverse_adjoint.conj())
            step = solve_gram_systems((gram_transform @ column_sums.gram).T, rhs[:, :rank], DAMPING)
        else:
            curvature = compute_damped_curvature(column_sums.weight_sum, len(U), rank)
            step = rhs[:, :rank] / curvature[:, None]
        scaled = LowRank(left, V @ R_leading.T + step)
        # The mean squared step per parameter, in units of the error due to noise.
        squared_steps = abs_squared(row_update.step).sum(1), abs_squared(step).sum(1)
        step_energy = float(squared_steps[0].sum() + squared_steps[1].sum())
        self.factor_change = step_energy / max(rank * sum(problem.shape), 1)
        if not cutoff:
            previous_scale = self.scale_model.global_scale
            self.scale_model = self.scale_model.update_from_pass(
                problem, row_update, column_sums, (left, V), squared_steps
            )
            if self.max_factor:
                self.scale_model = self.scale_model.limit_factors(self.max_factor)
            if not self.is_convergence_fast:
                scaled = self._update_rank(
                    scaled, basis[:, rank:], rhs[:, rank:], row_update, column_sums
                )
            # The scale cannot decrease this fast while a component is missing.
            is_scale_falling = self.scale_model.global_scale < FAST_DECAY_RATIO * previous_scale
            self.is_convergence_fast = (
                is_scale_falling and scaled.rank == rank > 0 and not self.is_rank_forced
            )
        self.estimate = scales.to_user_units(scaled)
        residual_norm = (
            float(row_update.energy[:, 1].astype(float) @ scales.rows.astype(float) ** 2) ** 0.5
        )
        # Rounding errors grow with the estimate, so divide by its relative norm if above 1.
        column_norms = np.linalg.norm(self.estimate.left, axis=0)
        size = float(np.linalg.norm(self.estimate.right / (problem.norm or 1) * column_norms))
        residual_norm *= float(scales.cols.max()) / max(size, 1)
        self.pass_count += 1
        return State(
            self.estimate, residual_norm, stoppable=False, learned=self.scale_model, is_best=True
        )

    def _update_rank(
        self,
        scaled: LowRank,
        left_probes: Array,
        right_probes: Array,
        row_update: RowUpdate,
        column_sums: ColumnSums,
    ) -> LowRank:
        """Return `scaled` with weak components pruned and significant probes appended.

        ``left_probes @ right_probes.T`` approximates the weighted residual. Replaces `self.probe`.
        """
        rank = scaled.rank
        shape = self.problem.shape
        directions, singular_values, rotation = np.linalg.svd(right_probes, full_matrices=False)
        edges = _estimate_noise_edges(
            row_update.energy[:, 0], column_sums.energy, rank, singular_values
        )
        mean_weight = float(row_update.weight_sum.sum()) / (shape[0] * shape[1])
        is_candidate = np.arange(len(singular_values)) < self.max_rank - rank
        added_count = int(is_candidate.sum())
        if not self.is_rank_forced:
            # The weights are non-linear, so unfitted signal produces weaker spurious components.
            step_norm = mean_weight * (self.factor_change * rank * sum(shape)) ** 0.5
            is_candidate &= singular_values > MIN_RELATIVE_STRENGTH * max(
                step_norm, singular_values.max(initial=0)
            )
            is_candidate &= _is_delocalized(directions) & _is_delocalized(left_probes @ rotation.T)
            # While the scale is frozen above the residual, outliers would be fitted as components.
            signal_count = (
                0
                if rank and self.scale_model.is_frozen
                else _count_signal_probes(singular_values, edges[1:], rank, shape)
            )
            added_count = int(np.flatnonzero(is_candidate[:signal_count]).max(initial=-1)) + 1
            scaled = (
                _prune_components(scaled, PRUNE_THRESHOLD * edges[added_count] / mean_weight)
                if rank
                else scaled
            )
        # Keep enough probes to span every singular value above the noise edge, and detect a gap.
        significant_count = (
            int(np.flatnonzero(singular_values > ADD_THRESHOLD * edges[1:]).max(initial=-1)) + 1
        )
        probe_count = max(significant_count - added_count, 0) + EXTRA_PROBE_COUNT
        if significant_count >= len(singular_values) - 1 and (
            not self.scale_model.is_frozen or not rank
        ):
            probe_count = 2 * max(len(singular_values) - added_count, EXTRA_PROBE_COUNT)
        elif not rank + added_count:
            probe_count = max(probe_count, len(singular_values))
        max_probe_count = min(
            max(shape[1] // 2, INITIAL_PROBE_COUNT),
            MAX_PROBE_COUNT,
            self.max_rank + EXTRA_PROBE_COUNT - rank,
        )
        probe_count = max(
            min(probe_count, max_probe_count, shape[1] - scaled.rank - added_count), 0
        )
        retained_probes = directions[:, added_count:][:, :probe_count]
        self.probe = np.hstack(
            [retained_probes, _draw_probes(self.problem, probe_count - retained_probes.shape[1])]
        )
        new_left = np.zeros((shape[0], added_count), scaled.dtype)
        return scaled + LowRank(new_left, directions[:, :added_count])


def _draw_probes(problem: RobustPCAProblem, width: int) -> Array:
    return draw_gaussian(problem.rng, (problem.shape[1], width), problem.dtype)


def _compute_max_rank(problem: RobustPCAProblem) -> int:
    """Return the rank r at which ``r * (n + q - r)`` is two thirds of the observed entries."""
    mean_dimension = sum(problem.shape) / 2
    return max(int(mean_dimension - (mean_dimension**2 - 2 / 3 * problem.entry_count) ** 0.5), 1)


def _compute_scaled_pinv(R: Array) -> Array:
    """Return the pseudo-inverse of `R`, with a cutoff that is invariant to its column norms."""
    column_norms = np.linalg.norm(R, axis=0)
    column_norms[column_norms == 0] = 1
    return np.linalg.pinv(R / column_norms, rtol=1e-5) / column_norms[:, None]


def _count_signal_probes(
    singular_values: Array, edges: Array, rank: int, shape: tuple[int, int]
) -> int:
    """Return the number of leading probes that belong to the low-rank matrix.

    Real data has a slowly decaying spectrum, and fitting all of it would absorb the outliers. So
    the last accepted value must exceed ``STRONG_SIGNAL_THRESHOLD * edges`` or precede a gap.
    """
    rank_fraction = (rank + 1 + np.arange(len(singular_values))) / min(shape)
    # The last probe has not converged, so it cannot show a gap.
    next_values = np.full(len(singular_values), np.inf)
    next_values[:-2] = singular_values[1:-1]
    has_gap = (singular_values > MIN_GAP_RATIO * next_values) & (rank_fraction <= 1 / 3)
    is_strong = (singular_values > STRONG_SIGNAL_THRESHOLD * edges) & (rank_fraction <= 1 / 4)
    is_signal = (singular_values > ADD_THRESHOLD * edges) & (
        has_gap | is_strong | (singular_values > LARGE_GAP_RATIO * next_values)
    )
    return int(np.flatnonzero(is_signal).max(initial=-1)) + 1


def _estimate_noise_edges(
    row_energies: Array, column_energies: Array, rank: int, singular_values: Array
) -> Array:
    """Estimate the largest singular value of independent noise with these row and column energies.

    Element k applies after the first k `singular_values` have been removed as signal.
    """
    total_energy = float(row_energies.sum()) or 1.0
    remaining_fraction = np.maximum(
        1 - np.r_[0, np.cumsum(singular_values**2)] / total_energy, 1e-6
    )
    ranks = rank + np.arange(len(remaining_fraction))
    edges = np.zeros(len(remaining_fraction))
    for energy in (row_energies, column_energies):
        dof_fraction = np.maximum(1 - ranks / len(energy), 0.05)
        edges += np.sqrt(float(energy @ energy) / total_energy * remaining_fraction / dof_fraction)
    return edges


def _prune_components(scaled: LowRank, threshold: float) -> LowRank:
    """Drop the components of `scaled` below `threshold`. Its left factor must be orthonormal.

    Also drop those below ``threshold / 2`` once the rows or columns of highest leverage are
    excluded, since they would fit the outliers there.
    """
    V, s, rotation = np.linalg.svd(scaled.right, full_matrices=False)
    is_strong = s > threshold
    U, s, V = scaled.left @ rotation[is_strong].T, s[is_strong], V[:, is_strong]
    for axis, basis in enumerate((U, V)):
        excluded_count = min(-(-(len(basis) - 2 * len(s) - 1) // 20), MAX_LOCALIZED_SUPPORT)
        if excluded_count < 1 or not len(s):
            continue
        top_rows = basis[
            np.argpartition(abs_squared(basis).sum(1), -excluded_count)[-excluded_count:]
        ]
        eigenvalues, eigenvectors = np.linalg.eigh(
            np.eye(len(s), dtype=s.dtype) - top_rows.conj().T @ top_rows
        )
        _, restricted_values, axes = np.linalg.svd(
            np.sqrt(np.abs(eigenvalues))[:, None] * eigenvectors.conj().T * s
        )
        if restricted_values[-1] < threshold / 2:
            retained_axes = axes[restricted_values >= threshold / 2].T
            factor, other_factor = (
                (basis * s) @ retained_axes.conj(),
                (U, V)[1 - axis] @ retained_axes,
            )
            return LowRank(other_factor, factor) if axis else LowRank(factor, other_factor)
    return LowRank(U, V * s)


def _is_delocalized(directions: Array) -> Array:
    """Return a mask of the unit columns of `directions` with a large participation ratio."""
    return (abs_squared(directions) ** 2).sum(0) * min(
        1 + len(directions) / 12, MAX_LOCALIZED_SUPPORT
    ) < 1
