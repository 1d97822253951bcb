"""Finds where the samples lie in each field of a batch, so that all fields are cut at the same places."""

from __future__ import annotations

import contextlib
import difflib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor

from oomguard.batches import libraries, lists
from oomguard.batches.containers import Branch
from oomguard.batches.leaves import CannotSplit, Path, field_name, is_atom, last_name
from oomguard.batches.lists import Holds
from oomguard.batches.tree import Builder, Link
from oomguard.introspection.objects import is_array
from oomguard.introspection.tensors import is_dense

_OFTEN_BROADCAST = re.compile(r"position|pos_|mask")
_NEVER_BROADCAST = re.compile(r"(.*_)?(labels?|targets?|y)")
_WAY_OUT = (
    "Give `batch_dim=` the dimension of the samples in each field (None for a field that they all share), "
    "or give `split=` an object with size(batch) and cut(batch, start, stop)."
)
Cut = Callable[[int, int], Any]  # Takes the start and the stop of a micro-batch.
_FieldCut = Callable[[int, int, Builder], Any]

# The names of fields that index into others, by their number of dimensions. Their length can match
# the number of samples by chance, and a slice of one is never right.
_INDEXES = {
    1: re.compile(r"cu_seq.*|(.*_)?(offsets|indptr|ptr)|batch_idx"),
    2: re.compile(r".*edge_index|.*grid_thw"),
}


class _Ambiguous(CannotSplit):
    """A list could hold samples or fields. Unlike a mismatch, this rules out no layout of the outer list."""


@dataclass(slots=True)
class _Field:
    """One node of a batch's tree, with its path and its entry in `batch_dim`."""

    node: Any
    dim: Any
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
        members = zip(node.keys, map(_cuttable, node.children), self._dims(), strict=True)
        return [_Field(child, dim, (*self.path, key)) for key, child, dim in members]

    def _dims(self) -> list[Any]:
        keys, dim = self.node.keys, self.dim
        if isinstance(dim, int):
            return [dim] * len(keys)
        if isinstance(dim, Mapping):
            if self.node.is_sequence and not all(str(key).isdigit() for key in dim):
                refuse(f"batch_dim={dim} names fields, but {self.name} is a {self.node.type.__name__}")
            for name, meant in _misspelt(dim, keys).items():
                if meant is not None:
                    refuse(f"`batch_dim` names {name!r}, which it lacks", way_out=f"Did you mean {meant!r}?")
            return [dim.get(key, dim.get(str(key), 0)) for key in keys]
        if issubclass(self.node.type, Mapping) or len(dim) != len(keys):
            found = f"a {self.node.type.__name__} of {len(keys)}"
            refuse(f"batch_dim={dim} lists {len(dim)} fields by position, but {self.name} is {found}")
        return list(dim)


@dataclass(slots=True)
class _Count:
    """A number of samples, and the field it was read from."""

    rows: int
    field: _Field


def unknown_fields(batch: Any, batch_dim: Mapping[Any, Any]) -> list[str]:
    """Describe each name in `batch_dim` that this batch lacks. Other batches may have it."""
    misspelt = _misspelt(batch_dim, list(batch)) if isinstance(batch, Mapping) else {}
    guesses = {
        name: "" if meant is None else f" (did you mean {meant!r}?)" for name, meant in misspelt.items()
    }
    return [f"{name!r}, which is no field of this batch{guess}" for name, guess in guesses.items()]


def dimensions_in(batch_dim: Any) -> list[int]:
    """All the dimensions in `batch_dim`. An output's fields may have their samples in any of them."""
    if batch_dim is None or isinstance(batch_dim, int):
        return [] if batch_dim is None else [batch_dim]
    entries = batch_dim.values() if isinstance(batch_dim, Mapping) else batch_dim
    return list(dict.fromkeys(dim for entry in entries for dim in dimensions_in(entry)))


def _misspelt(batch_dim: Mapping[Any, Any], keys: Sequence[Any]) -> dict[str, str | None]:
    """The names that match no field, each with the unnamed field that it resembles, if there is one."""
    fields, named = list(map(str, keys)), list(map(str, batch_dim))
    unnamed = {field.lower(): field for field in fields if field not in named}
    near = {
        name: difflib.get_close_matches(name.lower(), unnamed, 1, 0.8) for name in named if name not in fields
    }
    return {name: unnamed[found[0]] if found else None for name, found in near.items()}


