"""`paging` and `offload` put the code of a `with` block under the pager.

A dispatch mode hands it each operator. Two patches show it the allocations that no dispatch mode sees: those
of `torch.tensor`, and those that `torch.load` and `deepcopy` make through a storage.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, _pop_mode

from oomguard import options
from oomguard.compiling import uncompiled
from oomguard.diagnostics.figures import figures
from oomguard.diagnostics.host_limits import host_budget
from oomguard.diagnostics.neighbours import has_visible_gpu
from oomguard.errors import OutOfRemedies, append_line
from oomguard.log import logger
from oomguard.operators import Call, OperatorMode, without_modes
from oomguard.paging.page_table import bytes_moved, page_tables
from oomguard.paging.pager import Pager
from oomguard.paging.pool import address_of, is_anything_offloaded, lock
from oomguard.patching import NO_CONTEXT
from oomguard.tensors import kind_overrides_dispatch
from oomguard.units import format_bytes

_C: Any = torch._C
# A stage of the dispatcher that nothing else uses. It is passed only on a thread that asks for it.
_STAGE = "TESTING_ONLY_GenericMode"
# These take an address only to tell storages apart, when they save them.
_SAVERS = ("torch.serialization", "safetensors", "huggingface_hub", "transformers", "accelerate.utils")
_SYNCHRONOUS_LOADING = "HF_DEACTIVATE_ASYNC_LOAD"
_storage_patches = 0  # How many blocks need the patched methods of `UntypedStorage`.


@contextmanager
def _tensors_from_data() -> Iterator[None]:
    """`torch.tensor` builds its result on the CPU, and hides the copy to the GPU from dispatch modes."""
    _register()
    key = _C._dispatch_key_parse(_STAGE)
    was_included = _C._dispatch_tls_is_dispatch_key_included(key)
    # torch's own guard would put back every key, though the pager may end inside another mode's block.
    _C._dispatch_tls_set_dispatch_key_included(key, True)
    try:
        yield
    finally:
        _C._dispatch_tls_set_dispatch_key_included(key, was_included)


@cache
def _register() -> list[Any]:
    """Returns the libraries, which must stay alive."""
    key = _C._dispatch_key_parse(_STAGE)
    operator, stage = torch.ops.aten.empty_strided.default, _C.DispatchKeySet(key)

    def empty_strided(*args: Any, **kwargs: Any) -> Any:
        allocate = partial(operator, *args, **kwargs)
        is_hidden = _C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.Python)
        with _C._ExcludeDispatchKeyGuard(stage), _C.DisableTorchFunction():
            return _allocating(allocate) if is_hidden else allocate()

    # `torch.cond` and FlexAttention have a dispatcher of their own, which must pass this stage too.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for higher_order in torch._ops._higher_order_ops.values():
        higher_order.fallthrough(key)
    others, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _STAGE)
    own.impl(operator, empty_strided, _STAGE)
    return [others, own]


@contextmanager
def storage_methods() -> Iterator[None]:
    """Storages are allocated and resized without any operator."""
    global _storage_patches
    with lock:
        if not _storage_patches:
            UntypedStorage.__new__ = staticmethod(_new)  # type: ignore[assignment]
            UntypedStorage.resize_, UntypedStorage.data_ptr = _resize, _data_ptr  # type: ignore[assignment]
        _storage_patches += 1
    try:
        yield
    finally:
        with lock:
            _storage_patches -= 1
            if not _storage_patches:
                del UntypedStorage.__new__, UntypedStorage.resize_, UntypedStorage.data_ptr


def _allocating(allocate: Callable[[], Any]) -> Any:
    pager = current_pager()
    return allocate() if pager is None else pager.allocating(allocate)


def _new(kind: type, *args: Any, **kwargs: Any) -> Any:
    return _allocating(partial(_C.StorageBase.__new__, kind, *args, **kwargs))


def _resize(storage: UntypedStorage, size: int) -> Any:
    with lock:
        table = page_tables.get(storage.device.index) if storage.is_cuda else None
        if table is not None and (page := table.pages.get(id(storage))) is not None:
            table.keep_in_place(page)  # Whoever frees and refills a storage, as FSDP2 does, manages it.
        try:
            return _allocating(partial(_C.StorageBase.resize_, storage, size))
        finally:
            if table is not None and page is not None:
                table.update(page)  # It is immovable, and so is not marked.


def _data_ptr(storage: UntypedStorage) -> int:
    """Saving a model must not keep all its weights in place for good."""
    caller = sys._getframe(1)
    if caller.f_globals.get("__name__") == "torch.storage":  # A `TypedStorage` passes the call on.
        caller = caller.f_back or caller
    table = page_tables.get(storage.device.index) if storage.is_cuda else None
    if table is None or not table.is_active or not caller.f_globals.get("__name__", "").startswith(_SAVERS):
        return address_of(storage)
    with lock, _C._DisableTorchDispatch():
        page = table.pages.get(id(storage))
        was_marked, address = page is not None and page.is_marked(), address_of(storage)
        if page is not None and was_marked:
            page.mark()
        return address


def dispatch(run: Callable[[Call], Any], op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Be the `__torch_dispatch__` of a mode that can `run` only plain operators, on plain tensors."""
    if not isinstance(op, torch._ops.OpOverload) or FakeTensor in types:  # A DTensor works out shapes so.
        return op(*args, **(kwargs or {}))
    if types and any(map(kind_overrides_dispatch, types)):
        return NotImplemented  # The subclass then calls plain operators, which come here.
    return run(Call(op, args, kwargs or {}))


