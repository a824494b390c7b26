"""ISMRMRD (Inati et al., 2017): an XML header and one record for each readout, in HDF5."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.io.images.arrays import open_hdf5
from altmin.io.images.raw_scan import RawScan, transform_readout_axis
from altmin.io.options import check_array_size

# Flags are numbered from 1. Noise, navigators, feedback and dummy scans are not image data.
CALIBRATION_FLAG = 20
CALIBRATION_AND_IMAGE_FLAG = 21
REVERSED_FLAG = 22
NON_IMAGING_FLAGS = (19, 23, 24, 26, 27, 28, 29, 30, 31)
# Each combination of these counters is one frame.
FRAME_COUNTERS = ("set", "contrast", "repetition", "phase")
# The format counts encoding steps in 16 bits.
MAX_SIDE = 65_535


@dataclass(frozen=True)
class Header:
    """The first encoding. Its vectors are (x, y, z), and x is the readout."""

    encoding: ElementTree.Element

    @classmethod
    def parse(cls, path: Path, xml: Any) -> "Header":
        try:
            encoding = ElementTree.fromstring(np.ravel(xml)[0]).find("{*}encoding")
            if encoding is None or cls(encoding).get_vector("encodedSpace/matrixSize").min() < 1:
                raise ValueError("it gives no encoded matrix size")
            for tag_path in product(
                ("encodedSpace", "reconSpace"), ("matrixSize", "fieldOfView_mm")
            ):
                if not (np.abs(cls(encoding).get_vector("/".join(tag_path))) <= MAX_SIDE).all():
                    raise ValueError(
                        f"its {'/'.join(tag_path)} is not a size of up to {MAX_SIDE:,}"
                    )
        except (ElementTree.ParseError, ValueError, TypeError, IndexError) as error:
            raise InputError(f"The ISMRMRD header of {path} cannot be read: {error}.") from None
        return cls(encoding)

    def get_text(self, tag_path: str, default: str = "") -> str:
        query = "/".join(f"{{*}}{tag}" for tag in tag_path.split("/"))
        return (self.encoding.findtext(query) or default).strip()

    def get_vector(self, tag_path: str) -> Array:
        default = "1" if tag_path.endswith("Size") else "0"
        return np.array([float(self.get_text(f"{tag_path}/{axis}", default)) for axis in "xyz"])

    def compute_geometry(self, grid_shape: Array) -> tuple[Array, Array | None]:
        """Return the part of `grid_shape` within the field of view, and the voxel size if known."""
        encoded, reconstructed = (
            self.get_vector(f"{s}Space/fieldOfView_mm") for s in ("encoded", "recon")
        )
        if not (encoded > 0).all() or not (reconstructed > 0).all():
            return grid_shape, None
        crop_shape = grid_shape * reconstructed / encoded
        matrix = self.get_vector("reconSpace/matrixSize")
        crop_shape = np.where(np.abs(crop_shape - matrix) < 0.02 * matrix, matrix, crop_shape)
        return np.maximum(np.rint(crop_shape), 1).astype(int), encoded / grid_shape


def find_ismrmrd_group(path: Path) -> str | None:
    """Return the HDF5 group that holds ISMRMRD readouts, or None."""
    with open_hdf5(path) as file:
        return next((g for g in file if f"{g}/xml" in file and f"{g}/data" in file), None)


def read_ismrmrd(path: Path, group: str) -> RawScan:
    """Read the first encoding. Averages are merged; phases, repetitions and echoes are frames."""
    with open_hdf5(path) as file:
        check_array_size(path, file[group]["data"].shape, file[group]["data"].dtype.itemsize)
        header = Header.parse(path, file[group]["xml"][()])
        records = file[group]["data"][()]
    try:
        headers = records["head"]
        records = records[
            ~_match_flags(headers, *NON_IMAGING_FLAGS) & (headers["encoding_space_ref"] == 0)
        ]
        if not len(records):
            raise ValueError("it has no imaging readouts")
        if (kind := header.get_text("trajectory", "cartesian")) == "cartesian":
            return _read_cartesian(path, header, records)
        if records["head"]["trajectory_dimensions"].min() < 2:
            raise ValueError(f"its trajectory is {kind}, but the readouts carry no coordinates")
        return _read_non_cartesian(path, header, records)
    except InputError:
        raise
    except (ValueError, IndexError, OverflowError) as error:
        raise InputError(f"{path} cannot be read as ISMRMRD: {error}.") from None


def _match_flags(headers: Array, *flags: int) -> Array:
    """Return a mask of the readouts that have any of `flags`."""
    return headers["flags"] & np.uint64(sum(1 << (flag - 1) for flag in flags)) != 0


def _enumerate_counters(headers: Array, *counters: str) -> Array:
    """Return each readout's index among the distinct combinations of `counters`."""
    table = np.stack([headers["idx"][counter] for counter in counters], 1)
    return np.unique(table, axis=0, return_inverse=True)[1].reshape(-1)


def _unpack_readout(record: Any) -> tuple[Array, slice]:
    """Return the values (coils, samples), and the range of samples that are not discarded."""
    head = record["head"]
    count = int(record["head"]["number_of_samples"])
    values = record["data"].view(np.complex64).reshape(head["active_channels"], count)
    return values, slice(int(head["discard_pre"]), count - int(head["discard_post"]))


