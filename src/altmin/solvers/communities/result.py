"""The result type of `communities`."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array
from altmin.core.records import NOT_STORED, Key
from altmin.core.result import Result
from altmin.solvers.communities.problem import group_indices


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CommunityResult(Result[Array]):
    """`estimate` is each node's group, numbered from 0 by descending size.

    `error_estimate` is the expected fraction of mislabelled nodes, and `noise_level` is the
    fraction of the edge weight that lies between groups.
    """

    ids: Annotated[Array, Key("ids")]
    """The sorted node ids. All per-node arrays use this order."""
    confidence: Annotated[Array, Key("confidence")]
    """The posterior probability of each node's label."""
    components: Annotated[Array, Key("components")]
    """Each node's connected component, numbered from 0 by descending size."""
    isolated: Annotated[Array, Key("isolated")]
    """True for a node with no edges, or in a small fragment. It joins the largest group."""
    modularity: Annotated[float, Key("modularity")]
    """The fraction of weight inside groups, minus its expectation given the degrees."""
    eigenvalues: Annotated[Array, Key("eigenvalues")]
    """The largest component's eigenvalues, scaled so that each above 1 indicates a group."""
    adjacency: Annotated[sp.csr_array, NOT_STORED]
    """The graph as it was used: undirected, without loops, and with weights of at most 1."""

    @property
    def count(self) -> int:
        """The number of groups."""
        return int(self.estimate.max()) + 1

    def groups(self) -> list[Array]:
        """Return the ids in each group."""
        return [self.ids[nodes] for nodes in group_indices(self.estimate)]

    def table(self) -> dict[str, Array]:
        """Return data frame columns, with one row per node."""
        return {
            "node": self.ids.astype(object) if self.ids.dtype.kind == "U" else self.ids,
            "group": self.estimate,
            "confidence": self.confidence,
            "component": self.components,
            "isolated": self.isolated,
        }

    def summary(self) -> dict[str, Any]:
        common = super().summary()
        del common["shape"]
        common["weight_between_groups"] = common.pop("noise_level")
        return {
            "nodes": len(self.ids),
            "edges": self.adjacency.nnz // 2,
            "groups": self.count,
            "group_sizes": np.bincount(self.estimate).tolist(),
            "modularity": self.modularity,
            "components": int(self.components.max()) + 1,
            "isolated_nodes": int(self.isolated.sum()),
            **common,
        }
