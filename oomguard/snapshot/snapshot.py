"""A `Snapshot` holds the state from before one batch, says what has changed since, and restores it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from oomguard.errors import CannotRecover
from oomguard.snapshot.changes import Change, change_of, changes_in
from oomguard.snapshot.containers import Place, Saved, position_of
from oomguard.snapshot.rng import RandomState
from oomguard.snapshot.tensors import LostTensor, SmallTensors, WatchedTensors
from oomguard.snapshot.walk import ModelCache, Reach, Walk, is_in_buffers
from oomguard.tensors import lazy_tensors_of
from oomguard.writes import count_pending_writes

_WAY_OUT = "Set `micro_batch_size` so that no attempt fails, or make that change outside the step."


class Snapshot:
    """The state of a model, of the `step` that runs it, and of the `others`, which are given by name.

    A healthy batch only builds it and calls `close`. It is interpreted after a failure, or in a split batch.

    Attributes:
        left_alone: Gives the names of the changes that are neither reported nor undone, given all changes.
        metrics, open_files: The torchmetrics objects and the files that the step can reach.
    """

    def __init__(
        self,
        model: ModelCache,
        step: object,
        others: Mapping[str, Any],
        reach: Reach,
        devices: Sequence[torch.device],
    ) -> None:
        self._arguments, self._model, self._reach = (model, step, others, reach, devices), model, reach
        self.left_alone: Callable[[Sequence[Change]], set[str]] = lambda changes: set()
        self._by_hooks: dict[str, Change] = {}
        self._was_restored = False
        self._first_new_hook = RemovableHandle.next_id  # torch numbers its hooks in order.
        if is_review := reach.reviews.due():
            reach.forget_code()
        self._walk = walk = Walk(reach, {}, is_review)
        walk.save_model(model)
        walk.save_step(step)
        for name, value in others.items():
            walk.save(value, Place(None, name))
        for optimizer_index, optimizer in enumerate(model.index.optimizers):
            for index, group in enumerate(optimizer.param_groups):
                place = Place(None, f"optimizers[{optimizer_index}].param_groups[{index}]")
                walk.containers.append(Saved(group, None, place, group.copy()))
        reach.other_models = walk.other_models
        self._wrappers = [(module, module.training) for module in model.index.wrappers]
        self._members = list(map(len, model.index.member_tables))
        self._lazy = list(filter(lazy_tensors_of, model.index.lazy))
        self.random = RandomState(devices, list(map(itemgetter(0), walk.generators)))
        self._groups: list[tuple[SmallTensors | WatchedTensors, bool]] = []  # With whether they are buffers.
        for groups in (*map(attrgetter("contents.groups"), walk.models), walk.groups):
            for (_, _, is_buffer), (tensors, places) in groups.items():
                self._groups.append((SmallTensors(tensors, places, reach.copies_on_host), is_buffer))
        self._watched: list[WatchedTensors] = []
        for is_buffer, (references, places) in walk.watched.items():
            self._watched.append(watched := WatchedTensors(references, places, reach.copies_on_host))
            self._groups.append((watched, is_buffer))
            if is_review:
                watched.watch_closely()
        self.metrics, self.open_files = walk.metrics, walk.files

    def other_weights(self) -> list[Tensor]:
        """Those that the step reaches in another way than through the guard's model, such as a teacher's."""
        models = self._walk.other_models.values()
        return [
            *self._walk.parameters,
            *(one for cache in models for one in cache.index.trained_parameters()),
        ]

    def changes(self) -> dict[str, Change]:
        """By name, all that differs from before the batch. This waits for a GPU if the step holds tensors."""
        found, changes = dict[str, Change](), self._all_changes()
        for change in changes:
            name = change.place.name
            if name in found and change.kind == "assigned" and found[name].kind == "written":
                change.old = found[name].old  # The tensor was written to, and then replaced.
            found[name] = change
        skipped = self._left_alone(changes) | self._by_hooks.keys()
        return {name: change for name, change in found.items() if name not in skipped}

    def plain_changes(self) -> tuple[list[Change], list[Change]]:
        """The changes outside tensors, which allocates nothing: the ones left alone, and the rest."""
        changes = [one for one in self._changes_in_containers() if one.place.name not in self._by_hooks]
        names = self.left_alone(changes)
        return [c for c in changes if c.place.name in names], [
            c for c in changes if c.place.name not in names
        ]

    def restore(self, kept: Collection[str] = (), was_interrupted: bool = False) -> list[Change]:
        """Undo every change but the `kept` ones, and return those undone. RNG states are left as they are."""
        count_pending_writes()
        self._refuse_what_has_no_copy()
        changes = self._all_changes()
        skipped = {*kept, *self._left_alone(changes)}
        undone = [change for change in changes if change.place.name not in skipped]
        for change in undone:
            if change.undo is None:
                raise _has_no_copy(change.place)
            change.undo()
        for group in self._watched:
            group.watch_closely()
        self._was_restored = True
        for module, training in self._wrappers:
            module.training = training
        # An interrupted step had no chance to remove its hooks, and a changed flag may stand for a new hook.
        if was_interrupted or undone:
            self._remove_new_hooks()
        for change in self._by_hooks.values():
            change.write(change.new)
        return [change for change in undone if change.place.name not in self._by_hooks]

    @contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """Surround a framework's hook that runs once in the middle of a batch. Its changes stay."""
        inner = Snapshot(*self._arguments)
        yield
        for name, change in inner.changes().items():
            change.new = change.new.detach().clone() if change.kind == "written" else change.new
            self._by_hooks[name] = change

    def save_buffers(self) -> None:
        """Make the buffers' present values the ones to restore, as after DDP has broadcast them."""
        for group, is_buffer in self._groups:
            if is_buffer:
                group.save_again()
        for large in self._walk.large:
            if is_in_buffers(large.place):
                large.save()

    def move_to_host(self) -> bool:
        """Free what the copies hold on the device. False if they hold nothing."""
        for group, _ in self._groups:
            group.move_to_host()
        return bool(self._groups or self._reach.replaced)

    def confirm(self) -> None:
        """Raise if the attempt that has just succeeded followed a rollback that has proved incomplete."""
        self._refuse_what_has_no_copy()
        for group in self._watched if self._was_restored else ():
            if written := group.written():
                raise _has_no_copy(written[0].place)
        for tables in self._walk.models:
            for module, key in tables.contents.changing:
                if isinstance(value := vars(module).get(key), LostTensor):
                    value.on_use(len, (), {})

    def close(self) -> None:
        """Learn which large tensors the step writes to or replaces. Only its first batch waits for a GPU."""
        walk, reach = self._walk, self._reach
        if walk.large or self._watched or walk.on_trial or reach.replaced or reach.checksums:
            with suppress(torch.OutOfMemoryError):  # A later batch will show the rest.
                self._learn_about_large_tensors()
                if walk.on_trial:
                    reach.opened |= walk.on_trial & _containers_with_changes_inside(self._all_changes())

    def _learn_about_large_tensors(self) -> None:
        reach = self._reach
        reach.replaced = {large.place.name for large in self._walk.large if large.is_replaced()}
        for large in self._walk.large:
            name = large.place.name
            if not (reach.is_written.get(name) or name in reach.replaced):
                reach.is_written[name] = bool(large.written(waits=name not in reach.is_written))
        for group in self._watched:
            written = {one.place.name for one in group.written(waits=False)}
            reach.is_written |= dict.fromkeys(written - reach.replaced, True)
            reach.checksums |= group.checksums_have_changed()
        for name, answer in list(reach.checksums.items()):
            if (has_changed := answer.get()) is not None:
                reach.is_written |= {name: True} if has_changed else {}
                del reach.checksums[name]
        if self._walk.is_review:
            quiet = {name for name, is_written in reach.is_written.items() if not is_written}
            for cache in (self._model, *reach.other_models.values()):
                cache.note_quiet(quiet - reach.replaced)

    def _left_alone(self, changes: Sequence[Change]) -> set[str]:
        return self.left_alone([change for change in changes if change.place.name not in self._by_hooks])

    def _all_changes(self) -> list[Change]:
        """The written tensors come first, since they are found by identity and not by their place."""
        written = [one for group, _ in self._groups for one in group.written()]
        written += [one for large in self._walk.large for one in large.written()]
        for one in written:
            if one.place.name in self._reach.is_written or one.before is None:
                self._reach.is_written[one.place.name] = True
        return [*map(change_of, written), *self._changes_in_containers()]

    def _changes_in_containers(self) -> list[Change]:
        walk, kept, changes = self._walk, self._modules_that_keep_their_state(), list[Change]()
        suspects = [*walk.containers, *(saved for tables in walk.models for saved in tables.suspects())]
        suspects.sort(key=lambda saved: saved.view is not None)  # An assignment overrides a change inside.
        lists = {id(saved.owner): saved.contents for saved in suspects if type(saved.contents) is list}
        for saved in (one for one in suspects if id(one.owner) not in kept):
            changes += changes_in(saved, lambda items: lists.get(id(items), items))
        return changes

    def _modules_that_keep_their_state(self) -> set[int]:
        """The ids of the modules that have gained a parameter or a layer, and of their buffer tables."""
        index = self._walk.models[0].contents.index
        grown, sizes = list(self._lazy), list(map(len, index.member_tables))
        if sizes != self._members:
            differ = [now != before for now, before in zip(sizes, self._members, strict=False)]
            grown += [one for at, one in enumerate(index.custom_modules) if any(differ[2 * at : 2 * at + 2])]
        return {id(one) for module in grown for one in (module, module._buffers)}

    def _refuse_what_has_no_copy(self) -> None:
        for iterator, place, position in self._walk.iterators:
            if position_of(iterator) != position:
                raise CannotRecover(
                    f"The step drew from the iterator `{place.name}`, so running it again would skip "
                    "that data. Draw it in the loop, and pass it to the step as a part of the batch."
                )

    def _remove_new_hooks(self) -> None:
        new = set(range(self._first_new_hook, RemovableHandle.next_id))
        for index in (tables.contents.index for tables in self._walk.models):
            for table in index.hook_tables():
                for key in new.intersection(table) - index.earlier_hooks:
                    del table[key]


def _containers_with_changes_inside(changes: Sequence[Change]) -> set[str]:
    """The names of all that hold a change. Items that were added at the end do not count."""
    names = set[str]()
    for change in changes:
        adds_entries = change.kind == "entries" and not any(key in change.old for key in change.new)
        place: Place | None = change.place
        while place is not None:
            if place is not change.place or not (change.kind == "appended" or adds_entries):
                names.add(place.name)
            place = None if place.holder is None else place.holder.place
    return names


def _has_no_copy(place: Place) -> CannotRecover:
    return CannotRecover(
        f"The step changed `{place.name}`, which is large and had not changed before, so there is no copy to "
        f"restore. {_WAY_OUT}"
    )
