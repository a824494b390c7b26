"""Loaded table columns, and their conversion to validated ids and numbers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.io.formatting import (
    convert_to_ids,
    detect_decimal_mark,
    parse_any_number,
    parse_number,
    quote_text,
)
from altmin.io.options import MAX_ID_LENGTH

if TYPE_CHECKING:
    from altmin.io.tables.table import Table

# The maximum number of sampled cells from which the decimal mark is detected.
MAX_DECIMAL_SAMPLES = 5000


class Cells(ABC):
    """A subset of a table's columns, addressed by their indices in the table."""

    # Converts a stored cell to the text that it represents.
    decode_text: Callable[[str], str] = staticmethod(str.strip)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def encode_labels(self, column: int) -> tuple[list[str], Array]:
        """Return the unique texts of `column`, and each row's index into them."""

    @abstractmethod
    def cast_to_float(
        self, columns: Sequence[int], decimal_mark: str, missing_markers: frozenset[str]
    ) -> Array:
        """Return a float matrix of `columns`: NaN if missing, infinity if the fast cast fails."""


class TextCells(Cells):
    """Columns stored as unparsed strings."""

    def __init__(self, texts: Array, columns: Sequence[int]) -> None:
        self.columns = dict(zip(columns, texts.T, strict=True))
        self.row_count = len(texts)

    def __len__(self) -> int:
        return self.row_count

    def encode_labels(self, column: int) -> tuple[list[str], Array]:
        return _factorize_texts(self.columns[column].tolist())

    def cast_to_float(
        self, columns: Sequence[int], decimal_mark: str, missing_markers: frozenset[str]
    ) -> Array:
        values = np.full((self.row_count, len(columns)), np.inf, order="F")
        for index, column in enumerate(columns):
            texts = self.columns[column].tolist()
            joined = "".join(texts)
            # `float` accepts "2020_01", and reads a thousands separator "." as a decimal point.
            if "_" in joined or (decimal_mark == "," and "." in joined):
                continue
            try:
                values[:, index] = [
                    np.nan if text in missing_markers else float(text.replace(decimal_mark, "."))
                    for text in texts
                ]
            except ValueError:
                continue
        return values


def _factorize_texts(texts: Iterable[str]) -> tuple[list[str], Array]:
    code_by_text: dict[str, int] = {}
    codes = [code_by_text.setdefault(text, len(code_by_text)) for text in texts]
    return list(code_by_text), np.array(codes, np.int32)


def read_labels(cells: Cells, column: int) -> tuple[list[str], Array]:
    """Return the unique decoded texts of `column`, and each row's index into them."""
    raw_labels, codes = cells.encode_labels(column)
    labels, merged_codes = _factorize_texts(map(cells.decode_text, raw_labels))
    return labels, merged_codes[codes]


def check_ids(table: "Table", column: int, labels: list[str], codes: Array) -> None:
    """Raise `InputError` for an id that is empty, exceeds `MAX_ID_LENGTH` or ends in NUL."""
    for code, label in enumerate(labels):
        if label.endswith("\0"):
            cause = f"{quote_text(label)} ends in a NUL character"
        elif len(label) > MAX_ID_LENGTH:
            cause = f"is longer than {MAX_ID_LENGTH} characters"
        elif not label:
            cause = "is missing"
        else:
            continue
        location = table.format_location(int(np.argmax(codes == code)), column)
        raise InputError(f"{location}: the id {cause}.")


def sort_ids(labels: Sequence[str], codes: Array) -> tuple[Array, Array]:
    """Return the sorted unique ids of `labels`, and `codes` converted to indices into them."""
    ids, indices = np.unique(convert_to_ids(labels), return_inverse=True)
    return ids, indices.astype(np.int32)[codes]


