"""Find where a batch's samples lie, so that every field is cut at the same places, or refuse."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor

from oomguard.batches import libraries, lists
from oomguard.batches.containers import Branch, build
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
Cut = Callable[[int, int], Any]

# Fields that index into other fields, with the dimensions they then have. Their length can match the
# number of samples by chance, and a slice of one is never right.
_INDEXES = {
    1: re.compile(r"cu_seq.*|(.*_)?(offsets|indptr|ptr)|batch_idx"),
    2: re.compile(r".*edge_index|.*grid_thw"),
}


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


@dataclass(slots=True)
class _Count:
    """A number of samples, and the field it was read from."""

    rows: int
    field: Field


def lay_out(tree: Any, batch_dim: Any) -> tuple[int, Cut]:
    """The number of samples in a snapshot, and a function that cuts it. Reads shapes, never values."""
    root = Field(tree, batch_dim, ())
    open_lists: list[Field] = []
    counts = list(_counts(root, open_lists))
    if not counts and not open_lists:
        refuse("it holds no tensor, array or list with one entry for each sample")
    if not counts:
        return _lay_out_lists(root, open_lists)
    count = next((count for count in counts if count.rows != 1), counts[0])
    if count.rows == 0:
        refuse(f"{count.field.name} is empty")
    return count.rows, _plan(root, count)


def _counts(field: Field, open_lists: list[Field]) -> Iterator[_Count]:
    """What the fields with only one reading say. The lists with two are put in `open_lists`."""
    if field.dim is None:
        return
    if not isinstance(field.node, Branch):
        if (rows := leaf_rows(field)) is not None:
            yield _Count(rows, field)
    elif (holds := field.holds) is Holds.SAMPLES:
        yield _Count(len(field.node.children), field)
    elif holds is Holds.EITHER:
        open_lists.append(field)
    else:
        for child in field.children():
            yield from _counts(child, open_lists)


def _lay_out_lists(root: Field, open_lists: list[Field]) -> tuple[int, Cut]:
    """With nothing but lists to go by, accept a reading only if it is the one that fits."""
    # Images are read as samples once another list is, so they must not be the ones to decide.
    first = min(open_lists, key=lambda field: lists.are_images(field.node))
    beside_images = len(open_lists) > 1 and any(lists.are_images(field.node) for field in open_lists)
    length = len(first.node.children)
    inner = [count for child in first.children() for count in _try_counts(child)]
    plans = {}
    for count in [_Count(length, first), *inner[:1]]:
        if cut := _if_it_fits(_plan, root, count):
            plans[count.rows] = cut
    if lists.are_image_batches(first.node) and inner and inner[0].rows in plans:
        return inner[0].rows, plans[inner[0].rows]
    # A few items that differ in length are ragged samples, or the batches of several loaders.
    if len(plans) != 1 or (length in plans and length <= lists.FEW and not beside_images):
        refuse_ambiguous(first)
    return plans.popitem()


def _try_counts(field: Field) -> list[_Count]:
    try:
        return list(_counts(field, []))
    except CannotSplit:
        return []


def _if_it_fits(plan: Callable[..., Cut], *arguments: Any) -> Cut | None:
    try:
        return plan(*arguments)
    except Ambiguous:
        raise
    except CannotSplit:
        return None


def _plan(field: Field, count: _Count) -> Cut:
    node = field.node
    if field.dim is None:
        return lambda start, stop: build(node)
    if not isinstance(node, Branch):
        return _plan_leaf(field, count)
    holds = field.holds
    if holds is Holds.EITHER:
        return _plan_either(field, count)
    if holds is Holds.SAMPLES:
        _check_rows(field, len(node.children), count)
        return _plan_samples(node)
    if node.is_sequence and len(node.children) == count.rows > 1 and _is_only_values(field):
        refuse(f"{field.name} may hold {count.rows} values that all samples share, or one for each")
    children = field.children()
    for child in children:
        if is_broadcast(child, children, count.rows):
            child.dim = None
    return _plan_fields(node, children, count)


def _is_only_values(field: Field) -> bool:
    """Whether nothing inside the container has rows, and `batch_dim` is silent on its items."""
    if not isinstance(field.dim, int):
        return False
    open_lists: list[Field] = []
    return not any(any(_counts(child, open_lists)) for child in field.children()) and not open_lists


def _plan_fields(node: Branch, children: list[Field], count: _Count) -> Cut:
    cuts = [_plan(child, count) for child in children]
    return lambda start, stop: node.rebuild([cut(start, stop) for cut in cuts])


def _plan_samples(node: Branch) -> Cut:
    return lambda start, stop: node.rebuild([build(child) for child in node.children[start:stop]])


def _plan_either(field: Field, count: _Count) -> Cut:
    node = field.node
    if len(node.children) != count.rows:
        return _plan_fields(node, field.children(), count)
    if count.rows == 1 or (count.field is not field and lists.are_images(node)):
        return _plan_samples(node)
    is_record = issubclass(node.type, tuple) and count.rows <= lists.FEW  # Such as a state, (None, None).
    if _if_it_fits(_plan_fields, node, field.children(), count) and (is_record or not _is_only_values(field)):
        refuse_ambiguous(field)
    return _plan_samples(node)


def _plan_leaf(field: Field, count: _Count) -> Cut:
    leaf, rows = field.node, leaf_rows(field)
    if rows is None:
        if last_name(field.path) == "batch_size" and type(leaf) is int and leaf == count.rows:
            return lambda start, stop: stop - start
        return lambda start, stop: leaf
    _check_rows(field, rows, count)
    if library := libraries.of(leaf):

        def cut(start: int, stop: int) -> Any:
            with naming(field):
                return library.cut(leaf, field.dim, start, stop)

        return cut
    if (index := _INDEXES.get(leaf.ndim)) and index.fullmatch(last_name(field.path)):
        refuse(f"{field.name} indexes into other fields, so a slice of it would point to the wrong rows")
    before = (slice(None),) * (field.dim % leaf.ndim)
    if before and isinstance(leaf, Tensor) and leaf.is_contiguous():  # The step may call `view` on it.
        return lambda start, stop: leaf[(*before, slice(start, stop))].contiguous()
    return lambda start, stop: leaf[(*before, slice(start, stop))]


def _check_rows(field: Field, rows: int, count: _Count) -> None:
    if rows != count.rows:
        refuse(f"{count.field.name} has {count.rows} rows but {field.name} has {rows}")
