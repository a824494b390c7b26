"""Weighted alternating least squares, with a coordinate search over its hyperparameters.

For preferences p (1 for an observed pair, otherwise 0), each fit minimises (Hu, Koren and Volinsky,
2008)::

    Σ w[u, i] (p[u, i] − U[u] · V[i])² + Σ ridge[u] ‖U[u]‖² + Σ ridge[i] ‖V[i]‖²

with ``w = 1 + confidence * log2(1 + count / typical count)``. The search changes one hyperparameter
at a time, warm-starts from the best fit, and accepts a change that significantly increases the
held-out NDCG. The final fit uses all entries.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple, Self

import numpy as np

from altmin.core.arrays import Array, draw_gaussian
from altmin.core.driver import State
from altmin.core.holdout import beats_baseline, select_within_groups
from altmin.core.lowrank import LowRank
from altmin.core.records import Key, register_record
from altmin.recommend.item_index import ItemIndex, compute_ndcg, find_hits, find_most_popular
from altmin.sampling.entries import SampledMatrix, SparsityPattern, index_row_entries
from altmin.sampling.weighted_als import AlsHyperparameters, decompose_gram, run_als_sweep

INITIAL_SETTINGS = AlsHyperparameters(rank=64, regularisation=0.53, confidence=1.0, damping=0.2)


class SearchRange(NamedTuple):
    """The bounds of one hyperparameter, and the moves to its neighbouring values."""

    low: float
    high: float
    moves: tuple[Callable[[float], float], ...]


SEARCH_RANGES = {
    "regularisation": SearchRange(0.05, 2, (lambda x: x / 1.25, lambda x: x * 1.25)),
    "confidence": SearchRange(1, 100, (lambda x: 3 * x,)),
    "damping": SearchRange(-0.2, 0.9, (lambda x: x - 0.3, lambda x: x + 0.3)),
    "rank": SearchRange(1, 256, (lambda x: 2 * x,)),
}
# Sweep counts of the first candidate, of each warm-started one, and of the final fit.
INITIAL_SWEEPS = 6
CANDIDATE_SWEEPS = 4
FINAL_SWEEPS = 6
# The NDCG gain that accepts a candidate: in standard errors, and as a fraction.
MIN_GAIN_STANDARD_ERRORS = 1.5
MIN_RELATIVE_GAIN = 0.003
# A component is active if its squared norm exceeds this fraction of the mean ridge.
PRUNE_THRESHOLD = 0.02
# The minimum squared norm of a candidate's initial components, relative to the mean ridge.
INITIAL_COMPONENT_SCALE = 0.15
# Limits on the validation users and their entries, and the fraction of those that is held out.
MAX_HOLDOUT_USERS = 5000
MAX_HOLDOUT_ENTRIES = 1_000_000
HOLDOUT_FRACTION = 0.15
# The k of the NDCG@k that compares candidates. A longer list has a lower variance.
VALIDATION_LIST_LENGTH = 50


@dataclass(frozen=True, eq=False)
class ValidationSplit:
    """The training entries and, for each of `users`, the training and the held-out items."""

    train: SampledMatrix
    users: Array
    seen: SparsityPattern
    relevant_items: SparsityPattern

    @classmethod
    def from_entries(cls, entries: SampledMatrix) -> Self:
        rng = entries.rng
        counts = entries.rows.counts
        users = rng.permutation(np.flatnonzero(counts > 1))[:MAX_HOLDOUT_USERS]
        users = np.sort(users[: 1 + np.searchsorted(np.cumsum(counts[users]), MAX_HOLDOUT_ENTRIES)])
        if not len(users):
            return cls(entries, users, *[SparsityPattern.from_counts(users, users, 1)] * 2)
        rows, cols, _ = entries.get_entries(
            index_row_entries(entries.rows.indptr, users)[1].astype(np.int32)
        )
        # Each user keeps a training entry, without which their factor would be zero.
        is_held_out = select_within_groups(rows, HOLDOUT_FRACTION, rng)
        users = np.unique(rows[is_held_out])
        seen, relevant_items = (
            SparsityPattern.from_indices(rows[mask], cols[mask], entries.shape).take_rows(users)
            for mask in (~is_held_out, is_held_out)
        )
        return cls(
            entries.drop_entries(rows[is_held_out], cols[is_held_out]), users, seen, relevant_items
        )

    def compute_hits(self, estimate: LowRank) -> Array:
        """Return a users × list length mask of the held-out items in the lists of `estimate`."""
        index = ItemIndex(estimate.right, self.train.rows.compiled)
        queries = estimate.left[self.users]
        items, _ = index.search_top(queries, VALIDATION_LIST_LENGTH, self.seen, self.train.pool)
        return find_hits(items, self.relevant_items)

    def compute_popular_hits(self) -> Array:
        """Return the same mask for lists of the most popular unseen items."""
        items = find_most_popular(self.train.cols.counts, VALIDATION_LIST_LENGTH, self.seen)
        return find_hits(items, self.relevant_items)

    def compute_ndcgs(self, hits: Array) -> Array:
        return compute_ndcg(hits, self.relevant_items.counts)


def is_significant_gain(user_ndcgs: Array, baseline_ndcgs: Array, standard_errors: float) -> bool:
    """Test whether per-user NDCG exceeds the baseline's by `standard_errors` (paired)."""
    return beats_baseline(
        -user_ndcgs,
        -baseline_ndcgs,
        standard_errors=standard_errors,
        min_gain=MIN_RELATIVE_GAIN,
        decisive_gain=None,
    )


