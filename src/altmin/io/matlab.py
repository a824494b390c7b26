"""MATLAB files of any version, validated before SciPy or pymatreader parses them."""

import struct
import warnings
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from altmin.core.errors import InputError
from altmin.core.extras import import_optional
from altmin.io.options import check_array_size

# The header size and the data element types of a level 5 MAT-file.
HEADER_BYTES = 128
MATRIX_TYPE = 14
COMPRESSED_TYPE = 15
ELEMENT_TYPES = {*range(1, 8), 9, *range(12, 19)}


def is_matlab_file(path: Path) -> bool:
    return path.suffix.lower() == ".mat"


def read_matlab(path: Path) -> dict[str, Any]:
    """Return the variables of a MATLAB file by name, with structs as dictionaries."""
    from scipy.io import loadmat, matlab

    try:
        with warnings.catch_warnings(action="ignore"):
            if (version := matlab.matfile_version(path)[0]) == 2:
                import_optional("pymatreader", "imaging", f"Reading the MATLAB 7.3 file {path}")
                return _read_hdf5(path)
            if version == 1:
                with path.open("rb") as stream:
                    byte_order = "<" if stream.read(HEADER_BYTES).endswith(b"IM") else ">"
                    _check_elements(stream, byte_order, path.stat().st_size)
            # `whosmat` fails on a file that contains objects, but `loadmat` reads the rest.
            with suppress(TypeError):
                for _, shape, matlab_class in matlab.whosmat(path):
                    check_array_size(path, shape, 8 * (matlab_class in ("cell", "struct")))
            return loadmat(path, simplify_cells=True)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # These readers raise many exception types on a corrupt file.
        raise InputError(
            f"{path} is truncated or not a MATLAB file ({error}). In Octave, save it with -v7."
        ) from None


def _check_elements(stream: IO[bytes], byte_order: str, file_size: int) -> None:
    """Validate each element's tag. SciPy crashes on an unknown type, and allocates any size."""
    while (offset := stream.tell()) + 8 <= file_size:
        element_type, size = struct.unpack(f"{byte_order}II", stream.read(8))
        if element_type >> 16:  # A small element has its data within the tag.
            element_type &= 0xFFFF
            size = 0
        if element_type not in ELEMENT_TYPES or (
            element_type != MATRIX_TYPE and offset + 8 + size > file_size
        ):
            raise ValueError(f"the element at byte {offset:,} is damaged")
        # A matrix element contains nested elements. Others are padded to 8 bytes unless compressed.
        if element_type != MATRIX_TYPE:
            stream.seek(size if element_type == COMPRESSED_TYPE else size + -size % 8, 1)


def _read_hdf5(path: Path) -> dict[str, Any]:
    import h5py
    from pymatreader import read_mat

    def check_dataset(_: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            check_array_size(path, item.shape or (), item.dtype.itemsize)

    with h5py.File(path, "r") as file:
        file.visititems(check_dataset)
    return read_mat(path)
