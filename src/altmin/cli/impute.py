"""``altmin impute``: copy a table with its missing values filled."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import altmin
from altmin.cli.complete import describe_unobserved
from altmin.cli.execution import EXIT_UNRELIABLE, check_outputs, report_result
from altmin.cli.options import (
    ExecutionOptions,
    Rank,
    ReportOptions,
    Robust,
    SolverOptions,
    TableOptions,
)

if TYPE_CHECKING:
    from altmin.core.arrays import Array
    from altmin.io.tables.files import IncompleteTable
    from altmin.io.tables.output import Columns

MAX_PRINTED_OUTLIERS = 20


def impute(
    table: Annotated[Path, Argument(help="A wide table with missing values, one record per row.")],
    *,
    out: Annotated[
        Path, Option("--out", "-o", metavar="FILLED", help="Write the filled copy here.")
    ],
    decimals: Annotated[
        int | None,
        Option(min=0, max=15, help="Round imputed values; to their precision if unset."),
    ] = None,
    report_options: ReportOptions,
    rank: Rank = None,
    robust: Robust = False,
    distrusted: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write all the outliers that --robust detects as a table."),
    ] = None,
    solver_options: SolverOptions,
    execution_options: ExecutionOptions,
    table_options: TableOptions,
) -> None:
    """Fill the missing values in a table's numeric columns, and preserve all other content."""
    import numpy as np

    from altmin.io.storage.atomic import get_file_identity
    from altmin.io.tables.files import check_same_format, read_incomplete_table
    from altmin.io.tables.output import check_table_format, to_records, write_table

    # The filled copy contains all of the input, so `out` alone may equal `table`.
    check_outputs(
        [table], distrusted, report=report_options.report, archives=[execution_options.checkpoint]
    )
    check_outputs([], out, distrusted, report_options.report, execution_options.checkpoint)
    check_same_format(table, out)
    if distrusted:
        check_table_format(distrusted)
    incomplete = read_incomplete_table(table, table_options.to_read_options())
    with execution_options.open_solver_keywords(solver_options) as keywords:
        keywords |= {"noise": "per_column", "robust": robust or bool(distrusted)}
        result = altmin.matrix_completion(incomplete.values, rank, **keywords)
    rows, cols = np.nonzero(np.isnan(incomplete.values))
    prediction = result.model.predict(rows, cols)
    values = prediction.value
    if decimals is not None:
        values = values.round(decimals) + 0  # Adding 0 converts -0.0 to 0.0.
    elif not incomplete.is_array:
        values = _round_to_precision(values, prediction.observation_std)
    row_noun = f"{incomplete.table.row_noun.title()}s"
    notes = [
        *incomplete.table.notes,
        *describe_unobserved(row_noun, result.row_counts, incomplete.get_row_labels()),
        *describe_unobserved("Columns", result.col_counts, incomplete.get_column_labels()),
    ]
    is_in_place = get_file_identity(out) == get_file_identity(table)
    is_withheld = is_in_place and result.verdict == "unreliable"
    filled_count = 0 if is_withheld else incomplete.write_filled(rows, cols, values, out)
    if is_withheld:
        notes.append(
            f"{table} is unchanged, because an unreliable fit never replaces its input. "
            "Give --out another path to write the filled copy."
        )
    elif filled_count < len(values):
        notes.append(f"Skipped empty cells that contain a formula: {len(values) - filled_count:,}.")
    metadata: dict[str, Any] = {"filled": filled_count}
    if result.outliers is not None:
        cells = _build_outlier_table(incomplete, result.model, *result.outliers.tocoo().coords)
        metadata["distrusted"] = to_records(cells)
        notes += _describe_outliers(metadata["distrusted"])
        if distrusted:
            write_table(cells, distrusted)
    # The report's plots label the columns with `col_ids`.
    result = replace(result, model=replace(result.model, col_ids=incomplete.get_column_labels()))
    title = f"Imputation of {table.name}"
    output_path = None if is_withheld else out
    report_result(
        result, report_options, title=title, out=output_path, metadata=metadata, notes=notes
    )
    if is_withheld:
        raise Exit(EXIT_UNRELIABLE)


def _build_outlier_table(
    incomplete: "IncompleteTable", model: "altmin.CompletionModel", rows: "Array", cols: "Array"
) -> "Columns":
    """Return a table of the cells at (`rows`, `cols`), by decreasing standardised residual."""
    import numpy as np

    prediction = model.predict(rows, cols)
    values = incomplete.values[rows, cols]
    order = np.argsort(-abs(values - prediction.value) / prediction.observation_std, kind="stable")
    row_labels = incomplete.get_row_labels()
    column_labels = incomplete.get_column_labels()
    column_names = cols if column_labels is None else column_labels[cols]
    columns = {
        incomplete.table.row_noun: rows if row_labels is None else row_labels[rows],
        "column": column_names.astype(str).astype(object),
        "value": values,
        "expected": prediction.value,
        "observation_std": prediction.observation_std,
    }
    return [(name, column[order]) for name, column in columns.items()]


def _describe_outliers(cells: list[dict[str, Any]]) -> list[str]:
    if not cells:
        return ["No outliers were detected."]
    heading = f"Outliers, excluded from the fit and unchanged in the copy: {len(cells):,}."
    if len(cells) > MAX_PRINTED_OUTLIERS:
        heading += f" The first {MAX_PRINTED_OUTLIERS} follow; --distrusted writes all."
    notes = [heading]
    for cell in cells[:MAX_PRINTED_OUTLIERS]:
        (row_noun, row), (_, column), (_, value), (_, expected), _ = cell.items()
        notes.append(f"  {row_noun} {row}, column {column}: {value:.6g}, expected {expected:.3g}")
    return notes


def _round_to_precision(values: "Array", std: "Array") -> "Array":
    """Round `values` to a thousandth of `std`, and to at most 12 significant digits."""
    import numpy as np

    step = np.maximum(np.maximum(1e-3 * std, 1e-11 * np.abs(values)), 1e-300)
    decimals = np.maximum(-np.floor(np.log10(step)), 0).astype(int)
    return np.array(list(map(round, values.tolist(), decimals.tolist())), float) + 0
