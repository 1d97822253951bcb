"""One field of a batch, with what `batch_dim` says of it: its rows, or why they are unknown."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from oomguard.batches import libraries, lists
from oomguard.batches.leaves import CannotSplit, Path, field_name, is_atom, last_name
from oomguard.batches.lists import Holds
from oomguard.introspection.objects import is_array
from oomguard.introspection.tensors import is_dense

_OFTEN_BROADCAST = re.compile(r"position|pos_|mask")
_NEVER_BROADCAST = re.compile(r"(.*_)?(labels?|targets?|y)")
_WAY_OUT = (
    "Give `batch_dim=` the dimension of the samples in each field (None for a field that they all share), "
    "or give `split=` an object with size(batch) and cut(batch, start, stop)."
)


class Ambiguous(CannotSplit):
    """Two readings fit. Unlike a mismatch, this never rules out a reading of the list around it."""


@dataclass(slots=True)
class Field:
    node: Any
    dim: Any  # What `batch_dim` says of this field.
    path: Path

    @property
    def name(self) -> str:
        return field_name(self.path)

    @property
    def holds(self) -> Holds:
        if not isinstance(self.dim, int):
            return Holds.FIELDS
        return lists.holds(self.node, outermost=not self.path)

    def children(self) -> list[Field]:
        node = self.node
        members = zip(node.keys, node.children, self._dims(), strict=True)
        return [Field(child, dim, (*self.path, key)) for key, child, dim in members]

    def _dims(self) -> list[Any]:
        keys, dim = self.node.keys, self.dim
        if isinstance(dim, int):
            return [dim] * len(keys)
        if isinstance(dim, Mapping):
            if self.node.is_sequence and not all(str(key).isdigit() for key in dim):
                refuse(f"batch_dim={dim} names fields, but {self.name} is a {self.node.type.__name__}")
            return [dim.get(key, dim.get(str(key), 0)) for key in keys]
        if issubclass(self.node.type, Mapping) or len(dim) != len(keys):
            found = f"a {self.node.type.__name__} of {len(keys)}"
            refuse(f"batch_dim={dim} lists {len(dim)} fields by position, but {self.name} is {found}")
        return list(dim)


def leaf_rows(field: Field) -> int | None:
    """None for a single value, which all samples share."""
    leaf, dim = field.node, field.dim
    array = is_array(leaf)
    if leaf.ndim == 0 if array else is_atom(leaf):
        return None
    if not isinstance(dim, int):
        refuse(f"batch_dim={dim} is for several fields, but {field.name} is one {type(leaf).__name__}")
    if not array:
        library = libraries.of(leaf)
        if library is None:
            refuse(f"{field.name} is a {type(leaf).__name__}, whose layout is unknown")
        with naming(field):
            return library.rows(leaf, dim)
    if not is_dense(leaf):
        refuse(f"{field.name} is a sparse or nested tensor")
    # A vector has one dimension to offer: `batch_dim=1` suits time-major inputs with (B,) labels.
    if leaf.ndim > 1 and not -leaf.ndim <= dim < leaf.ndim:
        refuse(f"{field.name} has shape {tuple(leaf.shape)}, with no dimension {dim}")
    return int(leaf.shape[dim % leaf.ndim])


def is_broadcast(field: Field, siblings: list[Field], rows: int) -> bool:
    """Whether a field of one row is for all samples, like (1, T) positions, and not a batch of one."""
    if rows == 1 or not is_array(field.node) or not is_dense(field.node) or 1 not in field.node.shape:
        return False
    if _array_rows(field) != 1 or _NEVER_BROADCAST.fullmatch(last_name(field.path)):
        return False
    peers = [sibling.node.shape for sibling in siblings if _array_rows(sibling) == rows]
    if len(peers) < 2 and not _OFTEN_BROADCAST.search(last_name(field.path)):
        return False
    lengths = set(field.node.shape) - {1}
    if not lengths:
        return any(len(shape) == field.node.ndim for shape in peers)
    return any(lengths <= {n for d, n in enumerate(shape) if d != field.dim % len(shape)} for shape in peers)


def _array_rows(field: Field) -> int | None:
    return leaf_rows(field) if field.dim is not None and is_array(field.node) else None


@contextlib.contextmanager
def naming(field: Field) -> Iterator[None]:
    try:
        yield
    except libraries.Unsplittable as reason:
        refuse(f"{field.name} {reason}")


def refuse_ambiguous(field: Field) -> NoReturn:
    length = len(field.node.children)
    refuse(
        f"{field.name} may hold {length} samples, or {length} fields with the samples inside each", Ambiguous
    )


def refuse(reason: str, kind: type[CannotSplit] = CannotSplit) -> NoReturn:
    raise kind(f"The batch cannot be cut: {reason}. {_WAY_OUT}") from None
