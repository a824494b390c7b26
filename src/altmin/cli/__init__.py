"""The command line. Its modules defer slow imports until a command runs."""

from typing import Annotated

import typer

from altmin import __version__
from altmin.cli.background import background
from altmin.cli.communities import communities
from altmin.cli.complete import complete
from altmin.cli.ct import ct
from altmin.cli.demo import demo
from altmin.cli.execution import wrap_command
from altmin.cli.impute import impute
from altmin.cli.mri import mri
from altmin.cli.plan import plan
from altmin.cli.predict import predict
from altmin.cli.ptychography import ptychography
from altmin.cli.rank import rank
from altmin.cli.recommend import recommend
from altmin.cli.solve import solve

app = typer.Typer(
    name="altmin",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"altmin {__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Recover low-rank matrices from too few measurements, with no tuning and a verdict."""


for _function in (
    demo,
    complete,
    predict,
    recommend,
    impute,
    rank,
    communities,
    background,
    mri,
    ct,
    ptychography,
    plan,
):
    app.command()(wrap_command(_function))
app.add_typer(solve)
