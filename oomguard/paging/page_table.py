"""A `PageTable` decides which storages lie on one GPU, and which in its host pool.

It has one `Page` for each storage that may move. While the pager is active, each of them is marked as
copy-on-write, with no other owner. That costs nothing, and torch clears the mark when anything asks for a
writable pointer. So a mark that is cleared between two operators shows that a kernel of Triton or of an
extension has the address. That storage never moves again, nor does one that is in a collective or shared with
another process.
"""

from __future__ import annotations

import math
import weakref
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from oomguard.diagnostics.device import usage
from oomguard.diagnostics.recognise import is_oom
from oomguard.model_index import indexed
from oomguard.paging.pointers import ObjectScan, cuda_storages, wait_for_other_threads
from oomguard.paging.pool import (
    HostPool,
    address_of,
    as_tensor,
    is_anything_offloaded,
    is_in_pool,
    lock,
    move_to_new_block,
)
from oomguard.tensors import extent_of, is_copy_on_write, is_in_backward
from oomguard.writes import add_missing_kernels, version

SMALLEST = 1024  # A smaller storage would free hardly anything.
_ALIGNMENT = 512  # Kernels are chosen by the alignment of their operands.
# The pager leaves this much of the GPU to cuDNN, NCCL and whatever else allocates unseen.
_MARGIN_SHARE, _LARGEST_MARGIN = 1 / 32, 2**30
# Up to this share of the GPU, a copy that was used lately stays before a storage does.
_COPIES_SHARE = 1 / 4
_LATELY = 128  # Operators.
_PREFETCH_SHARE, _PREFETCHED_PAGES = 1 / 8, 4
_MEASURED_EVERY = 64  # Operators. In between, only what the pager knows of is counted.
# An `ObjectScan` is worth its time once this much more of the GPU holds unknown storages.
_UNKNOWN_SHARE = 1 / 16
_MAX_CEILINGS = 4096


@dataclass
class Copy:
    """This is a copy on the GPU of an offloaded storage, or of a part of it. Operators only ever read it."""

    storage: UntypedStorage
    start: int
    stream: Any  # The one that uses it.
    arrival: Any = None  # For a copy that is made ahead: an event for which that stream has yet to wait.
    version: int | None = None  # Of the tensor that last used it.
    used_at: int = 0

    def covers(self, start: int, stop: int) -> bool:
        return self.start <= start and stop <= self.start + self.storage.nbytes()

    def wait(self) -> None:
        if self.arrival is not None:
            self.stream.wait_event(self.arrival)
            self.arrival = None

    def view_like(self, tensor: Tensor) -> Tensor:
        offset = tensor.storage_offset() - self.start // tensor.itemsize
        return tensor.new_empty(0).set_(self.storage, offset, tensor.shape, tensor.stride())


class Page:
    """A page is what a table knows of one storage, which it does not keep alive.

    Attributes:
        generation: The table's when an operator made it under the pager. None for any other storage.
        is_immovable: Somebody may have its address.
        is_reused: It is fetched again and again, as a weight is, and unlike an activation.
        followers: The page that was fetched next: outside a backward pass, and inside one.
    """

    size = fetches = 0
    is_offloaded = is_immovable = is_reused = False
    copy: Copy | None = None

    def __init__(
        self, table: PageTable, storage: weakref.ref[UntypedStorage], generation: int | None
    ) -> None:
        self.table, self.storage, self.generation = table, storage, generation
        self.followers: list[weakref.ref[Page] | None] = [None, None]

    @property
    def is_new(self) -> bool:
        """Whether an operator has made it since the pager last became active."""
        return self.generation == self.table.generation

    def mark(self, tensor: Tensor | None = None) -> None:
        """No dispatch mode may be on. It is quicker with a tensor that views the storage."""
        if not self.is_immovable and (storage := self.storage()) is not None:
            try:
                torch._lazy_clone(as_tensor(storage) if tensor is None else tensor)
            except RuntimeError:  # Another process shares its memory, for one.
                self.is_immovable = True

    def unmark(self) -> None:
        if (storage := self.storage()) is not None:
            address_of(storage)

    def is_marked(self) -> bool:
        return (storage := self.storage()) is not None and is_copy_on_write(as_tensor(storage))


