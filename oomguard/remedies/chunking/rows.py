"""Cuts the arguments of a module's call into chunks of rows, and joins the outputs of those chunks."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable, MutableMapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oomguard.batches.leaves import Path, field_name, is_atom
from oomguard.batches.tree import build, leaves, tree_of
from oomguard.errors import Restart
from oomguard.introspection.placeholder import Placeholder
from oomguard.introspection.tensors import PLAIN_TENSORS, is_dense
from oomguard.remedies.chunking.links import Link, sources_of

_MUCH_LARGER = 4  # An output field this many times the smallest is left out, until the step uses it.
USES_WHAT_WAS_LEFT_OUT = "it uses an output of an encoder that had been left out"


class NotChunkable(Exception):
    """The message says why, as the end of a sentence about the module."""


class Piece(NamedTuple):
    """The arguments for some of the rows, in containers of their own."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rows: int
    originals: dict[int, Tensor]  # By the id of each tensor in the arguments: the tensor that it came from.


class Result(NamedTuple):
    """What a module has returned for one piece."""

    rows: int
    tree: Any
    by_row: dict[Path, Tensor]
    others: dict[Path, Any]  # Plain values, and the originals of the arguments that it has passed through.
    filled: int | None  # The position of the argument that it has added entries to and returned.

    def layout(self) -> Hashable:
        """This is the same for results that can be joined."""
        shapes = tuple((path, tensor.shape[1:], tensor.dtype) for path, tensor in self.by_row.items())
        others = tuple(
            (path, id(one) if isinstance(one, Tensor) else repr(one)) for path, one in self.others.items()
        )
        return shapes, others, self.filled


