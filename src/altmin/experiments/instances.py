"""Generators of random problem instances, from a measurement count and the problem's sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from altmin import synthetic
from altmin.core.arrays import Array, Seed, compute_rms, draw_gaussian
from altmin.core.errors import InputError
from altmin.core.validation import check_rank
from altmin.operators import RankOne
from altmin.synthetic.matrices import add_noise

Shape = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Instance:
    """A solver's arguments, and the ground truth that it should recover."""

    arguments: tuple[Any, ...]
    truth: Any
    keywords: Mapping[str, Any] = field(default_factory=dict)
    """Keywords that the solver always receives."""
    structure: Mapping[str, Any] = field(default_factory=dict)
    """The true rank or sparsity, as keywords that the solver receives with ``known=True``."""


def count_parameters(shape: Shape, rank: int) -> int:
    """Return the degrees of freedom of a matrix of this `shape` and `rank`."""
    check_rank(rank, shape)
    return rank * (sum(shape) - rank)


def make_completion(
    measurements: int,
    *,
    shape: Shape,
    rank: int,
    noise: float = 0.0,
    condition: float = 1.0,
    coherence: float | None = None,
    min_count: int = 0,
    dtype: DTypeLike = float,
    rng: Seed = 0,
) -> Instance:
    """Entries drawn uniformly, with at least `min_count` in every row and column."""
    _check_entries(measurements, shape)
    observed, truth = synthetic.completion(
        shape,
        rank,
        oversampling=measurements / count_parameters(shape, rank),
        condition=condition,
        coherence=coherence,
        noise=noise,
        min_count=min_count,
        dtype=dtype,
        rng=rng,
    )
    return Instance((observed,), truth, structure={"rank": rank})


def make_compressive(
    phaseless: bool,
    measurements: int,
    *,
    shape: Shape,
    rank: int,
    noise: float = 0.0,
    condition: float = 1.0,
    dtype: DTypeLike = float,
    rng: Seed = 0,
) -> Instance:
    """Gaussian measurements of each row."""
    options: dict[str, Any] = {"noise": noise, "condition": condition, "dtype": dtype, "rng": rng}
    A, y, truth = synthetic.compressive(shape, rank, measurements, phaseless=phaseless, **options)
    return Instance((A, y), truth, structure={"rank": rank})


def make_sensing(
    rank_one: bool,
    measurements: int,
    *,
    shape: Shape,
    rank: int,
    noise: float = 0.0,
    condition: float = 1.0,
    dtype: DTypeLike = float,
    rng: Seed = 0,
) -> Instance:
    """Inner products with Gaussian matrices, or with outer products of Gaussian vectors."""
    options: dict[str, Any] = {"noise": noise, "condition": condition, "dtype": dtype, "rng": rng}
    options["oversampling"] = measurements / count_parameters(shape, rank)
    if rank_one:
        left, right, y, truth = synthetic.rank_one_sensing(shape, rank, **options)
        return Instance((RankOne(left, right), y), truth, structure={"rank": rank})
    A, y, truth = synthetic.sensing(shape, rank, **options)
    return Instance((A, y), truth, structure={"rank": rank})


def make_regression(
    measurements: int,
    *,
    shape: Shape,
    rank: int,
    noise: float = 0.0,
    condition: float = 1.0,
    missing: float = 0.0,
    dtype: DTypeLike = float,
    rng: Seed = 0,
) -> Instance:
    """Gaussian features. `shape` is features by outputs."""
    options: dict[str, Any] = {"noise": noise, "condition": condition, "dtype": dtype, "rng": rng}
    X, Y, truth = synthetic.regression(measurements, shape, rank, missing=missing, **options)
    return Instance((X, Y), truth, structure={"rank": rank})


def make_phase_retrieval(
    measurements: int,
    *,
    size: int,
    sparsity: int | None = None,
    noise: float = 0.0,
    dtype: DTypeLike = float,
    rng: Seed = 0,
) -> Instance:
    """Magnitudes of Gaussian measurements of a Gaussian signal, dense or sparse."""
    options: dict[str, Any] = {"noise": noise, "dtype": dtype, "rng": rng}
    A, y, truth = synthetic.magnitudes(size, measurements, sparsity, **options)
    if not sparsity:
        return Instance((A, y), truth)
    return Instance((A, y), truth, {"sparsity": "auto"}, {"sparsity": sparsity})


def make_sparse_recovery(
    measurements: int,
    *,
    size: int,
    sparsity: int,
    noise: float = 0.0,
    signs: bool = False,
    dtype: DTypeLike = float,
    rng: Seed = 0,
) -> Instance:
    """Gaussian measurements. The non-zeros are Gaussian, or of unit magnitude with `signs`."""
    rng = np.random.default_rng(rng)
    A, _, truth = synthetic.magnitudes(size, measurements, sparsity, dtype=dtype, rng=rng)
    truth = np.sign(truth) if signs else truth
    return Instance((A, add_noise(A @ truth, noise, rng)), truth, structure={"sparsity": sparsity})


