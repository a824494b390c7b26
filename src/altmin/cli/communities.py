"""``altmin communities``: read an edge list, and output each node's community."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import altmin
from altmin.cli.execution import check_outputs, report_result
from altmin.cli.options import ReportOptions, SolverOptions, TableOptions, create_fit_option

MAX_PRINTED_GROUPS = 20


def communities(
    edges: Annotated[
        Path,
        Argument(help="Rows of two node ids and an optional weight; or an adjacency matrix."),
    ],
    *,
    out: Annotated[
        Path | None,
        Option(
            "--out", "-o", metavar="FILE", help="Write the labels as CSV, TSV, Parquet or xlsx."
        ),
    ] = None,
    report_options: ReportOptions,
    count: Annotated[
        int | None, create_fit_option("The number of groups; selected if unset.", min=1)
    ] = None,
    solver_options: SolverOptions,
    table_options: TableOptions,
) -> None:
    """Partition a graph into communities, with a confidence for each node."""
    from altmin.io.formatting import format_names
    from altmin.io.tables.output import check_table_format, to_records, write_table
    from altmin.io.tables.relations import format_id, read_edges

    check_outputs([edges], out, report=report_options.report)
    if out:
        check_table_format(out)
    graph, notes = read_edges(edges, table_options.to_read_options())
    result = altmin.communities(graph, count, **asdict(solver_options))
    columns = result.table()
    metadata = {}
    if out:
        write_table([*columns.items()], out)
    elif report_options.json:
        metadata["labels"] = to_records([*columns.items()])
    else:
        for group, ids in enumerate(result.groups()[:MAX_PRINTED_GROUPS]):
            notes.append(f"Group {group}: {format_names([*map(format_id, ids.tolist())])}.")
        notes.append("--out writes every node's group.")
    report_result(
        result,
        report_options,
        title=f"Communities of {edges.name}",
        out=out,
        notes=notes,
        metadata=metadata,
    )
