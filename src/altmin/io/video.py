"""Streaming video input and output: video files, directories of images, TIFF stacks and arrays."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.core.extras import import_optional
from altmin.io.images.arrays import (
    TIFF_SUFFIXES,
    list_files,
    open_arrays,
    read_array,
    select_array_name,
)
from altmin.io.options import check_array_size
from altmin.io.storage.atomic import atomic_write, attribute_write_errors

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".pgm", ".ppm", ".webp", *TIFF_SUFFIXES)
ARRAY_SUFFIXES = (".npy", ".npz", ".mat")
# Frames per second, where the source specifies none.
DEFAULT_FRAME_RATE = 25.0
# A playlist, whatever its name, must not make FFmpeg reach the network.
_FILE_PROTOCOL_ONLY = ["-protocol_whitelist", "file"]


@dataclass(frozen=True)
class VideoSource:
    frames: Iterator[Array]
    """Each is (y, x) or (y, x, colour), and all are of one shape and type."""
    files: list[Path]
    frame_rate: float | None = None
    """Frames per second, for a video file."""


def read_video(path: Path | str) -> VideoSource:
    """Open the video at `path`. Frames are decoded lazily."""
    path = Path(path)
    path.stat()
    if path.is_dir():
        if not (files := list_files(path, IMAGE_SUFFIXES)):
            raise InputError(f"{path} holds no images ({', '.join(IMAGE_SUFFIXES)}).")
        return VideoSource(_iter_uniform_frames(files), files)
    if path.suffix.lower() in TIFF_SUFFIXES:
        return VideoSource(_iter_uniform_frames([path]), [path])
    if path.suffix.lower() in ARRAY_SUFFIXES:
        arrays = open_arrays(path)
        name = select_array_name(path, arrays, ("frames", "video"), "the name frames in the file")
        return VideoSource(iter(np.atleast_1d(read_array(path, name, arrays))), [path])
    ffmpeg = import_optional("imageio_ffmpeg", "imaging", f"Reading {path}")
    try:
        with closing(
            ffmpeg.read_frames(f"file:{path}", input_params=_FILE_PROTOCOL_ONLY)
        ) as reader:
            metadata = next(reader)
    except (OSError, IndexError, AttributeError):
        raise InputError(f"{path} cannot be decoded: it is damaged, or is not a video.") from None
    is_grey = metadata["pix_fmt"].startswith("gray")
    return VideoSource(
        _decode_frames(path, ffmpeg.get_ffmpeg_exe(), is_grey),
        [path],
        metadata["fps"] or DEFAULT_FRAME_RATE,
    )


def _decode_frames(path: Path, ffmpeg: str, is_grey: bool) -> Iterator[Array]:
    """Decode in an FFmpeg subprocess: only its exit code distinguishes corruption from the end."""
    source = ["-xerror", *_FILE_PROTOCOL_ONLY, "-i", f"file:{path}", "-fps_mode", "passthrough"]
    codec_options = (
        ["-pix_fmt", "gray", "-c:v", "pgm"] if is_grey else ["-pix_fmt", "rgb24", "-c:v", "ppm"]
    )
    frame_count = 0
    with _run_ffmpeg([ffmpeg, *source, *codec_options, "-f", "image2pipe", "-"], "stdout") as (
        pipe,
        wait_for_error,
    ):
        while pipe.readline():
            width, height = map(int, pipe.readline().split())
            pipe.readline()  # The last line of the PNM header: the maximum value.
            frame = np.empty((height, width) if is_grey else (height, width, 3), np.uint8)
            if pipe.readinto(frame) < frame.size:  # type: ignore[attr-defined]
                break
            frame_count += 1
            yield frame
        if error_message := wait_for_error():
            raise InputError(f"{path} cannot be decoded past frame {frame_count}: {error_message}")


@contextmanager
def _run_ffmpeg(command: list[str], stream: str) -> Iterator[tuple[IO[bytes], Callable[[], str]]]:
    """Yield FFmpeg's `stream`, and a function that waits for exit and returns any error message."""
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, stream: subprocess.PIPE}
    arguments = [command[0], "-nostdin", "-v", "error", *command[1:]]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(arguments, stderr=log, **pipes) as process,
    ):

        def wait_for_error() -> str:
            process.communicate()
            log.seek(0)
            lines = log.read().decode(errors="replace").splitlines()
            if lines:
                return lines[0].rpartition("] ")[2]
            return "FFmpeg stopped." if process.returncode else ""

        try:
            yield getattr(process, stream), wait_for_error
        finally:
            process.kill()