@register_record("implicit_trial")
@dataclass(frozen=True, eq=False)
class Candidate:
    """One choice of hyperparameters, its fit, and its validation hits once they are known."""

    settings: Annotated[AlsHyperparameters, Key("hyperparameters")]
    estimate: Annotated[LowRank, Key("estimate")]
    hits: Annotated[Array | None, Key("holdout_hits")] = None


@register_record("implicit_search_state")
@dataclass(frozen=True, eq=False)
class SearchState:
    """The resume state of the search between two sweeps."""

    candidate: Annotated[Candidate, Key("current_trial")]
    remaining_sweeps: Annotated[int, Key("remaining_sweep_count")]
    best: Annotated[Candidate | None, Key("best_trial")] = None
    evaluated: Annotated[tuple[AlsHyperparameters, ...], Key("evaluated_hyperparameters")] = ()
    is_final_fit: Annotated[bool, Key("is_final_fit")] = False
    """True once the hyperparameters are selected and the fit uses all entries."""


def iterate_search(
    entries: SampledMatrix,
    validation: ValidationSplit,
    initial_settings: AlsHyperparameters,
    fixed: Collection[str],
    restore_state: Callable[[], SearchState | None],
) -> Iterator[State[LowRank, Candidate]]:
    """Yield the best candidate after each sweep. Hyperparameters in `fixed` do not change."""
    if (search := restore_state()) is None:
        empty = LowRank.zeros(entries.shape, entries.dtype)
        search = SearchState(
            _initialize_candidate(validation.train, empty, initial_settings), INITIAL_SWEEPS
        )
    while search.remaining_sweeps:
        candidate = search.candidate
        data = entries if search.is_final_fit else validation.train
        settings = candidate.settings
        cg_steps = 1 + (candidate.settings.confidence > 5)
        ridges = settings.compute_ridges(data)
        estimate, squared_residual = run_als_sweep(
            data, candidate.estimate, settings.confidence, ridges, cg_steps
        )
        candidate = Candidate(settings, estimate)
        search = replace(search, candidate=candidate, remaining_sweeps=search.remaining_sweeps - 1)
        if not search.remaining_sweeps and not search.is_final_fit:
            search = _advance_search(search, entries, validation, fixed)
        reported = search.best or candidate
        reported = replace(reported, estimate=estimate) if search.is_final_fit else reported
        residual = max(squared_residual, 0) ** 0.5
        yield State(
            reported.estimate, residual, stoppable=False, loss=0.0, learned=reported, resume=search
        )


