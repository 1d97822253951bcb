"""A cursor follows a loader through its epoch, so that a resumed run can continue at the same batch.

The order of an epoch comes from the RNG state in which the loader was opened and first read, and a batch's
contents from that in which it was fetched. Frameworks fetch ahead, so the last few states are kept.

To return to a batch, a loader that has a `state_dict` is given its state from just before. Any other is read
again from the epoch's start. So is one whose state leads to another batch: a Hugging Face stream's leaves out
its shuffle buffer, and a `StatefulDataLoader`'s its workers' generators.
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
from torch.utils.data import Sampler

from oomguard.batches import Batch
from oomguard.batches.tree import arrays_in, leaves, tree_of
from oomguard.host_copies import host_copy
from oomguard.log import logger
from oomguard.objects import PLAIN_TYPES, is_array, is_instance
from oomguard.resume.formats import Resumption, is_loadable
from oomguard.snapshot.rng import Handle, handle_of, python_generators, torch_generators
from oomguard.tensors import is_dense

States = dict[str, Any]  # Each generator's RNG state, by its name.

PROGRESS_SECONDS = 10.0

# The attributes that lead from a loader to whatever else may hold a generator.
_COMPONENTS = ("sampler", "batch_sampler", "dataset", "collate_fn")
_MAX_DEPTH = 6
_SEEDS = ("seed", "initial_seed")  # Frameworks derive a sampler's seed from that of the process.
_END = object()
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


class Generators:
    """This is the set of the global generators, the device's, and those in the loaders' attributes."""

    def __init__(self, device: torch.device, loaders: Sequence[Any] = ()) -> None:
        self._handles = torch_generators(device) | python_generators()
        held: dict[int, tuple[str, Handle]] = {}
        for path, component in _components_of(loaders) if loaders else ():
            for name, value in getattr(component, "__dict__", {}).items():
                if handle := handle_of(value):
                    held[id(value)] = f"{path}.{name}", handle
                elif name in _SEEDS and type(value) is int and isinstance(component, Sampler):
                    self._handles[f"{path}.{name}"] = Handle.on(component, name)
        self._handles.update(held.values())

    def capture(self) -> States:
        """This is cheap and makes no tensor on the host. Pass the result to `storable` to save it."""
        return {name: handle.get() for name, handle in self._handles.items()}

    def restore(self, states: Mapping[str, Any]) -> None:
        for name in self._handles.keys() & states.keys():
            self._handles[name].set(states[name])


def storable(state: Any) -> Any:
    """Convert RNG states to what `torch.load(weights_only=True)` accepts."""
    if isinstance(state, torch.Generator):
        return host_copy(state.get_state())
    if isinstance(state, dict):
        return {name: storable(value) for name, value in state.items()}
    return state.tolist() if is_array(state) and not isinstance(state, Tensor) else state


def _components_of(loaders: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the loaders, with their samplers, datasets and collators."""
    level = [(f"loader{index}", loader) for index, loader in enumerate(loaders)]
    for _ in range(_MAX_DEPTH):
        yield from level
        owners = [(path, getattr(component, "__dict__", {})) for path, component in level]
        level = [
            (f"{path}.{name}", held[name]) for path, held in owners for name in _COMPONENTS if name in held
        ]


def is_stateful(loader: object) -> bool:
    """A Hugging Face stream that is its own loader counts, as does torchdata's `StatefulDataLoader`."""
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def was_opened(loader: object) -> bool:
    """Whether it has an iterator from an earlier pass, as with persistent workers or torchdata's loader."""
    held = getattr(loader, "__dict__", {})
    return held.get("_iterator") is not None and not held.get("_initial_iter_for_state_dict")


def open_once(loader: Any, device: torch.device) -> None:
    """Open a loader that an earlier start of the job had opened, and leave every RNG as it is.

    A first opening draws other numbers than later ones, such as a seed for persistent workers.
    """
    if not was_opened(loader):
        random = (generators := Generators(device, [loader])).capture()
        iter(loader)
        generators.restore(random)


