"""Detection of a table's header row, and of the titles and units above and below it."""

import math
import re
from itertools import pairwise, zip_longest
from statistics import median

from altmin.core.columns import ENTRIES, find_named_columns
from altmin.io.formatting import MISSING_MARKERS, has_fraction, is_word, parse_any_number

Row = list[str]

_ID_NAME = re.compile(
    r"(?i:#|key|name|row[ _.]?(names?|number|no)?|unnamed: 0|__index_level_\d+__"
    r"|(user|customer|respondent|subject|participant|patient|sample|record|case)(id)?|timestamp"
    r"|(.*[\W_])?(id|uuid|zip|zipcode|postcode|phone)|id[ _].*)|.*[a-z](Id|ID)"
)
# These may also name a measurement: NO is nitric oxide, and an index can be a score.
_AMBIGUOUS_ID_NAME = re.compile(r"n[or]\.?|index", re.IGNORECASE)


def find_entry_columns(names: Row) -> list[int | None]:
    """Return the indices of the columns named as row id, column id and value, or None for each."""
    return find_named_columns(names, ENTRIES)


def is_id_name(name: str, cells: Row) -> bool:
    """Return whether a column with this `name` and these sampled `cells` contains ids."""
    if _AMBIGUOUS_ID_NAME.fullmatch(name):
        return not has_fraction(cells) and MISSING_MARKERS.isdisjoint(cells)
    return bool(_ID_NAME.fullmatch(name))


def find_table_start(rows: list[Row], header: bool | None) -> tuple[int, bool]:
    """Return the index of the table's first row in `rows`, and whether that row is a header."""
    cell_counts = [sum(map(bool, row)) for row in rows]
    title_count = 0
    while title_count < len(rows) - 1 and max(cell_counts) > 1 and _is_title(rows[title_count]):
        title_count += 1
    if header is False:
        return title_count, False
    middle = min(max(len(rows) // 2, title_count + 1), len(rows) - 1)
    is_numeric = [_is_numeric(cells) for cells in zip_longest(*rows[middle:], fillvalue="")]
    median_cell_count = median(cell_counts[middle:])
    header_indices = []
    for index in range(title_count, len(rows)):
        if _is_header_row(rows[index], rows[index + 1 : index + 6], is_numeric):
            if 2 * cell_counts[index] >= max(cell_counts):
                header_indices.append(index)
        elif cell_counts[index] >= median_cell_count or any(map(_is_number, rows[index][2:])):
            break
    if not header_indices:
        return title_count, bool(header)
    # A row of group names above the header has repeated or empty cells.
    return max(header_indices, key=lambda index: len(set(rows[index]) - {""})), True


def is_units_row(names: Row, row: Row, next_rows: list[Row]) -> bool:
    """Return whether `row`, directly below the header, has units: no id and no number."""
    ids = [other[0] for other in next_rows]
    has_ids = any(map(is_word, ids)) or (
        MISSING_MARKERS.isdisjoint(ids) and is_id_name(names[0], ids)
    )
    if not has_ids or "" in ids or row[0] not in MISSING_MARKERS or any(map(_is_number, row)):
        return False
    # A first cell such as "NA" or "-" is an id, unless the row's words are above numeric columns.
    columns = zip(row, zip_longest(*next_rows, fillvalue=""), strict=False)
    is_unit = [_is_numeric(cells) for cell, cells in columns if is_word(cell)]
    return not row[0] or (bool(is_unit) and all(is_unit))


def _is_number(cell: str) -> bool:
    return not math.isnan(parse_any_number(cell))


def _is_title(row: Row) -> bool:
    cells = [cell for cell in row if cell]
    return row[0].startswith(("# ", "% ", "sep=")) or (len(cells) == 1 and is_word(cells[0]))


def _is_numeric(cells: tuple[str, ...]) -> bool:
    """Return whether at least half of the non-missing `cells` are numbers, or all are missing."""
    is_text = [is_word(cell) for cell in cells if cell not in MISSING_MARKERS]
    return 2 * sum(is_text) <= len(is_text)


def _get_increasing_numbers(row: Row) -> list[float]:
    """Return the numbers in `row` if there are several and they strictly increase, or else []."""
    numbers = [value for value in map(parse_any_number, row) if not math.isnan(value)]
    return numbers if len(numbers) > 1 and all(a < b for a, b in pairwise(numbers)) else []


def _is_year_sequence(row: Row) -> bool:
    numbers = _get_increasing_numbers(row)
    return bool(numbers) and all(1900 <= value <= 2100 and value % 1 == 0 for value in numbers)


def _is_header_row(row: Row, next_rows: list[Row], is_numeric: list[bool]) -> bool:
    numeric_column_cells = [
        cell for cell, is_selected in zip(row, is_numeric, strict=False) if is_selected
    ]
    is_text = [is_word(cell) for cell in numeric_column_cells if cell not in MISSING_MARKERS]
    if 2 * sum(is_text) > len(is_text) or None not in find_entry_columns(row)[:2]:
        return True
    # A header can be numeric: years, wavelengths or item numbers.
    numbers = _get_increasing_numbers(row)
    if not numbers or not all(row[1:-1]):
        return False
    if is_id_name(row[0], []) or (len(numbers) > 2 and is_text[:1] == [True]):
        return True
    if _is_year_sequence(row):
        return not any(map(_is_year_sequence, next_rows))
    is_evenly_spaced = len({round(b - a, 6) for a, b in pairwise(numbers)}) == 1
    if not row[0]:
        return is_evenly_spaced and numbers[0] in (0, 1) and all(other[0] for other in next_rows)
    min_count = 5 if is_evenly_spaced else 12
    return len(numbers) >= min_count and not all(map(_get_increasing_numbers, next_rows))