def make_error_correction(
    measurements: int,
    *,
    size: int,
    outliers: float = 0.1,
    noise: float = 0.0,
    dtype: DTypeLike = float,
    rng: Seed = 0,
) -> Instance:
    """Gaussian measurements of a dense signal, of which the fraction `outliers` is corrupted."""
    rng = np.random.default_rng(rng)
    A, _, truth = synthetic.magnitudes(size, measurements, dtype=dtype, rng=rng)
    return Instance((A, _add_outliers(add_noise(A @ truth, noise, rng), outliers, rng)), truth)


def make_pca(
    measurements: int,
    *,
    size: int,
    rank: int,
    noise: float = 0.0,
    condition: float = 1.0,
    dtype: DTypeLike = float,
    rng: Seed = 0,
) -> Instance:
    """Samples of `size` features from a subspace, with noise in every direction."""
    rng = np.random.default_rng(rng)
    options: dict[str, Any] = {"condition": condition, "dtype": dtype, "rng": rng}
    truth = synthetic.low_rank((measurements, size), rank, **options)
    X = add_noise(truth.to_dense(), noise, rng)
    return Instance((X,), truth, {"center": False}, {"rank": rank})


def make_robust_pca(
    measurements: int | None = None,
    *,
    shape: Shape,
    rank: int,
    outliers: float = 0.0,
    noise: float = 0.0,
    condition: float = 1.0,
    coherence: float | None = None,
    dtype: DTypeLike = float,
    rng: Seed = 0,
) -> Instance:
    """A matrix with `measurements` observed entries; the fraction `outliers` is corrupted."""
    rng = np.random.default_rng(rng)
    options: dict[str, Any] = {"condition": condition, "coherence": coherence, "dtype": dtype}
    truth = synthetic.low_rank(shape, rank, rng=rng, **options)
    X = _add_outliers(add_noise(truth.to_dense(), noise, rng), outliers, rng)
    return Instance((_mask_entries(X, measurements, rng),), truth, structure={"rank": rank})


def make_nmf(
    measurements: int | None = None,
    *,
    shape: Shape,
    rank: int,
    density: float = 0.6,
    noise: float = 0.0,
    dtype: DTypeLike = float,
    rng: Seed = 0,
) -> Instance:
    """A product of uniform factors with the fraction `density` non-zero, clipped at zero."""
    check_rank(rank, shape)
    rng = np.random.default_rng(rng)
    W, H = (rng.random((length, rank)) * (rng.random((length, rank)) < density) for length in shape)
    truth = (W @ H.T).astype(dtype)
    X = np.maximum(add_noise(truth, noise, rng), 0)
    return Instance((_mask_entries(X, measurements, rng),), truth, structure={"rank": rank})


def make_block_model(
    measurements: int, *, size: int, groups: int = 2, contrast: float = 10.0, rng: Seed = 0
) -> Instance:
    """A block model with `measurements` expected edges, `contrast` times as likely in a group."""
    sizes = np.bincount(np.arange(size) % groups)
    across = measurements / count_weighted_pairs(size, groups, contrast)
    if across * contrast > 1 + 1e-9:
        raise InputError(f"{measurements:,} edges exceed the capacity of {size:,} nodes' groups.")
    inside = min(across * contrast, 1)
    adjacency, truth = synthetic.block_model(sizes.tolist(), inside, across, rng=rng)
    return Instance((adjacency,), truth, structure={"count": groups})


def count_weighted_pairs(size: int, groups: int, contrast: float) -> float:
    """Count the node pairs, with weight `contrast` for a pair inside a group."""
    if not (2 <= groups <= size and contrast > 1):
        raise InputError(f"There must be from 2 to {size:,} groups, and a contrast above 1.")
    group_size, remainder = divmod(size, groups)
    inside = groups * group_size * (group_size - 1) / 2 + remainder * group_size
    return size * (size - 1) / 2 + (contrast - 1) * inside


def make_comparisons(
    measurements: int, *, size: int, spread: float = 1.0, rng: Seed = 0
) -> Instance:
    """Bradley-Terry comparisons of random pairs. An item that is never drawn has no true score."""
    winners, losers, truth = synthetic.comparisons(size, measurements, spread=spread, rng=rng)
    compared_scores = truth[np.union1d(winners, losers)]
    return Instance((winners, losers), compared_scores - compared_scores.mean())


def _check_entries(count: int, shape: tuple[int, ...]) -> None:
    if count > shape[0] * shape[1]:
        raise InputError(f"A {shape[0]:,} × {shape[1]:,} matrix has fewer than {count:,} entries.")


def _mask_entries(X: Array, count: int | None, rng: np.random.Generator) -> Array:
    if count is not None:
        _check_entries(count, X.shape)
        X.flat[rng.permutation(X.size)[count:]] = np.nan
    return X


def _add_outliers(clean: Array, fraction: float, rng: np.random.Generator) -> Array:
    """Add Gaussian errors of three times the root mean square to `fraction` of the values."""
    outlier_indices = rng.permutation(clean.size)[: round(fraction * clean.size)]
    values = clean.copy()
    values.flat[outlier_indices] += (
        3 * compute_rms(clean) * draw_gaussian(rng, outlier_indices.shape, clean.dtype)
    )
    return values
