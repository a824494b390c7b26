"""Record the results of a seeded set of small problems, and compare later results with them.

    python -m benchmarks.snapshot record FILE [PREFIX ...]
    python -m benchmarks.snapshot compare FILE [PREFIX ...]

A refactoring must reproduce the recorded results. The cases use only the public API, so that one
script runs on both versions. A recording is specific to its machine and library versions.
"""

import argparse
import dataclasses
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from threadpoolctl import threadpool_limits

import altmin
from altmin import diagnostics, imaging, operators, synthetic
from altmin.synthetic import microscopy, scans

Fields = dict[str, np.ndarray]
Cases = Iterator[tuple[str, Callable[[], Any]]]

# The largest relative difference that counts as rounding, by the precision of the estimate.
DOUBLE_PRECISION_TOL = 1e-8
SINGLE_PRECISION_TOL = 1e-4
# These are near zero for an exact result, where only their absolute difference is meaningful.
ERROR_FIELDS = ("error_estimate", "noise_level")
RESULT_FIELDS = ("estimate", "verdict", "method", "converged", "iterations", *ERROR_FIELDS)
OPTIONAL_FIELDS = ("rank", "sparsity", "outliers", "foreground", "subspace_error", "confidence")


def bind(solver: Callable[..., Any], *args: Any, **options: Any) -> Callable[[], Any]:
    """Return a call of `solver` on one worker, so that sums have a fixed order."""
    return partial(solver, *args, workers=1, **options)


def generate_method_cases(solver: Callable[..., Any], *args: Any, **options: Any) -> Cases:
    """Yield one case for each named method of `solver`."""
    for method in altmin.methods(solver):
        yield f"method.{method}", bind(solver, *args, method=method, **options)


def add_noise(values: np.ndarray, std: float) -> np.ndarray:
    return values + std * np.random.default_rng(1).standard_normal(values.shape)


def add_outliers(values: np.ndarray, fraction: float = 0.05) -> np.ndarray:
    rng = np.random.default_rng(2)
    return values + (rng.random(values.shape) < fraction) * rng.uniform(-20, 20, values.shape)


def drop_entries(values: np.ndarray, fraction: float = 0.2) -> np.ndarray:
    return np.where(np.random.default_rng(3).random(values.shape) < fraction, np.nan, values)


def generate_completion_cases() -> Cases:
    solve = partial(bind, altmin.matrix_completion)
    sample = partial(synthetic.completion, (60, 50), 3)
    exact, truth = sample(oversampling=4)
    noisy = sample(oversampling=5, noise=0.2).observed
    yield "exact", solve(exact)
    yield "rank", solve(exact, 3)
    yield "noisy", solve(noisy)
    yield "noisy_rank", solve(noisy, 3)
    yield "undersampled", solve(sample(oversampling=1.5, min_count=4).observed)
    yield "hopeless", solve(sample(oversampling=0.7).observed)
    yield "ill_conditioned", solve(sample(oversampling=4, condition=1000).observed)
    yield "complex", solve(sample(oversampling=4, dtype=complex).observed)
    yield "float32", solve(sample(oversampling=4, dtype=np.float32).observed)
    yield "start", solve(exact, 3, start=truth)
    table = add_noise(synthetic.low_rank((120, 10), 2).to_dense(), 0.1)
    yield "table", solve(drop_entries(table), noise="per_column")
    corrupted = sample(oversampling=7).observed
    corrupted.data[::20] += 5
    yield "robust", solve(corrupted, robust=True)
    yield "features", solve(noisy, row_features=add_noise(truth.left, 0.1))
    yield "compiled", solve(synthetic.completion((900, 700), 4, oversampling=8, noise=0.1).observed)
    yield from generate_method_cases(
        altmin.matrix_completion, sample(oversampling=6).observed, 3, max_iter=150
    )


