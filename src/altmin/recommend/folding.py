"""Add users to a fitted model, with the item factors fixed."""

from dataclasses import replace

import numpy as np

from altmin.core.errors import InputError
from altmin.core.ids import locate_ids
from altmin.core.lowrank import LowRank
from altmin.recommend import tables
from altmin.sampling.entries import SparsityPattern
from altmin.sampling.validation import CoordinateEntries
from altmin.solvers.completion.model import CompletionModel


def fold_in_users(model: CompletionModel, observed: CoordinateEntries) -> CompletionModel:
    """Return `model` with the users of `observed`. Existing ones are refitted and keep `seen`."""
    scaling = model.frame
    old_ids = model.ids(0)
    cols = locate_ids(model.ids(1), tables.get_ids(observed, 1))[observed.cols]
    if observed.row_ids is None:
        if model.row_ids is not None or observed.shape[1] != scaling.shape[1]:
            raise InputError(
                "A matrix of new users needs a model that was fitted to a matrix with as many "
                "columns. Pass a data frame of ids instead."
            )
        observed = replace(observed, row_ids=len(old_ids) + np.arange(observed.shape[0]))
    users = np.asarray(observed.row_ids)
    remapped = replace(
        observed, cols=cols, shape=(len(users), scaling.shape[1]), col_ids=model.ids(1)
    )
    matrix = tables.build_matrix(
        tables.select_entries(remapped, cols >= 0), model.weighting is not None
    )
    if not matrix.nnz:
        raise InputError("None of the table's items is known to the model: fit it again.")
    new_ids = users[locate_ids(old_ids, users) < 0]
    ids = np.sort(np.concatenate([old_ids, new_ids])) if len(new_ids) else old_ids
    old_indices = locate_ids(old_ids, ids)
    user_indices = locate_ids(ids, users)
    active = np.flatnonzero(np.diff(matrix.indptr))

    # Users without earlier entries get new factor rows, inserted after the fitted ones.
    count = scaling.solved_shape[0]
    default_row = model.factors.shape[0] - 1
    row_slots = np.where(old_indices < 0, default_row, scaling.row_slots[old_indices]).astype(
        np.int32
    )
    added = user_indices[active][row_slots[user_indices[active]] >= count]
    row_slots[row_slots >= count] += len(added)
    row_slots[added] = count + np.arange(len(added))
    left, covariance = (
        np.insert(values, np.full(len(added), count), 0, axis=0)
        for values in (model.factors.left, model.covariances[0])
    )
    means, covariances = map(
        np.concatenate, zip(*model.iter_row_posteriors(matrix[active]), strict=True)
    )
    left[row_slots[user_indices[active]]] = means
    covariance[row_slots[user_indices[active]]] = (
        covariances if covariances.ndim == covariance.ndim else covariances.diagonal(0, 1, 2).real
    )
    new_pattern = SparsityPattern.from_counts(
        np.diff(matrix.indptr), matrix.indices, scaling.shape[1]
    )
    return replace(
        model,
        frame=replace(
            scaling, row_slots=row_slots, solved_shape=scaling.solved_shape + np.r_[len(added), 0]
        ),
        factors=LowRank(left, model.factors.right),
        covariances=(covariance, model.covariances[1]),
        row_ids=None if model.row_ids is None and np.array_equal(ids, range(len(ids))) else ids,
        seen=model.seen
        and model.seen.take_rows(old_indices).concatenate_rows(
            new_pattern.take_rows(locate_ids(users, ids))
        ),
    )
