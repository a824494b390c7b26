"""Reversible escaping of CSV cells that a spreadsheet would evaluate as formulas."""

import re

# Spreadsheets may skip leading whitespace and a byte order mark. Text that already has apostrophes
# before such a character gets one more, which makes the escaping injective.
_FORMULA_PREFIX = re.compile(r"'*[-=+@＝＋－＠\s\ufeff]")
_NEGATIVE_NUMBER = re.compile(r"-([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def escape_cell(text: str) -> str:
    """Prefix an apostrophe if `text` starts like a formula and is not a negative number."""
    if _FORMULA_PREFIX.match(text) and not _NEGATIVE_NUMBER.fullmatch(text):
        return "'" + text
    return text


def unescape_cell(text: str) -> str:
    """Invert `escape_cell`. A cell that is not escaped loses its surrounding whitespace."""
    text = text.lstrip()
    if text.startswith("'") and _FORMULA_PREFIX.match(text):
        return text[1:]
    return text.rstrip()
