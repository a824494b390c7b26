"""PCA, robust PCA and NMF against SciPy, scikit-learn, rpca and pyrpca."""

import time
import warnings
from contextlib import redirect_stdout
from io import StringIO

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import svds
from scipy.special import kl_div
from sklearn.datasets import load_digits
from sklearn.decomposition import NMF, PCA

import altmin
from altmin import synthetic
from altmin.metrics import relative_error, subspace_distance
from benchmarks.harness import case, import_peer, print_row, time_runners
from benchmarks.structured.generators import draw_run_mask


def make_corrupted_matrix(
    shape=(1000, 1000), rank=10, outlier_fraction=0.1, missing_fraction=0.0, rng=0
):
    rng = np.random.default_rng(rng)
    truth = synthetic.low_rank(shape, rank, rng=rng).to_dense()
    X = truth + (rng.random(shape) < outlier_fraction) * rng.uniform(-5, 5, shape)
    return np.where(rng.random(shape) < missing_fraction, np.nan, X), truth


def compare_robust_pca(shape, rank, convex=False):
    X, truth = make_corrupted_matrix(shape, rank)

    def run_rpca():
        # It centres the matrix, which adds one to the rank.
        with redirect_stdout(StringIO()):
            model = rpca.RobustPCA(rank + 1, tol=1e-7, verbose=False).fit(X)
        return model.low_rank_ + model.mean_

    runners = {"altmin": lambda: altmin.robust_pca(X).estimate}
    if convex and (pyrpca := import_peer("pyrpca")):
        runners["pyrpca"] = lambda: pyrpca.rpca_pcp_ialm(X, max(shape) ** -0.5, verbose=False)[0]
    elif rpca := import_peer("rpca"):
        runners["altmin, tol=1e-7"] = lambda: altmin.robust_pca(X, tol=1e-7).estimate
        runners["rpca, given the rank"] = run_rpca
    time_runners(runners, lambda L: f"error {relative_error(L, truth):.0e}", 1 if convex else 5)


@case
def robust():
    """1000 × 1000 of rank 10, and then 200 × 100 of rank 3, with 10% outliers."""
    compare_robust_pca((1000, 1000), 10)
    compare_robust_pca((200, 100), 3)


@case
def convex():
    """The 1000 × 1000 problem of `robust`, against principal component pursuit."""
    compare_robust_pca((1000, 1000), 10, convex=True)


@case
def limits():
    """The exact verdicts with an error below 1e-6, of ten 1000 × 1000 matrices of rank 10."""
    for name, options in {
        "35% outliers": {"outlier_fraction": 0.35},
        "10%, half missing": {"missing_fraction": 0.5},
    }.items():
        exact_count = 0
        for seed in range(100, 110):
            X, truth = make_corrupted_matrix(rng=seed, **options)
            result = altmin.robust_pca(X)
            exact_count += (
                result.verdict == "exact" and relative_error(result.estimate, truth) < 1e-6
            )
        print_row(name, f"{exact_count} of 10")


def make_photometric_images(seed=0):
    """Return 40 images of a glossy sphere, one in each row, and their Lambertian part."""
    rng = np.random.default_rng(seed)
    u, v = np.meshgrid(*[np.linspace(-1, 1, 36)] * 2)
    u, v = u[u**2 + v**2 < 0.9], v[u**2 + v**2 < 0.9]
    normals = np.c_[u, v, np.sqrt(1 - u**2 - v**2)]
    albedo = rng.uniform(0.5, 1, len(normals))
    polar = np.radians(45) * np.sqrt(rng.random(40))
    azimuth = rng.uniform(0, 2 * np.pi, 40)
    lights = np.c_[np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)]
    truth = lights @ normals.T * albedo
    half_vectors = lights + np.array([0, 0, 1])
    half_vectors /= np.linalg.norm(half_vectors, axis=1, keepdims=True)
    highlights = np.maximum(half_vectors @ normals.T, 0) ** 100
    return np.maximum(truth, 0) + highlights + rng.normal(0, 0.005, truth.shape), truth


def make_shifted_runs(shape=(200, 140), noise=0.05, dtype=float, seed=0):
    """Return a matrix with a contiguous seventh of each row shifted, and its truth of rank 3."""
    rng = np.random.default_rng(seed)
    truth = synthetic.low_rank(shape, 3, rng=rng, dtype=dtype).to_dense()
    X = truth + 4 * draw_run_mask(rng, shape, 1 / 7) + rng.normal(0, noise, shape)
    return X.astype(dtype), truth


@case
def structured_outliers():
    """Shadows with highlights, and shifted runs under noise of 0.05: five seeds of each."""
    for name, make_matrix in ("photometric", make_photometric_images), ("runs", make_shifted_runs):
        for seed in range(5):
            X, truth = make_matrix(seed=seed)
            result = altmin.robust_pca(X)
            error = relative_error(result.estimate, truth)
            row = f"rank {result.rank}, error {error:.3f}, estimated {result.error_estimate:.3f}"
            print_row(f"{name}, seed {seed}", row)