def generate_sensing_cases() -> Cases:
    solve = partial(bind, altmin.matrix_sensing)
    sample = partial(synthetic.sensing, (14, 12), 2)
    A, y, truth = sample()
    yield "exact", solve(A, y)
    yield "rank", solve(A, y, 2)
    yield "start", solve(A, y, 2, start=truth)
    yield "noisy", solve(*sample(noise=0.1)[:2])
    yield "undersampled", solve(*sample(oversampling=1.4)[:2])
    yield "hopeless", solve(*sample(oversampling=0.6)[:2])
    yield "complex", solve(*sample(dtype=complex)[:2])
    yield "float32", solve(*sample(dtype=np.float32)[:2])
    left, right, sketches, _ = synthetic.rank_one_sensing((14, 12), 2)
    yield "rank_one", solve(operators.RankOne(left, right), sketches)
    variances = ((left @ truth.left) ** 2).sum(axis=1)
    yield "psd", solve(operators.RankOne(left), variances, psd=True)
    fourier = operators.PartialFourier((14, 12), 100)
    yield "operator", solve(fourier, fourier @ truth.to_dense(), real=True)
    yield from generate_method_cases(altmin.matrix_sensing, A, y, 2, max_iter=150)


def generate_compressive_cases() -> Cases:
    solve = partial(bind, altmin.compressive_pca)
    sample = partial(synthetic.compressive, (50, 30), 2)
    A, y, truth = sample(12)
    yield "exact", solve(A, y)
    yield "rank", solve(A, y, 2)
    yield "start", solve(A, y, 2, start=truth)
    yield "noisy", solve(*sample(12, noise=0.1)[:2])
    yield "hopeless", solve(*sample(2)[:2])
    yield "complex", solve(*sample(12, dtype=complex)[:2])
    yield "float32", solve(*sample(12, dtype=np.float32)[:2])
    yield "robust", solve(A, add_outliers(y, 0.02), robust=True)
    masks = operators.MaskedFourierStack(np.random.default_rng(0).random((50, 30)) < 0.4)
    yield "operator", solve(masks, masks @ truth.to_dense())
    yield "compiled", solve(*synthetic.compressive((600, 400), 3, 40)[:2])
    yield from generate_method_cases(altmin.compressive_pca, A, y, 2, max_iter=100)


def generate_low_rank_phase_cases() -> Cases:
    solve = partial(bind, altmin.low_rank_phase_retrieval)
    sample = partial(synthetic.compressive, (40, 20), 2, phaseless=True)
    A, y, _ = sample(40)
    yield "exact", solve(A, y)
    yield "rank", solve(A, y, 2)
    yield "noisy", solve(*sample(40, noise=0.05)[:2])
    yield "hopeless", solve(*sample(3)[:2], max_iter=100)
    yield "complex", solve(*sample(40, dtype=complex)[:2])
    yield "float32", solve(*sample(40, dtype=np.float32)[:2])
    yield from generate_method_cases(altmin.low_rank_phase_retrieval, A, y, 2, max_iter=40)


def generate_phase_cases() -> Cases:
    solve = partial(bind, altmin.phase_retrieval)
    rng = np.random.default_rng(0)
    A, y, truth = synthetic.magnitudes(30, 180)
    yield "exact", solve(A, y)
    yield "start", solve(A, y, start=add_noise(truth, 0.1))
    yield "undersampled", solve(*synthetic.magnitudes(40, 80)[:2])
    yield "noisy", solve(*synthetic.magnitudes(30, 180, noise=0.05)[:2])
    yield "hopeless", solve(*synthetic.magnitudes(30, 36, dtype=complex)[:2], max_iter=200)
    yield "complex", solve(*synthetic.magnitudes(30, 130, dtype=complex)[:2])
    yield "float32", solve(*synthetic.magnitudes(30, 180, dtype=np.float32)[:2])
    yield "batch", solve(A, abs(rng.standard_normal((5, 30)) @ A.T))
    sparse_problem = synthetic.magnitudes(150, 100, sparsity=4)[:2]
    yield "sparse", solve(*sparse_problem, "auto")
    yield "sparsity", solve(*sparse_problem, 4)
    masks = operators.CodedDiffraction(operators.octanary_masks((6, 16, 16)))
    magnitudes = abs(masks @ (30 * rng.random((16, 16))))
    yield "operator", solve(masks, magnitudes)
    yield "poisson", solve(masks, rng.poisson(magnitudes**2), noise="poisson", nonnegative=True)
    fourier = operators.Fourier((20, 20))
    diffraction = abs(fourier @ np.pad(rng.random((6, 6)), 7))
    constraints = {"support": np.pad(np.ones((8, 8), bool), 6), "nonnegative": True}
    yield "fourier", solve(fourier, diffraction, **constraints)
    for method in altmin.methods(altmin.phase_retrieval):
        solve_named = partial(solve, method=method, max_iter=150)
        if method == "hybrid_input_output":
            yield f"method.{method}", solve_named(fourier, diffraction, **constraints)
        elif method in ("sparse_altmin_phase", "copram"):
            yield f"method.{method}", solve_named(*sparse_problem, 4)
        else:
            yield f"method.{method}", solve_named(A, y)


