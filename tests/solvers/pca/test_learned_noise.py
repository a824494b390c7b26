import numpy as np
import pytest
import scipy.sparse as sp
from scipy.signal import lfilter
from skimage.data import camera
from sklearn.decomposition import PCA

from altmin import nmf, pca, synthetic
from altmin.metrics import relative_error
from altmin.solvers.pca import equalization

SHAPE = 150, 40
COLUMN_NOISE = np.where(np.arange(40) < 3, 3.0, 0.1)


def make_truth(dtype=float):
    return synthetic.low_rank(SHAPE, 3, dtype=dtype).to_dense() + 2


def make_topic_rates(document_length=80):
    rng = np.random.default_rng(0)
    proportions = rng.dirichlet(np.full(5, 0.1), 300)
    return document_length * proportions @ rng.dirichlet(np.full(400, 0.03), 5)


def assert_accurate(result, truth, max_error):
    error = relative_error(result.estimate, truth)
    assert result.verdict == "approximate"
    assert error < max_error
    assert result.error_estimate == pytest.approx(error, rel=0.5)


def test_white_noise_keeps_the_least_squares_fit():
    X = np.random.default_rng(1).normal(make_truth(), 0.2)
    result = pca(X)
    assert result.noise_model is None
    assert np.allclose(result.components, PCA(3).fit(X).components_)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
def test_noisy_columns_are_not_components(dtype, scale):
    truth = make_truth(dtype) * scale
    X = (truth + scale * np.random.default_rng(1).normal(0, COLUMN_NOISE, SHAPE)).astype(dtype)
    result = pca(X)
    assert (result.rank, result.estimate.dtype) == (3, dtype)
    assert_accurate(result, truth, 0.08)
    assert np.allclose(result.noise_model.column_scales / scale, COLUMN_NOISE, rtol=0.3)
    assert np.allclose(result.components @ result.components.conj().T, np.eye(3), atol=1e-5)
    assert np.allclose(result.explained_variance, result.scores.var(0, ddof=1), 1e-4, 0)
    assert relative_error(result.scores @ result.components + result.mean, result.estimate) < 1e-5
    assert relative_error(result.transform(X), result.scores) < 0.02


def test_noisy_rows_are_not_components():
    truth = make_truth().T
    result = pca(np.random.default_rng(1).normal(truth, COLUMN_NOISE[:, None]))
    assert result.rank == 3
    assert "between rows" in result.reason
    assert_accurate(result, truth, 0.1)


@pytest.mark.parametrize("noise_level", [3, 8, 15])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_texture_in_image_patches_is_not_noise(is_transposed, noise_level):
    rng = np.random.default_rng(1)
    windows = np.lib.stride_tricks.sliding_window_view(camera(), (8, 8))
    patches = windows[*rng.integers(len(windows), size=(2, 400))].reshape(-1, 64).astype(float)
    truth = patches.T if is_transposed else patches
    X = rng.normal(truth, noise_level)
    result = pca(X)
    assert result.noise_model is None
    least_squares_error = relative_error(pca(X, method="subspace_iteration").estimate, truth)
    assert_accurate(result, truth, 1.01 * least_squares_error)


@pytest.mark.parametrize("shape", [(150, 40), (40, 150), (60, 12), (300, 8)])
@pytest.mark.parametrize("seed", range(3))
def test_noisy_rows_are_not_texture(shape, seed):
    rng = np.random.default_rng(seed)
    truth = synthetic.low_rank(shape, 2).to_dense()
    noise_levels = 0.1 * rng.lognormal(0, 1, (shape[0], 1))
    assert pca(rng.normal(truth, noise_levels)).noise_model is not None


def test_heavy_tails_are_clipped():
    truth = make_truth()
    result = pca(truth + 0.1 * np.random.default_rng(1).standard_t(1.3, SHAPE))
    assert (result.rank, result.noise_model.has_heavy_tails) == (3, True)
    assert_accurate(result, truth, 0.05)


def test_a_small_strong_block_is_a_component():
    truth = make_truth()
    truth[:4, :4] += 25
    result = pca(np.random.default_rng(1).normal(truth, np.linspace(0.02, 0.2, 40)))
    assert result.rank == 4
    assert_accurate(result, truth, 0.025)


