import numpy as np
import pytest

from altmin import matrix_completion
from altmin.estimators import LowRankImputer
from benchmarks import datasets
from benchmarks.datasets import compute_rmse


def check_ratings(train, test, max_rmse):
    result = matrix_completion(train)
    prediction = result.model.predict(test.user, test.item)
    assert result.verdict == "approximate"
    assert compute_rmse(prediction.value, test.rating) <= max_rmse
    assert (
        0.87
        < np.mean(abs(prediction.value - test.rating) < 1.645 * prediction.observation_std)
        < 0.93
    )
    assert result.holdout.rmse == pytest.approx(
        compute_rmse(prediction.value, test.rating), rel=0.04
    )


def test_movielens_latest_small(data_directory):
    check_ratings(*datasets.load_movielens_latest(data_directory / datasets.LATEST), 0.816)


def test_movielens_100k(data_directory):
    if not (data_directory / datasets.U1).exists():
        pytest.skip(f"MovieLens 100K may not be redistributed: put it in {datasets.U1}")
    check_ratings(*datasets.load_movielens_u1(data_directory / datasets.U1), 0.888)


def test_survey(data_directory):
    table = datasets.load_survey(data_directory / datasets.BFI)
    incomplete, holdout_mask = datasets.mask_random_values(table)
    for filled in (
        matrix_completion(incomplete).estimate,
        LowRankImputer().fit_transform(incomplete),
    ):
        assert compute_rmse(np.asarray(filled)[holdout_mask], table[holdout_mask]) <= 1.185


@pytest.mark.parametrize(("method", "max_rms"), [("auto", 1.15), ("variable_projection", 1.084674)])
def test_tracked_points_reach_the_known_minimum(data_directory, method, max_rms):
    tracks = np.loadtxt(data_directory / datasets.DINOSAUR, delimiter=",")
    estimate = matrix_completion(tracks, 4, method=method).estimate.to_dense()
    assert np.sqrt(np.nanmean((estimate - tracks) ** 2)) < max_rms


def test_late_years_of_a_panel_beat_the_common_trend(data_directory):
    panel = datasets.load_panel(data_directory / datasets.PANEL)
    incomplete, mask, baseline = datasets.mask_late_columns(panel, 20, 15)
    predicted = matrix_completion(incomplete).estimate.to_dense()[mask]
    assert compute_rmse(predicted, panel[mask]) < compute_rmse(baseline, panel[mask])