def generate_sparse_cases() -> Cases:
    solve = partial(bind, altmin.sparse_recovery)
    rng = np.random.default_rng(0)
    A = rng.standard_normal((50, 120))
    x = np.zeros(120)
    x[::15] = rng.standard_normal(8)
    y = A @ x
    yield "exact", solve(A, y)
    yield "start", solve(A, y, start=x)
    yield "noisy", solve(A, add_noise(y, 0.1))
    yield "undersampled", solve(A[:22], y[:22])
    yield "hopeless", solve(A, A @ rng.standard_normal(120))
    yield "compressible", solve(A, A @ np.arange(1, 121) ** -1.5)
    complex_matrix = A + 1j * rng.standard_normal(A.shape)
    yield "complex", solve(complex_matrix, complex_matrix @ x)
    yield "float32", solve(A.astype(np.float32), y.astype(np.float32))
    yield "nonnegative", solve(A, A @ abs(x), nonnegative=True)
    yield "robust", solve(A, add_outliers(y), robust=True)
    yield "batch", solve(A, np.outer(rng.standard_normal(20), y))
    sparse_matrix = sp.csr_array(A * (rng.random(A.shape) < 0.3))
    yield "sparse_input", solve(sparse_matrix, sparse_matrix @ x)
    blur = np.exp(-(np.subtract.outer(np.arange(0, 120, 2), np.arange(120)) ** 2) / 18)
    yield "coherent", solve(blur, add_noise(blur @ x, 0.001))
    hadamard = operators.Hadamard((32, 32), 400)
    yield "wavelets", solve(hadamard, hadamard @ scans.phantom((32, 32)), basis="db4")
    sampler = operators.RandomSamples(256, 30)
    yield "fourier", solve(sampler, sampler @ np.cos(np.pi * np.arange(256) / 4), basis="fourier")
    convolution = operators.RandomConvolution(4096, 1000)
    spikes = rng.standard_normal(4096) * (rng.random(4096) < 0.02)
    yield "operator", solve(convolution, convolution @ spikes)
    scaled = convolution @ operators.Diagonal(rng.uniform(0.5, 2, 4096))
    yield "scaled_operator", solve(scaled, add_noise(scaled @ spikes, 0.001))
    method_options = {
        "modified_cs": {"known_support": np.arange(0, 60, 15)},
        "weighted_l1": {"weights": np.where(np.arange(120) % 5, 1.0, 0.3)},
    }
    for method in altmin.methods(altmin.sparse_recovery):
        options = method_options.get(method, {})
        yield f"method.{method}", solve(A, y, method=method, max_iter=300, **options)
    for method in ("basis_pursuit_denoising", "dantzig_selector", "iht"):
        yield f"noisy.{method}", solve(A, add_noise(y, 0.1), method=method, max_iter=300)