@pytest.mark.parametrize("axis", [0, 1])
def test_correlated_noise_is_whitened(axis):
    truth = make_truth()
    noise = lfilter([0.1], [1, -0.8], np.random.default_rng(1).normal(size=SHAPE), axis)
    result = pca(truth + noise)
    assert result.rank == 3
    assert result.noise_model.correlations[axis] == pytest.approx(0.8, abs=0.15)
    assert_accurate(result, truth, 0.05)


@pytest.mark.parametrize("max_densified_entries", [0, 1 << 20])
def test_poisson_counts_have_their_rank(monkeypatch, max_densified_entries):
    monkeypatch.setattr(equalization, "MAX_DENSIFIED_ENTRIES", max_densified_entries)
    rates = make_topic_rates()
    result = pca(sp.csr_array(np.random.default_rng(1).poisson(rates)))
    # The proportions sum to 1, so the mean accounts for one of the five topics.
    assert result.rank == 4
    assert result.noise_model.dispersion == pytest.approx(1, abs=0.15)
    assert_accurate(result, rates, 0.17)


def test_overdispersed_counts_are_recognized():
    rng = np.random.default_rng(1)
    rates = make_topic_rates(800)
    result = pca(rng.poisson(rng.gamma(5, rates / 5)))
    assert result.rank == 4
    assert "overdispersed counts" in result.reason
    assert_accurate(result, rates, 0.15)


@pytest.mark.parametrize("seed", range(4))
def test_spikes_do_not_build_up_components(seed):
    rng = np.random.default_rng(seed)
    truth = make_truth()
    spikes = (rng.random(SHAPE) < 0.03) * rng.lognormal(3, 1, SHAPE)
    result = pca(rng.normal(truth, 0.05) + spikes)
    assert result.rank == 3
    assert_accurate(result, truth, 0.015)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_random_walk_is_not_taken_for_correlated_noise(axis):
    rng = np.random.default_rng(1)
    truth = rng.normal(size=(90, 25)).cumsum(axis)
    assert relative_error(pca(rng.normal(truth, 0.2)).estimate, truth) < 0.2


@pytest.mark.parametrize("solver", [pca, nmf])
@pytest.mark.parametrize("axis", [0, 1])
def test_copies_of_noisy_rows_or_columns_are_not_exact(solver, axis):
    rng = np.random.default_rng(1)
    truth = make_truth() + 5
    indices = rng.integers(15, size=50)
    result = solver(rng.normal(truth, 0.1).take(indices, axis))
    assert result.rank <= 4
    assert result.noise_model.repeat_counts[axis] == 50 - len(set(indices))
    assert_accurate(result, truth.take(indices, axis), 0.012)


def test_copies_of_unrelated_patterns_stay_exact():
    rng = np.random.default_rng(1)
    result = pca(rng.normal(size=(12, 40))[np.arange(60) % 12])
    assert (result.verdict, result.rank) == ("exact", 11)


def test_a_given_rank_keeps_the_sample_components_and_reports_their_error():
    truth = make_truth()
    X = np.random.default_rng(1).normal(truth, COLUMN_NOISE)
    result, expected = pca(X, 5), PCA(5).fit(X)
    assert np.allclose(result.components, expected.components_)
    assert np.allclose(result.explained_variance, expected.explained_variance_)
    assert result.error_estimate == pytest.approx(relative_error(result.estimate, truth), rel=0.1)
    assert "only 3 components" in result.reason


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
@pytest.mark.parametrize("solver", [pca, nmf])
@pytest.mark.parametrize("seed", range(40))
def test_degenerate_input_gives_a_finite_answer_and_no_false_exact(solver, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 16, 2)
    X = [
        np.full(shape, float(seed % 3)),
        rng.poisson(0.2, shape).astype(float),
        rng.lognormal(0, 3, shape),
        rng.poisson(rng.lognormal(0, 2, shape[1]), shape).astype(float),
        rng.random((3, shape[1]))[rng.integers(3, size=shape[0])],
    ][seed % 5]
    X[0, 0] += seed % 2
    result = solver(X, max_iter=100)
    assert np.isfinite(result.estimate.to_dense()).all()
    if result.verdict == "exact":
        assert np.allclose(result.estimate.to_dense(), X, atol=1e-7)