def _advance_search(
    search: SearchState, entries: SampledMatrix, validation: ValidationSplit, fixed: Collection[str]
) -> SearchState:
    """Score the finished candidate, then start an unevaluated neighbour or the final fit."""
    hits = validation.compute_hits(search.candidate.estimate)
    evaluated = (*search.evaluated, search.candidate.settings)
    best = search.best
    previous_settings = None
    if best is None or is_significant_gain(
        validation.compute_ndcgs(hits),
        validation.compute_ndcgs(np.asarray(best.hits)),
        MIN_GAIN_STANDARD_ERRORS,
    ):
        previous_settings = best.settings if best else None
        best = replace(search.candidate, hits=hits)
    if len(validation.users):
        for settings in _list_neighbours(validation.train, best, previous_settings, fixed):
            if settings not in evaluated:
                candidate = _initialize_candidate(validation.train, best.estimate, settings)
                return SearchState(candidate, CANDIDATE_SWEEPS, best, evaluated)
    candidate = _initialize_candidate(entries, best.estimate, best.settings)
    return SearchState(candidate, FINAL_SWEEPS, best, evaluated, is_final_fit=True)


def _list_neighbours(
    entries: SampledMatrix,
    best: Candidate,
    previous: AlsHyperparameters | None,
    fixed: Collection[str],
) -> list[AlsHyperparameters]:
    """Return the settings one move from `best`, first those in the coordinate changed last."""
    current = best.settings
    neighbours = list[AlsHyperparameters]()
    is_active = find_active_components(entries, best.estimate, current)
    can_increase_rank = is_active.all() and current.rank < min(entries.shape)
    for name, (low, high, moves) in SEARCH_RANGES.items():
        if name in fixed or (name == "rank" and not can_increase_rank):
            continue
        was_just_changed = previous and getattr(previous, name) != getattr(current, name)
        for move in moves:
            value: Any = round(move(getattr(current, name)), 9)
            if low <= value <= high:
                index = 0 if was_just_changed else len(neighbours)
                neighbours.insert(index, replace(current, **{name: value}))
    return neighbours


def find_active_components(
    entries: SampledMatrix, estimate: LowRank, settings: AlsHyperparameters
) -> Array:
    """Return a mask of the principal components that the ridge has not shrunk to zero."""
    squared_norms = decompose_gram(estimate.right)[0]
    return squared_norms > PRUNE_THRESHOLD * _compute_mean_ridge(entries, settings)


def _initialize_candidate(
    entries: SampledMatrix, estimate: LowRank, settings: AlsHyperparameters
) -> Candidate:
    """Warm-start from `estimate`: append random components, and scale up the weak ones."""
    n, q = entries.shape
    count = settings.rank - estimate.rank
    dtype = entries.dtype
    min_squared_norm = INITIAL_COMPONENT_SCALE * _compute_mean_ridge(entries, settings)
    axes = decompose_gram(estimate.right)[1]
    right = np.hstack(
        [estimate.right @ axes, draw_gaussian(entries.rng, (q, count), dtype) / q**0.5]
    )
    norms = np.linalg.norm(right, axis=0).clip(1e-15)
    right *= np.maximum(min_squared_norm**0.5 / norms, 1).astype(dtype)
    left = np.hstack([estimate.left @ axes, np.zeros((n, count), dtype)])
    return Candidate(settings, LowRank(left, right))


def _compute_mean_ridge(entries: SampledMatrix, settings: AlsHyperparameters) -> float:
    return float(np.average(settings.compute_ridges(entries)[0], weights=entries.rows.counts))
