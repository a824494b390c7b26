"""Excel workbooks. Imputation edits the sheet's XML directly, to preserve all other content."""

import io
import re
import shutil
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils import column_index_from_string, get_column_letter

from altmin.core.errors import InputError
from altmin.io.formatting import detect_decimal_mark, format_names, format_number, quote_text
from altmin.io.options import MAX_SHEET_BYTES, ReadOptions
from altmin.io.tables.table import HEAD_CELLS, HEAD_ROWS, CellUpdates, Record, Table

_ELEMENT = r"<(?P<prefix>\w+:|){0}\b(?P<tags>[^>]*?)(?:/>|>(?P<body>.*?)</(?P=prefix){0}>)"
_ROW, _CELL = (re.compile(_ELEMENT.format(name), re.DOTALL) for name in ("row", "c"))
_FORMULA = re.compile(r"<(\w+:)?f\b")
_READ_ERRORS = (zipfile.BadZipFile, zlib.error, LookupError, SyntaxError, TypeError, ValueError)


class WorkbookTable(Table):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        with self._translate_errors():
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
            if size > MAX_SHEET_BYTES:
                raise InputError(f"{path} decompresses to over {MAX_SHEET_BYTES >> 30} GiB.")
            # Load from memory, because openpyxl would otherwise keep the file open.
            buffer = io.BytesIO(path.read_bytes())
            self.workbook = openpyxl.load_workbook(buffer, read_only=True, data_only=True)
        self._select_sheet(options.sheet)
        # Only numbers that are stored as text have a decimal mark.
        with self._translate_errors():
            rows = islice(self.sheet.iter_rows(values_only=True), HEAD_ROWS)
            text_cells = (cell for row in rows for cell in row if isinstance(cell, str))
            self.decimal_mark = (
                self.decimal_mark or detect_decimal_mark(islice(text_cells, HEAD_CELLS)) or "."
            )
        self.read_head()
        if len(self.workbook.sheetnames) > 1 and options.sheet is None:
            self.notes.append("The workbook has other sheets. Choose one with --sheet.")

    def iter_records(self) -> Iterator[Record]:
        # The size that a sheet declares is often wrong.
        self.sheet.reset_dimensions()
        with self._translate_errors():
            for line, row in enumerate(self.sheet.iter_rows(values_only=True), 1):
                cells = [self._format_cell(value) for value in row]
                # Cell formatting alone can extend a row to the sheet's last column.
                while cells and not cells[-1]:
                    cells.pop()
                # Pad a one-cell data row, so that footer detection does not classify it as a note.
                yield line, cells if len(cells) != 1 or " " in cells[0] else [*cells, ""]

    def format_source(self, brief: bool = False) -> str:
        return f"{super().format_source(brief)}, sheet {quote_text(self.sheet.title)}"

    def format_location(self, row: int, column: int) -> str:
        name = f" (column {self.format_column(column)})" if self.names[column] else ""
        reference = f"{get_column_letter(column + 1)}{self.get_line_number(row)}"
        return f"{self.format_source()}, cell {reference}{name}"

    def write_filled(self, updates: CellUpdates, target: Path) -> int:
        changes: dict[int, dict[int, float]] = defaultdict(dict)
        for row, column, value in zip(updates.rows, updates.columns, updates.values, strict=True):
            changes[self.get_line_number(row)][int(column) + 1] = float(value)
        with (
            zipfile.ZipFile(self.path) as source_archive,
            zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as target_archive,
        ):
            for name in source_archive.namelist():
                if name == self.sheet._worksheet_path:
                    target_archive.writestr(
                        name, _fill_sheet(source_archive.read(name).decode(), changes)
                    )
                elif name == "xl/workbook.xml":
                    target_archive.writestr(
                        name, _enable_recalculation(source_archive.read(name).decode())
                    )
                else:
                    with (
                        source_archive.open(name) as member,
                        target_archive.open(name, "w") as copy,
                    ):
                        shutil.copyfileobj(member, copy)
        return sum(map(len, changes.values()))

    def _select_sheet(self, name: str | None) -> None:
        """Set `sheet` to the sheet `name`, or else to the first with three multi-cell rows."""
        sheets = [sheet for sheet in self.workbook.worksheets if name in (None, sheet.title)]
        if not sheets:
            titles = format_names([quote_text(title) for title in self.workbook.sheetnames])
            raise InputError(f"{self.path} has no sheet {quote_text(name or '')}. It has {titles}.")
        for sheet in sheets:
            self.sheet = sheet
            if sum(sum(map(bool, row)) > 1 for _, row in self.read_first_records()) > 2:
                return
        self.sheet = sheets[0]

    def _format_cell(self, value: Any) -> str:
        if isinstance(value, float):
            return format_number(value, self.decimal_mark)
        return "" if value is None else str(value)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        # openpyxl warns about features that it would drop on saving, but it never saves here.
        warnings.filterwarnings("ignore", module="openpyxl")
        try:
            yield
        except InputError:
            raise
        except _READ_ERRORS as error:
            raise InputError(f"{self.path} is damaged or not an xlsx workbook: {error}.") from None


def _get_attribute(element: re.Match[str], name: str) -> str | None:
    match = re.search(rf"""\s{name}=["']([^"']*)""", element["tags"])
    return match and match[1]


def _fill_sheet(xml: str, changes: dict[int, dict[int, float]]) -> str:
    """Return `xml` with `changes[line][column]` set. Delete the changes that target a formula."""
    line = 0

    def fill_row(row: re.Match[str]) -> str:
        nonlocal line
        line = int(_get_attribute(row, "r") or line + 1)
        if line not in changes:
            return row[0]
        prefix = row["prefix"]
        column = 0
        cells = {}
        for cell in _CELL.finditer(row["body"]):
            reference = (_get_attribute(cell, "r") or "").rstrip("0123456789")
            column = column_index_from_string(reference) if reference else column + 1
            cells[column] = cell
        parts = {column: cell[0] for column, cell in cells.items()}
        for column, value in list(changes[line].items()):
            if _FORMULA.search(parts.get(column, "")):
                del changes[line][column]
                continue
            style = _get_attribute(cells[column], "s") if column in cells else None
            attributes = f'r="{get_column_letter(column)}{line}"'
            if style:
                attributes += f' s="{style}"'
            parts[column] = f"<{prefix}c {attributes}><{prefix}v>{value!r}</{prefix}v></{prefix}c>"
        attributes = re.sub(r'\sspans="[^"]*"', "", row["tags"])
        body = "".join(parts[key] for key in sorted(parts))
        return f"<{prefix}row{attributes}>{body}</{prefix}row>"

    return _ROW.sub(fill_row, xml)


def _enable_recalculation(xml: str) -> str:
    """Return the workbook `xml` with the flag that recalculates all formulas on load."""
    xml = re.sub(r'\sfullCalcOnLoad="\w*"', "", xml)
    return re.sub(r"<(\w+:)?calcPr\b", r'\g<0> fullCalcOnLoad="1"', xml)
