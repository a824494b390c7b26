"""Matrix files: npy, npz and Matrix Market."""

import gzip
import zlib
from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from altmin.core.errors import InputError
from altmin.io.formatting import format_names, quote_text
from altmin.io.options import MAX_CELLS, ReadOptions, compute_max_dimension
from altmin.io.storage.archive import KIND_KEY, NPY_ERRORS, list_npz_names, read_npz
from altmin.io.tables.cells import check_unique_pairs, mask_missing_values
from altmin.io.tables.table import CellUpdates, Record, Table
from altmin.io.tables.text import open_text
from altmin.sampling.validation import CoordinateEntries

SPARSE_MEMBERS = {"format", "shape", "data"}
SPARSE_INDICES = {"indices", "indptr", "row", "col", "coords", "offsets"}


class ArrayTable(Table):
    """A dense array with NaN for missing values. `siblings` are all arrays of its npz file."""

    def __init__(
        self,
        path: Path,
        options: ReadOptions,
        array: np.ndarray,
        name: str = "",
        siblings: dict[str, np.ndarray] | None = None,
    ) -> None:
        super().__init__(path, options)
        if array.ndim != 2 or not array.size:
            raise InputError(f"{path} contains an array of shape {array.shape}, not a matrix.")
        self.array = array
        self.name = name
        self.siblings = siblings
        self.names = [""] * array.shape[1]
        self.decimal_mark = "."

    def iter_records(self) -> Iterator[Record]:
        for line, row in enumerate(self.array, 1):
            yield line, list(map(str, row.tolist()))

    def to_matrix(self) -> np.ndarray:
        """Return the array as floating-point numbers. Raise `InputError` for an infinity."""
        if self.array.dtype.kind not in "biufc":
            raise InputError(f"{self.path} contains {self.array.dtype} values, not numbers.")
        is_inexact = self.array.dtype.kind in "fc"
        dtype = np.result_type(self.array, np.float32) if is_inexact else np.dtype(float)
        values = self.array.astype(dtype, copy=bool(self.options.missing))
        mask_missing_values(values, self.options.missing)
        if np.isinf(values).any():
            index = np.argwhere(np.isinf(values))[0].tolist()
            raise InputError(f"{self.path}: the entry at {index} is infinite.")
        return values

    def write_filled(self, updates: CellUpdates, target: Path) -> int:
        matrix = self.to_matrix().copy()
        matrix[updates.rows, updates.columns] = updates.values
        with target.open("wb") as stream:
            if self.siblings is None:
                np.save(stream, matrix)
            else:
                members: dict[str, Any] = {**self.siblings, self.name: matrix}
                np.savez(stream, **members)
        return len(updates.values)


def map_npy(path: Path) -> np.ndarray:
    """Return the array of an npy file as a read-only memory map."""
    try:
        return np.lib.format.open_memmap(path, "r")
    except NPY_ERRORS as error:
        raise InputError(f"{path} is truncated, pickled or not an npy file: {error}.") from None


def open_npy(path: Path, options: ReadOptions) -> ArrayTable:
    return ArrayTable(path, options, np.array(map_npy(path)))


def open_npz(path: Path, options: ReadOptions) -> ArrayTable | CoordinateEntries:
    """Open a file from `scipy.sparse.save_npz`, or the only 2-D array, or `options.sheet`."""
    if set(list_npz_names(path)) >= SPARSE_MEMBERS:
        return _read_sparse_entries(path, options)
    arrays = read_npz(path)
    if KIND_KEY in arrays:
        raise InputError(f"{path} is an altmin {arrays[KIND_KEY]} file, and not data.")
    matrix_names = [name for name, array in arrays.items() if array.ndim == 2]
    selected_names = [name for name in matrix_names if options.sheet in (None, name)]
    if len(selected_names) != 1:
        contents = format_names(
            [f"{quote_text(name)} {array.shape}" for name, array in arrays.items()]
        )
        advice = "Select one with --sheet" if matrix_names else "None of them is a matrix"
        raise InputError(f"{path} contains {contents or 'no arrays'}. {advice}.")
    return ArrayTable(path, options, arrays[selected_names[0]], selected_names[0], arrays)


def open_matrix_market(path: Path, options: ReadOptions) -> CoordinateEntries:
    """Return the entries of a Matrix Market file, with its 1-based indices as ids."""
    import scipy.io

    try:
        row_count, column_count, entry_count, layout, field, _ = scipy.io.mminfo(path)
        # An entry occupies two bytes or more, a symmetric file lists half of its entries, and gzip
        # compresses by a factor of about 1000 at most.
        max_entry_count = path.stat().st_size * (1000 if path.suffix.lower() == ".gz" else 1)
        if entry_count > min(max_entry_count, MAX_CELLS):
            raise ValueError(f"it claims {entry_count:,} entries, more than it can hold")
        check_shape(path, (row_count, column_count), entry_count)
        if field == "pattern" and not options.allow_pattern:
            raise ValueError("it is a pattern, with no values")
        source: Path | BytesIO = path
        # SciPy crashes on characters after the last number, unless a newline follows them.
        if not _check_number_syntax(path, field).endswith("\n"):
            with open_text(path, "r", "latin-1") as stream:
                source = BytesIO(f"{stream.read()}\n".encode("latin-1"))
        matrix = scipy.io.mmread(source, spmatrix=False)
    except InputError:
        raise
    except (
        ValueError,
        OverflowError,
        EOFError,
        RuntimeError,
        zlib.error,
        gzip.BadGzipFile,
    ) as error:
        raise InputError(f"{path} cannot be read as a Matrix Market file: {error}") from None
    if layout == "array":
        dense = ArrayTable(path, options, matrix).to_matrix()
        rows, cols = np.nonzero(~np.isnan(dense))
        values = dense[rows, cols]
    else:
        rows, cols = matrix.row, matrix.col
        values = matrix.data

    def format_location(entry: int) -> str:
        with open_text(path, "r", "latin-1") as stream:
            lines = _iter_content_lines(stream)
            line = next(islice(lines, entry + 1, None), None)
        location = f"line {line}" if line else "a mirrored entry"
        return f"{location} ({rows[entry] + 1}, {cols[entry] + 1})"

    ids = np.arange(1, row_count + 1), np.arange(1, column_count + 1)
    return _validate_entries(
        path,
        options,
        CoordinateEntries(rows, cols, values, (row_count, column_count), *ids),
        format_location,
    )


