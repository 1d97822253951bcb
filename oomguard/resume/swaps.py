"""A loop may evaluate other weights than it trains, such as their moving average. A stop must not save those.

The guard sees no swap, and cannot afford to copy the weights after each step. But whoever swaps them keeps
the trained ones, in order to go on. So a stop looks for that copy, and knows it by a mark's few values.
A change that is meant to last may leave such a copy too, and looks just the same. So the stop stores both.
"""

from __future__ import annotations

import gc
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oomguard.diagnostics.recognise import is_oom
from oomguard.host_copies import has_same_values
from oomguard.resume.buffers import Copies
from oomguard.resume.weights import WeightsMark, Writes, sampled_values
from oomguard.tensors import is_plain, parameters_of

Listing = dict[Any, Tensor]  # By name or by index.
Pairs = list[tuple[Tensor, Tensor]]  # Each of the model's tensors, and the user's copy of it.
Span = tuple[WeightsMark, WeightsMark]

OTHER_WEIGHTS_KEY = "other_weights"
_NOT_FOUND = (
    "The weights had been overwritten since training left them, and no copy of the trained ones was found. "
    "If others were swapped in for the evaluation, such as their average, the checkpoint has those."
)
_MAY_BE_LASTING = (
    "The weights had been overwritten since the optimizer's step, so the checkpoint has the run's own copy "
    "of the earlier ones. That is right if the change was only for the evaluation. If it was meant to last, "
    f"load the checkpoint's `{OTHER_WEIGHTS_KEY}` over them."
)
_FROZEN = (
    "Frozen weights had been changed since training left them. If that was only for the evaluation, as when "
    "adapters are merged, undo it after loading the checkpoint."
)


class Undone(NamedTuple):
    """This is what became of a swap."""

    is_rounded: bool = False  # It was computed, as a schedule-free optimizer's is, and so was its undoing.
    is_exchanged: bool = False  # The user's copy has taken the weights' place.
    doubt: str | None = None  # Why the model may not have the values with which training would go on.
    other_weights: Mapping[str, Tensor] = {}  # By name, the values that it had, if they may be those.
    has_other_frozen: bool = False  # Unusual writes to frozen weights are still in place.

    @property
    def doubts(self) -> str:
        return " ".join(filter(None, (self.doubt, _FROZEN if self.has_other_frozen else None)))


class History(NamedTuple):
    """These marks show what is usual in this run. They are compared only at a stop, since that waits."""

    in_a_batch: Span | None = None  # It may update a momentum encoder.
    after_a_step: Span | None = None  # Until training went on, so with any clamp.


