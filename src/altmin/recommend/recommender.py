"""The public class `Recommender`."""

import copy
import os
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from altmin.core.arrays import Array, Seed
from altmin.core.context import Method, SolveContext
from altmin.core.driver import DriverOptions, State
from altmin.core.errors import InputError
from altmin.core.frames import get_column_names, is_frame
from altmin.core.ids import locate_ids
from altmin.core.interrupts import raise_on_interrupt
from altmin.core.result import Verdict
from altmin.core.validation import check_choice
from altmin.recommend import evaluation, tables
from altmin.recommend.evaluation import Evaluation
from altmin.recommend.folding import fold_in_users
from altmin.recommend.lists import ListRanker, Recommendations, check_list_length
from altmin.sampling.entries import SparsityPattern
from altmin.sampling.validation import as_dask_collection
from altmin.solvers.completion import matrix_completion
from altmin.solvers.completion.model import CompletionModel

_DRIVER_KEYWORDS = "tol", "max_iter", "progress", "callback"


class Recommender:
    """Predict ratings and recommend items, in the ids of a table of users and items.

    Parameters
    ----------
    feedback
        "explicit" for ratings. "implicit" for plays, clicks or purchases, where an absent pair
        is weak evidence of no interest.
    rank
        The number of components. By default it is selected from the data.
    robust
        Down-weight outlying ratings, or clip counts at ten times their geometric mean.
    regularisation, confidence, damping
        Fixed values for the hyperparameters of implicit feedback; see docs/recommend.md.
    method, tol, max_iter, rng, workers, checkpoint, progress, callback
        The same for every solver; see docs/solvers.md.

    Attributes
    ----------
    result
        The result of the last fit, with its assessment and history. None for a loaded model.

    Notes
    -----
    Explicit feedback uses `matrix_completion`. Implicit feedback uses weighted alternating least
    squares (Hu, Koren and Volinsky, 2008), with hyperparameters selected by held-out NDCG.
    """

    def __init__(
        self,
        feedback: str = "explicit",
        *,
        rank: int | None = None,
        robust: bool = False,
        regularisation: float | None = None,
        confidence: float | None = None,
        damping: float | None = None,
        method: str | Method = "auto",
        tol: float | None = None,
        max_iter: int | None = None,
        rng: Seed = 0,
        workers: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
        callback: Callable[[State], object] | None = None,
    ) -> None:
        check_choice("feedback", feedback, ("explicit", "implicit"))
        self.feedback = feedback
        self.robust = robust
        overrides = {"regularisation": regularisation, "confidence": confidence, "damping": damping}
        self._fixed_settings: dict[str, Any] = {
            name: value for name, value in overrides.items() if value is not None
        }
        if self._fixed_settings and not self._is_implicit:
            raise InputError(
                f"{min(self._fixed_settings)} is a setting of feedback='implicit' only."
            )
        self._fixed_settings |= {} if rank is None else {"rank": rank}
        if method != "auto" and self._is_implicit:
            raise InputError("method is a setting of feedback='explicit' only.")
        self._fixed_settings |= {} if method == "auto" else {"method": method}
        self._driver_options = DriverOptions(tol, max_iter, progress, callback)
        self._execution_options: dict[str, Any] = {
            "rng": rng,
            "workers": workers,
            "checkpoint": checkpoint,
        }
        self.result: Any = None
        self._ranker: ListRanker | None = None
        self._fit_columns: list[Any] = []

    @raise_on_interrupt()
    def fit(
        self,
        table: Any,
        *,
        columns: Sequence[Any] | None = None,
        user_features: Any = None,
        item_features: Any = None,
    ) -> Self:
        """Fit the model to a table, and return the recommender.

        Parameters
        ----------
        table
            A pandas, Polars, Arrow or Dask frame of user, item and rating, or anything else that
            `matrix_completion` takes. For implicit feedback the third column is an optional count,
            and repeated pairs are summed.
        columns
            The names of those columns, if the rules in docs/files.md would select others.
            `fold_in`, `score` and `seen` use them too, for a frame that has them all.
        user_features, item_features
            A frame of ids, then numbers and categories; see `matrix_completion`.
        """
        if isinstance(table, np.ndarray) and table.shape[1:] in ((2,), (3,)):
            raise InputError(
                f"An array is read as a matrix of users × items, and one of shape {table.shape} "
                "looks like a list of pairs. Pass a data frame."
            )
        keywords = self._execution_options | {
            name: getattr(self._driver_options, name) for name in _DRIVER_KEYWORDS
        }
        if self._is_implicit:
            from altmin.recommend.implicit import fit_implicit

            features = user_features, item_features
            context = SolveContext({}, **keywords, allow_cluster=True)
            result: Any = fit_implicit(
                table, columns, features, self._fixed_settings, self.robust, context
            )
        elif is_frame(table) and len(get_column_names(table) if columns is None else columns) == 2:
            raise InputError("The table has no ratings. For pairs alone, use feedback='implicit'.")
        else:
            keywords |= self._fixed_settings
            keywords |= {"row_features": user_features, "col_features": item_features}
            result = matrix_completion(table, columns=columns, robust=self.robust, **keywords)
        self._set_model(result.model)
        self.result = result
        self._fit_columns = [] if columns is None else list(columns)
        if self.model.seen is None and as_dask_collection(table) is None:
            observed = tables.read_entries(table, columns, self._is_implicit)
            seen = tables.build_seen_pattern(observed, self._is_implicit, self.users, self.items)
            self._set_model(replace(self.model, seen=seen))
        return self

    @property
    def model(self) -> CompletionModel:
        """The fitted model, which `save` writes."""
        return self._fitted_ranker.model

    @property
    def users(self) -> Array:
        """The sorted user ids. `items` holds the sorted item ids."""
        return self.model.ids(0)

    @property
    def items(self) -> Array:
        return self.model.ids(1)

    @property
    def verdict(self) -> Verdict:
        return self.model.verdict

    @property
    def reason(self) -> str:
        return self.model.reason

    def knows(self, users: ArrayLike) -> Array:
        """Return whether each of `users` has entries in the model."""
        return self._fitted_ranker.has_entries(0, locate_ids(self.users, users))

    def predict(self, users: ArrayLike, items: ArrayLike, *, return_std: bool = False) -> Any:
        """Return the rating or score of each (user, item) pair.

        Parameters
        ----------
        users, items
            Ids, which broadcast.
        return_std
            Also return the standard deviations. `model.predict` returns further fields.
        """
        prediction = self.model.predict(users, items)
        return (prediction.value, prediction.std) if return_std else prediction.value

    def recommend(
        self, users: ArrayLike | None = None, n: int = 10, *, seen: Any = None
    ) -> Recommendations:
        """Return each user's top unseen items: ids and scores, each of shape (users, n).

        Parameters
        ----------
        users
            User ids; by default all in the model. A scalar id gives arrays of shape (n,). An
            unknown user gets the most popular items, scored by their fraction of users, and is
            False in the result's ``known``.
        n
            The list length. A list with too few items is padded with None and NaN.
        seen
            A table of additional (user, item) pairs to exclude. It is required for a model that was
            fitted on a cluster, or saved without its pairs.
        """
        requested_ids = self.users if users is None else _convert_ids(users)
        rows = locate_ids(self.users, requested_ids.reshape(-1))
        ranked = self._fitted_ranker.rank_items(
            rows, n, self._build_exclusions(requested_ids.reshape(-1), rows, seen)
        )
        return self._build_recommendations(
            ranked, self._fitted_ranker.has_entries(0, rows), requested_ids.shape
        )

    def similar_items(self, items: ArrayLike, n: int = 10) -> Recommendations:
        """Return the `n` items whose scores correlate most with each item's, with correlations."""
        requested_ids = _convert_ids(items)
        cols = locate_ids(self.items, requested_ids.reshape(-1))
        return self._build_recommendations(
            self._fitted_ranker.rank_similar_items(cols, n),
            self._fitted_ranker.has_entries(1, cols),
            requested_ids.shape,
        )

    def fold_in(self, table: Any, *, columns: Sequence[Any] | None = None) -> Self:
        """Add the users in `table` without refitting the items, and return the recommender.

        For an existing user, `table` must hold the complete history. Unknown items are ignored.
        """
        columns = self._match_fit_columns(table) if columns is None else columns
        self._set_model(
            fold_in_users(self.model, tables.read_entries(table, columns, self._is_implicit))
        )
        return self

    def score(
        self, table: Any, n: int = 10, *, columns: Sequence[Any] | None = None, seen: Any = None
    ) -> Evaluation:
        """Evaluate the fitted model on a table of held-out rows. `seen` is as for `recommend`."""
        columns = self._match_fit_columns(table) if columns is None else columns
        test = tables.read_entries(table, columns, self._is_implicit)
        users = tables.get_ids(test, 0)
        excluded = self._build_exclusions(users, locate_ids(self.users, users), seen)
        return evaluation.compute_evaluation(self._fitted_ranker, test, n, excluded)

    def evaluate(
        self,
        table: Any,
        n: int = 10,
        *,
        by: Any = None,
        share: float = 0.2,
        columns: Sequence[Any] | None = None,
        **features: Any,
    ) -> Evaluation:
        """Fit a copy to part of `table`, and evaluate it on the held-out rest.

        Parameters
        ----------
        table, columns, **features
            As for `fit`.
        n
            The list length.
        by
            A column of times. If given, the latest rows are held out, and otherwise random pairs.
        share
            The fraction to hold out.

        Returns
        -------
        Evaluation
            Ranking metrics and, for ratings, prediction errors, with their baselines.
        """
        check_list_length(n)
        rng = self._execution_options["rng"]
        clone = copy.copy(self)
        train, test = evaluation.split_table(table, columns, self._is_implicit, by, share, rng)
        clone._execution_options = self._execution_options | {"checkpoint": None}
        return clone.fit(train, **features).score(test, n)

    def save(self, path: str | os.PathLike[str], *, store_pairs: bool = True) -> None:
        """Write the model file atomically, with the observed pairs if `store_pairs`."""
        self.model.save(path, store_pairs=store_pairs)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, workers: int | None = None) -> Self:
        """Load a file that `save`, ``altmin recommend`` or ``altmin complete`` wrote."""
        model = CompletionModel.load(path)
        loaded = cls("implicit" if model.weighting else "explicit", workers=workers)
        loaded._set_model(model)
        return loaded

    def __repr__(self) -> str:
        if self._ranker is None:
            return f"<Recommender, {self.feedback}, not fitted>"
        return f"<Recommender, {self.feedback}, {self.model.frame.shape}, {self.verdict}>"

    @property
    def _is_implicit(self) -> bool:
        return self.feedback == "implicit"

    @property
    def _fitted_ranker(self) -> ListRanker:
        if self._ranker is None:
            raise InputError("The recommender is not fitted: call fit or load first.")
        return self._ranker

    def _match_fit_columns(self, table: Any, count: int = 3) -> list[Any] | None:
        """Return the first `count` names that `fit` received as `columns`, if `table` has them."""
        names = self._fit_columns[:count]
        if names and is_frame(table) and set(names) <= set(get_column_names(table)):
            return names
        return None

    def _set_model(self, model: CompletionModel) -> None:
        workers = self._execution_options["workers"]
        self._ranker = ListRanker(model, int(workers) if isinstance(workers, Integral) else None)

    def _build_exclusions(self, users: Array, rows: Array, seen: Any) -> SparsityPattern:
        """Return the seen items of `users`, whose model indices are `rows`, including `seen`."""
        stored = self.model.seen and self.model.seen.take_rows(rows)
        if seen is None and stored:
            return stored
        if seen is None and not len(users):
            return SparsityPattern.from_counts(rows, rows, 1)
        if seen is None:
            raise InputError(
                "The model does not contain the observed (user, item) pairs: it was saved without "
                "store_pairs=True (--store-pairs), or fitted on a cluster. Pass a table of the "
                "pairs, for the requested users at least, as seen= (--seen)."
            )
        observed = tables.read_seen_entries(seen, self._match_fit_columns(seen, 2))
        additional = tables.build_seen_pattern(observed, self._is_implicit, users, self.items)
        return additional if stored is None else stored.concatenate_rows(additional)

    def _build_recommendations(
        self, ranked: tuple[Array, Array], known: Array, shape: tuple[int, ...]
    ) -> Recommendations:
        items = self._fitted_ranker.lookup_item_ids(ranked[0])
        scores = ranked[1]
        output_shape = (*shape, scores.shape[1])
        return Recommendations(
            (items.reshape(output_shape), scores.reshape(output_shape)), known.reshape(shape)[()]
        )


def _convert_ids(ids: Any) -> Array:
    if isinstance(ids, Set):
        raise InputError("The ids must be in a list or an array: a set has no order.")
    return np.asarray(ids)
