"""The result of a completion, and its construction from an assessed fit."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from altmin.backends.device_results import preserve_device
from altmin.core.arrays import Array
from altmin.core.assessment import build_result_fields
from altmin.core.lowrank import LowRank
from altmin.core.records import NOT_STORED, Key
from altmin.core.result import Result, Verdict
from altmin.sampling.compressed_rows import SparseRows, compute_row_ranges
from altmin.sampling.entries import SampledMatrix, SparsityPattern, get_index_dtype
from altmin.solvers.completion.assessment import CompletionAssessment, Holdout
from altmin.solvers.completion.fitting import CompletionFit
from altmin.solvers.completion.model import CompletionModel
from altmin.solvers.completion.posterior import FactorPosterior, Posterior
from altmin.solvers.completion.problem import CompletionScaling


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CompletionResult(Result[LowRank]):
    """A completed matrix, with its standard deviations and its hold-out test."""

    model: Annotated[CompletionModel, NOT_STORED]
    """Predicts by the user's ids. `save` writes it."""
    holdout: Annotated[Holdout | None, NOT_STORED]
    """None if the entries are reproduced, or are too few for a test."""
    row_counts: Annotated[Array, Key("row_counts")]
    col_counts: Annotated[Array, Key("col_counts")]
    weak_rows: Annotated[Array, Key("weak_rows")]
    """The positions of the rows that are empty, undetermined, or dominated by their prior."""
    weak_cols: Annotated[Array, Key("weak_cols")]
    per_column_noise: Annotated[bool, Key("per_column_noise")]
    outliers: Annotated[sp.csr_array | None, Key("outliers")]
    """With `robust`, the residual (observed minus estimated value) of each excluded entry."""

    @property
    def rank(self) -> int:
        return self.estimate.rank

    @property
    def row_ids(self) -> Array | None:
        """The sorted id of each position, or None if the input had no ids."""
        return self.model.row_ids

    @property
    def col_ids(self) -> Array | None:
        return self.model.col_ids

    @property
    @preserve_device()
    def column_noise(self) -> Array:
        """The standard deviation of the noise in each column."""
        scaling = self.model.frame
        return (np.sqrt(self.model.noise) * scaling.scales)[scaling.col_slots]

    @preserve_device()
    def std(self, rows: ArrayLike, cols: ArrayLike, observation: bool = False) -> Array:
        """Return the standard deviation at these positions, with the noise if `observation`."""
        return self.model.std(rows, cols, observation)

    def save(self, path: str | os.PathLike[str], *, store_pairs: bool = False) -> None:
        """Write the model file, with the observed (row, column) pairs only if `store_pairs`."""
        self.model.save(path, store_pairs=store_pairs)

    def _mark_unreliable(self, reason: str) -> Self:
        model = replace(self.model, verdict=Verdict.UNRELIABLE, reason=reason)
        return replace(super()._mark_unreliable(reason), model=model, holdout=None)

    def summary(self) -> dict[str, Any]:
        return {
            **super().summary(),
            "entries": int(self.row_counts.sum()),
            "noise": "per_column" if self.per_column_noise else "shared",
            "weak_rows": len(self.weak_rows),
            "weak_cols": len(self.weak_cols),
            "outliers": None if self.outliers is None else self.outliers.nnz,
            "holdout_rmse": self.holdout and self.holdout.rmse,
            "baseline_rmse": self.holdout and self.holdout.baseline_rmse,
        }


