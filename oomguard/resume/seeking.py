"""Moves a resumed loader to the batch at which the run stopped, and checks that it is the same batch."""

from __future__ import annotations

import copy
import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oomguard.batches.changes import Watch
from oomguard.batches.containers import Branch
from oomguard.batches.copies import arrays_in
from oomguard.batches.tree import tree_of
from oomguard.introspection.objects import PLAIN_TYPES, is_instance
from oomguard.introspection.tensors import is_dense
from oomguard.log import logger
from oomguard.resume.randomness import Generators, components_of
from oomguard.resume.record import Resumption

PROGRESS_SECONDS = 10.0

_NOT_THE_SAME = (
    "the loader did not yield the same batch {index} as before the stop, so the rest of this epoch may "
    "repeat or miss samples, or augment them differently. Its order comes from something that cannot be "
    "restored: other data, another batch size or number of workers, an unseeded generator, or random draws "
    "in persistent workers."
)
_UNCHECKED = (
    "oomguard: the loader's order could not be checked, because the batch at which the run stopped had "
    "been changed in place, or holds no tensors, numbers or strings."
)
END = object()


class Seeker:
    """A seeker reaches a bookmark by loading a loader's state, or else by reading the epoch again."""

    def __init__(self, loaders: Sequence[Any], begin: Callable[[], Iterator[Any]], is_primed: bool) -> None:
        self._loaders, self._begin, self._is_primed = loaders, begin, is_primed
        self._moved_streams: list[Any] = []

    def seek(
        self, bookmark: Mapping[str, Any], generators: Generators, resumption: Resumption
    ) -> tuple[Iterator[Any], Any]:
        """Return an iterator over the batches after the bookmark, and the bookmarked batch or `END`."""
        here, expected = bookmark["fetches"][0], bookmark["fingerprint"]
        if expected is None:
            logger.warning(_UNCHECKED)
        # Loading a state discards this iterator, and no other has drawn what it has.
        primed = self._begin() if self._is_primed and bookmark["is_first_epoch"] else None
        for start in self._starts(bookmark):
            if primed is not None and not start["states"]:
                iterator = primed
            else:
                iterator = self._open(bookmark, start, generators)
            generators.restore(start["random"])
            batch = _fast_forward(iterator, start["index"], bookmark, generators)
            if batch is not END and expected in (None, FetchedBatch(batch).fingerprint()):
                return iterator, batch
            if start["index"] > 0:
                logger.info(
                    "oomguard: the loader's own state does not lead to the same batch, as when it leaves "
                    "out a shuffle buffer or its workers' generators. Reading the epoch from its start."
                )
        if batch is END and resumption.is_from_a_stop:  # An ordinary one may start a run on other data.
            raise ValueError(
                f"The checkpoint stopped at batch {here['index']} of its epoch, and the loader ends before "
                "that. Resume with the same data and batch size."
            )
        resumption.warn_inexact(_NOT_THE_SAME.format(index=here["index"]))
        return iterator, batch

    def pass_first_opening(self) -> None:
        """It draws other numbers than later ones: a seed for persistent workers, or none if it is primed."""
        if self._is_primed or self._has_persistent_workers():
            self._begin()

    def note_moved_streams(self) -> None:
        self._moved_streams = self._streams()

    def forget_position(self) -> None:
        """A Hugging Face stream would begin every later epoch at the state that it was last given."""
        while self._moved_streams:
            self._moved_streams.pop().load_state_dict({})

    def _starts(self, bookmark: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """List the points from which the bookmark can be reached, the quickest first."""
        here = bookmark["fetches"][0]
        # Neither the way in which several loaders combine, nor a stream inside a worker, can be restored.
        reachable = len(self._loaders) == 1 and not (self._streams() and self._has_persistent_workers())
        # A loader's state may leave something out, so it is used only where the batch can be checked.
        quick = reachable and here["states"] and here["index"] > 0 and bookmark["fingerprint"]
        starts = [here, bookmark["first"]] if quick else [bookmark["first"]]
        if not (self._is_primed and bookmark["first"]["states"]):
            return starts
        as_it_is = {**bookmark["first"], "states": []}
        # A state brings new workers, which later epochs would keep in place of the primed ones.
        keeps_workers = bookmark["is_first_epoch"] and self._has_persistent_workers()
        return [as_it_is] if keeps_workers else [*starts, as_it_is]

    def _open(
        self, bookmark: Mapping[str, Any], start: Mapping[str, Any], generators: Generators
    ) -> Iterator[Any]:
        if not bookmark["is_first_epoch"]:
            self.pass_first_opening()
        for loader, state in zip(filter(is_stateful, self._loaders), start["states"], strict=False):
            loader.load_state_dict(copy.deepcopy(state))
            self.note_moved_streams()
        generators.restore(bookmark["opening"])
        return self._begin()

    def _streams(self) -> list[Any]:
        components = components_of(self._loaders)
        return [one for _, one in components if is_instance(one, "datasets", "IterableDataset")]

    def _has_persistent_workers(self) -> bool:
        return any(getattr(loader, "persistent_workers", False) for loader in self._loaders)


def is_stateful(loader: object) -> bool:
    """A Hugging Face stream that is its own loader counts, as does torchdata's `StatefulDataLoader`."""
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def states_of(loaders: Sequence[Any]) -> list[Any]:
    return [_with_new_containers(loader.state_dict()) for loader in loaders]


def _with_new_containers(state: Any) -> Any:
    """A loader may go on changing what it returned. A deep copy would allocate tensors at every batch."""
    if type(state) is dict:
        return {key: _with_new_containers(value) for key, value in state.items()}
    if type(state) is list:
        holds_containers = state and type(state[0]) in (dict, list)
        return list(map(_with_new_containers, state)) if holds_containers else state.copy()
    return state


def _fast_forward(
    iterator: Iterator[Any], start: int, bookmark: Mapping[str, Any], generators: Generators
) -> Any:
    here, turns = bookmark["fetches"][0], dict(bookmark["turns"].values())
    began = reported = time.monotonic()
    total = here["index"] - start
    for done, index in enumerate(range(start, here["index"]), 1):
        generators.restore(turns.get(index, {}))
        if next(iterator, END) is END:
            return END
        if (now := time.monotonic()) - reported >= PROGRESS_SECONDS:
            reported, left = now, (now - began) / done * (total - done)
            progress = f"{done} of {total} batches, {left:.0f} s left"
            logger.info(f"oomguard: fast-forwarding the loader: {progress}.")
    generators.restore(here["random"])
    return next(iterator, END)


class FetchedBatch:
    """This keeps a batch as the loader yielded it. Its contents are read only when a run stops."""

    def __init__(self, batch: Any) -> None:
        self.batch, self._tree = batch, tree_of(batch)
        self._watch = Watch(self._tree)

    def fingerprint(self) -> str | None:
        """Return a digest, or None if the batch was changed in place or holds nothing readable."""
        if self._watch.changed_field() is not None:
            return None
        digest, read = hashlib.sha256(), False
        for piece in _pieces(self._tree):
            digest.update(piece)
            read = True
        return digest.hexdigest() if read else None


def _pieces(node: Any) -> Iterator[bytes | bytearray]:
    if isinstance(node, Branch):
        for child in node.children:
            yield from _pieces(child)
    elif type(node) in PLAIN_TYPES:
        yield repr(node).encode()
    else:
        for _, array in arrays_in(node):
            if isinstance(array, Tensor):
                yield _tensor_bytes(array)
            elif not array.dtype.hasobject:
                yield array.tobytes()


def _tensor_bytes(tensor: Tensor) -> bytearray:
    """Copy the bytes without torch's allocator, which may have just run out."""
    if not is_dense(tensor) or tensor.is_quantized or tensor.is_meta or tensor.numel() == 0:
        return bytearray()
    contents = bytearray(tensor.numel() * tensor.element_size())
    torch.frombuffer(contents, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return contents
