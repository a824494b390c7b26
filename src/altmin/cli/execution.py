"""Behaviour that all commands share: option groups, error handling, output and exit codes."""

import dataclasses
import inspect
import json
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from altmin.cli.options import OutputOptions, ReportOptions
from altmin.core.errors import InputError, UnreliableWarning
from altmin.core.interrupts import raise_on_interrupt, unwind_on_termination

if TYPE_CHECKING:
    from altmin.core.result import Result
    from altmin.report import Panel

EXIT_BAD_INPUT = 1
EXIT_UNRELIABLE = 3
EXIT_INTERRUPTED = 130
VERDICT_COLOURS = {"exact": "green", "approximate": "blue", "unreliable": "red"}


def wrap_command(function: Callable[..., None]) -> Callable[..., None]:
    """Wrap `function` for Typer, with error handling and one option per dataclass field.

    Each parameter that is annotated with a dataclass is replaced by that dataclass's fields.
    """
    parameters: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(function)
    def run_command(**arguments: Any) -> None:
        def call_function() -> None:
            for name, group in groups.items():
                arguments[name] = group(
                    *(arguments.pop(field.name) for field in dataclasses.fields(group))
                )
            function(**arguments)

        _run_with_error_handling(call_function, arguments["json"])

    keyword_parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters
    ]
    vars(run_command)["__signature__"] = inspect.Signature(keyword_parameters)
    run_command.__annotations__ = {
        parameter.name: parameter.annotation for parameter in keyword_parameters
    }
    return run_command


def _run_with_error_handling(function: Callable[[], None], as_json: bool) -> None:
    """Call `function`, and convert an expected exception to a message and an exit code."""

    def exit_with_error(message: str, code: int = EXIT_BAD_INPUT) -> NoReturn:
        typer.echo(f"Error: {message}", err=True)
        if as_json:
            typer.echo(json.dumps({"error": message}))
        raise typer.Exit(code)

    try:
        with (
            _silence_discarded_signals(),
            unwind_on_termination(redeliver=False),
            raise_on_interrupt(),
            warnings.catch_warnings(),
        ):
            # The command prints the verdict itself.
            warnings.simplefilter("ignore", UnreliableWarning)
            function()
    except InputError as error:
        exit_with_error(str(error))
    except BrokenPipeError:
        raise
    except OSError as error:
        if error.filename:
            exit_with_error(f"{error.filename}: {str(error.strerror).rstrip('.')}.")
        exit_with_error(str(error))
    except MemoryError:
        exit_with_error("There is not enough memory for this input.")
    except KeyboardInterrupt:
        exit_with_error("Interrupted.", EXIT_INTERRUPTED)


@contextmanager
def _silence_discarded_signals() -> Iterator[None]:
    """Print no traceback for a signal that arrives in a finaliser or a ctypes callback.

    Python discards its exception there, and `raise_pending_signal` raises it again.
    """
    previous_hook = sys.unraisablehook

    def report_unraisable(unraisable: Any) -> None:
        if not isinstance(unraisable.exc_value, KeyboardInterrupt | SystemExit):
            previous_hook(unraisable)

    sys.unraisablehook = report_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook


def check_outputs(
    inputs: Sequence[Path],
    *outputs: Path | None,
    report: Path | None = None,
    archives: Sequence[Path | None] = (),
) -> None:
    """Raise `InputError` for an output that is unwritable, or is also an input or another output.

    `report` and `archives` are further outputs, whose names must suit HTML and npz files.
    """
    from altmin.io.storage.atomic import check_writable, get_file_identity
    from altmin.io.storage.formats import check_output_format

    input_files = [file for path in inputs for file in _list_input_files(path)]
    role_by_identity = dict.fromkeys(map(get_file_identity, input_files), "an input")
    for path in filter(None, (*outputs, report, *archives)):
        if role := role_by_identity.get(identity := get_file_identity(path)):
            raise InputError(f"Cannot write {path}: it is also {role}.")
        role_by_identity[identity] = "another output"
        check_writable(path)
    if report:
        check_output_format(report, "HTML")
    for path in filter(None, archives):
        check_output_format(path, "npz")


def _list_input_files(path: Path) -> list[Path]:
    """Return `path`, and the Parquet partitions below it if it is a directory."""
    from altmin.io.storage.formats import SUFFIXES

    partition_suffixes = ("", *SUFFIXES["Parquet"])
    descendants = path.rglob("*") if path.is_dir() else ()
    return [path, *(file for file in descendants if file.suffix.lower() in partition_suffixes)]


def report_result(
    result: "Result[Any]",
    report_options: ReportOptions,
    *,
    title: str,
    out: Path | None = None,
    metadata: Mapping[str, Any] | None = None,
    notes: Sequence[str] = (),
    first_panels: Sequence["Panel"] = (),
) -> None:
    """Write any HTML report, print the summary as text or JSON, and apply --strict."""
    from altmin.report import write_report
    from altmin.report.summary import format_summary

    if report_options.report:
        write_report(
            result,
            report_options.report,
            title=title,
            facts=metadata,
            notes=notes,
            first=first_panels,
        )
    output_paths = {"out": out, "report": report_options.report}
    summary = {**result.summary(), **(metadata or {}), "notes": list(notes), **output_paths}
    if report_options.json:
        print_json(summary)
    else:
        typer.echo("".join(f"{note}\n" for note in notes))
        print_verdict(result.verdict, result.reason)
        rows = format_summary(summary)
        width = max(len(label) for label, _ in rows)
        typer.echo("".join(f"  {label:<{width}}  {text}\n" for label, text in rows))
        for path in filter(None, output_paths.values()):
            typer.echo(f"Wrote {typer.format_filename(path)}")
    exit_if_unreliable(result.verdict, report_options)


def print_verdict(verdict: str, reason: str, err: bool = False) -> None:
    typer.echo(
        f"Verdict: {typer.style(verdict, VERDICT_COLOURS[verdict], bold=True)}. {reason}", err=err
    )


def print_json(summary: Mapping[str, Any]) -> None:
    """Print strict JSON, which has no NaN and no infinity."""
    typer.echo(json.dumps(_convert_to_json(summary), default=str))


def _convert_to_json(value: Any) -> Any:
    """Convert arrays to lists and non-finite floats to None, recursively."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {name: _convert_to_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_to_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def exit_if_unreliable(verdict: str, output_options: OutputOptions) -> None:
    """Exit with `EXIT_UNRELIABLE` if --strict is set and `verdict` is "unreliable"."""
    if output_options.strict and verdict == "unreliable":
        raise typer.Exit(EXIT_UNRELIABLE)
