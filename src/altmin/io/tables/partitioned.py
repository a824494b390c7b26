"""Parquet input that the workers of a Dask cluster read, with the columns of the local reader."""

from pathlib import Path
from typing import Any

import numpy as np

from altmin.core.columns import ENTRIES, EVENTS
from altmin.io.options import ReadOptions
from altmin.io.tables import long
from altmin.io.tables.cells import mask_missing_values
from altmin.io.tables.files import LoadedEntries
from altmin.io.tables.parquet import ParquetTable
from altmin.sampling.validation import as_dask_collection

# Up to this size, a table whose first rows do not determine its layout is read by the client.
MAX_LOCAL_ROW_COUNT = 5_000_000


def read_partitioned(path: Path, options: ReadOptions, is_implicit: bool) -> LoadedEntries | None:
    """Return a long table as a Dask frame with the columns "row", "column" and any "value".

    Return None if the client must read the table: it is wide, or its values are stored as text.
    """
    table = ParquetTable(path, options)
    is_long = is_implicit or long.detect_long_layout(table)
    if is_long is False or (is_long is None and len(table.line_numbers) <= MAX_LOCAL_ROW_COUNT):
        return None
    kind = EVENTS if is_implicit else ENTRIES
    columns = long.resolve_table_columns(table, kind, check_layout=is_implicit or not is_long)
    if table.text_columns.intersection(columns[2:]):
        return None
    names = [table.names[column] for column in columns]
    frame = as_dask_collection(path.absolute())[names]
    frame.columns = ["row", "column", "value"][: len(names)]
    if options.missing and columns[2:]:
        frame = frame.map_partitions(_mask_missing_values, options.missing)
    roles = dict(zip(kind.roles, columns, strict=False))
    return LoadedEntries(
        frame, [table.describe_columns("Parquet partitions", roles)], tuple(names[:2])
    )


def _mask_missing_values(partition: Any, missing: tuple[str, ...]) -> Any:
    column = partition["value"]
    dtype = np.float32 if column.dtype.kind == "f" and column.dtype.itemsize == 4 else np.float64
    values = column.to_numpy(dtype, copy=True, na_value=np.nan)
    mask_missing_values(values, missing)
    return partition.assign(value=values)
