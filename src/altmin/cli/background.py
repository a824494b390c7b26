"""``altmin background``: write a video's background, its foreground mask and a preview."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from altmin.cli.execution import check_outputs, exit_if_unreliable, print_json, print_verdict
from altmin.cli.options import OutputOptions, Rank, Seed, Workers, create_fit_option
from altmin.core.errors import InputError

if TYPE_CHECKING:
    from altmin.core.arrays import Array
    from altmin.imaging._background.solver import BackgroundResult

# A longer video is processed in batches of at most this many frames, and this many values.
MAX_BATCH_FRAMES = 1000
MAX_BATCH_VALUES = 200_000_000
# The number of background values that are expanded from the factors at a time.
BLOCK_VALUES = 1 << 21


class VideoFormat(StrEnum):
    MP4 = "mp4"
    TIFF = "tif"


def background(
    video: Annotated[
        Path, Argument(help="A video file, a directory of images, a TIFF stack, or an npy file.")
    ],
    *,
    out: Annotated[
        Path,
        Option(
            "--out",
            "-o",
            metavar="DIRECTORY",
            help="Write the background, the foreground and a preview here.",
        ),
    ],
    format: Annotated[
        VideoFormat | None,
        Option(help="Default: MP4 for a video file, and otherwise lossless TIFF."),
    ] = None,
    output_options: OutputOptions,
    rank: Rank = None,
    threshold: Annotated[
        float | None,
        create_fit_option("The minimum foreground difference; estimated if unset."),
    ] = None,
    window: Annotated[
        int, create_fit_option("The width of the foreground's voting window, in pixels; odd.")
    ] = 5,
    seed: Seed = 0,
    workers: Workers = None,
) -> None:
    """Separate a video from a fixed camera into background and moving foreground."""
    from itertools import chain

    from altmin.core.driver import ProgressBar
    from altmin.imaging._background.solver import stream_background
    from altmin.io.video import open_video_writer, read_video
    from altmin.report.video import Preview

    start_time = time.perf_counter()
    source = read_video(video)
    if out.resolve() == video.resolve():
        raise InputError(f"Cannot write into {out}: the results would be read as frames.")
    suffix = format or (VideoFormat.MP4 if source.frame_rate else VideoFormat.TIFF)
    paths = [out / f"background.{suffix}", out / f"foreground.{suffix}", out / "preview.png"]
    if (first_frame := next(source.frames, None)) is None:
        raise InputError(f"{video} contains no frames.")
    out.mkdir(parents=True, exist_ok=True)
    check_outputs(source.files, *paths)
    batch_size = min(MAX_BATCH_FRAMES, MAX_BATCH_VALUES // max(first_frame.size, 1)) or None
    options: dict[str, Any] = {"threshold": threshold, "window": window, "workers": workers}
    results = stream_background(
        chain([first_frame], source.frames), rank, run=batch_size, rng=seed, **options
    )
    preview = Preview()
    frame_count = 0
    foreground_total = 0.0
    worst_summary = None
    with ExitStack() as stack:
        progress_bar = stack.enter_context(ProgressBar("Separating", None))
        write_background, write_foreground = (
            stack.enter_context(open_video_writer(path, source.frame_rate)) for path in paths[:2]
        )
        for result in results:
            for frames, background_frames, foreground in _iter_frame_blocks(result):
                write_background(background_frames)
                write_foreground(foreground.view("uint8") * 255)
                preview.add(frames, background_frames, foreground)
            batch_summary = result.summary()
            frame_count += len(result.frames)
            foreground_total += batch_summary["foreground_share"] * len(result.frames)
            if worst_summary is None or worst_summary["verdict"] != "unreliable":
                worst_summary = batch_summary
            progress_bar.update(f"{frame_count:,} frames")
        preview.save(paths[2])
    assert worst_summary is not None
    summary = {
        name: worst_summary[name]
        for name in ("verdict", "reason", "rank", "noise_level", "threshold")
    }
    summary |= {
        "shape": [frame_count, *first_frame.shape],
        "foreground_share": foreground_total / frame_count,
        "seconds": time.perf_counter() - start_time,
        "out": paths,
    }
    if output_options.json:
        print_json(summary)
    else:
        print_verdict(summary["verdict"], summary["reason"])
        typer.echo(f"{frame_count:,} frames in {summary['seconds']:.1f} s.")
        typer.echo("\n".join(f"Wrote {typer.format_filename(path)}" for path in paths))
    exit_if_unreliable(summary["verdict"], output_options)


def _iter_frame_blocks(result: "BackgroundResult") -> Iterator[tuple["Array", "Array", "Array"]]:
    """Yield blocks of frames, their background in the same dtype, and their foreground mask."""
    import numpy as np

    from altmin.core.arrays import iter_slices

    frames = result.frames
    estimate = result.estimate
    for rows in iter_slices(len(frames), max(BLOCK_VALUES // frames[0].size, 1)):
        block: Array = np.dot(estimate.left[rows], estimate.right.T).reshape(frames[rows].shape)
        if frames.dtype.kind in "iu":
            limits = np.iinfo(frames.dtype)
            block = block.astype(float if limits.bits > 16 else block.dtype, copy=False)
            block = block.round().clip(limits.min, limits.max).astype(frames.dtype)
        yield frames[rows], block, result.foreground[rows]
