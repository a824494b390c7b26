"""From the user's input to the problem that is solved: loading, scaling and side features.

The solved matrix has unit scale and no empty row or column.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from altmin.backends.cluster import ClusterExecutor, RemoteValue
from altmin.backends.devices import find_remote_device, wrap_device_array
from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, abs_squared
from altmin.core.driver import CallCounter
from altmin.core.errors import InputError
from altmin.core.ids import encode_ids, locate_ids
from altmin.core.lowrank import LowRank
from altmin.sampling.compressed_rows import compute_moments, divide_by_scales, drop_empty_rows
from altmin.sampling.distributed_rows import DistributedRows
from altmin.sampling.entries import SampledMatrix
from altmin.sampling.partitions import PartitionedMatrix
from altmin.sampling.validation import as_dask_collection, validate_entries
from altmin.solvers.completion.outlier_screening import find_extreme_values
from altmin.solvers.completion.posterior import DesignMatrix

# Up to this many entries, a cluster is slower than this process, and the per-entry messages of
# belief propagation are affordable.
MAX_SMALL_ENTRIES = 300_000
# The standard deviation of a sparse feature counts as at least this fraction of the RMS of its
# nonzero values, so that scaling does not give a rare category more weight than a common one.
MIN_RELATIVE_STD = 0.3


def load_entries(
    observed: Any, columns: Sequence[Any] | None, pool: ThreadExecutor, rng: np.random.Generator
) -> tuple[SampledMatrix, list[Array | None]]:
    """Return the validated entries of `observed`, and the row and column ids or None.

    If `pool` is a cluster, its workers hold a matrix with over `MAX_SMALL_ENTRIES` entries.
    """
    collection = as_dask_collection(observed)
    call_counter = CallCounter()
    if collection is not None and isinstance(pool, ClusterExecutor):
        partitioned = PartitionedMatrix.load(collection, columns, pool)
        by_axis = [
            DistributedRows.from_blocks(
                pool, counts, partial(partitioned.build_csr_blocks, axis), call_counter
            )
            for axis, counts in enumerate(partitioned.counts)
        ]
        entries = SampledMatrix(by_axis, pool, rng)
        if len(entries) <= MAX_SMALL_ENTRIES:
            entries = entries.gather()
        return entries, list(partitioned.ids)
    matrix, *ids = validate_entries(
        wrap_device_array(observed) if collection is None else collection.compute(), columns
    )
    entries = SampledMatrix.from_csr(matrix, pool, rng, find_remote_device(observed))
    if isinstance(pool, ClusterExecutor) and len(entries) > MAX_SMALL_ENTRIES:
        entries = entries.with_axes(
            DistributedRows.from_blocks(
                pool, rows.counts, partial(_send_blocks, pool, rows.matrix), call_counter
            )
            for rows in entries.by_axis
        )
    return entries, ids


def _send_blocks(
    cluster: ClusterExecutor, matrix: sp.csr_array, blocks: list[slice]
) -> list[RemoteValue]:
    return [cluster.persist_block(matrix[block]) for block in blocks]


@dataclass(frozen=True, eq=False)
class CompletionScaling:
    """The map between the user's matrix and the solved matrix.

    A position is an index into the user's matrix. A slot, as in the model file, is an index into a
    factor. Slots below `solved_shape` belong to rows or columns with entries. Those without entries
    follow, and the last slot is shared by all that have neither entries nor features.
    """

    row_slots: Array
    col_slots: Array
    scales: Array
    """For each column slot, the factor from internal to user units."""
    solved_shape: Array

    @property
    def slots(self) -> tuple[Array, Array]:
        return self.row_slots, self.col_slots

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_slots), len(self.col_slots)

    def select_solved_rows(self, axis: int, by_position: Any) -> Any:
        """Return the rows of `by_position` for the solved slots of `axis`, or None for None."""
        if by_position is None:
            return None
        return by_position[np.argsort(self.slots[axis], kind="stable")[: self.solved_shape[axis]]]

    def to_positions(self, rows: Array, cols: Array) -> tuple[Array, Array]:
        """Convert indices into the solved matrix to positions."""
        row_positions, col_positions = (np.argsort(slots, kind="stable") for slots in self.slots)
        return row_positions[rows], col_positions[cols]

    def extend_axis(self, axis: int, positions: Array, size: int) -> Self:
        """Extend `axis` to `size`. The existing rows move to `positions`; the new are empty."""
        slots = np.full(size, self.solved_shape[axis], np.int32)
        slots[positions] = self.slots[axis]
        return replace(self, col_slots=slots) if axis else replace(self, row_slots=slots)

    def assign_empty_slots(self, axis: int) -> Self:
        """Give each position of `axis` that has no entries a separate slot."""
        slots = self.slots[axis].copy()
        is_empty = slots >= self.solved_shape[axis]
        slots[is_empty] = self.solved_shape[axis] + np.arange(is_empty.sum())
        if not axis:
            return replace(self, row_slots=slots)
        scales = np.pad(self.scales, (0, is_empty.sum()), "edge")
        return replace(self, col_slots=slots, scales=scales)

    def to_user_units(self, by_slot: LowRank, dtype: DTypeLike) -> LowRank:
        """Convert factors that are indexed by slot to the user's positions and units."""
        left = by_slot.left.astype(dtype, copy=False)
        right = (by_slot.right * self.scales[:, None]).astype(dtype)
        return LowRank(left[self.row_slots], right[self.col_slots])

    def expand_estimate(self, solved: LowRank, dtype: DTypeLike) -> LowRank:
        """Convert an iterate to user units, with the mean factor row for each empty position."""
        left, right = (
            np.vstack([factor, factor.mean(0)]) for factor in (solved.left, solved.right)
        )
        return self.to_user_units(LowRank(left, right), dtype)

    def to_internal_units(self, start: LowRank, entries: SampledMatrix) -> LowRank:
        """Convert the user's `start` to a start for the scaled `entries`."""
        left = self.select_solved_rows(0, start.left)
        right = self.select_solved_rows(1, start.right) / self.scales[:-1, None]
        return LowRank(left, right).astype(np.result_type(entries.dtype, float))


