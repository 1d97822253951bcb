"""`OperatorRetry` runs an action so that an OOM never reaches it.

The OOM is caught at the operator that raised it, which has written nothing yet if it is one of torch's. On a
GPU the pager then finds room for it. If that fails too, or on another device, it runs again after a wait for
memory. An action that cannot finish is rolled back if a `Backup` allows, so that the run can be saved.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from oomguard.compiling import uncompiled
from oomguard.diagnostics.device import release
from oomguard.diagnostics.failure import clear_frames
from oomguard.diagnostics.host_limits import host_budget
from oomguard.diagnostics.recognise import is_oom
from oomguard.engine.optimizer_replay import Progress
from oomguard.errors import CannotRecover
from oomguard.host_copies import read_bytes, write_bytes
from oomguard.model_index import gpus_in_use
from oomguard.operators import Call, storages_in
from oomguard.paging.pager import Pager
from oomguard.paging.scope import current_pager, dispatch, storage_methods
from oomguard.tensors import PLAIN_TENSORS

T = TypeVar("T")
Args = tuple[Any, ...]

# The most that is copied to the host before any OOM, in case one comes.
PRECAUTION_BYTES = 256 * 2**20
MAX_WAITS = 16  # For one action. Each ends with memory that came back, and was taken again.
# These functions allocate without telling the dispatcher.
_FROM_DATA = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
# Given plain tensors and numbers, each of these returns a new result or, with "_", makes one write, last.
_ARITHMETIC = "abs add addcdiv addcmul clamp clone copy div item lerp matmul mean mul neg sign sqrt sub sum"
_ATOMIC_NAMES = [name for stem in _ARITHMETIC.split() for name in (stem, f"{stem}_")]
_ATOMIC = {name: [getattr(owner, name, None) for owner in (Tensor, torch)] for name in _ATOMIC_NAMES}
_NUMBERS = frozenset({bool, int, float})
_PLAIN_ARGUMENTS = PLAIN_TENSORS | _NUMBERS


class Backup:
    """An empty backup, which can roll an action back only until that overwrites something."""

    def __init__(self, is_complete: bool = True) -> None:
        self.is_complete = is_complete  # It holds everything that the action has changed.
        self.new_storages: WeakSet[UntypedStorage] = WeakSet()  # Writes to these need no undoing.

    def before_write(self, storage: UntypedStorage, met_oom: bool) -> None:
        """Is called before each write to a storage that is older than the action."""
        self.is_complete = False

    def restore(self) -> bool:
        """Roll back, and return whether everything is now as it was before the action."""
        return self.is_complete


class FirstStepBackup(Backup):
    """Copies what a step overwrites while it creates optimizer state, which may turn out never to fit."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        changing: list[dict[Any, Any]] = [vars(optimizer), *optimizer.param_groups]
        changing += [optimizer.state, *optimizer.state.values()]
        changing += [value for value in vars(optimizer).values() if isinstance(value, dict)]
        self._dicts = [(current, dict(current)) for current in changing]
        self._originals: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()
        self._copied_bytes = 0

    def before_write(self, storage: UntypedStorage, met_oom: bool) -> None:
        if storage in self._originals:
            return
        self._copied_bytes += storage.nbytes()
        if (met_oom or self._copied_bytes <= PRECAUTION_BYTES) and host_budget.take(storage.nbytes()):
            self._originals[storage] = read_bytes(storage)
        else:
            self.is_complete = False
            self._originals.clear()

    def restore(self) -> bool:
        for current, original in self._dicts:
            current.clear()
            current.update(original)
        for storage, content in self._originals.items():
            write_bytes(storage, content)
        # A new storage that is still alive is state kept somewhere else, such as in an inner optimizer.
        return self.is_complete and not self.new_storages