class Arguments:
    """The arguments of one call. The first tensor gives the number of rows, and all that long are cut."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._tree = args, tree_of((args, kwargs))
        self._leaves = dict(leaves(self._tree, with_plain=True))
        self.tensors = list(
            {id(one): one for one in self._leaves.values() if isinstance(one, Tensor)}.values()
        )
        can_be_cut = all(_is_plain(one) or is_atom(one) for one in self._leaves.values())
        self.rows = next((len(one) for one in self.tensors if one.ndim), 0) if can_be_cut else 0
        # A list with an entry for each sample would have to be cut too, and cannot be told from any other.
        if any(isinstance(one, list) and len(one) == self.rows for one in (*args, *kwargs.values())):
            self.rows = 0

    def kind(self) -> Hashable:
        """Calls of the same kind need only one check."""
        return tuple((path, setting(one), self.has_rows(one)) for path, one in self._leaves.items())

    def has_rows(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape[:1] == (self.rows,)

    def piece(self, rows: int, tensors: Sequence[Tensor]) -> Piece:
        """The arguments with `tensors` in place of their own."""
        replaced = dict(zip(map(id, self.tensors), tensors, strict=True))
        args, kwargs = build(self._tree, lambda leaf: replaced.get(id(leaf), leaf))
        return Piece(args, kwargs, rows, dict(zip(map(id, tensors), self.tensors, strict=True)))

    def pieces(self, sizes: Sequence[int]) -> list[Piece]:
        columns = [
            one.split(list(sizes)) if self.has_rows(one) else [one] * len(sizes) for one in self.tensors
        ]
        return [self.piece(rows, tensors) for rows, *tensors in zip(sizes, *columns, strict=True)]

    def deliver(self, joined: Any, filled: int | None) -> Any:
        """A module that fills a dict and returns it, as sentence-transformers' do, fills the caller's."""
        if filled is None:
            return joined
        self._args[filled].update(joined)
        return self._args[filled]


def setting(value: Any) -> object:
    """What of a value may switch between two ways to compute: a flag, a name, a 0 or a 1, or its type."""
    is_switch = isinstance(value, str) or (isinstance(value, int | float) and value in (0, 1))
    return value if is_switch else type(value)


def call_on(piece: Piece, forward: Callable[..., Any]) -> Result:
    """Raises `NotChunkable` if the output is not made of rows, or the arguments have been changed."""
    before = _identities(piece)
    torch.clear_autocast_cache()  # Through a shared cast, the chunks' gradients would add up in 16 bits.
    try:
        output = forward(*piece.args, **piece.kwargs)
    finally:
        torch.clear_autocast_cache()
    is_filled = isinstance(output, MutableMapping)
    filled = next((index for index, one in enumerate(piece.args) if one is output and is_filled), None)
    after = _identities(piece)
    if before.keys() - after.keys() or any(
        path[:2] != (0, filled) for path, _ in after.items() - before.items()
    ):
        raise NotChunkable("it changes its arguments")
    result = Result(piece.rows, tree_of(output), {}, {}, filled)
    for path, leaf in leaves(result.tree, with_plain=True):
        if id(leaf) in piece.originals or is_atom(leaf):
            result.others[path] = piece.originals.get(id(leaf), leaf)
        elif _is_plain(leaf) and leaf.shape[:1] == (piece.rows,):
            result.by_row[path] = leaf
        else:
            raise NotChunkable(f"its {field_name(path, root='output')} does not have a row for each sample")
    return result


def _identities(piece: Piece) -> dict[Path, Hashable]:
    found = leaves(tree_of((piece.args, piece.kwargs)), with_plain=True)
    return {path: repr(leaf) if isinstance(leaf, str | int | float) else id(leaf) for path, leaf in found}


def _is_plain(value: Any) -> bool:
    """A subclass's attributes, such as a MONAI image's, would not survive being cut and joined."""
    return type(value) in PLAIN_TENSORS and is_dense(value)


class Unused(Placeholder):
    """Stands in for a large output, such as every token's hidden state, that the step seems not to use."""

    on_needed: Callable[[], None]

    def on_use(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.on_needed()
        raise Restart(USES_WHAT_WAS_LEFT_OUT)


class JoinedOutput:
    """Collects the results of the chunks. Of large fields it keeps only those in `needed`."""

    def __init__(self, first: Result, needed: Collection[Path]) -> None:
        self._first, self._rows = first, 0
        sizes = {path: one.numel() for path, one in first.by_row.items() if one.is_floating_point()}
        large = {path for path, size in sizes.items() if size >= _MUCH_LARGER * max(min(sizes.values()), 1)}
        self._parts: dict[Path, list[Tensor]] = {p: [] for p in first.by_row if p in needed or p not in large}
        self.unused: list[tuple[Path, weakref.ref[Unused]]] = []
        self.add(first)

    def add(self, result: Result) -> None:
        if result.layout() != self._first.layout():
            raise NotChunkable("its outputs differ in shape or kind from chunk to chunk")
        self._rows += result.rows
        for path, parts in self._parts.items():
            tensor = result.by_row[path]
            # A view, such as the first token's hidden state, would keep all the others alive.
            parts.append(tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor)

    def parts(self) -> list[Tensor]:
        return [part for parts in self._parts.values() for part in parts]

    def build(self, on_needed: Callable[[Path], None], report: Callable[[bool], None]) -> Any:
        """`report` is for each `Link`."""
        first, joined = self._first, dict[int, Any]()
        kept = {id(first.by_row[path]): first.by_row[path] for path in self._parts}.values()
        for path in list(self._parts):
            parts = self._parts.pop(path)
            if id(first.by_row[path]) not in joined:
                joined[id(first.by_row[path])] = _joined(parts)
        sources = {id(one): sources_of(one, kept) for one in kept}
        for key in sorted(filter(sources.get, sources), key=lambda key: len(sources[key])):
            joined[key] = Link.apply(report, joined[key], *(joined[id(one)] for one in sources[key]))  # type: ignore[no-untyped-call]
        for path, leaf in leaves(first.tree):
            if path in first.others:
                joined[id(leaf)] = first.others[path]
            elif id(leaf) not in joined:
                unused = joined[id(leaf)] = Unused.shaped(
                    (self._rows, *leaf.shape[1:]), leaf.dtype, leaf.device
                )
                unused.on_needed = partial(on_needed, path)
                with torch._C.DisableTorchFunctionSubclass():
                    unused.requires_grad_(leaf.requires_grad)
                self.unused.append((path, weakref.ref(unused)))
        return build(first.tree, lambda leaf: joined[id(leaf)])


def _joined(parts: list[Tensor]) -> Tensor:
    """With the dimensions in the same order in memory, which the step's `view` may rely on."""
    first = parts[0]
    if first.is_contiguous():
        return torch.cat(parts)
    order = sorted(range(first.ndim), key=lambda dim: (dim > 0 or len(first) > 1, -first.stride()[dim]))
    joined = torch.cat([part.permute(order) for part in parts], order.index(0))
    return joined.permute([order.index(dim) for dim in range(first.ndim)])
