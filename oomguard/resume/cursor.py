"""A cursor follows a loader through its epoch, so that a resumed run can continue at the same batch.

The order of an epoch comes from the RNG state in which the loader was opened and first read, and a batch's
contents from that in which it was fetched. Frameworks fetch ahead, so the last few states are kept.
"""

from __future__ import annotations

import copy
import hashlib
import operator
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from oomguard.batches.batch import ChangeDetector
from oomguard.batches.tree import Branch, arrays_in, tree_of
from oomguard.log import logger
from oomguard.objects import PLAIN_TYPES, is_instance
from oomguard.resume.randomness import Generators, States, components_of, is_loadable, storable
from oomguard.resume.record import Resumption
from oomguard.tensors import is_dense

# Moves a resumed loader to the batch at which the run stopped, and checks that it is the same batch.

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
        self._watch = ChangeDetector(self._tree)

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


@dataclass
class _Fetch:
    """This holds the RNG state and the loaders' states from just before one batch was fetched."""

    index: int
    random: States
    # One for each loader that has a `state_dict`.
    states: list[Any]
    batch: FetchedBatch | None = None

    def as_data(self) -> dict[str, Any]:
        states = self.states if is_loadable(self.states) else []
        return {"index": self.index, "random": storable(self.random), "states": states}


class Listener(Protocol):
    def loader_was_closed(self) -> None:
        """The loop has let go of an epoch's iterator: at its end, or by a `break` or an error."""


