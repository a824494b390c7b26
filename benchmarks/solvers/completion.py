"""Matrix completion compared with myfm, cmfrec, implicit and scikit-learn."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stderr
from functools import partial
from io import StringIO
from unittest import mock

import numpy as np
import pandas as pd
import scipy.sparse as sp
from threadpoolctl import threadpool_limits

import altmin
from altmin import matrix_completion, metrics, synthetic
from altmin.solvers.completion import variational_bayes
from benchmarks import datasets
from benchmarks.datasets import compute_rmse
from benchmarks.harness import (
    case,
    get_data_path,
    import_peer,
    measure_peak_bytes,
    print_row,
    time_runners,
)


def make_altmin_runner(train, test):
    return lambda: matrix_completion(train).model.predict(test.user, test.item).value


def make_cmfrec_runner(cmfrec, train, test):
    renamed = train.set_axis(["UserId", "ItemId", "Rating"], axis=1)
    low, high = train.rating.min(), train.rating.max()
    return lambda: (
        cmfrec.CMF(verbose=False).fit(renamed).predict(test.user, test.item).clip(low, high)
    )


def make_myfm_runner(myfm, train, test):
    """Rank 16 and 200 Gibbs steps, with grouped priors and implicit features on both axes."""
    combined = pd.concat([train, test])
    codes = [pd.factorize(combined[name])[0] for name in ("user", "item")]
    count = len(train)
    shape = [axis_codes.max() + 1 for axis_codes in codes]
    rated = sp.csr_matrix((np.ones(count), [axis_codes[:count] for axis_codes in codes]), shape)
    blocks = [
        sp.hstack([sp.eye(m.shape[0]), m.multiply(np.maximum(m.sum(1).A, 1) ** -0.5)], "csr")
        for m in (rated, rated.T)
    ]

    ratings = np.array(train.rating, float)

    def build_relations(rows):
        return [
            myfm.RelationBlock(axis_codes[rows], b)
            for axis_codes, b in zip(codes, blocks, strict=True)
        ]

    def run():
        options = {"n_iter": 200, "n_kept_samples": 190, "group_shapes": shape + shape[::-1]}
        with redirect_stderr(StringIO()):
            model = myfm.MyFMRegressor(16).fit(
                None, ratings, build_relations(slice(count)), **options
            )
        return model.predict(None, build_relations(slice(count, None))).clip(1, 5)

    return run


def compare_with_peers(train, test, peers, repeats):
    runners = {"altmin": make_altmin_runner(train, test)}
    runners |= {
        name: make(module, train, test)
        for name, make in peers.items()
        if (module := import_peer(name))
    }
    time_runners(
        runners, lambda predicted: f"RMSE {compute_rmse(predicted, test.rating):.4f}", repeats
    )


@case
def movielens():
    """Fit and predict MovieLens 100K's fold u1, and then latest-small."""
    peers = {"myfm": make_myfm_runner, "cmfrec": make_cmfrec_runner}
    compare_with_peers(*datasets.load_movielens_u1(get_data_path(datasets.U1)), peers, 2)
    compare_with_peers(
        *datasets.load_movielens_latest(get_data_path(datasets.LATEST)),
        {"cmfrec": make_cmfrec_runner},
        3,
    )


@case
def spam():
    """Fold u1 with 5% of the training ratings replaced by 1 or 5."""
    train, test = datasets.load_movielens_u1(get_data_path(datasets.U1))
    runners = {
        f"robust={robust}": partial(
            matrix_completion, datasets.corrupt_ratings(train), robust=robust
        )
        for robust in (False, True)
    }

    def format_score(result):
        predictions = result.model.predict(test.user, test.item).value
        return f"RMSE {compute_rmse(predictions, test.rating):.4f}"

    time_runners(runners, format_score, 1)


@case
def whole_fit():
    """Fit 4.5 million simulated ratings from a data frame, and predict the other half million."""
    coo = datasets.simulate_ratings().tocoo()
    frame = pd.DataFrame({"user": coo.row, "item": coo.col, "rating": coo.data})
    compare_with_peers(*datasets.split_ratings(frame, 0.9), {"cmfrec": make_cmfrec_runner}, 3)


@case
def sweep():
    """One sweep at rank 32 over 5 million ratings in float32: the median between callbacks."""
    matrix = datasets.simulate_ratings()
    steps = 6
    coo_matrix = sp.coo_matrix(matrix)
    cmfrec, implicit = import_peer("cmfrec"), import_peer("implicit")

    def time_altmin():
        return np.median(np.diff(matrix_completion(matrix, 32, max_iter=steps).history.seconds))

    def time_altmin_three_steps():
        """The peers take three CG steps per row, and altmin takes one by default."""
        run_sweep = variational_bayes.run_sweep
        with mock.patch.object(
            variational_bayes, "run_sweep", lambda *args, **_: run_sweep(*args[:4], cg_steps=3)
        ):
            return time_altmin()

    def time_cmfrec():
        def time_fit(niter):
            options = {"finalize_chol": False, "precompute_for_predictions": False}
            model = cmfrec.CMF(k=32, niter=niter, verbose=False, **options)
            start_time = time.perf_counter()
            model.fit(coo_matrix)
            return time.perf_counter() - start_time

        return (time_fit(1 + steps) - time_fit(1)) / steps

    def time_implicit():
        seconds = []
        with threadpool_limits(1, "blas"):
            model = implicit.als.AlternatingLeastSquares(32, iterations=steps, use_gpu=False)
            model.fit(
                coo_matrix.tocsr(), False, lambda step, elapsed, loss: seconds.append(elapsed)
            )
        return np.median(seconds)

    runners = {
        "altmin": time_altmin,
        "altmin, three CG steps": time_altmin_three_steps,
        "cmfrec": cmfrec and time_cmfrec,
        "implicit": implicit and time_implicit,
    }
    runners = {name: run for name, run in runners.items() if run}
    medians = np.median([[run() for run in runners.values()] for _ in range(3)], axis=0)
    for name, median in zip(runners, medians, strict=True):
        print_row(name, f"{median:9.4f} s {median / medians[0]:7.1f}×")


