"""The pager takes each operator of some code, and sees to it that the operator finds room on its GPU."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from oomguard.introspection.schemas import Call
from oomguard.introspection.tensors import is_dense
from oomguard.memory.allocator import defragment
from oomguard.memory.device import release
from oomguard.memory.recognise import Kind, classify, figures
from oomguard.paging.card import Card, card_of, cards, is_away
from oomguard.paging.holders import cuda_storages
from oomguard.paging.operation import Operation
from oomguard.paging.operators import Habits, Undo, device_of, habits_of, on_gpu, undo_for
from oomguard.paging.pool import lock

T = TypeVar("T")

_FAILED = object()
_open_pagers: set[Pager] = set()  # One for each thread. They share the cards' sessions.


class Pager:
    """Until `open` is called or memory runs out, it only stands by, which costs an operator little.

    Args:
        on_oom: Is called with the first OOM.
    """

    def __init__(self, on_oom: Callable[[BaseException], None]) -> None:
        self._on_oom = on_oom
        self.is_open = self.has_met_oom = False
        self._made: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()  # While it stood by.

    def open(self) -> None:
        with lock, torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            if self.is_open:
                return
            self.is_open = True
            _open_pagers.add(self)
            for card in [card for card in list(cards.values()) if card.pages]:
                self._prepared(card)

    def close(self) -> None:
        """What is away stays there. It leaves some room on the card for the code that comes next."""
        with lock, torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            was_open, self.is_open = self.is_open, False
            _open_pagers.discard(self)
            for card in list(cards.values()) if was_open and not _open_pagers else ():
                if card.is_open:
                    try:
                        if card.pool.counts.in_use:
                            card.make_room(card.limit, keep=())
                    finally:
                        card.close()

    def run(self, call: Call) -> Any:
        """The call must be on plain tensors. An OOM comes through only if the host cannot help."""
        if (habits := habits_of(call.operator)).is_view:
            return call.run()
        if call.traits.over_lists and call.may_fail_midway():
            return call.run_unrolled(partial(self._run_one, habits=habits))
        return self._run_one(call, habits)

    def allocating(self, allocate: Callable[[], T]) -> T:
        """Call code that allocates on a GPU without any operator, and may be repeated."""
        try:
            return allocate()
        except torch.OutOfMemoryError as error:
            if (index := figures(error).gpu) is None:
                raise
            self._note(error)
            card = card_of(torch.device("cuda", index))
            if card.pool.obstacle():
                raise
        self.open()
        with lock, torch._C._DisableTorchDispatch():
            self._prepared(card)
            try:
                result = allocate()
            except torch.OutOfMemoryError:
                try:
                    result = card.pool.run(allocate, guess=0)
                except torch.OutOfMemoryError:
                    result = allocate()  # The host is full too, and the error should be the card's.
            for storage in [result] if isinstance(result, UntypedStorage) else cuda_storages([result]):
                card.update(card.pages.get(id(storage)) or card.add(storage, card.session))
            return result

    def _run_one(self, call: Call, habits: Habits) -> Any:
        with torch._C.DisableTorchFunction():
            if call.traits.collective:
                return self._communicate(call, habits)
            if not self.is_open and (result := self._stand_by(call)) is not _FAILED:
                return result
            tensors = on_gpu(call.kwargs.values(), on_gpu(call.args, []))
            if (device := device_of(call, tensors)) is None:
                return call.run()
            with lock:
                card = self._prepared(cards.get(device.index) or card_of(device))
                return Operation(card, call, habits, tensors).run(partial(self._can_retry, call, device))

    def _communicate(self, call: Call, habits: Habits) -> Any:
        """A collective cannot run twice. So it is found out beforehand whether its buffer will fit."""
        if not (tensors := on_gpu(call.args, [])):
            return call.run()
        device, size = tensors[0].device, sum(tensor.nbytes for tensor in tensors) * habits.flattens
        buffer = partial(torch.empty, size, dtype=torch.uint8, device=device)
        if lacks_room := is_away(self.allocating(buffer)):
            with lock:
                card_of(device).make_room(0, keep=())
            lacks_room = is_away(self.allocating(buffer))
        if self.is_open:
            with lock:
                card = self._prepared(card_of(device))
                card.begin_call()
                for page in filter(None, (card.pages.get(id(one.untyped_storage())) for one in tensors)):
                    card.keep_in_place(page)  # The collective goes on in the background.
                if lacks_room:
                    return card.pool.from_free_blocks(call.run)
        return call.run()  # Without the lock, since it may wait for a rank that waits for another thread.

    def _stand_by(self, call: Call) -> Any:
        undo = Undo()
        try:
            undo = undo_for(call)
            result = call.run()
        except RuntimeError as error:
            if not self._can_retry(call, device_of(call, on_gpu(call.args, [])), error):
                raise
        else:
            if type(result) is Tensor and result.is_cuda and not call.traits.written and is_dense(result):
                self._made.add(result.untyped_storage())
            return result
        for step in undo:
            step()
        self.open()
        return _FAILED

    def _prepared(self, card: Card) -> Card:
        if not card.is_open:
            with torch._C._DisableTorchDispatch():
                card.open()
        if self._made:
            card.adopt_later(self._made)
            self._made = weakref.WeakSet()
        return card

    def _can_retry(self, call: Call, device: torch.device | None, error: RuntimeError) -> bool:
        """An extension's operator may have written half of its results."""
        if device is None or (kind := classify(error)) is None or not call.traits.atomic:
            return False
        if kind is Kind.OOM:
            self._note(error)
        if not defragment(error) and figures(error).asked is None:
            release(device)  # The failure was outside torch's allocator, which has kept its cache.
        return True

    def _note(self, error: BaseException) -> None:
        if not self.has_met_oom:
            self.has_met_oom = True
            self._on_oom(error)
