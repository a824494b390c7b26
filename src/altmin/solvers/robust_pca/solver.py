"""The public function `robust_pca` and its result."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import numpy as np
import scipy.sparse as sp

from altmin.backends.device_results import preserve_device
from altmin.core.arrays import Array, Seed
from altmin.core.assessment import Assessment, build_result_fields
from altmin.core.context import Method, SolveContext, needs_rank, register_methods
from altmin.core.driver import State
from altmin.core.errors import InputError
from altmin.core.lowrank import LowRank
from altmin.core.outliers import check_threshold
from altmin.core.records import Key
from altmin.core.result import Result, return_on_interrupt
from altmin.core.resume import make_resumable
from altmin.core.validation import check_rank
from altmin.metrics import relative_error
from altmin.solvers.matrix_validation import (
    ALL_MISSING_MESSAGE,
    INFINITE_VALUE_MESSAGE,
    densify_matrix,
    reject_entries,
    validate_matrix,
    validate_start,
)
from altmin.solvers.robust_pca import row_block as row_block
from altmin.solvers.robust_pca.alternatives import (
    Alternative,
    drop_noise_components,
    find_alternative,
    is_suspect,
)
from altmin.solvers.robust_pca.assessment import WeakMasks, account_for_alternative, assess_split
from altmin.solvers.robust_pca.irls import (
    RobustRun,
    estimate_scale_model,
    iterate_irls,
    iterate_restart,
)
from altmin.solvers.robust_pca.outlier_split import OutlierSplit
from altmin.solvers.robust_pca.problem import ResidualScales, RobustPCAProblem
from altmin.solvers.robust_pca.reference_methods import altproj, pcp

METHODS: dict[str, Method] = {"pcp": pcp, "altproj": altproj}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RobustResult(Result[LowRank]):
    """The low-rank estimate of `robust_pca`, with its outliers and noise levels."""

    outliers: Annotated[sp.csr_array, Key("outliers")]
    """The residual ``X - estimate`` at each entry that is classified as an outlier."""
    threshold: Annotated[float, Key("threshold")]
    """The residual beyond which a typical entry is an outlier."""
    column_noise: Annotated[Array, Key("column_noise")]
    """The standard deviation of the noise in each column."""
    weak_rows: Annotated[Array, Key("weak_rows")]
    """The indices of the rows with too few inliers to be determined."""
    weak_cols: Annotated[Array, Key("weak_cols")]

    @property
    def rank(self) -> int:
        return self.estimate.rank

    @property
    @preserve_device()
    def column_units(self) -> Array | None:
        """The relative noise level of each column, or None for noiseless data."""
        noise = self.column_noise
        return noise / noise.max() if self.verdict != "exact" and noise.all() else None

    def summary(self) -> dict[str, Any]:
        weak_counts = {"weak_rows": len(self.weak_rows), "weak_cols": len(self.weak_cols)}
        outlier_fields = {"outliers": self.outliers.nnz, "threshold": self.threshold}
        return {**super().summary(), **outlier_fields, **weak_counts}


@register_methods(METHODS)
@preserve_device("X")
@return_on_interrupt
def robust_pca(
    X: Any,
    rank: int | None = None,
    *,
    threshold: float | None = None,
    method: str | Method = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    start: LowRank | Array | RobustResult | None = None,
    rng: Seed = 0,
    workers: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    callback: Callable[[State], object] | None = None,
    truth: Any = None,
) -> RobustResult:
    """Split a matrix into a low-rank part, sparse outliers of any size, and noise.

    Parameters
    ----------
    X
        An array, a masked array or a data frame of numbers, with NaN for missing entries. The
        absent entries of a SciPy sparse array are zeros. X is not centred: a mean is one more
        component. Cluster workers load their own blocks of a Dask array or a memory-mapped file.
    rank
        The rank of the low-rank part. By default it is estimated from the data.
    threshold
        The residual above which an entry is an outlier. By default it is estimated for each row
        and column.
    method, tol, max_iter, start, rng, workers, checkpoint, progress, callback, truth
        The same for every solver; see docs/solvers.md.

    Returns
    -------
    RobustResult
        The low-rank `estimate`, the sparse `outliers`, and the verdict.

    Notes
    -----
    The default method minimises the Cauchy loss ``Σ log(1 + |X - L|² / scale²)`` over low-rank L
    by iteratively reweighted least squares, while it anneals the scale and selects the rank.
    If a component is sparse, it searches lower ranks for a fit that explains it as outliers.
    """
    context = SolveContext(
        METHODS,
        method,
        tol,
        max_iter,
        rng,
        workers,
        progress,
        callback,
        truth,
        checkpoint,
        allow_cluster=True,
    )
    # Validate.
    check_threshold(threshold)
    matrix, may_have_missing = validate_matrix(X, lazy=True)
    check_rank(rank, matrix.shape)
    initial_estimate = validate_start(start, matrix)
    transposed = matrix.shape[0] < matrix.shape[1]
    with context.open_executor() as pool:
        # Scale: make the matrix tall, and clip the values that would overflow.
        problem = RobustPCAProblem.from_matrix(
            _transpose_if(transposed, densify_matrix(matrix)),
            may_have_missing,
            pool,
            context.rng,
            _transpose_if(transposed, initial_estimate),
            transposed,
        )
        if not problem.entry_count:
            raise InputError(ALL_MISSING_MESSAGE)
        checksums = checkpoint and (
            problem.blocks.map_blocks(row_block.compute_checksum),
            transposed,
        )
        initial_rng = context.copy_rng()
        excess = sp.csr_array(_transpose_if(transposed, problem.clip_extreme_values()))
        reject_entries(excess, ~np.isfinite(excess.data), *INFINITE_VALUE_MESSAGE)
        # Solve.
        settings = {
            "data": checksums,
            "rank": rank,
            "threshold": threshold,
            "start": initial_estimate,
        }
        context.open_checkpoint(settings, rng=initial_rng)
        run = _run_method(problem, rank, threshold, context)
        split, alternative = _split_and_search(problem, rank, threshold, run, context)
        if alternative and _can_restart(run, context):
            run, split = _restart_from(problem, alternative, threshold, run, context)
            alternative = None if alternative.is_coarse else alternative
        # Assess.
        assessment = replace(assess_split(problem, split, run), noise_level=split.noise_level)
        if alternative:
            assessment = account_for_alternative(assessment, split, alternative.estimate)
    result = _build_result(problem, split, excess, rank, assessment, run, context.method_name)
    return result.warn_if_unreliable()


def _transpose_if(transposed: bool, matrix: Any) -> Any:
    return matrix.T if transposed and matrix is not None else matrix


def _run_method(
    problem: RobustPCAProblem, rank: int | None, threshold: float | None, context: SolveContext
) -> RobustRun:
    algorithm = context.algorithm
    if algorithm is None or not problem.norm:
        steps = make_resumable(
            partial(iterate_irls, problem, rank, threshold), context.rng, context.options
        )
    else:
        max_rank = rank or _select_rank(algorithm, problem, context)
        # A reference method's state is more than its estimate, so resuming repeats its steps.
        steps = make_resumable(lambda _: algorithm(problem, max_rank), context.rng, context.options)
    return context.run_fit(
        steps,
        problem,
        problem.dtype,
        label="Separating",
        to_user_units=partial(_transpose_if, problem.transposed),
        compute_error=relative_error,
    )


def _split_and_search(
    problem: RobustPCAProblem,
    rank: int | None,
    threshold: float | None,
    run: RobustRun,
    context: SolveContext,
) -> tuple[OutlierSplit, Alternative | None]:
    """Classify the residuals of `run`, and find a simpler estimate if it is suspect."""
    estimate = run.state.estimate
    scale_model = (
        estimate_scale_model(problem, estimate) if context.algorithm else run.state.learned
    )
    split = OutlierSplit.from_estimate(problem, estimate, scale_model, threshold)
    units = ResidualScales(*scale_model.units)
    alternative = None
    if not run.interrupted and is_suspect(problem, split, units):
        alternative = find_alternative(problem, split.estimate, units, bool(rank))
    if not (alternative or rank) and _can_restart(run, context):
        alternative = drop_noise_components(split)
    return split, alternative


def _can_restart(run: RobustRun, context: SolveContext) -> bool:
    return not context.algorithm and run.converged and context.has_iterations_left(run)


def _restart_from(
    problem: RobustPCAProblem,
    alternative: Alternative,
    threshold: float | None,
    run: RobustRun,
    context: SolveContext,
) -> tuple[RobustRun, OutlierSplit]:
    """Continue `run` from `alternative`, without its fill values, and classify the residuals."""
    masked = problem.mask_values(alternative.fill_values)
    run = context.continue_fit(
        run,
        iterate_restart(masked, alternative.estimate, threshold),
        masked,
        problem.dtype,
        label="Refitting",
        to_user_units=partial(_transpose_if, problem.transposed),
        compute_error=relative_error,
    )
    scale_model = estimate_scale_model(masked, run.state.estimate)
    return run, OutlierSplit.from_estimate(problem, run.state.estimate, scale_model, threshold)


def _build_result(
    problem: RobustPCAProblem,
    split: OutlierSplit,
    clipped_excess: sp.csr_array,
    rank: int | None,
    assessment: Assessment[WeakMasks],
    run: RobustRun,
    method_name: str,
) -> RobustResult:
    """Restore the user's orientation and the clipped values, and pad the estimate to `rank`."""
    transposed = problem.transposed
    padding = (rank or split.estimate.rank) - split.estimate.rank
    estimate = split.estimate + LowRank.zeros(problem.shape, problem.dtype, padding)
    outliers = sp.csr_array(_transpose_if(transposed, split.outliers))
    weak_rows, weak_cols = assessment.details[::-1] if transposed else assessment.details
    return RobustResult(
        estimate=_transpose_if(transposed, estimate),
        outliers=outliers + clipped_excess if clipped_excess.nnz else outliers,
        threshold=split.threshold,
        column_noise=split.compute_axis_noise(0 if transposed else 1),
        weak_rows=np.flatnonzero(weak_rows),
        weak_cols=np.flatnonzero(weak_cols),
        **build_result_fields(assessment, run, method_name),
    )


def _select_rank(algorithm: Method, problem: RobustPCAProblem, context: SolveContext) -> int | None:
    """Return the default method's rank if `algorithm` requires one, and otherwise None."""
    if not needs_rank(algorithm):
        return None
    steps = iterate_irls(problem, None)
    run = context.run_pilot(steps, problem, problem.dtype, label="Choosing the rank")
    problem.call_count = 0
    return max(
        OutlierSplit.from_estimate(
            problem, run.state.estimate, run.state.learned, None
        ).estimate.rank,
        1,
    )
