"""A self-contained HTML report, which needs no network, script or other file."""

import base64
import io
import os
import warnings
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from altmin import __version__
from altmin.core.result import Result
from altmin.io.storage.atomic import atomic_write
from altmin.io.storage.formats import check_output_format
from altmin.report.panels import PANEL_INCHES, Panel, build_panels
from altmin.report.summary import format_summary


def write_report(
    result: Result[Any],
    path: str | os.PathLike[str],
    *,
    title: str = "altmin report",
    facts: Mapping[str, Any] | None = None,
    notes: Sequence[str] = (),
    first: Sequence[Panel] = (),
) -> None:
    """Write the verdict, the summary and the plots of any result to `path`, atomically.

    Parameters
    ----------
    result
        The result of any solver.
    path
        The HTML file to write.
    title
        The heading of the page.
    facts
        Entries to add to `result.summary()`.
    notes
        Sentences to list below the summary.
    first
        Panels to show before those of `result`.
    """
    from jinja2 import Environment

    check_output_format(path, "HTML")
    source = files("altmin.report").joinpath("page.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, trim_blocks=True).from_string(source)
    page = template.render(
        title=title,
        result=result,
        facts=format_summary({**result.summary(), **(facts or {})}),
        notes=notes,
        figures=[(panel, _render_svg(panel)) for panel in [*first, *build_panels(result)]],
        version=__version__,
    )
    with atomic_write(path) as temporary:
        # A file's name, in the title, need not be valid Unicode.
        temporary.write_text(page, encoding="utf-8", errors="replace")


def _render_svg(panel: Panel) -> str:
    """Return `panel` as base64-encoded SVG."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    width = PANEL_INCHES[0] * (3 if panel.wide else 1)
    buffer = io.BytesIO()
    # The browser renders the text, because its fonts cover more scripts than Matplotlib's.
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((width, panel.height), layout="constrained")
        panel.render(figure.add_subplot())
        figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
    return base64.b64encode(buffer.getvalue()).decode()
