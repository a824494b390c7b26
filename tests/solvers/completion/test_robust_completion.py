import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from altmin import matrix_completion, synthetic
from altmin.cli import app
from altmin.metrics import relative_error
from benchmarks import datasets


def make_corrupted_problem(outlier_fraction, magnitude, **options):
    observed, truth = synthetic.completion((200, 150), 3, oversampling=8, condition=3, **options)
    rng = np.random.default_rng(1)
    errors = (
        magnitude * rng.normal(size=observed.nnz) * (rng.random(observed.nnz) < outlier_fraction)
    )
    observed.data += errors
    return observed, truth, errors


@pytest.mark.parametrize(
    ("outlier_fraction", "magnitude", "dtype"),
    [(0, 0, float), (0.1, 5, float), (0.05, 1e6, float), (0.05, 1, complex)],
)
def test_outliers_are_found_and_the_rest_is_exact(outlier_fraction, magnitude, dtype):
    observed, truth, errors = make_corrupted_problem(outlier_fraction, magnitude, dtype=dtype)
    result = matrix_completion(observed, robust=True)
    assert (result.verdict, result.outliers.nnz) == ("exact", np.count_nonzero(errors))
    assert relative_error(result.estimate, truth) < 1e-8
    np.testing.assert_allclose(result.outliers[observed.coords], errors, atol=1e-7)


def test_outliers_add_little_error_to_a_noisy_fit_and_clean_data_has_none():
    clean, truth, _ = make_corrupted_problem(0, 0, noise=0.1)
    clean_result = matrix_completion(clean, robust=True)
    corrupted_result = matrix_completion(make_corrupted_problem(0.1, 5, noise=0.1)[0], robust=True)
    assert clean_result.outliers.nnz == 0
    assert relative_error(corrupted_result.estimate, truth) < 1.4 * relative_error(
        clean_result.estimate, truth
    )


def test_a_row_with_no_redundant_entries_is_not_exact():
    table = synthetic.low_rank((60, 50), 2).to_dense()
    table[7, 2:], table[7, 0] = np.nan, 3
    result = matrix_completion(table, robust=True, noise="shared")
    assert result.verdict == "approximate"
    assert 7 in result.weak_rows


def test_robust_fit_lowers_the_error_from_false_ratings(data_directory):
    train, test = datasets.load_movielens_latest(data_directory / datasets.LATEST)
    fits = [
        matrix_completion(datasets.corrupt_ratings(train), robust=robust)
        for robust in (False, True)
    ]
    plain, robust = (fit.model.predict(test.user, test.item).value for fit in fits)
    assert (
        datasets.compute_rmse(robust, test.rating)
        < datasets.compute_rmse(plain, test.rating) - 0.005
    )


def test_impute_lists_outliers_and_preserves_their_values(tmp_path):
    rng = np.random.default_rng(0)
    scores = synthetic.low_rank((400, 12), 2).to_dense() + 0.5 * rng.normal(size=(400, 12))
    answers = pd.DataFrame((scores + 3).round().clip(1, 5), columns=list("abcdefghijkl"))
    answers = answers.mask(rng.random(answers.shape) < 0.1)
    answers.loc[10, "c"], answers.loc[200, "k"] = 55, 9
    answers.to_csv(source := tmp_path / "survey.csv", index=False)
    out, outliers_path = tmp_path / "filled.csv", tmp_path / "cells.csv"
    command = ["impute", str(source), "--out", str(out), "--robust"]
    invocation = CliRunner().invoke(app, [*command, "--json", "--distrusted", str(outliers_path)])
    cells = [tuple(cell.values())[:3] for cell in json.loads(invocation.stdout)["distrusted"]]
    assert cells[:2] == [(12, "c", 55), (202, "k", 9)]
    assert len(cells) == len(pd.read_csv(outliers_path)) < 12
    assert pd.read_csv(out).loc[10, "c"] == 55
    assert pd.read_csv(out).drop(10).c.max() <= 5
    assert "line 12, column c: 55, expected" in CliRunner().invoke(app, command).stdout
