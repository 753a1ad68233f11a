"""Orders among categories."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from tf_energy._checks import invalid


def close_order(argument: str, owner: str, pairs: Sequence[Sequence[int]]) -> np.ndarray:
    """Returns every `(low, high)` that `pairs` imply, as `(pairs, 2)`. A cycle is an error."""
    if not len(pairs):
        return np.zeros((0, 2), np.int32)
    members, edges = np.unique(np.ravel(pairs), return_inverse=True)
    low, high = edges.reshape(-1, 2).T
    graph = sparse.csr_matrix((np.ones(len(low)), (low, high)), shape=(len(members),) * 2)
    below = np.isfinite(sparse.csgraph.shortest_path(graph, unweighted=True))
    np.fill_diagonal(below, False)
    if (below & below.T).any():
        raise invalid(argument, owner, "an order without a cycle", [tuple(p) for p in pairs])
    return members[np.argwhere(below)].astype(np.int32)
