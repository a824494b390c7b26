"""Communities: accuracy on real graphs, and speed beside igraph's Leiden."""

import random

import numpy as np
import scipy.sparse as sp

import altmin
from altmin.solvers.communities.problem import compute_mislabelled_fraction
from benchmarks.harness import case, get_data_path, import_peer, time_runners


def load_labelled_graph(path):
    """The largest component of a graph, and its nodes' published groups."""
    with np.load(path) as stored:
        edges, labels = stored["edges"].astype(np.int32), stored["labels"].astype(int)
    directed = sp.csr_array((np.ones(len(edges)), tuple(edges.T)), shape=(len(labels),) * 2)
    components = sp.csgraph.connected_components(directed, directed=False)[1]
    largest = np.flatnonzero(components == np.bincount(components).argmax())
    return (directed + directed.T)[largest][:, largest], labels[largest]


def _compare_methods(adjacency, truth, count=None, repeats=3):
    from sklearn.cluster import SpectralClustering
    from sklearn.metrics import normalized_mutual_info_score

    runners = {"altmin": lambda: altmin.communities(adjacency).estimate}
    if count:
        spectral = SpectralClustering(count, affinity="precomputed", random_state=0)
        runners["altmin, given the count"] = lambda: altmin.communities(adjacency, count).estimate
        runners["scikit-learn, given the count"] = lambda: spectral.fit_predict(adjacency)
    if igraph := import_peer("igraph"):
        # The construction of igraph's graph is not timed.
        graph = igraph.Graph(len(truth), np.array(sp.triu(adjacency).nonzero()).T.tolist())
        random.seed(0)
        runners["igraph Leiden"] = lambda: graph.community_leiden("modularity").membership

    def format_accuracy(membership):
        labels = np.array(membership)
        error = compute_mislabelled_fraction(labels, truth)
        return (
            f"{labels.max() + 1} groups, {round(error * len(truth))} errors, accuracy "
            f"{1 - error:.3f}, NMI {normalized_mutual_info_score(truth, labels):.3f}"
        )

    time_runners(runners, format_accuracy, repeats)


@case
def blogs():
    """Political blogs: 1222 nodes, two camps."""
    _compare_methods(*load_labelled_graph(get_data_path("graphs/polblogs.npz")), 2)


@case
def football():
    """College football: 115 teams, 12 conferences."""
    _compare_methods(*load_labelled_graph(get_data_path("graphs/football.npz")), 12)


@case
def weak_groups():
    """100,000 nodes of mean degree 5, in two groups just above the detection threshold."""
    _compare_methods(*altmin.synthetic.block_model([50_000] * 2, 7.5e-5, 2.5e-5), repeats=5)


@case
def strong_groups():
    """100,000 nodes of mean degree 16, in 10 clear groups."""
    _compare_methods(*altmin.synthetic.block_model([10_000] * 10, 1.2e-3, 4.4e-5), repeats=1)


@case
def many_groups():
    """20,000 nodes of mean degree 16, in 200 groups."""
    _compare_methods(*altmin.synthetic.block_model([100] * 200, 0.12, 2e-4))
