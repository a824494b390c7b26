"""The public function `pca`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from altmin.core.arrays import Array, Seed, abs_squared
from altmin.core.assessment import Assessment, build_result_fields
from altmin.core.context import Method, SolveContext, needs_rank, register_methods
from altmin.core.driver import RunOutcome, State
from altmin.core.errors import InputError
from altmin.core.lowrank import LowRank
from altmin.core.result import Verdict, return_on_interrupt
from altmin.core.validation import check_rank
from altmin.metrics import relative_error
from altmin.operators.base import Operator
from altmin.operators.matrices import as_operator, is_linear_operator
from altmin.solvers.matrix_validation import validate_matrix, validate_start
from altmin.solvers.pca.assessment import (
    assess_against_equalized_fit,
    assess_spectrum,
    confirm_exactness,
)
from altmin.solvers.pca.cross_validation import has_omitted_signal
from altmin.solvers.pca.equalization import FitBuilder, iterate_equalized_pca
from altmin.solvers.pca.noise_model import MIN_DIMENSION, WhiteNoiseTest, check_white_noise
from altmin.solvers.pca.principal_axes import (
    SingularSpectrum,
    block_lanczos,
    compute_restricted_spectrum,
    subspace_iteration,
)
from altmin.solvers.pca.problem import PCAProblem
from altmin.solvers.pca.repeats import has_repeated_noise
from altmin.solvers.pca.result import PCAResult, build_component_fields

METHODS: dict[str, Method] = {"subspace_iteration": subspace_iteration}
# A run that ends with a larger eigenvalue residual has not converged.
MAX_CONVERGED_RESIDUAL = 0.1
# The size limit for learning the noise only to assess a fit. Beyond it, that takes over 0.1 s.
MAX_CROSS_CHECKED_ENTRIES = 1 << 16


@register_methods(METHODS)
@return_on_interrupt
def pca(
    X: Any,
    rank: int | None = None,
    *,
    center: bool = True,
    method: str | Method = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    start: LowRank | Array | PCAResult | None = None,
    rng: Seed = 0,
    workers: int | None = None,
    progress: bool | None = None,
    callback: Callable[[State], object] | None = None,
    truth: Any = None,
) -> PCAResult:
    """Find the principal components of the rows of a matrix.

    Parameters
    ----------
    X
        An array, a masked array or a data frame of numbers, with NaN for missing entries; a SciPy
        sparse array, whose absent entries are zeros; or a linear operator. Large input is
        never densified.
    rank
        The number of components, not counting the mean. By default, those above the noise level.
        With a rank, or a named method, they are always those of the sample covariance.
    center
        Whether to subtract the mean row first. If not, this is the truncated SVD.
    method, tol, max_iter, start, rng, workers, progress, callback, truth
        The same for every solver; see docs/solvers.md. Without missing entries, the residual is
        that of the eigenvalue equations.

    Returns
    -------
    PCAResult
        The `components`, `scores` and `mean`, their error estimates, and the verdict.

    Notes
    -----
    The default method is block Lanczos on the covariance matrix. A matrix with missing entries is
    first completed by `matrix_completion`. Without a rank, noise that is uneven, heavy-tailed or
    correlated is learned from the residuals, and the fit is repeated on the equalised matrix.
    """
    context = SolveContext(METHODS, method, tol, max_iter, rng, workers, progress, callback, truth)
    # Validate.
    matrix: Any
    is_operator = isinstance(X, Operator) or is_linear_operator(X)
    matrix, has_missing = (as_operator(X), False) if is_operator else validate_matrix(X)
    check_rank(rank, matrix.shape)
    initial_estimate = validate_start(start, matrix)
    if has_missing:
        from altmin.solvers.pca.missing_values import compute_pca_by_completion

        if context.algorithm:
            raise InputError(
                f"method={context.method_name!r} does not support missing values in X. "
                "Use method='auto'."
            )
        options = {"start": initial_estimate, "rng": rng, "workers": workers, "truth": truth}
        options |= {"tol": tol, "max_iter": max_iter, "progress": progress, "callback": callback}
        return compute_pca_by_completion(matrix, rank, center, **options).warn_if_unreliable()
    with context.open_executor() as pool:
        # Scale.
        problem = PCAProblem(matrix, bool(center), pool, context.rng, initial_estimate)
        if not np.isfinite(problem.unit):
            raise InputError("The operator returns values that are not finite.")
        # Solve.
        run: RunOutcome[Any, Any] = _run_method(problem, rank, tol, context)
        estimate, spectrum = run.state.estimate, run.state.learned
        if not isinstance(spectrum, SingularSpectrum):
            spectrum = compute_restricted_spectrum(problem, estimate)
        total_norm = float(spectrum.compute_tail_energies()[0]) ** 0.5 * problem.unit
        fields = _build_user_fields(problem, estimate, total_norm)
        is_converged = run.state.residual <= max(MAX_CONVERGED_RESIDUAL, tol or 0)
        mean_energy = matrix.shape[0] * float(abs_squared(problem.mean / problem.unit).sum())
        # Assess, and learn the noise model if the residuals contradict white noise.
        assessment = assess_spectrum(
            spectrum, estimate.rank, mean_energy, is_converged, problem.unit
        )
        assessment = confirm_exactness(assessment, matrix, fields["estimate"], context.rng)
        is_least_squares = bool(rank or context.algorithm)
        test = WhiteNoiseTest(False)
        if is_converged and not run.interrupted and _can_learn_noise(matrix, is_least_squares):
            test = _test_noise(matrix, fields, spectrum, assessment)
        if test.is_violated:
            equalized_run = _run_equalization(problem, test, context, is_least_squares)
            fit = equalized_run.state.estimate()
            if not has_omitted_signal(matrix, fit, spectrum.estimate_signal_rank()):
                if not is_least_squares:
                    run = equalized_run
                    fields = build_component_fields(
                        fit.centred, fit.mean if center else None, total_norm
                    )
                    fields["noise_model"] = fit.noise_model
                assessment = assess_against_equalized_fit(fields, fit, equalized_run.converged)
    # Build the result.
    return PCAResult(
        subspace_error=assessment.details,
        **fields,
        **build_result_fields(assessment, run, context.method_name),
    ).warn_if_unreliable()


def _can_learn_noise(X: Any, is_least_squares: bool) -> bool:
    if isinstance(X, Operator) or min(X.shape) < MIN_DIMENSION:
        return False
    return not is_least_squares or X.shape[0] * X.shape[1] <= MAX_CROSS_CHECKED_ENTRIES


def _test_noise(
    X: Any, fields: dict[str, Any], spectrum: SingularSpectrum, assessment: Assessment[float]
) -> WhiteNoiseTest:
    if has_repeated_noise(X, spectrum.find_exact_rank()):
        return WhiteNoiseTest(True)
    if assessment.best_verdict is Verdict.EXACT:
        return WhiteNoiseTest(False)
    centred = LowRank(fields["scores"], fields["components"].T)
    return check_white_noise(X, centred, fields["mean"], assessment.noise_level, spectrum.values)


def _run_equalization(
    problem: PCAProblem, test: WhiteNoiseTest, context: SolveContext, is_least_squares: bool
) -> RunOutcome[FitBuilder, None]:
    """Run equalised PCA as the main fit, or as a refit that assesses a least-squares fit."""
    steps = iterate_equalized_pca(problem, test.suspect_index)
    label = "Learning the noise"
    if is_least_squares:
        return context.run_refit(steps, problem, problem.dtype, label=label, tol=0, max_iter=None)
    return context.run_fit(
        steps,
        problem,
        problem.dtype,
        label=label,
        to_user_units=lambda build_fit: build_fit().build_estimate(),
        compute_error=relative_error,
        tol=0,
    )


def _run_method(
    problem: PCAProblem, rank: int | None, tol: float | None, context: SolveContext
) -> RunOutcome[LowRank, SingularSpectrum | None]:
    algorithm = context.algorithm
    if algorithm and not rank and needs_rank(algorithm):
        *_, last_state = block_lanczos(problem, None, 1e-3)
        rank = max(last_state.estimate.rank, 1)
    steps = algorithm(problem, rank) if algorithm else block_lanczos(problem, rank, tol)
    return context.run_fit(
        steps,
        problem,
        problem.dtype,
        label="Finding components",
        to_user_units=lambda estimate: _build_user_fields(problem, estimate, problem.unit)[
            "estimate"
        ],
        compute_error=relative_error,
    )


def _build_user_fields(problem: PCAProblem, estimate: LowRank, total_norm: float) -> dict[str, Any]:
    mean = problem.mean if problem.center else None
    return build_component_fields(_to_user_units(problem, estimate), mean, total_norm)


def _to_user_units(problem: PCAProblem, estimate: LowRank) -> LowRank:
    """Return the scores in the user's units, with orthonormal directions."""
    if not (problem.transposed and estimate.rank):
        return (estimate.T if problem.transposed else estimate) * problem.unit
    directions, R = np.linalg.qr(estimate.left)
    return LowRank(estimate.right @ R.T * problem.unit, directions)
