"""Molecules as graphs of their heavy atoms. A record is a SMILES string.

A node's type is an element with its charge, and an edge's is a bond's order, with aromatic rings in Kekulé form.
Hydrogens follow from the valences. Nothing here checks a valence, so a sample may be no valid molecule.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ..config.data import Reading
from ..data.columns import Rows, rows_in
from ..data.corpora import Located
from ..data.documents import documents
from ..data.files import FORMATS, suffix_of
from ..data.tables import READERS, cell_of, rows_of
from ..errors import UserError, extra
from .graph import MOST_DRAWN, Graph, Typed
from .structure import CannotEncode, Example, json_lines, panels

ATOM_COLOURS = {"N": "tab:blue", "O": "tab:red", "F": "tab:green", "S": "goldenrod"}


@cache
def chem() -> Any:
    """RDKit's `Chem`, which would otherwise print a line for every invalid molecule."""
    extra("molecules", "rdkit.RDLogger").DisableLog("rdApp.*")
    return extra("molecules", "rdkit.Chem")


def parsed(smiles: Any) -> Any:
    """The molecule, or None. RDKit would take the empty text for one, and all after a blank for its name."""
    return chem().MolFromSmiles(smiles) if isinstance(smiles, str) and smiles.split() == [smiles] else None


class Molecule(Graph):
    suffixes = (".smi", ".csv", ".jsonl")
    default_keys: ClassVar = {"optim.n_iters": 4800, "optim.muon_lr": 0.018, "training.num_samples": 24}

    @classmethod
    def read(cls, path: Path, reading: Reading) -> Iterator[Example]:
        """A table's column `smiles`, or the first word of each line."""
        if FORMATS.get(suffix_of(path)) not in READERS:
            lines = Reading(encoding=reading.encoding, split_by="line", label_column=reading.label_column)
            for document in documents(Located(path.name, "files", str(path), (path,), lines, molecules=True)):
                yield Example("".join(map(str, document.pieces)).strip(), document.where)
            return
        for where, row in rows_of(path, reading):
            name = reading.text_column or ("value" if list(row) == ["value"] else "smiles")
            label = reading.label_column and cell_of(row, reading.label_column, "data.label_column", where)
            yield Example(str(cell_of(row, name, "data.text_column", where) or "").strip(), where, label)

    @classmethod
    def condition_rows(cls, path: Path, reading: Reading) -> Rows:
        return rows_in(path, reading)

    @classmethod
    def fit(cls, records: Sequence[Any]) -> dict[str, Any]:  # type: ignore[override]
        graphs, losses = [], Counter[str]()
        for smiles in records:
            if molecule := parsed(smiles):
                losses.update(_losses(molecule, smiles))
                graphs.append(_typed(molecule))
        if not graphs:
            raise UserError(f"The data holds no molecule that RDKit can read. It starts with {str(records[0])[:40]!r}.")
        return cls.fit_types(graphs) | {"losses": dict(losses)}

    def typed(self, record: Any) -> Typed:
        if (molecule := parsed(record)) is None:
            raise CannotEncode(f"RDKit reads no molecule from {str(record)[:60]!r}.")
        # The atoms get their canonical order, so that no spelling of a molecule changes its tokens.
        ranks = chem().CanonicalRankAtoms(molecule, includeChirality=False, includeIsotopes=False)
        return _typed(chem().RenumberAtoms(molecule, np.argsort(list(ranks)).tolist()))

    def assembled(self, graph: Typed) -> str:
        molecule = chem().RWMol()
        for name in graph.nodes:
            element = name.rstrip("+-")
            atom = chem().Atom(element)
            atom.SetFormalCharge(name.count("+") - name.count("-"))
            molecule.AddAtom(atom)
        for (a, b), name in graph.edges.items():
            molecule.AddBond(a, b, chem().BondType.names[name.upper()])
        molecule.UpdatePropertyCache(strict=False)
        return self.tidy(chem().MolToSmiles(molecule))

    def tidy(self, record: Any) -> str:
        """A valid molecule in its canonical spelling, without what the graph cannot hold of its stereochemistry."""
        return str(chem().MolToSmiles(molecule, isomericSmiles=False) if (molecule := parsed(record)) else record)

    def order(self, adjacency: np.ndarray, priority: np.ndarray) -> np.ndarray:
        """Depth-first, as in SMILES. On QM9 that is learned sooner than a breadth-first order."""
        found: dict[int, None] = {}
        stack = priority[::-1].tolist()
        while stack:
            if (node := stack.pop()) not in found:
                found[node] = None
                stack += priority[adjacency[node, priority] > 0][::-1].tolist()
        return np.array(list(found), int)

    def with_given(self, record: Any, given: Any) -> Any:
        return record

    def encode_partial(self, given: Any) -> np.ndarray:
        if (molecule := parsed(given)) and (lost := _losses(molecule, given)):
            raise UserError(f"the scaffold has {lost[0]}, which the model cannot represent. Give it without.")
        return super().encode_partial(given)

    def augment(self, tokens: np.ndarray, given: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """One order for each molecule is learned far sooner than all of them."""
        return tokens, given

    def epochs(self, count: int) -> float:
        return 20

    def describe(self) -> str:
        lost = "".join(f" {count:,} have {what}, which is left out." for what, count in self.options["losses"].items())
        atoms, bonds = ", ".join(self.node_types), ", ".join(self.edge_types)
        return f"The molecules have up to {self.size} heavy atoms ({atoms}), with {bonds} bonds.{lost}"

    def as_json(self, record: Any) -> Any:
        return {"smiles": record}

    def text(self, record: Any) -> str:
        return str(record)

    def from_text(self, text: str) -> Any:
        return text

    def write(self, records: Sequence[Any], suffix: str) -> bytes:
        """A sample without atoms keeps its line."""
        if suffix == ".jsonl":
            return json_lines([*map(self.as_json, records)])
        lines = ["smiles", *(each or '""' for each in records)] if suffix == ".csv" else records
        return "".join(f"{line}\n" for line in lines).encode()

    def draw(self, figure: Any, records: Sequence[Any], real: Sequence[Any]) -> None:
        """Skeletal formulas. An invalid molecule has a red title."""
        shown = records[:MOST_DRAWN]
        for axes, smiles in zip(panels(figure, len(shown), 6, (1.8, 1.6)), shown, strict=True):
            valid = parsed(smiles)
            axes.set_title(smiles[:28], fontsize=7, color="black" if valid else "red", parse_math=False)
            axes.set_axis_off()
            with suppress(ValueError, RuntimeError):  # RDKit cannot lay out every invalid one
                _draw_skeleton(axes, valid or chem().MolFromSmiles(smiles, sanitize=False))


def _typed(molecule: Any) -> Typed:
    chem().Kekulize(molecule, clearAromaticFlags=True)
    atoms = map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms()))
    bonds = map(molecule.GetBondWithIdx, range(molecule.GetNumBonds()))
    return Typed(
        [atom.GetSymbol() + "+" * atom.GetFormalCharge() + "-" * -atom.GetFormalCharge() for atom in atoms],
        {(bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()): bond.GetBondType().name.lower() for bond in bonds},
    )


