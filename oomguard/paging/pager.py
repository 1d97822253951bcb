"""The pager sees to it that each operator finds room: it evicts other storages, and fetches the operands.

The same kernel then runs on the same values. If the operator does not fit even alone, its results go to the
host pool. Another thread may read and write tensors that move, but its OOMs are not caught, and its `resize_`
of a marked storage raises an error of torch's.
"""

from __future__ import annotations

import itertools
import math
import re
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from oomguard.diagnostics.device import defragment, release
from oomguard.diagnostics.figures import figures
from oomguard.diagnostics.recognise import Kind, classify, is_oom
from oomguard.model_index import indexed
from oomguard.operators import Call, Traits
from oomguard.paging.page_table import (
    SMALLEST,
    Page,
    PageTable,
    is_offloaded,
    page_table_of,
    page_tables,
    span_of,
)
from oomguard.paging.pointers import cuda_storages, wait_for_other_threads
from oomguard.paging.pool import lock
from oomguard.tensors import PLAIN_TENSORS, is_copy_on_write, is_dense, overrides_dispatch, total_bytes

T = TypeVar("T")
Undo = list[Callable[[], object]]

# These get copies on the GPU. Reading in place is always right, and quick if each value is read only once.
_READS_OFTEN = re.compile(
    r"mm|mv|dot|linear|matmul|einsum|conv|attention|norm|softmax|pool|upsample|sampler|dist|sort|topk|loss"
    r"|dropout|backward|^(cat|clone|_to_copy|sum|mean|var|std|index_select|gather)$"
)
_NEVER_COPIED = re.compile(r"rnn|sparse|nested|convert")
_IN_POOL = -math.inf  # The ceiling of a call that has never fitted on the GPU.
_MAX_FAILURES = 12  # Each doubles the room that is made. After so many, the results go to the host.
_MAX_SIZES = 2**16
_SHAPES_IN_KEY = 8
_FAILED = object()

_result_sizes: dict[Hashable, int] = {}  # The bytes that each call has returned.
_active_pagers: set[Pager] = set()  # One for each thread. They share the page tables.


class Access:
    """This says how an operator uses its operands, going by its name and tags."""

    def __init__(self, traits: Traits) -> None:
        operator, name = traits.operator, traits.operator.overloadpacket.__name__
        # In inference mode `reshape` and `to` arrive whole, and may copy.
        is_composite = operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
        self.is_view = (operator.is_view and not is_composite) or name == "_unsafe_view"
        is_listed = torch.Tag.pointwise in operator.tags or _READS_OFTEN.search(name)
        self.reads_often = operator.namespace == "aten" and bool(is_listed) and not _NEVER_COPIED.search(name)
        self.only_allocates = name.endswith("_like") or name.startswith("new_")
        self.shares = name == "record_stream"  # Another stream goes on using its operand.
        self.flattens = name in ("allgather_", "reduce_scatter_")  # Into a buffer that it allocates.
        self.updates_statistics = "backward" not in name


access_of = cache(Access)  # By the operator's `Traits`, since its own hash is a Python call.


def on_gpu(values: Iterable[Any], found: list[Tensor]) -> list[Tensor]:
    """Add the dense CUDA tensors among these, and the two parts of each sparse one, to `found`."""
    for value in values:
        if isinstance(value, Tensor):
            if value.is_cuda and (type(value) in PLAIN_TENSORS or not overrides_dispatch(value)):
                if value.layout is torch.strided:
                    if not (value.is_nested or value._is_zerotensor()):
                        found.append(value)
                elif value.is_sparse:
                    found += value._indices(), value._values()
        elif type(value) in (list, tuple):
            on_gpu(value, found)
    return found


def device_of(call: Call, operands: list[Tensor]) -> torch.device | None:
    """The GPU on which the call allocates."""
    device: torch.device | None = call.kwargs.get("device")
    if device is not None and device.type == "cuda":
        return indexed(device)
    return operands[0].device if operands else None


def undo_for(call: Call) -> Undo:
    """An operator may draw random numbers or update its statistics, and only then run out of memory."""
    traits, undo = call.traits, Undo()
    if traits.statistics and access_of(traits).updates_statistics:
        statistics = on_gpu((call.args[index] for index in traits.statistics), [])
        undo += [partial(one.data.copy_, one.clone()) for one in statistics]
    if traits.is_random and (device := device_of(call, on_gpu(call.args, []))) is not None:
        given = [one for one in (*call.args, *call.kwargs.values()) if isinstance(one, torch.Generator)]
        generator = given[0] if given else torch.cuda.default_generators[device.index]
        if generator.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            undo.append(partial(generator.set_offset, generator.get_offset()))
    return undo


