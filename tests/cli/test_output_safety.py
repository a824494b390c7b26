"""No command damages a file: on an interrupt, an unreliable fit, a wrong name or a failed write."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import altmin
from altmin.core import driver
from altmin.experiments.journal import Journal
from altmin.io.tables.output import write_table
from altmin.report import write_report

resource = pytest.importorskip("resource")


@pytest.fixture(autouse=True)
def input_files(run_cli, low_rank_data):
    rng = np.random.default_rng(0)
    noise = np.where(rng.random((60, 5)) < 0.2, np.nan, rng.normal(size=(60, 5)))
    pd.DataFrame(noise, columns=list("abcde")).to_csv("noise.csv", index=False)
    wide_table = pd.DataFrame(low_rank_data[1]).add_prefix("c")
    wide_table.to_csv("wide.csv", index=False)
    wide_table.to_parquet("wide.parquet")
    np.save("wide.npy", low_rank_data[1])
    pairs = [(f"n{i}", f"n{j}") for i in range(8) for j in range(8) if (i * j + i) % 3 and i != j]
    pd.DataFrame(pairs, columns=["winner", "loser"]).to_csv("pairs.csv", index=False)
    pd.DataFrame(pairs, columns=["source", "target"]).to_csv("edges.csv", index=False)
    np.save("frames.npy", rng.random((12, 16, 16)))
    np.save("image.npy", rng.random((16, 16)) + 1j * rng.random((16, 16)))
    for name in ("old.csv", "old.npz", "old.npy", "old.html", "old.data"):
        Path(name).write_text("a,b\n")


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def forbid_fitting(monkeypatch):
    monkeypatch.setattr(driver.RunState, "record", lambda *_: pytest.fail("A fit has started."))


@pytest.fixture
def default_sigint_handler():
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.parametrize(
    "command",
    [
        "demo --report old.html",
        "complete wide.csv --out old.npz --report old.html",
        "impute wide.csv --out wide.csv",
        "recommend wide.csv --out old.csv --save old.npz",
        "rank pairs.csv --out old.csv",
        "communities edges.csv --out old.csv",
        "background frames.npy --out parts",
        "mri image.npy --out old.npy",
        "ct frames.npy --range 0 180 --out old.npy",
        "plan matrix_completion --shape 20x20 --rank 1 --workers 1",
        "solve matrix_completion wide.npy --out old.npz",
    ],
)
def test_an_interrupted_command_exits_130_and_writes_nothing(
    command, run_cli, monkeypatch, default_sigint_handler
):
    record = driver.RunState.record

    def record_and_interrupt(*arguments):
        record(*arguments)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(driver.RunState, "record", record_and_interrupt)
    expected_files = read_files()
    assert run_cli(*command.split(), "--json", code=130) == {"error": "Interrupted."}
    assert read_files() == expected_files


def test_an_interrupt_during_start_up_prints_no_traceback():
    Path("typer.py").write_text("raise KeyboardInterrupt")  # Shadows the first library imported.
    process = subprocess.run([sys.executable, "-m", "altmin", "--help"], capture_output=True)
    assert (process.returncode, process.stderr) == (130, b"")


def test_a_discarded_interrupt_still_cancels_the_write(
    run_cli, monkeypatch, default_sigint_handler
):
    class Finaliser:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    fsync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (Finaliser(), fsync(descriptor)))
    expected_files = read_files()
    invocation = run_cli("impute", "wide.csv", "--out", "wide.csv", code=130)
    assert (invocation.stderr, read_files()) == ("Error: Interrupted.\n", expected_files)


@pytest.mark.parametrize(
    ("statement", "expected_code"),
    [
        ("from altmin.cli import app; app(['impute', 'wide.csv', '--out', 'wide.csv'])", 143),
        (
            "from altmin.io.storage.archive import save_archive; "
            "save_archive('old.npz', 'x', 1, {})",
            -15,
        ),
    ],
)
def test_sigterm_leaves_no_temporary_file(statement, expected_code):
    prelude = "import os, signal; os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)"
    expected_files = read_files()
    process = subprocess.run([sys.executable, "-c", f"{prelude}; {statement}"], capture_output=True)
    assert (process.returncode, process.stderr) == (expected_code, b"")
    assert read_files() == expected_files


@pytest.mark.parametrize("strict", [[], ["--strict"]])
@pytest.mark.parametrize("out", ["noise.csv", "sub/../noise.csv", "symbolic.csv", "hard.csv"])
def test_an_unreliable_fit_never_replaces_its_input(out, strict, run_cli):
    Path("sub").mkdir()
    Path("symbolic.csv").symlink_to("noise.csv")
    Path("hard.csv").hardlink_to("noise.csv")
    expected_files = read_files()
    summary = run_cli("impute", "noise.csv", "--out", out, "--json", *strict, code=3)
    assert (summary["verdict"], summary["out"], summary["filled"]) == ("unreliable", None, 0)
    assert read_files() == expected_files


def test_other_fits_are_written(run_cli):
    run_cli("impute", "noise.csv", "--out", "copy.csv")
    run_cli("impute", "wide.csv", "--out", "wide.csv")
    assert not any(pd.read_csv(name).isna().any(axis=None) for name in ("copy.csv", "wide.csv"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("complete wide.csv --out old.csv", "another format"),
        ("complete wide.csv --out new.parquet", "another format"),
        ("complete wide.csv --out new.npz.gz", "another format"),
        ("complete wide.csv --out old.data", "another format"),
        ("complete wide.csv --out link.npz", "another format"),
        ("complete wide.csv --report old.csv", "another format"),
        ("complete wide.csv --checkpoint new.csv", "another format"),
        ("demo --report old.data", "another format"),
        ("recommend wide.csv --save old.csv", "another format"),
        ("recommend wide.csv --out old.html", "another format"),
        ("impute wide.csv --out old.html", "another format"),
        ("impute wide.csv --out new.csv --distrusted new.png", "another format"),
        ("rank pairs.csv --judges-out new.tif", "another format"),
        ("communities pairs.csv --out new.html", "another format"),
        ("solve matrix_completion wide.npy --out old.npy", "another format"),
        ("mri image.npy --out link.npy", "another format"),
        ("complete wide.csv --out new.npz --checkpoint sub/../new.npz", "another output"),
        ("ptychography frames.npy o.toml --out a.cfl --phase a.CFL", "another output"),
        ("recommend sub --out sub/part.parquet", "an input"),
        ("complete wide.csv --out absent/new.npz", "absent/new.npz: No such file or directory"),
        ("complete wide.csv --out sub", "sub: it is a directory"),
    ],
)
def test_an_invalid_output_is_rejected_before_the_fit(command, message, run_cli, forbid_fitting):
    Path("sub").mkdir()
    Path("sub/part.parquet").write_bytes(b"PAR1")
    Path("link.npz").symlink_to("old.csv")
    Path("link.npy").symlink_to("old.csv")
    expected_files = read_files()
    assert message in run_cli(*command.split(), code=1).stderr
    assert read_files() == expected_files


def test_an_unknown_suffix_may_be_written_again(run_cli):
    for _ in range(2):
        run_cli(
            "complete", "wide.csv", "--out", "model", "--report", "page", "--checkpoint", "a.ckpt"
        )
    assert altmin.CompletionModel.load("model").verdict == "exact"


def test_library_writers_reject_another_format(low_rank_data):
    result = altmin.matrix_completion(low_rank_data[1])
    writers = {
        "old.csv": result.save,
        "old.data": altmin.Recommender().fit(low_rank_data[1]).save,
        "old.npz": lambda path: write_report(result, path),
        "old.html": lambda path: write_table([("a", np.ones(2))], Path(path)),
        "new.csv": lambda path: altmin.matrix_completion(low_rank_data[1], checkpoint=path),
        "trials.csv": Journal,
    }
    expected_files = read_files()
    for path, write in writers.items():
        with pytest.raises(altmin.InputError, match=f"{path}.*another format"):
            write(path)
    assert read_files() == expected_files


@pytest.mark.parametrize(
    "command",
    [
        "complete wide.csv --out old.npz",
        "complete wide.csv --report old.html",
        "complete wide.csv --checkpoint new.npz",
        "impute wide.csv --out old.csv",
        "impute wide.npy --out old.npy",
        "impute wide.parquet --out new.parquet",
        "rank pairs.csv --out old.csv",
        "rank pairs.csv --out new.parquet",
        "solve matrix_completion wide.npy --out new.mat",
        "mri image.npy --out old.npy",
        "mri image.npy --out new.cfl",
        "rank pairs.csv --out new.xlsx",
    ],
)
def test_a_failed_write_names_the_file_and_the_cause(command, run_cli):
    """`RLIMIT_FSIZE` simulates a full disk."""
    *_, path = arguments = command.split()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    run_cli(*arguments[:-1], f"warm-{path}")  # Fills the caches of bytecode, fonts and kernels.
    expected_files = read_files()
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        message = run_cli(*arguments, code=1).stderr
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.startswith(f"Error: {path}: {os.strerror(errno.EFBIG)}")
    assert read_files() == expected_files