class OperatorRetry(TorchDispatchMode, TorchFunctionMode):
    """Runs one action, and retries each operator in it that runs out of memory.

    Args:
        on_oom: Is called with the first OOM.
        wait: Is called before giving up, and returns whether memory came back.
        replayed: For a replay, the writes that the first run has made, which are left out.
        pages_at_once: For an action that is known not to fit.
    """

    def __init__(
        self,
        on_oom: Callable[[BaseException], None],
        wait: Callable[[], bool],
        backup: Backup,
        replayed: Progress | None,
        pages_at_once: bool,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_oom, self._wait, self._backup, self._replayed = on_oom, wait, backup, replayed
        self._pages_at_once = pages_at_once
        self._modes = ExitStack()
        self._pager: Pager | None = None
        self.met_oom = self._failed_while_paused = False
        self._effects = 0  # Operators so far that must not run twice.
        self._waits_left = MAX_WAITS
        self._fatal: BaseException | None = None  # The OOM at which the retry gave up.
        self._reason = "The update does not fit."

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
            clear_frames(error)  # They hold the action's temporaries.
            oom = self._fatal or error
            raise self._give_up(oom) from oom
        finally:
            self._fatal = self._pager = None  # Either would keep the backup alive, in a cycle.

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
        # Under another pager, the OOMs that come here are those that it could not help.
        if torch.cuda.is_initialized() and current_pager() is None:
            self._pager = Pager(self._note_oom)
            self._modes.enter_context(storage_methods())
            self._modes.callback(self._pager.deactivate)
            if self._pages_at_once or self.met_oom:
                self._pager.activate()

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
        if name in _FROM_DATA and self._pager is not None:
            call = partial(self._pager.allocating, call)
        return self._retrying(call, repeatable=name != "backward")

    def _may_skip_dispatch(self, args: Args, kwargs: dict[str, Any]) -> bool:
        """Whether an atomic function can do without the dispatch mode, which costs most of the time."""
        return (
            not (self.met_oom or self._pages_at_once or self._replayed or self._backup.is_complete)
            and _PLAIN_ARGUMENTS.issuperset(map(type, args))
            and _NUMBERS.issuperset(map(type, kwargs.values()))
            and torch._C._len_torch_dispatch_stack() == 1  # Nobody else's mode would be skipped.
            and not torch._C._are_functorch_transforms_active()  # Under `vmap`, a result has no storage.
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        return dispatch(self._run_call, op, types, args, kwargs)

    def _run_call(self, call: Call) -> Any:
        """After an OOM, an operator over lists runs on one tensor at a time, so that each can be retried."""
        if not call.traits.over_lists:
            return self._run_operator(call)
        if not (self.met_oom or self._replayed or call.may_fail_midway()):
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
            if self._replayed and self._replayed.skips(call):
                return call.targets()[0] if traits.returns else None
            if self._backup.is_complete:
                self._retrying(partial(self._back_up, call))
        elif self._replayed and (saved := self._replayed.saved_result(call)) is not None:
            return saved
        result = self._retrying(partial(self._run_once, call)) if retry else self._run_once(call)
        if self._backup.is_complete and traits.allocates and not traits.written:
            self._backup.new_storages.update(storages_in([result]))
        return result

    def _run_once(self, call: Call) -> Any:
        try:
            return call.run() if self._pager is None else self._pager.run(call)
        except Exception as error:
            if is_oom(error) and not call.traits.atomic:
                self._fatal, name = error, call.operator.name()
                self._reason = (
                    f"Memory ran out inside `{name}`, which is not torch's and cannot be run twice."
                )
            raise

    def _back_up(self, call: Call) -> None:
        for target in call.targets():
            if target.layout is not torch.strided:
                self._backup.is_complete = False
            elif self._backup.is_complete and target.untyped_storage() not in self._backup.new_storages:
                self._backup.before_write(target.untyped_storage(), self.met_oom)

    def _retrying(self, call: Callable[[], T], repeatable: bool = True) -> T:
        """Call again after emptying the cache, and then for as long as memory comes back."""
        effects, has_failed = self._effects, False
        while True:
            try:
                return call()
            except Exception as error:
                if not is_oom(error) or self._fatal is not None:
                    raise
                self._note_oom(error)
                if not repeatable or self._effects != effects or (has_failed and not self._wait_for_memory()):
                    self._fatal = error
                    raise
            has_failed = True

    def _wait_for_memory(self) -> bool:
        self._waits_left -= 1
        return self._waits_left >= 0 and self._wait()

    def _note_oom(self, error: BaseException) -> None:
        if not self.met_oom:
            self.met_oom = True
            self._on_oom(error)
            for device in gpus_in_use():
                release(device)

    def _give_up(self, oom: BaseException) -> CannotRecover:
        self._note_oom(oom)
        clear_frames(oom)
        restored = self._backup.restore()
        outcome = "are as they were before it" if restored else "may be partly updated"
        return CannotRecover(
            f"{self._reason} The weights and the optimizer's state {outcome}. A smaller batch cannot help: "
            "use an optimizer with less state, shard it with FSDP2, or free memory on the device.",
            partly_updated=not restored,
        )
