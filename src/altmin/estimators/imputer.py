"""Matrix completion as a scikit-learn transformer."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from altmin.core.arrays import Array, Seed
from altmin.core.interrupts import raise_on_interrupt
from altmin.solvers.completion import matrix_completion


class LowRankImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Impute missing values from a low-rank model with one noise variance per column.

    The parameters are those of `altmin.matrix_completion`, with `random_state` for its `rng`.
    A data frame is returned as the same kind of frame.

    Attributes
    ----------
    result_ : CompletionResult
        The fit of the training table, with its verdict.
    rank_ : int
    n_iter_ : int
    """

    def __init__(
        self,
        rank: int | None = None,
        *,
        noise: str = "per_column",
        tol: float | None = None,
        max_iter: int | None = None,
        random_state: Seed = 0,
        workers: int | None = None,
    ) -> None:
        self.rank = rank
        self.noise = noise
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.workers = workers

    @raise_on_interrupt()
    def fit(self, X: Any, y: Any = None) -> Self:
        options = self.get_params()
        rng = options.pop("random_state")
        self.result_ = matrix_completion(self._validate_table(X, reset=True), rng=rng, **options)
        self.rank_ = self.result_.rank
        self.n_iter_ = self.result_.iterations
        return self

    def transform(self, X: Any) -> Any:
        """Impute each row's missing values from its observed entries, which are unchanged."""
        check_is_fitted(self)
        table = self._validate_table(X, reset=False, copy=True)
        is_missing = np.isnan(table)
        rows = np.flatnonzero(is_missing.any(1))
        if len(rows):
            folded = self.result_.model.fold_in(table[rows])
            table[is_missing] = folded.to_dense()[is_missing[rows]].clip(*self.result_.model.bounds)
        return _wrap_like_input(X, table)

    def _validate_table(self, X: Any, **options: bool) -> Array:
        float_dtypes = np.float64, np.float32
        return validate_data(self, X, dtype=float_dtypes, ensure_all_finite="allow-nan", **options)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _wrap_like_input(original: Any, table: Array) -> Any:
    """Return `table` in the frame type of `original`, with its column names and index."""
    import narwhals as nw

    frame = nw.from_native(original, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        return table
    if frame.implementation.is_pandas_like():
        return type(original)(table, index=original.index, columns=original.columns)
    return nw.from_numpy(table, frame.columns, backend=frame.implementation).to_native()
