"""The base class of all table formats: header, sampled rows, column loading and cell locations."""

from abc import ABC, abstractmethod
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

from altmin.core.arrays import Array
from altmin.core.columns import plain_name
from altmin.core.errors import InputError
from altmin.io.formatting import MISSING_MARKERS, format_names, is_word, quote_text
from altmin.io.options import MAX_CELLS, MAX_COLUMNS, ReadOptions
from altmin.io.tables.cells import Cells, TextCells
from altmin.io.tables.footers import is_footer, is_footer_candidate
from altmin.io.tables.header import Row, find_table_start, is_units_row

# A row with its 1-based line number.
Record = tuple[int, Row]
# Limits on the sample from which the header, the layout and the column types are detected.
HEAD_ROWS = 200
HEAD_CELLS = 20_000
# The number of cells that are buffered as Python strings before conversion to an array.
CHUNK_CELLS = 100_000
# The maximum number of trailing rows that can be totals or notes.
FOOTER_ROWS = 5


@dataclass(frozen=True)
class CellUpdates:
    """New values for cells, sorted by row. Row 0 is the first data row."""

    rows: Array
    columns: Array
    values: Array


class Table(ABC):
    """A table file, of which only the first rows are read until `load_columns` is called.

    A subclass implements `iter_records` and `write_filled`.
    """

    row_noun = "row"
    # Converts a stored cell to the text that it represents.
    decode_text: Callable[[str], str] = staticmethod(str.strip)

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        self.options = options
        self.missing_markers = MISSING_MARKERS | set(options.missing)
        self.decimal_mark = options.decimal
        self.notes: list[str] = []
        self.head: list[Row] = []
        self.names: Row = []
        self.has_header = False
        self.first_line = 1
        # The columns that the format itself declares not to be numbers.
        self.text_columns: set[int] = set()
        # The columns that the format itself declares to be dates or times.
        self.time_columns: set[int] = set()
        # The id columns of a long table, which every data row must fill.
        self.id_columns: Sequence[int] = ()
        # Whether a row of separators only is a row of missing values, rather than a blank line.
        self.keeps_empty_rows = False
        # The line number of each data row. Empty until it is computed.
        self.line_numbers: Sequence[int] = ()
        self._cached_record: tuple[int, Record] | None = None

    @abstractmethod
    def iter_records(self) -> Iterator[Record]:
        """Yield every row with its 1-based line number, including titles and empty rows."""

    @abstractmethod
    def write_filled(self, updates: CellUpdates, target: Path) -> int:
        """Copy the file to `target` with `updates` applied, and return the count of cells set."""

    def read_head(self) -> None:
        """Detect the header, and set `names`, `head`, `has_header` and `first_line`."""
        head = self.read_first_records()
        if not head:
            raise InputError(f"{self.format_source()} is empty.")
        start, self.has_header = find_table_start([row for _, row in head], self.options.header)
        requested_names = {*self.options.columns} or {*self.options.id_names}
        if (
            self.options.header is None
            and requested_names <= {*head[start][1]}
            and any(map(is_word, requested_names))
        ):
            self.has_header = True
        data_start = start + self.has_header
        self.head = [row for _, row in head[data_start:]]
        if not self.head:
            raise InputError(f"{self.format_source()} is empty below its column names.")
        self.names = head[start][1] if self.has_header else [""] * max(map(len, self.head))
        if (
            self.has_header
            and self.head[1:]
            and is_units_row(self.names, self.head[0], self.head[1:])
        ):
            line = head[data_start][0]
            self.notes.append(f"Skipped {self.row_noun} {line}, which has no numbers.")
            self.head = self.head[1:]
            data_start += 1
        self.first_line = head[data_start - 1][0] + 1 if data_start else 1
        if start:
            self.notes.append(f"Skipped the text above {self.row_noun} {head[start][0]}.")

    def read_first_records(self) -> list[Record]:
        """Return the first non-empty rows, decoded, up to `HEAD_ROWS` and about `HEAD_CELLS`."""
        head = []
        cell_count = 0
        records = (record for record in self.iter_records() if _has_text(record[1]))
        for line, row in islice(records, HEAD_ROWS):
            if len(row) > MAX_COLUMNS:
                raise InputError(f"{self.format_source()} has more than {MAX_COLUMNS:,} columns.")
            head.append((line, list(map(self.decode_text, row))))
            cell_count += len(row)
            if cell_count > HEAD_CELLS and len(head) > 12:
                break
        return head

    def get_sample(self, column: int) -> list[str]:
        """Return the cells of `column` in the sampled data rows."""
        return [row[column] if column < len(row) else "" for row in self.head]

    def load_columns(self, columns: Sequence[int]) -> Cells:
        """Read `columns` from every data row."""
        width = len(self.names)
        text_dtype = np.dtypes.StringDType()
        lines = array("q")
        chunks = []
        pending: list[Row] = []
        for line, row in self._iter_body_records():
            if len(row) != width:
                if _has_text(row[width:]):
                    raise InputError(self.format_width_error(line, len(row)))
                row = (row + [""] * width)[:width]
            lines.append(line)
            pending.append([row[column] for column in columns])
            if len(pending) * len(columns) >= CHUNK_CELLS:
                self.check_size(len(lines), len(columns))
                chunks.append(np.array(pending, text_dtype))
                pending = []
        self.line_numbers = lines
        chunks.append(np.array(pending, text_dtype).reshape(-1, len(columns)))
        return TextCells(np.concatenate(chunks), columns)

    def iter_data_records(self) -> Iterator[Record]:
        """Yield the rows below the header, omitting blank lines."""
        empty_records: list[Record] = []
        for line, row in self.iter_records():
            if line < self.first_line:
                continue
            if _has_text(row):
                yield from empty_records
                empty_records.clear()
                yield line, row
            elif self.keeps_empty_rows and len(row) == len(self.names) > 1:
                empty_records.append((line, row))

    def _iter_body_records(self) -> Iterator[Record]:
        """Yield the data rows, omitting trailing totals and notes."""
        records = self.iter_data_records()
        tail = deque(islice(records, FOOTER_ROWS))
        for record in records:
            yield tail.popleft()
            tail.append(record)
        width = len(self.names)
        body_end = max(
            (line for line, row in tail if not is_footer_candidate(row, width)),
            default=tail[0][0] if tail else 0,
        )
        while len(tail) > 1 and tail[-1][0] > body_end:
            body = (
                row
                for _, row in takewhile(
                    lambda record: record[0] <= body_end, self.iter_data_records()
                )
            )
            if not is_footer(tail[-1][1], width, body, self.id_columns, self.decimal_mark):
                break
            note = f"Skipped {self.row_noun} {tail.pop()[0]}, a total or a note."
            if note not in self.notes:
                self.notes.append(note)
        yield from tail

    def check_size(self, row_count: int, column_count: int) -> None:
        if row_count * column_count > MAX_CELLS:
            raise InputError(f"{self.format_source()} exceeds the limit of {MAX_CELLS:,} cells.")

    def find_column(self, name: str) -> int:
        """Return the index of the column with this `name` or 1-based number."""
        for normalize in (str.strip, plain_name):
            matches = [
                j
                for j, column_name in enumerate(self.names)
                if column_name and normalize(column_name) == normalize(name)
            ]
            if len(matches) == 1:
                return matches[0]
        if name.isdecimal() and 1 <= int(name) <= len(self.names):
            return int(name) - 1
        names = format_names([self.format_column(column) for column in range(len(self.names))], 12)
        raise InputError(
            f"{self.format_source()} has no single column {quote_text(name)}. It has {names}."
        )

    def describe_columns(self, table_kind: str, roles: dict[str, int]) -> str:
        """Return the note that reports which column was used for each role."""
        columns = ", ".join(f"{role} {self.format_column(index)}" for role, index in roles.items())
        return f"Read {self.format_source(brief=True)} as {table_kind}, with columns: {columns}."

    def format_column(self, column: int) -> str:
        return quote_text(self.names[column]) if self.names[column] else str(column + 1)

    def format_source(self, brief: bool = False) -> str:
        """Return the path, or if `brief` the file name only, so that reports leak no directory."""
        return self.path.name if brief else str(self.path)

    def get_line_number(self, row: int) -> int:
        return self.line_numbers[row] if self.line_numbers else self._get_record(row)[0]

    def get_line_numbers(self) -> Sequence[int]:
        self.line_numbers = self.line_numbers or array(
            "q", (line for line, _ in self.iter_data_records())
        )
        return self.line_numbers

    def get_cell(self, row: int, column: int) -> str:
        return self._get_record(row)[1][column]

    def format_location(self, row: int, column: int) -> str:
        line = self.get_line_number(row)
        return (
            f"{self.format_source()}, {self.row_noun} {line}, column {self.format_column(column)}"
        )

    def format_width_error(self, line: int, width: int) -> str:
        return (
            f"{self.format_source()}, {self.row_noun} {line}: there are {width} cells, but the "
            f"table has {len(self.names)} columns."
        )

    def _get_record(self, row: int) -> Record:
        if not self._cached_record or self._cached_record[0] != row:
            self._cached_record = row, next(islice(self.iter_data_records(), row, None))
        return self._cached_record[1]


def _has_text(row: Row) -> bool:
    return any(map(str.strip, row))
