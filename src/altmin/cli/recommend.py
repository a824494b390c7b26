"""``altmin recommend``: fit or load a recommender, and output each user's top items."""

import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import altmin
from altmin.cli.complete import (
    EntryReader,
    Features,
    is_partitioned,
    read_id_names,
    read_inputs,
    save_model,
)
from altmin.cli.execution import check_outputs, exit_if_unreliable, print_json, print_verdict
from altmin.cli.options import (
    ExecutionOptions,
    Layout,
    Rank,
    ReportOptions,
    SolverOptions,
    TableOptions,
    create_fit_option,
)
from altmin.core.errors import InputError

if TYPE_CHECKING:
    from altmin.core.arrays import Array
    from altmin.io.tables.output import Columns


def _create_file_option(text: str, *names: str) -> Any:
    return Option(*names, metavar="FILE", help=text)


@dataclass(frozen=True)
class QueryOptions:
    """The users or items to query, and the content of their lists."""

    user: Annotated[
        list[str] | None,
        Option("--user", "-u", metavar="ID", help="A user; all of them if unset. Repeatable."),
    ] = None
    users: Annotated[
        Path | None, _create_file_option("A table or list of the users to recommend for.")
    ] = None
    like: Annotated[
        list[str] | None,
        Option(metavar="ITEM", help="List the items most like this one instead. Repeatable."),
    ] = None
    top: Annotated[int, Option("--top", "-n", min=1, help="The length of each list.")] = 10
    items: Annotated[
        Path | None, _create_file_option("A table of item ids and titles.", "--items")
    ] = None
    title: Annotated[str | None, Option(metavar="COLUMN", help="Its column of titles.")] = None
    seen: Annotated[Path | None, _create_file_option("More user-item pairs to exclude.")] = None
    new: Annotated[
        Path | None, _create_file_option("New users' rows, to fold in and recommend for.")
    ] = None


@dataclass(frozen=True)
class ModelOptions:
    """Options that apply only when a model is fitted."""

    implicit: Annotated[
        bool,
        create_fit_option("The rows are plays, clicks or purchases, not ratings.", "--implicit"),
    ] = False
    robust: Annotated[
        bool, create_fit_option("Discount spam ratings, or cap counts.", "--robust")
    ] = False
    rank: Rank = None
    user_features: Features = None
    item_features: Features = None


def recommend(
    source: Annotated[
        Path, Argument(help="A model file; or rows of user, item and rating or count, to fit.")
    ],
    *,
    query: QueryOptions,
    out: Annotated[
        Path | None,
        _create_file_option("Write CSV, TSV, Parquet or xlsx here instead.", "--out", "-o"),
    ] = None,
    save: Annotated[Path | None, Option(metavar="MODEL.npz", help="Write the model here.")] = None,
    report_options: ReportOptions,
    model_options: ModelOptions,
    solver_options: SolverOptions,
    execution_options: ExecutionOptions,
    table_options: TableOptions,
) -> None:
    """Print CSV with the best items that each user has not seen."""
    from altmin.io.storage.archive import KIND_KEY, list_npz_names
    from altmin.io.tables import output

    inputs = [*vars(query).values(), *vars(model_options).values(), source]
    files = [path for path in inputs if isinstance(path, Path)]
    check_outputs(
        files, out, report=report_options.report, archives=[save, execution_options.checkpoint]
    )
    for path in files:
        path.stat()
    if out:
        output.check_table_format(out)
    if query.like and (query.user or query.users or query.seen):
        raise InputError("--like queries items, so it takes no users.")
    needs_stored_pairs = not (query.seen or query.like)
    if needs_stored_pairs and not save and is_partitioned(source, execution_options):
        raise InputError(
            "The observed pairs stay on the cluster. Pass those of the queried users as --seen, "
            "or --save the model."
        )
    notes: list[str] = []
    if source.suffix.lower() == ".npz" and KIND_KEY in list_npz_names(source):
        model = altmin.Recommender.load(source, workers=solver_options.workers)
        id_names = read_id_names(source)
        compatible_options = ModelOptions(model_options.implicit and model.feedback == "implicit")
        if (
            model_options != compatible_options
            or execution_options != ExecutionOptions()
            or report_options.report
        ):
            raise InputError(f"{source} is already fitted. Fitting options require a table.")
    else:
        model, id_names = _fit_model(
            source, model_options, solver_options, execution_options, table_options, notes
        )
    if model.result and report_options.report:
        title = f"Recommendations from {source.name}"
        altmin.report.write_report(model.result, report_options.report, title=title, notes=notes)
    query_ids = _resolve_query_ids(model, query, table_options, id_names, notes)
    if save:
        save_model(model, save, id_names, store_pairs=True)
    if needs_stored_pairs and save and model.model.seen is None:
        query_ids = query_ids[:0]
        notes.append("No lists were made: they need --seen, since the model has no observed pairs.")
    columns = _build_recommendation_table(model, query_ids, query, table_options, id_names, notes)
    if out:
        output.write_table(columns, out)
    output_paths = {"out": out, "model": save, "report": report_options.report}
    _print_recommendations(model, columns, notes, output_paths, report_options.json)
    exit_if_unreliable(model.verdict, report_options)