def generate_correction_cases() -> Cases:
    solve = partial(bind, altmin.correct_errors)
    rng = np.random.default_rng(0)
    A = rng.standard_normal((80, 20))
    clean = A @ rng.standard_normal(20)
    y = add_outliers(clean, 0.15)
    yield "exact", solve(A, y)
    yield "noisy", solve(A, add_noise(y, 0.05))
    yield "hopeless", solve(A, add_outliers(clean, 0.8))
    yield from generate_method_cases(altmin.correct_errors, A, y, max_iter=300)


def generate_pca_cases() -> Cases:
    solve = partial(bind, altmin.pca)
    exact = synthetic.low_rank((100, 40), 3).to_dense()
    noisy = add_noise(exact, 0.3) + 10
    yield "exact", solve(exact)
    yield "noisy", solve(noisy)
    yield "rank", solve(noisy, 2, center=False)
    yield "hopeless", solve(add_noise(0 * exact, 1))
    yield (
        "complex",
        solve(add_noise(synthetic.low_rank((60, 40), 3, dtype=complex).to_dense(), 0.1)),
    )
    yield "float32", solve(noisy.astype(np.float32))
    yield "missing", solve(drop_entries(noisy))
    yield "large", solve(add_noise(synthetic.low_rank((1200, 1100), 4).to_dense(), 1), 4)
    yield "sparse_input", solve(sp.random_array((900, 700), density=0.02, rng=0), 4)
    yield from generate_method_cases(altmin.pca, noisy, 3)


def track_subspace(frames: np.ndarray) -> dict[str, Any]:
    tracker = altmin.SubspaceTracker(window=50, workers=1)
    for batch in np.split(frames, 6):
        tracker.partial_fit(batch)
    return {"estimate": tracker.estimate, "changes": tracker.changes}


def generate_tracker_cases() -> Cases:
    sample = partial(synthetic.stream, 300, 50, 2, changes=[170])
    yield "exact", partial(track_subspace, sample().frames)
    yield "noisy", partial(track_subspace, sample(noise=0.02).frames)


def generate_robust_pca_cases() -> Cases:
    solve = partial(bind, altmin.robust_pca)
    truth = synthetic.low_rank((70, 50), 3)
    X = add_outliers(truth.to_dense())
    yield "exact", solve(X)
    yield "rank", solve(X, 3)
    yield "start", solve(X, 3, start=truth)
    yield "noisy", solve(add_noise(X, 0.05))
    yield "hopeless", solve(add_outliers(truth.to_dense(), 0.8))
    yield "complex", solve(add_outliers(synthetic.low_rank((70, 50), 3, dtype=complex).to_dense()))
    yield "float32", solve(X.astype(np.float32))
    yield "missing", solve(drop_entries(X))
    yield "compiled", solve(add_outliers(synthetic.low_rank((900, 600), 3).to_dense()))
    yield from generate_method_cases(altmin.robust_pca, X, 3, max_iter=100)


def generate_nmf_cases() -> Cases:
    solve = partial(bind, altmin.nmf)
    rng = np.random.default_rng(0)
    X = rng.random((50, 3)) @ rng.random((3, 30))
    noisy = abs(add_noise(X, 0.02))
    yield "exact", solve(X)
    yield "noisy", solve(noisy)
    yield "rank", solve(noisy, 2)
    yield "float32", solve(noisy.astype(np.float32), 3)
    yield "missing", solve(drop_entries(noisy), 3)
    yield "sparse_input", solve(sp.random_array((80, 60), density=0.1, rng=0), 3)
    yield from generate_method_cases(altmin.nmf, noisy, 3, max_iter=200)