class Operation:
    """This is one call of an operator under the pager, through all its attempts. Hold the lock meanwhile."""

    _undo: Undo | None = None

    def __init__(self, table: PageTable, call: Call, tensors: list[Tensor]) -> None:
        self._table, self._call, self._tensors = table, call, tensors
        self._access = access = access_of(call.traits)
        self._operands: dict[Page, Tensor] = {}
        self._has_offloaded_operand = False
        table.begin_call()
        for tensor in tensors:
            owner = table if len(page_tables) == 1 else page_tables.get(tensor.get_device(), table)
            page = owner.pages.get(id(tensor.untyped_storage()))
            if page is not None and owner.is_active and page not in self._operands:
                self._operands[page] = tensor
                self._has_offloaded_operand |= page.is_offloaded
                if access.shares or not (page.is_immovable or is_copy_on_write(tensor)):
                    owner.keep_in_place(page)
                owner.touch(page)
        self._written = self._written_pages() if call.traits.written or call.traits.statistics else []
        # An extension takes addresses, and then allocates its results. So an allocation moves nothing.
        self._may_evict = bool(tensors) and not access.only_allocates
        self._key = id(call.operator), *[one.shape for one in tensors[:_SHAPES_IN_KEY]]
        if not self._may_evict:
            self._key += (_shape_given(call.args),)
        known = _result_sizes.get(self._key)
        self._result_bytes = min(self._largest_operand(), table.capacity // 8) if known is None else known

    def run(self, can_retry: Callable[[RuntimeError], bool]) -> Any:
        table, shortage = self._table, 0
        ceiling = table.ceilings.get(self._key, math.inf)
        try:
            for failures in itertools.count():
                try:
                    args, fits = self._prepare(min(ceiling, table.limit - self._result_bytes))
                    in_use = table.in_use
                    result = self._attempt(args) if fits else self._attempt_in_pool(args)
                except RuntimeError as error:
                    self._mark_operands()
                    if (
                        ceiling == _IN_POOL
                        or not can_retry(error)
                        or (failures and table.pool.why_unavailable())
                    ):
                        raise
                    asked = figures(error).asked or 0
                else:
                    if failures > 1:
                        table.learn(self._key, in_use if fits else _IN_POOL)
                    return self._add_results(result)
                args = ()
                table.measure()
                if failures:  # The first retry changes nothing, since a shortage may have passed.
                    shortage = 2 * shortage or max(asked, table.margin // 4, SMALLEST)
                    may_fit = self._may_evict and failures < _MAX_FAILURES
                    has_room = may_fit and table.make_room(table.in_use - shortage, self._operands)
                    ceiling = table.in_use + self._bytes_to_fetch() if has_room else _IN_POOL
        finally:
            self._mark_operands()
            for page in self._written:
                page.table.update(page)

    def _written_pages(self) -> list[Page]:
        call = self._call
        targets = on_gpu([call.targets(), [call.args[index] for index in call.traits.statistics]], [])
        storages = {id(target.untyped_storage()) for target in targets}
        written = [page for page in self._operands if id(page.storage()) in storages]
        for page in written:
            page.table.drop_copy(page)
        return written

    def _largest_operand(self) -> int:
        """A guess at the size of the results, for a call that is new."""
        operands = (one for one in self._call.args if isinstance(one, Tensor) and is_dense(one))
        return 0 if self._call.traits.written else max((one.nbytes for one in operands), default=0)

    # Before an attempt.

    def _prepare(self, ceiling: float) -> tuple[tuple[Any, ...], bool]:
        """Make room, and fetch. Returns the arguments to use, and whether the results go to the GPU."""
        table = self._table
        table.spare = min(table.spare, table.limit - table.in_use - self._result_bytes)
        if not self._has_offloaded_operand and table.in_use <= ceiling:
            return self._call.args, True
        is_doomed = ceiling == _IN_POOL or self._result_bytes > table.capacity
        # A new storage that is written to will be used again, as a sum that starts from zeros is.
        written = () if self._call.traits.over_lists or is_doomed else self._written
        returning = [one for one in written if one.is_offloaded and one.is_new and not one.is_immovable]
        if self._may_evict:
            coming = self._bytes_to_fetch() + sum(page.size for page in returning)
            table.make_room((table.limit if is_doomed else ceiling) - coming, self._operands)
        is_small = self._result_bytes < SMALLEST
        fits = not is_doomed and (self._may_evict or is_small or table.in_use <= ceiling)
        args = list(self._call.args)
        try:
            for page in returning:
                if table.in_use + page.size <= ceiling:
                    table.move_to_gpu(page)
                    wait_for_other_threads()
            self._fetch_into(args, ceiling if fits else None)
        except torch.OutOfMemoryError:
            if fits:  # Otherwise it reads the rest in place.
                raise
        return tuple(args), fits or table.pool.why_unavailable() is not None

    def _to_fetch(self) -> Iterator[tuple[int, Page, Tensor]]:
        """The arguments that are offloaded, and are better read from a copy. Each comes with its position."""
        if not (self._has_offloaded_operand and self._access.reads_often):
            return
        for position, value in enumerate(self._call.args):
            if isinstance(value, Tensor) and value.is_cuda and is_dense(value) and value.numel():
                page = self._table.pages.get(id(value.untyped_storage()))
                if page is None or not page.is_offloaded or page.is_immovable or page in self._written:
                    continue
                if not (value.is_conj() or value.is_neg() or value.is_quantized):
                    yield position, page, value

    def _bytes_to_fetch(self) -> int:
        wanted = ((page, one) for _, page, one in self._to_fetch() if not self._table.copy_for(page, one))
        return sum(
            stop - start for start, stop in {page: span_of(one, page.size) for page, one in wanted}.values()
        )

    def _fetch_into(self, args: list[Any], ceiling: float | None) -> None:
        """With a `ceiling`, it also begins to fetch what the next operators will need."""
        table, latest = self._table, None
        for position, page, tensor in self._to_fetch():
            start, stop = span_of(tensor, page.size)
            copy = table.copy_for(page, tensor)
            if copy is not None or table.in_use + stop - start <= table.limit:
                latest = page if copy is None or copy.version is None else latest
                args[position] = table.use_copy(page, tensor)
        if latest is not None and ceiling is not None:
            try:
                table.prefetch_after(latest, ceiling, self._operands)
            except torch.OutOfMemoryError:
                table.learn(self._key, table.in_use)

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
        if self._has_offloaded_operand:
            copies = {id(page.copy.storage) for page in self._operands if page.copy is not None}
            if any(id(one.untyped_storage()) in copies for one in on_gpu([result], [])):
                return call.run()  # It has returned a view after all, which must be one of the original.
        return result

    def _attempt_in_pool(self, args: tuple[Any, ...]) -> Any:
        """If the host is full too, the error should be the GPU's."""
        try:
            if self._call.traits.atomic:
                return self._table.pool.run(partial(self._attempt, args), 4 * self._largest_operand())
        except RuntimeError as error:
            if not is_oom(error):
                raise
        return self._attempt(args)

    # After an attempt.

    def _mark_operands(self) -> None:
        """Many kernels ask for a writable pointer only to read. An extension's may write unannounced."""
        for page, tensor in self._operands.items():
            if not (page.is_immovable or page in self._written or is_copy_on_write(tensor)):
                if self._call.operator.namespace != "aten":
                    page.table.drop_copy(page)
                page.mark(tensor)

    def _add_results(self, result: Any) -> Any:
        table, total = self._table, 0
        for tensor in () if self._call.traits.written else on_gpu((result,), []):
            storage = tensor.untyped_storage()
            if id(storage) not in table.pages and all(
                one.untyped_storage() is not storage for one in self._tensors
            ):
                total += (size := storage.nbytes())
                is_worth_it = size >= SMALLEST or (table.pool.counts.reserved and table.pool.note(storage))
                if is_worth_it and storage.resizable() and tensor.get_device() == table.device.index:
                    table.add(storage, table.generation, tensor)
        if len(_result_sizes) >= _MAX_SIZES:
            _result_sizes.clear()
        _result_sizes[self._key] = total
        return result


def _shape_given(args: tuple[Any, ...]) -> Hashable:
    """The shape that a factory is asked for, or that of a tensor which comes from the CPU."""
    for value in args[:2]:
        if type(value) is list and value and type(value[0]) is int:
            return tuple(value)
    has_shape = args and isinstance(args[0], Tensor) and not (is_lazy(args[0]) or args[0].is_nested)
    return args[0].shape if has_shape else None


class Pager:
    """A pager is idle, which costs an operator little, until memory runs out or `activate` is called.

    Args:
        on_oom: Is called with the first OOM.
    """

    def __init__(self, on_oom: Callable[[BaseException], None]) -> None:
        self._on_oom = on_oom
        self.is_active = self.has_met_oom = False
        self._made: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()  # While it was idle.

    def activate(self) -> None:
        with lock, torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            if self.is_active:
                return
            self.is_active = True
            _active_pagers.add(self)
            for table in [table for table in list(page_tables.values()) if table.pages]:
                self._prepared(table)

    def deactivate(self) -> None:
        """What is offloaded stays so. This leaves some room on the GPU for the code that comes next."""
        with lock, torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            was_active, self.is_active = self.is_active, False
            _active_pagers.discard(self)
            for table in list(page_tables.values()) if was_active and not _active_pagers else ():
                if table.is_active:
                    try:
                        if table.pool.counts.in_use:
                            table.make_room(table.limit, keep=())
                    finally:
                        table.deactivate()

    def run(self, call: Call) -> Any:
        """The call must be on plain tensors. An OOM comes through only if the host cannot help."""
        if access_of(call.traits).is_view:
            return call.run()
        if call.traits.over_lists and call.may_fail_midway():
            return call.run_unrolled(self._run_one)
        return self._run_one(call)

    def allocating(self, allocate: Callable[[], T]) -> T:
        """Call code that allocates on a GPU without any operator, and may be repeated."""
        try:
            return allocate()
        except torch.OutOfMemoryError as error:
            if (index := figures(error).gpu) is None:
                raise
            self._note(error)
            table = page_table_of(torch.device("cuda", index))
            if table.pool.why_unavailable():
                raise
        self.activate()
        with lock, torch._C._DisableTorchDispatch():
            self._prepared(table)
            try:
                result = allocate()
            except torch.OutOfMemoryError:
                try:
                    result = table.pool.run(allocate, guess=0)
                except torch.OutOfMemoryError:
                    result = allocate()  # The host is full too, and the error should be the GPU's.
            for storage in [result] if isinstance(result, UntypedStorage) else cuda_storages([result]):
                table.update(table.pages.get(id(storage)) or table.add(storage, table.generation))
            return result

    def _run_one(self, call: Call) -> Any:
        with torch._C.DisableTorchFunction():
            if call.traits.collective:
                return self._communicate(call)
            if not self.is_active and (result := self._run_while_idle(call)) is not _FAILED:
                return result
            tensors = on_gpu(call.kwargs.values(), on_gpu(call.args, []))
            if (device := device_of(call, tensors)) is None:
                return call.run()
            with lock:
                table = self._prepared(page_tables.get(device.index) or page_table_of(device))
                return Operation(table, call, tensors).run(partial(self._can_retry, call, device))

    def _communicate(self, call: Call) -> Any:
        """A collective cannot run twice. So it is found out beforehand whether its buffer will fit."""
        if not (tensors := on_gpu(call.args, [])):
            return call.run()
        device, size = tensors[0].device, total_bytes(tensors) * access_of(call.traits).flattens
        buffer = partial(torch.empty, size, dtype=torch.uint8, device=device)
        if lacks_room := is_offloaded(self.allocating(buffer)):
            with lock:
                page_table_of(device).make_room(0, keep=())
            lacks_room = is_offloaded(self.allocating(buffer))
        if self.is_active:
            with lock:
                table = self._prepared(page_table_of(device))
                table.begin_call()
                for page in filter(None, (table.pages.get(id(one.untyped_storage())) for one in tensors)):
                    table.keep_in_place(page)  # The collective goes on in the background.
                if lacks_room:
                    return table.pool.from_free_blocks(call.run)
        return call.run()  # Without the lock, since it may wait for a rank that waits for another thread.

    def _run_while_idle(self, call: Call) -> Any:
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
        self.activate()
        return _FAILED

    def _prepared(self, table: PageTable) -> PageTable:
        if not table.is_active:
            with torch._C._DisableTorchDispatch():
                table.activate()
        if self._made:
            table.adopt_later(self._made)
            self._made = weakref.WeakSet()
        return table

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
