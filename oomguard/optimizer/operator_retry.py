"""Runs an action so that an OOM never reaches it.

The OOM is caught at the operator that raised it, which has written nothing yet if it is one of torch's.
Storages that the operator does not need are offloaded, it runs again, and the action carries on unaware.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, repeat
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from oomguard.errors import CannotRecover
from oomguard.introspection.operators import uncompiled
from oomguard.introspection.tensors import PLAIN_TENSORS
from oomguard.memory.recognise import is_oom
from oomguard.optimizer.backup import Backup
from oomguard.optimizer.host_state import HostState
from oomguard.optimizer.offload import HostOffload, OffloadPolicy
from oomguard.optimizer.operators import Call, storages_in, tensors_in
from oomguard.optimizer.replay import CompletedWrites

T = TypeVar("T")
Args = tuple[Any, ...]

MAX_WAITS = 16  # For one action. Each ends with memory that came back, and was taken again.
# These functions read the tensors in a list without telling the dispatcher.
_READ_LISTS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
# Given plain tensors and numbers, each of these returns a new result or, with "_", makes one write, last.
_ARITHMETIC = "abs add addcdiv addcmul clamp clone copy div item lerp matmul mean mul neg sign sqrt sub sum"
_ATOMIC_NAMES = [name for stem in _ARITHMETIC.split() for name in (stem, f"{stem}_")]
_ATOMIC = {name: [getattr(owner, name, None) for owner in (Tensor, torch)] for name in _ATOMIC_NAMES}
_NUMBERS = frozenset({bool, int, float})
_PLAIN_ARGUMENTS = PLAIN_TENSORS | _NUMBERS


class OperatorRetry(TorchDispatchMode, TorchFunctionMode):
    """Runs one action, and retries each operator in it that runs out of memory.

    `backup` rolls the action back if it cannot be finished, and `policy` says whether tensors may be
    offloaded. In a replay, `completed` holds the writes that the bare run has made, which are left out.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        on_oom: Callable[[BaseException], None],
        wait: Callable[[], bool],
        host_state: HostState,
        backup: Backup | None,
        policy: OffloadPolicy | None,
        completed: CompletedWrites | None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._optimizers, self._host_state = optimizers, host_state
        self._offload, self._backup = HostOffload(optimizers, host_state.budget), backup or Backup()
        self._policy, self._completed = policy or OffloadPolicy(), completed
        self._on_oom, self._wait = on_oom, wait
        self._modes = ExitStack()
        self._met_oom = self._failed_while_paused = False
        self._may_be_offloaded = False  # Each call must first get its operands back.
        self._effects = 0  # Operators so far that must not run twice.
        self._move_count, self._waits_left = 1, MAX_WAITS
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
            self._bring_all_back()
            return result
        except BaseException as error:
            if self._fatal is None and (self._failed_while_paused or not is_oom(error)):
                self._offload.bring_back_what_fits()
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the action's temporaries.
            oom = self._fatal or error
            raise self._give_up(oom) from oom
        finally:
            self._fatal = None

    def call_paused(self, function: Callable[[], T]) -> T:
        """Call other code in the middle of the action, without the modes and with nothing offloaded."""
        self._modes.close()
        try:
            self._bring_all_back()
            self._failed_while_paused = True
            result = function()
            self._failed_while_paused = False
            return result
        finally:
            self._enter_modes()

    def _enter_modes(self) -> None:
        self._may_be_offloaded |= self._offload.borrow_state()
        self._modes.enter_context(uncompiled())  # Or operators would be hidden.
        for mode in (TorchFunctionMode, TorchDispatchMode):
            mode.__enter__(self)
            self._modes.push(partial(mode.__exit__, self))

    def __torch_function__(self, function: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        """Cover what bypasses the dispatcher: `torch.tensor`, Python numbers made tensors, raw pointers."""
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):  # Such as `.grad` and `.shape`, which touch no data.
            return function(*args)
        if function in _ATOMIC.get(name, ()) and self._may_skip_dispatch(args, kwargs):
            try:
                with torch._C._DisableTorchDispatch():
                    result = function(*args, **kwargs)
                if name[-1] != "_":
                    self._offload.note_results(result, args, allocated=True)
                return result
            except Exception as error:
                if not is_oom(error):
                    raise
                self._note_oom(error)
        operands = (args, kwargs) if name in _READ_LISTS else [one for one in args if isinstance(one, Tensor)]
        if name == "data_ptr":
            self._offload.pin(operands)
            self._backup.is_complete = False
        return self._retrying(partial(function, *args, **kwargs), operands, repeatable=name != "backward")

    def _may_skip_dispatch(self, args: Args, kwargs: dict[str, Any]) -> bool:
        """Whether an atomic function can do without the dispatch mode, which costs most of the time."""
        return (
            not (self._may_be_offloaded or self._completed)
            and not (self._backup.is_complete or self._policy.undecided)
            and _PLAIN_ARGUMENTS.issuperset(map(type, args))
            and _NUMBERS.issuperset(map(type, kwargs.values()))
            and torch._C._len_torch_dispatch_stack() == 1  # Nobody else's mode would be skipped.
            and not torch._C._are_functorch_transforms_active()  # Under `vmap`, a result has no storage.
        )

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if types:
            if FakeTensor in types:  # A DTensor is working out the shape of a result.
                return op(*args, **(kwargs or {}))
            if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
                return NotImplemented  # A DTensor then calls local operators, which can be retried alone.
        call = Call(op, args, kwargs or {})
        if self._policy.undecided:
            self._policy.observe(call)
        if not call.traits.over_lists:
            return self._run_operator(call)
        if not (self._may_be_offloaded or self._completed or call.may_fail_midway()):
            try:
                return self._run_operator(call, retry=False)
            except Exception as error:
                if not is_oom(error) or call.traits.written:
                    raise
                self._note_oom(error)
        results = [self._run_operator(single) for single in call.unrolled()]
        return tensors_in(results) if call.traits.returns else None

    def _run_operator(self, call: Call, retry: bool = True) -> Any:
        traits, operands = call.traits, (call.args, call.kwargs)
        self._effects += not traits.repeatable
        if traits.written:
            if self._completed and self._completed.skips(call):
                return call.targets()[0] if traits.returns else None
            if self._backup.is_complete:
                self._retrying(partial(self._back_up, call), operands)
        elif self._completed and (saved := self._completed.saved_result(call)) is not None:
            return saved
        run = call.run if traits.atomic else partial(self._run_once, call)
        result = self._retrying(run, operands) if retry else run()
        if traits.collective:
            self._offload.pin([operands, result])  # It may go on in the background.
        if not traits.written:
            self._offload.note_results(result, operands, traits.allocates)
        return result

    def _run_once(self, call: Call) -> Any:
        try:
            return call.run()
        except Exception as error:
            if is_oom(error):
                self._fatal, self._interrupted = error, call.operator.name()
            raise

    def _back_up(self, call: Call) -> None:
        for target in call.targets():
            if target.layout is not torch.strided:
                self._backup.is_complete = False
            elif self._backup.is_complete and not self._offload.is_new(target.untyped_storage()):
                self._backup.before_write(target.untyped_storage(), self._met_oom)

    def _retrying(self, call: Callable[[], T], operands: Sequence[Any] | None, repeatable: bool = True) -> T:
        """Call with the tensors in `operands` in place, again and again while more room can be made.

        With `None` for `operands`, the call needs every tensor in place, so none is offloaded for it.
        """
        effects, ways = self._effects, None
        while True:
            try:
                if self._may_be_offloaded:
                    self._offload.bring_back_for_call(storages_in(operands or ()))
                return call()
            except Exception as error:
                if not is_oom(error) or self._fatal is not None:
                    raise
                self._note_oom(error)
                if not repeatable or self._effects != effects or (ways and not next(ways, False)):
                    self._fatal = error
                    raise
            ways = ways or self._ways_to_make_room(operands)  # The first retry has only an emptied cache.

    def _note_oom(self, error: BaseException) -> None:
        if not self._met_oom:
            self._met_oom = self._may_be_offloaded = True
            self._on_oom(error)
            self._offload.empty_cache()

    def _ways_to_make_room(self, operands: Sequence[Any] | None) -> Iterator[bool]:
        """Make some room before each value that is yielded, until there is no way left."""
        if operands is not None and self._policy.allowed:
            while self._offload.move_to_host(self._move_count, keep=storages_in(operands)):
                self._move_count *= 2  # A failed allocation is slow on a GPU, so few should be enough.
                yield True
            # The operands themselves may lie so that they leave no block large enough.
            if self._offload.move_to_host(sys.maxsize, keep=()):
                self._offload.empty_cache()
                yield True
        if operands is None and self._leave_state_on_host():
            yield True
        while self._waits_left > 0:
            self._waits_left -= 1
            yield self._wait()

    def _bring_all_back(self) -> None:
        if self._may_be_offloaded:
            self._offload.hand_back_state()
            attempts = chain([self._offload.bring_all_back], repeat(self._offload.repack))
            self._retrying(lambda: next(attempts)(), None)

    def _leave_state_on_host(self) -> bool:
        """For state that does not fit beside the parameters and their gradients."""
        if has_left := self._offload.hand_back_state(
            list(filter(self._host_state.may_move, self._optimizers))
        ):
            self._host_state.retreat()
        return has_left

    def _give_up(self, oom: BaseException) -> CannotRecover:
        self._note_oom(oom)
        traceback.clear_frames(oom.__traceback__)
        restored = self._backup.restore(self._offload)
        self._offload.bring_back_what_fits()
        outcome = "are as they were before it" if restored else "may be partly updated"
        return CannotRecover(
            f"{self._reason()} The weights and the optimizer's state {outcome}. A smaller batch cannot help: "
            "use an optimizer with less state, shard it with FSDP2, or free memory on the device.",
            torn=not restored,
        )

    def _reason(self) -> str:
        if name := self._interrupted:
            return f"Memory ran out inside `{name}`, which is not torch's and cannot be run twice."
        if not self._policy.allowed:
            return "The update does not fit, and this optimizer's tensors cannot be moved to CPU memory."
        return "The update does not fit, even with all that it can spare moved to the host."
