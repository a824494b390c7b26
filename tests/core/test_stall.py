import numpy as np
import pytest

from altmin.core.stall import BatchStallCounter, StallCounter


def record_counts(stall, losses):
    counts = []
    for loss in losses:
        stall.update(loss)
        counts.append(stall.count)
    return counts


@pytest.mark.parametrize(
    ("tracks_minimum", "expected"), [(False, [0, 1, 0, 1, 0]), (True, [0, 1, 2, 3, 0])]
)
def test_small_decreases_add_up_unless_minimum_is_tracked(tracks_minimum, expected):
    stall = StallCounter(0.9, tracks_minimum=tracks_minimum)
    assert record_counts(stall, [100, 94, 88, 120, 50]) == expected


def test_negative_loss_must_decrease():
    assert record_counts(StallCounter(0.9), [-100, -95, -105, -120]) == [0, 1, 2, 0]


def test_forced_reset_raises_reference():
    stall = StallCounter(0.9, reference=1.0, count=4)
    stall.update(5.0, force_reset=True)
    assert (stall.reference, stall.count) == (5.0, 0)


def test_batch_matches_one_counter_per_signal():
    losses = np.random.default_rng(0).lognormal(size=(30, 4))
    expected = [record_counts(StallCounter(0.8, 2.0), column) for column in losses.T]
    batch = BatchStallCounter(0.8, np.full(4, 2.0))
    for row, expected_counts in zip(losses, np.transpose(expected), strict=True):
        batch.update(row)
        np.testing.assert_array_equal(batch.counts, expected_counts)
