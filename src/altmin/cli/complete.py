"""``altmin complete``: fit a completion model to a table, and save it."""

from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import altmin
from altmin.cli.execution import check_outputs, report_result
from altmin.cli.options import (
    ExecutionOptions,
    Layout,
    Rank,
    ReportOptions,
    Robust,
    SolverOptions,
    TableOptions,
    create_fit_option,
    create_read_option,
)
from altmin.io.options import ReadOptions

if TYPE_CHECKING:
    from altmin.core.arrays import Array
    from altmin.io.tables.files import LoadedEntries

# The archive member that stores the names of a long table's two id columns.
ID_NAMES_KEY = "table_id_names"

type EntryReader = Callable[[Path, ReadOptions], "LoadedEntries"]
Features = Annotated[
    Path | None,
    Option(metavar="FILE", help="A table of ids, followed by numeric and categorical features."),
]


class Noise(StrEnum):
    AUTO = "auto"
    SHARED = "shared"
    PER_COLUMN = "per_column"


def complete(
    table: Annotated[
        Path,
        Argument(help="Rows of row id, column id and value; or an incomplete table or matrix."),
    ],
    *,
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="MODEL.npz", help="Write the model here.")
    ] = None,
    store_pairs: Annotated[
        bool,
        Option("--store-pairs", help="List the observed pairs in the model, for altmin recommend."),
    ] = False,
    report_options: ReportOptions,
    row_features: Features = None,
    col_features: Features = None,
    rank: Rank = None,
    robust: Robust = False,
    noise: Annotated[
        Noise, create_fit_option("One noise level, or one for each column.")
    ] = Noise.AUTO,
    solver_options: SolverOptions,
    execution_options: ExecutionOptions,
    layout: Annotated[
        Layout,
        create_read_option("long: one entry per row. wide: one matrix row per row."),
    ] = Layout.AUTO,
    table_options: TableOptions,
) -> None:
    """Fit a low-rank model to an incomplete table, and report its verdict."""
    from altmin.io.tables.files import read_observed

    feature_paths = {"row_features": row_features, "col_features": col_features}
    check_outputs(
        [table, *filter(None, feature_paths.values())],
        report=report_options.report,
        archives=[out, execution_options.checkpoint],
    )
    entries, features = read_inputs(
        table, feature_paths, execution_options, table_options, layout, read_observed
    )
    with execution_options.open_solver_keywords(solver_options) as keywords:
        result = altmin.matrix_completion(
            entries.observed, rank, noise=noise.value, robust=robust, **features, **keywords
        )
    if out:
        save_model(result, out, entries.id_names, store_pairs=store_pairs)
    notes = [
        *entries.notes,
        *describe_unobserved("Rows", result.row_counts, result.row_ids, bool(row_features)),
        *describe_unobserved("Columns", result.col_counts, result.col_ids, bool(col_features)),
    ]
    if out and store_pairs and result.model.seen is None:
        notes.append("--store-pairs had no effect: the pairs stayed on the cluster's workers.")
    report_result(result, report_options, title=f"Completion of {table.name}", out=out, notes=notes)


def is_partitioned(table: Path, execution_options: ExecutionOptions) -> bool:
    """Return whether the workers of a Dask cluster read `table`."""
    is_parquet = table.is_dir() or table.suffix.lower() in (".parquet", ".pq")
    return is_parquet and bool(execution_options.scheduler)


def read_inputs(
    table: Path,
    feature_paths: dict[str, Path | None],
    execution_options: ExecutionOptions,
    table_options: TableOptions,
    layout: Layout,
    reader: EntryReader,
    is_implicit: bool = False,
) -> tuple["LoadedEntries", dict[str, Any]]:
    """Return the entries of `table`, and the features in `feature_paths` by solver keyword."""
    options = table_options.to_read_options(layout)
    if is_partitioned(table, execution_options) and not any(feature_paths.values()):
        from altmin.io.tables.partitioned import read_partitioned

        if partitioned := read_partitioned(table, options, is_implicit):
            return partitioned, {}
    entries = reader(table, options)
    if not any(feature_paths.values()):
        return entries, {}
    from altmin.io.tables.features import read_features

    observed = entries.to_labeled_entries()
    features = {}
    axis_ids = observed.row_ids, observed.col_ids
    for (keyword, path), ids in zip(feature_paths.items(), axis_ids, strict=True):
        if path and ids is not None:
            feature_table = read_features(path, ids, table_options.to_auxiliary_options())
            features[keyword] = feature_table.ids, feature_table.values
            entries.notes.extend(feature_table.notes)
    return replace(entries, observed=observed), features


def save_model(
    model: "altmin.CompletionResult | altmin.Recommender",
    path: Path,
    id_names: tuple[str, ...],
    *,
    store_pairs: bool,
) -> None:
    """Save `model` with `id_names`, by which later commands select their tables' id columns."""
    from altmin.io.storage.archive import add_arrays
    from altmin.io.storage.atomic import atomic_write

    with atomic_write(path) as temporary:
        model.save(temporary, store_pairs=store_pairs)
        add_arrays(temporary, {ID_NAMES_KEY: id_names} if id_names else {})


def read_id_names(model: Path) -> tuple[str, ...]:
    """Return the id column names that `save_model` stored in the file `model`, if any."""
    from altmin.io.storage.archive import read_npz

    return tuple(map(str, read_npz(model, [ID_NAMES_KEY]).get(ID_NAMES_KEY, ())))


def describe_unobserved(
    axis_name: str, counts: "Array", ids: "Array | None", has_features: bool = False
) -> list[str]:
    """Return a note that lists the ids whose entry count is 0, or [] if there are none."""
    from altmin.io.formatting import format_names, quote_text

    unobserved = (counts == 0).nonzero()[0]
    names = [
        quote_text(name) if isinstance(name, str) else str(name)
        for name in (unobserved if ids is None else ids[unobserved]).tolist()
    ]
    source = "are predicted from their features" if has_features else "get the prior's prediction"
    return [f"{axis_name} with no entries {source}: {format_names(names)}."] if names else []
