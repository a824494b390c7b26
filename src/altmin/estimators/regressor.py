"""Reduced-rank regression as a scikit-learn regressor."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from altmin.core.arrays import Array, Seed
from altmin.core.interrupts import raise_on_interrupt
from altmin.solvers.regression import reduced_rank_regression
from altmin.solvers.regression.validation import convert_outputs

FLOAT_DTYPES = np.float64, np.float32


class ReducedRankRegressor(RegressorMixin, BaseEstimator):
    """Multi-output regression with low-rank coefficients. NaN in `y` is a missing value.

    The parameters are those of `altmin.reduced_rank_regression`, with `fit_intercept` for its
    `intercept` and `random_state` for its `rng`.

    Attributes
    ----------
    result_ : RegressionResult
        The fit, with its verdict and the factors of the coefficients.
    coef_ : array, outputs by features
    intercept_, rank_, ridge_, n_iter_
    """

    def __init__(
        self,
        rank: int | None = None,
        *,
        ridge: float | None = None,
        fit_intercept: bool = True,
        tol: float | None = None,
        max_iter: int | None = None,
        random_state: Seed = 0,
        workers: int | None = None,
    ) -> None:
        self.rank = rank
        self.ridge = ridge
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.workers = workers

    @raise_on_interrupt()
    def fit(self, X: Any, y: Any) -> Self:
        X = validate_data(self, X, accept_sparse="csr", dtype=FLOAT_DTYPES)
        y = convert_outputs(y)
        options = self.get_params()
        options |= {"intercept": options.pop("fit_intercept"), "rng": options.pop("random_state")}
        self.result_ = result = reduced_rank_regression(X, y, **options)
        self._outputs = 0 if y.ndim == 1 else slice(None)
        self.intercept_ = result.intercept[self._outputs]
        self.rank_ = result.rank
        self.ridge_ = result.ridge
        self.n_iter_ = result.iterations
        return self

    @property
    def coef_(self) -> Array:
        return self.result_.estimate.T.to_dense()[self._outputs]

    def predict(self, X: Any) -> Array:
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", dtype=FLOAT_DTYPES, reset=False)
        return self.result_.predict(X)[:, self._outputs]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the mean R² of the outputs, each over its observed entries."""
        y = check_array(convert_outputs(y), ensure_2d=False, ensure_all_finite="allow-nan")
        if not np.isnan(y).any():
            return float(super().score(X, y, sample_weight))
        weights = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight)
        y, predicted = (table.reshape(len(table), -1).T for table in (y, self.predict(X)))
        scores = [
            r2_score(
                actual[is_observed], prediction[is_observed], sample_weight=weights[is_observed]
            )
            for actual, prediction, is_observed in zip(y, predicted, ~np.isnan(y), strict=True)
            if is_observed.sum() > 1
        ]
        return float(np.mean(scores))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.multi_output = True
        return tags
