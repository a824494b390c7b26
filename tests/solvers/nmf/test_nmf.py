import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.datasets import load_digits
from sklearn.utils.estimator_checks import check_estimator

import altmin
from altmin import InputError, UnreliableWarning, nmf
from altmin.estimators import NMF
from altmin.metrics import relative_error


def make_nonnegative_matrix(rank=4, density=0.6, rng=0):
    rng = np.random.default_rng(rng)
    W, H = (
        rng.random((length, rank)) * (rng.random((length, rank)) < density) for length in (120, 70)
    )
    return W @ H.T


def hide_entries(X, fraction):
    return np.where(np.random.default_rng(1).random(X.shape) < fraction, np.nan, X)


@pytest.mark.parametrize("density", [0.6, 1])
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array, lambda X: hide_entries(X, 0.3)])
def test_an_exact_product_is_recovered_with_its_rank(convert, density):
    X = make_nonnegative_matrix(density=density)
    result = nmf(convert(X))
    assert (result.verdict, result.rank) == ("exact", 4)
    assert relative_error(result.scores @ result.components, X) < 1e-8
    assert min(result.scores.min(), result.components.min()) >= 0


def test_the_digits_avoid_the_common_local_minimum():
    X = load_digits().data
    result = nmf(X, 16)
    assert result.residual == pytest.approx(relative_error(result.estimate, X))
    assert result.residual < 0.258


@pytest.mark.parametrize("missing_fraction", [0, 0.4])
def test_the_error_is_estimated(missing_fraction):
    truth = make_nonnegative_matrix() + 0.2
    X = hide_entries(
        truth + np.random.default_rng(2).normal(0, 0.03, truth.shape), missing_fraction
    )
    result = nmf(X, 5)
    assert result.verdict == "approximate"
    assert result.error_estimate == pytest.approx(relative_error(result.estimate, truth), 0.4)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_result_is_scale_equivariant_and_keeps_single_precision(scale):
    X = (make_nonnegative_matrix() * scale).astype(np.float32)
    result = nmf(X, 4)
    assert result.estimate.dtype == np.float32
    assert relative_error(result.estimate, X) < 1e-5


@pytest.mark.parametrize("method", altmin.methods(nmf))
def test_named_methods_decrease_the_residual_monotonically(method):
    result = nmf(make_nonnegative_matrix(), 4, method=method, max_iter=400)
    assert result.residual < 0.01
    assert (np.diff(result.history.residual) < 1e-9).all()


def test_start_continues_an_earlier_fit():
    initial_result = nmf(make_nonnegative_matrix(), 4, max_iter=2)
    assert (
        nmf(make_nonnegative_matrix(), start=initial_result, max_iter=2).residual
        < initial_result.residual
    )


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_a_negative_entry_is_reported_with_its_index(convert):
    X = make_nonnegative_matrix()
    X[17, 3] = -1e-3
    with pytest.raises(InputError, match="row 17, column 3 is negative"):
        nmf(convert(X))


def test_too_few_entries_are_unreliable():
    with pytest.warns(UnreliableWarning, match="could fit any"):
        nmf(hide_entries(make_nonnegative_matrix(), 0.9), 6, max_iter=20)


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
def test_the_estimator_passes_scikit_learn_checks():
    checks = check_estimator(NMF(), on_skip=None)
    assert sum(check["status"] == "passed" for check in checks) > 30


def test_the_estimator_transforms_rows_with_missing_values():
    X = make_nonnegative_matrix()
    model = NMF().fit(X[:100])
    scores = model.transform(np.vstack([X[100:110], hide_entries(X[110:], 0.5)]))
    assert relative_error(model.inverse_transform(scores), X[100:]) < 1e-6
