import numpy as np
import pytest

from altmin import InputError, UnreliableWarning, synthetic
from altmin.imaging import separate_background, stream_background
from altmin.metrics import relative_error
from benchmarks.imaging.video import CLIPS, compute_f1
from benchmarks.structured.video import make_parked_vehicle


@pytest.mark.parametrize("name", CLIPS)
def test_planted_clips_are_separated(name):
    clip = synthetic.clip(**CLIPS[name], rng=11)
    result = separate_background(clip.frames)
    assert result.foreground.dtype == bool
    assert compute_f1(result.foreground, clip.foreground) > 0.92
    assert relative_error(result.background, clip.background) < (
        0.08 if "sway" in CLIPS[name] else 0.03
    )


def test_a_stream_tracks_changing_light():
    clip, buffer = synthetic.clip(333, light=0.4, speed=0.5), np.empty((60, 80), np.uint8)

    def generate_frames():
        for buffer[:] in clip.frames:
            yield buffer

    results = list(stream_background(generate_frames(), run=40))
    assert [len(run.frames) for run in results] == [40] * 8 + [13]
    assert compute_f1(np.concatenate([run.foreground for run in results]), clip.foreground) > 0.92


def test_the_highway_whole_and_streamed(data_directory):
    clip = np.load(data_directory / "video/highway.npz")
    frames, truth, scored_mask = clip["frames"], clip["gt"] == 255, clip["gt"] != 170
    streamed = np.concatenate([run.foreground for run in stream_background(frames)])
    assert compute_f1(separate_background(frames).foreground & scored_mask, truth) > 0.94
    assert compute_f1(streamed & scored_mask, truth) > 0.94


@pytest.mark.parametrize("noise", [0, 5])
def test_an_empty_scene_has_no_foreground(noise):
    background = synthetic.clip(40, light=0.4).background
    frames = background + np.random.default_rng(0).normal(0, noise, background.shape)
    assert not separate_background(frames).foreground.any()


@pytest.mark.parametrize(
    ("dtype", "scale"), [("u2", 257), ("i2", -128), ("i8", 2**40), ("f4", 1e-6), ("f8", 1e6)]
)
def test_every_type_and_unit_gives_the_same_foreground(dtype, scale):
    frames = synthetic.clip(40).frames
    expected, scaled = (
        separate_background(frames),
        separate_background(frames.astype(dtype) * scale),
    )
    assert compute_f1(scaled.foreground, expected.foreground) > 0.995
    assert relative_error(scaled.background / scale, expected.background) < 1e-3


def test_a_small_window_and_a_threshold_find_a_single_pixel():
    frames = np.random.default_rng(0).normal(100, 1, (30, 20, 20))
    frames[7, 3, 4] += 20
    assert not separate_background(frames).foreground.any()
    foreground_mask = separate_background(frames, window=1, threshold=5).foreground
    assert np.argwhere(foreground_mask).tolist() == [[7, 3, 4]]


@pytest.mark.parametrize("parked_frames", [slice(0, 12), slice(0, 34), slice(14, 48)])
def test_a_parked_object_stays_foreground(parked_frames):
    clip = synthetic.clip(48, (40, 50), speed=4, rng=1)
    frames = clip.frames.astype(float)
    frames[parked_frames, 5:14, 8:22] += 80
    result = separate_background(frames)
    assert relative_error(result.background, clip.background) < 0.02
    assert result.foreground[parked_frames, 6:13, 9:21].mean() > 0.95


def test_a_parked_object_is_not_a_lighting_mode():
    problem = make_parked_vehicle(303)
    result = problem.solve()
    assert result.estimate.rank == 1
    assert problem.compute_error(result.estimate) < 0.03


@pytest.mark.parametrize("sway", [0, 2])
def test_the_error_estimate_includes_scene_motion(sway):
    clip = synthetic.clip(48, (40, 50), sway=sway, rng=1)
    result = separate_background(clip.frames)
    error = relative_error(result.background, clip.background)
    assert error / 2 < result.error_estimate < 2 * error


def test_a_moving_camera_is_unreliable():
    scene = synthetic.clip(1).background[0]
    with pytest.warns(UnreliableWarning, match="camera moves"):
        separate_background([np.roll(scene, shift, 1) for shift in range(50)])


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([np.ones((4, 4))] * 3 + [np.ones((4, 5))], r"Frame 3 has shape \(4, 5\)"),
        ([np.ones((4, 4)), np.full((4, 4), np.nan)], "Frame 1 has a value that is not finite"),
        (np.ones((2, 4, 4)), "3 frames or more"),
        ([], "3 frames or more"),
        (np.ones((9, 9)), "Expected axes"),
        ("clip.mp4", "reads files"),
    ],
)
def test_invalid_frames_raise_input_error(frames, message):
    with pytest.raises(InputError, match=message):
        separate_background(frames)