def _iter_uniform_frames(files: list[Path]) -> Iterator[Array]:
    """Yield the frames of `files`, and raise if one differs from the first in shape or dtype."""
    first_format = None
    for file in files:
        for page, frame in enumerate(_iter_images(file)):
            frame_format = f"{' × '.join(map(str, frame.shape))} of {frame.dtype}"
            if frame_format != (first_format := first_format or frame_format):
                location = f"Page {page + 1} of {file}" if page else file
                raise InputError(
                    f"{location} is {frame_format}, but the first frame is {first_format}."
                )
            yield frame


def _iter_images(file: Path) -> Iterator[Array]:
    is_tiff = file.suffix.lower() in TIFF_SUFFIXES
    reader = import_optional("tifffile" if is_tiff else "PIL.Image", "imaging", f"Reading {file}")
    try:
        with reader.TiffFile(file) if is_tiff else reader.open(file) as opened:
            if is_tiff:
                yield from _iter_tiff_pages(file, opened)
            else:
                is_grey = opened.mode in ("L", "I", "I;16", "F")
                yield np.asarray(opened if is_grey else opened.convert("RGB"))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A corrupt file raises many exception types.
        raise InputError(f"{file} cannot be read as an image: {error}") from None


def _iter_tiff_pages(file: Path, tiff: Any) -> Iterator[Array]:
    # ImageJ gives a large stack a single page header.
    for page in tiff.series[0].asarray(out="memmap") if tiff.series[0].is_truncated else tiff.pages:
        check_array_size(file, page.shape, page.dtype.itemsize)
        frame = page if isinstance(page, np.ndarray) else page.asarray()
        yield np.moveaxis(frame, 0, -1) if getattr(page, "axes", "") == "SYX" else frame


@contextmanager
def open_video_writer(path: Path, rate: float | None) -> Iterator[Callable[[Array], None]]:
    """Yield a function that appends frames to a TIFF stack or MP4 file, written atomically."""
    with atomic_write(path) as temporary:
        open_writer = (
            _open_tiff_writer if path.suffix.lower() in TIFF_SUFFIXES else _open_mp4_writer
        )
        with open_writer(temporary, rate or DEFAULT_FRAME_RATE) as append:
            # Several writers are open at once, so each names its own errors.
            yield attribute_write_errors(path, temporary)(append)


@contextmanager
def _open_tiff_writer(path: Path, rate: float) -> Iterator[Callable[[Array], None]]:
    with import_optional("tifffile", "imaging", "Writing TIFF").TiffWriter(
        path, bigtiff=True
    ) as tiff:

        def append(frames: Array) -> None:
            photometric = "rgb" if frames.shape[3:] >= (3,) else "minisblack"
            for frame in frames:
                tiff.write(frame, contiguous=True, photometric=photometric)

        yield append


@contextmanager
def _open_mp4_writer(path: Path, rate: float) -> Iterator[Callable[[Array], None]]:
    ffmpeg = import_optional("imageio_ffmpeg", "imaging", "Writing MP4").get_ffmpeg_exe()
    # Most players need 4:2:0 chroma subsampling, which requires an even width and height.
    padding_options = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p"]
    codec_options = ["-c:v", "libx264", "-preset", "veryfast", "-crf", "14", f"file:{path}"]
    encoder: list[Any] = []
    with ExitStack() as stack:

        def append(frames: Array) -> None:
            if frames.dtype != np.uint8 or frames.shape[3:] not in ((), (3,)):
                raise InputError("MP4 holds 8-bit grey or RGB frames only. Write TIFF.")
            if not encoder:
                format_options = [
                    "-f",
                    "rawvideo",
                    "-pix_fmt",
                    "gray" if frames.ndim == 3 else "rgb24",
                ]
                size_options = [
                    "-s",
                    f"{frames.shape[2]}x{frames.shape[1]}",
                    "-framerate",
                    str(rate),
                ]
                command = [
                    ffmpeg,
                    "-y",
                    *format_options,
                    *size_options,
                    "-i",
                    "pipe:",
                    *padding_options,
                    *codec_options,
                ]
                encoder.extend(stack.enter_context(_run_ffmpeg(command, "stdin")))
            try:
                encoder[0].write(frames.tobytes())
            except BrokenPipeError:
                raise OSError(f"Cannot write the video: {encoder[1]()}") from None

        yield append
        if encoder and (error_message := encoder[1]()):
            raise OSError(f"Cannot write the video: {error_message}")
