"""BART's pair of files: a text header of sizes, and complex64 values in column-major order."""

import math
from pathlib import Path

import numpy as np

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.io.storage.atomic import atomic_write

# BART's number of dimensions, and its conventions for three of them.
DIMENSION_COUNT = 16
COIL_AXIS = 3
FRAME_AXIS = 10
SLICE_AXIS = 13


def read_cfl(path: Path) -> Array:
    """Memory-map the array, with BART's 16 axes. `path` names either file of the pair."""
    header, values = path.with_suffix(".hdr"), path.with_suffix(".cfl")
    lines = [line.strip() for line in header.read_text("latin-1").splitlines()]
    try:
        shape = [int(word) for word in lines[lines.index("# Dimensions") + 1].split()]
    except (ValueError, IndexError):
        shape = []
    if min(shape, default=0) < 1 or math.prod(shape[DIMENSION_COUNT:]) > 1:
        raise InputError(f"{header} is not a BART header: no sizes follow '# Dimensions'.")
    if (size := values.stat().st_size) != (expected := 8 * math.prod(shape)):
        raise InputError(f"{values} holds {size:,} bytes, but its header calls for {expected:,}.")
    padded = tuple(shape + [1] * DIMENSION_COUNT)[:DIMENSION_COUNT]
    return np.memmap(values, "<c8", "r", shape=padded, order="F")


def write_cfl(path: Path, array: Array, dimensions: tuple[int, ...]) -> None:
    """Write both files. `dimensions` gives BART's number for each axis of `array`."""
    sizes = dict(zip(dimensions, array.shape, strict=True))
    size_line = " ".join(str(sizes.get(axis, 1)) for axis in range(DIMENSION_COUNT))
    with (
        atomic_write(path.with_suffix(".hdr")) as header,
        atomic_write(path.with_suffix(".cfl")) as values,
    ):
        header.write_text(f"# Dimensions\n{size_line}\n")
        array.transpose(np.argsort(dimensions)[::-1]).astype("<c8", order="C").tofile(values)
