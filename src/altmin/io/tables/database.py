"""Table columns stored in DuckDB, which parses and encodes large files in parallel."""

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from altmin.core.arrays import Array
from altmin.core.ids import encode_ids
from altmin.io.options import MAX_CELLS
from altmin.io.tables.cells import Cells
from altmin.io.tables.footers import is_footer_candidate
from altmin.io.tables.table import Table

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


def open_database() -> "DuckDBPyConnection":
    """Open an in-memory database with no extension downloads, progress bar or temporary files."""
    import duckdb

    offline_config = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    database = duckdb.connect(config={**offline_config, "temp_directory": ""})
    database.execute("SET enable_progress_bar = false")
    return database


def quote_literal(text: object) -> str:
    """Return `text` as an SQL string literal, for clauses that accept no bound parameter."""
    return "'" + str(text).replace("'", "''") + "'"


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_path(path: Path) -> str:
    """Return `path` as an SQL literal that DuckDB interprets as neither a glob nor a URL."""
    return quote_literal(glob.escape(str(path.absolute())))


class DatabaseCells(Cells):
    """The table `cells` of `database`, in which the column of index j is named cj."""

    def __init__(self, database: "DuckDBPyConnection") -> None:
        self.execute = database.execute
        self.row_count = self.execute("SELECT count(*) FROM cells").fetchall()[0][0]
        schema = self.execute("DESCRIBE cells").fetchall()
        self.column_types = {name: column_type for name, column_type, *_ in schema}

    def __len__(self) -> int:
        return self.row_count

    def encode_labels(self, column: int) -> tuple[list[str], Array]:
        text = f"coalesce(c{column}::VARCHAR, '')"
        # Most ids are non-negative integers, which encode six times as fast as text.
        cast = f"TRY_CAST({text} AS BIGINT)"
        integer = f"CASE WHEN {cast}::VARCHAR = {text} THEN {cast} ELSE -1 END"
        sample_query = f"SELECT min({integer}) >= 0 FROM (FROM cells LIMIT 1000)"
        if self.execute(sample_query).fetchall()[0][0]:
            numbers = self._fetch_columns([integer])[0]
            if numbers.min() >= 0:
                ids, codes = encode_ids(numbers, column)
                return list(map(str, ids.tolist())), codes
        self.execute(f"CREATE OR REPLACE TYPE label AS ENUM (SELECT DISTINCT {text} FROM cells)")
        labels = self.execute("SELECT enum_range(NULL::label)").fetchall()[0][0]
        return labels, self._fetch_columns([f"enum_code({text}::label)"])[0]

    def cast_to_float(
        self, columns: Sequence[int], decimal_mark: str, missing_markers: frozenset[str]
    ) -> Array:
        marker_list = ", ".join(map(quote_literal, sorted(missing_markers)))

        def build_cast(name: str) -> str:
            if self.column_types[name] != "VARCHAR":
                return f"coalesce({name}::DOUBLE, 'nan')"
            # A cast accepts "2020_01", and reads a thousands separator "." as a decimal point.
            text = f"replace({name}, '_', '?')"
            if decimal_mark != ".":
                text = f"replace(replace({text}, '.', '?'), ',', '.')"
            is_missing = f"coalesce({name}, '') IN ({marker_list})"
            fallback = f"CASE WHEN {is_missing} THEN 'nan' ELSE 'inf' END"
            return f"coalesce(TRY_CAST({text} AS DOUBLE), ({fallback})::DOUBLE)"

        return np.array(self._fetch_columns([build_cast(f"c{column}") for column in columns])).T

    def _fetch_columns(self, expressions: list[str]) -> list[Array]:
        select_list = ", ".join(
            f"{expression} AS v{index}" for index, expression in enumerate(expressions)
        )
        return list(self.execute(f"SELECT {select_list} FROM cells").fetchnumpy().values())


def load_strict_csv(table: Table, separator: str, columns: Sequence[int]) -> DatabaseCells | None:
    """Load `columns` with DuckDB, or return None if the rows below the header are not strict CSV.

    All cells are read as text, because type inference would round 4.5 and convert 007 to 7.
    """
    import duckdb

    names = [f"c{column}" for column in range(len(table.names))]
    select_list = ", ".join(names[column] for column in columns)
    types = ", ".join(f"{name}: 'VARCHAR'" for name in names)
    compression = "gzip" if table.path.suffix.lower() == ".gz" else "none"
    is_nonempty = f"c0 >= '!' OR trim(concat({', '.join(names)})) <> ''"
    # LIMIT makes the scan serial. A cell with its separator occupies about two bytes or more,
    # so a smaller file cannot exceed MAX_CELLS.
    is_bounded = compression == "none" and table.path.stat().st_size <= 2 * MAX_CELLS
    limit = "" if is_bounded else f"LIMIT {MAX_CELLS // len(columns) + 1}"
    database = open_database()
    try:
        database.execute(
            f"""CREATE TABLE cells AS SELECT {select_list} FROM read_csv(
                {quote_path(table.path)}, columns = {{{types}}},
                delim = {quote_literal(separator)}, skip = {table.first_line - 1},
                header = false, auto_detect = false, quote = '"', escape = '"',
                strict_mode = true, compression = '{compression}', hive_partitioning = false
            ) WHERE {"true" if table.keeps_empty_rows else is_nonempty} {limit}"""
        )
    except duckdb.InterruptException:
        raise KeyboardInterrupt from None
    except duckdb.Error:
        return None
    cells = DatabaseCells(database)
    table.check_size(len(cells), len(columns))
    boundary_rows = database.execute(
        f"FROM cells WHERE rowid IN (0, {len(cells) - 1}) ORDER BY rowid"
    )
    rows = [[table.decode_text(cell or "") for cell in row] for row in boundary_rows.fetchall()]
    # Row indices must equal those of `Table.load_columns`: error locations and updates use them.
    has_same_start = rows[:1] == [[table.get_sample(column)[0] for column in columns]]
    if not has_same_start or not any(rows[-1]) or is_footer_candidate(rows[-1], len(names)):
        return None
    return cells
