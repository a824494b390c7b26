"""The default algorithm: Gauss-Newton with an adaptive ridge penalty, which selects the rank.

At the SVD ``X = U diag(s) V.T``, each iteration solves for D = [dU; dV] in

    min_D  step ‖A(X) − y + J D‖² + Σ_j w[j] ‖(F + D)[:, j]‖²,    F = [U diag(s); V diag(s)],

by conjugate gradients, and follows with an exact line search (see `steps`). J is the Jacobian of
the measurements, and `ridge` derives w from the residual (Gavish and Donoho, 2017). Before each
iteration, components far below the noise edge are pruned, and the top singular vectors of the
back-projected residual are appended.

A stage is a sequence of iterations with one penalty scale. After the first stage converges,
annealing stages with weaker penalties try to escape a local minimum.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import numpy as np

from altmin.core.arrays import Array, draw_gaussian
from altmin.core.driver import State
from altmin.core.lowrank import LowRank
from altmin.core.records import Key, register_record
from altmin.core.result import get_working_precision
from altmin.core.resume import NO_RESUME, ResumeTracker
from altmin.linalg.orthogonalization import orthonormalize
from altmin.solvers.sensing.problem import MatrixSensingProblem
from altmin.solvers.sensing.ridge import Ridge
from altmin.solvers.sensing.steps import GaussNewtonModel, SingularTriplets, find_candidates

# Singular values, as fractions of the noise edge, below which a component is pruned, and above
# which it counts towards the selected rank.
PRUNE_THRESHOLD = 0.05
SIGNIFICANCE_THRESHOLD = 0.5
# A stage ends when `STALL_WINDOW` iterations decrease neither the residual norm nor the noise edge
# by `MIN_RELATIVE_DECREASE`, or at its iteration limit.
STALL_WINDOW = 3
MIN_RELATIVE_DECREASE = 0.006
MAX_STAGE_ITERATIONS = 300
MAX_ANNEALING_ITERATIONS = 12
# Steps use single precision until one needs more Hessian-vector products than this.
MAX_SINGLE_PRECISION_PRODUCTS = 60
# The penalty scales of successive annealing stages.
PENALTY_SCALES = (0.85, 0.7, 0.55, 0.4, 0.2, 0.05)
# Annealing has escaped a local minimum if the noise edge falls to this fraction.
ESCAPE_EDGE_RATIO = 0.3
# Annealing is repeated from random restarts, unless rank selection has already found more than
# `MAX_RESTART_RANK` significant components.
MAX_ANNEALING_ATTEMPTS = 4
MAX_RESTART_RANK = 3
# The residual is likely to be noise if the smallest significant singular value exceeds the noise
# edge by this factor.
MIN_NOISE_GAP = 3


@register_record("sensing_fit")
class SensingFit(NamedTuple):
    """An estimate as an SVD, with its residual and the ridge derived from that residual."""

    svd: Annotated[SingularTriplets, Key("svd")]
    residual: Annotated[Array, Key("residual")]
    ridge: Annotated[Ridge, Key("ridge")]

    @classmethod
    def from_estimate(
        cls, problem: MatrixSensingProblem, X: LowRank, residual: Array | None = None
    ) -> "SensingFit":
        svd = SingularTriplets.from_matrix(X, problem.psd)
        residual = problem.residual(X) if residual is None else residual
        return cls(
            svd, residual, Ridge.from_residual(problem, svd.s, float(np.linalg.norm(residual)))
        )

    @property
    def rank(self) -> int:
        return len(self.svd.s)

    @property
    def state(self) -> State[LowRank, None]:
        return State(self.svd.matrix, self.residual, stoppable=False, loss=self.ridge.noise_edge)

    @property
    def residual_norm(self) -> float:
        return float(np.linalg.norm(self.residual))

    def is_exact(self, problem: MatrixSensingProblem) -> bool:
        """Return whether the relative residual is within the working precision."""
        return self.residual_norm <= get_working_precision(problem.dtype) * problem.norm

    def truncate_rank(self, problem: MatrixSensingProblem, rank: int) -> "SensingFit":
        if rank >= self.rank:
            return self
        return SensingFit.from_estimate(problem, self.svd.select_components(slice(rank)).matrix)

    def count_significant_components(self) -> int:
        """Count the singular values above `SIGNIFICANCE_THRESHOLD` times the noise edge."""
        return int((self.svd.s > SIGNIFICANCE_THRESHOLD * self.ridge.noise_edge).sum())


@register_record("sensing_stage")
@dataclass(frozen=True, eq=False)
class SensingStage:
    """The resumable state of one stage: a sequence of iterations with one penalty scale."""

    fit: Annotated[SensingFit, Key("fit")]
    max_rank: Annotated[int, Key("max_rank")]
    candidate_vectors: Annotated[Array, Key("candidate_vectors")]
    """Right singular vectors that initialise the next search for new components."""
    residual_norms: Annotated[tuple[float, ...], Key("residual_norms")]
    """The residual norm at the start and after each iteration."""
    running_minima: Annotated[tuple[Array, ...], Key("running_minima")]
    """The minima of the residual norm and the noise edge, for each entry of `residual_norms`."""
    penalty_scale: Annotated[float, Key("penalty_scale")] = 1.0
    reference_fit: Annotated[SensingFit | None, Key("reference_fit")] = None
    """During annealing, the converged fit to improve on."""
    remaining_schedule: Annotated[tuple[tuple[bool, float], ...], Key("remaining_schedule")] = ()
    """For each pending annealing stage: whether it redraws weak components, and its scale."""
    is_final: Annotated[bool, Key("is_final")] = False
    is_single_precision: Annotated[bool, Key("is_single_precision")] = True

    @classmethod
    def from_fit(
        cls, fit: SensingFit, max_rank: int, is_single_precision: bool, **fields: Any
    ) -> "SensingStage":
        running_minima = (np.full(2, np.inf),)
        return cls(
            fit,
            max_rank,
            fit.svd.V[:, :0],
            (fit.residual_norm,),
            running_minima,
            is_single_precision=is_single_precision,
            **fields,
        )

    @property
    def has_escaped(self) -> bool:
        return (
            self.reference_fit is not None
            and self.fit.ridge.noise_edge < ESCAPE_EDGE_RATIO * self.reference_fit.ridge.noise_edge
        )

    @property
    def is_stalled(self) -> bool:
        return self.residual_norms[-1] > 0.9 * self.residual_norms[-2]

    def has_ended(self, problem: MatrixSensingProblem) -> bool:
        """Return whether the stage has converged, escaped, or reached its iteration limit."""
        iteration_count = len(self.residual_norms) - 1
        previous_minima = self.running_minima[max(iteration_count - STALL_WINDOW, 0)]
        has_converged = (
            self.running_minima[-1] > (1 - MIN_RELATIVE_DECREASE) * previous_minima
        ).all()
        if has_converged or self.has_escaped:
            return True
        if not self.residual_norms[-1] or (self.is_stalled and self.fit.is_exact(problem)):
            return True
        max_iter = MAX_ANNEALING_ITERATIONS if self.reference_fit else MAX_STAGE_ITERATIONS
        return iteration_count >= max_iter


def gauss_newton(
    problem: MatrixSensingProblem,
    rank: int | None = None,
    resume_tracker: ResumeTracker = NO_RESUME,
    *,
    tol: float = 0.0,
) -> Iterator[State[LowRank, None]]:
    """Yield fits with at most `rank` components, by default the significant ones.

    Each linear system is solved only as accurately as a relative residual of `tol` requires.
    """
    max_rank = rank or problem.get_max_identifiable_rank()
    start = problem.start or LowRank.zeros(problem.shape, problem.dtype)
    if not problem.norm:
        yield SensingFit.from_estimate(problem, start.truncated(0)).state
        return
    runner = _StageRunner(problem, max_rank, rank is None, tol)
    stage = resume_tracker.saved_state
    if not stage:
        fit = SensingFit.from_estimate(problem, start).truncate_rank(problem, max_rank)
        stage = SensingStage.from_fit(fit, max_rank, is_single_precision=True)
    while True:
        resume_tracker.record(stage)
        if len(stage.residual_norms) > 1 and stage.has_ended(problem):
            if not (next_stage := runner.build_next_stage(stage)):
                break
            stage = next_stage
        stage = runner.take_step(stage)
        yield stage.fit.state
    yield (stage.reference_fit or stage.fit).state


@dataclass
class _StageRunner:
    """The iteration within a stage, and the transition between stages."""

    problem: MatrixSensingProblem
    max_rank: int
    selects_rank: bool
    """Whether the rank is unknown, in which case components are added incrementally."""
    tol: float

    def take_step(self, stage: SensingStage) -> SensingStage:
        """Prune and append components, and take one Gauss-Newton step."""
        problem = self.problem
        fit = stage.fit
        norms = stage.residual_norms
        residual_ratio = norms[-1] / norms[-2] if len(norms) > 1 else 1.0
        ridge = fit.ridge
        if stage.reference_fit:
            ridge = Ridge.from_residual(problem, fit.svd.s, fit.residual_norm, stage.penalty_scale)

        # Prune. The residual must then be recomputed, which None indicates.
        svd = fit.svd.select_components(fit.svd.s > PRUNE_THRESHOLD * ridge.noise_edge)
        rank = len(svd.s)
        residual = fit.residual if rank == fit.rank else None

        # Append components from the back-projected residual.
        candidate_vectors = stage.candidate_vectors
        max_new_count = max(rank // 2, 3) if self.selects_rank else stage.max_rank
        if (count := min(stage.max_rank - rank, max_new_count)) > 0:
            candidates = find_candidates(problem, svd, fit.residual, candidate_vectors, count)
            # While the residual decreases quickly, insignificant components would only slow it.
            accept_all = residual_ratio > 0.5 or not rank
            new = denoise_candidates(candidates, ridge, accept_all)
            candidate_vectors = candidates.V[:, 0 if accept_all else len(new.s) :]
            if len(new.s):
                new, residual_change = _limit_component_scale(problem, new, fit.residual, ridge)
                svd = svd.append_components(new)
                if residual is not None:
                    residual = residual + residual_change

        # Far above the noise the problem is nearly linear, so a lower CG tolerance is worthwhile.
        useful_tol = max(ridge.noise_edge / float(svd.s.min()), residual_ratio**3 / 100, 1e-5)
        required_tol = self.tol * problem.norm / (fit.residual_norm or 1)
        cg_tol = min(0.3 * max(useful_tol, required_tol), 0.3)
        model = GaussNewtonModel(
            problem, svd, ridge.compute_weights(svd.s), stage.is_single_precision
        )
        fit = SensingFit.from_estimate(problem, *model.take_step(residual, cg_tol))

        minima = np.minimum(stage.running_minima[-1], (fit.residual_norm, fit.ridge.noise_edge))
        stage = replace(
            stage,
            fit=fit,
            candidate_vectors=candidate_vectors,
            residual_norms=(*norms, fit.residual_norm),
            running_minima=(*stage.running_minima, minima),
        )
        is_limited_by_rounding = stage.is_stalled and fit.residual_norm < 1e-4 * problem.norm
        if model.product_count > MAX_SINGLE_PRECISION_PRODUCTS or is_limited_by_rounding:
            return replace(stage, is_single_precision=False)
        return stage

    def build_next_stage(self, stage: SensingStage) -> SensingStage | None:
        """Return an annealing stage, the final stage at the selected rank, or None to stop.

        Near the counting limit, a fit can converge with signal left in its residual. Weaker
        penalties are then tried, first from the fit and then with its weak components redrawn.
        """
        max_rank = self.max_rank
        fit = stage.fit
        reference_fit = stage.reference_fit or stage.fit
        schedule = stage.remaining_schedule
        if stage.is_final:
            return None
        if stage.has_escaped:
            return SensingStage.from_fit(fit, max_rank, stage.is_single_precision)
        if not stage.reference_fit:
            schedule = _build_schedule(self._count_annealing_attempts(reference_fit, max_rank))
        if schedule:
            redraws, penalty_scale = schedule[0]
            fit = self._redraw_weak_components(reference_fit, max_rank) if redraws else fit
            stage_rank = max_rank
            if self.selects_rank:
                stage_rank = min(2 * fit.count_significant_components() + 2, max_rank)
            return SensingStage.from_fit(
                fit,
                stage_rank,
                stage.is_single_precision,
                penalty_scale=penalty_scale,
                reference_fit=reference_fit,
                remaining_schedule=schedule[1:],
            )
        significant_count = max(reference_fit.count_significant_components(), 1)
        if self.selects_rank and significant_count < reference_fit.rank:
            return SensingStage.from_fit(
                reference_fit.truncate_rank(self.problem, significant_count),
                significant_count,
                stage.is_single_precision,
                is_final=True,
            )
        return None

    def _count_annealing_attempts(self, fit: SensingFit, max_rank: int) -> int:
        """Return the number of annealing attempts, which grows with parameters per equation."""
        problem = self.problem
        significant_count = fit.count_significant_components()
        target_rank = min(significant_count + 1, max_rank) if self.selects_rank else max_rank
        parameter_ratio = problem.count_parameters(target_rank) / problem.equation_count
        if parameter_ratio >= 1 or fit.is_exact(problem):
            return 0
        gap = fit.svd.s[significant_count - 1] / fit.ridge.noise_edge if significant_count else 0
        if parameter_ratio > (0.7 if gap > MIN_NOISE_GAP else 0.6):
            # Many significant components indicate a decaying spectrum, not a local minimum.
            has_decaying_spectrum = self.selects_rank and significant_count > MAX_RESTART_RANK
            return 1 if has_decaying_spectrum else MAX_ANNEALING_ATTEMPTS
        # A flat spectrum resembles noise until a weak penalty admits all components together.
        may_have_flat_spectrum = (
            self.selects_rank
            and problem.count_parameters(-(-min(problem.shape) // 5)) < problem.equation_count
        )
        return int(
            (gap <= MIN_NOISE_GAP and (parameter_ratio > 0.4 or may_have_flat_spectrum))
            or self._is_overdamped(fit)
        )

    def _redraw_weak_components(self, fit: SensingFit, max_rank: int) -> SensingFit:
        """Replace the components below 3 times the noise edge with random ones at the edge."""
        problem = self.problem
        noise_edge = fit.ridge.noise_edge
        strong = fit.svd.select_components(
            np.flatnonzero(fit.svd.s[: max_rank - 1] > 3 * noise_edge)
        )
        count = min(max_rank - len(strong.s), 2 if self.selects_rank else max_rank)
        U, V = (
            orthonormalize(draw_gaussian(problem.rng, (size, count), problem.dtype))
            for size in problem.shape
        )
        redrawn = SingularTriplets(
            U, np.full(count, noise_edge, strong.s.dtype), U.conj() if problem.psd else V
        )
        return SensingFit.from_estimate(problem, strong.append_components(redrawn).matrix)

    def _is_overdamped(self, fit: SensingFit) -> bool:
        """Return whether the gradient is far below that of noise, as with unequal energies."""
        if fit.rank == min(self.problem.shape):
            return False
        candidate = find_candidates(self.problem, fit.svd, fit.residual, fit.svd.V[:, :0], 1)
        return bool(candidate.s[0] < 0.4 * fit.ridge.activation_threshold)


def _build_schedule(attempt_count: int) -> tuple[tuple[bool, float], ...]:
    """Return the annealing stages. Later attempts redraw weak components and use fewer scales."""
    return tuple(
        (attempt > 0 and index == 0, penalty_scale)
        for attempt in range(attempt_count)
        for index, penalty_scale in enumerate(PENALTY_SCALES[2:-1] if attempt else PENALTY_SCALES)
    )


def _limit_component_scale(
    problem: MatrixSensingProblem, new: SingularTriplets, residual: Array, ridge: Ridge
) -> tuple[SingularTriplets, Array]:
    """Return the components `new` and their measurements, scaled down to avoid overshoot.

    A component that aligns with a few rank-one measurements has an atypically large gain.
    """
    measurements = problem.forward(new.matrix)
    energy = float(np.linalg.norm(measurements)) ** 2 or 1
    optimal_step = -float(np.vdot(measurements, residual).real) / energy
    min_scale = PRUNE_THRESHOLD * ridge.noise_edge / new.s.max()
    scale = float(np.clip(optimal_step / ridge.dof_fraction, min_scale, 1))
    return new._replace(s=scale * new.s), scale * measurements


def denoise_candidates(
    candidates: SingularTriplets, ridge: Ridge, accept_all: bool
) -> SingularTriplets:
    """Shrink the singular values, and keep the significant components unless `accept_all`."""
    # The denoiser z -> sqrt(z² − noise_edge²), in units of the noise edge.
    relative_values = np.sqrt(
        np.maximum((candidates.s / ridge.activation_threshold) ** 2 - 1, PRUNE_THRESHOLD**2)
    )
    return candidates._replace(s=ridge.noise_edge * relative_values).select_components(
        accept_all | (relative_values > SIGNIFICANCE_THRESHOLD)
    )
