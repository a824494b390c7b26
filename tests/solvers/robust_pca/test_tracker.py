import pickle

import numpy as np
import pytest

from altmin import InputError, SubspaceTracker, synthetic
from altmin.metrics import relative_error, subspace_distance


@pytest.mark.parametrize(("angle", "noise"), [(0.3, 0), (1e-3, 0), (1.4, 0), (0.3, 0.02)])
def test_two_subspace_changes_are_detected_and_tracked(angle, noise):
    problem = synthetic.stream(900, 120, 4, changes=[330, 599], angle=angle, noise=noise)
    tracker = SubspaceTracker().fit(problem.frames[:750]).partial_fit(problem.frames[750:])
    assert tracker.changes == [330, 599]
    assert subspace_distance(tracker.components.T, problem.bases[-1]) < max(noise, 1e-9)
    assert relative_error(tracker.estimate, problem.truth[750:]) < max(noise, 1e-8)
    clean = problem.frames[750:] - tracker.outliers
    assert relative_error(clean, problem.truth[750:]) < max(2 * noise, 1e-8)


def test_batches_of_any_size_give_the_same_subspace():
    frames = synthetic.stream(260, 60, 3, changes=[130], noise=0.01).frames
    batch_tracker, frame_tracker = (
        SubspaceTracker(window=50).fit(frames),
        SubspaceTracker(window=50),
    )
    for index, frame in enumerate(frames):
        assert (frame_tracker.partial_fit(frame).estimate is None) == (index < 49)
    assert batch_tracker.estimate.shape == frames.shape
    assert batch_tracker.changes == frame_tracker.changes == [130]
    assert subspace_distance(batch_tracker.components.T, frame_tracker.components.T) < 1e-9


def test_missing_values_and_a_corrupted_frame_cause_no_change_or_memory_growth():
    problem, rng = synthetic.stream(1500, 80, 3, noise=0.01), np.random.default_rng(1)
    frames = np.where(rng.random(problem.frames.shape) < 0.1, np.nan, problem.frames)
    frames[450], frames[700] = rng.normal(0, 5, 80), np.nan
    tracker, pickle_sizes = SubspaceTracker(), []
    for batch in np.split(frames, 15):
        pickle_sizes.append(len(pickle.dumps(tracker.partial_fit(batch))))
    assert tracker.changes == []
    assert pickle_sizes[-1] < 1.1 * pickle_sizes[2]
    assert relative_error(tracker.estimate, problem.truth[-100:]) < 0.01


def test_integer_images_are_accepted_as_frames():
    problem = synthetic.clip(80, (20, 30), speed=2.5)
    tracker = SubspaceTracker(1, window=40).fit(problem.frames)
    assert relative_error(tracker.estimate, problem.background.reshape(80, -1)) < 0.02


def test_invalid_frame_size_and_window_raise_input_error():
    tracker = SubspaceTracker().partial_fit(np.ones((3, 8)))
    with pytest.raises(InputError, match="Frame 3 has 9 entries"):
        tracker.partial_fit(np.ones(9))
    with pytest.raises(InputError, match="window"):
        SubspaceTracker(10, window=20)


def test_frames_outside_the_subspace_are_not_exact():
    frames, clean, _ = synthetic.stream(500, 60, 2, changes=[230])
    tracker = SubspaceTracker()
    assert tracker.partial_fit(frames[:230]).verdict == "exact"
    tracker.partial_fit(frames[230:260])
    assert not np.allclose(tracker.estimate, clean[230:260])
    assert tracker.verdict != "exact"
    assert tracker.partial_fit(frames[260:450]).verdict != "exact"
    assert tracker.partial_fit(frames[450:]).verdict == "exact"
    assert np.allclose(tracker.estimate, clean[450:])