def lay_out(tree: Any, batch_dim: Any) -> tuple[int, Cut]:
    """The number of samples in a batch's tree, and a function that cuts it. Reads shapes, never values."""
    rows, cut = _lay_out(_Field(tree, batch_dim, ()))
    return rows, lambda start, stop: cut(start, stop, Builder())


def _lay_out(root: _Field) -> tuple[int, _FieldCut]:
    unclear_lists: list[_Field] = []
    counts = list(_counts(root, unclear_lists))
    if not counts and not unclear_lists:
        refuse("it holds no tensor, array or list with one entry for each sample")
    if not counts:
        return _lay_out_lists(root, unclear_lists)
    count = next((count for count in counts if count.rows != 1), counts[0])
    if count.rows == 0:
        refuse(f"{count.field.name} is empty")
    return count.rows, _plan(root, count)


def _counts(field: _Field, unclear_lists: list[_Field]) -> Iterator[_Count]:
    """Yield the number of samples in each field that shows it, and collect the lists that do not."""
    if field.dim is None:
        return
    if not isinstance(field.node, Branch):
        if (rows := _leaf_rows(field)) is not None:
            yield _Count(rows, field)
    elif (holds := field.holds) is Holds.SAMPLES:
        yield _Count(len(field.node.children), field)
    elif holds is Holds.EITHER:
        unclear_lists.append(field)
    else:
        for child in field.children():
            yield from _counts(child, unclear_lists)


def _lay_out_lists(root: _Field, unclear_lists: list[_Field]) -> tuple[int, _FieldCut]:
    """Lay out a batch of only unclear lists. Exactly one of the two possible layouts must fit."""
    # Images are read as samples once another list is, so they must not be the ones to decide.
    first = min(unclear_lists, key=lambda field: lists.are_images(field.node))
    beside_images = len(unclear_lists) > 1 and any(lists.are_images(field.node) for field in unclear_lists)
    length = len(first.node.children)
    inner: list[_Count] = []
    for child in first.children():
        with contextlib.suppress(CannotSplit):
            inner += list(_counts(child, []))
    plans = {}
    for count in [_Count(length, first), *inner[:1]]:
        if cut := _if_it_fits(_plan, root, count):
            plans[count.rows] = cut
    if lists.are_image_batches(first.node) and inner and inner[0].rows in plans:
        return inner[0].rows, plans[inner[0].rows]
    # A few items that differ in length are ragged samples, or the batches of several loaders.
    if len(plans) != 1 or (length in plans and length <= lists.FEW and not beside_images):
        _refuse_ambiguous(first)
    return plans.popitem()


def _if_it_fits(plan: Callable[..., _FieldCut], *arguments: Any) -> _FieldCut | None:
    try:
        return plan(*arguments)
    except _Ambiguous:
        raise
    except CannotSplit:
        return None


def _plan(field: _Field, count: _Count) -> _FieldCut:
    node = field.node
    if field.dim is None:
        return lambda start, stop, builder: builder.build(node)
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
    for child in _broadcast_fields(children, count.rows):
        child.dim = None
    return _plan_fields(node, children, count)


def _is_only_values(field: _Field) -> bool:
    """Whether nothing inside the container has rows, and `batch_dim` has no entries for its items."""
    if not isinstance(field.dim, int):
        return False
    unclear_lists: list[_Field] = []
    return not any(any(_counts(child, unclear_lists)) for child in field.children()) and not unclear_lists


def _plan_fields(node: Branch, children: list[_Field], count: _Count) -> _FieldCut:
    cuts = [_plan(child, count) for child in children]
    return lambda start, stop, builder: node.rebuild([cut(start, stop, builder) for cut in cuts])


def _plan_samples(node: Branch) -> _FieldCut:
    return lambda start, stop, builder: node.rebuild(list(map(builder.build, node.children[start:stop])))


def _plan_either(field: _Field, count: _Count) -> _FieldCut:
    node = field.node
    if len(node.children) != count.rows:
        return _plan_fields(node, field.children(), count)
    if count.rows == 1 or (count.field is not field and lists.are_images(node)):
        return _plan_samples(node)
    is_record = issubclass(node.type, tuple) and count.rows <= lists.FEW  # Such as a state, (None, None).
    if _if_it_fits(_plan_fields, node, field.children(), count) and (is_record or not _is_only_values(field)):
        _refuse_ambiguous(field)
    return _plan_samples(node)


