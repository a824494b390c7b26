"""Entry points that read a file of any format as entries, id pairs or an incomplete table."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from altmin.core.errors import InputError
from altmin.io import matrices
from altmin.io.options import ReadOptions
from altmin.io.storage.atomic import atomic_write
from altmin.io.storage.formats import check_output_format
from altmin.io.tables import long, wide
from altmin.io.tables.header import find_entry_columns
from altmin.io.tables.table import CellUpdates, Table
from altmin.io.tables.text import TextTable
from altmin.sampling.validation import CoordinateEntries

FORMATS = {
    ".parquet": "Parquet",
    ".pq": "Parquet",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".mtx": "Matrix Market",
    ".mm": "Matrix Market",
    ".npy": "npy",
    ".npz": "npz",
}
UNSUPPORTED_SUFFIXES = (
    ".xls",
    ".ods",
    ".json",
    ".jsonl",
    ".pkl",
    ".pickle",
    ".zip",
    ".mat",
    ".h5",
    ".feather",
)


@dataclass(frozen=True)
class LoadedEntries:
    """The input of `matrix_completion`, and notes on how the file was parsed."""

    observed: Any
    """`CoordinateEntries`, an array with NaN, or a Dask frame."""
    notes: list[str]
    id_names: tuple[str, ...] = ()
    """The names of the two id columns of a long table."""

    def to_labeled_entries(self) -> CoordinateEntries:
        """Return the entries, with 0-based indices as the ids of an axis that has none."""
        entries = self.observed
        if isinstance(entries, np.ndarray):
            rows, cols = np.nonzero(~np.isnan(entries))
            entries = CoordinateEntries(rows, cols, entries[rows, cols], entries.shape)
        row_ids, col_ids = (
            np.arange(size) if ids is None else ids
            for ids, size in zip((entries.row_ids, entries.col_ids), entries.shape, strict=True)
        )
        return replace(entries, row_ids=row_ids, col_ids=col_ids)


@dataclass(frozen=True)
class IncompleteTable:
    """A table to impute: `values[:, k]` is its column `columns[k]`, with NaN where missing."""

    table: Table
    values: np.ndarray
    columns: np.ndarray

    @property
    def is_array(self) -> bool:
        return isinstance(self.table, matrices.ArrayTable)

    def get_row_labels(self) -> np.ndarray | None:
        """Return each row's line number in the file, or None for an array."""
        return None if self.is_array else np.asarray(self.table.get_line_numbers())

    def get_column_labels(self) -> np.ndarray | None:
        """Return each column's name or 1-based number, or None for an array."""
        labels = [self.table.names[column] or column + 1 for column in self.columns.tolist()]
        return None if self.is_array else np.array(labels, object)

    def write_filled(
        self, rows: np.ndarray, cols: np.ndarray, values: np.ndarray, path: Path
    ) -> int:
        """Copy the table to `path` with `values` at (`rows`, `cols`). Return the count written."""
        with atomic_write(path) as temporary:
            return self.table.write_filled(CellUpdates(rows, self.columns[cols], values), temporary)


def get_format(path: Path) -> str:
    """Return the format that the suffix of `path` denotes. An unlisted suffix denotes text."""
    suffix = _get_suffix(path)
    file_format = FORMATS.get(suffix, "text")
    if suffix in UNSUPPORTED_SUFFIXES or (
        path.suffix.lower() == ".gz" and file_format not in ("text", "Matrix Market")
    ):
        raise InputError(
            f"{path} is in a format that altmin does not read or write. Use CSV, TSV, Parquet, "
            "xlsx, Matrix Market, npy or npz."
        )
    return file_format


