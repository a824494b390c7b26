"""Parquet files and directories of Parquet partitions, whose columns have types."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from altmin.core.errors import InputError
from altmin.io.options import ReadOptions
from altmin.io.storage.formats import SUFFIXES
from altmin.io.tables.arrow import (
    ArrowCells,
    format_values,
    is_number_type,
    is_time_type,
    replace_values,
)
from altmin.io.tables.cells import Cells
from altmin.io.tables.table import HEAD_ROWS, CellUpdates, Record, Table

PARTITION_SUFFIXES = SUFFIXES["Parquet"]
# The codecs that PyArrow's writer does not accept under the name that its reader reports.
CODEC_NAMES = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4", "UNKNOWN": "SNAPPY"}


def list_partitions(directory: Path) -> list[Path]:
    """Return the Parquet files below `directory`, without hidden and metadata files."""
    return sorted(
        path
        for path in directory.rglob("*")
        if path.suffix in PARTITION_SUFFIXES
        and path.is_file()
        and not any(part.startswith((".", "_")) for part in path.relative_to(directory).parts)
    )


class ParquetTable(Table):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        # The complete table, once it has been read.
        self._content: pa.Table | None = None
        with self._translate_errors():
            self._dataset = _open_dataset(path) if path.is_dir() else None
            if self._dataset is None:
                with pq.ParquetFile(path) as file:
                    self._metadata = file.metadata
                    row_count = file.metadata.num_rows
                    head = next(file.iter_batches(HEAD_ROWS), None)
            else:
                row_count = self._dataset.count_rows()
                head = self._dataset.head(HEAD_ROWS)
            if head is None or not row_count:
                raise InputError(f"{path} is empty below its column names.")
            self.head = [list(row) for row in zip(*map(format_values, head.columns), strict=True)]
        if self._dataset is None and len(head) == row_count and not _has_int96(self._metadata):
            self._content = pa.Table.from_batches([head])
        self.names = head.schema.names
        self.has_header = True
        self.line_numbers = range(1, row_count + 1)
        types = list(enumerate(head.schema.types))
        self.text_columns = {index for index, kind in types if not is_number_type(kind)}
        self.time_columns = {index for index, kind in types if is_time_type(kind)}

    def iter_records(self) -> Iterator[Record]:
        """Yield the sampled rows only: `load_columns` does not use this method."""
        return enumerate(self.head, 1)

    def get_cell(self, row: int, column: int) -> str:
        return format_values(self._read_columns([column])[0].slice(row, 1))[0]

    def load_columns(self, columns: Sequence[int]) -> Cells:
        self.check_size(len(self.line_numbers), len(columns))
        arrays = dict(zip(columns, self._read_columns(columns), strict=True))
        return ArrowCells(arrays, self.options.missing)

    def write_filled(self, updates: CellUpdates, target: Path) -> int:
        content = self._read_content()
        columns = content.columns
        fields = list(content.schema)
        converted_names = set()
        order = np.argsort(updates.columns, kind="stable")
        indices, starts = np.unique(updates.columns[order], return_index=True)
        for index, group in zip(indices.tolist(), np.split(order, starts)[1:], strict=True):
            columns[index] = replace_values(
                columns[index], updates.rows[group], updates.values[group]
            )
            if columns[index].type != fields[index].type:
                fields[index] = fields[index].with_type(columns[index].type)
                converted_names.add(fields[index].name)
        metadata = _update_pandas_metadata(content.schema.metadata or {}, converted_names)
        filled = pa.Table.from_arrays(columns, schema=pa.schema(fields, metadata or None))
        # A footer can have keys that the serialised Arrow schema lacks.
        footer = self._metadata.metadata or {}
        extra_keys = footer.keys() - metadata.keys() - {b"ARROW:schema"}
        with pq.ParquetWriter(target, filled.schema, **_get_writer_options(self._metadata)) as file:
            file.write_table(filled, row_group_size=self._metadata.row_group(0).num_rows or None)
            if extra_keys:
                file.add_key_value_metadata({key: footer[key] for key in extra_keys})
        self._check_annotations(pq.read_metadata(target))
        return len(updates.values)

    def _check_annotations(self, written: pq.FileMetaData) -> None:
        """Raise InputError if a column was written as raw bytes, without its logical type."""
        for index in range(written.num_columns):
            original = self._metadata.schema.column(index)
            copy = written.schema.column(index)
            is_raw = "BYTE_ARRAY" in copy.physical_type and copy.logical_type.type == "NONE"
            if is_raw and original.logical_type.type != "NONE":
                raise InputError(
                    f"Column {original.path!r} of {self.path} has the Parquet type "
                    f"{original.logical_type}, which PyArrow cannot write, so no file was "
                    "changed. Convert that column to text or a number first."
                )

    def _read_columns(self, columns: Sequence[int]) -> list[pa.ChunkedArray]:
        # PyArrow selects columns by name, so duplicate names require the complete table.
        has_duplicates = len(set(self.names)) < len(self.names)
        if self._content is not None or has_duplicates or len(columns) == len(self.names):
            return self._read_content().select(list(columns)).columns
        names = [self.names[column] for column in columns]
        return self._read_table(names).select(names).columns

    def _read_content(self) -> pa.Table:
        if self._content is None:
            self._content = self._read_table(None)
        return self._content

    def _read_table(self, names: list[str] | None) -> pa.Table:
        with self._translate_errors():
            if self._dataset is not None:
                return self._dataset.to_table(columns=names)
            with pq.ParquetFile(self.path, metadata=self._metadata) as file:
                content = file.read(names)
            if not _has_int96(self._metadata):
                return content
            with pq.ParquetFile(self.path, coerce_int96_timestamp_unit="us") as file:
                return _repair_int96_overflow(content, file.read(names))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (PermissionError, MemoryError):
            raise
        except (pa.ArrowException, OSError, UnicodeError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{self.path} is truncated or not a Parquet file: {cause}") from None


def _open_dataset(directory: Path) -> Any:
    """Open the partitions as one table, with a column for each `key=value` directory level."""
    import pyarrow.dataset as ds

    if not (paths := [str(path) for path in list_partitions(directory)]):
        raise InputError(f"{directory} is a directory without Parquet files.")
    dataset = ds.dataset(paths, partitioning="hive", partition_base_dir=str(directory))
    # A column can be integer in one partition and floating-point in another.
    schemas = [dataset.schema, *(part.physical_schema for part in dataset.get_fragments())]
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    return ds.dataset(paths, schema, partitioning="hive", partition_base_dir=str(directory))


def _has_int96(metadata: pq.FileMetaData) -> bool:
    leaves = map(metadata.schema.column, range(metadata.num_columns))
    return any(leaf.physical_type == "INT96" for leaf in leaves)


def _repair_int96_overflow(nanoseconds: pa.Table, microseconds: pa.Table) -> pa.Table:
    """Merge two reads of one file, using microseconds for columns that overflow in nanoseconds.

    Nanoseconds cover the years 1677 to 2262 only, and Spark tables often contain 9999-12-31.
    """
    for index, field in enumerate(microseconds.schema):
        fine, coarse = nanoseconds.column(index), microseconds.column(index)
        if fine.type != coarse.type and not fine.cast(coarse.type, safe=False).equals(coarse):
            nanoseconds = nanoseconds.set_column(index, field, coarse)
    return nanoseconds


def _get_writer_options(metadata: pq.FileMetaData) -> dict[str, Any]:
    """Return the `ParquetWriter` options that reproduce the codec and the physical types."""
    leaves = [metadata.schema.column(index) for index in range(metadata.num_columns)]
    codec = metadata.row_group(0).column(0).compression
    physical_types: dict[str, set[str]] = {}
    for leaf in leaves:
        physical_types.setdefault(leaf.logical_type.type, set()).add(leaf.physical_type)
    times = [leaf.logical_type.to_json() for leaf in leaves if leaf.logical_type.type == "TIME"]
    return {
        "compression": CODEC_NAMES.get(codec, codec),
        # Otherwise every list's child field is renamed to "element".
        "use_compliant_nested_type": False,
        "use_deprecated_int96_timestamps": _has_int96(metadata)
        and "TIMESTAMP" not in physical_types,
        "store_decimal_as_integer": bool({"INT32", "INT64"} & physical_types.get("DECIMAL", set())),
        "write_time_adjusted_to_utc": any(json.loads(time)["isAdjustedToUTC"] for time in times),
    }


def _update_pandas_metadata(metadata: dict[bytes, bytes], names: set[str]) -> dict[bytes, bytes]:
    """Return `metadata` with the pandas dtype of the columns `names` set to float64."""
    if not names or b"pandas" not in metadata:
        return metadata
    description = json.loads(metadata[b"pandas"])
    for column in description["columns"]:
        if column.get("field_name") in names:
            column.update(pandas_type="float64", numpy_type="float64", metadata=None)
    return metadata | {b"pandas": json.dumps(description).encode()}
