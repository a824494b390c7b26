"""Table output: CSV, TSV, Parquet or xlsx by file suffix, or CSV to a stream."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import IO, Any

import numpy as np

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.io.storage.atomic import atomic_write
from altmin.io.storage.formats import check_output_format
from altmin.io.tables.database import open_database, quote_identifier, quote_literal
from altmin.io.tables.files import get_format
from altmin.io.tables.formulas import escape_cell

type Columns = Sequence[tuple[str, Array]]
# Excel's limit of 2**20 rows, minus the header.
MAX_SHEET_ROWS = 1_048_575


def check_table_format(path: Path) -> None:
    """Raise `InputError` unless `path` denotes a format that `write_table` supports."""
    if get_format(path) not in ("text", "Parquet", "xlsx"):
        raise InputError(f"Cannot write a table as {path}. Use CSV, TSV, Parquet or xlsx.")
    check_output_format(path, get_format(path))


def write_table(columns: Columns, path: Path) -> None:
    """Write (name, array) pairs to `path` atomically. Text columns have the dtype object."""
    check_table_format(path)
    file_format = get_format(path)
    name = path.name.lower()
    with atomic_write(path) as temporary:
        if file_format == "xlsx":
            _write_workbook(columns, temporary)
        elif file_format == "Parquet":
            _export_columns(columns, temporary, "FORMAT parquet")
        else:
            separator = "\t" if name.removesuffix(".gz").endswith(".tsv") else ","
            compression = "gzip" if name.endswith(".gz") else "none"
            _write_csv(columns, temporary, separator, compression)


def to_records(columns: Columns) -> list[dict[str, Any]]:
    """Return one dictionary of Python values for each row."""
    names = [name for name, _ in columns]
    rows = zip(*(values.tolist() for _, values in columns), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def print_table(columns: Columns, stream: IO[bytes]) -> None:
    """Write `columns` to `stream` as CSV."""
    with tempfile.TemporaryDirectory() as directory:
        _write_csv(columns, path := Path(directory, "table.csv"))
        with path.open("rb") as file:
            shutil.copyfileobj(file, stream)


def _write_csv(
    columns: Columns, path: Path, separator: str = ",", compression: str = "none"
) -> None:
    escaped = [(escape_cell(name), _escape_column(values)) for name, values in columns]
    _export_columns(escaped, path, f"FORMAT csv, DELIM '{separator}', COMPRESSION '{compression}'")


def _escape_column(values: Array) -> Array:
    """Apply `escape_cell` to the strings in `values`, once for each distinct string."""
    if values.dtype.kind not in "OUT":
        return values
    cells = values.tolist()
    texts = (cell for cell in set(cells) if isinstance(cell, str))
    replacements = {text: escaped for text in texts if (escaped := escape_cell(text)) != text}
    if not replacements:
        return values
    return np.array([replacements.get(cell, cell) for cell in cells], object)


def _export_columns(columns: Columns, path: Path, options: str) -> None:
    import duckdb

    database = open_database()
    arrays = {f"c{index}": values for index, (_, values) in enumerate(columns)}
    database.register("arrays", arrays)
    select_list = ", ".join(
        f"c{index} AS {quote_identifier(name)}" for index, (name, _) in enumerate(columns)
    )
    try:
        database.execute(
            f"COPY (SELECT {select_list} FROM arrays) TO {quote_literal(path)} "
            f"({options}, USE_TMP_FILE false)"
        )
    except duckdb.IOException as error:
        raise OSError(str(error)) from None


def _write_workbook(columns: Columns, path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    if len(columns[0][1]) > MAX_SHEET_ROWS:
        raise InputError(f"A sheet has at most {MAX_SHEET_ROWS:,} rows. Use CSV or Parquet.")
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def create_cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
        # Otherwise openpyxl stores text such as "=1+1" as a formula.
        cell.data_type = "s"
        return cell

    # After a failed write, an open sheet would print a traceback when it is garbage-collected.
    with closing(sheet):
        sheet.append([create_cell(name) for name, _ in columns])
        for row in zip(*(values.tolist() for _, values in columns), strict=True):
            sheet.append([create_cell(value) for value in row])
    workbook.save(path)
