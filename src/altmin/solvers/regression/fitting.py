"""One regression fit, with its conversion from and to the user's units."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from altmin.core.arrays import Array, abs_squared, get_float_info
from altmin.core.context import Method, SolveContext
from altmin.core.driver import RunOutcome, State
from altmin.core.lowrank import LowRank
from altmin.core.result import get_working_precision
from altmin.metrics import relative_error
from altmin.solvers.lowrank_methods.altmin import altmin
from altmin.solvers.regression.design import DesignMatrix
from altmin.solvers.regression.empirical_bayes import maximize_evidence
from altmin.solvers.regression.hyperparameters import (
    RegressionPosterior,
    compute_posterior,
    compute_squared_curvature,
    estimate_remainder_precision,
    rotate_to_principal_axes,
)
from altmin.solvers.regression.problem import (
    LinearModel,
    ProjectedProblem,
    RegressionProblem,
    factorize_dense,
)
from altmin.solvers.regression.reference_problem import RegressionMeasurements
from altmin.solvers.regression.whitening import Whitening

type RegressionState = State[LowRank, RegressionPosterior | None]


@dataclass(frozen=True)
class RegressionOptions:
    """The user's model options. Without `method` and `ridge`, the fit is by empirical Bayes."""

    rank: int | None
    ridge: float | None
    intercept: bool
    method: Method | None
    dtype: np.dtype[Any]

    @property
    def is_automatic(self) -> bool:
        return self.method is None and self.ridge is None


