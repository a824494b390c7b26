import numpy as np
import pytest
import scipy.sparse as sp
import sklearn.decomposition
from scipy.special import kl_div
from sklearn.utils.estimator_checks import check_estimator

from altmin import InputError, nmf
from altmin.estimators import NMF
from altmin.metrics import relative_error
from altmin.solvers.nmf import kernels, kernels_numba

KL = "kullback-leibler"


def make_counts(document_length=60):
    rng = np.random.default_rng(0)
    proportions = rng.dirichlet(np.full(4, 0.3), 150)
    rates = document_length * proportions @ rng.dirichlet(np.full(80, 0.2), 4)
    return rng.poisson(rates).astype(float), rates


def make_product():
    rng = np.random.default_rng(0)
    return rng.gamma(1, size=(80, 3)) @ rng.gamma(1, size=(3, 40))


def compute_divergence(X, estimate):
    return kl_div(X, np.asarray(estimate) + 1e-12).sum()


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("rank", [None, 4])
def test_poisson_counts_select_the_divergence(convert, rank):
    X, rates = make_counts()
    result = nmf(convert(X), rank)
    error = relative_error(result.estimate, rates)
    assert (result.rank, result.loss) == (4, KL)
    assert error < relative_error(nmf(X, 4, loss="squared").estimate, rates)
    assert result.error_estimate == pytest.approx(error, rel=0.3)
    assert result.residual == pytest.approx(relative_error(result.estimate, X))


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_the_divergence_is_at_most_that_of_scikit_learn(convert):
    X = make_counts()[0]
    peer = sklearn.decomposition.NMF(4, solver="mu", beta_loss=KL, random_state=0)
    expected = compute_divergence(X, peer.fit_transform(X) @ peer.components_)
    assert compute_divergence(X, nmf(convert(X), 4, loss=KL).estimate) <= expected


def test_plain_updates_decrease_the_divergence():
    X = make_counts()[0]
    losses = []

    def record_loss(state):
        losses.append(compute_divergence(X, state.estimate))

    nmf(X, 4, loss=KL, method="multiplicative", callback=record_loss)
    assert (np.diff(losses) < 1e-6).all()
    assert losses[-1] < 1.01 * compute_divergence(X, nmf(X, 4, loss=KL).estimate)


def test_the_divergence_ignores_missing_entries():
    X, rates = make_counts(400)
    X[np.random.default_rng(1).random(X.shape) < 0.3] = np.nan
    assert relative_error(nmf(X, 4, loss=KL).estimate, rates) < 0.1


def test_the_divergence_recovers_an_exact_product():
    X = make_product()
    assert relative_error(nmf(X, 3, loss=KL).estimate, X) < 1e-5


def test_the_compiled_kernel_matches_the_portable_one():
    rng = np.random.default_rng(0)
    X = sp.random_array((30, 20), density=0.1, format="csr", rng=rng)
    inputs = X.indptr, X.indices, X.data, rng.random((30, 5)), rng.random((20, 5))
    expected, actual = ((np.empty(X.nnz), np.empty((30, 5))) for _ in range(2))
    kernels.accumulate_ratios(*inputs, *expected)
    kernels_numba.accumulate_ratios(*inputs, *actual)
    assert all(map(np.allclose, actual, expected))


def test_an_invalid_loss_or_method_is_rejected():
    with pytest.raises(InputError, match="loss must be one of"):
        nmf(make_product(), loss="poisson")
    with pytest.raises(InputError, match="method='hals' does not support"):
        nmf(make_product(), loss=KL, method="hals")


def test_spikes_and_noisy_columns_are_down_weighted():
    rng = np.random.default_rng(1)
    truth = make_product() + 3
    X = np.abs(rng.normal(truth, np.where(np.arange(40) < 3, 1, 0.05)))
    X[rng.random(X.shape) < 0.01] += 100
    result = nmf(X)
    assert (result.rank, result.loss) == (4, "squared")
    assert relative_error(result.estimate, truth) < 0.02


def test_a_missing_block_stays_bounded_at_too_high_a_rank():
    truth = make_product()
    X = np.abs(np.random.default_rng(1).normal(truth, 0.1))
    X[40:, 20:] = np.nan
    result = nmf(X, 6)
    assert relative_error(result.estimate, truth) < min(0.1, 2 * result.error_estimate)


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_the_error_includes_omitted_components(missing_fraction):
    truth = make_product()
    X = np.where(np.random.default_rng(1).random(truth.shape) < missing_fraction, np.nan, truth)
    result = nmf(X, 2)
    assert result.error_estimate == pytest.approx(relative_error(result.estimate, truth), rel=0.3)
    assert "increase the rank" in result.reason


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
def test_full_rank_is_not_exact():
    assert nmf(np.random.default_rng(0).random((20, 2)), 2).verdict != "exact"


@pytest.mark.parametrize("rank", [None, 3])
def test_a_dense_full_rank_start_is_accepted(rank):
    X = make_product()
    result = nmf(X, rank, start=np.random.default_rng(1).normal(X, 0.1))
    assert (result.verdict, result.rank) == ("exact", 3)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_the_estimator_transforms_under_the_fitted_loss(convert):
    X = make_counts()[0]
    model = NMF(4, loss=KL).fit(convert(X))
    reconstruction = model.inverse_transform(model.transform(convert(X)))
    assert compute_divergence(X, reconstruction) <= compute_divergence(X, model.result_.estimate)


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
def test_the_divergence_estimator_passes_scikit_learn_checks():
    checks = check_estimator(NMF(loss=KL, max_iter=50), on_skip=None)
    assert sum(check["status"] == "passed" for check in checks) > 30