def build_completion_result(
    fit: CompletionFit,
    assessment: CompletionAssessment,
    scaling: CompletionScaling,
    *,
    ids: Sequence[Array | None],
    bounds: Array | None,
    user_rank: int | None,
    method_name: str,
    has_column_noise: bool,
) -> CompletionResult:
    """Return the result in user units. A rank below `user_rank` is padded with zero components.

    `bounds` is the range of ordinal values, or None. It applies only if there is a hold-out test.
    """
    entries = fit.entries
    posterior = fit.posterior
    undetermined, holdout, slots = assessment.details
    factors = slots.factors
    common_fields = build_result_fields(assessment, fit.run, method_name)

    col_counts, pattern = build_observed_pattern(entries, scaling, fit.outliers)
    model = CompletionModel(
        frame=slots.scaling,
        factors=factors,
        covariances=slots.covariances,
        noise=np.pad(posterior.noise_variance, (0, factors.shape[1] - entries.shape[1]), "mean"),
        bounds=bounds if holdout and bounds is not None else np.array([-np.inf, np.inf]),
        verdict=common_fields["verdict"],
        reason=common_fields["reason"],
        row_ids=ids[0],
        col_ids=ids[1],
        col_counts=col_counts,
        seen=pattern,
    )
    left, right = posterior.factors
    is_weak_row = _find_prior_dominated(left, right) | undetermined[0]
    is_weak_col = _find_prior_dominated(right, left) | undetermined[1]
    estimate = slots.scaling.to_user_units(factors, factors.dtype)
    if user_rank and user_rank > estimate.rank:
        estimate += LowRank.zeros(scaling.shape, estimate.dtype, user_rank - estimate.rank)
    outliers = fit.outliers
    return CompletionResult(
        estimate=estimate,
        model=model,
        holdout=holdout and holdout.to_user_units(scaling),
        row_counts=np.r_[entries.rows.counts, 0][scaling.row_slots],
        col_counts=col_counts,
        weak_rows=np.flatnonzero(np.r_[is_weak_row, True][scaling.row_slots]),
        weak_cols=np.flatnonzero(np.r_[is_weak_col, True][scaling.col_slots]),
        outliers=None if outliers is None else _compute_residuals(outliers, posterior, scaling),
        per_column_noise=has_column_noise,
        **common_fields,
    )


def build_observed_pattern(
    entries: SampledMatrix, scaling: CompletionScaling, outliers: sp.csr_array | None = None
) -> tuple[Array, SparsityPattern | None]:
    """Return by position the column counts, and the sparsity pattern or None on a cluster."""
    row_counts, col_counts = (
        np.r_[rows.counts, 0][slots]
        for rows, slots in zip(entries.by_axis, scaling.slots, strict=True)
    )
    if not isinstance(entries.rows, SparseRows):
        return col_counts, None
    width = len(col_counts)
    positions = scaling.select_solved_rows(1, np.arange(width, dtype=get_index_dtype(width)))
    pattern = SparsityPattern.from_counts(row_counts, positions[entries.rows.indices], width)
    if outliers is not None:
        rows, cols = scaling.to_positions(*outliers.tocoo().coords)
        pattern = pattern.concatenate_rows(SparsityPattern.from_indices(rows, cols, scaling.shape))
    return col_counts, pattern


def compute_value_bounds(entries: SampledMatrix, scaling: CompletionScaling) -> Array:
    """Return the minimum and the maximum value of `entries`, in user units."""
    ranges = entries.cols.map_blocks(compute_row_ranges, ()) * scaling.scales[:-1, None]
    # Dropping the last digit removes the rounding error of the conversion to internal units.
    digits = np.finfo(entries.dtype).precision - 1
    return np.array([float(f"{bound:.{digits}g}") for bound in (ranges.min(), ranges.max())])


def _compute_residuals(
    outliers: sp.csr_array, posterior: Posterior, scaling: CompletionScaling
) -> sp.csr_array:
    """Return each outlier minus its estimate, in the user's positions and units."""
    coo = outliers.tocoo()
    residuals = (coo.data - posterior.estimate.at(*coo.coords)) * scaling.scales[coo.col]
    positions = scaling.to_positions(*coo.coords)
    return sp.csr_array((residuals.astype(coo.dtype), positions), scaling.shape)


def _find_prior_dominated(factor: FactorPosterior, other_factor: FactorPosterior) -> Array:
    """Return a mask of the rows of `factor` whose posterior variance is over half the prior's."""
    moment = other_factor.second_moment
    if factor.is_diagonal:
        moment = np.diag(moment.diagonal())
    prior_variance = abs((factor.prior.covariance * moment).sum())
    return factor.compute_trace_products(moment) > 0.5 * prior_variance
