"""``altmin solve``: run any solver on the arrays in a file, and save its result."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from altmin.cli.execution import check_outputs, report_result, wrap_command
from altmin.cli.options import (
    ExecutionOptions,
    FlatteningOrder,
    ReportOptions,
    SolverOptions,
    create_read_option,
    parse_names,
)
from altmin.cli.solver_signatures import SolverSignature, arrange_arrays, list_problem_names

DEFAULT_EXECUTION_OPTIONS = ExecutionOptions()


class SolverGroup(TyperGroup):
    """A group with one subcommand for each solver, which is built on demand."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list_problem_names()

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        name = cmd_name.replace("-", "_")
        if name not in list_problem_names():
            ctx.fail(f"No problem {cmd_name!r}. Choose from: {', '.join(list_problem_names())}.")
        return _build_command(name)


solve = typer.Typer(
    name="solve",
    cls=SolverGroup,
    help="Solve any problem whose arrays are in an npz or MATLAB file.",
    subcommand_metavar="PROBLEM FILE",
    no_args_is_help=True,
)


def _describe_order(names: Iterable[str], order: FlatteningOrder) -> str:
    """Return the note that says in which order the arrays `names` are flattened or reshaped."""
    subject = f"Flattened axes of {', '.join(sorted(names))}"
    if order is FlatteningOrder.ROW:
        return f"{subject} are row-major, as in NumPy's X.ravel()."
    return f"{subject} are column-major, as in MATLAB's X(:). --order row overrides that."


def _build_command(name: str) -> Any:
    """Return the Click command of the solver `name`, with options from its signature."""
    signature = SolverSignature.from_name(name)
    file_help = f"An npz or MATLAB file with {' and '.join(signature.required)}"
    if signature.optional:
        file_help += f", and optionally {', '.join(signature.optional)}"
    file_help += "."

    def run_solver(
        file: Annotated[Path, Argument(help=file_help)],
        *,
        out: Annotated[
            Path | None,
            Option("--out", "-o", metavar="RESULT.npz", help="Write the result here, or as .mat."),
        ] = None,
        report_options: ReportOptions,
        use: Annotated[
            list[str] | None,
            create_read_option(
                "Read an argument from this variable or npy file. Repeatable.",
                metavar="ARGUMENT=NAME",
            ),
        ] = None,
        signals_last: Annotated[
            str, create_read_option("Arrays whose last axis indexes the signals.", metavar="A,y")
        ] = "",
        order: Annotated[
            FlatteningOrder,
            create_read_option("The flattening order. auto: column for MATLAB files, else row."),
        ] = FlatteningOrder.AUTO,
        solver_options: SolverOptions,
        execution_options: ExecutionOptions = DEFAULT_EXECUTION_OPTIONS,
        **solver_keywords: Any,
    ) -> None:
        from altmin.cli import flattening
        from altmin.io.variables import check_result_path, save_result

        array_paths = [Path(mapping.partition("=")[2].strip()) for mapping in use or ()]
        check_outputs(
            [file, *array_paths],
            out,
            report=report_options.report,
            archives=[execution_options.checkpoint],
        )
        if out:
            check_result_path(out)
        arguments, matlab_names, notes = signature.read_arguments(file, use or ())
        arguments = arrange_arrays(arguments, parse_names(signals_last))
        arguments |= {key: value for key, value in solver_keywords.items() if value is not None}
        names = set(arguments) if order is FlatteningOrder.COLUMN else matlab_names
        converted = flattening.convert_column_major(name, arguments, names)
        if converted:
            notes.append(_describe_order(converted.keys() - {"shape"}, order))
        if order is FlatteningOrder.ROW:
            converted = {}
        with execution_options.open_solver_keywords(solver_options) as keywords:
            result = signature.solver(**(keywords | arguments | converted))
        if "A" in converted and hasattr(result, "unseen") and "basis" not in converted:
            shape = flattening.get_signal_shape(arguments)
            result = replace(
                result, unseen=flattening.to_column_major_indices(result.unseen, shape)
            )
        if out:
            save_result(result, out, problem=name)
        report_result(
            result, report_options, title=f"{file.name}, solved by {name}", out=out, notes=notes
        )

    # Replace **solver_keywords by the solver's own options.
    *shared, solver_group, execution_group, _ = inspect.signature(run_solver).parameters.values()
    parameters = [
        *shared,
        *(option.replace(kind=option.KEYWORD_ONLY) for option in signature.options),
        solver_group,
    ]
    if "checkpoint" in inspect.signature(signature.solver).parameters:
        parameters.append(execution_group)
    vars(run_solver)["__signature__"] = inspect.Signature(parameters)
    summary = (inspect.getdoc(signature.solver) or "").partition("\n\n")[0].replace("`", "")
    command_app = typer.Typer(add_completion=False, rich_markup_mode="markdown")
    command_app.command(name, help=summary, no_args_is_help=True)(wrap_command(run_solver))
    return typer.main.get_command(command_app)
