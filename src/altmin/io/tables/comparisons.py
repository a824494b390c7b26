"""Tables of pairwise comparisons: winner and loser, two scores, or two items and an outcome."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from altmin.core.arrays import Array
from altmin.core.columns import WEIGHT_PATTERN, plain_name
from altmin.core.errors import InputError
from altmin.io.formatting import quote_text
from altmin.io.options import ReadOptions
from altmin.io.tables.cells import (
    Cells,
    check_ids,
    check_values,
    read_labels,
    read_numbers,
    sort_ids,
)
from altmin.io.tables.long import list_candidate_columns
from altmin.io.tables.relations import (
    get_requested_columns,
    match_columns,
    open_relations,
    read_endpoints,
    read_weights,
)
from altmin.io.tables.table import Table
from altmin.sampling.validation import CoordinateEntries

# Regular expressions that match a column name after `plain_name`.
_ITEM = r"(team|player|item|model|option|name)"
_ID_SUFFIX = rf"{_ITEM}?(id|name)?"
_SCORE = r"(score|goals?|points|pts)"
_WINNER = rf"(winners?|winning|won|better|preferred|chosen|top){_ID_SUFFIX}|wteam(id)?"
_LOSER = rf"(losers?|losing|lost|worse|rejected|bottom){_ID_SUFFIX}|lteam(id)?"
_HOME = rf"(home|host|white){_ID_SUFFIX}"
_AWAY = rf"(away|visitor|visiting|guest|black){_ID_SUFFIX}"
_FIRST = rf"{_HOME}|{_ITEM}[1a]|left"
_SECOND = rf"{_AWAY}|{_ITEM}[2b]|right"
_SCORES = (
    rf"(home|host|white|winner|w|{_ITEM}[1a])(team)?{_SCORE}|{_SCORE}(home|1|a)|fthg",
    rf"(away|visitor|guest|black|loser|l|{_ITEM}[2b])(team)?{_SCORE}|{_SCORE}(away|2|b)|ftag",
)
_OUTCOME = r"winner|result|outcome|choice"
OPTIONAL_ROLES = {
    "judge": r"(judge|assessor|rater|reviewer|respondent|voter|annotator|user)(id|name)?",
    "weight": WEIGHT_PATTERN,
    "tie": r"(is)?(tie|tied|draw)",
    "neutral": r"(is)?neutral(site|venue|ground)?",
}
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "x"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0", "0.0", ""), False
)
_LAYOUTS = "winner,loser; or first,second,winner; or first,second,first score,second score"


@dataclass(frozen=True)
class ComparisonTable:
    """The arguments of `ranking` by keyword, and notes on how the file was parsed."""

    columns: dict[str, Any]
    notes: list[str]


def read_comparisons(
    path: Path, options: ReadOptions, role_names: Mapping[str, str | None], home: bool | None
) -> ComparisonTable:
    """Read a table of pairwise comparisons.

    Parameters
    ----------
    path, options
        The file, and overrides of its detected properties.
    role_names : mapping
        A column name for each key of `OPTIONAL_ROLES`. None selects the column by its name.
    home : bool or None
        Whether the first item is at home. None infers it from the column names.
    """
    requested_names = {role: name for role, name in role_names.items() if name}
    patterns = [_WINNER, _LOSER, _FIRST, _SECOND, _OUTCOME, *OPTIONAL_ROLES.values()]
    table = open_relations(path, options, patterns)
    if isinstance(table, CoordinateEntries):
        raise InputError(f"{path} contains a matrix. Expected a table with columns: {_LAYOUTS}.")
    role_columns = {
        role: match_columns(table, pattern)[:1] for role, pattern in OPTIONAL_ROLES.items()
    }
    role_columns |= {role: [table.find_column(name)] for role, name in requested_names.items()}
    assignments = [(role, column) for role, columns in role_columns.items() for column in columns]
    main_columns = _select_main_columns(table, [column for _, column in assignments])
    optional_columns = {role: column for role, column in assignments if column not in main_columns}
    table.id_columns = main_columns[:2]
    cells = table.load_columns(list(dict.fromkeys([*main_columns, *optional_columns.values()])))
    ids, endpoints = read_endpoints(table, cells, main_columns[:2])
    if (is_self_pair := endpoints[0] == endpoints[1]).any():
        row = int(np.argmax(is_self_pair))
        item = quote_text(str(ids[endpoints[0, row]]))
        location = table.format_location(row, main_columns[1])
        raise InputError(f"{location}: {item} is compared with itself.")
    margins = _read_margins(table, cells, main_columns)
    if not (has_result := ~np.isnan(margins)).any():
        raise InputError(f"{table.format_source()} has no row with a result.")
    columns = {"ties": margins == 0}
    if "tie" in optional_columns:
        columns["ties"] |= _read_booleans(table, cells, optional_columns["tie"])
    if "weight" in optional_columns:
        columns["weights"] = read_weights(table, cells, optional_columns["weight"])
    if "judge" in optional_columns:
        labels, codes = read_labels(cells, optional_columns["judge"])
        check_ids(table, optional_columns["judge"], labels, codes)
        columns["judges"] = _decode_ids(*sort_ids(labels, codes))
    roles = _assign_roles(main_columns) | optional_columns
    notes = [table.describe_columns("comparisons", roles), *table.notes]
    home_sign = _get_home_sign(table, main_columns)
    if home or (home is None and (home_sign or "neutral" in requested_names)):
        is_neutral = (
            _read_booleans(table, cells, optional_columns["neutral"])
            if "neutral" in optional_columns
            else False
        )
        columns["home"] = np.where(is_neutral, 0, np.where(margins < 0, -1, 1) * (home_sign or 1))
        home_column = table.format_column(main_columns[home_sign < 0])
        notes.append(f"The item in column {home_column} is at home.")
    endpoints = np.where(margins < 0, endpoints[::-1], endpoints)
    columns |= {"winners": _decode_ids(ids, endpoints[0]), "losers": _decode_ids(ids, endpoints[1])}
    if not has_result.all():
        notes.append(f"Skipped rows without a result: {np.sum(~has_result):,}.")
        columns = {name: values[has_result] for name, values in columns.items()}
    return ComparisonTable(columns, notes)


def _get_home_sign(table: Table, main_columns: list[int]) -> int:
    """Return 1 if the first item's column has a home name, -1 if the second's has, or else 0."""
    home_columns = match_columns(table, _HOME)
    if main_columns[0] in home_columns:
        return 1
    return -1 if main_columns[1] in home_columns else 0


def _select_main_columns(table: Table, reserved_columns: list[int]) -> list[int]:
    """Return the two item columns, followed by any outcome column or two score columns."""
    if requested_columns := get_requested_columns(table, 2, 4, _LAYOUTS):
        return requested_columns
    score_columns = [match_columns(table, pattern) for pattern in _SCORES]
    item_columns = [match_columns(table, pattern) for pattern in (_FIRST, _SECOND)]
    winner_loser_columns = [match_columns(table, pattern) for pattern in (_WINNER, _LOSER)]
    for layout in (
        item_columns + score_columns,
        winner_loser_columns,
        [*item_columns, match_columns(table, _OUTCOME)],
    ):
        if all(layout):
            return [columns[0] for columns in layout]
    remaining = [
        column for column in list_candidate_columns(table) if column not in reserved_columns
    ]
    if len(remaining) == 2 and not any(item_columns):
        # One matching name suffices to detect the order (loser, winner).
        winner_columns, loser_columns = winner_loser_columns
        is_reversed = remaining[1] in winner_columns or remaining[0] in loser_columns
        return remaining[::-1] if is_reversed else remaining
    raise InputError(
        f"{table.format_source()}: the column names do not identify the winner. "
        f"Specify --columns as one of: {_LAYOUTS}."
    )


def _assign_roles(main_columns: list[int]) -> dict[str, int]:
    names = {
        2: ("winner", "loser"),
        3: ("first", "second", "winner"),
        4: ("first", "second", "first score", "second score"),
    }
    return dict(zip(names[len(main_columns)], main_columns, strict=True))


def _read_margins(table: Table, cells: Cells, main_columns: list[int]) -> Array:
    """Return the first item's margin in each row: positive for a win, 0 for a tie, or NaN."""
    if len(main_columns) == 2:
        return np.ones(len(cells))
    if len(main_columns) == 4:
        values, is_text = read_numbers(table, cells, main_columns[2:])
        check_values(table, main_columns[2:], values, is_text, "choose other --columns")
        return values[:, 0] - values[:, 1]
    first, second, outcome = (_decode_ids(*read_labels(cells, column)) for column in main_columns)
    margin_by_outcome = dict.fromkeys(("draw", "tie", "tiebothbad"), 0.0)
    for column, margin in zip(main_columns, (1, -1), strict=False):
        margin_by_outcome[plain_name(table.names[column]) or "?"] = margin
    labels, codes = read_labels(cells, main_columns[2])
    label_margins = [
        np.nan if text in table.missing_markers else margin_by_outcome.get(plain_name(text), np.inf)
        for text in labels
    ]
    margins = np.select(
        [outcome == first, outcome == second], [1, -1], np.array(label_margins)[codes]
    )
    if np.isinf(margins).any():
        row = int(np.argmax(np.isinf(margins)))
        location = table.format_location(row, main_columns[2])
        raise InputError(
            f"{location}: {quote_text(outcome[row])} is neither of the row's items, "
            "the name of their column, nor 'tie'."
        )
    return margins


def _read_booleans(table: Table, cells: Cells, column: int) -> Array:
    labels, codes = read_labels(cells, column)
    for code, text in enumerate(labels):
        if text.lower() not in _BOOLEANS:
            location = table.format_location(int(np.argmax(codes == code)), column)
            raise InputError(f"{location}: {quote_text(text)} is neither true nor false.")
    return np.array([_BOOLEANS[text.lower()] for text in labels])[codes]


def _decode_ids(ids: Array | list[str], codes: Array) -> Array:
    """Return `ids[codes]`. Rows share string objects, so a long id is stored only once."""
    is_text = isinstance(ids, list) or ids.dtype.kind == "U"
    return np.array(ids, object if is_text else None)[codes]