def read_numbers(table: "Table", cells: Cells, columns: Sequence[int]) -> tuple[Array, Array]:
    """Parse `columns` as numbers. This sets `table.decimal_mark` if it is unset.

    Returns
    -------
    values : array of shape (row_count, len(columns))
        NaN where a cell is missing or is not a number.
    is_text : boolean array of the same shape
        True where a cell is neither a number nor a missing-value marker.
    """
    sampled = (text for column in columns for text in table.get_sample(column))
    samples = islice((text for text in sampled if "." in text or "," in text), MAX_DECIMAL_SAMPLES)
    table.decimal_mark = table.decimal_mark or detect_decimal_mark(samples)
    decimal_mark = table.decimal_mark or "."
    values = cells.cast_to_float(columns, decimal_mark, table.missing_markers)
    unparsed_indices = np.flatnonzero(np.isinf(values).any(axis=0))
    encoded_columns = {
        index: read_labels(cells, columns[index]) for index in unparsed_indices.tolist()
    }
    if table.decimal_mark is None:
        table.decimal_mark = _resolve_decimal_mark(
            table, {columns[index]: encoded for index, encoded in encoded_columns.items()}
        )
        if table.decimal_mark != decimal_mark:
            return read_numbers(table, cells, columns)
    is_text = np.zeros(values.shape, bool, order="F")
    for index, (labels, codes) in encoded_columns.items():
        rows = np.flatnonzero(np.isinf(values[:, index]))
        used_codes, inverse = np.unique(codes[rows], return_inverse=True)
        texts = [labels[code] for code in used_codes.tolist()]
        is_missing = np.array([text in table.missing_markers for text in texts])[inverse]
        parsed = np.array([parse_number(text, decimal_mark) for text in texts])[inverse]
        values[rows, index] = np.where(is_missing, np.nan, parsed)
        is_text[rows, index] = np.isnan(parsed) & ~is_missing
    mask_missing_values(values, table.options.missing)
    return values, is_text


def _resolve_decimal_mark(
    table: "Table", encoded_columns: dict[int, tuple[list[str], Array]]
) -> str:
    """Detect the decimal mark from entire columns, if the sampled rows do not determine it."""
    texts = (text for labels, _ in encoded_columns.values() for text in labels)
    candidates = (text for text in texts if "," in text or "." in text)
    if decimal_mark := detect_decimal_mark(candidates):
        return decimal_mark
    for column, (labels, codes) in encoded_columns.items():
        for code, text in enumerate(labels):
            if "," in text and not math.isnan(parse_any_number(text)):
                location = table.format_location(int(np.argmax(codes == code)), column)
                raise InputError(
                    f"{location}: the comma in {quote_text(text)} could mark decimals or "
                    "thousands. Specify the decimal mark with --decimal ',' or --decimal '.'."
                )
    return "."


def mask_missing_values(values: Array, missing: Sequence[str]) -> None:
    """Set the `values` that equal a numeric code in `missing`, such as -999, to NaN in place."""
    for code in missing:
        values[values == parse_any_number(code)] = np.nan


def check_values(
    table: "Table", columns: Sequence[int], values: Array, is_text: Array, remedy: str
) -> None:
    """Raise `InputError` with the location of the first non-numeric or infinite cell."""
    is_invalid = is_text | np.isinf(values)
    if is_invalid.any():
        row, index = map(int, np.unravel_index(np.argmax(is_invalid), is_invalid.shape))
        text = table.get_cell(row, columns[index])
        invalid_count = np.count_nonzero(is_invalid)
        if math.isfinite(parse_any_number(text)):
            remedy = "specify the decimal mark with --decimal"
        cause = "is not a number" if is_text[row, index] else "is infinite"
        suffix = f" ({invalid_count:,} invalid cells in total)" if invalid_count > 1 else ""
        raise InputError(
            f"{table.format_location(row, columns[index])}: {quote_text(text)} {cause}{suffix}. "
            f"Correct it, declare it missing with --missing, or {remedy}."
        )


def check_unique_pairs(
    rows: Array, cols: Array, column_count: int, format_error: Callable[[int, int], str]
) -> None:
    """Raise `InputError(format_error(i, j))` if entries i and j have the same row and column."""
    keys = rows.astype(np.int64) * column_count + cols
    sorted_keys = np.sort(keys)
    duplicate_keys = sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]
    if duplicate_keys.size:
        raise InputError(format_error(*map(int, np.flatnonzero(keys == duplicate_keys[0])[:2])))