class Cursor:
    """A cursor sits between a framework and its loaders, and records the state before each fetch.

    Args:
        loaders: All the loaders that `begin` reads from.
        begin: Starts an epoch, and returns its iterator.
        kept: How many fetches may have begun since that of the batch in use, itself included.
        is_primed: Whether the framework has made the first epoch's iterator already.

    Attributes:
        fetched: The number of batches that this epoch has yielded.
        openings: How often the loader has been opened in this process.
    """

    def __init__(
        self,
        loaders: Sequence[Any],
        begin: Callable[[], Iterator[Any]],
        device: torch.device,
        kept: int,
        is_primed: bool = False,
    ) -> None:
        self.loaders, self._begin, self._device = loaders, begin, device
        self.generators = Generators(device, loaders)
        self.fetched = self.openings = 0
        self.listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
        self._stateful = list(filter(is_stateful, loaders))
        self._recent: deque[_Fetch] = deque(maxlen=kept)
        self._first: _Fetch | None = None
        self._opening: States = {}
        # Of several loaders, the shorter ones start over within the epoch, and shuffle anew when they do.
        self._cycles = {operator.length_hint(loader) for loader in loaders if len(loaders) > 1} - {0}
        self._restarts: dict[int, tuple[int, States]] = {}
        self._epochs = 0
        self._target: tuple[Mapping[str, Any], Resumption] | None = None
        self._between_epochs: States | None = None
        self._planned: dict[int, States] = {}
        self._iterator: Callable[[], object] = lambda: None
        self._seeker = Seeker(loaders, begin, is_primed)

    def open(self) -> Iterator[Any]:
        """Start an epoch, in place of `iter(loader)`."""
        self.generators = Generators(self._device, self.loaders)
        self._recent.clear()
        self.openings += 1
        if self._target is not None:
            return self._seek()
        self._seeker.forget_position()
        if self._between_epochs is not None:
            random, self._between_epochs = self.rng_state(), None
            self._seeker.pass_first_opening()
            self.generators.restore(random)
        self._opening, self._first, self.fetched = self.generators.capture(), None, 0
        self._epochs += 1
        return self._follow(self._begin(), [])

    def bookmark(self, index: int) -> dict[str, Any]:
        """Return the position of this epoch's batch number `index`, which is in use, as plain data."""
        fetches = [fetch for fetch in self._recent if fetch.index >= index]
        batch = fetches[0].batch if fetches else None
        return {
            "index": index,
            "is_first_epoch": self._epochs == 1,
            "opening": storable(self._opening),
            "first": self._first and self._first.as_data(),
            "turns": {length: (at, storable(random)) for length, (at, random) in self._restarts.items()},
            "fetches": [fetch.as_data() for fetch in fetches],
            "fingerprint": batch and batch.fingerprint(),
        }

    def bookmark_later(self, index: int) -> Callable[[], dict[str, Any]]:
        """Return a function that gives this `bookmark` even after the cursor has moved on. This is cheap."""
        frozen = object.__new__(Cursor)
        vars(frozen).update(vars(self), _recent=self._recent.copy(), _restarts=self._restarts.copy())
        return partial(frozen.bookmark, index)

    def go_to(self, bookmark: Mapping[str, Any], resumption: Resumption) -> None:
        """Have the next epoch begin at the bookmark."""
        self._target = (bookmark, resumption)

    def go_past_epoch(self, random: States) -> None:
        """Have the next epoch begin as it would have after another, in this RNG state or else its own."""
        self._between_epochs, self._epochs = random, 1

    def forget_position(self) -> None:
        """Call this if a framework has given the loaders the states that they had at an epoch's end."""
        self._seeker.note_moved_streams()

    def rng_state(self) -> States:
        """Return the RNG state from which a resumed run would continue."""
        return self._between_epochs or self.generators.capture()

    @property
    def is_open(self) -> bool:
        """False once the loop has let go of the epoch's iterator, as after a `break`."""
        return self._iterator() is not None

    def last_batch(self) -> Any:
        return next((fetch.batch.batch for fetch in reversed(self._recent) if fetch.batch), None)

    @property
    def is_fetching(self) -> bool:
        """Whether the last fetch has not come to a batch, since it failed or found the end."""
        return bool(self._recent) and self._recent[-1].batch is None

    def release(self) -> None:
        """Drop the references to the fetched batches."""
        self._recent.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled or copied loader starts with no position."""
        return Cursor, (self.loaders, self._begin, self._device, self._recent.maxlen)

    def _seek(self) -> Iterator[Any]:
        assert self._target is not None
        (bookmark, resumption), self._target = self._target, None
        self._opening, self._epochs = bookmark["opening"], 1 if bookmark["is_first_epoch"] else 2
        self._first, self.fetched = bookmark["first"] and _Fetch(**bookmark["first"]), 0
        self._restarts = dict(bookmark["turns"])
        if not bookmark["fetches"]:
            return self._follow(self._begin(), [])  # Another rank fetches this one's batches.
        iterator, batch = self._seeker.seek(bookmark, self.generators, resumption)
        if batch is END:
            return self._follow(iterator, [])
        here, *later = bookmark["fetches"]
        self._planned = {fetch["index"]: fetch["random"] for fetch in later}
        self._recent.append(_Fetch(**here, batch=FetchedBatch(batch)))
        self.fetched = here["index"] + 1
        return self._follow(iterator, [batch])

    def _follow(self, iterator: Iterator[Any], found: list[Any]) -> Iterator[Any]:
        """Yield the batch that seeking has `found`, if any, and then the iterator's."""
        followed = _FetchIterator(lambda: found.pop() if found else self._fetch(iterator))
        self._iterator = weakref.ref(followed, partial(_tell_closed, self.listeners))
        return followed

    def _fetch(self, iterator: Iterator[Any]) -> Any:
        if self.fetched in self._planned:
            self.generators.restore(self._planned.pop(self.fetched))
        states = states_of(self._stateful)
        fetch = _Fetch(self.fetched, self.generators.capture(), states)
        if self.fetched == 0:
            self._first = _Fetch(0, fetch.random, states)
        for length in self._cycles:
            if self.fetched % length == 0:
                self._restarts[length] = (self.fetched, fetch.random)
        if not self._recent or self._recent[-1].index < fetch.index:  # The end may be asked for twice.
            self._recent.append(fetch)
        batch = next(iterator)
        fetch.batch = FetchedBatch(batch)
        self.fetched += 1
        return batch


def _tell_closed(listeners: Iterable[Listener], _: object) -> None:
    for listener in list(listeners):
        listener.loader_was_closed()


class _FetchIterator(Iterator[Any]):
    """This iterator can continue after a loader's error, as the loader's own can and a generator cannot."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch = fetch

    def __next__(self) -> Any:
        return self._fetch()
