"""This module follows the loaders that Accelerate prepares, and catches their OOMs.

The cursor is on the loader inside the prepared one. Resuming seeks there, since `skip_first_batches` would
give the workers' random draws to other samples. With `use_stateful_dataloader`, `prepare` may draw the first
epoch's order before there is a guard, so every start must be seeded alike.

A batch that does not fit on the device stays on the host, and is moved one micro-batch at a time.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from accelerate import data_loader
from accelerate.data_loader import SkipBatchSampler
from torch.utils.data import DataLoader

from oomguard.batches import to_device
from oomguard.diagnostics.recognise import is_oom
from oomguard.engine.core import Core
from oomguard.integrations.accelerate import internals
from oomguard.resume.cursor import Cursor, Generators, States, is_stateful


class RestOfEpoch:
    """This iterable yields, once, the batches that are left of the epoch in which a run stopped.

    After a stop between two epochs it is empty, so that the code at the epoch's end runs again.

    Attributes:
        epoch: That epoch's number, from 0. Each pass in which a batch was trained on counts as one.
        batches_done: How many of its batches came before these.
    """

    def __init__(
        self, loader: Any, epoch: int, batches_done: int, begin: Callable[[], Iterator[Any]]
    ) -> None:
        self._loader, self._begin = loader, begin
        self.epoch, self.batches_done = epoch, batches_done
        self.before_first: Callable[[], None] = lambda: None

    def __iter__(self) -> Iterator[Any]:
        self.before_first()
        return self._begin()

    def __len__(self) -> int:
        return len(self._loader) - self.batches_done


def from_bookmark(loader: Any, cursor: Cursor, done: bool, random: States | None) -> Iterator[Any]:
    """Yield the loader's batches, without the first if it is `done`. Restore `random` after fetching it."""
    batches = iter(loader)
    first = list(islice(batches, 1))
    if random is not None:
        cursor.generators.restore(random)
    if first and not done:
        yield first.pop()
    first.clear()
    yield from batches


def others(accelerator: Any, training: Any, variables: Mapping[str, object]) -> dict[str, Any]:
    """Return the loop's other loaders, under names that are the same in every start of the job."""
    prepared = enumerate(internals.prepared_loaders(accelerator))
    named = {f"prepared{index}": one.base_dataloader for index, one in prepared if one is not training}
    return {name: one for name, one in (named | {**variables}).items() if issubclass(type(one), DataLoader)}


def is_prepared(accelerator: Any, loader: Any) -> bool:
    return any(loader is prepared for prepared in internals.prepared_loaders(accelerator))


def comes_from(loader: Any, prepared: Any) -> bool:
    """Whether it is that loader, or what `skip_first_batches` makes of it."""
    samplers = loader.sampler, loader.batch_sampler
    skips = loader.skip_batches or any(isinstance(one, SkipBatchSampler) for one in samplers)
    return loader is prepared or (bool(skips) and loader.dataset is getattr(prepared, "dataset", None))


def follow_all(accelerator: Any) -> None:
    """Follow the loaders that are prepared already, and those that are prepared later."""
    for loader in internals.prepared_loaders(accelerator):
        follow(loader, accelerator.device)
    if "prepare_data_loader" not in vars(accelerator):
        accelerator.prepare_data_loader = partial(_prepare_and_follow, accelerator)


def follow(loader: Any, device: torch.device) -> Cursor:
    """A prepared loader calls `base_dataloader.__iter__()` by name, and fetches one batch ahead from it."""
    if (cursor := cursor_of(loader)) is not None:
        return cursor
    base = loader.base_dataloader
    begin, kept = partial(type(base).__iter__, base), 2 * fetches_per_batch(loader)
    cursor = Cursor([base], begin, device, kept, is_primed=is_stateful(base))  # `prepare` asks for its state.
    vars(base)["__iter__"] = cursor.open
    if is_dispatched_to(loader):
        loader.slice_fn = _Arrivals(loader.slice_fn, device)
    return cursor


