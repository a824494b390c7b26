"""``altmin rank``: estimate scores from pairwise comparisons."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import altmin
from altmin.cli.execution import check_outputs, report_result
from altmin.cli.options import ReportOptions, SolverOptions, TableOptions, create_read_option
from altmin.core.errors import InputError

if TYPE_CHECKING:
    from altmin.io.tables.output import Columns
    from altmin.solvers.ranking.result import RankingResult

MAX_JUDGE_TABLE_ROWS = 50_000_000


def _create_column_option(text: str) -> Any:
    return create_read_option(text, metavar="COLUMN")


def rank(
    table: Annotated[
        Path, Argument(help="Rows of winner and loser, or of two items and their two scores.")
    ],
    *,
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="FILE", help="Write the table as CSV, TSV, Parquet or xlsx."),
    ] = None,
    judges_out: Annotated[
        Path | None, Option(metavar="FILE", help="Write each judge's score for each item.")
    ] = None,
    top: Annotated[int, Option(min=0, help="Print this many of the best items.")] = 50,
    report_options: ReportOptions,
    solver_options: SolverOptions,
    judge: Annotated[str | None, _create_column_option("Who made each comparison.")] = None,
    weight: Annotated[
        str | None, _create_column_option("How many comparisons each row counts for.")
    ] = None,
    tie: Annotated[str | None, _create_column_option("True for a tie.")] = None,
    neutral: Annotated[
        str | None, _create_column_option("True where neither item was at home.")
    ] = None,
    home: Annotated[bool | None, create_read_option("Whether the first item is at home.")] = None,
    table_options: TableOptions,
) -> None:
    """Rank teams, players or products from pairwise comparisons, with 95% intervals."""
    from altmin.io.tables.comparisons import read_comparisons
    from altmin.io.tables.output import check_table_format, to_records, write_table

    check_outputs([table], out, judges_out, report=report_options.report)
    for path in filter(None, (out, judges_out)):
        check_table_format(path)
    role_names = {"judge": judge, "weight": weight, "tie": tie, "neutral": neutral}
    comparisons = read_comparisons(table, table_options.to_read_options(), role_names, home)
    if judges_out and "judges" not in comparisons.columns:
        raise InputError("--judges-out needs a column of judges. Select it with --judge.")
    result = altmin.ranking(**comparisons.columns, **asdict(solver_options))
    columns = result.table()
    notes = comparisons.notes
    if out:
        write_table([*columns.items()], out)
    if judges_out:
        write_table(_build_judge_table(result), judges_out)
        notes.append(f"Each judge's scores are in {judges_out.name}.")
    metadata = {}
    if report_options.json and not out:
        metadata["ranking"] = to_records([*columns.items()])
    elif top and not report_options.json:
        typer.echo(_format_ranking(result, top))
    report_result(
        result,
        report_options,
        title=f"Ranking of {table.name}",
        out=out,
        notes=notes,
        metadata=metadata,
    )


def _build_judge_table(result: "RankingResult") -> "Columns":
    """Return each judge's ranking of all items, as one long table."""
    import numpy as np

    assert result.judges
    judges = result.judges
    item_count = len(result.ids)
    if len(judges.ids) * item_count > MAX_JUDGE_TABLE_ROWS:
        raise InputError(f"--judges-out would have more than {MAX_JUDGE_TABLE_ROWS:,} rows.")
    scores = result.estimate + judges.tastes.to_dense() + judges.deviations.toarray()
    order = np.argsort(-scores, axis=1, kind="stable")
    return [
        ("judge", judges.ids.astype(object).repeat(item_count)),
        ("rank", np.tile(np.arange(1, item_count + 1), len(scores))),
        ("item", result.ids.astype(object)[order.ravel()]),
        ("score", np.take_along_axis(scores, order, 1).ravel()),
    ]


def _format_ranking(result: "RankingResult", top: int) -> str:
    """Return the first `top` items as a table of aligned text."""
    from altmin.io.tables.relations import format_id

    columns = {name: values[:top].tolist() for name, values in result.table().items()}
    is_omitted = {
        "std": True,
        "ties": not result.ties.any(),
        "component": not result.components.any(),
    }
    formats = dict.fromkeys(("score", "low", "high"), "{:z.2f}".format) | {"item": format_id}
    cells = []
    for name, values in columns.items():
        if not is_omitted.get(name):
            texts = [name, *map(formats.get(name, "{:,.10g}".format), values)]
            align = str.ljust if name == "item" else str.rjust
            width = max(map(len, texts))
            cells.append([align(text, width) for text in texts])
    lines = ["  ".join(row) for row in zip(*cells, strict=True)]
    if (remaining_count := len(result.ids) - top) > 0:
        lines.append(f"... and {remaining_count:,} more. --top prints more, and --out writes all.")
    return "\n".join(lines) + "\n"
