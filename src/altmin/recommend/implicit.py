"""Fit a recommender to implicit feedback, and assess it against the most popular items."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from altmin.backends.cluster import ClusterExecutor
from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array
from altmin.core.assessment import Assessment, BaselineCheck, build_result_fields
from altmin.core.context import SolveContext
from altmin.core.errors import InputError
from altmin.core.holdout import beats_baseline
from altmin.core.lowrank import LowRank
from altmin.core.result import Result, Verdict
from altmin.core.validation import check_count
from altmin.recommend import hyperparameter_search as search
from altmin.recommend import tables
from altmin.sampling.compressed_rows import compute_checksums, compute_row_ranges
from altmin.sampling.confidence import ConfidenceWeighting, compress_counts, sum_logarithms
from altmin.sampling.entries import SampledMatrix
from altmin.sampling.validation import as_dask_collection
from altmin.sampling.weighted_als import (
    RIDGE_COUNT_OFFSET,
    ROW_RIDGE_EXPONENT,
    AlsHyperparameters,
    decompose_gram,
    solve_weighted_rows,
)
from altmin.solvers.completion.model import CompletionModel
from altmin.solvers.completion.priors import FeatureRegression
from altmin.solvers.completion.problem import (
    CompletionScaling,
    attach_features,
    compact_entries,
    load_entries,
)
from altmin.solvers.completion.result import build_observed_pattern

# With robust=True, counts are clipped at this multiple of their geometric mean.
ROBUST_COUNT_CAP = 10.0
# The k of the NDCG@k in the result and its reason.
REPORTED_LIST_LENGTH = 10


class HoldoutNdcg(NamedTuple):
    """Mean NDCG on the held-out pairs, or None if there are too few."""

    model: float | None
    popular: float | None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ImplicitResult(Result[LowRank]):
    """`estimate` holds preference scores: near 1 for a strong preference, near 0 for none."""

    model: CompletionModel
    settings: AlsHyperparameters
    ndcg: float | None
    """NDCG@10 on the held-out pairs, measured before the final fit, which uses all pairs."""
    popular_ndcg: float | None
    """NDCG@10 of the most popular items on the same pairs."""

    def summary(self) -> dict[str, Any]:
        return {
            **asdict(self.settings),
            **super().summary(),
            "entries": int(self.model.col_counts.sum()),
            "holdout_ndcg": self.ndcg,
            "baseline_ndcg": self.popular_ndcg,
        }


def fit_implicit(
    table: Any,
    columns: Sequence[Any] | None,
    features: tuple[Any, Any],
    fixed_settings: dict[str, Any],
    robust: bool,
    context: SolveContext,
) -> ImplicitResult:
    """Fit the counts in `table`, searching all hyperparameters but those in `fixed_settings`."""
    _check_settings(fixed_settings)
    with context.open_executor() as pool:
        # Validate.
        counts, ids = _load_counts(table, columns, pool, context.rng)
        if counts.rows.map_blocks(compute_row_ranges, ()).min() <= 0:
            raise InputError("Some counts are negative: for ratings, use explicit feedback.")

        # Scale. Each `del` releases a copy of the entries.
        weighting, log_counts = _transform_counts(counts, robust)
        del counts
        scaling, entries = compact_entries(log_counts)
        del log_counts
        scaling, ids, designs = attach_features(scaling, ids, features)

        # Solve.
        if context.checkpoint_path:
            data = entries.rows.map_blocks(compute_checksums, ()), scaling.slots, ids
            settings = {"data": data, "settings": sorted(fixed_settings.items())}
            context.open_checkpoint(settings, exclude=("method", "tol"))
        validation = search.ValidationSplit.from_entries(entries)
        initial = replace(search.INITIAL_SETTINGS, **fixed_settings)
        initial = replace(initial, rank=min(initial.rank, *entries.shape))
        steps = search.iterate_search(
            entries, validation, initial, fixed_settings, context.options.restore_resume_state
        )
        expand = partial(scaling.expand_estimate, dtype=np.float32)
        run = context.run_fit(steps, entries, np.float32, to_user_units=expand, label="Fitting")
        candidate = run.state.learned

        # Assess.
        noise = float((run.state.residual * entries.norm) ** 2 / entries.step / len(entries))
        assessment = _assess_candidate(validation, candidate, run.converged, noise**0.5)
        common = build_result_fields(assessment, run, context.method_name)

        # Build the result.
        ridges = candidate.settings.compute_ridges(entries)
        ridge = float(
            ridges[0][0] / (entries.rows.counts[0] + RIDGE_COUNT_OFFSET) ** ROW_RIDGE_EXPONENT
        )
        model_scaling, factors, variances = _build_factors(
            entries, scaling, candidate, designs, "rank" in fixed_settings
        )
        model = CompletionModel(
            model_scaling,
            factors,
            (noise * variances[0], noise * variances[1]),
            np.full(factors.shape[1], noise),
            np.array([-np.inf, np.inf]),
            common["verdict"],
            common["reason"],
            ids[0],
            ids[1],
            *build_observed_pattern(entries, scaling),
            weighting._replace(confidence=candidate.settings.confidence, ridge=ridge),
        )
    return ImplicitResult(
        estimate=model.estimate,
        model=model,
        settings=candidate.settings,
        ndcg=assessment.details.model,
        popular_ndcg=assessment.details.popular,
        **common,
    ).warn_if_unreliable()


def _check_settings(fixed_settings: dict[str, Any]) -> None:
    check_count("rank", fixed_settings.get("rank"))
    for name in fixed_settings.keys() & {"regularisation", "confidence", "damping"}:
        low, high = (-1, 2) if name == "damping" else (1e-6, 1e6)
        if not (isinstance(fixed_settings[name], Real) and low <= fixed_settings[name] <= high):
            raise InputError(
                f"{name} must be from {low:g} to {high:g}, not {fixed_settings[name]!r}."
            )


def _load_counts(
    table: Any, columns: Sequence[Any] | None, pool: ThreadExecutor, rng: np.random.Generator
) -> tuple[SampledMatrix, list[Array | None]]:
    if (collection := as_dask_collection(table)) is not None and isinstance(pool, ClusterExecutor):
        return load_entries(
            tables.aggregate_dask_events(collection, columns, pool.compute_array), None, pool, rng
        )
    observed = tables.read_entries(table, columns, implicit=True)
    entries, _ = load_entries(tables.build_matrix(observed, implicit=True), None, pool, rng)
    return entries, [observed.row_ids, observed.col_ids]


def _transform_counts(
    counts: SampledMatrix, robust: bool
) -> tuple[ConfidenceWeighting, SampledMatrix]:
    """Map each count c to ``log2(1 + c / unit)``, where `unit` is the counts' geometric mean."""
    unit = float(np.exp(counts.rows.map_blocks(sum_logarithms, ()).sum() / len(counts)))
    cap = ROBUST_COUNT_CAP if robust else np.inf
    log_counts = counts.with_axes(
        rows.transform_blocks(compress_counts, (), unit, cap, np.dtype(np.float32))
        for rows in counts.by_axis
    )
    return ConfidenceWeighting(unit, cap, 0, 0), log_counts


