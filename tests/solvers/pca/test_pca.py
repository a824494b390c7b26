import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import aslinearoperator
from sklearn.decomposition import PCA

from altmin import InputError, UnreliableWarning, diagnostics, pca, synthetic
from altmin.metrics import relative_error, subspace_distance

CONVERTERS = [np.asarray, sp.csr_array, aslinearoperator]


def make_low_rank_matrix(shape=(300, 80), rank=5, noise=0.0, **options):
    truth = synthetic.low_rank(shape, rank, condition=5, **options).to_dense() + 3
    standard_noise = np.random.default_rng(1).standard_normal(shape).astype(truth.dtype)
    return truth + noise * standard_noise, truth


@pytest.mark.parametrize("convert", CONVERTERS)
@pytest.mark.parametrize("shape", [(300, 80), (50, 400), (800, 650)])
def test_agrees_with_scikit_learn(convert, shape):
    X = make_low_rank_matrix(shape, noise=0.3)[0]
    result, expected = pca(convert(X), 4), PCA(4, svd_solver="full").fit(X)
    assert np.allclose(result.components, expected.components_, atol=1e-6)
    assert np.allclose(result.explained_variance, expected.explained_variance_)
    assert np.allclose(result.explained_variance_ratio, expected.explained_variance_ratio_, 0.02)
    assert np.allclose(result.mean, expected.mean_)
    assert np.allclose(result.scores, expected.transform(X), atol=1e-4)
    assert np.allclose(result.transform(X), result.scores, atol=1e-4)
    assert np.allclose(result.estimate, result.scores @ result.components + result.mean)


@pytest.mark.parametrize("convert", CONVERTERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
@pytest.mark.parametrize("shape", [(300, 80), (50, 400)])
def test_an_exact_matrix_has_its_rank_without_the_mean(convert, dtype, shape):
    X = make_low_rank_matrix(shape, dtype=dtype)[0]
    result = pca(convert(X))
    assert (result.verdict, result.rank, result.estimate.dtype) == ("exact", 5, dtype)
    assert relative_error(result.estimate, X) < (1e-5 if dtype == np.float32 else 1e-10)
    assert pca(convert(X), center=False).rank == 6


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_rank_noise_and_both_errors_are_estimated(missing_fraction, scale):
    X, truth = make_low_rank_matrix(noise=0.2)
    X[np.random.default_rng(2).random(X.shape) < missing_fraction] = np.nan
    result = pca(X * scale)
    assert (result.verdict, result.rank) == ("approximate", 5)
    assert result.noise_level == pytest.approx(0.2 * scale, rel=0.1)
    assert result.error_estimate == pytest.approx(
        relative_error(result.estimate, truth * scale), 0.3
    )
    angle = subspace_distance(result.components.T, pca(truth).components.T)
    assert result.subspace_error == pytest.approx(angle, rel=0.3)


@pytest.mark.parametrize("method", ["auto", "subspace_iteration"])
@pytest.mark.parametrize("convert", CONVERTERS[:2])
def test_a_slowly_decaying_spectrum_is_resolved(method, convert):
    U, _, V = synthetic.low_rank((700, 620), 200).svd()
    values = np.arange(1, 201) ** -0.5
    result = pca(convert(U * values @ V.T), 12, center=False, method=method)
    assert subspace_distance(result.components.T, V[:, :12]) < 1e-6


def test_a_large_sparse_matrix_is_never_densified():
    rng = np.random.default_rng(0)
    groups = rng.integers(3, size=100_000)
    indicators = sp.csr_array((np.ones(100_000), (np.arange(100_000), groups)), (100_000, 50_000))
    result = pca(indicators, 2)
    assert result.verdict == "exact"
    assert np.allclose(result.estimate.at(np.arange(100_000), groups), 1)


def test_a_large_mean_does_not_change_the_components():
    X, _ = make_low_rank_matrix(noise=0.1)
    assert np.allclose(pca(X + 1e8).components, pca(X).components, atol=1e-5)


def test_noise_alone_has_no_components():
    with pytest.warns(UnreliableWarning, match="No component"):
        assert pca(np.random.default_rng(0).standard_normal((200, 150))).rank == 0


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 12), st.sampled_from(CONVERTERS))
def test_any_small_shape_gives_the_best_approximation(rows, cols, rank, convert):
    X, rank = np.random.default_rng(rows).standard_normal((rows, cols)), min(rank, rows, cols)
    discarded_values = np.linalg.svd(X - X.mean(0), compute_uv=False)[rank:]
    residual_norm = np.linalg.norm(pca(convert(X), rank).estimate.to_dense() - X)
    assert residual_norm == pytest.approx(np.linalg.norm(discarded_values), abs=1e-9)


@given(st.integers(0, 1000), st.floats(1e-6, 1), st.integers(1, 4))
def test_perturbation_bounds_hold_and_are_tight(seed, size, rank):
    rng = np.random.default_rng(seed)
    M = synthetic.low_rank((20, 12), rank, rng=rng).to_dense()
    perturbed = M + size * rng.standard_normal(M.shape)
    (U, _, Vt), (P, _, Qt) = np.linalg.svd(M), np.linalg.svd(perturbed)
    left_distance = subspace_distance(U[:, :rank], P[:, :rank])
    max_distance = max(left_distance, subspace_distance(Vt[:rank].T, Qt[:rank].T))
    assert max_distance <= diagnostics.wedin_bound(M, perturbed, rank) + 1e-12 < 10 * max_distance
    bound = diagnostics.davis_kahan_bound(M @ M.T, perturbed @ perturbed.T, rank)
    assert left_distance <= bound + 1e-12 < 20 * left_distance


def test_effective_rank_and_invalid_matrices():
    assert diagnostics.effective_rank(np.diag([4.0, 2, 1, 1, 0])) == pytest.approx(2)
    with pytest.raises(InputError, match="not Hermitian"):
        diagnostics.davis_kahan_bound(np.tri(3), np.eye(3), 1)
    with pytest.raises(InputError, match="shape"):
        diagnostics.wedin_bound(np.eye(3), np.eye(4), 1)


def test_a_constant_column_does_not_inflate_the_rank():
    X = make_low_rank_matrix((300, 12), 2, noise=0.1)[0]
    X[:, 4] = 7
    assert pca(X).rank == 2


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
@pytest.mark.parametrize(("shape", "rank"), [((3, 18), 2), ((3, 18), 3), ((18, 3), 3)])
def test_a_full_rank_does_not_make_noise_exact(shape, rank):
    assert pca(np.random.default_rng(0).normal(size=shape), rank).verdict != "exact"
