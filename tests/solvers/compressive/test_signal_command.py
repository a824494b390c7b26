import numpy as np
import pytest
import scipy.io
from typer.testing import CliRunner

from altmin.cli import app


@pytest.mark.parametrize("matlab", [False, True])
def test_solve_writes_the_signals_and_a_report(variant, matlab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    A, y, truth = variant.generate_problem()
    if matlab:
        scipy.io.savemat("in.mat", {"A": A.transpose(1, 2, 0), "y": y.T})
        arguments = ["in.mat", "--signals-last", "A,y"]
    else:
        np.savez("in.npz", A=A, y=y)
        arguments = ["in.npz", "--report", "report.html"]
    outcome = CliRunner().invoke(
        app, ["solve", variant.solve.__name__, *arguments, "--out", "out.npz"]
    )
    assert outcome.exit_code == 0, outcome.output
    saved = np.load("out.npz")
    assert variant.compute_error(saved["left"] @ saved["right"].T, truth) < 1e-8
    assert matlab or "Fit of each signal" in (tmp_path / "report.html").read_text("utf-8")
