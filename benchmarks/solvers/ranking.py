"""Rankings: prediction on real comparisons, and speed beside choix."""

import numpy as np

import altmin
from benchmarks.harness import (
    case,
    get_data_path,
    import_peer,
    measure_peak_bytes,
    print_row,
    time_runners,
)


def compute_football_losses(path):
    """The log-loss on decisive matches from 2022, after those of 2014 to 2021, by model."""
    import pandas as pd

    games = pd.read_csv(path).dropna()
    lead = (games.home_score - games.away_score).to_numpy()
    teams = games[["home_team", "away_team"]].to_numpy().T
    winners, losers = np.where(lead >= 0, teams, teams[::-1])
    home = np.where(lead >= 0, 1, -1) * ~games.neutral.to_numpy(bool)
    is_train = games.date.between("2014", "2022", inclusive="left").to_numpy()
    is_test, is_decisive_train = (
        (games.date >= "2022").to_numpy() & (lead != 0),
        is_train & (lead != 0),
    )
    full = altmin.ranking(
        winners[is_train], losers[is_train], ties=lead[is_train] == 0, home=home[is_train]
    )
    plain = altmin.ranking(winners[is_decisive_train], losers[is_decisive_train])
    return {
        name: -np.log(fit.probability(winners[is_test], losers[is_test], home=home[is_test])).mean()
        for name, fit in (("ties and home advantage", full), ("wins alone", plain))
    }


def compute_beach_losses(path, seed=0):
    """The log-loss over five folds, by model."""
    judges, losers, winners = np.loadtxt(path, delimiter=",", skiprows=1).T
    folds = np.random.default_rng(seed).permutation(len(judges)) % 5
    probabilities = {"a ranking for each judge": [], "one shared ranking": []}
    for test in folds == np.arange(5)[:, None]:
        for fold_probabilities, judge_ids in zip(
            probabilities.values(), (judges, None), strict=True
        ):
            train_judges, test_judges = (
                (None, None) if judge_ids is None else (judge_ids[~test], judge_ids[test])
            )
            fit = altmin.ranking(winners[~test], losers[~test], train_judges)
            fold_probabilities.extend(fit.probability(winners[test], losers[test], test_judges))
    return {
        name: -np.log(fold_probabilities).mean()
        for name, fold_probabilities in probabilities.items()
    }


@case
def football():
    """International football: log-loss on later decisive matches."""
    for name, loss in compute_football_losses(
        get_data_path("comparisons/international_results.csv.gz")
    ).items():
        print_row(name, f"{loss:.4f}")


@case
def beaches():
    """15 beaches judged by 60 people: log-loss over five folds."""
    for name, loss in compute_beach_losses(
        get_data_path("comparisons/beach_preferences.csv")
    ).items():
        print_row(name, f"{loss:.4f}")


def _compare_with_choix(items, count, repeats):
    winners, losers, truth = altmin.synthetic.comparisons(items, count)
    runners = {"altmin": lambda: altmin.ranking(winners, losers).estimate}
    if choix := import_peer("choix"):

        def run_choix():
            win_counts = np.bincount(winners * items + losers, minlength=items**2)
            return choix.ilsr_pairwise_dense(win_counts.reshape(items, items).astype(float))

        runners["choix.ilsr_pairwise_dense"] = run_choix
    time_runners(
        runners, lambda scores: f"error {altmin.metrics.relative_error(scores, truth):.4f}", repeats
    )


@case
def million_comparisons():
    """1000 items, a million comparisons. Our time includes error bars and the verdict."""
    _compare_with_choix(1000, 1_000_000, 7)


@case
def few_items():
    """20 items, 1000 comparisons."""
    _compare_with_choix(20, 1000, 21)


@case
def many_items():
    """100,000 items: time and memory by the number of comparisons."""
    for count in (1_000_000, 4_000_000):
        winners, losers, _ = altmin.synthetic.comparisons(100_000, count)
        run = lambda pairs=(winners, losers): altmin.ranking(*pairs)  # noqa: E731
        memory = f"{measure_peak_bytes(run) / count:.0f} bytes a comparison"
        time_runners({f"{count:,} comparisons": run}, lambda _, memory=memory: memory, 1)