def compact_entries(
    raw: SampledMatrix, scale: float = 1.0
) -> tuple[CompletionScaling, SampledMatrix]:
    """Return the scaling, and `raw` divided by `scale` and without empty rows and columns."""
    masks = [rows.counts > 0 for rows in raw.by_axis]
    slots = [np.where(mask, np.cumsum(mask) - 1, mask.sum()).astype(np.int32) for mask in masks]
    shape = [int(mask.sum()) for mask in masks]
    entries = raw.with_axes(
        rows.transform_blocks(drop_empty_rows, (), slots[1 - axis], shape[1 - axis], scale)
        for axis, rows in enumerate(raw.by_axis)
    )
    scaling = CompletionScaling(slots[0], slots[1], np.full(shape[1] + 1, scale), np.array(shape))
    return scaling, entries


def normalize_entries(
    raw: SampledMatrix, noise: str, robust: bool = False
) -> tuple[CompletionScaling, SampledMatrix, bool]:
    """Return the scaling, the entries to solve, and whether scale and noise are per column.

    With `robust`, extreme values are excluded from the estimates of the scales.
    """
    inliers = _drop_extreme_values(raw, per_column=False) if robust else raw
    scaling, entries = compact_entries(raw, inliers.norm / len(inliers) ** 0.5 or 1.0)
    row_count, col_count = entries.shape
    col_scales = np.ones(col_count)
    per_column = noise == "per_column"
    if per_column or (noise == "auto" and len(raw) >= 0.1 * row_count * col_count):
        col_rms, col_stds = _compute_column_scales(
            _drop_extreme_values(entries, per_column=True) if robust else entries
        )
        per_column = per_column or _is_table(entries, col_rms)
        if per_column:
            col_scales = col_stds
            scales = np.ones(row_count), col_scales
            entries = entries.with_axes(
                rows.transform_blocks(divide_by_scales, [scales[axis]], scales[1 - axis])
                for axis, rows in enumerate(entries.by_axis)
            )
    # The slot of unknown columns gets the geometric mean.
    slot_scales = np.r_[col_scales, np.exp(np.log(col_scales).mean())]
    return replace(scaling, scales=scaling.scales * slot_scales), entries, per_column


