import numpy as np
import pytest

from altmin.core import holdout


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("count", "expected"), [(4, 0), (100, 20), (2000, 200), (8000, 400), (10**6, 500)]
)
def test_holdout_size_has_four_regimes(count, expected):
    size = holdout.compute_holdout_size(count, divisor=20, target_size=200, max_size=500)
    assert size == expected


def test_random_selection_has_no_repeats(rng):
    candidates = np.arange(0, 100, 2)
    selected = set(holdout.select_random(candidates, 40, rng))
    assert len(selected) == 40
    assert selected < set(candidates)


def test_stratified_selection_covers_every_stratum(rng):
    keys = rng.permutation(np.repeat(np.arange(5), 20))
    assert np.bincount(keys[holdout.select_stratified(keys, 10, rng)]).tolist() == [2] * 5


def test_evenly_spaced_selection():
    assert holdout.select_evenly_spaced(30, 3, offset=0.45).tolist() == [4, 14, 24]
    assert holdout.select_evenly_spaced(3, 0, offset=0.45).size == 0


def test_no_group_loses_every_item(rng):
    groups = np.repeat(np.arange(1000), 2)
    losses = np.bincount(groups, holdout.select_within_groups(groups, 0.5, rng))
    assert losses.max() == 1
    assert losses.mean() == pytest.approx(0.5, abs=0.05)


def test_folds_partition_the_items(rng):
    folds = holdout.split_folds(10, 4, rng)
    assert [len(fold) for fold in folds] == [4, 4, 2]
    assert sorted(np.concatenate(folds)) == list(range(10))


def test_equal_models_pass_at_the_nominal_rate(rng):
    passes = [holdout.beats_baseline(*rng.standard_normal((2, 200)) ** 2) for _ in range(2000)]
    assert np.mean(passes) == pytest.approx(0.023, abs=0.012)


def test_a_consistent_gain_must_exceed_min_gain():
    baseline = np.ones(50)
    assert holdout.beats_baseline(0.99 * baseline, baseline)
    assert not holdout.beats_baseline(0.999 * baseline, baseline)
    assert holdout.beats_baseline(0.999 * baseline, baseline, min_gain=0)


def test_a_decisive_gain_passes_despite_a_heavy_tail():
    baseline = np.array([1000.0, 1, 1, 1])
    assert holdout.beats_baseline(np.ones(4), baseline)
    assert not holdout.beats_baseline(np.ones(4), baseline, decisive_gain=None)


def test_negated_scores_use_the_magnitude_of_the_baseline():
    baseline = -np.ones(50)
    assert holdout.beats_baseline(1.01 * baseline, baseline)
    assert not holdout.beats_baseline(1.001 * baseline, baseline)


def test_one_item_or_a_perfect_baseline_is_never_beaten():
    assert not holdout.beats_baseline(np.zeros(1), np.ones(1))
    assert not holdout.beats_baseline(np.zeros(9), np.zeros(9))


@pytest.mark.parametrize(("count", "expected"), [(0.5, False), (10, False), (1000, True)])
def test_counts_are_equivalent_to_repeated_losses(count, expected):
    losses = np.array([0.5, 1.3])
    assert holdout.beats_baseline(losses, np.ones(2), counts=np.full(2, count)) == expected
    assert holdout.beats_baseline(losses.repeat(int(count)), np.ones(2 * int(count))) == expected