def _iter_content_lines(stream: Iterable[str]) -> Iterator[int]:
    """Yield the 1-based numbers of the lines that are neither blank nor comments."""
    return (line for line, text in enumerate(stream, 1) if text.strip()[:1] not in ("", "%"))


def _check_number_syntax(path: Path, field: str) -> str:
    """Reject values such as 2,5 and 1D+03, of which SciPy would read only the leading digits.

    Return the last line of values.
    """
    allowed = "0123456789+- \t\r\n" + ("" if "integer" in field else ".eEinfaINFAty")
    delete_allowed = dict.fromkeys(map(ord, allowed))
    last_line = ""
    with open_text(path, "r", "latin-1") as stream:
        line = next(_iter_content_lines(stream))
        while block := stream.readlines(1 << 20):
            if "".join(block).translate(delete_allowed):
                for line_number, text in enumerate(block, line + 1):
                    if invalid_tokens := [
                        word for word in text.split() if word.translate(delete_allowed)
                    ]:
                        cause = f"is not a number of the file's type, {field}"
                        token = quote_text(invalid_tokens[0])
                        raise InputError(f"{path}, line {line_number}: {token} {cause}.")
            line += len(block)
            last_line = block[-1]
    return last_line


def load_sparse(path: Path) -> Any:
    """Load and validate a file from `scipy.sparse.save_npz`."""
    import scipy.sparse

    # SciPy does not validate the members' declared shapes, and casts any indices to integers.
    for name, array in read_npz(path).items():
        kinds = {"format": "SU", "data": "biufc"}.get(name, "biu")
        if name in (*SPARSE_MEMBERS, *SPARSE_INDICES) and array.dtype.kind not in kinds:
            raise InputError(
                f"{path} is damaged: its {quote_text(name)} holds {array.dtype} values."
            )
    try:
        matrix = scipy.sparse.load_npz(path)
        row_count, column_count = matrix.shape
        if matrix.format in ("csr", "csc", "bsr"):
            check_indices(matrix)
    except (ValueError, TypeError, KeyError, NotImplementedError) as error:
        raise InputError(f"{path} cannot be read as a sparse matrix: {error}.") from None
    check_shape(path, (row_count, column_count), matrix.nnz)
    return matrix


def check_indices(matrix: Any) -> None:
    """Validate a compressed sparse matrix. SciPy's `check_format` skips one with nnz = 0."""
    matrix.check_format(full_check=True)
    if (np.diff(matrix.indptr) < 0).any():
        raise ValueError("its index pointers decrease")


def _read_sparse_entries(path: Path, options: ReadOptions) -> CoordinateEntries:
    coo = load_sparse(path).tocoo(copy=False)
    entries = CoordinateEntries(coo.row, coo.col, coo.data, coo.shape)
    return _validate_entries(
        path, options, entries, lambda k: f"entry {k} [{coo.row[k]}, {coo.col[k]}]"
    )


def check_shape(path: Path, shape: tuple[int, int], entry_count: int) -> None:
    """Raise `InputError` if a dimension exceeds `compute_max_dimension(entry_count)`."""
    if max(shape) > compute_max_dimension(entry_count):
        raise InputError(
            f"{path} claims a shape of {shape[0]:,} × {shape[1]:,} for {entry_count:,} entries, "
            f"which exceeds the limit of {compute_max_dimension(entry_count):,} per dimension. "
            "List the entries in a table with ids."
        )


def _validate_entries(
    path: Path,
    options: ReadOptions,
    entries: CoordinateEntries,
    format_location: Callable[[int], str],
) -> CoordinateEntries:
    """Convert the values to floating point, drop NaN, and reject infinities and duplicates."""
    rows, cols = entries.rows, entries.cols
    values = entries.values if entries.values.dtype.kind in "fc" else entries.values.astype(float)
    mask_missing_values(values, options.missing)
    if np.isinf(values).any():
        location = format_location(int(np.isinf(values).argmax()))
        raise InputError(f"{path}, {location}: the value is infinite.")

    def format_duplicate_error(first: int, second: int) -> str:
        locations = f"{format_location(first)} and {format_location(second)}"
        return f"{path}: {locations} are duplicates. Keep one value per pair."

    check_unique_pairs(rows, cols, entries.shape[1], format_duplicate_error)
    is_observed = ~np.isnan(values)
    if not is_observed.any():
        raise InputError(f"{path} is empty: it has no entries.")
    if not is_observed.all():
        rows, cols, values = rows[is_observed], cols[is_observed], values[is_observed]
    return CoordinateEntries(rows, cols, values, entries.shape, entries.row_ids, entries.col_ids)
