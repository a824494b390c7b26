"""``altmin plan``: estimate the number of measurements that a problem requires."""

import re
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from altmin.cli.execution import EXIT_UNRELIABLE, print_json
from altmin.cli.options import JsonFlag
from altmin.core.errors import InputError

if TYPE_CHECKING:
    from altmin.experiments import Plan

PROBLEM_HELP = (
    "With --shape and --rank: matrix_completion, compressive_pca, low_rank_phase_retrieval, "
    "matrix_sensing, rank_one_sensing, reduced_rank_regression, robust_pca, nmf. With --size: "
    "sparse_recovery, phase_retrieval, correct_errors, pca, principal_subspace, communities, "
    "ranking."
)


def _create_problem_option(text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="The problem", **settings)


def _create_search_option(text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="The search", **settings)


@dataclass(frozen=True)
class ProblemOptions:
    """The settings of the synthetic problem."""

    shape: Annotated[
        str | None,
        _create_problem_option(
            "Rows by columns, signals by length, or features by outputs.", metavar="QxN"
        ),
    ] = None
    size: Annotated[
        int | None, _create_problem_option("A signal's length; features, nodes or items.")
    ] = None
    rank: Annotated[int | None, _create_problem_option("The rank.")] = None
    sparsity: Annotated[int | None, _create_problem_option("The number of non-zeros.")] = None
    noise: Annotated[
        float | None, _create_problem_option("Noise relative to the measurements, such as 0.05.")
    ] = None
    condition: Annotated[
        float | None, _create_problem_option("Largest over smallest singular value.")
    ] = None
    outliers: Annotated[float | None, _create_problem_option("The fraction of outliers.")] = None
    min_count: Annotated[
        int | None,
        _create_problem_option("The guaranteed entry count of each row and column.", min=0),
    ] = None
    groups: Annotated[int | None, _create_problem_option("The number of communities.")] = None
    contrast: Annotated[
        float | None, _create_problem_option("Edge probability within over between communities.")
    ] = None
    spread: Annotated[
        float | None, _create_problem_option("The standard deviation of ranking scores.")
    ] = None
    dtype: Annotated[
        bool, _create_problem_option("Complex measurements and signals.", "--complex")
    ] = False

    def to_settings(self) -> dict[str, Any]:
        """Return the options that are set, as keywords of `experiments.plan`."""
        settings = asdict(self) | {"dtype": complex if self.dtype else None}
        if self.shape is not None:
            match = re.fullmatch(r"\s*(\d+)\s*[,xX× ]\s*(\d+)\s*", self.shape)
            if not match:
                raise InputError(f"--shape takes two sizes, as in 1000x500, not {self.shape!r}.")
            settings["shape"] = int(match[1]), int(match[2])
        return {name: value for name, value in settings.items() if value is not None}


@dataclass(frozen=True)
class SearchOptions:
    """The keywords of `experiments.plan`."""

    error: Annotated[
        float | None,
        _create_problem_option("The target relative error. Default: the noise, or else 1e-6."),
    ] = None
    method: Annotated[
        str, _create_search_option("A published algorithm's name.", metavar="NAME")
    ] = "auto"
    known: Annotated[
        bool, _create_search_option("Pass the true rank or sparsity to the solver.", "--known")
    ] = False
    seconds: Annotated[float, _create_search_option("The time limit, in seconds.")] = 45
    rng: Annotated[int, _create_search_option("The random seed.", "--seed", min=0)] = 0
    workers: Annotated[
        int | None, _create_search_option("Thread count; all cores if unset.", min=1)
    ] = None


def plan(
    problem: Annotated[str, Argument(help=PROBLEM_HELP, metavar="PROBLEM")],
    problem_options: ProblemOptions,
    search_options: SearchOptions,
    json: JsonFlag = False,
) -> None:
    """Estimate how many measurements a problem needs, by solving random instances of it."""
    from altmin import experiments

    name = problem.lower().replace("-", "_")
    settings = problem_options.to_settings()
    result = experiments.plan(name, **asdict(search_options), **settings)
    if json:
        print_json({"problem": name, **result.summary()})
    else:
        _print_plan(result)
    if result.measurements is None:
        raise typer.Exit(EXIT_UNRELIABLE)


def _print_plan(result: "Plan") -> None:
    typer.echo(f"Counting limit: {result.limit:,} {result.unit}.")
    rows = [
        (
            order.method,
            order.formula,
            format(order.measurements, ",.0f" if order.measurements < 1e9 else ".1e"),
        )
        for order in result.orders
    ]
    if rows:
        typer.echo("Published orders, with each unknown constant taken as 1:")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for (method, formula, count), order in zip(rows, result.orders, strict=True):
        cells = method.ljust(widths[0]), formula.ljust(widths[1]), count.rjust(widths[2])
        typer.echo(f"  {'  '.join(cells)}  {order.source}")
    advice = f"No number found for an error of {result.error:g}."
    if result.measurements:
        advice = (
            f"Take {result.measurements:,} {result.unit} for an error under {result.error:g}: "
            f"{result.measurements / result.limit:.2f} times the limit."
        )
    typer.echo(f"\n{typer.style(advice, bold=True)}\n{result.reason}")
