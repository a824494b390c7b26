import json
import sys

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from altmin import synthetic
from altmin.cli import app
from altmin.io.video import open_video_writer, read_video
from altmin.metrics import relative_error
from benchmarks.imaging.video import compute_f1


def invoke_background(*arguments):
    return CliRunner().invoke(app, ["background", *map(str, arguments)])


def save_clip(path, frames):
    if path.suffix == ".npy":
        np.save(path, frames)
    elif path.suffix:
        with open_video_writer(path, 10) as append:
            append(frames)
    else:
        path.mkdir()
        for index, frame in enumerate(frames):
            Image.fromarray(frame).save(path / f"shot {index}.PNG")
    return path


def load_clip(path):
    return np.array(list(read_video(path).frames))


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("name", ["clip: 1.mp4", "clip.tif", "clip.npy", "shots"])
def test_every_source_gives_both_parts_and_a_preview(tmp_path, monkeypatch, name, colour):
    monkeypatch.setattr(sys.modules["altmin.cli.background"], "MAX_BATCH_FRAMES", 30)
    clip, output_directory = synthetic.clip(45, colour=colour, speed=3), tmp_path / "new" / "out"
    summary = json.loads(
        invoke_background(
            save_clip(tmp_path / name, clip.frames), "-o", output_directory, "--json"
        ).stdout
    )
    assert (summary["verdict"], summary["shape"][:3]) == ("approximate", [45, 60, 80])
    suffix = "mp4" if name.endswith("mp4") else "tif"
    background, mask = (
        load_clip(output_directory / f"{part}.{suffix}") for part in ("background", "foreground")
    )
    assert compute_f1(mask.reshape(45, 60, 80, -1)[..., 0] > 127, clip.foreground) > 0.9
    grey = [part.reshape(45, 60, 80, -1).mean(3) for part in (background, clip.background)]
    assert relative_error(*grey) < 0.08
    assert Image.open(output_directory / "preview.png").height == 180


def test_a_long_mask_round_trips_through_mp4(tmp_path):
    masks = synthetic.clip(400, (120, 160)).foreground
    written = save_clip(tmp_path / "mask.mp4", masks.view(np.uint8) * 255)
    assert compute_f1(load_clip(written)[..., 0] > 127, masks) > 0.999


def test_uint16_input_gives_uint16_output(tmp_path):
    clip = synthetic.clip(30, speed=3)
    assert not invoke_background(
        save_clip(tmp_path / "in.tif", clip.frames * np.uint16(257)), "-o", tmp_path
    ).exit_code
    background = load_clip(tmp_path / "background.tif")
    assert background.dtype == np.uint16
    assert relative_error(background / 257, clip.background) < 0.02


def test_a_mismatched_or_unreadable_image_is_reported(tmp_path):
    input_directory = save_clip(tmp_path / "shots", synthetic.clip(12).frames)
    Image.new("L", (10, 10)).save(input_directory / "shot 10.PNG")
    assert (
        "shot 10.PNG is 10 × 10"
        in invoke_background(input_directory, "-o", tmp_path / "out").stderr
    )
    (input_directory / "shot 9.PNG").write_text("not a picture")
    assert (
        "shot 9.PNG cannot be read"
        in invoke_background(input_directory, "-o", tmp_path / "out").stderr
    )
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("damage", ["truncated", "corrupted", "text"])
def test_an_undecodable_video_is_reported_and_preserves_earlier_output(tmp_path, damage):
    video = save_clip(tmp_path / "clip.mp4", synthetic.clip(40).frames)
    content, third = video.read_bytes(), video.stat().st_size // 3
    corrupted = content[:third] + b"\xff" * third + content[2 * third :]
    video.write_bytes(
        {"truncated": content[:third], "corrupted": corrupted, "text": b"hello"}[damage]
    )
    (tmp_path / "background.mp4").write_text("earlier")
    invocation = invoke_background(video, "-o", tmp_path)
    assert (invocation.exit_code, "clip.mp4 cannot be decoded" in invocation.stderr) == (1, True)
    assert (tmp_path / "background.mp4").read_text() == "earlier"


def test_the_input_is_never_overwritten(tmp_path):
    video = save_clip(tmp_path / "background.tif", synthetic.clip(5).frames)
    assert "also an input" in invoke_background(video, "-o", tmp_path).stderr
    assert "read as frames" in invoke_background(tmp_path, "-o", tmp_path).stderr
