"""The fitted model of a completion: predictions, new rows, and the model file."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from altmin.core.arrays import Array, iter_slices
from altmin.core.errors import InputError
from altmin.core.ids import locate_ids
from altmin.core.lowrank import LowRank, flatten_indices
from altmin.core.result import Verdict
from altmin.io.storage.archive import load_archive, save_archive
from altmin.sampling.confidence import ConfidenceWeighting
from altmin.sampling.entries import SparsityPattern
from altmin.sampling.validation import validate_entries
from altmin.solvers.completion.factor_analysis import FactorModel
from altmin.solvers.completion.posterior import compute_entry_variances, compute_trace_products
from altmin.solvers.completion.problem import CompletionScaling

FILE_KIND = "completion model"
FORMAT_VERSION = 1


class Prediction(NamedTuple):
    value: Array
    std: Array
    """The standard deviation of the true value."""
    observation_std: Array
    """The standard deviation of a new observation, which includes the noise."""
    known_row: Array
    """False if the row had no entries, so that its features or the prior determine `value`."""
    known_col: Array


@dataclass(frozen=True, eq=False, repr=False)
class CompletionModel:
    """A fitted matrix with its uncertainty.

    `factors`, `covariances` and `noise` are indexed by slot and are in internal units. `frame`
    converts them to the user's positions and units.
    """

    frame: CompletionScaling
    factors: LowRank
    covariances: tuple[Array, Array]
    noise: Array
    """The noise variance of each column."""
    bounds: Array
    """The lowest and highest prediction: the range of ordinal values, or infinite."""
    verdict: Verdict
    reason: str
    row_ids: Array | None
    col_ids: Array | None
    col_counts: Array
    """The number of entries in each column, by position."""
    seen: SparsityPattern | None
    """The observed positions. None if a cluster held them, or if the loaded file omits them."""
    weighting: ConfidenceWeighting | None = None
    """Only for implicit feedback, where the entries were counts and the matrix holds scores."""

    @cached_property
    def estimate(self) -> LowRank:
        return self.frame.to_user_units(self.factors, self.factors.dtype)

    def std(self, rows: ArrayLike, cols: ArrayLike, observation: bool = False) -> Array:
        """Return the standard deviation at these positions, with the noise if `observation`."""
        rows, cols, shape = flatten_indices(rows, cols)
        std, observation_std = self._compute_stds(
            self.frame.row_slots[rows], self.frame.col_slots[cols]
        )
        return (observation_std if observation else std).reshape(shape)[()]

    def predict(self, row_ids: ArrayLike, col_ids: ArrayLike) -> Prediction:
        """Predict the entries at pairs of ids, or of positions if the input had no ids.

        Parameters
        ----------
        row_ids, col_ids
            Arrays that broadcast against each other. An unknown id gets the prior's prediction.

        Returns
        -------
        Prediction
            Arrays of the broadcast shape. `value` is clipped to `bounds`.
        """
        rows = self._find_slots(0, row_ids)
        cols = self._find_slots(1, col_ids)
        if rows.ndim == cols.ndim == 1 and len({len(rows), len(cols)} - {1}) > 1:
            raise InputError(f"There are {len(rows)} row ids, but {len(cols)} column ids.")
        rows, cols, shape = flatten_indices(rows, cols)
        value = self.factors.at(rows, cols) * self.frame.scales[cols]
        if np.isfinite(self.bounds).all():
            value = value.clip(*self.bounds)
        is_known = rows < self.frame.solved_shape[0], cols < self.frame.solved_shape[1]
        fields = value.astype(self.factors.dtype), *self._compute_stds(rows, cols), *is_known
        return Prediction(*(field.reshape(shape)[()] for field in fields))

    def fold_in(self, observed: Any) -> LowRank:
        """Complete new rows from their observed entries, without a refit.

        Parameters
        ----------
        observed
            An array with NaN or a sparse array, with the columns of the fitted matrix.

        Returns
        -------
        LowRank
            The completed rows.
        """
        matrix = validate_entries(observed, allow_empty=True)[0]
        scaling = self.frame
        if matrix.shape[1] != scaling.shape[1]:
            raise InputError(f"Expected {scaling.shape[1]} columns, not {matrix.shape[1]}.")
        left = np.vstack([mean for mean, _ in self.iter_row_posteriors(matrix)])
        right = (self.factors.right * scaling.scales[:, None])[scaling.col_slots]
        return LowRank(left, right).astype(np.result_type(self.factors.dtype, matrix.dtype))

    def iter_row_posteriors(self, matrix: sp.csr_array) -> Iterator[tuple[Array, Array]]:
        """Yield the left factor and its full or diagonal covariances for batches of new rows."""
        right = self.factors.right
        slots = self.frame.col_slots[matrix.indices]
        values = matrix.data / self.frame.scales[slots]
        scaled = sp.csr_array((values, slots, matrix.indptr), (matrix.shape[0], len(right)))
        if self.weighting:
            solution = self.weighting.fold_in_rows(scaled, right, self.frame.solved_shape[1])
            yield solution.mean, solution.variance * self.noise[0]
            return
        prior, row_model = self._row_models
        loadings = prior.loadings
        for batch in iter_slices(matrix.shape[0], (1 << 22) // self.factors.rank**2):
            latents, covariances = row_model.infer_latents(scaled[batch])
            yield prior.mean + latents @ loadings.T, loadings @ covariances @ loadings.conj().T

    @cached_property
    def _row_models(self) -> tuple[FactorModel, FactorModel]:
        """The models of a new row of the left factor, and of a new row of the matrix.

        The uncertainty of the right factor counts as noise. The floor keeps exact fits invertible.
        """
        left = self.factors.left[: self.frame.solved_shape[0]]
        right = self.factors.right
        moment = left.T @ left.conj() / len(left)
        noise_variance = self.noise + compute_trace_products(self.covariances[1], moment) + 1e-12
        prior = FactorModel.from_factors(
            left, self.covariances[0][: len(left)], np.eye(len(moment)), noise_variance[:0]
        )
        return prior, FactorModel(right @ prior.mean, right @ prior.loadings, noise_variance)

    def save(self, path: str | os.PathLike[str], *, store_pairs: bool = False) -> None:
        """Write one npz file, atomically. docs/files.md describes it.

        With `store_pairs`, the file also lists the observed (row, column) pairs, if the model has
        them. `Recommender.load` uses them to exclude the items that a user has seen.
        """
        optional = {"row_ids": self.row_ids, "col_ids": self.col_ids}
        if weighting := self.weighting:
            optional["weighting"] = np.array(
                [weighting.unit, weighting.cap, weighting.confidence, weighting.ridge]
            )
        if store_pairs and self.seen:
            optional |= {"seen_starts": self.seen.indptr, "seen_cols": self.seen.cols}
        arrays: dict[str, Any] = {
            "row_slots": self.frame.row_slots,
            "col_slots": self.frame.col_slots,
            "scales": self.frame.scales,
            "solved_shape": self.frame.solved_shape,
            "left": self.factors.left,
            "right": self.factors.right,
            "left_covariance": self.covariances[0],
            "right_covariance": self.covariances[1],
            "noise": self.noise,
            "bounds": self.bounds,
            "verdict": str(self.verdict),
            "reason": self.reason,
            "col_counts": self.col_counts,
            **{name: array for name, array in optional.items() if array is not None},
        }
        save_archive(path, FILE_KIND, FORMAT_VERSION, arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` or ``altmin complete`` wrote."""
        _, saved = load_archive(path, FILE_KIND, FORMAT_VERSION)
        try:
            model = cls(
                CompletionScaling(
                    saved["row_slots"], saved["col_slots"], saved["scales"], saved["solved_shape"]
                ),
                LowRank(saved["left"], saved["right"]),
                (saved["left_covariance"], saved["right_covariance"]),
                saved["noise"],
                saved["bounds"],
                Verdict(str(saved["verdict"])),
                str(saved["reason"]),
                saved.get("row_ids"),
                saved.get("col_ids"),
                saved["col_counts"],
                SparsityPattern(saved["seen_starts"], saved["seen_cols"])
                if "seen_cols" in saved
                else None,
                _parse_weighting(saved["weighting"]) if "weighting" in saved else None,
            )
            model._validate_arrays()
        except (LookupError, ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error} is missing or wrong.") from None
        return model

    def _validate_arrays(self) -> None:
        """Raise ValueError if the arrays of a loaded file are inconsistent."""
        scaling = self.frame
        rank = self.factors.rank
        is_valid = scaling.scales.shape == self.noise.shape == (self.factors.shape[1],)
        is_valid &= self.bounds.shape == scaling.solved_shape.shape == (2,)
        is_valid &= self.col_counts.shape == scaling.col_slots.shape
        is_valid &= self.seen is None or self.seen.is_valid_for_shape(scaling.shape)
        for axis, ids in enumerate((self.row_ids, self.col_ids)):
            size = self.factors.shape[axis]
            slots = scaling.slots[axis]
            is_valid &= slots.dtype.kind == "i" and slots.ndim == 1
            is_valid &= 0 <= slots.min() <= slots.max() < size
            is_valid &= self.covariances[axis].shape in ((size, rank), (size, rank, rank))
            is_valid &= ids is None or ids.shape == slots.shape
        if not is_valid:
            raise ValueError("the shape of an array")
        arrays = self.factors.left, self.factors.right, *self.covariances, self.noise, self.bounds
        if any(array.dtype.kind not in "iufc" for array in (*arrays, *vars(scaling).values())):
            raise ValueError("the type of an array")

    def ids(self, side: int) -> Array:
        """Return the row (`side` 0) or column ids, or the positions if the input had no ids."""
        ids = (self.row_ids, self.col_ids)[side]
        return np.arange(self.frame.shape[side]) if ids is None else ids

    def _find_slots(self, axis: int, ids: ArrayLike) -> Array:
        positions = locate_ids(self.ids(axis), ids)
        unknown_slot = self.factors.shape[axis] - 1
        return np.where(positions < 0, unknown_slot, self.frame.slots[axis][positions])

    def _compute_stds(self, row_slots: Array, col_slots: Array) -> tuple[Array, Array]:
        """Return the standard deviations in user units, without and with the noise."""
        variances = compute_entry_variances(self.factors, self.covariances, row_slots, col_slots)
        scales = self.frame.scales[col_slots]
        return np.sqrt(variances) * scales, np.sqrt(variances + self.noise[col_slots]) * scales


def _parse_weighting(values: Array) -> ConfidenceWeighting:
    unit, cap, confidence, ridge = map(float, values)
    return ConfidenceWeighting(unit=unit, cap=cap, confidence=confidence, ridge=ridge)