def with_new_containers(state: Any) -> Any:
    """Copy a state that its owner may go on changing. A deep copy would allocate tensors at every batch."""
    if type(state) is dict:
        return {key: with_new_containers(value) for key, value in state.items()}
    if type(state) is list:
        holds_containers = state and type(state[0]) in (dict, list)
        return list(map(with_new_containers, state)) if holds_containers else state.copy()
    return state


def _fingerprint(batch: Batch) -> str | None:
    """Return a digest of the batch as it came. None if it was changed in place, or holds nothing readable."""
    pieces: list[Any] = []
    for _, leaf in leaves(tree_of(batch.whole()), with_plain=True) if batch.changed_field() is None else ():
        pieces += [repr(leaf)] if type(leaf) in PLAIN_TYPES else [array for _, array in arrays_in(leaf)]
    digest = hashlib.sha256()
    readable = [one for one in pieces if isinstance(one, str | Tensor) or not one.dtype.hasobject]
    for piece in readable:
        digest.update(_bytes_of(piece))
    return digest.hexdigest() if readable else None


def _bytes_of(piece: Any) -> bytes | bytearray:
    """A tensor is copied without torch's allocator, which may have just run out."""
    if not isinstance(piece, Tensor):
        return bytes(piece.encode() if isinstance(piece, str) else piece.tobytes())
    if not is_dense(piece) or piece.is_quantized or piece.is_meta or piece.numel() == 0:
        return b""
    contents = bytearray(piece.numel() * piece.element_size())
    torch.frombuffer(contents, dtype=piece.dtype).view(piece.shape).copy_(piece.detach())
    return contents


@dataclass(slots=True)
class _Fetch:
    """This holds the RNG state and the loaders' states from just before one batch was fetched."""

    index: int
    random: States
    states: list[Any]  # One for each loader that has a `state_dict`.
    batch: Batch | None = None

    def as_data(self) -> dict[str, Any]:
        states = self.states if is_loadable(self.states) else []
        return {"index": self.index, "random": storable(self.random), "states": states}


