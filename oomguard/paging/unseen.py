"""Shows the pager the allocations that no dispatch mode sees: `torch.tensor`, `torch.load` and `deepcopy`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import UntypedStorage

from oomguard.paging.card import cards
from oomguard.paging.pager import Pager
from oomguard.paging.pool import address_of, lock

FindPager = Callable[[], Pager | None]

_C: Any = torch._C
# A stage of the dispatcher that nothing else uses. It is passed only on a thread that asks for it.
_STAGE = "TESTING_ONLY_GenericMode"
# These take an address only to tell storages apart, when they save them.
_SAVERS = ("torch.serialization", "safetensors", "huggingface_hub", "transformers", "accelerate.utils")
_scopes: list[FindPager] = []


@contextmanager
def tensors_from_data(find_pager: FindPager) -> Iterator[None]:
    """`torch.tensor` builds its result on the CPU, and hides the copy to the GPU from dispatch modes."""
    _register(find_pager)
    key = _C._dispatch_key_parse(_STAGE)
    was_included = _C._dispatch_tls_is_dispatch_key_included(key)
    # torch's own guard would put back every key, though the pager may end inside another mode's block.
    _C._dispatch_tls_set_dispatch_key_included(key, True)
    try:
        yield
    finally:
        _C._dispatch_tls_set_dispatch_key_included(key, was_included)


@cache
def _register(find_pager: FindPager) -> list[Any]:
    """Returns the libraries, which must stay alive."""
    key = _C._dispatch_key_parse(_STAGE)
    operator, stage = torch.ops.aten.empty_strided.default, _C.DispatchKeySet(key)

    def empty_strided(*args: Any, **kwargs: Any) -> Any:
        allocate = partial(operator, *args, **kwargs)
        is_hidden = _C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.Python)
        with _C._ExcludeDispatchKeyGuard(stage), _C.DisableTorchFunction():
            return pager.allocating(allocate) if is_hidden and (pager := find_pager()) else allocate()

    # `torch.cond` and FlexAttention have a dispatcher of their own, which must pass this stage too.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for higher_order in torch._ops._higher_order_ops.values():
        higher_order.fallthrough(key)
    others, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _STAGE)
    own.impl(operator, empty_strided, _STAGE)
    return [others, own]


@contextmanager
def storage_methods(find_pager: FindPager) -> Iterator[None]:
    """Storages are allocated and resized without any operator."""
    with lock:
        if not _scopes:
            UntypedStorage.__new__ = staticmethod(_new)  # type: ignore[assignment]
            UntypedStorage.resize_, UntypedStorage.data_ptr = _resize, _data_ptr  # type: ignore[assignment]
        _scopes.append(find_pager)
    try:
        yield
    finally:
        with lock:
            _scopes.pop()
            if not _scopes:
                del UntypedStorage.__new__, UntypedStorage.resize_, UntypedStorage.data_ptr


def _allocating(allocate: Callable[[], Any]) -> Any:
    pager = _scopes[-1]() if _scopes else None
    return allocate() if pager is None else pager.allocating(allocate)


def _new(kind: type, *args: Any, **kwargs: Any) -> Any:
    return _allocating(partial(_C.StorageBase.__new__, kind, *args, **kwargs))


def _resize(storage: UntypedStorage, size: int) -> Any:
    with lock:
        card = cards.get(storage.device.index) if storage.is_cuda else None
        if card is not None and (page := card.pages.get(id(storage))) is not None:
            card.keep_in_place(page)  # Whoever frees and refills a storage, as FSDP2 does, manages it.
        try:
            return _allocating(partial(_C.StorageBase.resize_, storage, size))
        finally:
            if card is not None and page is not None:
                card.update(page)  # It is immovable, and so is not marked.


def _data_ptr(storage: UntypedStorage) -> int:
    """Saving a model must not keep all its weights in place for good."""
    caller = sys._getframe(1)
    if caller.f_globals.get("__name__") == "torch.storage":  # A `TypedStorage` passes the call on.
        caller = caller.f_back or caller
    card = cards.get(storage.device.index) if storage.is_cuda else None
    if card is None or not card.is_open or not caller.f_globals.get("__name__", "").startswith(_SAVERS):
        return address_of(storage)
    with lock, _C._DisableTorchDispatch():
        page = card.pages.get(id(storage))
        was_marked, address = page is not None and page.is_marked(), address_of(storage)
        if page is not None and was_marked:
            page.mark()
        return address
