"""Column resolution: the mapping from a table's columns to roles, for files and data frames."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from altmin.core.errors import InputError

USER_PATTERN = (
    r"(user|customer|respondent|rater|reviewer|listener|visitor|member|client|account|reader"
    r"|viewer|row)(id|ids|index|name)?|uid"
)
ITEM_PATTERN = (
    r"(item|movie|film|product|book|song|question|artist|track|article|page|sku|col|column)"
    r"(id|ids|index|name)?|iid|isbn"
)
VALUE_PATTERN = r"ratings?|values?|score|stars"
_AXIS_PATTERN = r"(row|col|column)(id|ids|index|name)?"
# Such as "Book-Rating". Wide tables use these names too, so they count only beside two named ids.
_COMPOUND_VALUE_PATTERN = r"(?!avg|average|mean)\w+(rating|score|stars)|rating(value|score)"
COUNT_PATTERN = (
    r"\w*(?<!ac)(?<!dis)counts?|n|(num)?(plays|clicks|views|listens)|quantity|qty|weight|ratings?"
    r"|value|stars"
)
WEIGHT_PATTERN = r"weights?|counts?|strength|frequency|times"
SOURCE_PATTERN = (
    r"(source|src|from|start|origin|sender)(node)?(id|name)?|(node|id|vertex|user|name)[1a]"
)
TARGET_PATTERN = (
    r"(target|dst|dest|destination|to|end|receiver)(node)?(id|name)?|(node|id|vertex|user|name)[2b]"
)
TIME_PATTERN = (
    r"\w*(timestamp|datetime)\w*|(event|order|invoice|review|rating|purchase|unix)?(time|date)"
    r"|ts|epoch|(created|updated|rated)(at|on)?"
)
# The names that pandas, Polars, Dask and R give to a serialised row index.
_INDEX_NAME = re.compile(r"|Unnamed: 0|__index_level_\d+__|__null_dask_index__")
_ID_SUFFIX = re.compile(r"(?i:(.*[\W_])?(id|uuid))|.*[a-z](Id|ID)")
# Unix time from 1990 to 2040, in seconds, milliseconds, microseconds and nanoseconds.
_EPOCH_RANGES = [(6.3e8 * 1000**power, 2.21e9 * 1000**power) for power in range(4)]
SAMPLE_ROW_COUNT = 200
# The most columns of a long table whose id columns have no recognised names.
MAX_LONG_COLUMN_COUNT = 8
# The fewest sample rows from which a fraction of distinct values is evidence of the layout.
MIN_LAYOUT_ROW_COUNT = 10


@dataclass(frozen=True)
class ColumnSample:
    """A column's name and its first values: None if missing, a float if numeric, or else text."""

    name: str
    values: Sequence[float | str | None]
    is_temporal: bool = False

    @property
    def numbers(self) -> list[float]:
        return [value for value in self.values if isinstance(value, float)]

    @property
    def is_numeric(self) -> bool:
        return not any(isinstance(value, str) for value in self.values)

    @property
    def is_unix_time(self) -> bool:
        numbers = self.numbers
        if not numbers or any(number % 1 for number in numbers):
            return False
        return any(low <= min(numbers) and max(numbers) <= high for low, high in _EPOCH_RANGES)

    @property
    def is_timestamp(self) -> bool:
        """Whether the type or the name declares a time. `is_unix_time` tests the values."""
        return self.is_temporal or match_name(self.name, TIME_PATTERN)


@dataclass(frozen=True)
class TableKind:
    """The roles of a long table's columns: two ids, then a value."""

    roles: tuple[str, str, str]
    patterns: tuple[str, str, str]
    is_value_required: bool
    min_named_role_count: int
    """The id columns are selected by name only if at least this many roles match a name."""
    non_value_pattern: str = r"\w*(year|index|type)\w*"
    """The names that exclude a column from being selected by position as an optional value."""


ENTRIES = TableKind(
    ("row id", "column id", "value"), (USER_PATTERN, ITEM_PATTERN, VALUE_PATTERN), True, 2
)
PAIRS = TableKind(ENTRIES.roles, ENTRIES.patterns, False, 2)
EVENTS = TableKind(("user", "item", "count"), (USER_PATTERN, ITEM_PATTERN, COUNT_PATTERN), False, 1)
EDGES = TableKind(
    ("from", "to", "weight"),
    (SOURCE_PATTERN, TARGET_PATTERN, WEIGHT_PATTERN),
    is_value_required=False,
    min_named_role_count=2,
    non_value_pattern=r"\w*(time|date|year|index|type)\w*|\w*id",
)