def generate_regression_cases() -> Cases:
    solve = partial(bind, altmin.reduced_rank_regression)
    sample = partial(synthetic.regression, 80, (15, 12), 2)
    X, Y, truth = sample(missing=0.3)
    yield "exact", solve(X, Y)
    yield "rank", solve(X, Y, 2)
    yield "start", solve(X, Y, 2, start=truth)
    yield "noisy", solve(*sample(noise=0.3)[:2], intercept=True)
    yield "missing", solve(*sample(noise=0.3, missing=0.5)[:2])
    yield "ridge", solve(*sample(noise=0.3, missing=0.5)[:2], 2, ridge=1.0)
    yield "hopeless", solve(X, add_noise(0 * Y, 1))
    yield "complex", solve(*sample(missing=0.3, dtype=complex)[:2])
    yield "float32", solve(*sample(missing=0.3, dtype=np.float32)[:2])
    yield "wide", solve(*synthetic.regression(30, (50, 12), 2, noise=0.1)[:2])
    sparse_features = sp.random_array((300, 60), density=0.1, rng=0).tocsr()
    outputs = add_noise(sparse_features @ synthetic.low_rank((60, 12), 2).to_dense(), 0.1)
    yield "sparse_input", solve(sparse_features, drop_entries(outputs))
    yield from generate_method_cases(altmin.reduced_rank_regression, X, Y, 2, max_iter=150)


def generate_ranking_cases() -> Cases:
    solve = partial(bind, altmin.ranking)
    winners, losers, _ = synthetic.comparisons(20, 1000)
    yield "default", solve(winners, losers)
    yield "ties", solve(winners, losers, ties=np.arange(1000) % 7 == 0)
    yield "judges", solve(winners, losers, np.arange(1000) % 10)
    is_contrary = np.arange(1000) % 10 < 4
    pairs = np.where(is_contrary, [losers, winners], [winners, losers])
    yield "disagreeing_judges", solve(*pairs, np.arange(1000) % 10)
    yield "hopeless", solve(*synthetic.comparisons(40, 40)[:2])
    yield "large", solve(*synthetic.comparisons(2500, 30_000)[:2])
    yield from generate_method_cases(altmin.ranking, winners, losers)


def generate_communities_cases() -> Cases:
    solve = partial(bind, altmin.communities)
    graph = synthetic.block_model([40, 30, 30], 0.3, 0.03).adjacency
    yield "default", solve(graph)
    yield "count", solve(graph, 3)
    yield "hopeless", solve(synthetic.block_model([50, 50], 0.1, 0.1).adjacency)
    large_graph = synthetic.block_model([400, 400], 0.02, 0.003).adjacency
    yield "large", solve(large_graph)
    yield from generate_method_cases(altmin.communities, large_graph, 2)


def fit_recommender(feedback: str, table: Any, **options: Any) -> dict[str, Any]:
    model = altmin.Recommender(feedback, workers=1, **options).fit(table)
    items, scores = model.recommend([3, 7], n=5)
    return {"result": model.result, "items": items, "scores": scores}


def generate_recommender_cases() -> Cases:
    import pandas as pd

    users, items = np.nonzero(np.random.default_rng(0).random((120, 50)) < 0.3)
    stars = (3 + synthetic.low_rank((120, 50), 2).at(users, items)).round().clip(1, 5)
    ratings = pd.DataFrame({"user": users, "item": items, "stars": stars})
    plays = ratings[ratings.stars > 3][["user", "item"]]
    yield "explicit", partial(fit_recommender, "explicit", ratings)
    yield "robust", partial(fit_recommender, "explicit", ratings, robust=True)
    yield "implicit", partial(fit_recommender, "implicit", plays)
    yield "implicit_rank", partial(fit_recommender, "implicit", plays, rank=4, regularisation=1.0)


def transform_to_kspace(images: np.ndarray) -> np.ndarray:
    centred = np.fft.ifftshift(images, (-2, -1))
    return np.fft.fftshift(np.fft.fft2(centred, norm="ortho"), (-2, -1))


def generate_mri_cases() -> Cases:
    solve = partial(bind, imaging.mri)
    image = scans.phantom((32, 32))
    kspace = transform_to_kspace(image)
    mask = scans.radial_mask((32, 32), 16)
    yield "real", solve(kspace, mask, real=True)
    yield "noisy", solve(add_noise(kspace, 0.01), mask)
    maps = scans.coil_sensitivities((32, 32), 4)
    coil_kspace = add_noise(transform_to_kspace(maps * image), 0.002)
    yield "coils", solve(coil_kspace, scans.line_mask((32, 32), 16), sensitivities=maps)
    yield from generate_method_cases(imaging.mri, add_noise(kspace, 0.01), mask, max_iter=60)