def open_file(path: Path, options: ReadOptions) -> Table | CoordinateEntries:
    """Open `path` as a `Table`, or as `CoordinateEntries` if its format is a sparse matrix."""
    if not path.is_dir() and (not path.stat().st_size or not path.is_file()):
        raise InputError(f"{path} is {'empty' if path.is_file() else 'not a regular file'}.")
    match "Parquet" if path.is_dir() else get_format(path):
        case "Parquet":
            from altmin.io.tables.parquet import ParquetTable

            return ParquetTable(path, options)
        case "xlsx":
            from altmin.io.tables.workbook import WorkbookTable

            return WorkbookTable(path, options)
        case "Matrix Market":
            return matrices.open_matrix_market(path, options)
        case "npy":
            return matrices.open_npy(path, options)
        case "npz":
            return matrices.open_npz(path, options)
    return TextTable(path, options)


def read_observed(path: Path, options: ReadOptions) -> LoadedEntries:
    """Read the observed entries of a long table, a wide table or a matrix."""
    table = open_file(path, options)
    if isinstance(table, matrices.ArrayTable) and options.layout != "long" and not options.columns:
        _reject_column_options(path, options)
        return LoadedEntries(
            table.to_matrix(), [f"Read {path.name} as a matrix, with NaN for missing values."]
        )
    if isinstance(table, CoordinateEntries):
        _reject_column_options(path, options)
        return LoadedEntries(
            table, [f"Read {path.name} as a matrix, in which a stored zero is a value."]
        )
    is_long = long.detect_long_layout(table)
    entries = None if is_long is False else long.read_long_entries(table, is_certain=bool(is_long))
    if entries:
        names = tuple(table.names[column] for column in table.id_columns)
        return LoadedEntries(entries, table.notes, names)
    return LoadedEntries(wide.read_wide_entries(table), table.notes)


def read_pairs(path: Path, options: ReadOptions) -> tuple[long.IdColumn, long.IdColumn, list[str]]:
    """Return the row ids, the column ids and notes of a table of pairs or a sparse matrix."""
    table = open_file(path, options)
    if not isinstance(table, CoordinateEntries):
        return *long.read_pairs(table), table.notes

    def build_id_column(name: str, indices: np.ndarray, ids: np.ndarray | None) -> long.IdColumn:
        unique_indices, codes = np.unique(indices, return_inverse=True)
        labels = unique_indices if ids is None else ids[unique_indices]
        return long.IdColumn(name, labels.astype(str).tolist(), codes)

    row_ids = build_id_column("row", table.rows, table.row_ids)
    col_ids = build_id_column("column", table.cols, table.col_ids)
    return row_ids, col_ids, []


def read_incomplete_table(path: Path, options: ReadOptions) -> IncompleteTable:
    """Read a wide table or a dense array for imputation."""
    if path.is_dir():
        raise InputError(f"{path} is a directory. Only a single file can be filled.")
    table = open_file(path, options)
    if isinstance(table, CoordinateEntries):
        raise InputError(f"{path} lists entries, and has no cells to fill. Use altmin complete.")
    if isinstance(table, matrices.ArrayTable):
        _reject_column_options(path, options)
        return IncompleteTable(table, table.to_matrix(), np.arange(len(table.names)))
    if (
        len(table.names) <= 4
        and None not in find_entry_columns(table.names)
        and not options.columns
    ):
        raise InputError(
            f"{path} is a long table, of row id, column id and value. Use altmin complete and "
            "altmin predict, or name the columns to fill with --columns."
        )
    wide_table = wide.read_wide_table(table)
    return IncompleteTable(table, wide_table.values, np.array(wide_table.columns))


def check_same_format(source: Path, target: Path) -> None:
    """Raise `InputError` if the name `target` denotes a format other than that of `source`."""
    suffixes = {_get_suffix(source), _get_suffix(target)}
    if get_format(source) != get_format(target) or suffixes == {".csv", ".tsv"}:
        raise InputError(
            f"A filled copy keeps the format of {source}, so it cannot be named {target}. "
            f"End its name with {source.suffix or '.csv'}."
        )
    if not (target.exists() and target.samefile(source)):
        check_output_format(target, get_format(source))


def _get_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _reject_column_options(path: Path, options: ReadOptions) -> None:
    if options.columns or options.ignore:
        raise InputError(
            f"{path} contains a matrix, which has no named columns. Omit --columns and --ignore."
        )
