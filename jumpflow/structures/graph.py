"""Undirected graphs with types on their nodes and edges.

With at most n nodes, a graph takes n positions for them, and one for each pair. The token 0 is an absent node, or no
edge. Nodes are in breadth-first order, which keeps the edges near the diagonal of the adjacency matrix.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..config.data import Reading
from ..config.fields import listed
from ..data.columns import Rows
from ..data.files import open_text, suffix_of
from ..data.tables import cell_of, json_values
from ..errors import UserError, brief
from .structure import GENERATE, CannotEncode, Example, Structure, check_length, panels, plain

NODES, EDGES = 0, 1  # the fields
MOST_TYPES = 256
MOST_DRAWN = 24


class Typed(NamedTuple):
    """A graph whose nodes are counted from 0, with the name of each node's and each edge's type."""

    nodes: list[str]
    edges: dict[tuple[int, int], str]


class Graph(Structure):
    """A record is a networkx graph. A type is all the attributes of a node or an edge together, or the named ones."""

    suffixes: ClassVar[Sequence[str]] = (".jsonl", ".g6")
    default_keys: ClassVar = {"optim.n_iters": 2500}

    def __init__(self, size: int, node_types: list[str], edge_types: list[str], **options: Any) -> None:
        self.size, self.node_types, self.edge_types, self.options = size, node_types, edge_types, options
        self.later, self.earlier = np.tril_indices(size, -1)  # the two ends of each pair
        self.sizes = [len(node_types) + 1, len(edge_types) + 1]
        self.fields = np.repeat([NODES, EDGES], [size, len(self.later)])

    @classmethod
    def read(cls, path: Path, reading: Reading) -> Iterator[Example]:
        """graph6, or JSON Lines in networkx's node-link form. A label is an attribute of the whole graph."""
        if reading.text_column:
            raise UserError("A file of graphs has no columns. Leave out data.text_column.")
        for where, graph in _graphs_in(path, reading.encoding):
            label = reading.label_column and cell_of(graph.graph, reading.label_column, "data.label_column", where)
            yield Example(graph, where, label)

    @classmethod
    def condition_rows(cls, path: Path, reading: Reading) -> Rows:
        """A condition is an attribute of the whole graph."""
        return ((example.where, example.record.graph) for example in Graph.read(path, reading))

    @classmethod
    def fit(
        cls, records: Sequence[Any], node_attributes: list[str] | None = None, edge_attributes: list[str] | None = None
    ) -> dict[str, Any]:
        options = {"node_attributes": node_attributes, "edge_attributes": edge_attributes}
        return cls.fit_types([_typed(graph, **options) for graph in records]) | options

    @classmethod
    def fit_types(cls, graphs: Sequence[Typed]) -> dict[str, Any]:
        size = max(len(graph.nodes) for graph in graphs)
        check_length(size * (size + 1) // 2, f"A graph of {size:,} nodes (the limit is 90)")
        if size < 2:
            raise UserError("No graph of the data has two nodes.")
        types = {
            "node": sorted({name for graph in graphs for name in graph.nodes}),
            "edge": sorted({name for graph in graphs for name in graph.edges.values()}),
        }
        for kind, names in types.items():
            if len(names) > MOST_TYPES:
                raise UserError(
                    f"The {kind}s have {len(names):,} types, such as {names[0][:60]}, and at most {MOST_TYPES} are "
                    f"taken. Name the attributes that make a type, as data.options.{kind}_attributes=[NAME], or []."
                )
        return {"size": size, "node_types": types["node"], "edge_types": types["edge"]}

    def typed(self, record: Any) -> Typed:
        return _typed(record, **self.options)

    def assembled(self, graph: Typed) -> Any:
        """The opposite of `typed`."""
        import networkx

        record = networkx.Graph()
        record.add_nodes_from(enumerate(map(json.loads, graph.nodes)))
        record.add_edges_from((a, b, json.loads(name)) for (a, b), name in graph.edges.items())
        return record

    def order(self, adjacency: np.ndarray, priority: np.ndarray) -> np.ndarray:
        """The nodes in breadth-first order, with ties broken by their place in `priority`."""
        found: dict[int, None] = {}
        for root in priority.tolist():
            queue = [] if root in found else [root]
            for node in queue:
                found[node] = None
                queue += [each for each in priority[adjacency[node, priority] > 0].tolist() if each not in queue]
        return np.array(list(found), int)

    def encode(self, record: Any) -> np.ndarray:
        nodes, adjacency = self._arrays(self.typed(record))
        return self._tokens(nodes, adjacency, self.order(adjacency, np.arange(len(nodes))), padding=0)

    def encode_partial(self, given: Any) -> np.ndarray:
        """The given graph becomes the first nodes, with all the pairs among them."""
        nodes, adjacency = self._arrays(self.typed(given))
        return self._tokens(nodes, adjacency, self.order(adjacency, np.arange(len(nodes))), padding=GENERATE)

    def _arrays(self, graph: Typed) -> tuple[np.ndarray, np.ndarray]:
        """The nodes' tokens, [n], and those of the pairs, [n, n]."""
        count = len(graph.nodes)
        if count > self.size:
            raise CannotEncode(f"it has {count} nodes, and the model's graphs have at most {self.size}.")
        if unknown := (set(graph.nodes) - set(self.node_types)) | (set(graph.edges.values()) - set(self.edge_types)):
            raise CannotEncode(f"the model has no node or edge of the type {min(unknown)}. {self.describe()}")
        adjacency = np.zeros((count, count), np.int64)
        for (a, b), name in graph.edges.items():
            adjacency[a, b] = adjacency[b, a] = self.edge_types.index(name) + 1
        return np.array([self.node_types.index(name) + 1 for name in graph.nodes], np.int64), adjacency

    def _tokens(self, nodes: np.ndarray, adjacency: np.ndarray, order: np.ndarray, padding: int) -> np.ndarray:
        tokens, pairs = np.full(len(self.fields), padding), len(order) * (len(order) - 1) // 2
        tokens[: len(order)] = nodes[order]
        tokens[self.size :][:pairs] = adjacency[order[self.later[:pairs]], order[self.earlier[:pairs]]]
        return tokens

    def _arrays_of(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An absent node has no edges, whatever the tokens of its pairs are."""
        adjacency, present = np.zeros((self.size, self.size), np.int64), np.flatnonzero(tokens[: self.size])
        adjacency[self.later, self.earlier] = adjacency[self.earlier, self.later] = tokens[self.size :]
        return tokens[present], adjacency[np.ix_(present, present)]

    def decode(self, tokens: np.ndarray, rng: np.random.Generator) -> Any:
        nodes, adjacency = self._arrays_of(tokens)
        edges = {(a, b): self.edge_types[adjacency[a, b] - 1] for a, b in np.argwhere(np.triu(adjacency)).tolist()}
        return self.assembled(Typed([self.node_types[token - 1] for token in nodes], edges))

    def with_given(self, record: Any, given: Any) -> Any:
        """Node i of the result is the i-th node of the given graph."""
        nodes, adjacency = self._arrays(self.typed(given))
        graph, numbers = self.typed(record), self.order(adjacency, np.arange(len(nodes))).tolist()
        numbers += range(len(numbers), len(graph.nodes))
        edges = {(numbers[a], numbers[b]): name for (a, b), name in graph.edges.items()}
        return self.assembled(Typed([graph.nodes[place] for place in np.argsort(numbers)], edges))

    def tidy(self, record: Any) -> Any:
        return self.assembled(self.typed(record))

    def augment(self, tokens: np.ndarray, given: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Another breadth-first order of the same graph."""
        if given.any():
            return tokens, given
        nodes, adjacency = self._arrays_of(tokens)
        return self._tokens(nodes, adjacency, self.order(adjacency, rng.permutation(len(nodes))), padding=0), given

    def epochs(self, count: int) -> float:
        """The default number of epochs. Each epoch shows a graph in another order."""
        return 100

    @property
    def _ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The two nodes of each position. A node's own position has it twice."""
        return np.append(np.arange(self.size), self.earlier), np.append(np.arange(self.size), self.later)

    @property
    def positions(self) -> Sequence[np.ndarray]:
        earlier, later = self._ends
        return [earlier, later, later - earlier]

    @property
    def relations(self) -> Sequence[np.ndarray]:
        """For each of a position's two nodes: that node, and the other pairs that it is in."""
        earlier, later = self._ends
        others = ~np.eye(len(self.fields), dtype=bool)
        touching = [others & ((end[:, None] == earlier) | (end[:, None] == later)) for end in (earlier, later)]
        return [each & (self.fields == field) for each in touching for field in (NODES, EDGES)]

    def describe(self) -> str:
        nodes, edges = (", ".join(names[:20]) or "none" for names in (self.node_types, self.edge_types))
        types = f" The nodes' types are {nodes}, and the edges' {edges}." if {nodes, edges} - {"{}", "none"} else ""
        return f"The graphs have up to {self.size} nodes.{types}"

    def as_json(self, record: Any) -> Any:
        import networkx

        return networkx.node_link_data(record, edges="edges")

    def from_text(self, text: str) -> Any:
        return _from_node_link(super().from_text(text), "given")

    def write(self, records: Sequence[Any], suffix: str) -> bytes:
        import networkx

        if suffix != ".g6":
            return super().write(records, suffix)
        if len(self.node_types) > 1 or len(self.edge_types) > 1:
            raise UserError("graph6 cannot hold the types of nodes and edges. Write a .jsonl file.")
        return b"".join(networkx.to_graph6_bytes(graph, header=False) for graph in records)

    def draw(self, figure: Any, records: Sequence[Any], real: Sequence[Any]) -> None:
        """The colours are the types."""
        import networkx

        shown = records[:MOST_DRAWN]
        for axes, record in zip(panels(figure, len(shown), 6, (1.8, 1.8)), shown, strict=True):
            graph, places = self.typed(record), networkx.spring_layout(record, seed=0, iterations=200)
            for (a, b), name in graph.edges.items():
                colour = f"C{self.edge_types.index(name)}" if len(self.edge_types) > 1 else "grey"
                axes.plot(*np.transpose([places[a], places[b]]), color=colour, linewidth=0.8, zorder=1)
            colours = [f"C{self.node_types.index(name)}" for name in graph.nodes]
            axes.scatter(*np.reshape(list(places.values()), (-1, 2)).T, c=colours, s=400 / self.size)
            axes.set(xticks=[], yticks=[])


def _typed(graph: Any, node_attributes: list[str] | None, edge_attributes: list[str] | None) -> Typed:
    if not hasattr(graph, "is_directed"):
        raise UserError(f"a graph is a networkx.Graph, and not a {type(graph).__name__}.")
    if graph.is_directed() or graph.is_multigraph() or any(a == b for a, b in graph.edges):
        raise UserError("data.structure=graph takes undirected graphs, with no self-loops and no parallel edges.")

    def name(attributes: dict[str, Any], wanted: Any) -> str:
        if absent := [each for each in listed(wanted) if each not in attributes]:
            raise UserError(f"a node or an edge has no attribute {absent[0]}, which data.options names.")
        kept = attributes if wanted is None else {each: attributes[each] for each in listed(wanted)}
        return json.dumps(kept, sort_keys=True, default=plain)

    numbers = {node: number for number, node in enumerate(graph)}
    return Typed(
        [name(attributes, node_attributes) for _, attributes in graph.nodes(data=True)],
        {(numbers[a], numbers[b]): name(attributes, edge_attributes) for a, b, attributes in graph.edges(data=True)},
    )


def _graphs_in(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    import networkx

    if suffix_of(path) in (".jsonl", ".ndjson", ".json"):
        yield from ((where, _from_node_link(row, where)) for where, row in json_values(path, encoding))
        return
    if suffix_of(path) not in (".g6", ".graph6"):
        raise UserError(f"data.structure=graph reads .g6 files, and node-link .jsonl files, and not {path}.")
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if not (code := line.strip().removeprefix(">>graph6<<")):
                continue
            try:
                if min(code) < "?":
                    raise ValueError(f"it has {min(code)!r}")
                yield f"{path}, line {number}", networkx.from_graph6_bytes(code.encode())
            except (networkx.NetworkXError, ValueError, IndexError) as error:
                raise UserError(f"{path}, line {number}: this is no graph6 ({brief(error)}).") from None


def _from_node_link(row: Any, where: str) -> Any:
    import networkx

    try:
        edges = "links" if "links" in row else "edges"  # networkx has written both
        graph = networkx.node_link_graph(row, multigraph=False, edges=edges)
    except (LookupError, TypeError, AttributeError, ValueError):
        raise UserError(
            f'{where}: expected a graph such as {{"nodes": [{{"id": 0}}, {{"id": 1}}], '
            '"edges": [{"source": 0, "target": 1}]}.'
        ) from None
    if (len(graph), len(graph.edges)) != (len(row["nodes"]), len(row[edges])):
        raise UserError(f"{where}: a node or an edge is listed twice, or an edge ends at a node that is not listed.")
    return graph