def _drop_extreme_values(entries: SampledMatrix, per_column: bool) -> SampledMatrix:
    return entries.drop_entries(*find_extreme_values(entries, per_column).tocoo().coords)


def _compute_column_scales(entries: SampledMatrix) -> tuple[Array, Array]:
    """Return each column's RMS and standard deviation, with positive substitutes for zeros."""
    means, variances = entries.cols.map_blocks(compute_moments, ())
    rms = np.sqrt(variances + abs_squared(means))
    rms[rms == 0] = rms[rms > 0].min(initial=1)
    return rms, np.where(variances > 1e-14 * rms**2, np.sqrt(variances), rms)


def _is_table(entries: SampledMatrix, col_rms: Array) -> bool:
    """Return whether a dense matrix has long columns, or columns of very different magnitudes."""
    row_count, col_count = entries.shape
    low, high = np.quantile(col_rms, [0.1, 0.9])
    return bool(
        np.median(entries.cols.counts) >= 50 or row_count >= 3 * col_count or high > 30 * low
    )


def attach_features(
    scaling: CompletionScaling, ids: list[Array | None], features: tuple[Any, Any]
) -> tuple[CompletionScaling, list[Array | None], list[DesignMatrix | None]]:
    """Match `features`, the user's `row_features` and `col_features`, to positions.

    Return `scaling` and `ids`, extended by the ids that occur only in `features`, and a
    standardised design matrix or None for each axis.
    """
    ids = list(ids)
    designs: list[DesignMatrix | None] = [None, None]
    for axis, name in enumerate(("row_features", "col_features")):
        if features[axis] is None:
            continue
        entry_ids = ids[axis]
        size = scaling.shape[axis]
        feature_ids, values = _validate_features(features[axis], name, entry_ids is not None)
        feature_positions = np.arange(size)
        if feature_ids is None:
            if values.shape[0] != size:
                raise InputError(f"{name} has {values.shape[0]:,} rows, but {size:,} are needed.")
        elif entry_ids is None:
            merged_ids, _, feature_positions = _merge_ids(np.arange(size), feature_ids, name)
            if len(merged_ids) > size:
                raise InputError(f"{name} has ids that are not positions from 0 to {size - 1}.")
        else:
            merged_ids, positions, feature_positions = _merge_ids(entry_ids, feature_ids, name)
            scaling = scaling.extend_axis(axis, positions, len(merged_ids))
            ids[axis] = merged_ids
        designs[axis] = _standardize_features(values, feature_positions, scaling.shape[axis])
    return scaling, ids, designs


def _validate_features(
    features: Any, name: str, has_ids: bool
) -> tuple[Array | None, DesignMatrix]:
    """Return the ids of `features` or None, and its values as a real matrix."""
    ids = None
    if isinstance(features, tuple) and len(features) == 2:
        ids, features = np.asarray(features[0]), features[1]
    if hasattr(features, "columns"):
        ids, features = _encode_feature_frame(features, ids, has_ids)
    try:
        values = (
            sp.csr_array(features, dtype=float) if sp.issparse(features) else np.asarray(features)
        )
        if values.dtype.kind == "c":
            raise TypeError("the values are complex")
        values = values.astype(float).reshape(values.shape[0], -1)
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"{name} must be a matrix of real numbers: {error}.") from None
    if np.isinf(values.data if sp.issparse(values) else values).any():
        raise InputError(f"{name} has an infinite value. Use NaN for a missing value.")
    if ids is not None and ids.shape != values.shape[:1]:
        raise InputError(f"{name} has {ids.size:,} ids for {values.shape[0]:,} rows.")
    return ids, values


