"""Background separation against rpca and the pixel median."""

import time
from contextlib import redirect_stdout
from io import StringIO

import numpy as np

from altmin import imaging, synthetic
from benchmarks.harness import case, get_data_path, import_peer, print_row, time_runners

CLIPS = {
    "plain": {},
    "changing light": {"light": 0.5},
    "slow objects": {"speed": 0.3},
    "swaying": {"sway": 2.0},
    "noisy": {"noise": 20.0},
    "all three, in colour": {"light": 0.4, "speed": 0.4, "sway": 1.0, "colour": True},
}


def compute_f1(foreground_mask, truth):
    return 2 * (foreground_mask & truth).sum() / (foreground_mask.sum() + truth.sum())


def compute_best_f1(residual, truth, scored_mask=True):
    """Return the highest F1 over thresholds on `residual`, for a peer that returns no mask."""
    magnitudes = np.abs(residual).reshape(*truth.shape, -1).mean(3)
    return max(
        compute_f1((magnitudes > threshold) & scored_mask, truth) for threshold in range(15, 65, 5)
    )


def stream_foreground(frames):
    return np.concatenate([result.foreground for result in imaging.stream_background(iter(frames))])


@case
def highway():
    """400 frames of 120 × 160 from changedetection.net."""
    clip = np.load(get_data_path("video/highway.npz"))
    frames, truth, scored_mask = clip["frames"], clip["gt"] == 255, clip["gt"] != 170

    def run_altmin():
        result = imaging.separate_background(frames)
        return result.foreground, result.background

    def run_rpca():
        with redirect_stdout(StringIO()):
            model = rpca.RobustPCA(2, verbose=False).fit(frames.reshape(len(frames), -1))
        return frames - (model.low_rank_ + model.mean_).reshape(frames.shape)

    def format_score(output):
        if isinstance(output, tuple):
            return f"F1 {compute_f1(output[0] & scored_mask, truth):.3f}"
        return f"F1 {compute_best_f1(output, truth, scored_mask):.3f}"

    runners = {"altmin": run_altmin, "altmin, streamed": lambda: (stream_foreground(frames),)}
    runners["pixel median"] = lambda: frames - np.median(frames, 0)
    if rpca := import_peer("rpca"):
        runners["rpca, rank 2"] = run_rpca
    seconds = time_runners(runners, format_score, repeats=1)
    print_row("streamed", f"{len(frames) / seconds['altmin, streamed']:.0f} frames a second")


@case
def planted():
    """The mean F1 over five clips of each kind."""
    for name, options in CLIPS.items():
        scores = []
        for seed in range(100, 105):
            frames, _, truth = synthetic.clip(**options, rng=seed)
            masks = imaging.separate_background(frames).foreground, stream_foreground(frames)
            scores.append([*(compute_f1(foreground_mask, truth) for foreground_mask in masks)])
            scores[-1].append(compute_best_f1(frames - np.median(frames, 0), truth))
        print_row(name, "whole {:.3f}, streamed {:.3f}, median {:.3f}".format(*np.mean(scores, 0)))


@case
def large():
    """100 colour frames of 720 × 1280."""
    frames = np.tile(synthetic.clip(100, (90, 160), colour=True, light=0.3).frames, (1, 8, 8, 1))
    start_time = time.perf_counter()
    imaging.separate_background(frames)
    print_row("altmin", f"{len(frames) / (time.perf_counter() - start_time):.0f} frames a second")
