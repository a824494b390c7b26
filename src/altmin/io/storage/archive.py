"""Versioned npz archives, which store their kind and format version beside their arrays."""

import math
import os
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from altmin.core.errors import InputError
from altmin.io.options import check_array_size
from altmin.io.storage.atomic import atomic_write
from altmin.io.storage.formats import check_output_format

KIND_KEY = "altmin_kind"
VERSION_KEY = "format_version"
# The exceptions that NumPy raises on a corrupt npy header.
NPY_ERRORS = (ValueError, OverflowError, TypeError, SyntaxError, TokenError)
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)


def save_archive(
    path: str | os.PathLike[str], kind: str, version: int, arrays: Mapping[str, ArrayLike]
) -> None:
    """Write `arrays` to exactly `path`, atomically and without pickling."""
    check_output_format(path, "npz")
    with atomic_write(path) as temporary:
        add_arrays(temporary, {KIND_KEY: kind, VERSION_KEY: version, **arrays})


def add_arrays(path: str | os.PathLike[str], arrays: Mapping[str, ArrayLike]) -> None:
    """Add arrays to an npz file, or an empty one, in place. Use it within `atomic_write`."""
    with zipfile.ZipFile(path, "a") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def load_archive(
    path: str | os.PathLike[str], kind: str, max_version: int
) -> tuple[int, dict[str, np.ndarray]]:
    """Return the format version and the arrays of a file that `save_archive` wrote.

    Raises
    ------
    InputError
        If the file is corrupt, has another `kind`, or has a version above `max_version`.
    """
    arrays = read_npz(path)
    stored_kind = arrays.pop(KIND_KEY, None)
    version = arrays.pop(VERSION_KEY, None)
    if stored_kind is None or version is None or version.shape or version.dtype.kind not in "iu":
        raise InputError(f"{path} is not an altmin {kind} file: it has no format version.")
    if str(stored_kind) != kind:
        raise InputError(f"{path} is an altmin {stored_kind} file, not a {kind} file.")
    if version > max_version:
        raise InputError(
            f"{path} has format version {version}, and this altmin reads up to version "
            f"{max_version}. Upgrade altmin."
        )
    return int(version), arrays


def read_npz(path: str | os.PathLike[str], names: Collection[str] = ()) -> dict[str, np.ndarray]:
    """Return the arrays `names` of an npz file, or all of them. Pickled objects are rejected."""
    arrays = {}
    with _open_npz(path) as archive:
        for member in archive.infolist():
            if (name := member.filename.removesuffix(".npy")) in names or not names:
                with archive.open(member) as stream:
                    arrays[name] = read_npy(stream, member.file_size)
    return arrays


def list_npz_names(path: str | os.PathLike[str]) -> list[str]:
    with _open_npz(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


@contextmanager
def _open_npz(path: str | os.PathLike[str]) -> Iterator[zipfile.ZipFile]:
    with open(path, "rb") as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                check_array_size(path, [sum(member.file_size for member in archive.infolist())], 1)
                yield archive
        except InputError:
            raise
        except (*ZIP_ERRORS, *NPY_ERRORS) as error:
            raise InputError(f"{path} is truncated, damaged or not an npz file: {error}.") from None


def read_npy(stream: IO[bytes], size: int) -> np.ndarray:
    """Read one array from a stream of `size` bytes, validating its shape before allocation."""
    npy = np.lib.format
    is_version_1 = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which altmin never loads")
    if math.prod(shape) * max(dtype.itemsize, 1) > size:
        raise ValueError(f"it claims shape {shape}, but holds only {size:,} bytes")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)