def _read_cartesian(path: Path, header: Header, records: Array) -> RawScan:
    grid_shape = header.get_vector("encodedSpace/matrixSize").astype(int)
    has_separate_calibration = header.get_text("parallelImaging/calibrationMode") in (
        "separate",
        "external",
    )
    headers = records["head"]
    is_calibration = (
        has_separate_calibration
        & _match_flags(headers, CALIBRATION_FLAG)
        & ~_match_flags(headers, CALIBRATION_AND_IMAGE_FLAG)
    )
    kspace = _assemble_grid(path, header, grid_shape, records[~is_calibration])
    crop_shape, spacing = header.compute_geometry(grid_shape)
    order = [0, 2, 1] if grid_shape[2] > 1 else [2, 1, 0]
    scan = RawScan(kspace, crop=tuple(crop_shape[order[1:]].tolist()))
    scan.spacing = None if spacing is None else tuple(spacing[order].tolist())
    if is_calibration.any():
        scan.calibration = _assemble_grid(path, header, grid_shape, records[is_calibration])
    if grid_shape[2] > 1:
        slice_range = slice(
            max(grid_shape[0] // 2 - crop_shape[0] // 2, 0),
            grid_shape[0] // 2 + (crop_shape[0] + 1) // 2,
        )
        scan.kspace = scan.kspace[slice_range]
        scan.calibration = None if scan.calibration is None else scan.calibration[slice_range]
    return scan


def _assemble_grid(path: Path, header: Header, grid_shape: Array, records: Array) -> Array:
    """Average `records` into Cartesian k-space with the axes of `RawScan`."""
    headers = records["head"]
    width, height, depth = grid_shape.tolist()
    slices = _enumerate_counters(headers, "slice")
    frames = _enumerate_counters(headers, *FRAME_COUNTERS)
    steps = []
    for axis, side in ((2, depth), (1, height)):
        centre = header.get_text(
            f"encodingLimits/kspace_encoding_step_{axis}/center", str(side // 2)
        )
        steps.append(
            headers["idx"][f"kspace_encode_step_{axis}"].astype(int) - int(centre) + side // 2
        )
        if steps[-1].min() < 0 or steps[-1].max() >= side:
            raise ValueError(f"encoding step {axis} runs past the matrix size of {side}")
    if depth > 1 and slices.any():
        raise ValueError("it has several three-dimensional slabs")
    shape = (
        slices.max() + 1,
        frames.max() + 1,
        depth,
        height,
        headers["active_channels"][0],
        width,
    )
    check_array_size(path, shape, 8)
    sums = np.zeros(shape, np.complex64)
    counts = np.zeros((*shape[:4], 1, width), np.float32)
    reversed_mask = _match_flags(headers, REVERSED_FLAG)
    for record, is_reversed, *index in zip(
        records, reversed_mask, slices, frames, *steps, strict=True
    ):
        values, sample_range = _unpack_readout(record)
        count = values.shape[1]
        first = 0 if count == width else width // 2 - int(record["head"]["center_sample"])
        cols = np.arange(first, first + count)[:: -1 if is_reversed else 1][sample_range]
        if cols.min() < 0 or cols.max() >= width:
            raise ValueError(f"a readout of {count} samples runs past the matrix size of {width}")
        sums[*index][:, cols] += values[:, sample_range]
        counts[*index][:, cols] += 1
    sums /= np.maximum(counts, 1)
    return (
        transform_readout_axis(sums[0].transpose(4, 0, 3, 1, 2))
        if depth > 1
        else sums[:, :, 0].swapaxes(2, 3)
    )


def _read_non_cartesian(path: Path, header: Header, records: Array) -> RawScan:
    headers = records["head"]
    if headers["idx"]["kspace_encode_step_2"].any():
        raise ValueError("it is a three-dimensional scan along a trajectory")
    slices = _enumerate_counters(headers, "slice")
    frames = _enumerate_counters(headers, *FRAME_COUNTERS)
    readout_counts = np.zeros((slices.max() + 1, frames.max() + 1), int)
    max_readouts = int(np.bincount(slices * readout_counts.shape[1] + frames).max())
    shape = (
        *readout_counts.shape,
        headers["active_channels"][0],
        max_readouts,
        headers["number_of_samples"].max(),
    )
    check_array_size(path, shape, 8)
    # Frames with fewer readouts end in zeros, which count as not measured.
    kspace = np.zeros(shape, np.complex64)
    points = np.zeros((*shape[:2], 1, *shape[3:], 2))
    for record, *index in zip(records, slices, frames, strict=True):
        values, sample_range = _unpack_readout(record)
        readout = readout_counts[*index]
        kspace[*index, :, readout, sample_range] = values[:, sample_range]
        points[*index, 0, readout, sample_range] = record["traj"].reshape(values.shape[1], -1)[
            sample_range, 1::-1
        ]
        readout_counts[*index] += 1
    scan = RawScan(kspace, trajectory=points)
    extent = np.abs(points).max()
    width, height, _ = matrix = header.get_vector("reconSpace/matrixSize").astype(int)
    # The format specifies no unit: cycles per pixel, radians and grid steps all occur.
    if extent < 3.2:
        points *= np.array([height, width]) / (1 if extent < 0.51 else 2 * np.pi)
    if (np.abs(points) <= [height / 2 + 1, width / 2 + 1]).all():
        scan.shape = int(height), int(width)
        sizes = header.get_vector("reconSpace/fieldOfView_mm") / np.maximum(matrix, 1)
        scan.spacing = tuple(sizes[::-1].tolist()) if (sizes > 0).all() else None
    return scan
