"""Tidy tables, as dictionaries of columns, and the confidence intervals in them."""

import os
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from altmin.core.arrays import Array

# The probability in each tail of a two-sided 95% interval.
TAIL_PROBABILITY = 0.025


class Table(dict[str, Array]):
    """A dictionary of named columns, which `pandas.DataFrame` and `polars.DataFrame` accept."""

    @classmethod
    def from_rows(cls, rows: Sequence[Mapping[str, Any]]) -> "Table":
        return cls({name: _build_column([row[name] for row in rows]) for name in rows[0]})

    def where(self, **values: Any) -> "Table":
        """Return the rows whose columns equal `values`."""
        mask = np.ones(len(next(iter(self.values()))), bool)
        for name, value in values.items():
            mask &= self[name] == (value if self[name].dtype.kind != "U" else _format_value(value))
        return Table({name: column[mask] for name, column in self.items()})

    def distinct(self, name: str) -> list[Any]:
        """Return the unique values of column `name`, in order of first appearance."""
        return list(dict.fromkeys(self[name].tolist()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write CSV, TSV, Parquet or xlsx, according to the suffix of `path`."""
        from altmin.io.tables.output import write_table

        columns = [(k, v.astype(object) if v.dtype.kind == "U" else v) for k, v in self.items()]
        write_table(columns, Path(path))

    def __repr__(self) -> str:
        columns = [[name, *map(_format_value, column.tolist())] for name, column in self.items()]
        padded = [[cell.rjust(max(map(len, cells))) for cell in cells] for cells in columns]
        return "\n".join(map("  ".join, zip(*padded, strict=True)))


def _build_column(values: list[Any]) -> Array:
    numeric = all(isinstance(value, Real | np.bool_) for value in values)
    return np.array(values if numeric else list(map(_format_value, values)))


def _format_value(value: Any) -> str:
    if isinstance(value, tuple):
        return "×".join(map(str, value))
    return f"{value:.4g}" if isinstance(value, float) else str(getattr(value, "__name__", value))


def compute_rate_interval(successes: int, trials: int) -> tuple[float, float]:
    """Return the exact 95% interval of a success probability (Clopper and Pearson, 1934)."""
    from scipy.special import betaincinv

    failures = trials - successes
    low = betaincinv(successes, failures + 1, TAIL_PROBABILITY) if successes else 0.0
    return float(low), float(
        betaincinv(successes + 1, failures, 1 - TAIL_PROBABILITY) if failures else 1.0
    )


def compute_median_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return a 95% order-statistic interval of the median, or the range of under six values."""
    from scipy.special import bdtr

    ordered = sorted(values)
    count = len(values)
    trim_count = max(int((bdtr(np.arange(count), count, 0.5) <= TAIL_PROBABILITY).sum()) - 1, 0)
    return ordered[trim_count], ordered[-1 - trim_count]