def plain_name(name: str) -> str:
    """A column name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def match_name(name: str, pattern: str) -> bool:
    """Return whether `name`, without case and punctuation, matches `pattern`."""
    return bool(re.fullmatch(pattern, plain_name(name)))


def is_index_name(name: str) -> bool:
    """Return whether `name` is that of a row index that a data frame library has serialised."""
    return bool(_INDEX_NAME.fullmatch(name))


def find_named_columns(names: Sequence[str], kind: TableKind) -> list[int | None]:
    """Return, for each role of `kind`, the index of the first name that matches it, or None."""
    normalized = [plain_name(name) for name in names]
    # A name such as "row_id" may be a serial number, so every other name takes precedence.
    order = sorted(range(len(names)), key=lambda index: match_name(names[index], _AXIS_PATTERN))
    indices = [
        next((index for index in order if re.fullmatch(pattern, normalized[index])), None)
        for pattern in kind.patterns
    ]
    # Without "j", "i" can abbreviate either the row index or "item".
    if indices[:2] == [None, None] and {"i", "j"} <= set(normalized):
        indices[:2] = normalized.index("i"), normalized.index("j")
    # A plural such as "visitors" usually names a measurement, but not in a pair such as this one.
    if indices[:2] == [None, None] and kind is EVENTS:
        plurals = [[match_name(name, f"({p})s") for name in names] for p in kind.patterns[:2]]
        if all(map(any, plurals)):
            indices[:2] = (matches.index(True) for matches in plurals)
    return indices


def resolve_columns(
    columns: Sequence[ColumnSample],
    kind: TableKind,
    source: str,
    option: str,
    *,
    id_indices: Sequence[int] = (),
    wide_remedy: str | None = None,
) -> list[int]:
    """Return the indices of the two id columns and of the value column, if there is one.

    A role takes the first column whose name matches it, or else the first unassigned column.
    A timestamp is never selected as the value by position.

    Parameters
    ----------
    columns
        The candidate columns, in table order.
    source, option
        For error messages: the table's name, and the option that selects columns explicitly.
    id_indices
        The id columns, if they are already known.
    wide_remedy
        The advice for a wide table, which is rejected. None skips the layout check.
    """
    named = find_named_columns([column.name for column in columns], kind)
    if id_indices:
        named = [*id_indices, None if named[2] in id_indices else named[2]]
    elif len(named) - named.count(None) < kind.min_named_role_count:
        named[:2] = None, None
    unassigned = [index for index in range(len(columns)) if index not in named]
    if kind is not ENTRIES and kind is not PAIRS:
        # A time can index a matrix, but is a user, an item or a node only as a last resort.
        unassigned.sort(key=lambda index: match_name(columns[index].name, TIME_PATTERN))
    required_count = 3 if kind.is_value_required else 2
    if len(unassigned) < named[:required_count].count(None):
        raise InputError(
            f"{source} has too few columns. It needs {required_count}: "
            f"{', '.join(kind.roles[:required_count])}."
        )
    ids = [unassigned.pop(0) if index is None else index for index in named[:2]]
    if wide_remedy and named[:2].count(None) and (cause := _detect_wide_layout(columns, ids)):
        raise InputError(
            f"{source} looks like a wide table: {cause}. {wide_remedy} If it is a long table, "
            f"select its columns ({', '.join(kind.roles)}) with {option}."
        )
    if named[2] is not None:
        return [*ids, named[2]]
    if None not in named[:2] and kind.patterns[2] == VALUE_PATTERN:
        unassigned.sort(key=lambda i: not match_name(columns[i].name, _COMPOUND_VALUE_PATTERN))
    eligible = [index for index in unassigned if not columns[index].is_timestamp]
    if not kind.is_value_required:
        is_ambiguous = kind is EDGES and len(unassigned) > 1
        has_value = eligible and not is_ambiguous and _is_optional_value(columns[eligible[0]], kind)
        return ids + eligible[:1] if has_value else ids
    eligible = [index for index in eligible if not _ID_SUFFIX.fullmatch(columns[index].name)]
    # Unix times under another name could be large measurements, so they are not skipped silently.
    if not eligible or columns[eligible[0]].is_unix_time:
        column = columns[(eligible or unassigned)[0]]
        label = f"column {column.name!r}" if column.name else "the column after the ids"
        content = "timestamps" if column.is_timestamp or column.is_unix_time else "ids"
        raise InputError(
            f"{source}: {label} seemingly holds {content}, and not values. Select the columns with "
            f"{option}. For events without ratings, use a recommender with implicit feedback."
        )
    return [*ids, eligible[0]]


def _is_optional_value(column: ColumnSample, kind: TableKind) -> bool:
    is_label = _ID_SUFFIX.fullmatch(column.name) or match_name(column.name, kind.non_value_pattern)
    return column.is_numeric and not is_label and not column.is_unix_time


def _detect_wide_layout(columns: Sequence[ColumnSample], ids: list[int]) -> str | None:
    """Return the evidence that the columns at `ids` are matrix columns and not ids, or None."""
    measured = [
        column for column in columns[1:] if not (column.is_timestamp or column.is_unix_time)
    ]
    if len(measured) < 2 or not all(column.is_numeric for column in measured):
        return None
    if len(columns) > MAX_LONG_COLUMN_COUNT:
        return f"it has {len(columns):,} columns, and all after the first are numeric"
    first, second = (columns[index].values for index in ids)
    row_count = len(first)
    if row_count < MIN_LAYOUT_ROW_COUNT:
        return None
    if sum(value is None for value in (*first, *second)) >= 0.1 * row_count:
        return "the columns in the position of the ids have missing values"
    has_fraction = any(math.modf(number)[0] for index in ids for number in columns[index].numbers)
    if has_fraction and min(len(set(first)), len(set(second))) > 0.8 * row_count:
        return "the columns in the position of the ids hold distinct fractional numbers"
    if len(measured) < 3:
        return None
    if 2 * len(set(zip(first, second, strict=True))) < row_count:
        return "its numeric columns in the position of the ids repeat only a few values"
    if len(set(first)) == row_count >= 4 * len(set(second)):
        return "its first column has a distinct value in every row, and the others are numeric"
    return None