def generate_dynamic_mri_cases() -> Cases:
    mask = scans.radial_mask((32, 32), 8, frames=8)
    kspace = transform_to_kspace(scans.phantom((32, 32), frames=8)) * mask
    yield "default", bind(imaging.dynamic_mri, kspace, mask)
    large_mask = scans.radial_mask((96, 96), 16, frames=12)
    large_kspace = transform_to_kspace(scans.phantom((96, 96), frames=12)) * large_mask
    yield "compiled", bind(imaging.dynamic_mri, large_kspace, large_mask, max_iter=12)
    yield from generate_method_cases(imaging.dynamic_mri, kspace, mask, max_iter=30)


def generate_ct_cases() -> Cases:
    angles = np.arange(15) * 12
    sinogram = operators.Radon(32, angles) @ scans.phantom((32, 32))
    yield "exact", bind(imaging.ct, sinogram, angles)
    yield "noisy", bind(imaging.ct, add_noise(sinogram, 0.1), angles)
    yield from generate_method_cases(imaging.ct, add_noise(sinogram, 0.1), angles, max_iter=60)


def generate_ptychography_cases() -> Cases:
    solve = partial(bind, imaging.fourier_ptychography)
    rng = np.random.default_rng(0)
    optics = imaging.Optics(
        wavelength_nm=530, na=0.1, pixel_um=1.6, leds_mm=imaging.led_grid(5, 4), height_mm=75
    )
    pupil = optics.pupil((16, 16))
    shifts = optics.sines[:, ::-1] * optics.steps((16, 16))
    images = rng.poisson(1e4 * microscopy.led_images(microscopy.cells((32, 32)), pupil, shifts))
    yield "default", solve(images, optics)
    leds = np.array([rng.permutation(25)[:8] for _ in range(8)])
    series = microscopy.led_images(microscopy.cells((32, 32), frames=8), pupil, shifts[leds])
    yield "series", solve(rng.poisson(1e4 * series), optics, leds=leds)
    yield from generate_method_cases(imaging.fourier_ptychography, images, optics, max_iter=20)


def generate_background_cases() -> Cases:
    frames = synthetic.clip(30, (24, 32), light=0.3).frames
    yield "default", bind(imaging.separate_background, frames)
    colour_frames = synthetic.clip(20, (24, 32), colour=True).frames
    yield "colour", bind(imaging.separate_background, colour_frames)
    yield "stream", lambda: dict(enumerate(imaging.stream_background(frames, run=15, workers=1)))


def generate_diagnostics_cases() -> Cases:
    small = operators.Bernoulli(16, 10)
    large = operators.Bernoulli(120, 40)
    X = synthetic.low_rank((40, 30), 3, condition=5).to_dense()
    gram = X.T @ X
    yield "isometry_exact", partial(diagnostics.restricted_isometry, small, 3)
    yield "isometry_bounds", partial(diagnostics.restricted_isometry, large, 8)
    yield "orthogonality", partial(diagnostics.restricted_orthogonality, large, 4, 4)
    yield "spark", partial(diagnostics.spark, small)
    yield "mutual_coherence", partial(diagnostics.mutual_coherence, large)
    yield "incoherence", partial(diagnostics.incoherence, X)
    yield "condition_number", partial(diagnostics.condition_number, X)
    yield "effective_rank", partial(diagnostics.effective_rank, gram)
    yield "wedin", partial(diagnostics.wedin_bound, X, add_noise(X, 0.01), 3)
    yield "davis_kahan", partial(diagnostics.davis_kahan_bound, gram, 1.01 * gram, 3)
    yield "compressibility", partial(diagnostics.compressibility, np.arange(1, 200) ** -1.5)


