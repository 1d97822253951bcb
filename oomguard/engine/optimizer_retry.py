"""Runs an action so that an OOM never reaches it.

The OOM is caught at the operator that raised it, which has written nothing yet if it is one of torch's.
It runs again, on a GPU under the pager, and the action carries on unaware.
"""

from __future__ import annotations

import gc
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import chain, compress
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage, optim
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.amp import GradScaler
from torch.autograd.graph import increment_version
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from oomguard.compiling import uncompiled
from oomguard.diagnostics.device import release
from oomguard.diagnostics.host_limits import host_budget
from oomguard.diagnostics.recognise import is_oom
from oomguard.errors import CannotRecover
from oomguard.model_index import gpus_in_use
from oomguard.operators import Call, storages_in, tensors_in
from oomguard.paging import scope
from oomguard.paging.host_tensors import read_bytes, write_bytes
from oomguard.paging.pager import Pager
from oomguard.paging.scope import current_pager
from oomguard.patching import patched
from oomguard.tensors import (
    PLAIN_TENSORS,
    gradients_of,
    is_counted,
    kind_overrides_dispatch,
    parameters_of,
    versions_of,
)

# Rolls back an action that cannot be finished, so that a checkpoint may still be written.

# The most that is copied to the host before any OOM, in case one comes.
PRECAUTION_BYTES = 256 * 2**20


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


# Lets torch's own optimizers, clipping and GradScaler run bare, and finishes them after an OOM.
#
# An action that failed halfway is replayed: it runs again, without the writes that it has made. A tensor's
# version counts the writes to it, so noting the versions is all that a healthy run costs. This suits an
# action that makes the same writes in the same order every time, and none of whose later writes needs a value
# that an earlier one overwrote.

Update = Callable[..., Any]  # A class's `step` as it is written, before torch adds the hooks.

PROVED_DEVICES = ("cpu", "cuda")  # A contract test proves that each write is counted once on these.
SCALERS = (GradScaler, torch.cuda.amp.GradScaler)
# These meet the terms above wherever they allocate. In the others, such as Adadelta and Rprop, a
# later write depends on a value that an earlier one overwrote.
REPLAYABLE = frozenset(
    {optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam}
    | {optim.RMSprop, optim.Adagrad, optim.ASGD, optim.Adafactor}
)
_TRUSTED_BASES = REPLAYABLE | {Optimizer, object}
# What their `step` looks up on the optimizer. A subclass that defines any of it may change the step.
STEP_METHODS = frozenset(
    {"_init_group", "_optimizer_step_code", "__getattr__", "__getattribute__"}
    | {"_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"}
)
STEP_ATTRIBUTES = STEP_METHODS | {"defaults", "param_groups", "state", "grad_scale", "found_inf"}
# The known wrappers around `step`, by module and name, each with the variable that holds what it wraps.
_WRAPPERS = {
    ("torch.optim.optimizer", "wrapper"): "func",  # Calls the hooks.
    ("torch.optim.lr_scheduler", "wrapper"): "func",  # Sets a flag.
    ("accelerate.optimizer", "patched_step"): "method",  # Sets a flag.
}
# A built-in `step` is written in one of `_MODULES`, under a decorator that switches gradients off.
_DECORATORS = ("torch.optim.optimizer", "torch.utils._contextlib")
_MODULES = frozenset(vars(kind)["__init__"].__module__ for kind in REPLAYABLE)


def is_replayable(optimizer: Optimizer) -> bool:
    """Whether it is one of `REPLAYABLE`, or of a subclass that changes nothing that `step` looks up."""
    kinds = set(type(optimizer).__mro__)
    return (
        not kinds.isdisjoint(REPLAYABLE)
        and all(vars(kind).keys().isdisjoint(STEP_ATTRIBUTES) for kind in kinds - _TRUSTED_BASES)
        and vars(optimizer).keys().isdisjoint(STEP_METHODS)
        and not optimizer.defaults.get("differentiable")
    )