class TrainedWeights:
    """These are the weights as training has left them, at the last moment before a swap may come.

    Args:
        buffers: Copies of at least a few of the buffers at that moment.
    """

    def __init__(self, mark: WeightsMark, buffers: Copies | None, history: History) -> None:
        self.mark, self._buffers, self._history = mark, buffers, history

    def put_back(
        self, model: nn.Module, optimizers: Sequence[Optimizer], undo: ExitStack, may_exchange: bool
    ) -> Undone:
        """Give them to the model until `undo` closes, since the user's own code may yet swap back.

        Their copy gets the model's values, since it may be the average's own place, which is saved too.
        """
        if self.mark.are_replaced(model):
            return Undone(doubt=_NOT_FOUND)
        has_unmerged = _unmerge_adapters(model, undo)
        undone = self._put_back_trained(model, optimizers, undo, may_exchange)
        return undone._replace(
            is_rounded=undone.is_rounded or has_unmerged,
            has_other_frozen=self._has_other_frozen(model, optimizers),
        )

    def _has_other_frozen(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> bool:
        # loralib merges through `.data`, into layers that are seldom sampled.
        if any(getattr(layer, "merged", False) is True for layer in model.modules()):
            return True
        writes = self.mark.writes_until(self.mark.again())
        usual = _writes_in(self._history.in_a_batch)
        frozen = self._unusual(writes).difference(
            _trained_ids(model, optimizers), usual.counts, usual.changed
        )
        sampled = frozen.intersection(map(id, self.mark.sampled))
        return bool(sampled & writes.changed if sampled else frozen)  # Loading a state dict writes to all.

    def _put_back_trained(
        self, model: nn.Module, optimizers: Sequence[Optimizer], undo: ExitStack, may_exchange: bool
    ) -> Undone:
        if _enter_training_mode(optimizers, undo):
            return Undone(is_rounded=True)
        writes = self.mark.writes_until(self.mark.again())
        if not (overwritten := self._overwritten(model, optimizers, writes)):
            return Undone()
        if not (pairs := self._best_of(_copies_of(model, optimizers, overwritten) if may_exchange else [])):
            return Undone(doubt=_NOT_FOUND)
        if self._has_other_buffers(pairs):
            pairs = [pair for pair in pairs if isinstance(pair[0], nn.Parameter)]
        for pair in pairs:
            _exchange(*pair)
            undo.callback(_exchange, *pair)
        return Undone(is_exchanged=True, doubt=_MAY_BE_LASTING, other_weights=_by_name(model, pairs))

    def _unusual(self, writes: Writes) -> set[int]:
        """Return the ids of the parameters that have had other writes than those after an earlier step."""
        usual = _writes_in(self._history.after_a_step)
        counted = {key for key, count in writes.counts.items() if count != usual.counts.get(key)}
        uncounted = writes.changed - writes.counts.keys() - usual.changed
        return counted | uncounted | (writes.rewritten - usual.rewritten)

    def _overwritten(self, model: nn.Module, optimizers: Sequence[Optimizer], writes: Writes) -> set[int]:
        """Return the ids of the trained parameters for which others may have been swapped in.

        Usual writes to all of them, as by a hand-written weight decay, could hide a swap.
        """
        trained, unusual = _trained_ids(model, optimizers), self._unusual(writes)
        sampled = trained.intersection(map(id, self.mark.sampled))
        if sampled & unusual and not sampled & writes.changed:
            return set()  # They have been swapped back.
        return trained & (unusual | sampled if sampled <= writes.rewritten else unusual)

    def _best_of(self, copies: Sequence[Pairs]) -> Pairs:
        """Return the longest of those that have the marked values, if any has."""
        marked = dict(zip(map(id, self.mark.sampled), self.mark.values(), strict=True))
        best = max(copies, key=lambda pairs: (_evidence(pairs, marked), len(pairs)), default=[])
        return best if _evidence(best, marked) else []

    def _has_other_buffers(self, pairs: Pairs) -> bool:
        """An averaged model may have exchanged only its parameters."""
        copies = {id(own): copy for own, copy in pairs}
        return any(
            has_same_values(buffer, then) and not has_same_values(copies.get(id(buffer), buffer), then)
            for buffer, then in (self._buffers.small() if self._buffers else ())
        )


def _writes_in(span: Span | None) -> Writes:
    return WeightsMark.writes_until(*span) if span else Writes()


def _trained_ids(model: nn.Module, optimizers: Sequence[Optimizer]) -> set[int]:
    return set(
        map(id, parameters_of(*optimizers) or [one for one in model.parameters() if one.requires_grad])
    )


def _enter_training_mode(optimizers: Sequence[Any], undo: ExitStack) -> bool:
    """Return whether a schedule-free optimizer had left it."""
    evaluating = [
        one
        for one in optimizers
        if hasattr(one, "train") and hasattr(one, "eval")
        if any(table.get("train_mode") is False for table in (vars(one), *one.param_groups))
    ]
    for optimizer in evaluating:
        optimizer.train()
        undo.callback(optimizer.eval)
    return bool(evaluating)


def _unmerge_adapters(model: nn.Module, undo: ExitStack) -> bool:
    """Return whether PEFT had merged any. Saved like that, each would count twice."""
    merged: list[Any] = [layer for layer in model.modules() if vars(layer).get("merged_adapters")]
    for layer in merged:
        names = list(layer.merged_adapters)
        try:
            layer.unmerge()
        except RuntimeError as error:
            layer.merged_adapters[:] = names  # It is still merged, which the stop will say.
            if is_oom(error):
                return False
            raise
        undo.callback(layer.merge, adapter_names=names)
    return bool(merged)


def _exchange(own: Tensor, copy: Tensor) -> None:
    """This needs no memory, and moves no version."""
    with torch.inference_mode(own.is_inference() or copy.is_inference()):
        own.data, copy.data = copy.data, own.data


def _copies_of(model: nn.Module, optimizers: Sequence[Optimizer], needed: set[int]) -> list[Pairs]:
    """Find each list, dict or module that is shaped like a part of the model with these tensors' ids."""
    groups = [dict(enumerate(one)) for one in (parameters_of(*optimizers), *map(parameters_of, optimizers))]
    parts = [*chain.from_iterable(map(_listings_of, model.modules())), *groups]
    parts = [part for part in parts if needed.issubset(map(id, part.values()))]
    found = (_paired(part, copy) for copy in _live_listings(set(map(len, parts))) for part in parts)
    return [pairs for pairs in found if not all(_is_alias(*pair) for pair in pairs)]


def _is_alias(own: Tensor, copy: Tensor) -> bool:
    """A live `state_dict` has other tensors, but the same memory."""
    return own is copy or (is_plain(own) and is_plain(copy) and own.data_ptr() == copy.data_ptr())


def _by_name(model: nn.Module, pairs: Pairs) -> dict[str, Tensor]:
    copies = {id(own): copy.detach() for own, copy in pairs}
    named = chain(model.named_parameters(), model.named_buffers())
    return {name: copies[id(one)] for name, one in named if id(one) in copies}


def _evidence(pairs: Pairs, marked: dict[int, list[float]]) -> int:
    """Count the marked values that an exchange gains. A clamp may have changed some, so most are enough."""
    lost = gained = 0
    for own, copy in (pair for pair in pairs if id(pair[0]) in marked):
        for then, now, kept in zip(marked[id(own)], sampled_values(own), sampled_values(copy), strict=False):
            lost += now != then
            gained += (kept == then) - (now == then)
    return gained if 2 * gained > lost else 0


def _paired(own: Listing, copy: Listing) -> Pairs:
    """Return nothing unless they are alike. A tied weight is in one pair."""
    if len(own) != len(copy):
        return []
    copies = map(copy.__getitem__, own) if own.keys() == copy.keys() else copy.values()
    pairs = list(zip(own.values(), copies, strict=True))
    if any((a.shape, a.dtype, a.layout) != (b.shape, b.dtype, b.layout) or b.is_meta for a, b in pairs):
        return []
    return list({id(pair[0]): pair for pair in pairs}.values())


def _listings_of(module: nn.Module) -> list[Listing]:
    """Return the usual ways to list its tensors. `state_dict` itself would run hooks."""
    parameters: Listing = dict(module.named_parameters())
    state: Listing = {
        f"{path}.{name}".removeprefix("."): one
        for path, layer in module.named_modules(remove_duplicate=False)
        for name, one in chain(layer._parameters.items(), layer._buffers.items())
        if one is not None and name not in layer._non_persistent_buffers_set
    }
    trained = {name: one for name, one in parameters.items() if one.requires_grad}
    floats = {name: one for name, one in state.items() if one.is_floating_point()}
    return [parameters, trained, state, floats, parameters | dict(module.named_buffers())]


def _live_listings(lengths: Collection[int]) -> Iterator[Listing]:
    """Yield each collection of plain tensors in this process that has one of these lengths."""
    for holder in gc.get_objects():
        kind, found = type(holder), list[Listing]()
        if issubclass(kind, nn.Module):
            with suppress(Exception):  # It may be half built.
                found = _listings_of(holder)
        elif kind in (list, tuple) and len(holder) in lengths:
            found = [dict(enumerate(holder))]
        elif issubclass(kind, dict) and dict.__len__(holder) in lengths:
            found = [dict.copy(holder)]
        for listing in found:
            if len(listing) in lengths and {Tensor, nn.Parameter}.issuperset(map(type, listing.values())):
                yield listing
