import json

import numpy as np
import pytest
from typer.testing import CliRunner

from altmin.cli import app


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    """Run the command in an empty directory, and check its exit code."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, code=0):
        invocation = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert invocation.exit_code == code, invocation.output
        return json.loads(invocation.stdout) if "--json" in arguments else invocation

    return invoke


@pytest.fixture
def low_rank_data():
    """A 40 × 12 matrix of rank 2, and a copy with NaN for a quarter of its entries."""
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 12))
    return truth, np.where(rng.random(truth.shape) < 0.25, np.nan, truth)
