"""The ranking problem: aggregated comparisons and the model's parameters.

Item i beats item j with probability ``expit(s[i] − s[j] + home * venue − margin)``, and the
remaining probability is a tie (Bradley and Terry, 1952; Rao and Kupper, 1967). Then ``P(tie) = P(i
beats j) * P(j beats i) * (exp(2 * margin) − 1)``, so a tie is stored as one win in each direction.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array
from altmin.core.driver import CallCounter

# Precisions of the zero-mean normal priors on the home advantage and the tie margin.
HOME_PRECISION = 1.0
MARGIN_PRECISION = 0.1
# Below this row count, `np.bincount` is faster than building a sparse matrix.
MIN_SPARSE_ROWS = 10_000


@dataclass(frozen=True, eq=False)
class WinCounts:
    """Distinct (winner, loser, venue) rows in CSR order.

    Item i is the winner of rows ``indptr[i]`` to ``indptr[i + 1]``.
    """

    indptr: Array
    losers: Array
    venues: Array | None
    """1 where the winner was at home, −1 where the loser was, and 0 on neutral ground."""
    counts: Array
    """The total weight of each row."""
    ties: float
    """The total weight of ties. Each tie contributes to two rows of `counts`."""

    @classmethod
    def from_comparisons(
        cls, size: int, winners: Array, losers: Array, venues: Array | None,
        weights: Array | None, ties: float,
    ) -> "WinCounts":  # fmt: skip
        """Sum `weights` over repeated comparisons among `size` items."""
        venue_count = 1 if venues is None else 3
        keys = losers if venues is None else 3 * losers.astype(np.int64) + venues + 1
        width = size * venue_count
        counts: Array
        indptr: Array
        if size * width <= 4 * len(winners):
            table = np.bincount(winners * np.int64(width) + keys, weights, size * width)
            nonzero_keys = np.flatnonzero(table > 0)
            indptr = np.searchsorted(nonzero_keys, np.arange(size + 1) * width)
            keys = nonzero_keys - np.repeat(np.arange(size) * width, np.diff(indptr))
            counts = table[nonzero_keys]
        else:
            counts = np.ones(len(winners)) if weights is None else weights
            summed = sp.csr_array((counts, (winners, keys)), shape=(size, width))
            indptr = summed.indptr
            keys = summed.indices
            counts = summed.data
        if venues is not None:
            keys, venues = keys // 3, keys % 3 - 1.0
        indptr, keys = (indices.astype(np.int32, copy=False) for indices in (indptr, keys))
        return cls(indptr, keys, venues, counts.astype(float, copy=False), ties)

    @property
    def size(self) -> int:
        return len(self.indptr) - 1

    @cached_property
    def winners(self) -> Array:
        return np.repeat(np.arange(self.size), np.diff(self.indptr))

    @cached_property
    def _loser_indices(self) -> Array:
        """`losers` as `np.intp`, which avoids a conversion in each `take`."""
        return self.losers.astype(np.intp)

    def divide_counts(self, divisor: float) -> "WinCounts":
        """Return the same comparisons with their weights divided by `divisor`."""
        if divisor == 1:
            return self
        return replace(self, counts=self.counts / divisor, ties=self.ties / divisor)

    def build_matrix(self, values: Array) -> sp.csr_array:
        """Return the winners × losers matrix that has `values` as its entries."""
        return sp.csr_array((values, self.losers, self.indptr), shape=(self.size, self.size))

    def sum_by_item(self, values: Array) -> tuple[Array, Array]:
        """Return each item's sum of `values` over its wins, and over its losses."""
        if len(values) < MIN_SPARSE_ROWS:
            won, lost = (
                np.bincount(items, values, self.size) for items in (self.winners, self.losers)
            )
            return won, lost
        by_pair = self.build_matrix(values)
        ones = np.ones(self.size)
        return by_pair @ ones, ones @ by_pair

    def sum_over_opponents(self, values: Array, x: Array) -> tuple[Array, Array]:
        """Return each item's sum of ``values * x[opponent]`` over its wins, and over its losses."""
        if len(values) < MIN_SPARSE_ROWS:
            return (
                np.bincount(self.winners, values * x[self.losers], self.size),
                np.bincount(self.losers, values * x[self.winners], self.size),
            )
        by_pair = self.build_matrix(values)
        return by_pair @ x, x @ by_pair

    def compute_log_odds(self, scores: Array, home: float, margin: float) -> Array:
        """Return ``scores[winner] − scores[loser] + home * venue − margin`` for each row."""
        log_odds = np.repeat(scores - margin, np.diff(self.indptr))
        log_odds -= scores.take(self._loser_indices, mode="clip")
        return log_odds if self.venues is None else log_odds + home * self.venues

    def compute_global_terms(self, home: float, margin: float) -> tuple[float, Array, Array]:
        """Return the loss, gradient and Hessian diagonal of the terms that belong to no row.

        These are the priors on (home, margin), and ``−ties * log(exp(2 * margin) − 1)``.
        """
        precisions = np.array([HOME_PRECISION, MARGIN_PRECISION])
        values = np.array([home, margin])
        loss = precisions @ values**2 / 2
        gradient = precisions * values
        if self.ties:
            tie_factor = -math.expm1(-2 * margin)
            loss -= self.ties * (2 * margin + math.log(tie_factor))
            gradient[1] -= 2 * self.ties / tie_factor
            precisions[1] += 4 * self.ties * (1 - tie_factor) / tie_factor**2
        return float(loss), gradient, precisions


@dataclass(frozen=True, eq=False)
class RaterComparisons:
    """The comparisons indexed by cell, where a cell is an observed (judge, item) pair."""

    wins: WinCounts
    cells: sp.csr_array
    """The judges × items pattern. Cell k is its k-th stored entry."""


@dataclass(frozen=True, eq=False)
class RankingProblem:
    """The input of every ranking algorithm."""

    wins: WinCounts
    by_rater: RaterComparisons | None
    pool: ThreadExecutor
    rng: np.random.Generator
    start: Array | None = None
    prior_std: float | None = None
    call_counter: CallCounter = field(default_factory=CallCounter)
    """Counts the passes over the comparisons."""
    norm: float = 1.0

    @property
    def call_count(self) -> int:
        return self.call_counter.count


@dataclass(frozen=True)
class RankingParameters:
    """The parameters other than the scores, in the units of ``scale * scores``."""

    precision: float
    """The precision of the normal prior on the scores."""
    home: float = 0.0
    margin: float = 0.0
    scale: float = 1.0
    """The value of `compute_moderation` for a typical comparison."""

    @property
    def prior_std(self) -> float:
        """The prior standard deviation of the unscaled scores."""
        return float(self.precision * self.scale) ** -0.5


def compute_reverse_probability(log_odds: Array) -> Array:
    """Return ``expit(−log_odds)``, several times faster than `scipy.special.expit`."""
    odds = np.minimum(log_odds, 500)
    np.exp(odds, out=odds)
    odds += 1
    return np.reciprocal(odds, out=odds)


def compute_moderation(variance: Array) -> Array:
    """Return κ such that ``E[expit(x)] ≈ expit(κ E[x])`` for a normal x (MacKay, 1992)."""
    return (1 + np.pi / 8 * variance) ** -0.5
