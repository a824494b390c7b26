import base64
import re
import warnings
from dataclasses import dataclass, fields
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import altmin
from altmin.core.result import History
from altmin.report import Panel, evidence, write_report

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def make_result(estimate, residual=(1, 1e-3, 0)):
    steps = np.arange(len(residual))
    return altmin.Result(
        estimate=estimate,
        verdict=altmin.Verdict.EXACT,
        reason="It costs $5 or $\\6.",
        error_estimate=None,
        noise_level=0.0,
        method="auto",
        converged=True,
        interrupted=False,
        history=History(steps / 10, steps, np.array(residual, float), np.ones(len(residual))),
    )


def get_panel_titles(figure):
    with warnings.catch_warnings(action="error"):
        figure.canvas.draw()
    return [axes.get_title() for axes in figure.axes if axes.get_title()]


@pytest.mark.parametrize(
    "estimate",
    [
        np.arange(5),
        np.ones((3, 4)) * 1j,
        np.zeros((2, 3, 4)),
        altmin.LowRank.zeros((3, 4)),
        altmin.LowRank(np.ones((10**6, 1)), np.ones((10**6, 1), complex)),
    ],
)
def test_any_result_has_a_plot(estimate):
    figure = make_result(estimate).plot()
    assert {"Convergence", "Estimate"} <= set(get_panel_titles(figure))
    assert figure.axes[0].lines[0].get_ydata().tolist() == [1, 1e-3, 0]


def test_a_result_type_adds_its_own_panels():
    @dataclass(frozen=True, kw_only=True)
    class Special(altmin.Result):
        pass

    evidence.register(Special, lambda _: [Panel("Mine", "", lambda axes: axes.plot([1]))])
    plain = make_result(np.ones(2), residual=[0])
    special = Special(**{field.name: getattr(plain, field.name) for field in fields(plain)})
    assert get_panel_titles(special.plot()) == ["Mine", *get_panel_titles(plain.plot())]


@pytest.fixture(scope="module")
def completion():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(80, 1)) * np.r_[1:7] + 0.1 * rng.normal(size=(80, 6))
    names = ["<script>alert(1)", "$\\bad$", "身長", "a\x01b", "]]>&", "x" * 500]
    frame = pd.DataFrame(table, columns=names).stack().reset_index()
    return altmin.matrix_completion(frame, noise="per_column")


def test_completion_plot_shows_held_out_entries(completion):
    axes = completion.plot().axes[0]
    holdout = completion.holdout
    np.testing.assert_array_equal(
        axes.collections[0].get_offsets().T, [holdout.values, holdout.predicted]
    )


def test_page_is_self_contained_and_escapes_text(completion, tmp_path):
    markup = '<img src=x onerror="alert(1)">{{ 7 * 7 }}'
    with warnings.catch_warnings(action="error"):
        write_report(completion, tmp_path / "r.html", title=markup, notes=[markup])
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "<img src=x" not in page
    assert page.count("&lt;img src=x") == page.count("{{ 7 * 7 }}") == 3
    assert not re.search(r'<script|<link|https?:|src="(?!data:)', page)
    assert f"{completion.holdout.rmse:.4g}" in page
    svg_images = [base64.b64decode(encoded) for encoded in re.findall(r'base64,([^"]+)', page)]
    words = {word for svg in svg_images for word in ElementTree.fromstring(svg).itertext()}
    assert {"$\\bad$", "身長", "]]>&"} <= words


def test_uninformative_panels_are_omitted():
    assert get_panel_titles(make_result(np.arange(5), residual=[0]).plot()) == ["Estimate"]
    with pytest.warns(altmin.UnreliableWarning, match="hardly better than equal scores"):
        ranked = altmin.ranking(*altmin.synthetic.comparisons(5, 200)[:2])
    assert get_panel_titles(ranked.plot()) == ["The best items", "Convergence"]
