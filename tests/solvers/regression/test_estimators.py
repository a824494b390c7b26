import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import expit
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeCV
from sklearn.utils.estimator_checks import parametrize_with_checks

import altmin
from altmin import synthetic
from altmin.estimators import MultiLabelClassifier, ReducedRankRegressor
from benchmarks.datasets import mask_random_values
from benchmarks.solvers.regression import compute_precisions, load_bibtex_split, predict_tuned_ridge


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
@parametrize_with_checks([ReducedRankRegressor(), MultiLabelClassifier()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_regressor_fits_and_scores_with_missing_values():
    X, Y, truth = synthetic.regression(200, (10, 8), 2, missing=0.4)
    model = ReducedRankRegressor().fit(X, Y + 3)
    np.testing.assert_allclose(model.coef_.T, truth.to_dense(), atol=1e-8)
    np.testing.assert_allclose(model.intercept_, 3)
    assert model.score(X, Y + 3) == pytest.approx(1)


@pytest.mark.parametrize("samples", [30, 100, 1000])
@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
def test_regressor_matches_ridge_on_full_rank_data(samples):
    pixels = np.random.default_rng(0).permutation(load_digits().data)
    train, (X, Y) = (np.hsplit(subset, 2) for subset in np.split(pixels, [samples]))
    models = ReducedRankRegressor(), RidgeCV(np.geomspace(1, 1e5, 11))
    altmin_error, ridge_error = (
        np.linalg.norm(model.fit(*train).predict(X) - Y) for model in models
    )
    assert altmin_error < 1.02 * ridge_error


def test_planted_labels_have_under_half_the_excess_error_of_ridge():
    X, Y, truth = synthetic.labels(2000, (40, 150), 5, rng=3)
    Y_observed, X_test, Y_test = mask_random_values(Y[:1000], 0.8)[0], X[1000:], Y[1000:]
    model = MultiLabelClassifier().fit(X[:1000], Y_observed)
    predictions = (
        model.predict(X_test),
        predict_tuned_ridge(X[:1000], Y_observed, X_test) > 0.5,
        X_test @ truth > 0,
    )
    altmin_error, ridge_error, bayes_error = (
        np.mean(prediction != Y_test) for prediction in predictions
    )
    assert model.rank_ == 5
    assert altmin_error - bayes_error < (ridge_error - bayes_error) / 2
    assert np.abs(model.predict_proba(X_test) - expit(X_test @ truth)).mean() < 0.08


@pytest.mark.parametrize(
    ("missing", "ridge_precisions"), [(0, [64.5, 39.6, 29.2]), (0.8, [57.4, 33.0, 24.2])]
)
def test_bibtex_precision_exceeds_the_best_ridge(data_directory, missing, ridge_precisions):
    X, Y, X_test, Y_test = load_bibtex_split(data_directory / "tables/bibtex.npz", missing)
    scores = MultiLabelClassifier().fit(X, Y).decision_function(X_test)
    assert np.all(np.array(compute_precisions(scores, Y_test)) > ridge_precisions)


def test_labels_with_one_feature_each_get_specific_weights():
    X = sp.csr_array(np.random.default_rng(0).random((600, 60)) < 0.05).astype(float)
    model = MultiLabelClassifier(rank=2).fit(X[:400], X[:400, :40])
    assert model.result_.label_weights is not None
    assert model.score(X[400:], X[400:, :40]) > 0.95


def test_scores_coefficients_and_top_k_agree():
    X, Y, _ = synthetic.labels(300, (10, 12), 2)
    model = MultiLabelClassifier().fit(X, Y)
    scores = model.decision_function(X)
    np.testing.assert_allclose(scores, X @ model.coef_.T + model.intercept_, atol=1e-9)
    np.testing.assert_array_equal(model.top_k(X, 3), np.argsort(-scores, 1)[:, :3])
    assert model.top_k(X, 99).shape == (300, 12)


def test_degenerate_features_and_labels_do_not_change_predictions():
    X, Y, _ = synthetic.labels(400, (10, 20), 2)
    degenerate_features = np.column_stack(
        [(X + 100) * np.geomspace(1e-8, 1e8, 10), X[:, :2], np.ones(400)]
    )
    padded = np.column_stack([Y, np.zeros(400), np.ones(400), np.full(400, np.nan)])
    probabilities = (
        MultiLabelClassifier().fit(degenerate_features, padded).predict_proba(degenerate_features)
    )
    assert (
        np.abs(probabilities[:, :20] - MultiLabelClassifier().fit(X, Y).predict_proba(X)).mean()
        < 0.01
    )
    assert probabilities[:, 20].max() < 0.05 < 0.95 < probabilities[:, 21].min()


def test_shuffled_labels_are_unreliable():
    X, Y, _ = synthetic.labels(400, (10, 20), 2)
    with pytest.warns(altmin.UnreliableWarning, match="no significant gain"):
        MultiLabelClassifier().fit(X, Y[::-1])


@pytest.mark.parametrize(
    ("Y", "message"),
    [
        ([[1, -1], [0, 1], [1, 0]], "-1 at row 0, column 1"),
        ([[1, 2], [3], []], "MultiLabelBinarizer"),
        ([[1, 0], [0, 1]], "one row for each sample"),
        ([1, 1, 1], "one class"),
    ],
)
def test_invalid_labels_raise_input_error(Y, message):
    with pytest.raises(altmin.InputError, match=message):
        MultiLabelClassifier().fit(np.eye(3), Y)
