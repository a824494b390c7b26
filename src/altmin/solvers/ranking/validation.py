"""Validate columns of comparisons, and aggregate them into win counts."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.solvers.pair_validation import (
    encode_columns,
    validate_column,
    validate_numeric_column,
    validate_weights,
)
from altmin.solvers.ranking.problem import RaterComparisons, WinCounts

# Above this total weight, the prior's precision is lost in the Hessian's rounding error.
MAX_WEIGHT = 1e12


class ValidatedComparisons(NamedTuple):
    wins: WinCounts
    by_rater: RaterComparisons | None
    ids: Array
    judge_ids: Array | None
    ties: Array
    """Each item's number of ties."""


def validate_comparisons(
    winners: Any, losers: Any, judges: Any, ties: Any, home: Any, weights: Any
) -> ValidatedComparisons:
    """Encode the ids, drop rows of zero weight, and store each tie as a win each way."""
    winner_ids = validate_column(winners, "winners")
    count = len(winner_ids)
    if not count:
        raise InputError("There are no comparisons.")
    ids, pairs = encode_columns(winners=winner_ids, losers=validate_column(losers, "losers", count))
    if (is_self_comparison := pairs[0] == pairs[1]).any():
        row = np.argmax(is_self_comparison)
        raise InputError(
            f"{ids[pairs[0][row]].item()!r} is compared with itself at position {row}, counting "
            f"from 0 ({is_self_comparison.sum():,} such rows in all)."
        )
    rows = {"winners": pairs[0], "losers": pairs[1]}
    judge_ids = None
    if judges is not None:
        judge_ids, (rows["judges"],) = encode_columns(
            judges=validate_column(judges, "judges", count)
        )
    if home is not None and (venues := validate_venues(home, count)).any():
        rows["venues"] = venues
    if ties is not None:
        rows["tied"] = (
            _validate_choices(ties, "ties", count, (0, 1), "True for a tie, and False") > 0
        )
    if weights is not None:
        rows["weights"] = validate_weights(weights, count)
        if not 0 < rows["weights"].sum() <= MAX_WEIGHT:
            raise InputError(
                f"weights count comparisons, so their sum must be above 0 and at most "
                f"{MAX_WEIGHT:g}, not {rows['weights'].sum():g}."
            )
        rows = _select_rows(rows, rows["weights"] > 0)
    tie_counts = np.zeros(len(ids))
    if "tied" in rows:
        reversed_ties = _select_rows(rows, rows["tied"])
        reversed_ties["winners"], reversed_ties["losers"] = (
            reversed_ties["losers"],
            reversed_ties["winners"],
        )
        if "venues" in reversed_ties:
            reversed_ties["venues"] = -reversed_ties["venues"]
        for role in ("winners", "losers"):
            tie_counts += np.bincount(reversed_ties[role], reversed_ties.get("weights"), len(ids))
        rows = {name: np.concatenate([rows[name], reversed_ties[name]]) for name in rows}
    row_attributes = rows.get("venues"), rows.get("weights"), float(tie_counts.sum() / 2)
    wins = WinCounts.from_comparisons(len(ids), rows["winners"], rows["losers"], *row_attributes)
    if judge_ids is None:
        return ValidatedComparisons(wins, None, ids, None, tie_counts)
    keys = rows["judges"] * np.int64(len(ids)) + np.stack([rows["winners"], rows["losers"]])
    cell_keys, cell_indices = np.unique(keys, return_inverse=True)
    cells = sp.csr_array(
        (np.ones(len(cell_keys)), np.divmod(cell_keys, len(ids))), (len(judge_ids), len(ids))
    )
    by_rater = RaterComparisons(
        WinCounts.from_comparisons(
            len(cell_keys), cell_indices[0], cell_indices[1], *row_attributes
        ),
        cells,
    )
    return ValidatedComparisons(wins, by_rater, ids, judge_ids, tie_counts)


def validate_venues(home: Any, count: int) -> Array:
    """Return 1 where the first item is at home, −1 where the second is, and otherwise 0."""
    if np.asarray(home).dtype == bool:
        return np.where(validate_column(home, "home", count), 1, -1)
    meaning = "1 where the first item was at home, -1 where the second was, and 0"
    return _validate_choices(home, "home", count, (-1, 0, 1), meaning).astype(int)


def _validate_choices(
    column: Any, name: str, count: int, allowed: tuple[int, ...], meaning: str
) -> Array:
    values = validate_numeric_column(column, name, count)
    if not (is_allowed := np.isin(values, allowed)).all():
        row = np.argmin(is_allowed)
        raise InputError(
            f"{name} must be {meaning} otherwise, but is {values[row]:g} at position {row}."
        )
    return values


def _select_rows(rows: dict[str, Array], mask: Array) -> dict[str, Array]:
    return {name: values[mask] for name, values in rows.items()}