def generate_estimators_cases() -> Cases:
    from altmin import estimators

    rng = np.random.default_rng(0)
    table = abs(add_noise(rng.random((60, 2)) @ rng.random((2, 12)), 0.01))
    X, Y, _ = synthetic.regression(80, (15, 12), 2, missing=0.3, noise=0.2)
    features, labels, _ = synthetic.labels(200, (10, 15), 2, missing=0.3)
    classifier = estimators.MultiLabelClassifier(workers=1)
    imputer = estimators.LowRankImputer(workers=1)
    yield "imputer", partial(imputer.fit_transform, drop_entries(table))
    yield "nmf", partial(estimators.NMF(2, workers=1).fit_transform, table)
    yield "robust_pca", partial(estimators.RobustPCA(workers=1).fit_transform, add_outliers(table))
    yield "regressor", lambda: estimators.ReducedRankRegressor(workers=1).fit(X, Y).predict(X)
    yield "multilabel", lambda: classifier.fit(features, labels).decision_function(features)


CASE_GROUPS: dict[str, Callable[[], Cases]] = {
    "completion": generate_completion_cases,
    "sensing": generate_sensing_cases,
    "compressive": generate_compressive_cases,
    "low_rank_phase": generate_low_rank_phase_cases,
    "phase": generate_phase_cases,
    "sparse": generate_sparse_cases,
    "correct_errors": generate_correction_cases,
    "pca": generate_pca_cases,
    "robust_pca": generate_robust_pca_cases,
    "tracker": generate_tracker_cases,
    "nmf": generate_nmf_cases,
    "regression": generate_regression_cases,
    "ranking": generate_ranking_cases,
    "communities": generate_communities_cases,
    "recommender": generate_recommender_cases,
    "mri": generate_mri_cases,
    "dynamic_mri": generate_dynamic_mri_cases,
    "ct": generate_ct_cases,
    "ptychography": generate_ptychography_cases,
    "background": generate_background_cases,
    "diagnostics": generate_diagnostics_cases,
    "estimators": generate_estimators_cases,
}


def flatten_output(output: Any, name: str = "") -> Fields:
    """Convert a case's output to arrays, keyed by field name."""
    if isinstance(output, altmin.LowRank):
        return {name: output.to_dense()}
    if sp.issparse(output):
        return {name: output.toarray()}
    if isinstance(output, altmin.Result):
        fields = {field: getattr(output, field) for field in RESULT_FIELDS}
        fields |= {field: getattr(output, field, None) for field in OPTIONAL_FIELDS}
        fields["calls"] = output.history.calls[-1:]
    elif isinstance(output, dict):
        fields = output
    elif dataclasses.is_dataclass(output):
        fields = dict(enumerate(dataclasses.astuple(output)))
    elif isinstance(output, tuple):
        fields = dict(enumerate(output))
    else:
        return {} if output is None else {name or "value": np.asarray(output)}
    arrays: Fields = {}
    for field, value in fields.items():
        arrays |= flatten_output(value, f"{name}.{field}".lstrip("."))
    return arrays


def run_cases(prefixes: tuple[str, ...]) -> Iterator[tuple[str, Fields, float]]:
    """Yield the name, output fields and CPU seconds of each case that matches a prefix."""
    for group, generate_cases in CASE_GROUPS.items():
        if not any(group.startswith(prefix.partition(".")[0]) for prefix in prefixes):
            continue
        for name, run_case in generate_cases():
            if f"{group}.{name}".startswith(prefixes):
                start_time = time.process_time()
                with threadpool_limits(1):
                    fields = flatten_output(run_case())
                yield f"{group}.{name}", fields, time.process_time() - start_time


def load_snapshot(path: Path) -> dict[str, Fields]:
    snapshot: dict[str, Fields] = {}
    with np.load(path) as archive:
        for key in archive:
            case, field = key.split(":")
            snapshot.setdefault(case, {})[field] = archive[key]
    return snapshot


