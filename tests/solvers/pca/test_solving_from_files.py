import json

import numpy as np
import pytest
from typer.testing import CliRunner

from altmin.cli import app


@pytest.mark.parametrize(
    ("problem", "array"),
    [("pca", "components"), ("robust_pca", "outliers_values"), ("nmf", "components")],
)
def test_solve_writes_the_factors_and_a_report(tmp_path, problem, array):
    rng = np.random.default_rng(0)
    X = rng.random((60, 2)) ** 3 @ rng.random((2, 40)) ** 3
    np.savez(tmp_path / "in.npz", X=X)
    file_options = ["--out", tmp_path / "out.npz", "--report", tmp_path / "page.html"]
    arguments = ["solve", problem, tmp_path / "in.npz", "--json", *file_options]
    invocation = CliRunner().invoke(app, list(map(str, arguments)))
    assert (json.loads(invocation.stdout)["verdict"], json.loads(invocation.stdout)["rank"]) == (
        "exact",
        2,
    )
    with np.load(tmp_path / "out.npz") as saved:
        assert np.allclose(saved["left"] @ saved["right"].T, X)
        assert array in saved