def has_hooks(optimizer: Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def with_update_routed(step: Any, through: Callable[..., Any]) -> Callable[..., Any] | None:
    """A copy of `step` that calls `through(update, optimizer, ...)` in place of torch's `Update`.

    The copy runs the wrappers' own code, so hooks are called exactly as usual. Returns `None` if `step`
    has an unknown wrapper, or is not a built-in optimizer's.
    """
    if type(step) is MethodType:
        function = with_update_routed(step.__func__, through)
        return function and MethodType(function, step.__self__)
    if type(step) is not FunctionType:
        return None
    code, module = step.__code__, step.__globals__.get("__name__", "")
    if (variable := _WRAPPERS.get((module, code.co_name))) not in code.co_freevars:
        written_in = getattr(vars(step).get("__wrapped__"), "__globals__", {}).get("__name__")
        return partial(through, step) if module in _DECORATORS and written_in in _MODULES else None
    cells, index = list(step.__closure__ or ()), code.co_freevars.index(variable)
    wrapped = with_update_routed(cells[index].cell_contents, through)
    cells[index] = CellType(wrapped)
    return wrapped and FunctionType(code, step.__globals__, closure=tuple(cells))


def are_plain(tensors: Iterable[Tensor]) -> bool:
    """False for DTensors, whose versions miss some writes and whose operators may communicate."""
    return PLAIN_TENSORS.issuperset(map(type, tensors))


def creates_state(optimizer: Optimizer) -> bool:
    """Whether a built-in optimizer's next step is the first for some parameter."""
    state, groups = optimizer.state, optimizer.param_groups
    if isinstance(optimizer, optim.SGD):  # Unlike the others, it takes a state that a user has begun to fill.
        moving = (one for group in groups if group["momentum"] != 0 for one in group["params"])
        return any(
            one.grad is not None and state.get(one, {}).get("momentum_buffer") is None for one in moving
        )
    parameters = [group["params"] for group in groups]
    if len(state) == sum(map(len, parameters)) and all(state.values()):
        return False
    with_state = set(map(id, compress(state, state.values())))  # A tensor's own hash is a Python call.
    return bool(gradients_of([one for one in chain(*parameters) if id(one) not in with_state]))


def written_by_step(optimizer: Optimizer) -> list[Tensor] | None:
    """The tensors whose versions tell how far a built-in step has come, or `None` if they cannot."""
    fused = {bool(group.get("fused")) for group in optimizer.param_groups}
    written = parameters_of(optimizer)
    if fused == {True}:
        copies = written[0].is_cpu and not all(map(Tensor.is_contiguous, written))  # The kernel allocates.
        return None if copies else [state["step"] for state in optimizer.state.values() if "step" in state]
    if isinstance(optimizer, optim.Adafactor) and len(set(map(Tensor.data_ptr, written))) < len(written):
        return None  # Parameters share memory, so one's norm is taken after a write to the other.
    if isinstance(optimizer, optim.SGD) and any(group["nesterov"] for group in optimizer.param_groups):
        written += gradients_of(written)
    written += gc.get_referents(*optimizer.state.values())  # The values in those dicts, four times as fast.
    return written if fused == {False} and are_plain(written) else None


def norms_needed(optimizer: Optimizer) -> list[Tensor]:
    """The parameters whose norms a replay needs: Adafactor takes them before its weight decay."""
    if not isinstance(optimizer, optim.Adafactor):
        return []
    decayed = (group["params"] for group in optimizer.param_groups if group["weight_decay"] != 0)
    return [parameter for parameter in chain(*decayed) if parameter.grad is not None]


def one_parameter_at_a_time(optimizer: Optimizer) -> AbstractContextManager[None]:
    """Give each parameter a group of its own, so that only one parameter's temporaries are alive at a time.

    Unlike `foreach=False` this runs the same kernels, so ranks that do it and ranks that do not round alike.
    """
    groups = []
    for group in optimizer.param_groups:
        # Adafactor takes a whole group's default epsilon from the first dtype that it meets.
        default_epsilon = isinstance(optimizer, optim.Adafactor) and group["eps"][0] is None
        if default_epsilon and len({parameter.dtype for parameter in group["params"]}) > 1:
            groups.append(group)
        else:
            groups += [{**group, "params": [parameter]} for parameter in group["params"]]
    return patched(optimizer, "param_groups", groups)


def unscales_at_once(scaler: GradScaler, optimizer: Optimizer) -> bool:
    """Whether unscaling allocates only before its first write. It allocates anew for each device."""
    parameters = parameters_of(optimizer)
    is_known = type(scaler) in SCALERS and are_plain(parameters)
    return is_known and len(set(map(Tensor.get_device, parameters))) == 1


class CompletedWrites:
    """Tells a replay which writes the bare run has made: the first so many to `tensors`.

    `versions` are those of `tensors` before that run. `norms` holds, by `id`, the norms from before it of
    any tensors whose norm the action takes and uses after a write to them.
    """

    def __init__(self, tensors: Sequence[Tensor], versions: list[int], norms: dict[int, Tensor]) -> None:
        self.writes_left = 0
        for tensor, before, after in zip(tensors, versions, versions_of(tensors), strict=True):
            if before != after == tensor._version:
                self.writes_left += after - before
                increment_version(tensor)  # Views of one buffer share a version, which must count once.
        self._storages, self._tensor_ids = set(storages_in(tensors)), set(map(id, tensors))
        self._norms = norms
        self._skipped_last = False

    def saved_result(self, call: Call) -> Tensor | None:
        """What this call returned in the bare run, if it takes one of the saved norms."""
        is_norm = call.operator is torch.ops.aten.linalg_vector_norm.default and call.args[1:] in ((), (2,))
        return self._norms.pop(id(call.args[0]), None) if is_norm else None

    def skips(self, call: Call) -> bool:
        """Whether the bare run made this write. Ask once about each, in order, with lists unrolled."""
        if call.operator.name().startswith("aten::_fused_"):
            return self._skips_fused(call)
        target = call.targets()[0]
        if id(target) not in self._tensor_ids and self._storages.isdisjoint(storages_in([target])):
            return False  # A temporary, which has to be computed again.
        if not is_counted(call.operator) or id(target) in self._norms:  # Or its norm was taken another way.
            raise CannotRecover(
                f"The update ran out of memory, and there is no telling whether its `{call.operator}` had "
                f"run by then. The guard does not support torch {torch.__version__}'s version of this "
                "optimizer: upgrade oomguard.",
                torn=True,
            )
        self._skipped_last = self.writes_left > 0
        self.writes_left -= self._skipped_last
        return self._skipped_last

    def _skips_fused(self, call: Call) -> bool:
        """A fused kernel changes no version. But it rarely allocates, so it ran if its step counters did."""
        copies = any(tensor.is_cpu and not tensor.is_contiguous() for tensor in tensors_in(call.args))
        if copies or "sgd" in call.operator.name():  # SGD has no counters.
            raise CannotRecover(
                "A fused optimizer ran out of memory, with no sign of how far it came. Use fused=False.",
                torn=True,
            )
        return self._skipped_last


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
        self._modes.enter_context(scope.storage_methods(current_pager))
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
