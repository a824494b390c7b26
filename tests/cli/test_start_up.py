import json
import subprocess
import sys

import numpy as np

SLOW_IMPORTS = {"numpy", "scipy", "numba", "duckdb", "matplotlib", "sklearn", "pandas", "openpyxl"}


def run_in_subprocess(*arguments, directory):
    """Return the command's standard output, and the `SLOW_IMPORTS` that it imports."""
    command = [sys.executable, "-X", "importtime", "-m", "altmin", *arguments]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)
    return process.stdout, SLOW_IMPORTS & {
        line.split("|")[-1].strip() for line in process.stderr.splitlines()
    }


def test_help_imports_no_slow_package(tmp_path):
    stdout, imported = run_in_subprocess("--help", directory=tmp_path)
    assert "impute" in stdout
    assert not imported


def test_a_small_table_imports_neither_numba_nor_duckdb(tmp_path, low_rank_data):
    np.savetxt(tmp_path / "t.csv", low_rank_data[1], delimiter=",")
    assert run_in_subprocess("impute", "t.csv", "-o", "f.csv", directory=tmp_path)[1] == {
        "numpy",
        "scipy",
    }


def test_the_demo_beats_the_baseline_without_numba(tmp_path):
    stdout, imported = run_in_subprocess("demo", "--json", "--strict", directory=tmp_path)
    summary = json.loads(stdout)
    assert summary["hidden_pixel_rmse"] < 0.75 * summary["pixel_mean_rmse"]
    assert "numba" not in imported
    assert "Before and after" in (tmp_path / "altmin-demo.html").read_text(encoding="utf-8")