def _plan_leaf(field: _Field, count: _Count) -> _FieldCut:
    leaf, rows = field.node, _leaf_rows(field)
    if rows is None:
        if last_name(field.path) == "batch_size" and type(leaf) is int and leaf == count.rows:
            return lambda start, stop, builder: stop - start
        return lambda start, stop, builder: leaf
    _check_rows(field, rows, count)
    if library := libraries.of(leaf):
        return lambda start, stop, builder: _ask_library(field, library.cut, start, stop)
    if (index := _INDEXES.get(leaf.ndim)) and index.fullmatch(last_name(field.path)):
        refuse(f"{field.name} indexes into other fields, so a slice of it would point to the wrong rows")
    before = (slice(None),) * (field.dim % leaf.ndim)
    if before and isinstance(leaf, Tensor) and leaf.is_contiguous():  # The step may call `view` on it.
        return lambda start, stop, builder: leaf[(*before, slice(start, stop))].contiguous()
    return lambda start, stop, builder: leaf[(*before, slice(start, stop))]


def _check_rows(field: _Field, rows: int, count: _Count) -> None:
    if rows != count.rows:
        refuse(f"{count.field.name} has {count.rows} rows but {field.name} has {rows}")


def _cuttable(node: Any) -> Any:
    """A link to a list of samples is followed, since cutting that list does not descend into it."""
    is_samples = isinstance(node, Link) and lists.holds(node.branch, outermost=False) is Holds.SAMPLES
    return node.branch if is_samples else node


def _leaf_rows(field: _Field) -> int | None:
    """The number of samples in a leaf, or None for a single value that all samples share."""
    leaf, dim = field.node.original if isinstance(field.node, Link) else field.node, field.dim
    array = is_array(leaf)
    if leaf.ndim == 0 if array else is_atom(leaf):
        return None
    if not isinstance(dim, int):
        refuse(f"batch_dim={dim} is for several fields, but {field.name} is one {type(leaf).__name__}")
    if not array:
        library = libraries.of(leaf)
        if library is None:
            refuse(f"{field.name} is a {type(leaf).__name__}, whose layout is unknown")
        return int(_ask_library(field, library.rows))
    if not is_dense(leaf):
        refuse(f"{field.name} is a sparse or nested tensor")
    # A vector always uses its one dimension, so `batch_dim=1` suits time-major inputs with (B,) labels.
    if leaf.ndim > 1 and not -leaf.ndim <= dim < leaf.ndim:
        refuse(f"{field.name} has shape {tuple(leaf.shape)}, with no dimension {dim}")
    return int(leaf.shape[dim % leaf.ndim])


def _broadcast_fields(fields: list[_Field], rows: int) -> list[_Field]:
    """The fields of one row that all samples share, like (1, T) positions, and that are no batch of one."""
    candidates = [field for field in fields if _may_be_broadcast(field)] if rows > 1 else []
    if not candidates:
        return []
    peers = [field.node.shape for field in fields if _array_rows(field) == rows]
    if len(peers) < 2:
        candidates = [field for field in candidates if _OFTEN_BROADCAST.search(last_name(field.path))]
    shapes = set(peers)
    return [field for field in candidates if _broadcasts_to(field, shapes)]


def _may_be_broadcast(field: _Field) -> bool:
    if not is_array(field.node) or not is_dense(field.node) or 1 not in field.node.shape:
        return False
    return _array_rows(field) == 1 and not _NEVER_BROADCAST.fullmatch(last_name(field.path))


def _broadcasts_to(field: _Field, shapes: set[tuple[int, ...]]) -> bool:
    lengths = set(field.node.shape) - {1}
    if not lengths:
        return any(len(shape) == field.node.ndim for shape in shapes)
    return any(lengths <= {n for d, n in enumerate(shape) if d != field.dim % len(shape)} for shape in shapes)


def _array_rows(field: _Field) -> int | None:
    return _leaf_rows(field) if field.dim is not None and is_array(field.node) else None


def _ask_library(field: _Field, method: Callable[..., Any], *arguments: int) -> Any:
    try:
        return method(field.node, field.dim, *arguments)
    except libraries.Unsplittable as reason:
        refuse(f"{field.name} {reason}")


def _refuse_ambiguous(field: _Field) -> NoReturn:
    length = len(field.node.children)
    refuse(
        f"{field.name} may hold {length} samples, or {length} fields with the samples inside each", _Ambiguous
    )


def refuse(reason: str, kind: type[CannotSplit] = CannotSplit, way_out: str = _WAY_OUT) -> NoReturn:
    raise kind(f"The batch cannot be cut: {reason}. {way_out}") from None