class RegressionFit:
    """A fit of `Y` on `X`, which runs on construction.

    `estimate`, `offset` and `residual_matrix` refer to `design` and to the standardised outputs,
    ``(Y - output_mean) / output_scale``.
    """

    def __init__(
        self,
        X: Any,
        Y: Array,
        options: RegressionOptions,
        context: SolveContext,
        start: LowRank | None = None,
    ) -> None:
        double_dtype = np.result_type(options.dtype, float)
        self.options = options
        self.output_count = Y.shape[1]
        self._ridge = options.ridge or 0.0
        self.design = DesignMatrix(
            X, double_dtype, center=options.intercept, scale=options.ridge is None
        )
        values, self.output_mean, self.output_scale = _standardize_outputs(
            Y.astype(double_dtype), options
        )
        self.measurements = measurements = RegressionMeasurements(
            self.design, values, options.intercept, context.rng
        )
        if start is not None:
            right = start.right / self.output_scale[:, None]
            measurements.start = LowRank(self.design.to_internal_units(start.left), right).astype(
                double_dtype
            )
        with context.open_executor() as pool:
            is_projectable = self.design.is_orthogonal and measurements.mask.all()
            problem_type = ProjectedProblem if is_projectable else RegressionProblem
            self.problem = problem_type(self.design, values, pool)
            self._whitening = (
                self._whiten_outputs(values) if is_projectable and options.is_automatic else None
            )
            self._is_solvable = bool(measurements.norm and self.design.energy.any())
            if not self._is_solvable:
                steps = self._iterate_zero_estimate()
            elif options.is_automatic:
                steps = self._iterate_default()
            else:
                steps = self._iterate_reference_method()
            self.run: RunOutcome[LowRank, RegressionPosterior | None] = context.run_fit(
                steps,
                self.problem if options.is_automatic else measurements,
                options.dtype,
                to_user_units=self.to_user_units,
                compute_error=relative_error,
                label="Regressing",
            )
            last = self.run.state.estimate
            observed = LowRank(last.left, last.right * (self.problem.observed_counts > 0)[:, None])
            self.estimate = self._drop_negligible_components(observed)
            residual = measurements.values - measurements.compute_scores(self.estimate)
            self.offset = measurements.compute_output_means(residual)
            self.residual_matrix = measurements.project_onto_observed(residual)
            self.posterior: RegressionPosterior = (
                self.run.state.learned or self._estimate_posterior()
            )

    @property
    def relative_residual(self) -> float:
        return float(np.linalg.norm(self.residual_matrix)) / (self.measurements.norm or 1.0)

    def to_user_units(self, estimate: LowRank) -> LowRank:
        return LowRank(
            self.design.to_user_units(estimate.left), estimate.right * self.output_scale[:, None]
        )

    @property
    def may_blend(self) -> bool:
        """Whether `blend_with_ridge` applies: a converged default fit with no specified rank."""
        return (
            self.options.is_automatic
            and self.options.rank is None
            and self.run.converged
            and isinstance(self.problem, ProjectedProblem)
            and self._is_solvable
        )

    def blend_with_ridge(self, weight: float) -> None:
        """Set `estimate` to ``weight * ridge solution + (1 - weight) * estimate``, of full rank."""
        self._ridge, ridge_coefficients = self.measurements.select_ridge()
        self.estimate = factorize_dense(
            weight * ridge_coefficients + (1 - weight) * self.estimate.to_dense()
        )

    def compute_coefficients(self) -> tuple[LowRank, Array]:
        """Return the coefficients and the intercept, in the user's units."""
        estimate = self.to_user_units(self.estimate)
        return (
            estimate,
            self.output_mean + self.output_scale * self.offset - self.design.shift @ estimate,
        )

    def compute_ridges(self) -> Array:
        """Return the effective ridge of each component of `estimate`."""
        posterior = self.posterior
        rank = self.estimate.rank
        if self._ridge or not self.options.is_automatic:
            return np.full(rank, self._ridge)
        specific_precision = posterior.penalty.specific
        specific_ridge = (
            specific_precision.mean() / posterior.precision.mean()
            if specific_precision.size
            else np.inf
        )
        return np.append(
            np.minimum(posterior.ridge, specific_ridge), np.full(rank, specific_ridge)
        )[:rank]

    def _build_model(self, estimate: LowRank) -> LinearModel:
        count = self.output_count * (self.options.intercept and not self.problem.is_complete)
        bias = np.zeros(count, estimate.dtype)
        return LinearModel(estimate.left, estimate.right, bias, estimate.left[:, :0])

    def _whiten_outputs(self, values: Array) -> Whitening | None:
        assert isinstance(self.problem, ProjectedProblem)
        residual_dof = self.design.sample_count - self.design.width - self.options.intercept
        if whitening := Whitening.from_residual(
            values, self.problem.orthogonal_residual, residual_dof, self.measurements.rng
        ):
            self.problem = ProjectedProblem(
                self.design, whitening.whiten_rows(values), self.problem.pool
            )
        return whitening

    def _solve_noiseless(self) -> LowRank | None:
        """Return the closed-form solution if an overdetermined system shows no noise, else None."""
        design = self.design
        options = self.options
        is_determined = (
            design.width == design.feature_count < design.sample_count - options.intercept
        )
        if not (is_determined and isinstance(self.problem, ProjectedProblem)) or self._whitening:
            return None
        exact = self.problem.solve_noiseless(get_working_precision(options.dtype) / 10)
        return exact if exact and exact.rank <= (options.rank or exact.rank) else None

    def _iterate_default(self) -> Iterator[RegressionState]:
        initial_estimate = self.measurements.start or LowRank.zeros(
            self.measurements.shape, self.measurements.dtype
        )
        if (exact := self._solve_noiseless()) is not None:
            yield State(exact, self.measurements.residual(exact))
            return
        if not (whitening := self._whitening):
            yield from self._iterate_stages(initial_estimate)
            return
        for state in self._iterate_stages(
            LowRank(initial_estimate.left, whitening.whiten_rows(initial_estimate.right.T).T)
        ):
            estimate, posterior = state.estimate, state.learned
            noise, variance = map(
                whitening.unwhiten_variances, (1 / posterior.precision, posterior.variance)
            )
            yield replace(
                state,
                estimate=LowRank(estimate.left, whitening.unwhiten_rows(estimate.right.T).T),
                learned=replace(
                    posterior, precision=1 / np.maximum(noise, 1e-30), variance=variance
                ),
            )

    def _iterate_stages(
        self, initial_estimate: LowRank
    ) -> Iterator[State[LowRank, RegressionPosterior]]:
        measurements = self.measurements
        rank = self.options.rank
        initial_estimate = (
            initial_estimate.truncated(rank)
            if rank and initial_estimate.rank > rank
            else initial_estimate
        )
        for state in maximize_evidence(
            self.problem, self._build_model(initial_estimate), rank, measurements.rng
        ):
            yield _to_coefficient_state(state)
        if rank or self.output_count == 1 or state.estimate.rank == min(measurements.shape):
            return
        # Components that are individually insignificant may be jointly significant. If so, fit
        # them as output-specific weights.
        model, posterior = state.estimate, state.learned
        gradient = self.problem.compute_full_gradient(
            self.problem.evaluate_loss(model, posterior.precision)
        )
        remainder_precision = estimate_remainder_precision(self.problem, gradient, posterior)
        if remainder_precision < np.inf:
            model = model._replace(specific=np.zeros_like(gradient))
            penalty = posterior.penalty._replace(
                specific=np.full(gradient.shape, remainder_precision)
            )
            posterior = replace(posterior, penalty=penalty)
            for state in maximize_evidence(self.problem, model, rank, measurements.rng, posterior):
                yield _to_coefficient_state(state)

    def _iterate_reference_method(self) -> Iterator[RegressionState]:
        measurements = self.measurements
        rank = self.options.rank
        measurements.ridge = self.options.ridge or 0.0
        has_closed_form = isinstance(self.problem, ProjectedProblem) and measurements.start is None
        method: Method = self.options.method or altmin
        for state in method(measurements, rank and min(rank, *measurements.shape)):
            loss = (
                measurements.compute_loss(state.estimate, state.residual)
                if measurements.ridge
                else state.loss
            )
            yield replace(state, loss=loss, learned=None)
            if has_closed_form and self.options.method is None:
                return

    def _iterate_zero_estimate(self) -> Iterator[RegressionState]:
        yield State(
            LowRank.zeros(self.measurements.shape, self.measurements.dtype), self.measurements.norm
        )

    def _drop_negligible_components(self, estimate: LowRank) -> LowRank:
        """Drop the components that a zero-residual `estimate` does not need to fit the outputs."""
        precision = get_working_precision(self.options.dtype)
        measurements = self.measurements
        if self.run.state.residual > precision or not estimate.rank:
            return estimate
        Z = self.design.forward(estimate.left)
        V = LowRank(Z, estimate.right).truncated(tol=precision).right
        V = V / np.linalg.norm(V, axis=0)
        truncated_estimate = LowRank(estimate @ V.conj(), V)
        return (
            truncated_estimate
            if np.linalg.norm(measurements.residual(truncated_estimate))
            <= precision * measurements.norm
            else estimate
        )

    def _estimate_posterior(self) -> RegressionPosterior:
        """Estimate the priors and the noise for an `estimate` from a method that learns neither."""
        count = int(self.problem.observed_counts.sum())
        rank = self.estimate.rank
        residual_dof = max(count - rank * (sum(self.problem.shape) - rank), 0.02 * count)
        precision = np.full(
            self.output_count, residual_dof / (abs_squared(self.residual_matrix).sum() + 1e-30)
        )
        curvature = compute_squared_curvature(self.problem, precision, precision[:0])
        model = rotate_to_principal_axes(self._build_model(self.estimate), self.problem, curvature)
        return compute_posterior(
            self.problem, model, curvature, precision, model.specific.real, np.ones(model.rank)
        )


