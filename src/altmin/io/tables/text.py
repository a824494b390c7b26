"""Delimited text, plain or gzipped: CSV, TSV, MovieLens `::` files and similar formats."""

import codecs
import csv
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

from altmin.core.errors import InputError
from altmin.io.formatting import format_number
from altmin.io.options import MAX_LINE_LENGTH, ReadOptions
from altmin.io.tables.cells import Cells
from altmin.io.tables.database import load_strict_csv
from altmin.io.tables.formulas import unescape_cell
from altmin.io.tables.table import CellUpdates, Record, Table

# In order of precedence on a tie: decimal commas can be as regular per row as semicolons.
SEPARATORS = ("\t", "::", ";", ",", "|")
# DuckDB is slower on smaller files (start-up time) and on wider ones (query planning).
MIN_DATABASE_BYTES = 500_000
MAX_DATABASE_COLUMNS = 1000
BOM = "\ufeff"


def open_text(path: Path, mode: str, encoding: str) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode + "t", encoding=encoding, newline="")


class TextTable(Table):
    row_noun = "line"
    decode_text = staticmethod(unescape_cell)

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        self.separator = options.separator or self._detect_separator()
        self.read_head()

    def iter_records(self) -> Iterator[Record]:
        for line, raw_lines, row in self._parse_records(self._iter_lines(), self.separator):
            # In non-strict mode, an unclosed quote would consume all subsequent rows.
            if len(raw_lines) > 1:
                list(self._parse_records(raw_lines, self.separator, strict=True, line=line))
            yield line, row

    def load_columns(self, columns: Sequence[int]) -> Cells:
        use_database = (
            self.path.stat().st_size >= MIN_DATABASE_BYTES
            and len(self.names) <= MAX_DATABASE_COLUMNS
            and codecs.lookup(self.options.encoding).name == "utf-8"
        )
        cells: Cells | None = (
            load_strict_csv(self, self.separator, columns) if use_database else None
        )
        if cells is None:
            cells = super().load_columns(columns)
        cells.decode_text = self.decode_text
        return cells

    def format_width_error(self, line: int, width: int) -> str:
        advice = f" A cell that contains {self.separator!r} must be quoted."
        return super().format_width_error(line, width) + advice

    def write_filled(self, updates: CellUpdates, target: Path) -> int:
        cells = zip(
            updates.rows.tolist(), updates.columns.tolist(), updates.values.tolist(), strict=True
        )
        lines = self.get_line_numbers()
        changes = ((lines[row], group) for row, group in groupby(cells, itemgetter(0)))
        next_line, group = next(changes, (0, iter(())))
        with open_text(target, "w", self.options.encoding) as stream:
            for line, raw_lines, _ in self._parse_records(self._iter_lines(), self.separator):
                text = "".join(raw_lines)
                if line == next_line:
                    text = self._fill_record(text, {column: value for _, column, value in group})
                    next_line, group = next(changes, (0, iter(())))
                stream.write(text)
        return len(updates.values)

    def _fill_record(self, text: str, values: dict[int, float]) -> str:
        """Return the record `text` with `values` set by column index, and all else verbatim."""
        separator = re.escape(self.separator) + ("+" if self.separator == " " else "")
        stripped = text.removeprefix(BOM).lstrip(" " if self.separator == " " else "")
        prefix = text[: len(text) - len(stripped)]
        body = stripped.rstrip("\r\n")
        # `parts` alternates between cells and separators.
        if '"' not in body:
            parts = re.split(f"({separator})", body)
        else:
            cell = rf'((?: *"(?:[^"]|"")*+")?(?:(?!{separator}).)*)({separator}|\Z)'
            parts = []
            for match in re.finditer(cell, body, re.DOTALL):
                parts += match.groups()
                if not match[2]:
                    parts.pop()
                    break
        parts += [self.separator, ""] * (max(values) - len(parts) // 2)
        for column, value in values.items():
            old = parts[2 * column]
            new = format_number(value, self.decimal_mark)
            if '"' in old or self.separator in new:
                new = f'"{new}"'
            parts[2 * column] = old[: len(old) - len(old.lstrip(" "))] + new
        return prefix + "".join(parts) + stripped[len(body) :]

    def _iter_lines(self) -> Iterator[str]:
        try:
            with open_text(self.path, "r", self.options.encoding) as stream:
                while text := stream.readline(MAX_LINE_LENGTH):
                    if len(text) == MAX_LINE_LENGTH:
                        raise InputError(
                            f"{self.path} has a line of over {MAX_LINE_LENGTH:,} characters."
                        )
                    yield text
        except (UnicodeError, LookupError) as error:
            raise InputError(
                f"{self.path} is not {self.options.encoding} text ({error}). Save it as UTF-8, "
                "or specify its encoding, as in --encoding cp1252."
            ) from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{self.path} is truncated or not a gzip file: {error}.") from None

    def _parse_records(
        self, lines: Iterable[str], separator: str, strict: bool = False, line: int = 1
    ) -> Iterator[tuple[int, list[str], list[str]]]:
        """Yield each record's first line number, its verbatim lines, and its cells."""
        raw_lines: list[str] = []
        # The csv module takes separators of one character only.
        delimiter = separator if len(separator) == 1 else "\x1f"

        def iter_content() -> Iterator[str]:
            for text in lines:
                raw_lines.append(text)
                # Within a quoted cell, a byte order mark is data.
                content = text if len(raw_lines) > 1 else text.removeprefix(BOM)
                yield content.replace(separator, delimiter)

        try:
            for row in csv.reader(
                iter_content(), delimiter=delimiter, skipinitialspace=True, strict=strict
            ):
                if delimiter != separator and '"' in raw_lines[0]:
                    row = [cell.replace(delimiter, separator) for cell in row]
                yield line, raw_lines, row
                line += len(raw_lines)
                raw_lines = []
        except csv.Error as error:
            raise InputError(
                f"{self.path}, line {line}: a quote is not closed, or a cell is too long ({error})."
            ) from None

    def _detect_separator(self) -> str:
        """Return the separator that splits the most lines into the same number of cells."""
        lines = []
        size = 0
        for text in islice(filter(str.strip, self._iter_lines()), 200):
            lines.append(text)
            if (size := size + len(text)) > 1_000_000 and len(lines) > 5:
                break

        def count_consistent_rows(separator: str) -> int:
            try:
                widths = Counter(len(row) for _, _, row in self._parse_records(lines, separator))
            except InputError:
                return 0
            single_cell_count = widths.pop(1, 0)
            return max(widths.values()) if widths and single_cell_count <= 2 * widths.total() else 0

        best = max(SEPARATORS, key=count_consistent_rows)
        if count_consistent_rows(" ") > count_consistent_rows(best):
            # Spaces within the cells of a delimited file can also be regular per row.
            return best if 2 * count_consistent_rows(best) >= len(lines) else " "
        return best if count_consistent_rows(best) else ","