def record_snapshot(path: Path, prefixes: tuple[str, ...]) -> None:
    """Store the selected cases in `path`, and keep any other cases that it holds."""
    snapshot = load_snapshot(path) if path.exists() else {}
    for case, fields, seconds in run_cases(prefixes):
        snapshot[case] = fields
        print(f"{case:48}{seconds:6.2f} s  {fields.get('verdict', '')}", flush=True)
    arrays = {
        f"{case}:{field}": array
        for case, fields in snapshot.items()
        for field, array in fields.items()
    }
    temporary_path = path.with_name(f"{path.name}.partial.npz")
    np.savez(temporary_path, allow_pickle=False, **arrays)
    temporary_path.replace(path)


def compare_field(name: str, expected: np.ndarray, actual: np.ndarray) -> tuple[float, str]:
    """Return the relative difference, infinite for a discrete change, and its description."""
    if expected.shape != actual.shape:
        return np.inf, f"shape {expected.shape} -> {actual.shape}"
    if expected.dtype.kind in "fc" and expected.dtype != actual.dtype:
        return np.inf, f"dtype {expected.dtype} -> {actual.dtype}"
    is_equal = (expected == actual) | ((expected != expected) & (actual != actual))
    if is_equal.all():
        return 0.0, ""
    change = f"{expected} -> {actual}" if expected.size == 1 else f"{(~is_equal).sum()} entries"
    if expected.dtype.kind not in "fc":
        return np.inf, change
    scale = float(np.linalg.norm(expected[np.isfinite(expected)]))
    if name.endswith(ERROR_FIELDS):
        scale = max(scale, 1.0)
    difference = float(np.linalg.norm(expected[~is_equal] - actual[~is_equal])) / (scale or 1.0)
    return (np.inf if np.isnan(difference) else difference), f"{difference:.1e} ({change})"


def compare_case(expected: Fields, actual: Fields) -> tuple[str, list[str]]:
    """Return "identical", "rounding" or "changed", and a description of each differing field."""
    if expected.keys() != actual.keys():
        return "changed", [f"missing or new fields: {sorted(expected.keys() ^ actual.keys())}"]
    differences = {name: compare_field(name, expected[name], actual[name]) for name in expected}
    descriptions = [f"{name} {text}" for name, (size, text) in differences.items() if size]
    if not descriptions:
        return "identical", []
    is_single = any(array.dtype in (np.float32, np.complex64) for array in expected.values())
    tol = SINGLE_PRECISION_TOL if is_single else DOUBLE_PRECISION_TOL
    is_rounding = all(size <= tol for size, _ in differences.values())
    return "rounding" if is_rounding else "changed", descriptions


def compare_snapshot(path: Path, prefixes: tuple[str, ...]) -> bool:
    """Print each case that differs from `path`, and return whether all of them reproduce it."""
    snapshot = load_snapshot(path)
    unvisited_cases = {case for case in snapshot if case.startswith(prefixes)}
    counts: Counter[str] = Counter()
    for case, fields, _ in run_cases(prefixes):
        unvisited_cases.discard(case)
        status, descriptions = compare_case(snapshot.get(case, {}), fields)
        counts[status] += 1
        if descriptions:
            print(f"{status:9}{case}: {'; '.join(descriptions)}", flush=True)
    for case in sorted(unvisited_cases):
        counts["changed"] += 1
        print(f"changed  {case}: the case no longer exists")
    print(
        ", ".join(f"{counts[status]} {status}" for status in ("identical", "rounding", "changed"))
    )
    return counts.total() > 0 and not counts["changed"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("file", type=Path)
    parser.add_argument("prefixes", nargs="*", help=f"such as {', '.join(CASE_GROUPS)}")
    arguments = parser.parse_args()
    prefixes = tuple(arguments.prefixes) or ("",)
    warnings.simplefilter("ignore", altmin.UnreliableWarning)
    if arguments.action == "record":
        record_snapshot(arguments.file, prefixes)
    elif not compare_snapshot(arguments.file, prefixes):
        sys.exit(1)


if __name__ == "__main__":
    main()
