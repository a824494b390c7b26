import inspect
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import altmin
from altmin.cli.solver_signatures import list_problem_names
from altmin.core.records import NOT_STORED, Key
from altmin.core.result import History


@dataclass(frozen=True, kw_only=True)
class StubResult(altmin.Result):
    outliers: Annotated[Any, Key("outliers")]
    verdicts: Annotated[tuple, Key("verdicts")]
    basis: Annotated[altmin.LowRank, Key("subspace")]
    encoder: Annotated[Any, NOT_STORED]


@pytest.fixture
def solver_arguments(monkeypatch):
    """Register a stub solver, and return the dictionary that records its arguments."""
    recorded = {}

    def stub_problem(
        A: Any,
        y: Any,
        sparsity: int | Literal["auto"] | None = None,
        *,
        real: bool = False,
        shape: tuple[int, int] | None = None,
        weights: Any = None,
        **shared: Any,
    ):
        """Sum the measurements.

        Parameters
        ----------
        real, shape
            Both are [x] explained.
        """
        recorded.update(locals())
        steps = np.ones(2)
        return StubResult(
            estimate=np.arange(3.0),
            verdict=altmin.Verdict.UNRELIABLE,
            reason="No.",
            error_estimate=None,
            noise_level=np.float32("nan"),
            method="auto",
            converged=np.True_,
            interrupted=False,
            history=History(steps, steps, steps, None),
            outliers=sp.csr_array([[0, 5.0]]),
            verdicts=tuple(altmin.Verdict),
            basis=altmin.LowRank.zeros((2, 3)),
            encoder=object(),
        )

    monkeypatch.setattr(altmin, "stub_problem", stub_problem, raising=False)
    monkeypatch.setattr(
        sys.modules["altmin.cli.solve"], "list_problem_names", lambda: ["stub_problem"]
    )
    return recorded


def test_the_command_lists_every_solver():
    functions = {name for name in dir(altmin) if inspect.isfunction(getattr(altmin, name))}
    assert set(list_problem_names()) == functions - {"methods"}


@pytest.mark.parametrize("name", list_problem_names())
def test_every_solver_has_a_command(name, run_cli):
    assert "--method" in run_cli("solve", name, "--help").stdout


WRITERS = {
    "named.npz": lambda m, path: np.savez(path, observed=m, other=np.array([None])),
    "unnamed.npz": lambda m, path: np.savez(path, m),
    "lone.mat": lambda m, path: scipy.io.savemat(path, {"M": m}),
    "struct.mat": lambda m, path: scipy.io.savemat(path, {"data": {"observed": m, "n": 3}}),
    "sparse.mat": lambda m, path: scipy.io.savemat(path, {"M": sp.csc_array(np.nan_to_num(m))}),
    "sparse.npz": lambda m, path: sp.save_npz(path, sp.csr_array(np.nan_to_num(m))),
    "plain.npy": lambda m, path: np.save(path, m),
}


@pytest.mark.parametrize("name", WRITERS)
def test_completion_from_each_kind_of_file(name, run_cli, low_rank_data):
    truth, observed = low_rank_data
    WRITERS[name](observed, name)
    summary = run_cli("solve", "matrix_completion", name, "--out", "r.npz", "--json", "--strict")
    saved = np.load("r.npz")
    assert summary["verdict"] == saved["verdict"] == "exact"
    np.testing.assert_allclose(saved["left"] @ saved["right"].T, truth, atol=1e-7)


def test_keywords_are_forwarded_and_mat_output_is_written(run_cli, low_rank_data):
    truth, observed = low_rank_data
    np.savez("p.npz", observed=observed, truth=truth)
    run_cli("solve", "matrix-completion", "p.npz", "-o", "r.mat", "--rank", 2, "--method", "altmin")
    saved = scipy.io.loadmat("r.mat", simplify_cells=True)
    assert (saved["method"], saved["rank"]) == ("altmin", 2)
    assert saved["history_error"][-1] < 1e-8


