"""Runs one operator so that it finds room: other storages leave the card, and its own are fetched.

The same kernel runs on the same values. If the operator does not fit even alone, its results go to the host.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oomguard.introspection.schemas import Call
from oomguard.introspection.tensors import is_copy_on_write, is_dense
from oomguard.memory.recognise import figures, is_oom
from oomguard.paging.card import Card, cards
from oomguard.paging.holders import wait_for_other_threads
from oomguard.paging.operators import Habits, Undo, on_gpu, undo_for
from oomguard.paging.pages import SMALLEST, Page, span_of

_IN_POOL = -math.inf  # The ceiling of a call that has never fitted on the card.
_MAX_FAILURES = 12  # Each doubles the room that is made. After so many, the results go to the host.
_MAX_SIZES = 2**16
_SHAPES_IN_KEY = 8

_result_sizes: dict[Hashable, int] = {}  # The bytes that each call has returned.


class Operation:
    """One call of an operator under the pager, through all its attempts. Hold the lock meanwhile."""

    _undo: Undo | None = None

    def __init__(self, card: Card, call: Call, habits: Habits, tensors: list[Tensor]) -> None:
        self._card, self._call, self._habits, self._tensors = card, call, habits, tensors
        self._operands: dict[Page, tuple[Card, Tensor]] = {}
        self._has_any_away = False
        card.begin_call()
        for tensor in tensors:
            owner = card if len(cards) == 1 else cards.get(tensor.get_device(), card)
            page = owner.pages.get(id(tensor.untyped_storage()))
            if page is not None and owner.is_open and page not in self._operands:
                self._operands[page] = owner, tensor
                self._has_any_away |= page.is_away
                if habits.shares or not (page.is_immovable or is_copy_on_write(tensor)):
                    owner.keep_in_place(page)
                owner.touch(page)
        self._written = self._written_pages() if call.traits.written or call.traits.statistics else []
        # An extension takes addresses, and then allocates its results. So an allocation moves nothing.
        self._may_evict = bool(tensors) and not habits.only_allocates
        self._key = id(call.operator), *[one.shape for one in tensors[:_SHAPES_IN_KEY]]
        if not self._may_evict:
            self._key += (_shape_given(call.args),)
        known = _result_sizes.get(self._key)
        self._result_bytes = min(self._largest_operand(), card.capacity // 8) if known is None else known

    def run(self, can_retry: Callable[[RuntimeError], bool]) -> Any:
        card, shortage = self._card, 0
        ceiling = card.ceilings.get(self._key, math.inf)
        try:
            for failures in itertools.count():
                try:
                    args, fits = self._prepare(min(ceiling, card.limit - self._result_bytes))
                    in_use = card.in_use
                    result = self._attempt(args) if fits else self._attempt_in_pool(args)
                except RuntimeError as error:
                    self._mark_operands()
                    if ceiling == _IN_POOL or not can_retry(error) or (failures and card.pool.obstacle()):
                        raise
                    asked = figures(error).asked or 0
                else:
                    if failures > 1:
                        card.learn(self._key, in_use if fits else _IN_POOL)
                    return self._add_results(result)
                args = ()
                card.measure()
                if failures:  # The first retry changes nothing, since a shortage may have passed.
                    shortage = 2 * shortage or max(asked, card.margin // 4, SMALLEST)
                    may_fit = self._may_evict and failures < _MAX_FAILURES
                    has_room = may_fit and card.make_room(card.in_use - shortage, self._operands)
                    ceiling = card.in_use + self._bytes_to_fetch() if has_room else _IN_POOL
        finally:
            self._mark_operands()
            for page in self._written:
                self._operands[page][0].update(page)

    def _written_pages(self) -> list[Page]:
        call = self._call
        targets = on_gpu([call.targets(), [call.args[index] for index in call.traits.statistics]], [])
        storages = {id(target.untyped_storage()) for target in targets}
        written = [page for page in self._operands if id(page.storage()) in storages]
        for page in written:
            self._operands[page][0].drop_copy(page)
        return written

    def _largest_operand(self) -> int:
        """A guess at the size of the results, for a call that is new."""
        operands = (one for one in self._call.args if isinstance(one, Tensor) and is_dense(one))
        return 0 if self._call.traits.written else max((one.nbytes for one in operands), default=0)

    # Before an attempt.

    def _prepare(self, ceiling: float) -> tuple[tuple[Any, ...], bool]:
        """Make room, and fetch. Returns the arguments to use, and whether the results go to the card."""
        card = self._card
        card.spare = min(card.spare, card.limit - card.in_use - self._result_bytes)
        if not self._has_any_away and card.in_use <= ceiling:
            return self._call.args, True
        is_doomed = ceiling == _IN_POOL or self._result_bytes > card.capacity
        # A new storage that is written to will be used again, as a sum that starts from zeros is.
        written = () if self._call.traits.over_lists or is_doomed else self._written
        returning = [
            one for one in written if one.is_away and one.session == card.session and not one.is_immovable
        ]
        if self._may_evict:
            coming = self._bytes_to_fetch() + sum(page.size for page in returning)
            card.make_room((card.limit if is_doomed else ceiling) - coming, self._operands)
        is_small = self._result_bytes < SMALLEST
        fits = not is_doomed and (self._may_evict or is_small or card.in_use <= ceiling)
        args = list(self._call.args)
        try:
            for page in returning:
                if card.in_use + page.size <= ceiling:
                    card.move_home(page)
                    wait_for_other_threads()
            self._fetch_into(args, ceiling if fits else None)
        except torch.OutOfMemoryError:
            if fits:  # Otherwise it reads the rest in place.
                raise
        return tuple(args), fits or card.pool.obstacle() is not None

    def _to_fetch(self) -> Iterator[tuple[int, Page, Tensor]]:
        """The arguments that are away, and are better read from a copy. Each comes with its position."""
        if not (self._has_any_away and self._habits.reads_often):
            return
        for position, value in enumerate(self._call.args):
            if isinstance(value, Tensor) and value.is_cuda and is_dense(value) and value.numel():
                page = self._card.pages.get(id(value.untyped_storage()))
                if page is None or not page.is_away or page.is_immovable or page in self._written:
                    continue
                if not (value.is_conj() or value.is_neg() or value.is_quantized):
                    yield position, page, value

    def _bytes_to_fetch(self) -> int:
        wanted = ((page, one) for _, page, one in self._to_fetch() if not self._card.copy_for(page, one))
        return sum(
            stop - start for start, stop in {page: span_of(one, page.size) for page, one in wanted}.values()
        )

    def _fetch_into(self, args: list[Any], ceiling: float | None) -> None:
        """With a `ceiling`, it also begins to fetch what the next operators will need."""
        card, latest = self._card, None
        for position, page, tensor in self._to_fetch():
            start, stop = span_of(tensor, page.size)
            copy = card.copy_for(page, tensor)
            if copy is not None or card.in_use + stop - start <= card.limit:
                latest = page if copy is None or copy.version is None else latest
                args[position] = card.use_copy(page, tensor)
        if latest is not None and ceiling is not None:
            try:
                card.prefetch_after(latest, ceiling, self._operands)
            except torch.OutOfMemoryError:
                card.learn(self._key, card.in_use)

    # An attempt.

    def _attempt(self, args: tuple[Any, ...]) -> Any:
        call = self._call
        if self._undo is None:
            self._undo = undo_for(call)
        else:
            for step in self._undo:
                step()
        for page in self._written:
            page.unmark()
        result = call.run(args)
        if self._has_any_away:
            copies = {id(page.copy.storage) for page in self._operands if page.copy is not None}
            if any(id(one.untyped_storage()) in copies for one in on_gpu([result], [])):
                return call.run()  # It has returned a view after all, which must be one of the original.
        return result

    def _attempt_in_pool(self, args: tuple[Any, ...]) -> Any:
        """If the host is full too, the error should be the card's."""
        try:
            if self._call.traits.atomic:
                return self._card.pool.run(partial(self._attempt, args), 4 * self._largest_operand())
        except RuntimeError as error:
            if not is_oom(error):
                raise
        return self._attempt(args)

    # After an attempt.

    def _mark_operands(self) -> None:
        """Many kernels ask for a writable pointer only to read. An extension's may write unannounced."""
        for page, (owner, tensor) in self._operands.items():
            if not (page.is_immovable or page in self._written or is_copy_on_write(tensor)):
                if self._call.operator.namespace != "aten":
                    owner.drop_copy(page)
                page.mark(tensor)

    def _add_results(self, result: Any) -> Any:
        card, total = self._card, 0
        for tensor in () if self._call.traits.written else on_gpu((result,), []):
            storage = tensor.untyped_storage()
            if id(storage) not in card.pages and all(
                one.untyped_storage() is not storage for one in self._tensors
            ):
                total += (size := storage.nbytes())
                is_worth_it = size >= SMALLEST or (card.pool.counts.reserved and card.pool.note(storage))
                if is_worth_it and storage.resizable() and tensor.get_device() == card.device.index:
                    card.add(storage, card.session, tensor)
        if len(_result_sizes) >= _MAX_SIZES:
            _result_sizes.clear()
        _result_sizes[self._key] = total
        return result


def _shape_given(args: tuple[Any, ...]) -> Hashable:
    """The shape that a factory is asked for, or that of a tensor which comes from the CPU."""
    for value in args[:2]:
        if type(value) is list and value and type(value[0]) is int:
            return tuple(value)
    return args[0].shape if args and isinstance(args[0], Tensor) and not args[0].is_nested else None
