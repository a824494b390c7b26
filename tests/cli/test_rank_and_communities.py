import base64
import re
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp

import altmin
from altmin.io.tables.formulas import unescape_cell

NAMES = np.array(["=1+1", "<b>", "$x^$", "007", "Zoë", "a,b", "[red]", "\x1b[2J"])
WINNERS, LOSERS, _ = altmin.synthetic.comparisons(8, 300)
GAMES = pd.DataFrame({"winner": NAMES[WINNERS], "loser": NAMES[LOSERS]})
GRAPH = altmin.synthetic.block_model([20, 15], 0.6, 0.03).adjacency
NODES = np.array([*NAMES[:7], *(f"n{node}" for node in range(28))])
EDGES = pd.DataFrame(NODES[np.array(sp.triu(GRAPH).nonzero()).T], columns=["Source", "Target"])


def get_scores(summary):
    return {row["item"]: row["score"] for row in summary["ranking"]}


def iter_layouts():
    is_swapped = np.arange(300) % 2 == 0
    a, b = np.where(is_swapped, [GAMES.loser, GAMES.winner], [GAMES.winner, GAMES.loser])
    yield GAMES, []
    yield GAMES.rename(columns=str.upper).iloc[:, ::-1], []
    yield GAMES.set_axis(["x", "y"], axis=1).assign(z="?").iloc[:, ::-1], ["--columns", "x,y"]
    yield (
        pd.DataFrame({"team1": a, "score1": 1 * ~is_swapped, "team2": b, "score2": 1 * is_swapped}),
        [],
    )
    yield pd.DataFrame({"player_a": a, "player_b": b, "result": GAMES.winner}), []
    outcome = np.where(is_swapped, "model_b", "model_a")
    yield pd.DataFrame({"model_a": a, "model_b": b, "winner": outcome}), []
    yield GAMES.value_counts().reset_index(), []


@pytest.mark.parametrize(("table", "options"), [*iter_layouts()])
def test_every_layout_gives_the_same_ranking(run_cli, table, options):
    table.to_csv("games.csv", index=False)
    result = altmin.ranking(GAMES.winner, GAMES.loser)
    expected = dict(zip(result.ids, result.estimate, strict=True))
    assert get_scores(run_cli("rank", "games.csv", "--json", *options)) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
def test_scores_give_ties_and_home_advantage(run_cli):
    Path("games.csv").write_text(
        "Home Team;Away Team;Home Goals;Away Goals;Neutral\n"
        + "A;B;2;0;no\nB;A;3;1;FALSE\nB;C;1;1;no\nC;A;0;4;Yes\n" * 9
        + "A;C;;;no\n"
    )
    summary = run_cli("rank", "games.csv", "--json")
    result = altmin.ranking(
        list("ABBA") * 9, list("BACC") * 9, ties=[0, 0, 1, 0] * 9, home=[1, 1, 1, 0] * 9
    )
    assert summary["home_advantage"] == pytest.approx(result.home_advantage)
    assert summary["tie_margin"] == pytest.approx(result.tie_margin)
    assert "Skipped rows without a result: 1." in summary["notes"]
    assert run_cli("rank", "games.csv", "--json", "--no-home")["home_advantage"] is None


def test_ids_stay_text_in_every_output(run_cli):
    GAMES.assign(judge=np.arange(300) % 4).to_csv("games.csv", index=False)
    outputs = ["-o", "out.xlsx", "--judges-out", "own.csv", "--report", "page.html"]
    stdout = run_cli("rank", "games.csv", *outputs).stdout
    assert all(name in stdout for name in [*NAMES[:7], r"\x1b[2J"])
    cells = {cell.value: cell.data_type for cell in openpyxl.load_workbook("out.xlsx").active["B"]}
    assert cells["=1+1"] == cells["007"] == "s"
    judge_scores = pd.read_csv("own.csv", converters={"item": unescape_cell})
    assert judge_scores.groupby("judge").item.agg(set).tolist() == [set(NAMES)] * 4
    page = Path("page.html").read_text(encoding="utf-8")
    svg = base64.b64decode(re.search(r"base64,([^\"]+)", page)[1]).decode()
    assert "<b>" not in page + svg
    assert "&lt;b&gt;" in svg
    assert "$x^$" in svg


