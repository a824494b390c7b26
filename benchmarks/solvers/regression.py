"""Reduced-rank regression and multi-label learning against scikit-learn's tuned linear models."""

import warnings

import numpy as np
import scipy.sparse as sp
from joblib import Parallel, delayed
from scipy.special import log_expit
from sklearn.cross_decomposition import PLSRegression
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.model_selection import GridSearchCV

from altmin import metrics, reduced_rank_regression, synthetic
from altmin.estimators import MultiLabelClassifier, ReducedRankRegressor
from benchmarks import datasets
from benchmarks.harness import case, get_data_path, measure_peak_bytes, print_row, time_runners

RIDGES = np.geomspace(1, 1e4, 9)
INVERSE_PENALTIES = (0.1, 0.3, 1, 3, 10)


def load_bibtex_split(path, missing=0.0, seed=0):
    """Return (X, Y, X_test, Y_test), with the fraction `missing` of `Y` hidden."""
    with np.load(path) as file:
        X, X_test = (sp.csr_array(file[name]).astype(float) for name in ("X_train", "X_test"))
        Y = datasets.mask_random_values(file["Y_train"].astype(float), missing, seed)[0]
        return X, Y, X_test, file["Y_test"]


def compute_precisions(scores, Y):
    """Return the precision at 1, 3 and 5, in percent."""
    hits = np.take_along_axis(Y, np.argsort(-scores, 1)[:, :5], 1)
    return [100 * hits[:, :k].mean() for k in (1, 3, 5)]


def fit_each_label(fit, X, Y):
    """Run ``fit(features, label)`` on each label's observed samples, in parallel."""
    observed_mask = ~np.isnan(Y)
    jobs = (delayed(fit)(X[rows], y[rows]) for y, rows in zip(Y.T, observed_mask.T, strict=True))
    return Parallel(-1, prefer="threads")(jobs)


def predict_ridge(alpha, X, Y, X_test):
    return np.transpose(fit_each_label(lambda X, y: Ridge(alpha).fit(X, y).predict(X_test), X, Y))