class _Paging(OperatorMode):
    """This hands each operator to a `Pager`. It lies beneath all other modes, which see no copies."""

    is_pager = True

    def __init__(self, pager: Pager, at_once: bool, stays_compiled: bool) -> None:
        super().__init__()
        self.pager, self._at_once, self._stays_compiled = pager, at_once, stays_compiled
        self._installed = ExitStack()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(self.pager.run, op, types, args, kwargs)

    def install(self) -> None:
        is_short = self._at_once or is_anything_offloaded()
        with ExitStack() as stack:
            if is_short or not self._stays_compiled:
                stack.enter_context(uncompiled())  # Compiled code allocates without any operator.
                stack.enter_context(_tensors_from_data())
            stack.enter_context(storage_methods())
            with without_modes():
                self.__enter__()  # type: ignore[no-untyped-call]
            stack.callback(self._leave_stack)
            stack.callback(self.pager.deactivate)
            if is_short:
                self.pager.activate()
            self._installed = stack.pop_all()

    def uninstall(self) -> None:
        self._installed.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.uninstall()
        try:
            yield
        finally:
            self.install()

    def _leave_stack(self) -> None:
        with without_modes(keep=lambda mode: mode is self):
            if _current() is self:  # Not in a forked child.
                self.__exit__(None, None, None)


@contextmanager
def paging(
    on_oom: Callable[[BaseException], None] = lambda error: None,
    at_once: bool = False,
    stays_compiled: bool = False,
) -> Iterator[Pager | None]:
    """Run the block under a pager, or under the one that is there already. Without CUDA it does nothing.

    Args:
        on_oom: Is called with a new pager's first OOM.
        at_once: Page from the start. Else it is idle until memory runs out, if nothing is offloaded.
        stays_compiled: Leave compiled code so while it is idle, though an OOM in there comes through.
    """
    if (mode := _current()) is not None:
        if at_once:
            mode.pager.activate()
        yield mode.pager
    elif not _has_cuda():
        yield None
    else:
        mode = _Paging(Pager(on_oom), at_once, stays_compiled)
        mode.install()
        try:
            yield mode.pager
        finally:
            mode.uninstall()
            for table in list(page_tables.values()):
                table.forget_if_unused()


def paging_paused() -> AbstractContextManager[None]:
    """Let OOMs through, for code that has quicker remedies."""
    return NO_CONTEXT if (mode := _current()) is None else mode.paused()


def current_pager() -> Pager | None:
    return None if (mode := _current()) is None else mode.pager


def _current() -> _Paging | None:
    if not torch._C._len_torch_dispatch_stack():
        return None
    return next((mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, _Paging)), None)


@cache
def _has_cuda() -> bool:
    """This leaves the process free to fork. torch's own count asks CUDA wherever it cannot use NVML."""
    return (torch.backends.cuda.is_built() and has_visible_gpu()) or torch.cuda.device_count() > 0


def _leave_in_child() -> None:
    """A DataLoader worker cannot use CUDA, and would only be slowed down."""
    with without_modes(keep=lambda mode: isinstance(mode, _Paging)):
        if _current() is not None:
            _pop_mode()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)


@contextmanager
def offload(host_limit: int | str | None = None) -> Iterator[None]:
    """In this block, CUDA tensors that do not fit on their GPU lie in CPU memory, and the code runs on.

    They stay CUDA tensors, also after the block. They come back then only if there is ample room. A guard
    inside the block tries its faster remedies first. Without a CUDA device the block does nothing.

    Args:
        host_limit: The most CPU memory that this process may fill, such as "64GiB". By default, what the
            system's limits allow.
    """
    is_outermost, before = current_pager() is None, bytes_moved()
    block = paging(at_once=True)  # It owns the limit.
    host_budget.limit(block, options.host_limit("host_limit", host_limit))
    try:
        with block as pager, _loading_on_this_thread() if pager else NO_CONTEXT:
            yield
    except torch.OutOfMemoryError as error:
        if is_outermost and not isinstance(error, OutOfRemedies) and (reason := _why_not(error)):
            append_line(error, f"oomguard: {reason}")
        raise
    finally:
        host_budget.limit(block, None)
        for table in list(page_tables.values()) if is_outermost else ():
            table.bring_back_if_ample()
            table.tidy_up()
    if is_outermost and (moved := bytes_moved() - before):
        offloaded = format_bytes(sum(table.pool.counts.in_use for table in page_tables.values()))
        logger.info(f"oomguard: paging has moved {format_bytes(moved)}, and {offloaded} stays in CPU memory.")


@contextmanager
def _loading_on_this_thread() -> Iterator[None]:
    """Transformers would load a model on other threads, whose OOMs the pager does not see."""
    was_set = _SYNCHRONOUS_LOADING in os.environ
    os.environ.setdefault(_SYNCHRONOUS_LOADING, "1")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(_SYNCHRONOUS_LOADING, None)


def _why_not(error: BaseException) -> str | None:
    if (table := page_tables.get(-1 if (index := figures(error).gpu) is None else index)) is None:
        return None
    reason = table.pool.why_unavailable()
    return f"paging could not help, because {reason}." if reason else table.pool.shortfall
