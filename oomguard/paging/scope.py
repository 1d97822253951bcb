"""Puts code under the pager, for as long as a `with` block lasts."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, _pop_mode

from oomguard.introspection.operators import OperatorMode, uncompiled, without_modes
from oomguard.introspection.schemas import Call
from oomguard.introspection.tensors import kind_overrides_dispatch
from oomguard.memory.nvml import has_visible_card
from oomguard.paging import unseen
from oomguard.paging.card import cards, is_anything_away
from oomguard.paging.pager import Pager

_NOTHING = nullcontext()


class _Paging(OperatorMode):
    """Hands each operator to a `Pager`. It lies beneath all other modes, which see only the originals."""

    is_pager = True

    def __init__(self, pager: Pager, at_once: bool, stays_compiled: bool) -> None:
        super().__init__()
        self.pager, self._at_once, self._stays_compiled = pager, at_once, stays_compiled
        self._installed = ExitStack()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(op, torch._ops.OpOverload) or FakeTensor in types:
            return op(*args, **(kwargs or {}))
        if types and any(map(kind_overrides_dispatch, types)):
            return NotImplemented  # The subclass then calls plain operators, which come here.
        return self.pager.run(Call(op, args, kwargs or {}))

    def install(self) -> None:
        is_short = self._at_once or is_anything_away()
        with ExitStack() as stack:
            if is_short or not self._stays_compiled:
                stack.enter_context(uncompiled())  # Compiled code allocates without any operator.
                stack.enter_context(unseen.tensors_from_data(current_pager))
            stack.enter_context(unseen.storage_methods(current_pager))
            with without_modes():
                self.__enter__()  # type: ignore[no-untyped-call]
            stack.callback(self._leave_stack)
            stack.callback(self.pager.close)
            if is_short:
                self.pager.open()
            self._installed = stack.pop_all()

    def uninstall(self) -> None:
        self._installed.close()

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
        at_once: Page from the start. Otherwise it stands by until memory runs out, unless a tensor is away.
        stays_compiled: Leave compiled code so while it stands by, though an OOM in there comes through.
    """
    if (mode := _current()) is not None:
        if at_once:
            mode.pager.open()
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
            for card in list(cards.values()):
                card.forget_if_unused()


def paused() -> AbstractContextManager[None]:
    """Let OOMs through, for code that has quicker remedies."""
    mode = _current()
    return _NOTHING if mode is None else _paused(mode)


@contextmanager
def _paused(mode: _Paging) -> Iterator[None]:
    mode.uninstall()
    try:
        yield
    finally:
        mode.install()


def current_pager() -> Pager | None:
    return None if (mode := _current()) is None else mode.pager


def _current() -> _Paging | None:
    modes = _get_current_dispatch_mode_stack() if torch._C._len_torch_dispatch_stack() else ()
    return next((mode for mode in modes if isinstance(mode, _Paging)), None)


@cache
def _has_cuda() -> bool:
    """This leaves the process free to fork. torch's own count asks CUDA wherever it cannot use NVML."""
    return (torch.backends.cuda.is_built() and has_visible_card()) or torch.cuda.device_count() > 0


def _leave_in_child() -> None:
    """A DataLoader worker cannot use CUDA, and would only be slowed down."""
    with without_modes(keep=lambda mode: isinstance(mode, _Paging)):
        if _current() is not None:
            _pop_mode()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)