def _to_coefficient_state(
    state: State[LinearModel, RegressionPosterior],
) -> State[LowRank, RegressionPosterior]:
    """Return `state` with its model replaced by the model's coefficient matrix."""
    # `dataclasses.replace` is typed as preserving the type parameters.
    retyped_state = cast("State[LowRank, RegressionPosterior]", state)
    return replace(retyped_state, estimate=state.estimate.compute_coefficients())


def _standardize_outputs(Y: Array, options: RegressionOptions) -> tuple[Array, Array, Array]:
    """Standardise `Y` in place; return it with each output's mean and scale.

    Unless `options.is_automatic`, all outputs share one scale, which preserves the objective.
    """
    counts = np.maximum((~np.isnan(Y)).sum(0), 1)
    max_abs = np.nanmax(np.abs(Y), 0, initial=0)
    Y /= (max_abs := np.where(max_abs, max_abs, 1))
    output_mean = options.intercept * np.nansum(Y, 0) / counts
    Y -= output_mean
    std = np.sqrt(np.nansum(abs_squared(Y), 0) / counts)
    is_varying = std > counts**0.5 * get_float_info(Y.dtype).eps * 4
    output_scale = std * max_abs
    median_scale = np.median(output_scale[is_varying]) if is_varying.any() else 1.0
    output_scale = np.where(is_varying & options.is_automatic, output_scale, median_scale)
    Y *= is_varying * max_abs / output_scale
    return Y, output_mean * max_abs, output_scale
