"""`metrics=graph` and `metrics=molecule`, as the papers on graph generation define them."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..flow import needs
from ..structures.molecule import chem, parsed

WIDTHS = {"degree": 1.0, "clustering": 0.1, "spectrum": 1.0}  # σ of each histogram's kernel
MOST_GRAPHS = 2000  # of a set, in an MMD


@needs("graphs")
def graph(values: list[Any], reference_values: list[Any], training_values: list[Any]) -> dict[str, float]:
    """The MMDs are against the held-out graphs, beside those of the training graphs, which a perfect model would have.

    Graphs are the same if they are isomorphic, with their types.
    """
    import networkx

    results = distances(values, reference_values)
    results |= {f"training_{name}": value for name, value in distances(training_values, reference_values).items()}
    seen, known = IsomorphismClasses(), IsomorphismClasses(training_values)
    return results | {
        "connected": float(np.mean([len(each) > 0 and networkx.is_connected(each) for each in values])),
        "distinct": float(np.mean([seen.add(each) for each in values])),
        "novel": float(np.mean([each not in known for each in values])),
    }


def distances(ours: Sequence[Any], real: Sequence[Any]) -> dict[str, float]:
    """The biased MMD² between two sets' normalised histograms, with the kernel exp(−TV²/2σ²)."""
    sets = [[each for each in graphs[:: len(graphs) // MOST_GRAPHS + 1] if len(each)] for graphs in (ours, real)]
    most_nodes = max(len(each) for graphs in sets for each in graphs)
    results = {}
    for name, width in WIDTHS.items():
        a, b = (np.array([_histogram(each, name, most_nodes) for each in graphs]) for graphs in sets)
        results[f"{name}_mmd"] = _kernel(a, a, width) + _kernel(b, b, width) - 2 * _kernel(a, b, width)
    return results


def _histogram(graph: Any, name: str, most_nodes: int) -> np.ndarray:
    import networkx

    adjacency = networkx.to_numpy_array(graph, weight=None)
    degrees = adjacency.sum(1)
    if name == "degree":
        counts = np.bincount(degrees.astype(int), minlength=most_nodes)
    elif name == "clustering":
        counts, _ = np.histogram(list(networkx.clustering(graph).values()), 100, (0, 1))
    else:
        scale = (degrees > 0) / np.sqrt(degrees.clip(1))
        laplacian = scale[:, None] * (np.diag(degrees) - adjacency) * scale
        counts, _ = np.histogram(np.linalg.eigvalsh(laplacian).clip(0, 2), 200, (-1e-5, 2))
    return np.asarray(counts / counts.sum())


def _kernel(a: np.ndarray, b: np.ndarray, width: float) -> float:
    """The kernel's mean over all pairs, which is 0 if a set is empty."""
    if not len(a) or not len(b):
        return 0.0
    return float(np.mean([np.exp(-((np.abs(b - row).sum(1) / 2) ** 2) / (2 * width**2)) for row in a]))


class IsomorphismClasses:
    """A set of graphs. The exact test runs only on those whose Weisfeiler–Lehman hashes are equal."""

    def __init__(self, graphs: Sequence[Any] = ()) -> None:
        self.by_hash: dict[str, list[Any]] = defaultdict(list)
        for each in graphs:
            self.by_hash[self._hash(each)].append(each)

    def _hash(self, graph: Any) -> str:
        import networkx

        with warnings.catch_warnings(action="ignore"):  # it says that its hashes changed in one release
            return str(networkx.weisfeiler_lehman_graph_hash(graph))

    def __contains__(self, graph: Any) -> bool:
        import networkx

        alike = self.by_hash[self._hash(graph)]
        return any(networkx.is_isomorphic(graph, other, dict.__eq__, dict.__eq__) for other in alike)

    def add(self, graph: Any) -> bool:
        """Returns whether it is new."""
        if is_new := graph not in self:
            self.by_hash[self._hash(graph)].append(graph)
        return is_new


@needs("molecules")
def molecule(values: list[str], training_values: list[str]) -> dict[str, float]:
    """`valid` and `connected`, which is valid and in one piece, are shares of all samples.

    `distinct` is a share of the valid ones, and `novel` of the distinct ones.
    """
    valid = [smiles for smiles in values if parsed(smiles)]
    distinct = set(valid)  # a structure gives canonical spellings
    return {
        "valid": len(valid) / len(values),
        "connected": sum(len(chem().GetMolFrags(parsed(smiles))) == 1 for smiles in valid) / len(values),
        "distinct": len(distinct) / max(1, len(valid)),
        "novel": len(distinct - set(training_values)) / max(1, len(distinct)),
    }
