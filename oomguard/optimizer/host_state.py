"""Decides how much of the optimizers' state lives on the host. This is part of the remedy "offload"."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from oomguard.introspection.tensors import parameters_of
from oomguard.memory.host.budget import HOST_IS_FULL, HostBudget, why_host_cannot_help
from oomguard.memory.recognise import is_oom
from oomguard.optimizer import state_tensors as tensors
from oomguard.optimizer.offload import OffloadPolicy
from oomguard.options import Options

_ALL = 8  # The state moves in eighths.
# The optimizer steps between two probes. A failed probe costs one attempt at most.
_FIRST_GAP, _WIDEST_GAP = 4, 32
_NOT_LISTED = 'With "offload" in `remedies`, the optimizer\'s state can live in CPU memory.'
_HAS_KERNELS = "The optimizer's state must stay on the device, since it may have kernels of its own."
_SHARDED = (
    'Under FSDP2, "offload" moves only activations. For the optimizer\'s state, give `fully_shard` '
    "`offload_policy=CPUOffloadPolicy()`."
)


class HostState:
    """All of the state leaves when it is in the way. Probes then bring back ever more, until one fails.

    Attributes:
        eighths: How much of the state is on the host while a training batch runs.
    """

    def __init__(self, options: Options, is_sharded: bool = False) -> None:
        self.is_allowed = "offload" in options.remedies and not is_sharded
        self._is_sharded, self._grows = is_sharded, options.grow
        self.budget = HostBudget(options.host_limit)
        self.eighths = 0
        self._policies: WeakKeyDictionary[Optimizer, OffloadPolicy] = WeakKeyDictionary()
        self._before_probe: int | None = None  # During a probe, the eighths that are known to be enough.
        self._stride, self._gap, self._wait = 1, _FIRST_GAP, 0
        self._is_resumed = False

    def policy_for(self, optimizer: Optimizer) -> OffloadPolicy:
        return self._policies.get(optimizer) or self._policies.setdefault(optimizer, OffloadPolicy(optimizer))

    def may_move(self, optimizer: Optimizer) -> bool:
        return self.is_allowed and self.policy_for(optimizer).allowed

    @property
    def is_in_use(self) -> bool:
        return bool(self.eighths) or tensors.any_state_is_on_host()

    @property
    def eighths_needed(self) -> int:
        """Unlike `eighths`, this does not count on a probe that may yet fail."""
        return self.eighths if self._before_probe is None else self._before_probe

    def obstacle(self, optimizers: Sequence[Optimizer]) -> str | None:
        """For the diagnosis: sentences on why their state cannot live on the host. None if it can."""
        reasons = [why_host_cannot_help(device) for device in {p.device for p in parameters_of(*optimizers)}]
        if reasons and all(reasons):
            return f'"offload" cannot help, because {reasons[0]}.'
        if not self.is_allowed:
            return _SHARDED if self._is_sharded else _NOT_LISTED
        if self.budget.has_refused:
            return HOST_IS_FULL
        return None if all(map(self.may_move, optimizers)) else _HAS_KERNELS

    def resume(self, eighths: int) -> None:
        self.eighths = eighths if self.is_allowed else 0
        self._is_resumed, self._before_probe = bool(self.eighths), None

    def protect_loading(self, optimizer: Optimizer) -> Callable[[], None]:
        """Let its `load_state_dict` take more than fits on the device. Returns how to undo this."""
        is_on_gpu = any(parameter.is_cuda for parameter in parameters_of(optimizer))
        if not (self.is_allowed and is_on_gpu) or "load_state_dict" in vars(optimizer):
            return lambda: None
        # Held weakly, or the optimizer would be in a cycle, and keep its memory until a garbage collection.
        owner: Any = weakref.ref(optimizer)
        budget = self.budget

        def load_state_dict(*args: Any, **kwargs: Any) -> Any:
            with tensors.loading(lambda: [owner()], budget):
                return type(owner()).load_state_dict(owner(), *args, **kwargs)

        vars(optimizer)["load_state_dict"] = load_state_dict
        return lambda: owner() and vars(owner()).pop("load_state_dict", None)

    def before_training(self, optimizers: Sequence[Optimizer]) -> None:
        """Put the state where it belongs, after a probe, an evaluation or a load."""
        away = list(filter(tensors.has_state_on_host, optimizers))
        for optimizer in optimizers if self._is_resumed else away:
            self.policy_for(optimizer).trust()
        self._is_resumed = False
        if away and not self.eighths and self._before_probe is None:
            self._before_probe = _ALL
        try:
            self._place(optimizers, self.eighths)
        except RuntimeError as error:
            if not is_oom(error):
                raise
            self.retreat()
            self._place(optimizers, self.eighths, returns=False)

    def make_room(self, optimizers: Sequence[Optimizer], training: bool) -> bool:
        """Move more to the host, for good or for one evaluation. False if nothing could be moved."""
        while not (self._place(optimizers, self._next_eighths(training), returns=False)):
            if not training or self._before_probe is None:
                return False
            self.retreat()
        if training:
            self.retreat()
        return True

    def is_first_to_give_way(self, plan_is_probe: bool) -> bool:
        """Whether more state should leave before a failed training batch gets any other remedy."""
        return self._before_probe is not None or (bool(self.eighths) and not plan_is_probe)

    def retreat(self) -> None:
        """Too much of the state is on the device: undo the probe, or have all of it leave."""
        if self._before_probe is not None:
            self._gap = self._wait = min(self._gap + 1, _WIDEST_GAP)
        self.eighths, self._before_probe, self._stride = self._next_eighths(training=True), None, 1

    def note_step(self, met_oom: bool) -> None:
        if met_oom and self.is_first_to_give_way(plan_is_probe=False):
            self.retreat()
            return
        if self._before_probe is not None:
            self._before_probe, self._stride = None, 2 * self._stride
        self._wait -= 1
        if self.eighths and self._grows and self._wait <= 0:
            self._before_probe, self.eighths = self.eighths, max(self.eighths - self._stride, 0)

    def _next_eighths(self, training: bool) -> int:
        return self._before_probe if training and self._before_probe is not None else _ALL

    def _place(self, optimizers: Sequence[Optimizer], eighths: int, returns: bool = True) -> bool:
        """Keep the first so many eighths on the host. Returns whether any tensor has left the device."""
        has_left = False
        for optimizer in optimizers:
            tensors.adopt_replacements(optimizer)
            found = (tensor for _, tensor in tensors.state_tensors(optimizer))
            movable = [tensor for tensor in found if tensors.is_on_host(tensor) or tensors.can_leave(tensor)]
            may_move, held = bool(movable) and self.may_move(optimizer), 0
            wanted = sum(tensor.nbytes for tensor in movable) * eighths / _ALL if may_move else 0
            for tensor in movable:
                is_away, belongs_away = tensors.is_on_host(tensor), held < wanted
                if belongs_away and not is_away and self.budget.take(tensor.nbytes, held):
                    tensors.move_to_host(optimizer, tensor)
                    has_left = True
                elif is_away and not belongs_away and returns:
                    tensors.move_to_device(tensor)
                held += tensor.nbytes * tensors.is_on_host(tensor)
            tensors.note_return(optimizer)
        return has_left
