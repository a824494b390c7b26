"""Robust PCA and NMF as scikit-learn transformers."""

import warnings
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from scipy.optimize import nnls
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, Seed
from altmin.core.errors import InputError, UnreliableWarning
from altmin.core.interrupts import raise_on_interrupt
from altmin.solvers.nmf.kullback_leibler import compute_divergence_scores
from altmin.solvers.nmf.problem import NMFProblem
from altmin.solvers.nmf.solver import nmf, validate_nonnegative
from altmin.solvers.pca.noise_model import scale_matrix
from altmin.solvers.robust_pca.projection import compute_robust_scores
from altmin.solvers.robust_pca.solver import robust_pca

FLOAT_DTYPES = np.float64, np.float32


class _Factorisation(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    components_: Array

    def __init__(
        self,
        rank: int | None = None,
        *,
        method: str = "auto",
        tol: float | None = None,
        max_iter: int | None = None,
        random_state: Seed = 0,
        workers: int | None = None,
    ) -> None:
        self.rank = rank
        self.method = method
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.workers = workers

    def inverse_transform(self, X: Any) -> Array:
        """Reconstruct rows from the scores `X`."""
        check_is_fitted(self)
        return check_array(X, dtype=FLOAT_DTYPES) @ self.components_

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _get_solver_options(self) -> dict[str, Any]:
        options = self.get_params()
        return {"rng": options.pop("random_state"), **options}

    def _validate_table(self, X: Any, **options: Any) -> Any:
        return validate_data(self, X, dtype=FLOAT_DTYPES, ensure_all_finite="allow-nan", **options)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class RobustPCA(_Factorisation):
    """Principal components and scores that are robust to outliers.

    The parameters are those of `altmin.robust_pca`, with `random_state` for its `rng`. The data is
    not centred, so a non-zero mean adds one component.

    Attributes
    ----------
    result_ : RobustResult
        The fit of the training table, with its verdict.
    components_ : array
        Orthonormal rows, by descending singular value. There is at least one.
    outliers_ : sparse array
    singular_values_ : array
    rank_, n_iter_ : int
    """

    @raise_on_interrupt()
    def fit(self, X: Any, y: Any = None) -> Self:
        table = self._validate_table(X)
        options = self._get_solver_options()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UnreliableWarning)
            result = robust_pca(table, **options)
            if not result.rank:
                options["rank"] = 1
                result = robust_pca(table, **options)
        self.result_ = result.warn_if_unreliable()
        _, self.singular_values_, directions = result.estimate.svd()
        self.components_ = directions.T
        self.outliers_ = result.outliers
        self.rank_ = result.rank
        self.n_iter_ = result.iterations
        return self

    def transform(self, X: Any) -> Array:
        """Return each row's scores, by a regression that ignores missing values and outliers."""
        check_is_fitted(self)
        table = self._validate_table(X, reset=False)
        scores = compute_robust_scores(table, self.components_.T, self.result_.column_units)[0]
        return scores.astype(table.dtype, copy=False)


class NMF(_Factorisation):
    """Non-negative factorisation of a dense or sparse table, which may have missing values.

    The parameters are those of `altmin.nmf`, with `random_state` for its `rng`.

    Attributes
    ----------
    result_ : NMFResult
        The fit of the training table, with its verdict.
    components_ : array
        Rows of unit length, strongest first.
    rank_, n_iter_ : int
    """

    def __init__(
        self,
        rank: int | None = None,
        *,
        loss: str = "auto",
        method: str = "auto",
        tol: float | None = None,
        max_iter: int | None = None,
        random_state: Seed = 0,
        workers: int | None = None,
    ) -> None:
        super().__init__(
            rank,
            method=method,
            tol=tol,
            max_iter=max_iter,
            random_state=random_state,
            workers=workers,
        )
        self.loss = loss

    @raise_on_interrupt()
    def fit(self, X: Any, y: Any = None) -> Self:
        self.result_ = nmf(
            self._validate_nonnegative_table(X, reset=True), **self._get_solver_options()
        )
        self.components_ = self.result_.components
        self.rank_ = self.result_.rank
        self.n_iter_ = self.result_.iterations
        return self

    def transform(self, X: Any) -> Array:
        """Return each row's scores, which minimise the fitted loss on its observed entries."""
        check_is_fitted(self)
        table = self._validate_nonnegative_table(X, reset=False)
        if self.result_.loss == "kullback-leibler":
            with ThreadExecutor(1) as pool:
                problem = NMFProblem(table, pool, np.random.default_rng(0))
                return compute_divergence_scores(problem, self.components_)
        components = self.components_.T.astype(float)
        if (noise_model := self.result_.noise_model) is not None:
            weights = noise_model.column_scales.min() / noise_model.column_scales
            table = scale_matrix(table, np.ones(table.shape[0]), weights)
            components *= weights[:, None]
        basis, triangle = np.linalg.qr(components)
        scores = np.zeros((table.shape[0], self.rank_), table.dtype)
        for row, reduced in enumerate(table @ basis):
            if np.isfinite(reduced[0]):
                scores[row] = nnls(triangle, reduced, maxiter=100 * self.rank_)[0]
            elif (is_observed := ~np.isnan(table[row])).any():
                scores[row] = nnls(
                    components[is_observed], table[row, is_observed], maxiter=100 * self.rank_
                )[0]
        return scores

    def _validate_nonnegative_table(self, X: Any, reset: bool) -> Any:
        table = self._validate_table(X, accept_sparse="csr", reset=reset)
        try:
            return validate_nonnegative(table, allow_all_missing=not reset)
        except InputError as error:
            # scikit-learn's messages start with this prefix, and its estimator checks match it.
            has_negative = ((table.data if sp.issparse(table) else table) < 0).any()
            raise InputError(
                "Negative values in data. " * bool(has_negative) + str(error)
            ) from None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.positive_only = True
        return tags
