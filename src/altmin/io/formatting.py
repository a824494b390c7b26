"""Parsing and formatting of numbers, missing-value markers and ids."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from altmin.core.ids import create_text_ids

_MISSING_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "?", ".", "-", "–")
MISSING_MARKERS = frozenset(
    {"NaN", *(case(word) for word in _MISSING_WORDS for case in (str, str.upper, str.title))}
)
_GROUP_SEPARATORS = {".": ",' \xa0\u202f", ",": ".' \xa0\u202f"}
_NUMBER_PATTERNS = {
    decimal_mark: re.compile(
        rf"[-+−]?(?:(?:(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}]\d{{3}})+)"
        rf"(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+)"
        r"(?:e[-+]?\d+)?|inf|infinity)",
        re.IGNORECASE,
    )
    for decimal_mark, grouping in _GROUP_SEPARATORS.items()
}
_TRANSLATION_TABLES = {
    decimal_mark: str.maketrans({"−": "-", decimal_mark: ".", **dict.fromkeys(grouping)})
    for decimal_mark, grouping in _GROUP_SEPARATORS.items()
}
_INTEGER_PATTERN = re.compile(r"(0|-?[1-9][0-9]{0,17})(?:[.,]0{1,2})?")


def parse_number(text: str, decimal_mark: str = ".") -> float:
    """Parse `text` with `decimal_mark` and optional digit grouping. Return NaN on failure."""
    text = text.strip()
    if not _NUMBER_PATTERNS[decimal_mark].fullmatch(text):
        return math.nan
    return float(text.translate(_TRANSLATION_TABLES[decimal_mark]))


def parse_any_number(text: str) -> float:
    """Parse `text` with a decimal point, or else with a decimal comma. Return NaN on failure."""
    value = parse_number(text)
    return parse_number(text, ",") if math.isnan(value) else value


def detect_decimal_mark(texts: Iterable[str]) -> str | None:
    """Return the decimal mark with which more of `texts` parse, or None on a tie."""
    comma_votes = sum(
        math.isnan(parse_number(text)) - math.isnan(parse_number(text, ",")) for text in texts
    )
    if not comma_votes:
        return None
    return "," if comma_votes > 0 else "."


def is_word(text: str) -> bool:
    """Return whether `text` is neither a number nor a missing-value marker."""
    return text not in MISSING_MARKERS and math.isnan(parse_any_number(text))


def has_fraction(texts: Iterable[str]) -> bool:
    """Return whether any of `texts` is a non-integer number, which cannot be an id."""
    return any(parse_any_number(text) % 1 > 0 for text in texts)


def format_number(value: float, decimal_mark: str | None) -> str:
    """Return the shortest text that parses to `value`."""
    return repr(value).removesuffix(".0").replace(".", decimal_mark or ".")


def parse_integer(text: str) -> int | None:
    """Return 7 for "7" and "7.0", but None for "007", whose leading zeros are significant."""
    match = _INTEGER_PATTERN.fullmatch(text)
    return int(match[1]) if match else None


def convert_to_ids(labels: Sequence[str]) -> np.ndarray:
    """Convert unique `labels` to int64 if all are integers that stay unique, or else to text."""
    integers = [parse_integer(label) for label in labels]
    if None in integers or len(set(integers)) < len(integers):
        return create_text_ids(labels)
    return np.array(integers, dtype=np.int64)


def match_known_ids(labels: list[str], known_ids: np.ndarray) -> list[str]:
    """Replace each label by the known id that differs only in Unicode form or whitespace."""

    def normalize_text(text: str) -> str:
        return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()

    known_texts = dict.fromkeys(map(str, known_ids.tolist()))
    by_normal_form = {normalize_text(text): text for text in known_texts}
    return [
        text if text in known_texts else by_normal_form.get(normalize_text(text), text)
        for text in labels
    ]


def quote_text(text: str) -> str:
    """Return `text` quoted and escaped for a message, truncated to 60 characters."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def format_names(names: Sequence[str], max_count: int = 8) -> str:
    """Join the first `max_count` of `names`, and append the count of the remainder."""
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
