"""Multi-label learning as a scikit-learn classifier."""

from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from scipy.special import expit, log_expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from altmin.core.arrays import Array, Seed
from altmin.core.context import SolveContext
from altmin.core.errors import InputError
from altmin.core.interrupts import raise_on_interrupt
from altmin.core.validation import check_count
from altmin.solvers.regression.multilabel import fit_labels
from altmin.solvers.regression.validation import convert_outputs


class MultiLabelClassifier(ClassifierMixin, BaseEstimator):
    """Multi-label classification with shared low-rank weights and optional per-label weights.

    `y` is samples by labels, dense or sparse: 1 where a label applies, 0 where it does not, and NaN
    where it is missing. A single column of classes is fitted one-vs-rest. `rank` is an upper bound
    on the rank of the shared term; the rank and all penalties are selected from the data.

    Attributes
    ----------
    result_ : LabelResult
        The fit, with its verdict. `estimate` is the shared term, and `label_weights` the rest.
    coef_ : array, labels by features
    classes_, intercept_, rank_, n_iter_
    """

    def __init__(
        self,
        rank: int | None = None,
        *,
        max_iter: int | None = None,
        random_state: Seed = 0,
        workers: int | None = None,
    ) -> None:
        self.rank = rank
        self.max_iter = max_iter
        self.random_state = random_state
        self.workers = workers

    @raise_on_interrupt()
    def fit(self, X: Any, y: Any) -> Self:
        X = validate_data(self, X, accept_sparse="csr")
        context = SolveContext(
            {}, max_iter=self.max_iter, rng=self.random_state, workers=self.workers
        )
        self.result_ = fit_labels(X, self._encode_labels(y), self.rank, context)
        self.intercept_ = self.result_.intercept
        self.rank_ = self.result_.estimate.rank
        self.n_iter_ = self.result_.iterations
        return self

    @property
    def coef_(self) -> Array:
        shared = self.result_.estimate.to_dense()
        per_label = self.result_.label_weights
        return (shared if per_label is None else shared + per_label).T

    def decision_function(self, X: Any) -> Array:
        """Return the log-odds of each label."""
        check_is_fitted(self)
        scores = self.result_.compute_log_odds(
            validate_data(self, X, accept_sparse="csr", reset=False)
        )
        return scores[:, 0] if self._exclusive and len(self.classes_) == 2 else scores

    def predict_proba(self, X: Any) -> Array:
        """Return the probability of each label."""
        scores = self._compute_class_scores(X)
        return softmax(log_expit(scores), 1) if self._exclusive else expit(scores.clip(-700, 36))

    def predict(self, X: Any) -> Array:
        """Return 1 for each label with probability above 0.5, or the most probable class."""
        scores = self._compute_class_scores(X)
        if self._exclusive:
            return self.classes_[scores.argmax(1)]
        return (scores > 0).astype(self._dtype)

    def top_k(self, X: Any, k: int = 5) -> Array:
        """Return each sample's `k` most probable labels in descending order, from `classes_`."""
        check_count("k", k)
        scores = -self._compute_class_scores(X)
        best = np.argpartition(scores, min(k, scores.shape[1]) - 1, 1)[:, :k]
        order = np.take_along_axis(scores, best, 1).argsort(1, kind="stable")
        return self.classes_[np.take_along_axis(best, order, 1)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the fraction of samples whose observed labels are all predicted correctly."""
        predicted = self.predict(X)
        if self._exclusive:
            return float(super().score(X, y, sample_weight))
        y = convert_outputs(y.toarray() if sp.issparse(y) else y)
        return float(np.average(((predicted == y) | np.isnan(y)).all(1), weights=sample_weight))

    def _compute_class_scores(self, X: Any) -> Array:
        scores = self.decision_function(X)
        return np.column_stack([-scores, scores]) if scores.ndim == 1 else scores

    def _encode_labels(self, y: Any) -> Any:
        """Return `y` as samples by labels, and record its format for `predict`."""
        y = convert_outputs(y) if y is None else y
        try:
            targets = y if sp.issparse(y) else np.asarray(y)
        except ValueError:
            raise InputError(
                "The rows of y differ in length. Turn lists of labels into a table of 0 and 1 "
                "with sklearn.preprocessing.MultiLabelBinarizer."
            ) from None
        is_single_column = targets.ndim < 2 or (targets.shape[1] == 1 and not sp.issparse(y))
        has_missing = (
            targets.dtype.kind == "f"
            and targets.ndim == 2
            and is_single_column
            and np.isnan(targets).any()
        )
        self._exclusive = is_single_column and not has_missing and not np.ma.is_masked(y)
        if not self._exclusive:
            table = convert_outputs(y)
            self.classes_ = np.arange(np.prod(table.shape[1:], dtype=int))
            self._dtype = table.dtype
            return table
        y = check_array(targets.ravel(), ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("y has only one class, but at least two are required.")
        return codes[:, None] == np.arange(len(self.classes_) == 2, len(self.classes_))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.classifier_tags.multi_label = True
        tags.target_tags.multi_output = True
        return tags
