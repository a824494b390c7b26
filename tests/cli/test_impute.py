from pathlib import Path

import numpy as np
import pandas as pd
import pytest

FORMATS = {
    "csv": (pd.DataFrame.to_csv, lambda path: pd.read_csv(path, dtype={"code": str})),
    "xlsx": (pd.DataFrame.to_excel, lambda path: pd.read_excel(path, dtype={"code": str})),
    "parquet": (pd.DataFrame.to_parquet, pd.read_parquet),
}


@pytest.mark.parametrize("suffix", FORMATS)
def test_missing_values_are_recovered_and_other_cells_preserved(suffix, run_cli, low_rank_data):
    (truth, observed), (write, read) = low_rank_data, FORMATS[suffix]
    units = 10.0 ** np.arange(-6, 6)
    frame = pd.DataFrame(observed * units, columns=list("abcdefghjklm"))
    frame.insert(0, "code", [f"{index:03}" for index in range(40)])
    frame["remark"] = ["<b>, and", None] * 20
    write(frame, f"t.{suffix}", index=False)
    summary = run_cli("impute", f"t.{suffix}", "--out", f"f.{suffix}", "--json")
    before, after = read(f"t.{suffix}"), read(f"f.{suffix}")
    assert summary["filled"] == np.isnan(observed).sum()
    pd.testing.assert_frame_equal(after.where(before.notna()), before, check_exact=True)
    assert after["remark"].isna().sum() == 20
    np.testing.assert_allclose(after.iloc[:, 1:-1] / units, truth, atol=1e-7)


def test_an_array_is_filled_in_place_and_keeps_its_type(run_cli, low_rank_data):
    truth, observed = low_rank_data
    np.save("m.npy", observed.astype(np.float32))
    run_cli("impute", "m.npy", "--out", "m.npy")
    np.testing.assert_allclose(np.load("m.npy"), truth.astype(np.float32), atol=1e-3, strict=True)


def test_imputed_values_are_rounded_to_their_precision(run_cli, low_rank_data):
    noisy = low_rank_data[1] + 0.3 * np.random.default_rng(1).normal(size=(40, 12))
    np.savetxt("t.csv", noisy, "%.1f", ",")
    run_cli("impute", "t.csv", "--out", "f.csv")
    run_cli("impute", "t.csv", "--out", "whole.csv", "--decimals", 0)
    filled, rounded = (np.loadtxt(name, delimiter=",") for name in ("f.csv", "whole.csv"))
    np.testing.assert_array_equal(filled, filled.round(5))
    np.testing.assert_array_equal(rounded[np.isnan(noisy)], filled[np.isnan(noisy)].round())


def test_empty_rows_and_columns_are_filled_and_reported(run_cli, low_rank_data):
    _, observed = low_rank_data
    observed[3], observed[:, 1] = np.nan, np.nan
    pd.DataFrame(observed, columns=list("abcdefghjklm")).to_csv("t.csv", index=False)
    notes = run_cli("impute", "t.csv", "--out", "f.csv", "--json")["notes"]
    assert "Lines with no entries get the prior's prediction: 5." in notes
    assert "Columns with no entries get the prior's prediction: 'b'." in notes
    assert np.isfinite(np.loadtxt("f.csv", delimiter=",", skiprows=1)).sum() == observed.size


def test_a_format_change_or_a_report_over_the_input_is_rejected(run_cli):
    Path("t.csv").write_text("a,b\n1,\n")
    assert "keeps the format" in run_cli("impute", "t.csv", "--out", "f.xlsx", code=1).stderr
    assert (
        "an input" in run_cli("impute", "t.csv", "-o", "f.csv", "--report", "t.csv", code=1).stderr
    )


def test_a_real_survey(run_cli, data_directory):
    survey = pd.read_csv(data_directory / "tables/bfi.csv")
    hidden = np.zeros(survey.shape, bool)
    hidden[:, 1:26] = np.random.default_rng(0).random((len(survey), 25)) < 0.2
    survey.mask(hidden).to_csv("t.csv", index=False)
    summary = run_cli("impute", "t.csv", "--out", "f.csv", "--json")
    errors = (pd.read_csv("f.csv") - survey).to_numpy()
    assert summary["shape"] == [2800, 28]
    assert np.nanmax(np.abs(errors[~hidden])) == 0
    assert np.nanmean(errors[hidden] ** 2) ** 0.5 < 1.21
