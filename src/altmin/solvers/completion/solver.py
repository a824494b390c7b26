"""`matrix_completion`: validate, scale, solve, assess, and build the result."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import ArrayLike

from altmin.backends.device_results import preserve_device
from altmin.core.arrays import Seed
from altmin.core.context import Method, SolveContext, register_methods
from altmin.core.driver import State
from altmin.core.lowrank import LowRank
from altmin.core.result import return_on_interrupt
from altmin.core.validation import check_choice, check_rank, validate_low_rank_start
from altmin.sampling.compressed_rows import compute_checksums
from altmin.solvers.completion.assessment import assess_completion
from altmin.solvers.completion.fitting import CompletionFitter
from altmin.solvers.completion.priors import ModelStructure
from altmin.solvers.completion.problem import attach_features, load_entries, normalize_entries
from altmin.solvers.completion.result import (
    CompletionResult,
    build_completion_result,
    compute_value_bounds,
)
from altmin.solvers.completion.variable_projection import variable_projection
from altmin.solvers.lowrank_methods.altgdmin import altgdmin
from altmin.solvers.lowrank_methods.altmin import altmin, stagewise_altmin
from altmin.solvers.lowrank_methods.svp import svp
from altmin.solvers.lowrank_methods.trace_norm import trace_norm

METHODS: dict[str, Method] = {
    "altmin": altmin,
    "stagewise_altmin": stagewise_altmin,
    "svp": svp,
    "trace_norm": trace_norm,
    "altgdmin": altgdmin,
    "variable_projection": variable_projection,
}


@register_methods(METHODS)
@preserve_device("observed")
@return_on_interrupt
def matrix_completion(
    observed: Any,
    rank: int | None = None,
    *,
    columns: Sequence[Any] | None = None,
    row_features: Any = None,
    col_features: Any = None,
    noise: str = "auto",
    robust: bool = False,
    method: str | Method = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    start: LowRank | CompletionResult | ArrayLike | None = None,
    rng: Seed = 0,
    workers: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    callback: Callable[[State], object] | None = None,
    truth: Any = None,
) -> CompletionResult:
    """Estimate the missing entries of an approximately low-rank matrix.

    Parameters
    ----------
    observed
        An array with NaN for missing values, a masked array, a SciPy sparse array (a stored zero is
        an observation), or a data frame of row id, column id and value. It may also be a Dask array
        or data frame, or the path of Parquet files, which a cluster's workers load directly.
    rank
        The rank of the estimate. By default it is selected from the data.
    columns
        The names of the frame's row id, column id and value columns.
    row_features, col_features
        Side information, from which rows or columns with no entries are predicted: a dense or
        sparse matrix with a row for each position, a pair ``(ids, matrix)``, or a data frame of
        numbers and categories, with the ids first if `observed` has ids.
    noise
        "shared" estimates one noise level, and "per_column" a noise level and a scale for each
        column. "auto" selects "per_column" for dense tables. Without `rank`, it also learns levels
        by row and by column, and heavy tails, if the residuals show them.
    robust
        Detect gross errors by their leave-one-out residuals, exclude them from the fit, and list
        them in `outliers`. Ordinal ratings are also downweighted by their residuals.
    method, tol, max_iter, start, rng, workers, checkpoint, progress, callback, truth
        The same for every solver; see docs/solvers.md.

    Returns
    -------
    CompletionResult
        The estimate with its verdict, its standard deviations, and a model that predicts by id.

    Notes
    -----
    The default method fits ``observed[i, j] = U[i] @ V[j] + noise`` with Gaussian priors on the
    rows of U and V. It estimates the priors, the noise variance and the rank from the data, by
    belief propagation, variational Bayes or factor analysis, with second-order steps on a
    structured pattern. docs/completion.md says which applies, and cites the named methods.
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
    check_choice("noise", noise, ("auto", "shared", "per_column"))
    with context.open_executor() as pool:
        # Validate.
        raw, ids = load_entries(observed, columns, pool, context.rng)
        fingerprint = checkpoint and (raw.rows.map_blocks(compute_checksums, ()), raw.shape, ids)
        is_ordinal = raw.is_ordinal

        # Scale. Features can add rows and columns, so the shape is known only after them.
        scaling, entries, has_column_noise = normalize_entries(raw, noise, robust)
        del raw
        scaling, ids, designs = attach_features(scaling, ids, (row_features, col_features))
        check_rank(rank, scaling.shape)
        start = validate_low_rank_start(start, scaling.shape, entries.dtype)
        if context.algorithm is not None:
            entries = entries.gather()
        entries.start = None if start is None else scaling.to_internal_units(start, entries)

        # Solve.
        initial_rng = context.copy_rng()
        features = [scaling.select_solved_rows(axis, design) for axis, design in enumerate(designs)]
        # With a given rank, large residuals may be omitted components and not noise.
        learns_noise_model = noise == "auto" and not (rank or robust or is_ordinal)
        structure = ModelStructure.from_entries(
            entries, has_column_noise, rank, features, learns_noise_model
        )
        if checkpoint:
            settings = {
                "data": fingerprint,
                "features": designs,
                "rank": rank,
                "noise": has_column_noise,
                "robust": robust,
                "start": entries.start,
            }
            live = {
                f"features {axis}": regression.full_design
                for axis, regression in enumerate(structure.regressions)
            }
            context.open_checkpoint(settings, rng=initial_rng, live=live)
        fitter = CompletionFitter(structure, rank and min(rank, *entries.shape), context, scaling)
        fit = fitter.fit_robustly(entries, is_ordinal) if robust else fitter.fit(entries)
        # The hold-out test releases the values, so their range is computed first.
        bounds = compute_value_bounds(fit.entries, scaling) if is_ordinal else None

        # Assess.
        assessment = assess_completion(fit, structure, scaling, designs, rank)

        # Build the result.
        result = build_completion_result(
            fit,
            assessment,
            scaling,
            ids=ids,
            bounds=bounds,
            user_rank=rank,
            method_name=context.method_name,
            has_column_noise=has_column_noise or fit.posterior.has_column_noise,
        )
    return result.warn_if_unreliable()