def cursor_of(loader: Any) -> Cursor | None:
    opener = None if loader is None else vars(loader.base_dataloader).get("__iter__")
    return None if opener is None else opener.__self__


def dispatches(loader: Any) -> bool:
    """Whether the first rank fetches the batches of all."""
    return type(loader).__name__ == "DataLoaderDispatcher" and loader.state.num_processes > 1


def is_dispatched_to(loader: Any) -> bool:
    return dispatches(loader) and loader.state.process_index > 0


def fetches_per_batch(loader: Any) -> int:
    return int(loader.state.num_processes) if dispatches(loader) and not loader.split_batches else 1


def index_in_use(loader: Any, cursor: Cursor) -> int:
    whole, partly = divmod(cursor.fetched, fetches_per_batch(loader))
    batches = whole + (partly > 0 and not internals.drops_last(loader))
    return max(batches - (1 if loader.end_of_dataloader else 2), 0)


def arrival(loader: Any) -> tuple[int, States | None]:
    """On a rank that fetches nothing, return the count of its batches, and the RNG state at the last."""
    return (loader.slice_fn.count, loader.slice_fn.random) if is_dispatched_to(loader) else (0, None)


class _Arrivals:
    """This wrapper records the RNG state at `slice_fn`, a dispatching loader's last call before it yields."""

    def __init__(self, cut: Callable[..., Any], device: torch.device) -> None:
        self._cut, self._device = cut, device
        self.random: States = {}
        self.count = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.random, self.count = Generators(self._device).capture(), self.count + 1
        return self._cut(*args, **kwargs)


def _prepare_and_follow(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    loader = type(accelerator).prepare_data_loader(accelerator, *args, **kwargs)
    follow(loader, accelerator.device)
    return loader


@dataclass(eq=False)
class _Protection:
    """This is one guard's claim on the OOMs of its loaders."""

    loaders: Callable[[], Sequence[Any]]
    core: Callable[[], Core]


class _SendOrLeave:
    """This replaces `send_to_device`, which a loader calls inside a generator that an OOM would end for good.

    All loaders share that function, so for one that no guard has claimed, this does just what it does.
    """

    def __init__(self, send: Callable[..., Any]) -> None:
        self.send = send

    def __call__(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return moved_or_left(lambda data: self.send(data, *args, **kwargs), batch, _core_of_caller)


_protections: list[_Protection] = []  # The newest is last.
_lock = threading.RLock()  # A garbage collection may end a protection at any time.


def protect_transfers(loaders: Callable[[], Sequence[Any]], core: Callable[[], Core]) -> Callable[[], None]:
    """Catch the OOMs of these prepared loaders, until the function that this returns is called."""
    protection = _Protection(loaders, core)
    with _lock:
        _protections.append(protection)
        if not isinstance(data_loader.send_to_device, _SendOrLeave):
            data_loader.send_to_device = _SendOrLeave(data_loader.send_to_device)

    def end() -> None:
        with _lock:
            _protections.remove(protection)
            if not _protections and isinstance(data_loader.send_to_device, _SendOrLeave):
                data_loader.send_to_device = data_loader.send_to_device.send

    return end


def moved_or_left(move: Callable[[Any], Any], batch: Any, core: Callable[[], Core | None]) -> Any:
    """Return `move(batch)`, or the batch on the host if that runs out of memory and there is a core."""
    try:
        return move(batch)
    except Exception as error:
        if not is_oom(error) or (claimant := core()) is None:
            raise
        claimant.left_on_host(error)
    return to_device(batch, "cpu")  # Some containers move in place, one field after another.


def _core_of_caller() -> Core | None:
    loader = internals.calling_loader()
    # Ranks that share out the first rank's batches need them on the device for that.
    if loader is None or dispatches(loader):
        return None
    for protection in _protections[::-1]:
        if any(comes_from(loader, own) for own in protection.loaders()):
            return protection.core()
    return None
