"""``altmin predict``: evaluate a saved model at pairs of ids."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import altmin
from altmin.cli.complete import read_id_names
from altmin.cli.execution import check_outputs, exit_if_unreliable, print_json, print_verdict
from altmin.cli.options import OutputOptions, TableOptions

if TYPE_CHECKING:
    from altmin.io.tables.long import IdColumn
    from altmin.io.tables.output import Columns
    from altmin.solvers.completion.model import Prediction

# The number of pairs in one thread's task.
CHUNK_SIZE = 1 << 19


def predict(
    model: Annotated[Path, Argument(help="A model that altmin complete wrote.")],
    pairs: Annotated[Path, Argument(help="A table of row ids and column ids.")],
    *,
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="FILE", help="Write CSV, TSV, Parquet or xlsx here instead."),
    ] = None,
    output_options: OutputOptions,
    table_options: TableOptions,
) -> None:
    """Print CSV with a prediction and its standard deviation for each pair of ids."""
    from altmin.io.tables import output
    from altmin.io.tables.files import read_pairs

    check_outputs([model, pairs], out)
    if out:
        output.check_table_format(out)
    completion_model = altmin.CompletionModel.load(model)
    rows, cols, notes = read_pairs(
        pairs, table_options.to_read_options(id_names=read_id_names(model))
    )
    prediction = _predict_pairs(completion_model, rows, cols)
    columns = _build_prediction_table(rows, cols, prediction)
    pair_count = len(prediction.value)
    unknown_count = int((~(prediction.known_row & prediction.known_col)).sum())
    if out:
        output.write_table(columns, out)
    if output_options.json:
        summary = {
            "verdict": completion_model.verdict,
            "reason": completion_model.reason,
            "notes": notes,
            "out": out,
        }
        records = {} if out else {"predictions": output.to_records(columns)}
        print_json({**summary, "pairs": pair_count, "unknown_pairs": unknown_count, **records})
    else:
        if not out:
            output.print_table(columns, sys.stdout.buffer)
        if unknown_count:
            notes.append(
                f"{unknown_count:,} of {pair_count:,} pairs have an id with no entries "
                "in the model."
            )
        for note in [*notes, f"Wrote {out}"] if out else notes:
            typer.echo(note, err=True)
        if completion_model.verdict == "unreliable":
            print_verdict(completion_model.verdict, completion_model.reason, err=True)
    exit_if_unreliable(completion_model.verdict, output_options)


def _predict_pairs(
    model: "altmin.CompletionModel", rows: "IdColumn", cols: "IdColumn"
) -> "Prediction":
    """Predict all pairs in parallel, looking up each unique id once."""
    import numpy as np

    from altmin.backends.threads import ThreadExecutor
    from altmin.core.arrays import iter_slices

    axes = zip((rows, cols), (model.row_ids, model.col_ids), model.frame.shape, strict=True)
    row_indices, col_indices = (
        column.locate_in(np.arange(size) if ids is None else ids) for column, ids, size in axes
    )
    index_model = replace(model, row_ids=None, col_ids=None)
    with ThreadExecutor() as executor:
        chunks = executor.map(
            lambda chunk: index_model.predict(row_indices[chunk], col_indices[chunk]),
            [*iter_slices(len(row_indices), CHUNK_SIZE)],
        )
    return type(chunks[0])(*map(np.concatenate, zip(*chunks, strict=True)))


def _build_prediction_table(
    rows: "IdColumn", cols: "IdColumn", prediction: "Prediction"
) -> "Columns":
    value_columns = {"prediction": prediction.value.real}
    if prediction.value.dtype.kind == "c":
        value_columns["prediction_imag"] = prediction.value.imag
    for name in ("std", "observation_std", "known_row", "known_col"):
        value_columns[name] = getattr(prediction, name)
    has_unique_names = rows.name != cols.name and not {rows.name, cols.name} & value_columns.keys()
    names = (rows.name, cols.name) if has_unique_names else ("row", "column")
    return [(names[0], rows.get_labels()), (names[1], cols.get_labels()), *value_columns.items()]
