"""Handle the batch types that are cut in their own way: PackedSequence, TensorDict and PyG's graphs."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.nn.utils import rnn

from oomguard.objects import is_array, is_instance


class Library(Protocol):
    """The interface to one library's batch type. `rows`, `cut` and `join` may raise `Unsplittable`."""

    def rows(self, value: Any, dim: int) -> int: ...
    def cut(self, value: Any, dim: int, start: int, stop: int) -> Any: ...
    def join(self, parts: Sequence[Any], dim: int) -> Any: ...
    def arrays(self, value: Any) -> Iterator[tuple[tuple[Any, ...], Any]]: ...
    def apply(self, value: Any, convert: Callable[[Any], Any]) -> Any: ...
    def shallow_copy(self, value: Any) -> Any: ...
    def refill(self, value: Any, contents: Any) -> None: ...


class Unsplittable(Exception):
    """A value cannot be cut or joined. The caller puts the field's name in front of the message."""


class _PackedSequences:
    """Handles a `PackedSequence` by unpacking it and packing it again."""

    def rows(self, value: Any, dim: int) -> int:
        return int(value.batch_sizes[0])  # Always on the host.

    def cut(self, value: Any, dim: int, start: int, stop: int) -> Any:
        sequences = rnn.unpack_sequence(value)[start:stop]
        return rnn.pack_sequence(sequences, enforce_sorted=value.sorted_indices is None)

    def join(self, parts: Sequence[Any], dim: int) -> Any:
        sequences = [sequence for part in parts for sequence in rnn.unpack_sequence(part)]
        lengths = [len(sequence) for sequence in sequences]
        in_order = parts[0].sorted_indices is None and lengths == sorted(lengths, reverse=True)
        return rnn.pack_sequence(sequences, enforce_sorted=in_order)

    def arrays(self, value: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
        yield (), value.data

    def apply(self, value: Any, convert: Callable[[Any], Any]) -> Any:
        return value._replace(data=convert(value.data))

    def shallow_copy(self, value: Any) -> Any:
        return value

    def refill(self, value: Any, contents: Any) -> None:
        """It is a tuple, and cannot have changed."""


class _TensorDict:
    """Handles a `TensorDict` or a tensor class along its `batch_size`."""

    def rows(self, value: Any, dim: int) -> int:
        if not value.batch_dims:
            raise Unsplittable("is a TensorDict with an empty `batch_size`, which should be set")
        if value.batch_dims > 1 and not -value.batch_dims <= dim < value.batch_dims:
            raise Unsplittable(f"has batch_size {list(value.batch_size)}, with no dimension {dim}")
        return int(value.batch_size[dim % value.batch_dims])

    def cut(self, value: Any, dim: int, start: int, stop: int) -> Any:
        part = value[(slice(None),) * (dim % value.batch_dims) + (slice(start, stop),)]
        return self.shallow_copy(part)  # A slice over everything may be the object itself.

    def join(self, parts: Sequence[Any], dim: int) -> Any:
        self.rows(parts[0], dim)
        return torch.cat(list(parts), dim % parts[0].batch_dims)

    def arrays(self, value: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
        # Reading a lazy stack's fields would stack them: a copy, or an error if they are ragged.
        is_lazy = is_instance(value, "tensordict", "LazyStackedTensorDict")
        for key, item in enumerate(value.tensordicts) if is_lazy else value.items():
            if is_array(item):
                yield (key,), item
            elif of(item) is self:
                yield from (((key, *inner), array) for inner, array in self.arrays(item))

    def apply(self, value: Any, convert: Callable[[Any], Any]) -> Any:
        return value.apply(convert, filter_empty=False)

    def shallow_copy(self, value: Any) -> Any:
        return value.clone(recurse=False)

    def refill(self, value: Any, contents: Any) -> None:
        if not value.is_locked:
            value.clear()
            value.update(contents)


class _Graphs:
    """Handles a PyTorch Geometric `Batch` by collating its graphs again."""

    def rows(self, value: Any, dim: int) -> int:
        if not is_instance(value, "torch_geometric.data", "Batch") or not hasattr(value, "_slice_dict"):
            raise Unsplittable("is one graph, not a `Batch` made from a list of graphs")
        return int(value.num_graphs)

    def cut(self, value: Any, dim: int, start: int, stop: int) -> Any:
        self._check_collation(value)
        graphs = value.index_select(slice(start, stop))
        for graph in graphs:
            self._check_edges(graph)
        return self._collate(graphs, value)

    def join(self, parts: Sequence[Any], dim: int) -> Any:
        for part in parts:
            self.rows(part, dim)
            self._check_collation(part)
        return self._collate([graph for part in parts for graph in part.to_data_list()], parts[0])

    def arrays(self, value: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
        for store in value.stores:
            prefix = () if store._key is None else (store._key,)
            yield from (((*prefix, key), item) for key, item in store.items() if is_array(item))

    def apply(self, value: Any, convert: Callable[[Any], Any]) -> Any:
        return copy.copy(value).apply(lambda item: convert(item) if is_array(item) else item)

    def shallow_copy(self, value: Any) -> Any:
        return copy.copy(value)

    def refill(self, value: Any, contents: Any) -> None:
        value.__setstate__(vars(contents))

    def _collate(self, graphs: list[Any], like: Any) -> Any:
        keys = set(like.keys())
        followed = [key for key in keys if {f"{key}_batch", f"{key}_ptr"} <= keys]
        return sys.modules["torch_geometric.data"].Batch.from_data_list(graphs, follow_batch=followed)

    def _check_collation(self, value: Any) -> None:
        """PyG cuts at the offsets from collation, and silently drops or garbles fields changed since.

        Such a batch is refused. The way out is to transform the graphs before collating them.
        """
        for store in value.stores:
            offsets = value._slice_dict if store._key is None else value._slice_dict.get(store._key, {})
            derived = {"batch", "ptr", *(f"{key}_{end}" for key in offsets for end in ("batch", "ptr"))}
            for key, item in store.items():
                if key not in offsets and key not in derived and key != "num_nodes":
                    raise Unsplittable(f"got its {key!r} after the graphs were collated")
                if isinstance(item, torch.Tensor) and isinstance(offsets.get(key), torch.Tensor):
                    dim = value.__cat_dim__(key, item, store)
                    if not isinstance(dim, tuple) and item.size(dim or 0) != offsets[key][-1]:
                        raise Unsplittable(f"had its {key!r} resized after the graphs were collated")

    def _check_edges(self, graph: Any) -> None:
        """Edges that were reordered after collation land in the wrong graph, some at negative indices."""
        for store in graph.edge_stores:
            edges = store.get("edge_index")
            if isinstance(edges, torch.Tensor) and edges.numel():
                counts = [count or torch.inf for count in store.size()]
                if edges.min() < 0 or edges[0].max() >= counts[0] or edges[1].max() >= counts[1]:
                    raise Unsplittable("has an 'edge_index' that was changed after the graphs were collated")


_PACKED, _TENSORDICT, _GRAPHS = _PackedSequences(), _TensorDict(), _Graphs()


def of(value: object) -> Library | None:
    if isinstance(value, torch.Tensor) or type(value) in (tuple, list, dict):
        return None
    if isinstance(value, rnn.PackedSequence):
        return _PACKED
    if is_instance(value, "tensordict", "TensorDictBase") or getattr(type(value), "_is_tensorclass", False):
        return _TENSORDICT
    return _GRAPHS if is_instance(value, "torch_geometric.data.data", "BaseData") else None
