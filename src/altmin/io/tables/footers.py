"""Distinguishes a table's closing totals from data rows whose id is "Total" or "Mean"."""

import math
import re
from collections.abc import Iterable, Sequence

from altmin.io.formatting import is_word, parse_any_number, parse_number
from altmin.io.tables.header import Row

_SUM_LABEL = re.compile(r"(grand )?totals?:?|sum", re.IGNORECASE)
_MEAN_LABEL = re.compile(r"mean|average", re.IGNORECASE)
# An aggregate matches up to this relative error, or up to the rounding of its last digit.
RELATIVE_TOLERANCE = 0.01
# Above this row count, a value over twice the column's maximum is a total, even if outdated.
MIN_OUTDATED_TOTAL_ROW_COUNT = 10


def is_footer_candidate(row: Row, width: int) -> bool:
    """Return whether `row` is a note, or has the label of a total or a mean."""
    label = _get_label(row)
    return _is_note(row, width) or bool(_SUM_LABEL.fullmatch(label) or _MEAN_LABEL.fullmatch(label))


def is_footer(
    row: Row, width: int, body: Iterable[Row], id_columns: Sequence[int], decimal: str | None
) -> bool:
    """Return whether the candidate `row` is a note or aggregates `body`, the rows above it.

    `id_columns` are the id columns of a long table, and are empty for any other table.
    """
    cells = [cell.strip() for cell in row] + [""] * (width - len(row))
    if _is_note(row, width) or not all(cells[column] for column in id_columns):
        return True
    if sum(map(bool, cells)) == 1:
        return width > 1

    def parse_cell(text: str) -> float:
        return parse_number(text, decimal) if decimal else parse_any_number(text)

    label = _get_label(row)
    values: dict[int, list[float]] = {
        column: []
        for column, cell in enumerate(cells)
        if column not in id_columns and math.isfinite(parse_cell(cell))
    }
    for other in body:
        if any(other[column].strip() == label for column in id_columns if column < len(other)):
            return False
        for column, numbers in values.items():
            if column < len(other) and math.isfinite(value := parse_cell(other[column])):
                numbers.append(value)
    # A matrix row may match by chance in one column, so at least half of them must match.
    matches = [
        _is_aggregate(label, cells[column], parse_cell(cells[column]), numbers)
        for column, numbers in values.items()
        if len(numbers) > 1
    ]
    return bool(matches) and 2 * sum(matches) >= len(matches)


def _is_aggregate(label: str, text: str, value: float, numbers: list[float]) -> bool:
    expected = sum(numbers)
    if _MEAN_LABEL.fullmatch(label):
        expected /= len(numbers)
    elif len(numbers) >= MIN_OUTDATED_TOTAL_ROW_COUNT and abs(value) > 2 * max(map(abs, numbers)):
        return True
    fraction = re.search(r"[.,](\d+)$", text)
    rounding_error = 0.5 * 10.0 ** -len(fraction[1]) if fraction else 0.0
    return abs(value - expected) <= max(rounding_error, RELATIVE_TOLERANCE * abs(expected))


def _get_label(row: Row) -> str:
    return next((cell.strip() for cell in row if cell.strip()), "")


def _is_note(row: Row, width: int) -> bool:
    return len(row) == 1 < width and is_word(_get_label(row))
