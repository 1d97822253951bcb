"""Runs an action so that an OOM never reaches it.

The OOM is caught at the operator that raised it, which has written nothing yet if it is one of torch's.
It runs again, on a GPU under the pager, and the action carries on unaware.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from oomguard.errors import CannotRecover
from oomguard.introspection.devices import gpus_in_use
from oomguard.introspection.operators import uncompiled
from oomguard.introspection.schemas import Call, storages_in
from oomguard.introspection.tensors import PLAIN_TENSORS, kind_overrides_dispatch
from oomguard.memory.device import release
from oomguard.memory.recognise import is_oom
from oomguard.optimizer.backup import Backup
from oomguard.optimizer.replay import CompletedWrites
from oomguard.paging import unseen
from oomguard.paging.pager import Pager
from oomguard.paging.scope import current_pager

T = TypeVar("T")
Args = tuple[Any, ...]

MAX_WAITS = 16  # For one action. Each ends with memory that came back, and was taken again.
# These functions allocate without telling the dispatcher.
_FROM_DATA = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
# Given plain tensors and numbers, each of these returns a new result or, with "_", makes one write, last.
_ARITHMETIC = "abs add addcdiv addcmul clamp clone copy div item lerp matmul mean mul neg sign sqrt sub sum"
_ATOMIC_NAMES = [name for stem in _ARITHMETIC.split() for name in (stem, f"{stem}_")]
_ATOMIC = {name: [getattr(owner, name, None) for owner in (Tensor, torch)] for name in _ATOMIC_NAMES}
_NUMBERS = frozenset({bool, int, float})
_PLAIN_ARGUMENTS = PLAIN_TENSORS | _NUMBERS


class OperatorRetry(TorchDispatchMode, TorchFunctionMode):
    """Runs one action, and retries each operator in it that runs out of memory.

    `backup` rolls the action back if it cannot be finished. In a replay, `completed` holds the writes that
    the bare run has made, which are left out. `pages_at_once` is for an action that is known not to fit.
    """

    def __init__(
        self,
        on_oom: Callable[[BaseException], None],
        wait: Callable[[], bool],
        pager: Pager,
        backup: Backup | None,
        completed: CompletedWrites | None,
        pages_at_once: bool,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_oom, self._wait, self._pager = on_oom, wait, pager
        self._backup, self._completed = backup or Backup(), completed
        self._modes = ExitStack()
        self._met_oom = self._failed_while_paused = False
        self._can_page = current_pager() is None  # Or the OOMs that come here are those it could not help.
        self.has_paged = pages_at_once and self._can_page
        self._effects = 0  # Operators so far that must not run twice.
        self._waits_left = MAX_WAITS
        self._fatal: BaseException | None = None  # The OOM at which the retry gave up.
        self._interrupted: str | None = None  # An extension's operator that may have made half its writes.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo is off for the whole action, so torch need not switch it off for each operator.

    def run(self, action: Callable[[], T]) -> T:
        try:
            with self._modes:
                self._enter_modes()
                result = action()
            if self._fatal is not None:
                raise self._fatal  # The action caught it, and did something else than without a limit.
            return result
        except BaseException as error:
            if self._fatal is None and (self._failed_while_paused or not is_oom(error)):
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the action's temporaries.
            oom = self._fatal or error
            raise self._give_up(oom) from oom
        finally:
            self._fatal = None

    def call_paused(self, function: Callable[[], T]) -> T:
        """Call other code in the middle of the action, without the modes and the pager."""
        self._modes.close()
        try:
            self._failed_while_paused = True
            result = function()
            self._failed_while_paused = False
            return result
        finally:
            self._enter_modes()

    def _enter_modes(self) -> None:
        self._modes.enter_context(uncompiled())  # Or operators would be hidden.
        for mode in (TorchFunctionMode, TorchDispatchMode):
            mode.__enter__(self)
            self._modes.push(partial(mode.__exit__, self))
        if self.has_paged:
            self._begin_paging()

    def _begin_paging(self) -> None:
        self.has_paged = True
        self._modes.enter_context(unseen.storage_methods(current_pager))
        self._modes.callback(self._pager.close)
        self._pager.open()

    def __torch_function__(self, function: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        """Cover what bypasses the dispatcher: `torch.tensor`, Python numbers made tensors, raw pointers."""
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):  # Such as `.grad` and `.shape`, which touch no data.
            return function(*args)
        if function in _ATOMIC.get(name, ()) and self._may_skip_dispatch(args, kwargs):
            try:
                with torch._C._DisableTorchDispatch():
                    return function(*args, **kwargs)
            except Exception as error:
                if not is_oom(error):
                    raise
                self._note_oom(error)
        if name == "data_ptr":
            self._backup.is_complete = False
        call = partial(function, *args, **kwargs)
        if name in _FROM_DATA:
            return self._retrying(lambda: self._pager.allocating(call) if self.has_paged else call())
        return self._retrying(call, repeatable=name != "backward")

    def _may_skip_dispatch(self, args: Args, kwargs: dict[str, Any]) -> bool:
        """Whether an atomic function can do without the dispatch mode, which costs most of the time."""
        return (
            not (self._met_oom or self.has_paged or self._completed or self._backup.is_complete)
            and _PLAIN_ARGUMENTS.issuperset(map(type, args))
            and _NUMBERS.issuperset(map(type, kwargs.values()))
            and torch._C._len_torch_dispatch_stack() == 1  # Nobody else's mode would be skipped.
            and not torch._C._are_functorch_transforms_active()  # Under `vmap`, a result has no storage.
        )

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if types:
            if FakeTensor in types:  # A DTensor is working out the shape of a result.
                return op(*args, **(kwargs or {}))
            if any(map(kind_overrides_dispatch, types)):
                return NotImplemented  # A DTensor then calls local operators, which can be retried alone.
        call = Call(op, args, kwargs or {})
        if not call.traits.over_lists:
            return self._run_operator(call)
        if not (self._met_oom or self._completed or call.may_fail_midway()):
            try:
                return self._run_operator(call, retry=False)
            except Exception as error:
                if not is_oom(error) or call.traits.written:
                    raise
                self._note_oom(error)
        return call.run_unrolled(self._run_operator)

    def _run_operator(self, call: Call, retry: bool = True) -> Any:
        traits = call.traits
        self._effects += not traits.repeatable
        if traits.written:
            if self._completed and self._completed.skips(call):
                return call.targets()[0] if traits.returns else None
            if self._backup.is_complete:
                self._retrying(partial(self._back_up, call))
        elif self._completed and (saved := self._completed.saved_result(call)) is not None:
            return saved
        result = self._retrying(partial(self._run_once, call)) if retry else self._run_once(call)
        if self._backup.is_complete and traits.allocates and not traits.written:
            self._backup.new_storages.update(storages_in([result]))
        return result

    def _run_once(self, call: Call) -> Any:
        try:
            return self._pager.run(call) if self.has_paged else call.run()
        except Exception as error:
            if is_oom(error) and not call.traits.atomic:
                self._fatal, self._interrupted = error, call.operator.name()
            raise

    def _back_up(self, call: Call) -> None:
        for target in call.targets():
            if target.layout is not torch.strided:
                self._backup.is_complete = False
            elif self._backup.is_complete and target.untyped_storage() not in self._backup.new_storages:
                self._backup.before_write(target.untyped_storage(), self._met_oom)

    def _retrying(self, call: Callable[[], T], repeatable: bool = True) -> T:
        """Call again and again, while more room can be made."""
        effects, ways = self._effects, None
        while True:
            try:
                return call()
            except Exception as error:
                if not is_oom(error) or self._fatal is not None:
                    raise
                self._note_oom(error)
                if not repeatable or self._effects != effects or (ways and not next(ways, False)):
                    self._fatal = error
                    raise
            ways = ways or self._ways_to_make_room()  # The first retry has only an emptied cache.

    def _note_oom(self, error: BaseException) -> None:
        if not self._met_oom:
            self._met_oom = True
            self._on_oom(error)
            for device in gpus_in_use():
                release(device)

    def _ways_to_make_room(self) -> Iterator[bool]:
        """Make some room before each value that is yielded, until there is no way left."""
        if self._can_page and not self.has_paged and gpus_in_use():
            self._begin_paging()
            yield True
        while self._waits_left > 0:
            self._waits_left -= 1
            yield self._wait()

    def _give_up(self, oom: BaseException) -> CannotRecover:
        self._note_oom(oom)
        traceback.clear_frames(oom.__traceback__)
        restored = self._backup.restore()
        outcome = "are as they were before it" if restored else "may be partly updated"
        return CannotRecover(
            f"{self._reason()} The weights and the optimizer's state {outcome}. A smaller batch cannot help: "
            "use an optimizer with less state, shard it with FSDP2, or free memory on the device.",
            torn=not restored,
        )

    def _reason(self) -> str:
        if name := self._interrupted:
            return f"Memory ran out inside `{name}`, which is not torch's and cannot be run twice."
        return "The update does not fit."
