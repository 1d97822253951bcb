"""Torch's own optimizers, clipping and GradScaler run unwatched, and are replayed after an OOM.

A replay runs the action again, without the writes that it has made. A tensor's version counts the writes to
it, so noting the versions is all that a healthy run costs. This suits an action that makes the same writes
in the same order every time, and none of whose later writes needs a value that an earlier one overwrote.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain, compress
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, UntypedStorage, optim
from torch.amp import GradScaler
from torch.autograd.graph import increment_version
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from oomguard.errors import CannotRecover
from oomguard.objects import contents_of
from oomguard.operators import Call, storages_in, tensors_in
from oomguard.patching import patched
from oomguard.tensors import PLAIN_TENSORS, parameters_of
from oomguard.writes import is_counted, versions_of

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
    if type(optimizer) not in REPLAYABLE:
        kinds = set(type(optimizer).__mro__)
        if kinds.isdisjoint(REPLAYABLE):
            return False
        if not all(STEP_ATTRIBUTES.isdisjoint(vars(kind)) for kind in kinds - _TRUSTED_BASES):
            return False
    return STEP_METHODS.isdisjoint(vars(optimizer)) and not optimizer.defaults.get("differentiable")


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
    is_filled: Iterable[object] = state.values()
    if isinstance(optimizer, optim.SGD):  # Unlike the others, it takes a state that a user has begun to fill.
        groups = [group for group in groups if group["momentum"] != 0]
        is_filled = [one.get("momentum_buffer") is not None for one in state.values()]
    if len(state) == sum([len(group["params"]) for group in optimizer.param_groups]) and all(is_filled):
        return False
    with_state = set(map(id, compress(state, is_filled)))  # A tensor's own hash is a Python call.
    return any(id(one) not in with_state and one.grad is not None for g in groups for one in g["params"])


def versions_show_progress(optimizer: Optimizer, parameters: Sequence[Tensor]) -> bool:
    """Whether versions can tell how far the next step of this built-in optimizer has come."""
    fused = {bool(group.get("fused")) for group in optimizer.param_groups}
    if fused == {True}:  # On a CPU, its kernel allocates a copy of what is not contiguous.
        return not parameters[0].is_cpu or all(map(Tensor.is_contiguous, parameters))
    if isinstance(optimizer, optim.Adafactor) and len(set(map(Tensor.data_ptr, parameters))) < len(
        parameters
    ):
        return False  # Parameters share memory, so one's norm is taken after a write to the other.
    return fused == {False} and are_plain(parameters) and are_plain(contents_of(*optimizer.state.values()))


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


class Progress:
    """Notes the versions of what an action will write, and tells a replay which of its writes were made.

    Args:
        written: What it writes, if it is not the step of an `optimizer`.

    Attributes:
        writes_left: After `count_writes`, how many of the replay's next writes the first run has made.
    """

    writes_left = 0
    _skipped_last = False

    def __init__(self, written: Sequence[Tensor] = (), optimizer: Any = None) -> None:
        self._optimizer = optimizer
        self._tensors, self._versions = list(written), versions_of(written)
        # By `id`, the norms from before the step that Adafactor uses after its weight decay.
        self._norms: dict[int, Tensor] = {}

    def following(self) -> AbstractContextManager[None]:
        """Note each group's tensors as the step lists them, which leaves out those without a gradient."""
        if (optimizer := self._optimizer) is None:
            return nullcontext()
        return patched(optimizer, "_init_group", partial(self._note_group, optimizer._init_group))

    def _note_group(self, init_group: Callable[..., Any], group: dict[str, Any], *lists: list[Any]) -> Any:
        optimizer, result = self._optimizer, init_group(group, *lists)
        parameters, gradients, *states = lists
        if group.get("fused"):  # Its kernel changes no version, so the step counters stand for it.
            written = states[-1:]
        elif isinstance(optimizer, optim.Adafactor):
            written = [parameters, tensors_in(states)]  # Its lists have a None for each state that is unused.
            for parameter in parameters if group["weight_decay"] != 0 else ():
                self._norms[id(parameter)] = torch.linalg.vector_norm(parameter, 2)
        else:
            written = [parameters, *states, gradients] if group.get("nesterov") else [parameters, *states]
        self._tensors += (tensors := list(chain.from_iterable(written)))
        self._versions += versions_of(tensors)
        return result

    def count_writes(self) -> None:
        """Call this once, after the first run has failed."""
        now = versions_of(self._tensors)
        for tensor, before, after in zip(self._tensors, self._versions, now, strict=True):
            if before != after == tensor._version:
                self.writes_left += after - before
                increment_version(tensor)  # Views of one buffer share a version, which must count once.
        self._storages: set[UntypedStorage] = set(storages_in(self._tensors))
        self._ids = set(map(id, self._tensors))
        if not are_plain(self._tensors):
            raise CannotRecover(
                "The update ran out of memory, with no sign of how far it came.", partly_updated=True
            )

    def saved_result(self, call: Call) -> Tensor | None:
        """What this call returned in the first run, if it takes one of the saved norms."""
        is_norm = call.operator is torch.ops.aten.linalg_vector_norm.default and call.args[1:] in ((), (2,))
        return self._norms.pop(id(call.args[0]), None) if is_norm else None

    def skips(self, call: Call) -> bool:
        """Whether the first run made this write. Ask once about each, in order, with lists unrolled."""
        if call.operator.name().startswith("aten::_fused_"):
            return self._skips_fused(call)
        target = call.targets()[0]
        self._skipped_last = False
        if id(target) not in self._ids and self._storages.isdisjoint(storages_in([target])):
            return False  # A temporary, or a tensor of a group to which the first run has not come.
        # Torch has made a write in a way that was not foreseen, or has taken a norm in another way.
        if not is_counted(call.operator) or id(target) in self._norms:
            raise CannotRecover(
                f"The update ran out of memory, and there is no telling whether its `{call.operator}` had "
                f"run by then. The guard does not support torch {torch.__version__}'s version of this "
                "optimizer: upgrade oomguard.",
                partly_updated=True,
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
                partly_updated=True,
            )
        return self._skipped_last
