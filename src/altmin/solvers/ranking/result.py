"""The result type of `ranking`."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.core.ids import locate_ids
from altmin.core.lowrank import LowRank
from altmin.core.records import NOT_STORED, Key
from altmin.core.result import Result
from altmin.solvers.ranking.problem import compute_moderation, compute_reverse_probability
from altmin.solvers.ranking.validation import validate_venues

# The half-width of a 95% normal interval, in standard deviations.
INTERVAL_Z_SCORE = 1.96


class Outcomes(NamedTuple):
    """The probability of each outcome, for the first item of each pair."""

    win: Array
    tie: Array
    loss: Array


@dataclass(frozen=True, eq=False)
class Judges:
    """The difference between each judge's (row) and the shared score of each item (column)."""

    ids: Array
    tastes: LowRank
    """The low-rank term."""
    deviations: sp.csr_array
    """The independent term, for the items that each judge compared."""
    deviation_std: float
    variances: sp.csr_array
    """The posterior variance of each judge's score for those items."""
    factor_variances: Array
    """The posterior variances of `tastes.left`."""

    def get_deviation_and_variance(
        self, judges: Array, items: Array, shared_variances: Array
    ) -> tuple[Array, Array]:
        """Return the offset from the shared score, and the variance. Index −1 is an unknown id."""
        left = self.tastes.left[judges]
        right = self.tastes.right[items] * (items >= 0)[:, None]
        is_known = (judges >= 0) & (items >= 0)
        factor_variances = np.where((judges >= 0)[:, None], self.factor_variances[judges], 1)
        prior_variances = (
            shared_variances + self.deviation_std**2 + (factor_variances * right**2).sum(axis=1)
        )
        posterior_variances = self.variances[judges, items] * is_known
        deviation = (left * right).sum(axis=1) + self.deviations[judges, items]
        return deviation * is_known, np.where(
            posterior_variances > 0, posterior_variances, prior_variances
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RankingResult(Result[Array]):
    """`estimate` is each item's log-strength. Higher is better, and the mean is zero.

    A score difference of 1 means odds of e to 1. `noise_level` is the standard deviation of the
    logistic noise on a score difference.
    """

    ids: Annotated[Array, Key("ids")]
    """The sorted item ids. All per-item arrays use this order."""
    std: Annotated[Array, Key("std")]
    """The standard deviation of each score."""
    wins: Annotated[Array, Key("wins")]
    losses: Annotated[Array, Key("losses")]
    ties: Annotated[Array, Key("ties")]
    components: Annotated[Array, Key("components")]
    """Each item's connected component, largest first. Only the prior relates two components."""
    prior_std: Annotated[float, Key("prior_std")]
    """The prior standard deviation of the scores, learned or given."""
    home_advantage: Annotated[float | None, Key("home_advantage")]
    tie_margin: Annotated[float | None, Key("tie_margin")]
    log_loss: Annotated[float, Key("log_loss")]
    """The mean leave-one-out log-loss per comparison."""
    baseline_log_loss: Annotated[float, Key("baseline_log_loss")]
    """The mean log-loss with equal scores."""
    judges: Annotated[Judges | None, NOT_STORED]

    @property
    def order(self) -> Array:
        """The item indices, by descending score."""
        return np.argsort(-self.estimate, kind="stable")

    def table(self) -> dict[str, Array]:
        """Return data frame columns, best item first, with 95% intervals from `low` to `high`."""
        columns = {
            "item": self.ids.astype(object) if self.ids.dtype.kind == "U" else self.ids,
            "score": self.estimate,
            "std": self.std,
            "low": self.estimate - INTERVAL_Z_SCORE * self.std,
            "high": self.estimate + INTERVAL_Z_SCORE * self.std,
            **{
                name: _cast_whole_counts(getattr(self, name)) for name in ("wins", "ties", "losses")
            },
            "component": self.components,
        }
        order = self.order
        ranks = np.arange(1, len(order) + 1)
        return {"rank": ranks, **{name: values[order] for name, values in columns.items()}}

    def scores_for(self, judge: Any) -> Array:
        """Return `judge`'s score for every item, or the shared scores for an unknown judge."""
        judges = self._get_judges()
        row = int(locate_ids(judges.ids, [judge])[0])
        if row < 0:
            return self.estimate.copy()
        low_rank_part = judges.tastes.right @ judges.tastes.left[row]
        return self.estimate + low_rank_part + judges.deviations[[row]].toarray()[0]

    def predict(
        self, first: ArrayLike, second: ArrayLike, judges: Any = None, *, home: Any = 0
    ) -> Outcomes:
        """Return the posterior predictive probabilities of a win, tie and loss for `first`.

        Parameters
        ----------
        first, second
            Item ids, which broadcast. An unknown item has the prior mean and variance.
        judges
            The id of the judge of each pair.
        home
            1 where `first` is at home, -1 where `second` is, and 0 on neutral ground.
        """
        inputs = [first, second, home, *([] if judges is None else [judges])]
        try:
            arrays = np.broadcast_arrays(*inputs)
        except ValueError:
            raise InputError("first, second, home and judges differ in length.") from None
        flat = [values.ravel() for values in arrays]
        lead = validate_venues(flat[2], len(flat[2])) * (self.home_advantage or 0.0)
        variance = np.zeros(len(lead))
        rows = (
            np.full(len(lead), -1)
            if judges is None
            else locate_ids(self._get_judges().ids, flat[3])
        )
        for sign, requested_ids in ((1, flat[0]), (-1, flat[1])):
            items = locate_ids(self.ids, requested_ids)
            scores = self.estimate[items] * (items >= 0)
            score_variances = np.where(items >= 0, self.std[items], self.prior_std) ** 2
            if self.judges is not None and len(items):
                deviation, score_variances = self.judges.get_deviation_and_variance(
                    rows, items, score_variances
                )
                scores += deviation
            lead = lead + sign * scores
            variance = variance + score_variances
        margin = self.tie_margin or 0.0
        scale = compute_moderation(variance)
        win = compute_reverse_probability(scale * (margin - lead))
        loss = compute_reverse_probability(scale * (margin + lead))
        tie = win * loss * np.expm1(2 * scale * margin)
        return Outcomes(
            *(probability.reshape(arrays[0].shape)[()] for probability in (win, tie, loss))
        )

    def probability(
        self, first: ArrayLike, second: ArrayLike, judges: Any = None, *, home: Any = 0
    ) -> Array:
        """Return the probability that `first` beats `second`, given that they do not tie."""
        win, _, loss = self.predict(first, second, judges, home=home)
        return win / (win + loss)

    def summary(self) -> dict[str, Any]:
        common = super().summary()
        del common["shape"], common["noise_level"]
        judge_summary = self.judges and {
            "judges": len(self.judges.ids),
            "taste_rank": self.judges.tastes.rank,
            "deviation_std": self.judges.deviation_std,
        }
        learned_names = (
            "prior_std",
            "home_advantage",
            "tie_margin",
            "log_loss",
            "baseline_log_loss",
        )
        return {
            "items": len(self.ids),
            "comparisons": _cast_whole_counts(
                np.array(self.wins.sum() + self.ties.sum() / 2)
            ).item(),
            "components": int(self.components.max()) + 1,
            **(judge_summary or {}),
            **{name: getattr(self, name) for name in learned_names},
            **common,
        }

    def _get_judges(self) -> Judges:
        if self.judges is None:
            raise InputError("This ranking was fitted without judges.")
        return self.judges


def _cast_whole_counts(counts: Array) -> Array:
    return counts.astype(np.int64) if (counts % 1 == 0).all() else counts
