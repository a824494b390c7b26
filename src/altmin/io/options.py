"""Read options, and limits on the size of input files."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from altmin.core.errors import InputError

MAX_CELLS = 500_000_000
MAX_COLUMNS = 200_000
MAX_LINE_LENGTH = 20_000_000
MAX_ID_LENGTH = 1000
MAX_UNPACKED_BYTES = 32 * 2**30
MAX_SHEET_BYTES = 2 * 2**30
# A file may decompress to BASE_UNPACKED_BYTES + MAX_COMPRESSION_RATIO * file_size.
BASE_UNPACKED_BYTES = 128 * 2**20
# Twice the maximum compression ratio of gzip.
MAX_COMPRESSION_RATIO = 2000


def compute_max_dimension(entry_count: int) -> int:
    """Return the limit on a sparse file's row or column count. Empty ones also use memory."""
    return 2_000_000 + 20 * entry_count


def check_array_size(
    path: str | os.PathLike[str],
    shape: Sequence[int],
    itemsize: int,
    is_stored_in_file: bool = True,
) -> None:
    """Reject an array of `shape` and `itemsize` that exceeds `MAX_UNPACKED_BYTES`.

    If the array is stored `is_stored_in_file` the file `path`, also reject a size that the file
    cannot hold.
    """
    declared_bytes = math.prod(map(int, shape)) * itemsize
    file_size = os.path.getsize(path)
    unit = "values" if itemsize > 1 else "bytes"
    subject = f"{path} claims {' × '.join(map(str, shape))} {unit}"
    if declared_bytes > MAX_UNPACKED_BYTES:
        raise InputError(f"{subject}, over {MAX_UNPACKED_BYTES >> 30} GiB.")
    if (
        is_stored_in_file
        and declared_bytes > BASE_UNPACKED_BYTES + MAX_COMPRESSION_RATIO * file_size
    ):
        raise InputError(f"{subject}, more than its {file_size:,} bytes can hold.")


@dataclass(frozen=True)
class ReadOptions:
    """Overrides of the properties that the readers otherwise detect from the file."""

    columns: tuple[str, ...] = ()
    id_names: tuple[str, ...] = ()
    """The names of the id columns, used if `columns` is empty and the file has all of them."""
    ignore: tuple[str, ...] = ()
    layout: str = "auto"
    header: bool | None = None
    missing: tuple[str, ...] = ()
    separator: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    encoding: str = "utf-8"
    allow_pattern: bool = False
    """Whether a Matrix Market file may have indices without values, as for a graph."""