class Listener(Protocol):
    """This is told when the loop lets go of an epoch's iterator: at its end, or by a `break` or an error."""

    def loader_was_closed(self) -> None: ...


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
        self.loaders, self._begin, self._device, self._is_primed = loaders, begin, device, is_primed
        self.generators = Generators(device, loaders)
        self.fetched = self.openings = 0
        self.listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
        self.stateful = list(filter(is_stateful, loaders))
        self._recent: deque[_Fetch] = deque(maxlen=kept)
        self._first: _Fetch | None = None
        self._opening: States = {}
        # Of several loaders, the shorter ones start over within the epoch, and shuffle anew when they do.
        self._cycles = {operator.length_hint(loader) for loader in loaders if len(loaders) > 1} - {0}
        self._turns: dict[int, tuple[int, States]] = {}  # The latest such fetch, by the loader's length.
        self._epochs = 0
        self._iterator: Callable[[], object] = lambda: None
        # These are set only on the way back to a checkpoint's position.
        self._target: tuple[Mapping[str, Any], Resumption] | None = None
        self._between_epochs: States | None = None
        self._planned: dict[int, States] = {}
        self._has_loaded_state = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled or copied loader starts with no position."""
        return Cursor, (self.loaders, self._begin, self._device, self._recent.maxlen)

    # Following the loader.

    def open(self) -> Iterator[Any]:
        """Start an epoch, in place of `iter(loader)`."""
        self.generators = Generators(self._device, self.loaders)
        self._recent.clear()
        self.openings += 1
        if self._target is not None:
            (bookmark, resumption), self._target = self._target, None
            return self._open_at(bookmark, resumption)
        for stream in self._streams() if self._has_loaded_state else ():
            stream.load_state_dict({})  # It would begin every epoch at the state that it was last given.
        if self._between_epochs is not None:
            self._skip_first_opening()
            self.generators.restore(self._between_epochs)
        self._has_loaded_state, self._between_epochs = False, None
        self._opening, self._first, self.fetched = self.generators.capture(), None, 0
        self._epochs += 1
        return self._follow(self._begin(), [])

    def bookmark(self, index: int) -> Callable[[], dict[str, Any]]:
        """Return a function that describes this epoch's batch `index`, even after the cursor has moved on."""
        recent, epochs = tuple(self._recent), self._epochs
        opening, first, turns = self._opening, self._first, self._turns

        def as_data() -> dict[str, Any]:
            fetches = [fetch for fetch in recent if fetch.index >= index]
            batch = fetches[0].batch if fetches else None
            return {
                "index": index,
                "is_first_epoch": epochs == 1,
                "opening": storable(opening),
                "first": first and first.as_data(),
                "turns": {length: (at, storable(random)) for length, (at, random) in turns.items()},
                "fetches": [fetch.as_data() for fetch in fetches],
                "fingerprint": None if batch is None else _fingerprint(batch),
            }

        return as_data

    def rng_state(self) -> States:
        """Return the RNG state from which a resumed run would continue."""
        return self._between_epochs or self.generators.capture()

    def last_batch(self) -> Any:
        for fetch in reversed(self._recent):
            if fetch.batch is not None:
                return fetch.batch.data
        return None

    @property
    def is_open(self) -> bool:
        """This is False once the loop has let go of the epoch's iterator, as after a `break`."""
        return self._iterator() is not None

    @property
    def is_fetching(self) -> bool:
        """Whether the last fetch has not come to a batch, since it failed or found the end."""
        return bool(self._recent) and self._recent[-1].batch is None

    def release(self) -> None:
        """Drop the references to the fetched batches."""
        self._recent.clear()

    def _follow(self, iterator: Iterator[Any], found: list[Any]) -> Iterator[Any]:
        """Yield the batch that seeking has `found`, if any, and then the iterator's."""
        followed = _FetchIterator(lambda: found.pop() if found else self._fetch(iterator))
        self._iterator = weakref.ref(followed, partial(_tell_closed, self.listeners))
        return followed

    def _fetch(self, iterator: Iterator[Any]) -> Any:
        if (index := self.fetched) in self._planned:
            self.generators.restore(self._planned.pop(index))
        states = [with_new_containers(loader.state_dict()) for loader in self.stateful]
        fetch = _Fetch(index, self.generators.capture(), states)
        if index == 0:
            self._first = _Fetch(0, fetch.random, states)
        for length in self._cycles:
            if index % length == 0:
                self._turns = self._turns | {length: (index, fetch.random)}  # Bookmarks hold the old one.
        if not self._recent or self._recent[-1].index < index:  # The end may be asked for twice.
            self._recent.append(fetch)
        batch = next(iterator)
        fetch.batch = Batch(batch)
        self.fetched += 1
        return batch

    # Returning to a checkpoint's position.

    def go_to(self, bookmark: Mapping[str, Any], resumption: Resumption) -> None:
        """Have the next epoch begin at the bookmark."""
        self._target = (bookmark, resumption)

    def go_past_epoch(self, random: States) -> None:
        """Have the next epoch begin as it would have after another, in this RNG state or else its own."""
        self._between_epochs, self._epochs = random, 1

    def state_was_loaded(self) -> None:
        """Call this if a framework has given the loaders the states that they had at an epoch's end."""
        self._has_loaded_state = True

    def _open_at(self, bookmark: Mapping[str, Any], resumption: Resumption) -> Iterator[Any]:
        self._opening, self._epochs = bookmark["opening"], 1 if bookmark["is_first_epoch"] else 2
        self._first, self.fetched = bookmark["first"] and _Fetch(**bookmark["first"]), 0
        self._turns = dict(bookmark["turns"])
        if not bookmark["fetches"]:
            return self._follow(self._begin(), [])  # Another rank fetches this one's batches.
        iterator, batch = self._seek(bookmark, resumption)
        if batch is _END:
            return self._follow(iterator, [])
        here, *later = bookmark["fetches"]
        self._planned = {fetch["index"]: fetch["random"] for fetch in later}
        self._recent.append(_Fetch(**here, batch=Batch(batch)))
        self.fetched = here["index"] + 1
        return self._follow(iterator, [batch])

    def _seek(self, bookmark: Mapping[str, Any], resumption: Resumption) -> tuple[Iterator[Any], Any]:
        """Return an iterator over the batches after the bookmark, and the bookmarked batch or `_END`."""
        index, expected = bookmark["fetches"][0]["index"], bookmark["fingerprint"]
        if expected is None:
            logger.warning(_UNCHECKED)
        # Loading a state discards this iterator, and no other has drawn what it has.
        primed = self._begin() if self._is_primed and bookmark["is_first_epoch"] else None
        for start in self._starts(bookmark):
            iterator = self._open_from(start, bookmark) if primed is None or start["states"] else primed
            self.generators.restore(start["random"])
            batch = self._fast_forward(iterator, start["index"], bookmark["fetches"][0])
            if batch is not _END and expected in (None, _fingerprint(Batch(batch))):
                return iterator, batch
            if start["index"] > 0:
                logger.info(
                    "oomguard: the loader's own state does not lead to the same batch, as when it leaves "
                    "out a shuffle buffer or its workers' generators. Reading the epoch from its start."
                )
        if batch is _END and resumption.is_from_a_stop:  # An ordinary one may start a run on other data.
            raise ValueError(
                f"The checkpoint stopped at batch {index} of its epoch, and the loader ends before that. "
                "Resume with the same data and batch size."
            )
        resumption.warn_inexact(_NOT_THE_SAME.format(index=index))
        return iterator, batch

    def _starts(self, bookmark: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """List the fetches from which the bookmark can be reached, the quickest first."""
        here, first, keeps_workers = bookmark["fetches"][0], bookmark["first"], any(self._with_workers())
        # Neither the way in which several loaders combine, nor a stream inside a worker, can be restored.
        reachable = len(self.loaders) == 1 and not (self._streams() and keeps_workers)
        # A loader's state may leave something out, so it is used only where the batch can be checked.
        is_quick = reachable and here["states"] and here["index"] > 0 and bookmark["fingerprint"]
        starts = [here, first] if is_quick else [first]
        if not (self._is_primed and first["states"]):
            return starts
        as_it_is = {**first, "states": []}
        # A state brings new workers, which later epochs would keep in place of the primed ones.
        return [as_it_is] if bookmark["is_first_epoch"] and keeps_workers else [*starts, as_it_is]

    def _open_from(self, start: Mapping[str, Any], bookmark: Mapping[str, Any]) -> Iterator[Any]:
        if not bookmark["is_first_epoch"]:
            self._skip_first_opening()
        for loader, state in zip(self.stateful, start["states"], strict=False):
            loader.load_state_dict(copy.deepcopy(state))
            self._has_loaded_state = True
        self.generators.restore(bookmark["opening"])
        return self._begin()

    def _fast_forward(self, iterator: Iterator[Any], start: int, target: Mapping[str, Any]) -> Any:
        turns, total = dict(self._turns.values()), target["index"] - start
        began = reported = time.monotonic()
        for done, index in enumerate(range(start, target["index"]), 1):
            self.generators.restore(turns.get(index, {}))
            if next(iterator, _END) is _END:
                return _END
            if (now := time.monotonic()) - reported >= PROGRESS_SECONDS:
                reported, left = now, (now - began) / done * (total - done)
                progress = f"{done} of {total} batches, {left:.0f} s left"
                logger.info(f"oomguard: fast-forwarding the loader: {progress}.")
        self.generators.restore(target["random"])
        return next(iterator, _END)

    def _skip_first_opening(self) -> None:
        for loader, keeps_workers in zip(self.loaders, self._with_workers(), strict=True):
            if keeps_workers or self._is_primed:
                open_once(loader, self._device)

    def _with_workers(self) -> list[bool]:
        return [getattr(loader, "persistent_workers", False) for loader in self.loaders]

    def _streams(self) -> list[Any]:
        components = _components_of(self.loaders)
        return [one for _, one in components if is_instance(one, "datasets", "IterableDataset")]


def _tell_closed(listeners: Iterable[Listener], _: object) -> None:
    for listener in list(listeners):
        listener.loader_was_closed()


class _FetchIterator(Iterator[Any]):
    """This iterator can continue after a loader's error, as the loader's own can and a generator cannot."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch = fetch

    def __next__(self) -> Any:
        return self._fetch()