@case
def survey():
    """Impute a held-out fifth of the bfi survey."""
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401
    from sklearn.impute import IterativeImputer

    table = datasets.load_survey(get_data_path(datasets.BFI))
    incomplete, holdout_mask = datasets.mask_random_values(table)
    runners = {
        "matrix_completion": lambda: matrix_completion(incomplete).estimate.to_dense(),
        "LowRankImputer": lambda: altmin.estimators.LowRankImputer().fit_transform(incomplete),
        "IterativeImputer": lambda: IterativeImputer().fit_transform(incomplete),
    }
    with warnings.catch_warnings(action="ignore"):
        time_runners(
            runners,
            lambda filled: f"RMSE {compute_rmse(filled[holdout_mask], table[holdout_mask]):.4f}",
            5,
        )


@case
def exact():
    """Recoveries of 1000 × 1000 at rank 5, which is not given, in 20 trials."""
    for condition in (10, 1e5):
        for oversampling in (1.5, 1.3, 1.2):
            options = {"oversampling": oversampling, "condition": condition}
            errors = []
            for seed in range(100, 120):
                observed, truth = synthetic.completion((1000, 1000), 5, rng=seed, **options)
                with warnings.catch_warnings(action="ignore"):
                    errors.append(
                        metrics.relative_error(matrix_completion(observed).estimate, truth)
                    )
            print_row(
                f"κ = {condition:g}, oversampling {oversampling}", sum(e < 1e-6 for e in errors)
            )


@case
def scale():
    """Time and memory for 5 and 50 million ratings in float32."""
    small, large = datasets.simulate_ratings(), datasets.simulate_ratings(10)
    runners = {
        "5 million": lambda: matrix_completion(small),
        "50 million": lambda: matrix_completion(large),
    }
    time_runners(
        runners, lambda result: f"{result.iterations} steps, RMSE {result.holdout.rmse:.4f}", 1
    )
    print_row("bytes a rating", f"{measure_peak_bytes(runners['50 million']) / large.nnz:.1f}")


@case
def first_call():
    """A new process, with nothing compiled and then with the cache."""
    for name, size in (("small", 200), ("large", 3000), ("larger", 20000)):
        script = (
            f"import altmin; p = altmin.synthetic.completion(({size}, {size}), 4, noise=0.3); "
            "altmin.matrix_completion(p.observed)"
        )
        with tempfile.TemporaryDirectory() as cache:
            for state in ("first", "cached"):
                start_time = time.perf_counter()
                environment = os.environ | {"NUMBA_CACHE_DIR": cache}
                subprocess.run([sys.executable, "-c", script], env=environment, check=True)
                print_row(f"{name}, {state}", f"{time.perf_counter() - start_time:9.2f} s")


@case
def band():
    """Exact recoveries of 60 × 60 at rank 3 from a band of half-width 6, in 20 trials."""
    rows, cols = np.indices((60, 60))
    for rank in 3, None:
        exact_count = 0
        for seed in range(100, 120):
            truth = synthetic.low_rank((60, 60), 3, rng=seed).to_dense()
            with warnings.catch_warnings(action="ignore"):
                result = matrix_completion(np.where(abs(rows - cols) <= 6, truth, np.nan), rank)
            error = metrics.relative_error(result.estimate, truth)
            exact_count += result.verdict == "exact" and error < 1e-6
        print_row(f"rank={rank}", exact_count)


@case
def tracks():
    """The RMS residual of the trimmed Dinosaur sequence at rank 4, whose minimum is 1.084673."""
    observed = np.loadtxt(get_data_path(datasets.DINOSAUR), delimiter=",")
    for method, seed in [("auto", 0), *(("variable_projection", seed) for seed in range(10))]:
        with warnings.catch_warnings(action="ignore"):
            result = matrix_completion(observed, 4, method=method, rng=seed)
        rms = np.sqrt(np.nanmean((result.estimate.to_dense() - observed) ** 2))
        print_row(f"{method}, rng={seed}", f"{rms:.6f} in {result.iterations} steps")


@case
def panel():
    """Log GDP with the last 15 years of 20 countries hidden, in 10 trials."""
    table = datasets.load_panel(get_data_path(datasets.PANEL))
    errors = []
    for seed in range(10):
        incomplete, mask, baseline = datasets.mask_late_columns(table, 20, 15, seed)
        predicted = matrix_completion(incomplete).estimate.to_dense()[mask]
        errors.append([compute_rmse(values, table[mask]) for values in (predicted, baseline)])
    model_errors, baseline_errors = np.transpose(errors)
    print_row(
        "altmin", f"{model_errors.mean():.3f}, lower in {sum(model_errors < baseline_errors)}"
    )
    print_row("last value plus the others' trend", f"{baseline_errors.mean():.3f}")


@case
def high_rank():
    """Peak memory for rank 100 on MovieLens latest-small."""
    train, _ = datasets.load_movielens_latest(get_data_path(datasets.LATEST))
    peak_bytes = measure_peak_bytes(lambda: matrix_completion(train, 100))
    print_row("rank=100", f"{peak_bytes / 1e6:.0f} MB")