def _assess_candidate(
    validation: search.ValidationSplit,
    candidate: search.Candidate,
    converged: bool,
    noise_level: float,
) -> Assessment[HoldoutNdcg]:
    """Compare the held-out NDCG of `candidate` with that of the most popular items."""
    hits = candidate.hits
    if hits is None:
        hits = validation.compute_hits(candidate.estimate)
    if len(validation.users) < 2:
        reason = "There are too few pairs to hold some out for validation: add more of them."
        return Assessment(
            Verdict.UNRELIABLE, reason, None, noise_level, details=HoldoutNdcg(None, None)
        )
    popular_hits = validation.compute_popular_hits()
    ndcg = HoldoutNdcg(
        float(validation.compute_ndcgs(hits[:, :REPORTED_LIST_LENGTH]).mean()),
        float(validation.compute_ndcgs(popular_hits[:, :REPORTED_LIST_LENGTH]).mean()),
    )
    comparison = (
        f"For {len(validation.relevant_items.cols):,} held-out pairs, the top "
        f"{REPORTED_LIST_LENGTH} has NDCG {ndcg.model:.3f}, against {ndcg.popular:.3f} for the "
        "most popular items"
    )
    if converged:
        cause = "there are too few pairs, or users have no shared preferences"
        remedy = "more pairs would raise it"
    else:
        cause = remedy = "the fit was stopped early, so let it run longer"
    is_significant = beats_baseline(
        -validation.compute_ndcgs(hits), -validation.compute_ndcgs(popular_hits)
    )
    baseline = BaselineCheck(
        is_significant, f"{comparison}, which is no significant gain: {cause}."
    )
    reason = f"{comparison}; {remedy}."
    return Assessment(
        Verdict.APPROXIMATE,
        reason,
        None,
        noise_level,
        baseline=baseline,
        has_truth=False,
        details=ndcg,
    )


def _build_factors(
    entries: SampledMatrix,
    scaling: CompletionScaling,
    candidate: search.Candidate,
    designs: Sequence[Array | None],
    is_rank_fixed: bool,
) -> tuple[CompletionScaling, LowRank, list[Array]]:
    """Return the scaling, the active components and their inverse Hessian diagonals.

    Rows are appended for users and items without entries. They are predicted from `designs`, and
    get the largest fitted variance.
    """
    settings = candidate.settings
    estimate = candidate.estimate
    axes = decompose_gram(estimate.right)[1]
    if not is_rank_fixed:
        axes = axes[:, : max(search.find_active_components(entries, estimate, settings).sum(), 1)]
    fitted = (estimate.left @ axes, estimate.right @ axes)
    means = []
    variances = []
    for axis, (rows, ridge) in enumerate(
        zip(entries.by_axis, settings.compute_ridges(entries), strict=True)
    ):
        squared_norms = np.einsum("nr,nr->r", fitted[1 - axis], fitted[1 - axis])
        solver_arguments = (
            fitted[1 - axis],
            squared_norms,
            np.eye(len(squared_norms), dtype=np.float32),
            settings.confidence,
            0,
        )
        variance = rows.map_blocks(
            solve_weighted_rows, [fitted[axis], ridge], *solver_arguments
        ).variance
        design = designs[axis]
        regression = FeatureRegression(rows.counts, scaling.select_solved_rows(axis, design))
        cold_start_rows, weights = regression.fit_coefficients(
            fitted[axis][regression.sample], np.zeros(len(squared_norms))
        )
        if design is not None:
            cold_start_design = design[scaling.slots[axis] >= len(rows)]
            cold_start_rows = cold_start_rows + np.vstack(
                [cold_start_design @ weights, regression.centre @ weights]
            )
            scaling = scaling.assign_empty_slots(axis)
        means.append(np.vstack([fitted[axis], cold_start_rows], dtype=np.float32))
        padding = ((0, len(means[axis]) - len(rows)), (0, 0))
        variances.append(np.pad(variance, padding, "maximum"))
    return scaling, LowRank(*means), variances
