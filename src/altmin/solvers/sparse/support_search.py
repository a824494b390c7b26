"""A search over supports, scored by their marginal likelihood under a spike-and-slab prior.

With ``x[S] ~ N(0, σ² / λ)``, ``G = A.H @ A`` and σ integrated out, a real support S has the score::

    −(log det(I + G[S, S] / λ) + m log E) / 2 − log C(n, |S|),  E = min ‖y − A @ x‖² + λ ‖x‖²

One inverse of ``G[S, S] + λ I`` gives the scores of all additions, deletions and swaps of a column.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.solvers.sparse.error_model import compute_log_binomial

# The first λ of a search from the empty support. Decreasing λ from here acts like a lasso path:
# large coefficients of opposite signs cannot cancel until the data demands it.
INITIAL_RIDGE = 0.03
# The smallest λ for which the Schur complements keep three digits in double precision.
MIN_RIDGE = 1e-12
# λ is updated until it changes by less than this factor, at most `MAX_RIDGE_UPDATES` times.
RIDGE_TOLERANCE = 2.0
MAX_RIDGE_UPDATES = 8
# The limits on the supports that one search scores, and on their multiply-adds (about a second).
MAX_EVALUATIONS = 1500
MAX_WORK = 4e9
# The sweeps of the Gibbs sampler over the support.
GIBBS_SWEEP_COUNT = 12

type Support = tuple[int, ...]


class SupportModel(NamedTuple):
    """The posterior of the coefficients on one support."""

    support: Support
    mean: Array
    inverse_gram: Array
    """The posterior covariance over `noise_variance`."""
    residual: Array
    energy: float
    noise_variance: float
    ridge: float
    score: float


@dataclass(frozen=True)
class SupportPrior:
    """What is known before the search. The fields are those of `SparseProblem`."""

    group_labels: Array
    is_nonnegative: bool
    max_size: int
    noise_variance: float | None


class SupportSearch:
    """The search for one signal `y` of unit norm. `columns` has one row for each column of A."""

    def __init__(self, columns: Array, y: Array, prior: SupportPrior) -> None:
        self.columns = columns
        self.y = y
        self.prior = prior
        self.half_dof = 1.0 if np.iscomplexobj(columns) else 0.5
        self.squared_norms = abs_squared(columns).sum(1)
        self.correlations = (columns @ y.conj()).conj()
        self.group_sizes = np.bincount(prior.group_labels)
        self.gram_rows: dict[int, Array] = {}
        self.models: dict[tuple[Support, float], SupportModel] = {}
        self.work = 0.0

    def has_budget(self) -> bool:
        return len(self.models) < MAX_EVALUATIONS and self.work < MAX_WORK

    def optimize(self, support: Support, ridge: float = INITIAL_RIDGE) -> SupportModel:
        """Alternate between `climb` and the expectation-maximization update of λ."""
        for _ in range(MAX_RIDGE_UPDATES):
            model = self.climb(self.fit_model(support, ridge))
            support = model.support
            if not support:
                break
            second_moment = abs_squared(model.mean).sum()
            second_moment += model.noise_variance * model.inverse_gram.trace().real
            noise_variance = self.prior.noise_variance or (
                abs_squared(model.residual).sum() / (len(self.y) - len(support))
            )
            new_ridge = max(float(noise_variance * len(support) / second_moment), MIN_RIDGE)
            if 1 / RIDGE_TOLERANCE < new_ridge / ridge < RIDGE_TOLERANCE:
                break
            ridge = new_ridge
        return model

    def climb(self, model: SupportModel, excluded: Support = ()) -> SupportModel:
        """Take the best move until none increases the score. No move adds an `excluded` column."""
        while self.has_budget():
            gains = self.score_moves(model)
            gains[:, list(excluded)] = -np.inf
            position, column = divmod(int(gains.argmax()), gains.shape[1])
            candidate = self.apply_move(model, position, column)
            if candidate.score <= model.score:
                break
            model = candidate
        return model

    def escape_local_maxima(self, best: SupportModel) -> SupportModel:
        """Exclude each column in turn, alone and with its most correlated partner, and climb.

        Single moves cannot shift two overlapping columns together, or remove a pair that cancels.
        """
        tested: set[Support] = set()
        while self.has_budget():
            exclusions = [group for group in self._list_exclusions(best) if group not in tested]
            if not exclusions:
                break
            excluded = exclusions[0]
            tested.add(excluded)
            remainder = tuple(column for column in best.support if column not in excluded)
            model = self.climb(self.climb(self.fit_model(remainder, best.ridge), excluded))
            if model.score > best.score:
                best = max(model, self.optimize(model.support, model.ridge), key=get_score)
        return best

    def _list_exclusions(self, model: SupportModel) -> list[Support]:
        support = model.support
        exclusions: list[Support] = [(column,) for column in support]
        if len(support) > 1:
            stds = np.sqrt(np.abs(model.inverse_gram.diagonal()))
            correlations = np.abs(model.inverse_gram) / np.outer(stds, stds) - np.eye(len(support))
            # With a posterior correlation under 0.3, two columns move almost independently.
            exclusions += [
                tuple(sorted((column, support[row.argmax()])))
                for column, row in zip(support, correlations, strict=True)
                if row.max() > 0.3
            ]
        return exclusions

    def collect_posterior(
        self, best: SupportModel, rng: np.random.Generator
    ) -> tuple[list[SupportModel], Array]:
        """Run a Gibbs sampler from `best`. Return the models with its λ, and their weights."""
        model = best
        gains = self.score_moves(model)
        for _ in range(GIBBS_SWEEP_COUNT * (len(best.support) + 1)):
            position = int(rng.integers(len(gains)))
            column = int((gains[position] + rng.gumbel(size=gains.shape[1])).argmax())
            candidate = self.apply_move(model, position, column)
            if candidate is not model and self.work < 2 * MAX_WORK:
                model = candidate
                gains = self.score_moves(model)
        models = list(
            {
                model.support: model for model in self.models.values() if model.ridge == best.ridge
            }.values()
        )
        scores = np.array([model.score for model in models])
        weights = np.exp(scores - scores.max())
        return models, weights / weights.sum()

    def apply_move(self, model: SupportModel, position: int, column: int) -> SupportModel:
        """Replace the column at `position`. As in `score_moves`, the last index means none."""
        support = model.support[:position] + model.support[position + 1 :]
        if column < len(self.columns):
            support = tuple(sorted((*support, column)))
        return self.fit_model(support, model.ridge)

    def fit_model(self, support: Support, ridge: float) -> SupportModel:
        """Fit `support`. Under a non-negativity constraint, drop columns until it holds."""
        key = support, ridge
        if key not in self.models:
            model = self._solve_ridge(support, ridge)
            while self.prior.is_nonnegative and (model.mean < 0).any():
                position = int(model.mean.argmin())
                model = self._solve_ridge(
                    model.support[:position] + model.support[position + 1 :], ridge
                )
            self.models[key] = model
        return self.models[key]

    def _solve_ridge(self, support: Support, ridge: float) -> SupportModel:
        indices = list(support)
        columns = self.columns[indices]
        gram = columns.conj() @ columns.T + ridge * np.eye(len(indices))
        inverse_gram = np.linalg.inv(gram)
        mean = inverse_gram @ self.correlations[indices]
        residual = self.y - mean @ columns
        energy = float((np.vdot(residual, residual) + ridge * np.vdot(mean, mean)).real)
        log_determinant = np.linalg.slogdet(gram)[1] - len(indices) * np.log(ridge)
        score = -self.half_dof * (log_determinant + self._compute_deviance(energy))
        score -= compute_log_binomial(self.group_sizes, self._count_groups(indices)).sum()
        noise_variance = self.prior.noise_variance or energy / len(self.y)
        return SupportModel(
            support, mean, inverse_gram, residual, energy, noise_variance, ridge, float(score)
        )

    def score_moves(self, model: SupportModel) -> Array:
        """Return the change of score for deleting support column i and adding column j, at [i, j].

        The last row deletes no column, and the last column adds none.
        """
        indices = list(model.support)
        k = len(indices)
        n = len(self.columns)
        self.work += k * n * (k + 100)  # The element-wise passes cost about 100 multiply-adds.
        gram_rows = self._get_gram_rows(indices)
        regressions = model.inverse_gram @ gram_rows
        pivots = np.abs(model.inverse_gram.diagonal())[:, None]
        mean = model.mean[:, None]

        # After each deletion: the energy, and each column's Schur complement and correlation.
        energies = model.energy + np.vstack([abs_squared(mean) / pivots, [0]])
        complements = np.empty((k + 1, n))
        complements[:] = self.squared_norms - (gram_rows.conj() * regressions).real.sum(0)
        complements[:k] += abs_squared(regressions) / pivots
        complements = np.maximum(complements, 0) + model.ridge
        correlations = np.tile(self.correlations - model.mean @ gram_rows.conj(), (k + 1, 1))
        correlations[:k] += regressions.conj() * (mean / pivots)

        new_energies = np.maximum(
            energies - abs_squared(correlations) / complements, 1e-9 * energies
        )
        deviances = np.hstack(
            [
                self._compute_deviance(new_energies) + np.log(complements / model.ridge),
                self._compute_deviance(energies),
            ]
        )
        deviances[:k] += np.log(pivots * model.ridge)
        gains = self.half_dof * (self._compute_deviance(model.energy) - deviances)

        labels = self.prior.group_labels
        counts = np.tile(self._count_groups(indices), (k + 1, 1))
        counts[np.arange(k), labels[indices]] -= 1
        log_odds = np.log((counts + 1) / np.maximum(self.group_sizes - counts, 1))
        gains[:, :n] += log_odds[:, labels]
        gains[:k] -= log_odds[np.arange(k), labels[indices], None]

        if self.prior.is_nonnegative:
            gains[:, :n][correlations <= 0] = -np.inf
        if k >= self.prior.max_size:
            gains[k, :n] = -np.inf
        gains[:, indices] = -np.inf
        gains[np.arange(k), indices] = 0
        return gains

    def _compute_deviance(self, energy: Array | float) -> Array:
        if self.prior.noise_variance:
            return np.divide(energy, self.prior.noise_variance)
        return np.multiply(len(self.y), np.log(energy))

    def _count_groups(self, indices: list[int]) -> Array:
        return np.bincount(self.prior.group_labels[indices], minlength=len(self.group_sizes))

    def _get_gram_rows(self, indices: list[int]) -> Array:
        if missing := [index for index in indices if index not in self.gram_rows]:
            rows = self.columns[missing].conj() @ self.columns.T
            self.gram_rows.update(zip(missing, rows, strict=True))
        rows = np.array([self.gram_rows[index] for index in indices], self.columns.dtype)
        return rows.reshape(len(indices), len(self.columns))


def get_score(model: SupportModel) -> float:
    return model.score
