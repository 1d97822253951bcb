"""Find where a batch's samples lie, so that every field is cut at the same places, or refuse."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from oomguard.batches import libraries, lists
from oomguard.batches.containers import Branch, build
from oomguard.batches.leaves import CannotSplit, Path, field_name, is_array, is_atom, is_dense, last_name
from oomguard.batches.lists import Holds

Cut = Callable[[int, int], Any]

# Fields that index into other fields, with the dimensions they then have. Their length can match the
# number of samples by chance, and a slice of one is never right.
_INDEXES = {
    1: re.compile(r"cu_seq.*|(.*_)?(offsets|indptr|ptr)|batch_idx"),
    2: re.compile(r".*edge_index|.*grid_thw"),
}
_OFTEN_BROADCAST = re.compile(r"position|pos_|mask")
_NEVER_BROADCAST = re.compile(r"(.*_)?(labels?|targets?|y)")
_WAY_OUT = (
    "Give `batch_dim=` the dimension of the samples in each field (None for a field that they all share), "
    "or give `split=` an object with size(batch) and cut(batch, start, stop)."
)


@dataclass(slots=True)
class _Field:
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

    def children(self) -> list[_Field]:
        node = self.node
        members = zip(node.keys, node.children, self._dims(), strict=True)
        return [_Field(child, dim, (*self.path, key)) for key, child, dim in members]

    def _dims(self) -> list[Any]:
        keys, dim = self.node.keys, self.dim
        if isinstance(dim, int):
            return [dim] * len(keys)
        if isinstance(dim, Mapping):
            if self.node.is_sequence and not all(str(key).isdigit() for key in dim):
                _refuse(f"batch_dim={dim} names fields, but {self.name} is a {self.node.type.__name__}")
            return [dim.get(key, dim.get(str(key), 0)) for key in keys]
        if issubclass(self.node.type, Mapping) or len(dim) != len(keys):
            found = f"a {self.node.type.__name__} of {len(keys)}"
            _refuse(f"batch_dim={dim} lists {len(dim)} fields by position, but {self.name} is {found}")
        return list(dim)


@dataclass(slots=True)
class _Count:
    """A number of samples, and the field it was read from."""

    rows: int
    field: _Field


def lay_out(tree: Any, batch_dim: Any) -> tuple[int, Cut]:
    """The number of samples in a snapshot, and a function that cuts it. Reads shapes, never values."""
    root = _Field(tree, batch_dim, ())
    open_lists: list[_Field] = []
    counts = list(_counts(root, open_lists))
    if not counts and not open_lists:
        _refuse("it holds no tensor, array or list with one entry for each sample")
    if not counts:
        return _lay_out_lists(root, open_lists)
    count = next((count for count in counts if count.rows != 1), counts[0])
    if count.rows == 0:
        _refuse(f"{count.field.name} is empty")
    return count.rows, _plan(root, count)


def _counts(field: _Field, open_lists: list[_Field]) -> Iterator[_Count]:
    """What the fields with only one reading say. The lists with two are put in `open_lists`."""
    if field.dim is None:
        return
    if not isinstance(field.node, Branch):
        if (rows := _leaf_rows(field)) is not None:
            yield _Count(rows, field)
    elif (holds := field.holds) is Holds.SAMPLES:
        yield _Count(len(field.node.children), field)
    elif holds is Holds.EITHER:
        open_lists.append(field)
    else:
        for child in field.children():
            yield from _counts(child, open_lists)


def _lay_out_lists(root: _Field, open_lists: list[_Field]) -> tuple[int, Cut]:
    """With nothing but lists to go by, accept a reading only if it is the one that fits."""
    first = open_lists[0]
    length = len(first.node.children)
    inner = [count for child in first.children() for count in _try_counts(child)]
    plans = {}
    for count in [_Count(length, first), *inner[:1]]:
        with contextlib.suppress(CannotSplit):
            plans[count.rows] = _plan(root, count)
    if lists.are_image_batches(first.node) and inner and inner[0].rows in plans:
        return inner[0].rows, plans[inner[0].rows]
    # A few items that differ in length are ragged samples, or the batches of several loaders.
    if len(plans) != 1 or (length in plans and length <= lists.FEW and inner):
        _refuse_ambiguous(first)
    return plans.popitem()


def _try_counts(field: _Field) -> list[_Count]:
    try:
        return list(_counts(field, []))
    except CannotSplit:
        return []


def _plan(field: _Field, count: _Count) -> Cut:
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
        _refuse(f"{field.name} may hold {count.rows} values that all samples share, or one for each")
    children = field.children()
    for child in children:
        if _is_broadcast(child, children, count.rows):
            child.dim = None
    return _plan_fields(node, children, count)


def _is_only_values(field: _Field) -> bool:
    """Whether nothing inside the container has rows, and `batch_dim` is silent on its items."""
    if not isinstance(field.dim, int):
        return False
    open_lists: list[_Field] = []
    return not any(any(_counts(child, open_lists)) for child in field.children()) and not open_lists


def _plan_fields(node: Branch, children: list[_Field], count: _Count) -> Cut:
    cuts = [_plan(child, count) for child in children]
    return lambda start, stop: node.rebuild([cut(start, stop) for cut in cuts])


def _plan_samples(node: Branch) -> Cut:
    return lambda start, stop: node.rebuild([build(child) for child in node.children[start:stop]])


def _plan_either(field: _Field, count: _Count) -> Cut:
    node = field.node
    if len(node.children) != count.rows:
        return _plan_fields(node, field.children(), count)
    if count.rows == 1 or (count.field is not field and lists.are_images(node)):
        return _plan_samples(node)
    try:
        if _is_only_values(field):
            return _plan_samples(node)
        _plan_fields(node, field.children(), count)
    except CannotSplit:
        return _plan_samples(node)
    _refuse_ambiguous(field)


def _plan_leaf(field: _Field, count: _Count) -> Cut:
    leaf, rows = field.node, _leaf_rows(field)
    if rows is None:
        if last_name(field.path) == "batch_size" and type(leaf) is int and leaf == count.rows:
            return lambda start, stop: stop - start
        return lambda start, stop: leaf
    _check_rows(field, rows, count)
    if library := libraries.of(leaf):

        def cut(start: int, stop: int) -> Any:
            with _naming(field):
                return library.cut(leaf, field.dim, start, stop)

        return cut
    if (index := _INDEXES.get(leaf.ndim)) and index.fullmatch(last_name(field.path)):
        _refuse(f"{field.name} indexes into other fields, so a slice of it would point to the wrong rows")
    before = (slice(None),) * (field.dim % leaf.ndim)
    return lambda start, stop: leaf[(*before, slice(start, stop))]


def _leaf_rows(field: _Field) -> int | None:
    """None for a single value, which all samples share."""
    leaf, dim = field.node, field.dim
    array = is_array(leaf)
    if leaf.ndim == 0 if array else is_atom(leaf):
        return None
    if not isinstance(dim, int):
        _refuse(f"batch_dim={dim} is for several fields, but {field.name} is one {type(leaf).__name__}")
    if not array:
        library = libraries.of(leaf)
        if library is None:
            _refuse(f"{field.name} is a {type(leaf).__name__}, whose layout is unknown")
        with _naming(field):
            return library.rows(leaf, dim)
    if not is_dense(leaf):
        _refuse(f"{field.name} is a sparse or nested tensor")
    # A vector has one dimension to offer: `batch_dim=1` suits time-major inputs with (B,) labels.
    if leaf.ndim > 1 and not -leaf.ndim <= dim < leaf.ndim:
        _refuse(f"{field.name} has shape {tuple(leaf.shape)}, with no dimension {dim}")
    return int(leaf.shape[dim % leaf.ndim])


def _is_broadcast(field: _Field, siblings: list[_Field], rows: int) -> bool:
    """Whether a field of one row is for all samples, like (1, T) positions, and not a batch of one."""
    if rows == 1 or _array_rows(field) != 1 or _NEVER_BROADCAST.fullmatch(last_name(field.path)):
        return False
    peers = [sibling.node.shape for sibling in siblings if _array_rows(sibling) == rows]
    if len(peers) < 2 and not _OFTEN_BROADCAST.search(last_name(field.path)):
        return False
    lengths = set(field.node.shape) - {1}
    if not lengths:
        return any(len(shape) == field.node.ndim for shape in peers)
    return any(lengths <= {n for d, n in enumerate(shape) if d != field.dim % len(shape)} for shape in peers)


def _array_rows(field: _Field) -> int | None:
    return _leaf_rows(field) if field.dim is not None and is_array(field.node) else None


def _check_rows(field: _Field, rows: int, count: _Count) -> None:
    if rows != count.rows:
        _refuse(f"{count.field.name} has {count.rows} rows but {field.name} has {rows}")


@contextlib.contextmanager
def _naming(field: _Field) -> Iterator[None]:
    try:
        yield
    except libraries.Unsplittable as reason:
        _refuse(f"{field.name} {reason}")


def _refuse_ambiguous(field: _Field) -> NoReturn:
    length = len(field.node.children)
    _refuse(f"{field.name} may hold {length} samples, or {length} fields with the samples inside each")


def _refuse(reason: str) -> NoReturn:
    raise CannotSplit(f"The batch cannot be cut: {reason}. {_WAY_OUT}") from None