@case
def tracking():
    """4000 frames of 1000 entries, rank 10 and 5% outliers, changing at frames 1234 and 2777."""
    frames, _, bases = synthetic.stream(4000, 1000, 10, changes=[1234, 2777], angle=0.05)
    tracker = altmin.SubspaceTracker()
    start_time = time.perf_counter()
    for batch in np.split(frames, 80):
        tracker.partial_fit(batch)
    rate = len(frames) / (time.perf_counter() - start_time)
    error = subspace_distance(tracker.components.T, bases[-1])
    print_row("altmin", f"changes {tracker.changes}, error {error:.0e}, {rate:.0f} frames a second")


@case
def dense():
    """Rank 20 of 20000 × 2000, with singular values near k^−½."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((20000, 2000)) * np.arange(1, 2001) ** -0.5
    X -= np.outer(
        X @ (reflector := rng.standard_normal(2000)), 2 * reflector / (reflector @ reflector)
    )
    X -= X.mean(0)
    true_basis = np.linalg.eigh(X.T @ X)[1][:, -20:]
    runners = {
        "altmin": lambda: altmin.pca(X, 20).components,
        "PROPACK": lambda: svds(X, 20, tol=1e-6, solver="propack", rng=0)[2],
    }
    time_runners(
        runners, lambda rows: f"subspace error {subspace_distance(rows.T, true_basis):.0e}"
    )


@case
def sparse():
    """Rank 10 of 50000 × 10000 with 2 million entries, centred; and of the 1797 × 64 digits."""
    rng = np.random.default_rng(0)
    columns = (10_000 * rng.random(2_000_000) ** 3).astype(int)
    word_counts = sp.csr_array(
        (np.ones(len(columns)), (rng.integers(50_000, size=len(columns)), columns))
    )
    for X, solver in ((word_counts, "arpack"), (load_digits().data, "auto")):
        runners = {
            "altmin": lambda X=X: altmin.pca(X, 10).explained_variance,
            "scikit-learn": lambda X=X, s=solver: PCA(10, svd_solver=s).fit(X).explained_variance_,
        }
        time_runners(runners, lambda variances: f"variance {variances.sum():.6f}")


@case
def nonnegative():
    """Rank 16 of the digits."""
    X = load_digits().data

    def run_scikit_learn():
        with warnings.catch_warnings(action="ignore"):
            model = NMF(16, init="nndsvda", random_state=0).fit(X)
        return model.reconstruction_err_ / np.linalg.norm(X)

    peer_residual = run_scikit_learn()
    runners = {
        "altmin, to their residual": lambda: altmin.nmf(X, 16, tol=peer_residual).residual,
        "altmin": lambda: altmin.nmf(X, 16).residual,
        "scikit-learn": run_scikit_learn,
    }
    time_runners(runners, lambda residual: f"residual {residual:.4f}", 7)


def make_topic_counts(shape, rank, document_length, rng=0):
    """Return Poisson counts and their rates."""
    rng = np.random.default_rng(rng)
    proportions = rng.dirichlet(np.full(rank, 0.1), shape[0])
    rates = document_length * proportions @ rng.dirichlet(np.full(shape[1], 0.03), rank)
    return rng.poisson(rates).astype(float), rates


@case
def counts():
    """Poisson counts of rank 5, 300 × 400, with the rank learned."""
    X, rates = make_topic_counts((300, 400), 5, 80)
    runners = {"pca": lambda: altmin.pca(X).estimate, "nmf": lambda: altmin.nmf(X).estimate}
    time_runners(runners, lambda L: f"rank {L.rank}, error {relative_error(L, rates):.3f}")


def compare_divergence(X, rank):
    def run_scikit_learn():
        model = NMF(rank, solver="mu", beta_loss="kullback-leibler", random_state=0)
        with warnings.catch_warnings(action="ignore"):
            return altmin.LowRank(model.fit_transform(X), model.components_.T)

    def run_altmin():
        with warnings.catch_warnings(action="ignore"):
            return altmin.nmf(X, rank, loss="kullback-leibler").estimate

    dense = X.toarray() if sp.issparse(X) else X
    runners = {"altmin": run_altmin, "scikit-learn": run_scikit_learn}
    time_runners(runners, lambda L: f"loss {kl_div(dense, L.to_dense() + 1e-12).sum():.1f}", 3)


@case
def divergence():
    """The Kullback-Leibler loss on the digits, and on dense and sparse counts."""
    compare_divergence(load_digits().data, 16)
    rng = np.random.default_rng(0)
    rates = rng.gamma(1, size=(1000, 10)) @ rng.gamma(0.5, size=(10, 500))
    compare_divergence(rng.poisson(rates).astype(float), 10)
    compare_divergence(sp.csr_array(make_topic_counts((4000, 3000), 20, 80)[0]), 20)