def span_of(tensor: Tensor, size: int) -> tuple[int, int]:
    """The bytes to copy for this tensor: those that it views, or its storage's `size` if that is most."""
    start, stop = (index * tensor.itemsize for index in extent_of(tensor))
    start -= start % _ALIGNMENT
    return (0, size) if 2 * (stop - start) > size else (start, stop)


page_tables: dict[int, PageTable] = {}  # By index, those that anything has asked for.


def page_table_of(device: torch.device) -> PageTable:
    index = indexed(device).index
    return page_tables.get(index) or page_tables.setdefault(index, PageTable(torch.device("cuda", index)))


def bytes_moved() -> int:
    """By all copies between a GPU and its pool so far."""
    return sum(table.bytes_moved for table in page_tables.values())


def is_offloaded(tensor: Tensor) -> bool:
    return is_anything_offloaded() and any(map(is_in_pool, cuda_storages([tensor])))


class PageTable:
    """This tracks the pages of one GPU and the room on it. It is active while any pager is.

    While it is active, operators that read an offloaded storage get a copy, and the storage stays on the
    host. So weights that are only read cross the bus one way, and an address that was right once stays right.

    Attributes:
        ceilings: For each call that has run out of memory, the bytes in use at which it then succeeded.
        stalls: While it is a list, it gets a pair of CUDA events around each wait for a copy.
        limit: The bytes that the pager lets be in use: all that this process can take, less a `margin`.
        spare: The least room that was left while it was last active.
        generation: How often it has become active.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.pool = device, HostPool(device)
        self.pages: dict[int, Page] = {}  # By the `id` of their storage.
        self.ceilings: dict[Hashable, float] = {}
        self.stalls: list[tuple[Any, Any]] | None = None
        self.is_active = False
        self.generation = self.bytes_moved = self.capacity = self.margin = self.limit = 0
        self.spare = math.inf
        # Those that could leave and those that have a copy, the least recently used first.
        self._on_gpu: OrderedDict[Page, None] = OrderedDict()
        self._copied: OrderedDict[Page, None] = OrderedDict()
        self._page_bytes = self._copy_bytes = self._other_bytes = self._clock = 0
        self._unknown_at_scan: float = -math.inf
        self._last_out: weakref.ref[Page] | None = None
        self._last_in: list[weakref.ref[Page] | None] = [None, None]
        self._stream: Any = None
        self._side_stream: Any = None
        self._must_synchronize = self._has_moved_older = False
        self._made_unwatched: Iterable[UntypedStorage] = ()

    @property
    def in_use(self) -> int:
        return self._other_bytes + self._page_bytes + self._copy_bytes

    def offloaded(self) -> list[Page]:
        return [page for page in list(self.pages.values()) if page.is_offloaded]

    @contextmanager
    def stalling(self) -> Iterator[None]:
        """Surround what makes the current stream wait for the bus."""
        if (stalls := self.stalls) is None:
            yield
            return
        stream = torch.cuda.current_stream(self.device)
        start = stream.record_event(torch.cuda.Event(enable_timing=True))
        yield
        stalls.append((start, stream.record_event(torch.cuda.Event(enable_timing=True))))

    # Moves outside the pager.

    def offload(self, storages: Iterable[UntypedStorage], skip_scan: bool = False) -> list[Page]:
        """Move these to the host, and return those that have gone.

        `skip_scan` is for storages whose address no kernel keeps, such as a step's gradients and outputs.
        """
        with lock, torch._C._DisableTorchDispatch():
            wanted = [one for one in storages if self._could_move(one) and not is_in_pool(one)]
            if not wanted or self.pool.why_unavailable():
                return []
            unknown = [one for one in wanted if id(one) not in self.pages]
            scan = ObjectScan() if unknown and not skip_scan else None
            for storage in unknown:
                if scan is None or scan.may_move(storage, is_training_state=True):
                    self.add(storage, None)
            pages = [page for one in wanted if (page := self.pages.get(id(one))) is not None]
            with self._synchronized():
                return [page for page in pages if self._evict(page)]

    def bring_back(self, pages: Iterable[Page]) -> list[Page]:
        """Return this table's among them to the GPU, up to one that does not fit. Returns those that came."""
        with lock:
            wanted = [one for one in pages if one.table is self and one.is_offloaded and not one.is_immovable]
            if not wanted:
                return []
            scan = None if self.is_active else ObjectScan()
            with self._synchronized(), torch._C._DisableTorchDispatch():
                for page in wanted:
                    if scan and (storage := page.storage()) is not None:
                        page.is_immovable = not scan.may_move(storage, is_training_state=True)
                    try:
                        self.move_to_gpu(page)
                    except RuntimeError as error:
                        if not is_oom(error):
                            raise
                        break
            return [page for page in wanted if not page.is_offloaded]

    @contextmanager
    def _synchronized(self) -> Iterator[None]:
        """Surround moves. Another stream or thread may be writing to the storages, or read them next."""
        torch.cuda.synchronize(self.device)
        yield
        torch.cuda.synchronize(self.device)
        wait_for_other_threads()

    def bring_back_if_ample(self) -> None:
        """For code that has no probes: all comes back if the pager last left twice the room for it."""
        if not self.is_active and 0 < 2 * self.pool.counts.in_use <= self.spare < math.inf:
            self.bring_back(self.offloaded())

    def tidy_up(self, by_recent_peak: bool = False) -> None:
        """Give the host back what is no longer needed."""
        with lock:
            if not self.is_active:
                self.pool.trim_if_wasteful(by_recent_peak)
            self.forget_if_unused()

    def forget_if_unused(self) -> None:
        with lock:
            if not self.is_active and not self.pool.counts.reserved:
                for key in [key for key, page in list(self.pages.items()) if not page.is_immovable]:
                    self._remove(key)
                self.ceilings, self._unknown_at_scan = {}, -math.inf

    # While a pager is active.

    def activate(self) -> None:
        self.generation, self.spare, self._last_out = self.generation + 1, math.inf, None
        self._stream, self._has_moved_older = torch.cuda.current_stream(self.device), False
        add_missing_kernels(self.device)  # They show another thread's `foreach` writes.
        if self.pool.counts.reserved:
            self.pool.allow_for_fraction()  # The user may have set another.
        self.pool.borrowers.add(self)
        pages, self.is_active = list(self.pages.values()), True
        for page in pages:
            self.update(page)
        self.measure()

    def deactivate(self) -> None:
        for page in list(self.pages.values()):
            self.drop_copy(page)  # From here on a write would go unseen.
            if not page.is_immovable and not page.is_marked():
                self.keep_in_place(page)
            page.unmark()
        self.is_active, self._made_unwatched = False, ()
        self.pool.borrowers.discard(self)
        if self._must_synchronize:
            self._must_synchronize = False
            torch.cuda.synchronize(self.device)

    def adopt_later(self, storages: Iterable[UntypedStorage]) -> None:
        """Add these to the next `ObjectScan`. Autograd may hold them where Python cannot find them."""
        self._made_unwatched, self._unknown_at_scan = storages, -math.inf

    def begin_call(self) -> None:
        """Order all streams as one, so that a move on any of them is safe for the others."""
        self._clock += 1
        if self._clock % _MEASURED_EVERY == 0:
            self.measure()
        if torch._C._cuda_getCurrentRawStream(self.device.index) != self._stream.cuda_stream:
            for page in list(self._copied):
                self.drop_copy(page)
            earlier, self._stream = self._stream, torch.cuda.current_stream(self.device)
            self._stream.wait_stream(earlier)
            self._must_synchronize = True

    def measure(self) -> None:
        used, _, capacity, _ = usage(self.device)
        if capacity > 1.05 * self.capacity:
            self.ceilings.clear()
        self.capacity, self.margin = capacity, min(int(capacity * _MARGIN_SHARE), _LARGEST_MARGIN)
        self.limit = capacity - self.margin
        self._other_bytes = used - self._page_bytes - self._copy_bytes

    def learn(self, call: Hashable, ceiling: float) -> None:
        if len(self.ceilings) >= _MAX_CEILINGS:
            self.ceilings.clear()
        self.ceilings[call] = ceiling

    # Pages.

    def add(self, storage: UntypedStorage, generation: int | None, tensor: Tensor | None = None) -> Page:
        reference = weakref.ref(storage, partial(self._remove, id(storage)))
        page = self.pages[id(storage)] = Page(self, reference, generation)
        self.update(page, tensor)
        if generation is None and not page.is_offloaded:
            self._other_bytes -= page.size
        return page

    def update(self, page: Page, tensor: Tensor | None = None) -> None:
        """Read the page's size and place afresh, and mark it."""
        if (storage := page.storage()) is None:
            return
        self._page_bytes -= page.size * (not page.is_offloaded)
        page.size = storage.nbytes()
        page.is_offloaded = bool(self.pool.counts.reserved) and self.pool.note(storage)
        self._page_bytes += page.size * (not page.is_offloaded)
        if self.is_active:
            page.mark(tensor)
        if page.is_offloaded or page.is_immovable or page.size < SMALLEST:
            self._on_gpu.pop(page, None)
        else:
            self._on_gpu.setdefault(page)

    def touch(self, page: Page) -> None:
        if page in self._on_gpu:
            self._on_gpu.move_to_end(page)

    def keep_in_place(self, page: Page) -> None:
        page.is_immovable = True
        page.unmark()  # The allocator would ignore `record_stream`.
        self._on_gpu.pop(page, None)
        self.drop_copy(page)

    def move_to_gpu(self, page: Page) -> None:
        if (storage := page.storage()) is not None and page.is_offloaded and not page.is_immovable:
            self.drop_copy(page)
            try:
                move_to_new_block(storage)
            finally:
                self.update(page)
            self.bytes_moved += page.size

    def make_room(self, ceiling: float, keep: Collection[Page]) -> bool:
        """Free memory until no more than `ceiling` is in use. False if nothing could be freed."""
        if self.in_use <= ceiling:
            return False
        self.measure()
        self._find_older_storages()
        before, moved = self.in_use, 0
        for page in self._eviction_order(keep) if before > ceiling else ():
            if page.is_offloaded:
                self.drop_copy(page)
            else:
                moved += self._evict(page)
            if self.in_use <= ceiling:
                break
        if moved:
            wait_for_other_threads()
        return self.in_use < before

    # Copies.

    def copy_for(self, page: Page, tensor: Tensor) -> Copy | None:
        """The copy that this tensor can use, if there is one."""
        copy = page.copy
        is_stale = copy is not None and copy.version not in (None, version(tensor))
        if copy is not None and (is_stale or not copy.covers(*span_of(tensor, page.size))):
            self.drop_copy(page)
        return page.copy

    def use_copy(self, page: Page, tensor: Tensor) -> Tensor:
        """A tensor on the GPU with the same values. It is fetched if need be."""
        copy = page.copy or self._fetch(page, *span_of(tensor, page.size))
        if copy.version is None:
            self._note_order(page)
        if copy.arrival is not None:
            with self.stalling():
                copy.wait()
        copy.version, copy.used_at = version(tensor), self._clock
        self._copied.move_to_end(page)
        return copy.view_like(tensor)

    def prefetch_after(self, page: Page, ceiling: float, keep: Collection[Page]) -> None:
        """Begin to fetch the pages that followed this one last time. Only weights may push others out."""
        in_backward, room = is_in_backward(), self.capacity * _PREFETCH_SHARE
        keep = set(keep)
        for _ in range(_PREFETCHED_PAGES):
            link = page.followers[in_backward]
            following = None if link is None else link()
            if following is None or following in keep or not following.is_offloaded or following.is_immovable:
                return
            page, room = following, room - following.size
            if page.size > self.capacity * _COPIES_SHARE:
                return
            keep.add(page)
            if page.copy is None and page.is_marked():
                if page.is_reused:
                    self.make_room(ceiling - page.size, keep)
                if self.in_use + page.size > ceiling:
                    return
                self._fetch(page, 0, page.size, ahead=True)
            if room < 0:
                return

    def drop_copy(self, page: Page) -> None:
        if (copy := page.copy) is not None:
            copy.wait()  # Or its memory would be handed on while it is still being filled.
            page.copy = None
            self._copied.pop(page, None)
            self._copy_bytes -= copy.storage.nbytes()

    def _fetch(self, page: Page, start: int, stop: int, ahead: bool = False) -> Copy:
        storage = page.storage()
        assert storage is not None
        target = torch.empty(stop - start, dtype=torch.uint8, device=self.device)
        copy = Copy(target.untyped_storage(), start, self._stream, used_at=self._clock)
        source = as_tensor(storage)
        if ahead:
            self._side_stream = side = self._side_stream or torch.cuda.Stream(self.device)
            side.wait_stream(self._stream)
            with torch.cuda.stream(side):
                target.copy_(source)
            copy.arrival = side.record_event()
        else:
            with self.stalling():
                target.copy_(source[start:stop])
        page.mark(source)  # The copy has asked for a pointer.
        page.copy, self._copied[page] = copy, None
        self._copy_bytes += stop - start
        self.bytes_moved += stop - start
        return copy

    def _note_order(self, page: Page) -> None:
        page.fetches += 1
        page.is_reused = page.fetches > 1 or not page.is_new
        if page.is_reused:
            in_backward = is_in_backward()
            if (link := self._last_in[in_backward]) and (earlier := link()) and earlier is not page:
                earlier.followers[in_backward] = weakref.ref(page)
            self._last_in[in_backward] = weakref.ref(page)

    # Eviction.

    def _eviction_order(self, keep: Collection[Page]) -> Iterator[Page]:
        """Dropping a copy costs nothing now, but one that was used lately is likely to be used again."""
        for page in list(self._copied):
            if (copy := page.copy) is not None and page not in keep:
                are_many = copy.version is not None and self._copy_bytes > self.capacity * _COPIES_SHARE
                if are_many or self._clock - copy.used_at > _LATELY:
                    yield page
        while (first := next((page for page in self._on_gpu if page not in keep), None)) is not None:
            yield first
            if first in self._on_gpu:  # The host has no room for it.
                break
        yield from (page for page in list(self._copied) if page not in keep)

    def _evict(self, page: Page) -> int:
        if (storage := page.storage()) is None or page.is_immovable or page.is_offloaded:
            return 0
        if self.is_active and not page.is_marked():
            self.keep_in_place(page)
            return 0
        if self.is_active and not page.is_new and not self._has_moved_older:
            torch.cuda.synchronize(self.device)  # It may be in use on a stream that the pager has not seen.
            self._has_moved_older = self._must_synchronize = True
        try:
            with self.stalling():
                self.pool.take(storage)
        finally:
            self.update(page)
        if page.is_offloaded and page.is_new:  # The backward pass will need them in the opposite order.
            page.followers[True], self._last_out = self._last_out, weakref.ref(page)
        self.bytes_moved += page.size * page.is_offloaded
        return page.size * page.is_offloaded

    def _find_older_storages(self) -> None:
        """Find the storages that are older than the pager. They will be the first to leave."""
        has_grown = self._other_bytes >= self._unknown_at_scan + self.capacity * _UNKNOWN_SHARE
        if not has_grown or self.pool.why_unavailable():
            return
        scan = ObjectScan()
        found = {id(one): one for one in (*scan.storages, *self._made_unwatched) if id(one) not in self.pages}
        self._made_unwatched = ()
        for storage in reversed(found.values()):
            may_move = self._could_move(storage) and scan.may_move(storage)
            if may_move and (page := self.add(storage, None)) in self._on_gpu:
                self._on_gpu.move_to_end(page, last=False)
        self._unknown_at_scan = self._other_bytes

    def _could_move(self, storage: UntypedStorage) -> bool:
        return storage.device == self.device and storage.nbytes() > 0 and storage.resizable()

    def _remove(self, key: int, _: object = None) -> None:
        if (page := self.pages.pop(key, None)) is not None:
            self.drop_copy(page)
            self._on_gpu.pop(page, None)
            self._page_bytes -= page.size * (not page.is_offloaded)
