"""This module cuts the arguments of an encoder's call into chunks of rows, and joins the chunks' outputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, MutableMapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oomguard.batches.tree import Path, build, field_name, is_atom, leaves, tree_of
from oomguard.tensors import PLAIN_TENSORS, is_dense, nodes_below

_MUCH_LARGER = 4  # An output field this many times the smallest is left out, until the step uses it.


class NotChunkable(Exception):
    """The message says why a module cannot run in chunks, as the end of a sentence."""


class ChunkOutput(NamedTuple):
    """This is what a module has returned for one chunk."""

    rows: int
    tree: Any
    by_row: dict[Path, Tensor]
    others: dict[Path, Any]  # Plain values, and the originals of the arguments that it has passed through.
    filled: int | None  # The position of the argument that it has added entries to and returned.

    def layout(self) -> Hashable:
        """This is the same for outputs that can be joined."""
        shapes = tuple((path, tensor.shape[1:], tensor.dtype) for path, tensor in self.by_row.items())
        others = tuple((path, repr(one) if is_atom(one) else id(one)) for path, one in self.others.items())
        return shapes, others, self.filled


class Arguments:
    """These are the arguments of one call. The first tensor gives the `rows`, and all that long are cut.

    `rows` is 0 if they cannot be cut.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._tree = tree_of((args, kwargs))
        self._leaves = dict(leaves(self._tree, with_plain=True))
        values = self._leaves.values()
        self.tensors = list({id(one): one for one in values if isinstance(one, Tensor)}.values())
        can_be_cut = all(_is_plain(one) or is_atom(one) for one in values)
        self.rows = next((len(one) for one in self.tensors if one.ndim), 0) if can_be_cut else 0
        # A list with an entry for each sample would have to be cut too, and cannot be told from any other.
        if any(isinstance(one, list) and len(one) == self.rows for one in (*args, *kwargs.values())):
            self.rows = 0

    def kind(self) -> Hashable:
        """Calls of the same kind need only one check."""
        return tuple((path, setting(one), self.has_rows(one)) for path, one in self._leaves.items())

    def has_rows(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape[:1] == (self.rows,)

    def cut(self, sizes: Sequence[int]) -> list[Sequence[Tensor]]:
        """Return what takes the place of `tensors` in each chunk."""
        parts = [one.split(list(sizes)) if self.has_rows(one) else [one] * len(sizes) for one in self.tensors]
        return list(zip(*parts, strict=True))

    def call(self, forward: Callable[..., Any], tensors: Sequence[Tensor]) -> ChunkOutput:
        """Call `forward` with these tensors in place of the arguments' own, and in new containers.

        Raises `NotChunkable` if the output is not made of rows, or the call changes its arguments.
        """
        pairs = list(zip(self.tensors, tensors, strict=True))
        replaced, originals = {id(old): new for old, new in pairs}, {id(new): old for old, new in pairs}
        rows = next(len(new) for old, new in pairs if self.has_rows(old))
        args, kwargs = given = build(self._tree, lambda leaf: replaced.get(id(leaf), leaf))
        before = _identities(given)
        torch.clear_autocast_cache()  # Through a shared cast, the chunks' gradients would add up in 16 bits.
        try:
            returned = forward(*args, **kwargs)
        finally:
            torch.clear_autocast_cache()
        is_mapping, after = isinstance(returned, MutableMapping), _identities(given)
        filled = next((index for index, one in enumerate(args) if one is returned and is_mapping), None)
        changed = (path for path, _ in after.items() - before.items())
        if before.keys() - after.keys() or any(path[:2] != (0, filled) for path in changed):
            raise NotChunkable("it changes its arguments")
        output = ChunkOutput(rows, tree_of(returned), {}, {}, filled)
        for path, leaf in leaves(output.tree, with_plain=True):
            if id(leaf) in originals or is_atom(leaf):
                output.others[path] = originals.get(id(leaf), leaf)
            elif _is_plain(leaf) and leaf.shape[:1] == (rows,):
                output.by_row[path] = leaf
            else:
                raise NotChunkable(
                    f"its {field_name(path, root='output')} does not have a row for each sample"
                )
        return output


def setting(value: Any) -> object:
    """Return what of a value may switch between two ways to compute: a flag, a name, 0 or 1, or its type."""
    is_switch = isinstance(value, str) or (isinstance(value, int | float) and value in (0, 1))
    return value if is_switch else type(value)


def _identities(value: Any) -> dict[Path, Hashable]:
    found = leaves(tree_of(value), with_plain=True)
    return {path: repr(leaf) if isinstance(leaf, str | int | float) else id(leaf) for path, leaf in found}


def _is_plain(value: Any) -> bool:
    """A subclass's attributes, such as a MONAI image's, would not survive being cut and joined."""
    return type(value) in PLAIN_TENSORS and is_dense(value)


class JoinedOutput:
    """This collects the chunks' outputs. A large field, such as all hidden states, is kept if `needed`."""

    def __init__(self, first: ChunkOutput, needed: Collection[Path]) -> None:
        self._first = first
        sizes = {path: one.numel() for path, one in first.by_row.items() if one.is_floating_point()}
        large = {path for path, size in sizes.items() if size >= _MUCH_LARGER * max(min(sizes.values()), 1)}
        self.parts: dict[Path, list[Tensor]] = {p: [] for p in first.by_row if p in needed or p not in large}
        self.add(first)

    def add(self, output: ChunkOutput) -> None:
        if output.layout() != self._first.layout():
            raise NotChunkable("its outputs differ in shape or kind from chunk to chunk")
        for path, parts in self.parts.items():
            tensor = output.by_row[path]
            # A view, such as the first token's hidden state, would keep all the others alive.
            parts.append(tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor)

    def build(self, left_out: Callable[[Path, Tensor], Tensor], report: Callable[[bool], None]) -> Any:
        """Return the whole output. `left_out` stands in for a large field, and `report` is for `_Derived`."""
        first, joined = self._first, dict[int, Any]()  # By the id of each leaf of the first chunk.
        kept = {id(first.by_row[path]): first.by_row[path] for path in self.parts}
        while self.parts:
            path, parts = self.parts.popitem()
            if id(first.by_row[path]) not in joined:
                joined[id(first.by_row[path])] = _concatenated(parts)
        sources = {key: _sources_of(one, kept.values()) for key, one in kept.items()}
        for key in sorted(filter(sources.get, sources), key=lambda key: len(sources[key])):
            joined[key] = _Derived.apply(report, joined[key], *(joined[id(one)] for one in sources[key]))  # type: ignore[no-untyped-call]
        for path, leaf in leaves(first.tree):
            if path in first.others:
                joined[id(leaf)] = first.others[path]
            elif id(leaf) not in joined:
                joined[id(leaf)] = left_out(path, leaf)
        return build(first.tree, lambda leaf: joined[id(leaf)])


def _concatenated(parts: list[Tensor]) -> Tensor:
    """Keep the dimensions in the same order in memory, which the step's `view` may rely on."""
    first = parts[0]
    if first.is_contiguous():
        return torch.cat(parts)
    order = sorted(range(first.ndim), key=lambda dim: (dim > 0 or len(first) > 1, -first.stride()[dim]))
    joined = torch.cat([part.permute(order) for part in parts], order.index(0))
    return joined.permute([order.index(dim) for dim in range(first.ndim)])


def _sources_of(output: Tensor, outputs: Collection[Tensor]) -> list[Tensor]:
    """Return those of `outputs` that this one is computed from. Older nodes than theirs are not searched."""
    nodes: list[Any] = [one.grad_fn for one in outputs if one.grad_fn is not None]
    oldest = min((node._sequence_nr() for node in nodes), default=0)
    seen: set[Any] = set()
    waiting: list[Any] = [] if output.grad_fn is None else [output.grad_fn]
    while waiting:
        if (node := waiting.pop())._sequence_nr() > oldest:
            found = {source for source, _ in node.next_functions if source is not None} - seen
            seen |= found
            waiting += found
    return [one for one in outputs if one.grad_fn in seen]


class _Derived(torch.autograd.Function):
    """This marks an output that was computed from other outputs, which is no longer so once they are joined.

    The values and the parameters' gradients stay right, but a hook, a write or `autograd.grad` on a source
    would miss this output. So the backward pass reports whether a source was touched.
    """

    @staticmethod
    def forward(ctx: Any, report: Callable[[bool], None], output: Tensor, *sources: Tensor) -> Tensor:
        ctx.report, ctx.sources = report, [(one, one._version) for one in sources]
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.report(
            any(one._backward_hooks or one.retains_grad or one._version != then for one, then in ctx.sources)
        )
        return None, gradient, *[None] * len(ctx.sources)


def sum_in_float32(outputs: Iterable[Tensor], parameters: Iterable[Tensor], hooks: ExitStack) -> None:
    """Add up the chunks' gradients of half-precision parameters in float32, as one kernel on all rows does.

    Each gradient is taken off its way to autograd, which would add them in 16 bits.
    """
    halves = (one for one in parameters if one.element_size() <= 2 and type(one) in PLAIN_TENSORS)
    sums = {id(one): _GradientSum() for one in halves if one.requires_grad}
    for node in nodes_below([one.grad_fn for one in outputs] if sums else []):
        if own := sums.get(id(getattr(node, "variable", None))):
            hooks.enter_context(node.variable.register_hook(own.deliver))
        targets = [sums.get(id(getattr(child, "variable", None))) for child, _ in node.next_functions]
        if any(targets):
            hooks.enter_context(node.register_hook(partial(_divert, targets)))


class _GradientSum:
    _total: Tensor | None = None

    def take(self, gradient: Tensor | None) -> Tensor | None:
        """Return what autograd gets in its place: zeros once, so that it calls `deliver`."""
        if gradient is None or gradient.is_sparse or gradient.requires_grad:
            return gradient
        if self._total is not None:
            self._total.add_(gradient)
            return None
        self._total = gradient.float()
        return gradient.new_zeros(()).expand_as(gradient)

    def deliver(self, from_elsewhere: Tensor) -> Tensor | None:
        total, self._total = self._total, None
        return None if total is None else total.add_(from_elsewhere).to(from_elsewhere.dtype)


def _divert(
    targets: Sequence[_GradientSum | None], gradients: Sequence[Tensor | None], _: object
) -> tuple[Tensor | None, ...]:
    return tuple(one if own is None else own.take(one) for own, one in zip(targets, gradients, strict=True))