def _losses(molecule: Any, smiles: str) -> list[str]:
    """What a graph of elements, charges and bond orders does not say of a molecule."""
    atoms = [*map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms()))] if "[" in smiles else []
    has = {
        "stereochemistry": any(sign in smiles for sign in "@/\\"),
        "an isotope": any(atom.GetIsotope() for atom in atoms),
        "an unpaired electron": any(atom.GetNumRadicalElectrons() for atom in atoms),
    }
    return [what for what, is_there in has.items() if is_there]


def _draw_skeleton(axes: Any, molecule: Any) -> None:
    if not molecule or not molecule.GetNumAtoms():
        return
    molecule.UpdatePropertyCache(strict=False)
    chem().Kekulize(molecule, clearAromaticFlags=True)
    extra("molecules", "rdkit.Chem.rdDepictor").Compute2DCoords(molecule)
    places = molecule.GetConformer().GetPositions()[:, :2]
    for bond in molecule.GetBonds():
        ends, order = places[[bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()]], max(1, int(bond.GetBondTypeAsDouble()))
        across = (ends[1] - ends[0])[::-1] * [0.15, -0.15]
        for shift in np.arange(order) - (order - 1) / 2:
            axes.plot(*(ends + shift * across).T, color="black", linewidth=1)
    for atom, place in zip(molecule.GetAtoms(), places, strict=True):
        if atom.GetSymbol() != "C" or atom.GetFormalCharge() or not atom.GetDegree():
            hydrogens, charge = atom.GetTotalNumHs(), atom.GetFormalCharge()
            label = atom.GetSymbol() + "H" * (hydrogens > 0) + f"{hydrogens}" * (hydrogens > 1)
            style = {"color": ATOM_COLOURS.get(atom.GetSymbol(), "black"), "bbox": {"color": "white", "pad": 0.5}}
            axes.text(*place, label + "+" * charge + "−" * -charge, ha="center", va="center", fontsize=8, **style)
    middle, reach = (places.max(0) + places.min(0)) / 2, max(3.5, np.ptp(places, axis=0).max() / 2 + 0.7)
    axes.set(xlim=(middle[0] - reach, middle[0] + reach), ylim=(middle[1] - reach, middle[1] + reach), aspect="equal")
