"""Selection of held-out data, and the test of predictions against a baseline."""

import numpy as np

from altmin.core.arrays import Array, iter_slices


def compute_holdout_size(
    count: int, *, divisor: int, target_size: int, max_size: int, min_divisor: int = 5
) -> int:
    """Compute how many of `count` items to hold out.

    Parameters
    ----------
    count
        The number of items that could be held out.
    divisor
        A large problem holds out ``count // divisor`` items.
    target_size, min_divisor
        A small problem holds out `target_size` items, but at most ``count // min_divisor``.
    max_size
        The upper limit in either case.

    Returns
    -------
    int
        The size of the hold-out set, which may be zero.
    """
    return min(max(count // divisor, min(count // min_divisor, target_size)), max_size)


def select_random(candidates: int | Array, size: int, rng: np.random.Generator) -> Array:
    """Select items uniformly at random, without replacement.

    Parameters
    ----------
    candidates
        The indices to select from, or their number if all are eligible.
    size
        The number to select.
    rng
        The source of randomness.

    Returns
    -------
    ndarray
        The selected indices, in random order.
    """
    return rng.choice(candidates, size, replace=False)


def select_stratified(keys: Array, stride: int, rng: np.random.Generator) -> Array:
    """Select one item in every `stride`, evenly over the range of `keys`.

    Parameters
    ----------
    keys
        The value by which each item is stratified. Ties are broken at random.
    stride
        The number of items for each one selected.
    rng
        The source of randomness.

    Returns
    -------
    ndarray
        The selected indices, in increasing order of their keys.
    """
    order = np.lexsort((rng.random(len(keys)), keys))
    return order[stride // 2 :: stride]


def select_evenly_spaced(count: int, size: int, *, offset: float) -> Array:
    """Select one item from each of `size` equal intervals of ``range(count)``.

    Parameters
    ----------
    count
        The number of items.
    size
        The number to select.
    offset
        The position of the selected item within its interval, from 0 to below 1.

    Returns
    -------
    ndarray
        The selected indices, in increasing order.
    """
    return ((np.arange(size) + offset) * count / max(size, 1)).astype(int)


def select_within_groups(groups: Array, fraction: float, rng: np.random.Generator) -> Array:
    """Select each item with probability `fraction`, but never the whole of a group.

    Parameters
    ----------
    groups
        The group index of each item.
    fraction
        The probability of selection.
    rng
        The source of randomness.

    Returns
    -------
    ndarray
        A mask of the selected items. A group that would lose every item loses none.
    """
    is_selected = rng.random(len(groups)) < fraction
    keeps_an_item = np.bincount(groups, is_selected) < np.bincount(groups)
    return is_selected & keeps_an_item[groups]


def split_folds(count: int, fold_size: int, rng: np.random.Generator) -> list[Array]:
    """Split ``range(count)`` at random for cross-validation.

    Parameters
    ----------
    count
        The number of items.
    fold_size
        The size of each fold but the last, which may be smaller.
    rng
        The source of randomness.

    Returns
    -------
    list of ndarray
        The indices in each fold.
    """
    order = rng.permutation(count)
    return [order[fold] for fold in iter_slices(count, fold_size)]


def beats_baseline(
    losses: Array,
    baseline_losses: Array,
    *,
    counts: Array | None = None,
    standard_errors: float = 2.0,
    min_gain: float = 0.002,
    decisive_gain: float | None = 0.75,
    ddof: int = 1,
) -> bool:
    """Test whether a model's held-out losses are lower than a baseline's: a paired z-test.

    Parameters
    ----------
    losses, baseline_losses
        The loss on each held-out item. Negate scores for which higher is better.
    counts
        The number of items that each loss represents, by default 1. It may be fractional.
    standard_errors
        The mean reduction in loss must exceed this many standard errors.
    min_gain
        It must also exceed this fraction of the baseline's mean loss.
    decisive_gain
        A reduction above this fraction passes whatever its standard error, which heavy-tailed
        losses inflate. The default halves a root-mean-square error. None disables the rule.
    ddof
        The correction to the degrees of freedom of the standard deviation.

    Returns
    -------
    bool
        Whether the model is better. False for fewer than two items.
    """
    gains = baseline_losses - losses
    item_count = len(gains) if counts is None else counts.sum()
    if item_count < 2:
        return False
    mean_gain = np.average(gains, weights=counts)
    baseline_loss = abs(np.average(baseline_losses, weights=counts))
    if decisive_gain is not None and mean_gain > decisive_gain * baseline_loss:
        return True
    standard_error = (
        np.average((gains - mean_gain) ** 2, weights=counts) / (item_count - ddof)
    ) ** 0.5
    return bool(mean_gain > max(standard_errors * standard_error, min_gain * baseline_loss))