def test_options_are_generated_from_a_new_solver_signature(run_cli, solver_arguments):
    A = np.arange(24.0).reshape(2, 3, 4)
    scipy.io.savemat("p.mat", {"Phi": A, "Y": A[:, 0], "weights": [[1], [2]], "sparsity": 9.0})
    arguments = ["solve", "stub_problem", "p.mat", "--use", "A=Phi", "--json"]
    options = ["--sparsity", "auto", "--real", "--shape", "3x1", "--signals-last", "A,y"]
    summary = run_cli(*arguments, *options, "--seed", 4, "-o", "r.npz", "--report", "r.html")
    assert (solver_arguments["sparsity"], solver_arguments["real"], solver_arguments["shape"]) == (
        "auto",
        True,
        (3, 1),
    )
    assert (solver_arguments["shared"]["rng"], solver_arguments["weights"].tolist()) == (4, [1, 2])
    np.testing.assert_array_equal(solver_arguments["A"][3], A[..., 3])
    np.testing.assert_array_equal(solver_arguments["y"], A[:, 0].T)
    assert (summary["converged"], summary["noise_level"]) == (True, None)
    assert "Variables not used: 'sparsity'." in summary["notes"]
    saved = np.load("r.npz")
    assert saved["estimate"].tolist() == [0, 1, 2]
    assert saved["verdicts"].tolist() == ["exact", "approximate", "unreliable"]
    assert (saved["outliers_cols"], saved["outliers_values"]) == (1, 5)
    assert saved["subspace_right"].shape == (3, 0)
    assert "Verdict: unreliable" in Path("r.html").read_text(encoding="utf-8")
    run_cli(*arguments, "--use", "sparsity=sparsity", "--strict", code=3)
    assert (repr(solver_arguments["sparsity"]), solver_arguments["real"]) == ("9", False)
    assert "Both are [x] explained." in run_cli("solve", "stub_problem", "--help").stdout


def test_cell_arrays_become_lists_and_npy_files_are_memory_mapped(run_cli, solver_arguments):
    cells = np.array([np.ones((2, 3)), np.ones((4, 3))], object)
    scipy.io.savemat("p.mat", {"A": cells, "shape": [3.0, 1.0]})
    np.save("big.npy", np.ones(5))
    run_cli("solve", "stub_problem", "p.mat", "--use", "y=big.npy")
    assert [cell.shape for cell in solver_arguments["A"]] == [(2, 3), (4, 3)]
    assert repr(solver_arguments["shape"]) == "(3, 1)"
    assert isinstance(solver_arguments["y"], np.memmap)


def test_left_and_right_define_a_rank_one_operator(run_cli, solver_arguments):
    np.savez("p.npz", left=np.ones((5, 2)), right=np.ones((5, 3)), y=np.ones(5))
    run_cli("solve", "stub_problem", "p.npz")
    assert solver_arguments["A"].forward(np.ones((2, 3))).tolist() == [6] * 5


def test_matlab_7_3(run_cli, solver_arguments):
    h5py, _ = pytest.importorskip("h5py"), pytest.importorskip("pymatreader")
    A = np.arange(24.0).reshape(2, 3, 4)
    with h5py.File("p.mat", "w", userblock_size=512) as file:
        for name, array in {"A": A, "y": A[0]}.items():
            file.create_dataset(name, data=array.T).attrs["MATLAB_class"] = np.bytes_("double")
    with open("p.mat", "r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    run_cli("solve", "stub_problem", "p.mat")
    np.testing.assert_array_equal(solver_arguments["A"], A)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["p.npz"], "has no variable 'y'. It contains 'A', 'b', 'objects'"),
        (["p.npz", "--use", "y=objects"], "pickled"),
        (["p.npz", "--use", "z=b"], "--use takes"),
        (["p.npz", "--use", "y=b", "--use", "weights=w"], "no variable 'w'"),
        (["p.npz", "--use", "y=b", "--signals-last", "X"], "'X', which is no array"),
        (["p.npz", "--out", "p.npz"], "also an input"),
        (["text.mat"], "not a MATLAB file"),
        (["absent.mat"], "No such file"),
    ],
)
def test_errors_describe_invalid_input(arguments, message, run_cli, solver_arguments):
    np.savez("p.npz", A=np.eye(2), b=np.ones(2), objects=np.array([None]))
    Path("text.mat").write_text("# Created by Octave\n" * 20)
    assert message in run_cli("solve", "stub_problem", *arguments, code=1).stderr
    assert not solver_arguments


def test_an_unknown_problem_lists_the_known_ones(run_cli):
    assert "matrix_completion" in run_cli("solve", "LowRank", "p.npz", code=2).stderr