def _print_recommendations(
    model: "altmin.Recommender",
    columns: "Columns",
    notes: list[str],
    output_paths: dict[str, Path | None],
    as_json: bool,
) -> None:
    """Print JSON, or CSV with notes on standard error. Omit `columns` if --out received them."""
    from altmin.io.tables.output import print_table, to_records

    if as_json:
        summary = model.result.summary() if model.result else {}
        summary |= {"verdict": model.verdict, "reason": model.reason, "notes": notes}
        summary |= output_paths
        if not output_paths["out"]:
            summary["recommendations"] = to_records(columns)
        print_json(summary)
        return
    if not output_paths["out"]:
        print_table(columns, sys.stdout.buffer)
    for note in [*notes, *(f"Wrote {path}" for path in output_paths.values() if path)]:
        typer.echo(note, err=True)
    if model.result or model.verdict == "unreliable":
        print_verdict(model.verdict, model.reason, err=True)


def _get_reader(implicit: bool) -> EntryReader:
    from altmin.io.tables.events import read_events
    from altmin.io.tables.files import read_observed

    return read_events if implicit else read_observed


def _fit_model(
    table: Path,
    model_options: ModelOptions,
    solver_options: SolverOptions,
    execution_options: ExecutionOptions,
    table_options: TableOptions,
    notes: list[str],
) -> tuple["altmin.Recommender", tuple[str, ...]]:
    """Fit a recommender to `table`, and return it with the id column names. Append to `notes`."""
    feature_paths = {
        "user_features": model_options.user_features,
        "item_features": model_options.item_features,
    }
    reader = _get_reader(model_options.implicit)
    try:
        entries, features = read_inputs(
            table,
            feature_paths,
            execution_options,
            table_options,
            Layout.AUTO,
            reader,
            model_options.implicit,
        )
    except InputError as error:
        if model_options.implicit or not re.search("too few columns|duplicate pair", str(error)):
            raise
        raise InputError(f"{error} For plays, clicks or purchases, pass --implicit.") from None
    notes += entries.notes
    with execution_options.open_solver_keywords(solver_options) as keywords:
        feedback = "implicit" if model_options.implicit else "explicit"
        model = altmin.Recommender(
            feedback, rank=model_options.rank, robust=model_options.robust, **keywords
        )
        return model.fit(entries.observed, **features), entries.id_names


def _resolve_query_ids(
    model: "altmin.Recommender",
    query: QueryOptions,
    table_options: TableOptions,
    id_names: tuple[str, ...],
    notes: list[str],
) -> "Array":
    """Fold in any new users, and return the queried ids, with known ones as the model has them."""
    import numpy as np

    from altmin.io.tables.events import read_ids
    from altmin.io.tables.long import IdColumn

    default_ids = model.users
    if query.new:
        options = table_options.to_read_options(Layout.LONG, id_names)
        entries = _get_reader(model.feedback == "implicit")(query.new, options)
        notes += entries.notes
        previous_count = len(default_ids)
        model.fold_in(entries.observed)
        ids = entries.observed.row_ids
        default_ids = model.users[previous_count:] if ids is None else ids
    known_ids = model.items if query.like else model.users
    labels = query.like or query.user or []
    if query.users:
        name = (*id_names, "")[0] or "user"
        labels = labels + read_ids(
            query.users, table_options.to_auxiliary_options(), name, known_ids
        )
    if not labels:
        return default_ids
    labels = [label.strip() for label in labels]
    indices = IdColumn("", labels, np.arange(len(labels))).locate_in(known_ids)
    if indices.min() >= 0:
        return known_ids[indices]
    return np.where(indices < 0, labels, known_ids.astype(str)[indices])


def _build_recommendation_table(
    model: "altmin.Recommender",
    query_ids: "Array",
    query: QueryOptions,
    table_options: TableOptions,
    id_names: tuple[str, ...],
    notes: list[str],
) -> "Columns":
    """Return one row for each of `query_ids` and each rank. Append to `notes`."""
    import numpy as np

    from altmin.core.ids import locate_ids
    from altmin.io.formatting import format_names, quote_text
    from altmin.io.tables.events import read_events, read_titles

    top = min(query.top, len(model.items))
    if query.like:
        recommendations = model.similar_items(query_ids, top)
        query_kind = "item"
    else:
        options = replace(table_options.to_auxiliary_options(), id_names=id_names)
        seen = query.seen and read_events(query.seen, options, use_counts=False).observed
        recommendations = model.recommend(query_ids, top, seen=seen)
        query_kind = "user"
    if len(unknown_ids := query_ids[~recommendations.known]):
        unknown_names = format_names([quote_text(str(name)) for name in unknown_ids])
        if query.like and np.isnan(recommendations.scores).all():
            raise InputError(f"The model has no entries for the item {unknown_names}.")
        outcome = "have no list" if query.like else "get the popular items"
        notes.append(f"Ids with no entries {outcome}, unless they have features: {unknown_names}.")
    rows, indices = np.nonzero(~np.isnan(recommendations.scores))
    items = recommendations.items[rows, indices].astype(model.items.dtype)
    value_columns = [("rank", indices + 1), ("score", recommendations.scores[rows, indices])]
    if query.items:
        titles = read_titles(
            query.items, table_options.to_auxiliary_options(), model.items, query.title
        )
        value_columns.append(("title", titles[locate_ids(model.items, items)]))
    value_columns.append((f"known_{query_kind}", recommendations.known[rows]))
    has_unique_names = len({*id_names} - {"", "like", *dict(value_columns)}) == 2
    user_header, item_header = id_names if has_unique_names else ("user", "item")
    query_ids, items = (
        ids.astype(object) if ids.dtype.kind == "U" else ids for ids in (query_ids, items)
    )
    rank_column, *other_columns = value_columns
    query_column = "like" if query.like else user_header, query_ids[rows]
    return [query_column, rank_column, (item_header, items), *other_columns]
