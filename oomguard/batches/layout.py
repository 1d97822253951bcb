"""Find where the samples lie in each field of a batch, so that all fields are cut at the same places.

The hard part is to tell a list of fields, such as `[x, y]`, from a list of samples, such as `[image, image]`.
Where neither its items nor the rest of the batch settle that, the batch is refused.
"""

from __future__ import annotations

import contextlib
import difflib
import enum
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from oomguard.batches import libraries
from oomguard.batches.tree import (
    MAX_DEPTH,
    Branch,
    Builder,
    CannotSplit,
    Link,
    Path,
    field_name,
    is_atom,
    is_cache,
    is_number,
    last_name,
    leaves,
    unlinked,
)
from oomguard.objects import is_array
from oomguard.tensors import is_dense

# A list of up to this many similar items may well be fields: views, a triplet, several loaders' batches.
_FEW = 4


class _Holds(enum.Enum):
    """What the items of a list or tuple are."""

    FIELDS = enum.auto()
    SAMPLES = enum.auto()
    EITHER = enum.auto()  # Only the rest of the batch can tell.


def _holds(branch: Branch, outermost: bool) -> _Holds:
    if not branch.is_sequence or not branch.children:
        return _Holds.FIELDS
    items = branch.children if branch.plain else _present(branch)
    if not items or not _are_alike(branch):
        return _Holds.FIELDS
    first, is_tuple = items[0], issubclass(branch.type, tuple)
    if isinstance(first, Branch) and is_cache(first.type):
        return _Holds.FIELDS
    if branch.plain and all(item is None for item in items):
        return _Holds.EITHER
    if not isinstance(first, Branch) and not libraries.of(first) and not _has_dimensions(first):
        is_record = outermost and is_tuple and not (is_atom(first) or is_number(first))
        return _Holds.FIELDS if is_record else _Holds.SAMPLES
    few = len(branch.children) <= _FEW
    if outermost and few and _is_usual_batch(branch, first):
        return _Holds.FIELDS
    if _is_one_sample(first, outermost or is_tuple, few) or (not few and _are_images(branch)):
        return _Holds.SAMPLES
    return _Holds.FIELDS if outermost and is_tuple else _Holds.EITHER


def _present(branch: Branch) -> list[Any]:
    return [unlinked(child) for child in branch.children if child is not None]


def _are_alike(branch: Branch) -> bool:
    """Whether the items could be samples of one dataset. Any may be None."""
    if branch.plain:
        types = set(map(type, branch.children)) - {type(None)}
        return len(types) <= 1 or types <= {bool, int, float}
    first, *others = _present(branch)
    return all(_alike(first, other) for other in others)


def _are_images(branch: Branch) -> bool:
    items = _present(branch)
    return bool(items) and all(_has_dimensions(item) and _is_image(item) for item in items)


def _are_image_batches(branch: Branch) -> bool:
    items = _present(branch)
    return bool(items) and all(
        _has_dimensions(item) and item.ndim == 4 and item.shape[1] in (1, 3) for item in items
    )


def _alike(one: Any, other: Any) -> bool:
    for _ in range(MAX_DEPTH):
        if not (isinstance(one, Branch) and isinstance(other, Branch)):
            break
        if not one.is_sequence or not other.is_sequence:
            overlap = not one.keys or not other.keys or not set(one.keys).isdisjoint(other.keys)
            return one.is_sequence == other.is_sequence and overlap
        if not one.children or not other.children:
            return True
        one, other = unlinked(one.children[0]), unlinked(other.children[0])
    if _has_dimensions(one) and _has_dimensions(other):
        # An empty sample, such as an image's boxes, is often made with no regard to type or shape.
        return (one.ndim, one.dtype) == (other.ndim, other.dtype) or 0 in (one.shape[0], other.shape[0])
    if is_number(one) or is_number(other):
        return is_number(one) and is_number(other)
    return type(one) is type(other) or one is None or other is None


def _has_dimensions(value: Any) -> bool:
    return is_array(value) and is_dense(value) and value.ndim > 0


def _is_image(array: Any) -> bool:
    """Whether it has three channels: floats or bytes with the channels first, or bytes with them last."""
    dtype, shape = str(array.dtype), array.shape
    if len(shape) != 3:
        return False
    return 3 in (shape[0], shape[2]) if "uint8" in dtype else "float" in dtype and shape[0] == 3


def _is_usual_batch(branch: Branch, first: Any) -> bool:
    """Whether this is `(x, y)`, or `[x, y]` as the default collate function makes it."""
    if issubclass(branch.type, tuple):
        return True
    if libraries.of(first):
        return not _is_one_sample(first, like_a_record=True, few=True)
    if isinstance(first, Branch):  # One of several loaders, where the others have run out.
        return len(_present(branch)) == 1 < len(branch.children) and _could_be_collated(first)
    return is_array(first) and not _are_images(branch) and not _are_rows_of_one_array(_present(branch))


def _are_rows_of_one_array(arrays: list[Any]) -> bool:
    bases = [array._base if isinstance(array, torch.Tensor) else array.base for array in arrays]
    return all(base is bases[0] for base in bases) and getattr(bases[0], "ndim", 0) == arrays[0].ndim + 1