def predict_tuned_ridge(X, Y, X_test):
    """Select one ridge by leave-one-out error. Labels with missing values are fitted singly."""
    if not np.isnan(Y).any():
        return RidgeCV(RIDGES).fit(X.toarray() if sp.issparse(X) else X, Y).predict(X_test)

    def compute_loo_errors(X, y):
        model = RidgeCV(RIDGES, store_cv_results=True).fit(X, y)
        return model.cv_results_.sum(0)

    sample = Y[:, :: max(len(Y.T) // 20, 1)]
    best_alpha = RIDGES[np.sum(fit_each_label(compute_loo_errors, X, sample), 0).argmin()]
    return predict_ridge(best_alpha, X, Y, X_test)


def predict_tuned_logistic(X, Y, X_test):
    """Select one penalty by the log-loss on a held-out fifth of the samples, and refit."""

    def compute_scores(inverse_penalty, X, Y, X_new):
        def fit(X, y):
            if y.min() == y.max():
                return np.full(X_new.shape[0], 20 * y[0] - 10)
            model = LogisticRegression(
                alpha=1 / inverse_penalty, solver="liblinear", intercept_scaling=3
            )
            return model.fit(X, y).decision_function(X_new)

        return np.transpose(fit_each_label(fit, X, Y))

    def compute_holdout_loss(inverse_penalty):
        prediction = compute_scores(
            inverse_penalty, X[~holdout_mask], Y[~holdout_mask], X[holdout_mask]
        )
        return -np.nansum(log_expit((2 * Y[holdout_mask] - 1) * prediction))

    holdout_mask = np.random.default_rng(0).random(len(Y)) < 0.2
    return compute_scores(min(INVERSE_PENALTIES, key=compute_holdout_loss), X, Y, X_test)


def compare_on_bibtex(missing):
    X, Y, X_test, Y_test = load_bibtex_split(get_data_path("tables/bibtex.npz"), missing)
    runners = {
        "altmin": lambda: MultiLabelClassifier().fit(X, Y).decision_function(X_test),
        "ridge, tuned": lambda: predict_tuned_ridge(X, Y, X_test),
        "logistic regression, tuned": lambda: predict_tuned_logistic(X, Y, X_test),
    }
    format_precisions = "P@1 {:.1f}  P@3 {:.1f}  P@5 {:.1f}".format
    time_runners(runners, lambda scores: format_precisions(*compute_precisions(scores, Y_test)), 1)
    oracle_precisions = [
        compute_precisions(predict_ridge(alpha, X, Y, X_test), Y_test) for alpha in (10, 30, 100)
    ]
    print_row("ridge, best on the test set", format_precisions(*np.max(oracle_precisions, 0)))


@case
def bibtex():
    """4,880 documents, 1,836 words and 159 tags."""
    compare_on_bibtex(0.0)


@case
def bibtex_missing():
    """The same with 80% of the labels missing."""
    compare_on_bibtex(0.8)


@case
def synthetic_labels():
    """500 labels of rank 10 from 100 features, with 80% missing in 2,000 samples."""
    X, Y, truth = synthetic.labels(4000, (100, 500), 10)
    Y_observed, X_test, Y_test = datasets.mask_random_values(Y[:2000], 0.8)[0], X[2000:], Y[2000:]
    bayes_error = np.mean((X_test @ truth > 0) != Y_test)
    runners = {
        "altmin": lambda: MultiLabelClassifier().fit(X[:2000], Y_observed).predict(X_test),
        "ridge, tuned": lambda: predict_tuned_ridge(X[:2000], Y_observed, X_test) > 0.5,
    }
    time_runners(
        runners,
        lambda prediction: (
            f"excess error {100 * (np.mean(prediction != Y_test) - bayes_error):.2f}%"
        ),
        1,
    )


def compare_regressors(X, Y, X_test, Y_test, ranks):
    def fit_tuned_pls():
        return GridSearchCV(PLSRegression(), {"n_components": ranks}, cv=3).fit(X, Y)

    def format_error(model):
        baseline_norm = np.linalg.norm(Y_test - np.nanmean(Y, 0))
        return f"error {np.linalg.norm(model.predict(X_test) - Y_test) / baseline_norm:.3f}"

    runners = {
        "altmin": lambda: ReducedRankRegressor().fit(X, Y),
        "RidgeCV": lambda: RidgeCV(np.geomspace(1e-2, 1e5, 15)).fit(X, Y),
        "PLSRegression, searched": fit_tuned_pls,
    }
    with warnings.catch_warnings(action="ignore"):
        time_runners(runners, format_error, 1)


@case
def synthetic_outputs():
    """Rank 10 under noise as strong as the signal. The error is against noise-free outputs."""
    for samples, shape in (200, (30, 20)), (300, (500, 100)), (5000, (300, 200)):
        print_row(f"{samples} samples", f"{shape[0]} features, {shape[1]} outputs")
        X, Y, truth = synthetic.regression(samples + 1000, shape, 10, noise=1.0)
        compare_regressors(X[:samples], Y[:samples], X[samples:], X[samples:] @ truth, [5, 10, 20])


@case
def digits():
    """The lower half of each digit from its upper half, which is not of low rank."""
    pixels = np.random.default_rng(0).permutation(load_digits().data)
    for samples in 100, 1000:
        print_row(f"{samples} samples", "32 features, 32 outputs")
        train, test = (np.hsplit(subset, 2) for subset in np.split(pixels, [samples]))
        compare_regressors(*train, *test, [2, 5, 10, 20])


@case
def missing_outputs():
    """2,000 samples, 200 features, 300 outputs of rank 10, with 80% missing."""
    X, Y, truth = synthetic.regression(2000, (200, 300), 10, missing=0.8, noise=1.0)
    X_test = np.random.default_rng(1).standard_normal((1000, 200))
    runners = {
        "altmin": lambda: reduced_rank_regression(X, Y).predict(X_test),
        "ridge, tuned": lambda: predict_tuned_ridge(X, Y, X_test),
    }
    time_runners(
        runners,
        lambda prediction: f"error {metrics.relative_error(prediction, X_test @ truth):.3f}",
        1,
    )
    print_row("peak memory", f"{measure_peak_bytes(runners['altmin']) / 1e6:.0f} MB")
