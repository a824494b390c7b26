import io
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp

import altmin


def to_long_frame(matrix):
    rows, cols = np.nonzero(~np.isnan(matrix))
    return pd.DataFrame({"user": rows + 1, "item": cols + 1, "rating": matrix[rows, cols]})


def to_sparse(matrix):
    indices = np.nonzero(~np.isnan(matrix))
    return sp.coo_array((matrix[indices], indices), matrix.shape)


def to_wide_frame(matrix):
    return pd.DataFrame(matrix, pd.RangeIndex(1, 41, name="id"), range(1, 13))


def parse_stdout(invocation):
    return pd.read_csv(io.StringIO(invocation.stdout), dtype={0: str, 1: str})


# Each writer, with the id of the first row and column.
WRITERS = {
    "long.csv": (lambda m, path: to_long_frame(m).to_csv(path, index=False), 1),
    "long.tsv.gz": (
        lambda m, p: to_long_frame(m).to_csv(p, sep="\t", index=False, header=False),
        1,
    ),
    "long.parquet": (lambda m, path: to_long_frame(m).to_parquet(path), 1),
    "long.xlsx": (lambda m, path: to_long_frame(m).to_excel(path), 1),
    "wide.csv": (lambda m, path: to_wide_frame(m).to_csv(path, sep=";", decimal=","), 1),
    "bare.txt": (lambda m, path: np.savetxt(path, m), 0),
    "matrix.mtx": (lambda m, path: scipy.io.mmwrite(path, to_sparse(m)), 1),
    "matrix.npy": (lambda m, path: np.save(path, m), 0),
    "sparse.npz": (lambda m, path: sp.save_npz(path, to_sparse(m)), 0),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_recovers_the_hidden_entries(name, run_cli, low_rank_data):
    (truth, observed), (write, first_id) = low_rank_data, WRITERS[name]
    write(observed, name)
    summary = run_cli("complete", name, "--out", "model.npz", "--json", "--strict")
    assert (summary["verdict"], summary["rank"], summary["shape"]) == ("exact", 2, [40, 12])
    hidden = np.argwhere(np.isnan(observed))
    np.savetxt("pairs.csv", hidden + first_id, "%d", ",")
    predicted = parse_stdout(run_cli("predict", "model.npz", "pairs.csv"))
    np.testing.assert_allclose(predicted["prediction"], truth[np.isnan(observed)], atol=1e-7)


def test_predictions_use_the_input_ids(run_cli, low_rank_data):
    truth, observed = low_rank_data
    frame = to_long_frame(observed).set_axis(["who", "what", "much"], axis=1)
    frame["who"] = frame["who"].map("{:03}".format)
    frame["what"] = frame["what"].map("=1+{}".format)
    frame[["much", "what", "who"]].to_csv("t.csv", index=False)
    run_cli("complete", "t.csv", "--columns", "who,what,much", "--out", "m.npz")
    Path("pairs.csv").write_text("what,who\n=1+2,007\n=1+2,7\nnew,007\n")
    invocation = run_cli("predict", "m.npz", "pairs.csv")
    table = parse_stdout(invocation)
    assert table["who"].tolist() == ["007", "7", "007"]
    assert table["known_row"].tolist() == [True, False, True]
    assert table["known_col"].tolist() == [True, True, False]
    assert table["prediction"][0] == pytest.approx(truth[6, 1])
    assert table["std"][1] > 1000 * table["std"][0]
    assert "2 of 3 pairs" in invocation.stderr
    assert run_cli("predict", "m.npz", "pairs.csv", "--json")["predictions"][1]["who"] == "7"
    run_cli("predict", "m.npz", "pairs.csv", "--out", "p.xlsx")
    cell = openpyxl.load_workbook("p.xlsx").active["B2"]
    assert (cell.value, cell.data_type) == ("=1+2", "s")


def test_complex_predictions_have_two_parts(run_cli, low_rank_data):
    truth, observed = low_rank_data
    np.save("m.npy", observed * (1 + 2j))
    run_cli("complete", "m.npy", "--out", "m.npz", "--report", "m.html")
    Path("pairs.csv").write_text("3,4\n")
    actual = run_cli("predict", "m.npz", "pairs.csv", "--json")["predictions"][0]
    assert (actual["prediction"], actual["prediction_imag"]) == pytest.approx(
        truth[3, 4] * np.r_[1, 2]
    )


def test_only_strict_fails_on_an_unreliable_verdict(run_cli):
    rng = np.random.default_rng(0)
    np.save("noise.npy", np.where(rng.random((30, 30)) < 0.3, rng.normal(size=(30, 30)), np.nan))
    assert "Verdict: unreliable" in run_cli("complete", "noise.npy").stdout
    run_cli("complete", "noise.npy", "--strict", "--out", "m.npz", code=3)
    Path("pairs.csv").write_text("0,0\n")
    assert "unreliable" in run_cli("predict", "m.npz", "pairs.csv").stderr
    assert len(parse_stdout(run_cli("predict", "m.npz", "pairs.csv", "--strict", code=3))) == 1


def test_empty_rows_are_reported(run_cli, low_rank_data):
    _, observed = low_rank_data
    observed[4] = np.nan
    to_wide_frame(observed).to_csv("t.csv")
    assert (
        "Rows with no entries get the prior's prediction: 5." in run_cli("complete", "t.csv").stdout
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "absent/m.npz"], "absent/m.npz: No such file"),
        (["--out", "."], "it is a directory"),
        (["--out", "./t.csv"], "it is also an input"),
        (["--out", "m.npz", "--report", "m.npz"], "it is also another output"),
    ],
)
def test_an_invalid_output_is_rejected_before_the_fit(
    arguments, message, run_cli, low_rank_data, monkeypatch
):
    to_long_frame(low_rank_data[1]).to_csv("t.csv")
    monkeypatch.setattr(altmin, "matrix_completion", None, raising=False)
    assert message in run_cli("complete", "t.csv", *arguments, code=1).stderr


def test_invalid_input_leaves_the_old_model_unchanged(run_cli, low_rank_data):
    to_long_frame(low_rank_data[1]).to_csv("t.csv")
    Path("m.npz").write_text("old")
    assert "too high" in run_cli("complete", "t.csv", "-o", "m.npz", "--rank", 13, code=1).stderr
    assert (
        "absent.csv" in run_cli("complete", "absent.csv", "-o", "m.npz", "--json", code=1)["error"]
    )
    assert "not an npz file" in run_cli("predict", "m.npz", "t.csv", code=1).stderr
    assert Path("m.npz").read_text() == "old"


def test_movielens(run_cli, data_directory):
    directory = data_directory / "ratings/ml-100k"
    if not directory.exists():
        pytest.skip("real data: ratings/ml-100k is not in ALTMIN_DATA")
    summary = run_cli("complete", directory / "u1.base", "--out", "m.npz", "--json")
    assert summary["holdout_rmse"] < summary["baseline_rmse"]
    predicted = parse_stdout(run_cli("predict", "m.npz", directory / "u1.test"))["prediction"]
    assert np.mean((predicted - np.loadtxt(directory / "u1.test")[:, 2]) ** 2) ** 0.5 < 0.9
