"""Structures: what turns a record, such as a table's row or a graph, into a sequence with fields, and back."""

from .array import Array
from .graph import Graph
from .structure import CannotEncode, Example, Structure

__all__ = ["Array", "CannotEncode", "Example", "Graph", "Structure"]
