"""Lets torch's own optimizers, clipping and GradScaler run bare, and finishes them after an OOM.

An action that failed halfway is replayed: it runs again, without the writes that it has made. A tensor's
version counts the writes to it, so noting the versions is all that a healthy run costs. This suits an action
that makes the same writes in the same order every time, and none of whose later writes needs a value that
an earlier one overwrote.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain, compress
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, optim
from torch.amp import GradScaler
from torch.autograd.graph import increment_version
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from oomguard.errors import CannotRecover
from oomguard.introspection.schemas import Call, storages_in, tensors_in
from oomguard.introspection.tensors import PLAIN_TENSORS, gradients_of, parameters_of, versions_of
from oomguard.introspection.writes import is_counted
from oomguard.patching import patched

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