def test_communities_writes_the_labels_and_plots_the_matrix(run_cli):
    pd.concat([EDGES, EDGES[:5], pd.DataFrame([["solo"] * 2], columns=EDGES.columns)]).to_csv(
        "edges.csv", index=False
    )
    summary = run_cli(
        "communities", "edges.csv", "-o", "out.csv", "--report", "page.html", "--json"
    )
    assert (summary["group_sizes"], summary["edges"]) == ([21, 15], len(EDGES))
    labels = pd.read_csv("out.csv", converters={"node": unescape_cell}).set_index("node")
    assert labels.group[NODES].tolist() == altmin.communities(GRAPH).estimate.tolist()
    assert labels.index[labels.isolated].tolist() == ["solo"]
    assert "Reordered adjacency matrix" in Path("page.html").read_text(encoding="utf-8")
    assert "Group 1:" in run_cli("communities", "edges.csv").stdout


def test_every_graph_format_gives_the_same_modularity(run_cli):
    pairs = np.array(sp.triu(GRAPH).nonzero()).T
    np.savetxt("snap.txt", pairs, "%d", "\t", header="A graph\nFromNodeId\tToNodeId")
    np.savetxt("weights.txt", np.c_[pairs, np.full(len(pairs), 0.5)], "%g")
    EDGES.to_csv("bare.csv", index=False, header=False)
    EDGES.assign(timestamp=range(len(EDGES))).to_parquet("edges.parquet")
    np.save("dense.npy", GRAPH.toarray())
    sp.save_npz("sparse.npz", GRAPH)
    scipy.io.mmwrite("graph.mtx", GRAPH, field="pattern")
    modularity = altmin.communities(GRAPH).modularity
    for path in list(Path().iterdir()):
        assert run_cli("communities", path, "--json")["modularity"] == pytest.approx(modularity)


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("rank", "winner,loser\na,b\nb,b\n", "line 3, column 'loser': 'b' is compared with itself"),
        ("rank", "winner,loser\na,b\nb,\n", "line 3, column 'loser': the id is missing"),
        ("rank", "home,away\na,b\n", "do not identify the winner"),
        ("rank", "home,away,winner\na,b,c\n", "'c' is neither"),
        ("rank", "winner,loser,tie\na,b,maybe\n", "neither true nor false"),
        ("rank", "home,away,home score,away score\na,b,1,2\na,b,P,2\n", "'P' is not a number"),
        ("communities", "from,to,weight\na,b,1\nb,c,-1\n", "line 3, column 'weight'"),
        ("communities", "person,friend\n" + "a,b\nb,c\n" * 6, "--header"),
        ("communities", "0,1,1,0\n1,0,1,0\n1,1,0,1\n0,0,1,0\n", "--columns"),
    ],
)
def test_invalid_tables_are_rejected_with_a_location(run_cli, command, text, message):
    Path("table.csv").write_text(text)
    assert message in run_cli(command, "table.csv", "--json", code=1)["error"]


def test_similar_ids_are_reported(run_cli):
    Path("games.csv").write_text("winner,loser\nZoe\u0308,Cy\nZoë,CY\n", encoding="utf-8")
    summary = run_cli("rank", "games.csv", "--json")
    assert summary["items"] == 3
    assert "'Cy' and 'CY'" in summary["notes"][1]


def test_no_structure_fails_a_strict_run(run_cli):
    Path("star.csv").write_text("".join(f"0,{node}\n" for node in range(1, 20)))
    assert run_cli("communities", "star.csv", "--json", "--strict", code=3)["groups"] == 1
