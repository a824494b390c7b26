import json

import numpy as np
import pytest
from scipy.io import savemat
from typer.testing import CliRunner

from altmin import synthetic
from altmin.cli import app


@pytest.mark.parametrize("name", ["data.npz", "data.mat"])
def test_solve_writes_the_coefficients_and_the_intercept(tmp_path, name):
    X, Y, truth = synthetic.regression(100, (12, 8), 2, missing=0.3)
    np.savez(tmp_path / "data.npz", X=X, Y=Y + 2)
    savemat(tmp_path / "data.mat", {"X": X, "Y": Y + 2})
    output_path = tmp_path / "fit.npz"
    arguments = (
        "solve",
        "reduced_rank_regression",
        tmp_path / name,
        "--intercept",
        "--json",
        "-o",
        output_path,
    )
    summary = json.loads(CliRunner().invoke(app, list(map(str, arguments))).stdout)
    assert (summary["verdict"], summary["rank"]) == ("exact", 2)
    with np.load(output_path) as saved:
        np.testing.assert_allclose(saved["left"] @ saved["right"].T, truth.to_dense(), atol=1e-8)
        np.testing.assert_allclose(saved["intercept"], 2)