def _encode_feature_frame(
    frame: Any, ids: Array | None, has_ids: bool
) -> tuple[Array | None, DesignMatrix]:
    """Return the ids and the values of `frame`, whose first column holds ids if `has_ids`.

    Text is one-hot encoded, and ``A|B`` is two categories. A category that occurs once is dropped.
    """
    import narwhals as nw

    columns = list(nw.from_native(frame, eager_only=True).iter_columns())
    if has_ids and ids is None:
        ids = columns.pop(0).to_numpy()
    blocks = []
    for column in columns:
        if column.dtype.is_numeric() or column.dtype == nw.Boolean:
            blocks.append(sp.csr_array(column.cast(nw.Float64).to_numpy()[:, None]))
            continue
        cells = zip(column.to_list(), column.is_null().to_list(), strict=True)
        labels_by_row = [() if is_null else set(str(cell).split("|")) for cell, is_null in cells]
        all_labels = np.array([label for labels in labels_by_row for label in labels], object)
        categories, codes = encode_ids(all_labels, column.name)
        indptr = np.cumsum([0, *map(len, labels_by_row)])
        shape = len(labels_by_row), len(categories)
        indicators = sp.csr_array((np.ones(len(codes)), codes, indptr), shape)
        blocks.append(indicators[:, np.bincount(codes) > 1])
    return ids, sp.hstack(blocks) if blocks else np.zeros((len(frame), 0))


def _merge_ids(entry_ids: Array, feature_ids: Array, name: str) -> tuple[Array, Array, Array]:
    """Return the sorted union of the ids, and the positions in it of each argument."""
    unique_ids, codes = encode_ids(feature_ids, name)
    if len(unique_ids) < len(feature_ids):
        raise InputError(f"{name} has the id {unique_ids[np.bincount(codes).argmax()]} twice.")
    new_ids = unique_ids[locate_ids(entry_ids, unique_ids) < 0]
    if len(new_ids) == len(unique_ids):
        raise InputError(f"No id in {name} is among those of the entries, such as {entry_ids[0]}.")
    merged_ids = np.sort(np.concatenate([entry_ids, new_ids])) if len(new_ids) else entry_ids
    return merged_ids, locate_ids(merged_ids, entry_ids), locate_ids(merged_ids, unique_ids)[codes]


def _standardize_features(values: DesignMatrix, positions: Array, size: int) -> DesignMatrix | None:
    """Return a design matrix of `size` rows with `values` at `positions`, or None if none varies.

    Dense features are centred and scaled, and sparse ones only scaled. Missing values become zero.
    """
    columns = sp.csc_array(values)
    columns.eliminate_zeros()
    is_dense = np.diff(columns.indptr) > columns.shape[0] / 2

    dense = np.ma.masked_invalid(columns[:, is_dense].toarray())
    stds = dense.std(0).filled(0)
    is_varying = stds > 1e-12 * np.ma.filled(abs(dense).max(0), 0)
    standardized = ((dense - dense.mean(0))[:, is_varying] / stds[is_varying]).filled(0)

    sparse = columns[:, ~is_dense]
    sparse.data[np.isnan(sparse.data)] = 0
    square_sums = sparse.power(2).sum(0)
    counts = np.maximum(np.diff(sparse.indptr), 1)
    variances = np.maximum(
        square_sums / len(positions) - sparse.mean(0) ** 2,
        MIN_RELATIVE_STD**2 * square_sums / counts,
    )
    sparse = sparse[:, square_sums > 0] / np.sqrt(variances[square_sums > 0])

    stacked = sp.hstack([sp.coo_array(standardized), sparse], "coo")
    shape = size, stacked.shape[1]
    design = sp.csr_array((stacked.data, (positions[stacked.row], stacked.col)), shape)
    if not design.shape[1]:
        return None
    return design.toarray() if design.nnz > 0.1 * size * design.shape[1] else design
