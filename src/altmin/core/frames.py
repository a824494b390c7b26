"""Data frames of any library that Narwhals supports, and the selection of their columns."""

from collections.abc import Callable, Sequence
from numbers import Number
from operator import methodcaller
from typing import Any

from altmin.core.columns import (
    SAMPLE_ROW_COUNT,
    ColumnSample,
    TableKind,
    find_named_columns,
    is_index_name,
    resolve_columns,
)
from altmin.core.errors import InputError

WIDE_REMEDY = "Pass its values as an array, or convert it to one row per entry with melt()."


def is_frame(table: Any) -> bool:
    # Polars warns when `columns` is accessed on a lazy frame, so `collect_schema` is tested first.
    return hasattr(table, "collect_schema") or hasattr(table, "columns")


def collect_frame(table: Any) -> Any:
    """Return `table` as an eager Narwhals frame."""
    import narwhals as nw

    if _is_dask(table):
        table = table.compute()
    try:
        frame = nw.from_native(table)
    except nw.exceptions.DuplicateError as error:
        raise InputError(f"The frame has duplicate column names. {error}") from None
    return frame.collect() if isinstance(frame, nw.LazyFrame) else frame


def get_column_names(table: Any) -> list[Any]:
    """Return the column names of an eager or lazy frame, without computing it."""
    import narwhals as nw

    return (
        list(table.columns) if _is_dask(table) else nw.from_native(table).collect_schema().names()
    )


def select_columns(frame: Any, columns: Sequence[Any] | None, kind: TableKind) -> list[Any]:
    """Return the names of the two id columns and of any value column of an eager Narwhals frame.

    `columns` is validated if it is not None. Otherwise `resolve_columns` selects the names.
    """
    if columns is not None:
        names = list(columns)
        min_count = 3 if kind.is_value_required else 2
        if not min_count <= len(set(names) & set(frame.columns)) == len(names) <= 3:
            value = kind.roles[2] if kind.is_value_required else f"optional {kind.roles[2]}"
            raise InputError(
                f"Expected two columns of ids and the {value} column, but got columns={names} "
                f"for a frame with {frame.columns}."
            )
        return names
    names = [name for name in frame.columns if not is_index_name(str(name))]
    head = frame.head(SAMPLE_ROW_COUNT)
    samples = [_sample_column(head.get_column(name)) for name in names]
    indices = resolve_columns(samples, kind, "The frame", "columns=", wide_remedy=WIDE_REMEDY)
    # pandas sets the name of the column axis in `pivot`, `unstack` and `crosstab`.
    axis_name = getattr(getattr(frame.to_native(), "columns", None), "name", None)
    id_indices = find_named_columns([sample.name for sample in samples], kind)[:2]
    if axis_name is not None and None in id_indices:
        raise InputError(
            f"The frame looks like a wide table: its columns are values of {axis_name!r}. "
            f"{WIDE_REMEDY} If it is a long table, select its columns with columns=."
        )
    return [names[index] for index in indices]


def select_dask_columns(
    collection: Any, columns: Sequence[Any] | None, kind: TableKind, compute: Callable[[Any], Any]
) -> list[Any]:
    """Apply `select_columns` to the first rows of a Dask frame, which `compute` evaluates."""
    head = collection._meta
    if columns is None:
        take_head = methodcaller("head", SAMPLE_ROW_COUNT)
        head = compute(collection.partitions[0].map_partitions(take_head, meta=head))
    return select_columns(collect_frame(head), columns, kind)


def _is_dask(table: Any) -> bool:
    """Narwhals has deprecated its Dask backend, so it must never receive a Dask frame."""
    return hasattr(table, "__dask_graph__")


def _sample_column(series: Any) -> ColumnSample:
    values: list[float | str | None] = []
    for value, is_null in zip(series.to_list(), series.is_null().to_list(), strict=True):
        if is_null:
            values.append(None)
        elif isinstance(value, Number):
            number = complex(value).real  # type: ignore[call-overload]
            values.append(number if number == number else None)
        else:
            values.append(str(value))
    # An integer label is a position, as in a frame that was read from a file without a header.
    name = series.name if isinstance(series.name, str) else ""
    dtype = series.dtype
    return ColumnSample(name, values, dtype.is_temporal() and not str(dtype).startswith("Duration"))