def _is_one_sample(item: Any, like_a_record: bool, few: bool) -> bool:
    """Whether the item is one uncollated sample. Collating leaves no single number or string."""
    if not isinstance(item, Branch):
        is_graph = hasattr(type(item), "stores") and not hasattr(type(item), "num_graphs")
        return libraries.of(item) is not None and (is_graph or getattr(item, "batch_dims", 1) == 0)
    if item.is_sequence and _are_alike(item):
        # Token numbers, or a chat's messages. But `[[1, 2], [3, 4]]` as a batch or a tuple may be `[xs, ys]`.
        inner = unlinked(item.children[0]) if item.children else None
        is_message = isinstance(inner, Branch) and inner.plain and not inner.is_sequence
        return not like_a_record and ((item.plain and is_number(inner)) or is_message)
    boxes = item.children[item.keys.index("boxes")] if "boxes" in item.keys else None
    if is_array(boxes) and getattr(boxes, "ndim", 0) <= 2:
        return True
    if any(map(is_number, item.children)):
        return not (few and _could_be_collated(item))
    return any(map(is_atom, _present(item))) and not any(is_array(leaf) for _, leaf in leaves(item))


def _could_be_collated(record: Branch) -> bool:
    """Whether it has inputs and labels with equally many rows, like the batch of one of several loaders."""
    arrays = [child for child in record.children if _has_dimensions(child)]
    return len(arrays) > 1 and len(set(map(len, arrays))) == 1 and len({a.ndim for a in arrays}) > 1


_OFTEN_BROADCAST = re.compile(r"position|pos_|mask")
_NEVER_BROADCAST = re.compile(r"(.*_)?(labels?|targets?|y)")
_WAY_OUT = (
    "Give `batch_dim=` the dimension of the samples in each field (None for a field that they all share), "
    "or give `split=` an object with size(batch) and cut(batch, start, stop)."
)
Cutter = Callable[[int, int], Any]  # Takes the start and the stop of a micro-batch.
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
    def holds(self) -> _Holds:
        if not isinstance(self.dim, int):
            return _Holds.FIELDS
        return _holds(self.node, outermost=not self.path)

    def children(self) -> list[_Field]:
        node = self.node
        members = zip(node.keys, map(_cuttable, node.children), self._dims(), strict=True)
        return [_Field(child, dim, (*self.path, key)) for key, child, dim in members]

    def _dims(self) -> list[Any]:
        """Each child's entry in `batch_dim`. Those that a mapping leaves out use 0."""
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


def lay_out(tree: Any, batch_dim: Any) -> tuple[int, Cutter]:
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
    elif (holds := field.holds) is _Holds.SAMPLES:
        yield _Count(len(field.node.children), field)
    elif holds is _Holds.EITHER:
        unclear_lists.append(field)
    else:
        for child in field.children():
            yield from _counts(child, unclear_lists)


def _lay_out_lists(root: _Field, unclear_lists: list[_Field]) -> tuple[int, _FieldCut]:
    """Lay out a batch of only unclear lists. Exactly one of the two possible layouts must fit."""
    # Images are read as samples once another list is, so they must not be the ones to decide.
    first = min(unclear_lists, key=lambda field: _are_images(field.node))
    beside_images = len(unclear_lists) > 1 and any(_are_images(field.node) for field in unclear_lists)
    length = len(first.node.children)
    inner: list[_Count] = []
    for child in first.children():
        with contextlib.suppress(CannotSplit):
            inner += list(_counts(child, []))
    plans = {}
    for count in [_Count(length, first), *inner[:1]]:
        if cut := _if_it_fits(_plan, root, count):
            plans[count.rows] = cut
    if _are_image_batches(first.node) and inner and inner[0].rows in plans:
        return inner[0].rows, plans[inner[0].rows]
    # A few items that differ in length are ragged samples, or the batches of several loaders.
    if len(plans) != 1 or (length in plans and length <= _FEW and not beside_images):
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
    if holds is _Holds.EITHER:
        return _plan_either(field, count)
    if holds is _Holds.SAMPLES:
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
    if count.rows == 1 or (count.field is not field and _are_images(node)):
        return _plan_samples(node)
    is_record = issubclass(node.type, tuple) and count.rows <= _FEW  # Such as a state, (None, None).
    if _if_it_fits(_plan_fields, node, field.children(), count) and (is_record or not _is_only_values(field)):
        _refuse_ambiguous(field)
    return _plan_samples(node)


def _plan_leaf(field: _Field, count: _Count) -> _FieldCut:
    leaf, rows = field.node, _leaf_rows(field)
    if rows is None:
        if last_name(field.path) == "batch_size" and type(leaf) is int and leaf == count.rows:
            return lambda start, stop, builder: stop - start  # A micro-batch has its own.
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
    is_samples = isinstance(node, Link) and _holds(node.branch, outermost=False) is _Holds.SAMPLES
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
    """The fields of one row that all samples share, like (1, T) positions, and that are no batch of one.

    Their other lengths must occur in a field beside them. They must also be named like positions or a mask,
    or stand beside two fields that agree. Labels never count.
    """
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
