"""Option groups that commands share. `execution.wrap_command` expands them into options."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from altmin.io.options import ReadOptions


def create_fit_option(text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="Fitting", **settings)


def create_read_option(text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="Reading the file", **settings)


Rank = Annotated[int | None, create_fit_option("The rank; selected if unset.", min=1)]
Robust = Annotated[bool, create_fit_option("Detect outliers, and exclude them.", "--robust")]
Seed = Annotated[int, create_fit_option("The random seed.", "--seed", min=0)]
Workers = Annotated[int | None, create_fit_option("Thread count; all cores if unset.", min=1)]
JsonFlag = Annotated[bool, Option("--json", help="Print one JSON object, for programs.")]


class Layout(StrEnum):
    AUTO = "auto"
    LONG = "long"
    WIDE = "wide"


class FlatteningOrder(StrEnum):
    AUTO = "auto"
    COLUMN = "column"
    ROW = "row"


class DecimalMark(StrEnum):
    POINT = "."
    COMMA = ","


@dataclass(frozen=True)
class OutputOptions:
    """The output format and the exit code policy."""

    json: JsonFlag = False
    strict: Annotated[
        bool, Option("--strict", help="Exit with 3 if the verdict is unreliable.")
    ] = False


@dataclass(frozen=True)
class ReportOptions(OutputOptions):
    """`OutputOptions`, with an HTML report."""

    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write one self-contained page of plots.")
    ] = None


@dataclass(frozen=True)
class SolverOptions:
    """The keywords that every solver takes."""

    method: Annotated[str, create_fit_option("A published algorithm's name.", metavar="NAME")] = (
        "auto"
    )
    tol: Annotated[float | None, create_fit_option("Stop at this relative residual.")] = None
    max_iter: Annotated[int | None, create_fit_option("The iteration limit.", min=1)] = None
    rng: Seed = 0
    workers: Workers = None


@dataclass(frozen=True)
class ExecutionOptions:
    """Distributed execution and checkpointing."""

    scheduler: Annotated[
        str | None,
        create_fit_option("Run on the workers of this Dask scheduler.", metavar="ADDRESS"),
    ] = None
    checkpoint: Annotated[
        Path | None,
        create_fit_option("Save the fit's state here, and resume from it.", metavar="FILE"),
    ] = None

    @contextmanager
    def open_solver_keywords(self, solver_options: SolverOptions) -> Iterator[dict[str, Any]]:
        """Yield the solver's keywords. With `scheduler`, "workers" is a client connected to it."""
        keywords = asdict(solver_options) | (
            {"checkpoint": self.checkpoint} if self.checkpoint else {}
        )
        if not self.scheduler:
            yield keywords
            return
        from altmin.backends.cluster import connect_scheduler

        with connect_scheduler(self.scheduler) as client:
            yield keywords | {"workers": client}


@dataclass(frozen=True)
class TableOptions:
    """The command-line form of `ReadOptions`."""

    columns: Annotated[
        str, create_read_option("The columns to use, by name or number from 1.", metavar="A,B,C")
    ] = ""
    ignore: Annotated[str, create_read_option("Columns to exclude.", metavar="A,B")] = ""
    missing: Annotated[
        list[str] | None,
        create_read_option("A missing-value code, such as -999. Repeatable.", metavar="TEXT"),
    ] = None
    header: Annotated[
        bool | None,
        create_read_option("Whether there is a row of column names.", "--header/--no-header"),
    ] = None
    separator: Annotated[
        str | None, create_read_option("The cell separator, such as ';' or tab.", metavar="TEXT")
    ] = None
    decimal: Annotated[DecimalMark | None, create_read_option("The decimal mark.")] = None
    sheet: Annotated[
        str | None,
        create_read_option("The sheet of an xlsx file, or array of an npz file.", metavar="NAME"),
    ] = None
    encoding: Annotated[str, create_read_option("The encoding of a text file.", metavar="NAME")] = (
        "utf-8"
    )

    def to_read_options(
        self, layout: Layout = Layout.AUTO, id_names: tuple[str, ...] = ()
    ) -> ReadOptions:
        if set(self.separator or "") & set('"\r\n'):
            raise BadParameter("It cannot be a quote or a newline.", param_hint="--separator")
        return ReadOptions(
            columns=parse_names(self.columns),
            id_names=id_names,
            ignore=parse_names(self.ignore),
            layout=layout.value,
            header=self.header,
            missing=tuple(self.missing or ()),
            separator="\t" if self.separator in ("tab", "\\t") else self.separator,
            decimal=self.decimal.value if self.decimal else None,
            sheet=self.sheet,
            encoding=self.encoding,
        )

    def to_auxiliary_options(self) -> ReadOptions:
        """Return the options that also apply to auxiliary files, such as feature tables."""
        return ReadOptions(missing=tuple(self.missing or ()), encoding=self.encoding)


def parse_names(text: str) -> tuple[str, ...]:
    """Parse `text` as one line of CSV, so that a quoted name may contain a comma."""
    return tuple(name.strip() for name in next(csv.reader([text], skipinitialspace=True)))
