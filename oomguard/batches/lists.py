"""Tells a list of fields, such as `[x, y]`, from a list of samples, such as `[image, image]`."""

from __future__ import annotations

import enum
from typing import Any

import torch

from oomguard.batches import libraries
from oomguard.batches.containers import Branch, is_cache
from oomguard.batches.leaves import is_atom, is_number
from oomguard.batches.tree import MAX_DEPTH, leaves, unlinked
from oomguard.introspection.objects import is_array
from oomguard.introspection.tensors import is_dense

# A list of up to this many similar items may well be fields: views, a triplet, several loaders' batches.
FEW = 4


class Holds(enum.Enum):
    """What the items of a list or tuple are."""

    FIELDS = enum.auto()
    SAMPLES = enum.auto()
    EITHER = enum.auto()  # Only the rest of the batch can tell.


def holds(branch: Branch, outermost: bool) -> Holds:
    if not branch.is_sequence or not branch.children:
        return Holds.FIELDS
    items = branch.children if branch.plain else present(branch)
    if not items or not are_alike(branch):
        return Holds.FIELDS
    first, is_tuple = items[0], issubclass(branch.type, tuple)
    if isinstance(first, Branch) and is_cache(first.type):
        return Holds.FIELDS
    if branch.plain and all(item is None for item in items):
        return Holds.EITHER
    if not isinstance(first, Branch) and not libraries.of(first) and not _has_dimensions(first):
        is_record = outermost and is_tuple and not (is_atom(first) or is_number(first))
        return Holds.FIELDS if is_record else Holds.SAMPLES
    few = len(branch.children) <= FEW
    if outermost and few and _is_usual_batch(branch, first):
        return Holds.FIELDS
    if _is_one_sample(first, outermost or is_tuple, few) or (not few and are_images(branch)):
        return Holds.SAMPLES
    return Holds.FIELDS if outermost and is_tuple else Holds.EITHER


def present(branch: Branch) -> list[Any]:
    return [unlinked(child) for child in branch.children if child is not None]


def are_alike(branch: Branch) -> bool:
    """Whether the items could be samples of one dataset. Any may be None."""
    if branch.plain:
        types = set(map(type, branch.children)) - {type(None)}
        return len(types) <= 1 or types <= {bool, int, float}
    first, *others = present(branch)
    return all(_alike(first, other) for other in others)


def are_images(branch: Branch) -> bool:
    items = present(branch)
    return bool(items) and all(_has_dimensions(item) and _is_image(item) for item in items)


def are_image_batches(branch: Branch) -> bool:
    items = present(branch)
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
        return len(present(branch)) == 1 < len(branch.children) and _could_be_collated(first)
    return is_array(first) and not are_images(branch) and not _are_rows_of_one_array(present(branch))


def _are_rows_of_one_array(arrays: list[Any]) -> bool:
    bases = [array._base if isinstance(array, torch.Tensor) else array.base for array in arrays]
    return all(base is bases[0] for base in bases) and getattr(bases[0], "ndim", 0) == arrays[0].ndim + 1


def _is_one_sample(item: Any, like_a_record: bool, few: bool) -> bool:
    """Whether the item is one uncollated sample. Collating leaves no single number or string."""
    if not isinstance(item, Branch):
        is_graph = hasattr(type(item), "stores") and not hasattr(type(item), "num_graphs")
        return libraries.of(item) is not None and (is_graph or getattr(item, "batch_dims", 1) == 0)
    if item.is_sequence and are_alike(item):
        # Token numbers, or a chat's messages. But `[[1, 2], [3, 4]]` as a batch or a tuple may be `[xs, ys]`.
        inner = unlinked(item.children[0]) if item.children else None
        is_message = isinstance(inner, Branch) and inner.plain and not inner.is_sequence
        return not like_a_record and ((item.plain and is_number(inner)) or is_message)
    boxes = item.children[item.keys.index("boxes")] if "boxes" in item.keys else None
    if is_array(boxes) and getattr(boxes, "ndim", 0) <= 2:
        return True
    if any(map(is_number, item.children)):
        return not (few and _could_be_collated(item))
    return any(map(is_atom, present(item))) and not any(is_array(leaf) for _, leaf in leaves(item))


def _could_be_collated(record: Branch) -> bool:
    """Whether it has inputs and labels with equally many rows, like the batch of one of several loaders."""
    arrays = [child for child in record.children if _has_dimensions(child)]
    return len(arrays) > 1 and len(set(map(len, arrays))) == 1 and len({a.ndim for a in arrays}) > 1
