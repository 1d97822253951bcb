"""What is known about torch's own optimizers, which lets their healthy steps run bare."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, optim
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from oomguard.introspection.parameters import parameters_of
from oomguard.introspection.tensors import PLAIN_TENSORS
from oomguard.patching import patched

# These meet the terms in `replay.py` wherever they allocate, and treat each parameter by itself. In the
# others, such as Adadelta and Rprop, a later write depends on a value that an earlier one overwrote.
_REPLAYABLE = frozenset(
    {optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam}
    | {optim.RMSprop, optim.Adagrad, optim.ASGD}
)
# The homes of the wrappers around `step` that only set a flag, and so may run twice.
_HARMLESS_WRAPPERS = ("torch.optim.optimizer", "torch.optim.lr_scheduler", "accelerate.optimizer")


def is_stock(optimizer: Optimizer, step: Callable[..., Any]) -> bool:
    """Whether `step` runs torch's replayable code and nobody else's."""
    return (
        type(optimizer) in _REPLAYABLE
        and getattr(step, "__globals__", {}).get("__name__") in _HARMLESS_WRAPPERS
        and not optimizer.defaults["differentiable"]
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not (_global_optimizer_pre_hooks or _global_optimizer_post_hooks)
    )


def are_plain(tensors: Iterable[Tensor]) -> bool:
    """False for DTensors, whose versions miss some writes and whose operators may communicate."""
    return PLAIN_TENSORS.issuperset(map(type, tensors))


def creates_state(optimizer: Optimizer) -> bool:
    """Whether a stock optimizer's next step is the first for some parameter."""
    state = optimizer.state
    groups = optimizer.param_groups
    if len(state) == sum(len(group["params"]) for group in groups) and all(state.values()):
        return False
    return any(
        weight.grad is not None and not state.get(weight)
        for group in groups
        if type(optimizer) is not optim.SGD or group["momentum"] != 0
        for weight in group["params"]
    )


def written_by_step(optimizer: Optimizer) -> list[Tensor] | None:
    """The tensors whose versions tell how far a stock step has come, or `None` if they cannot."""
    fused = {bool(group.get("fused")) for group in optimizer.param_groups}
    written = parameters_of(optimizer)
    if fused == {True}:
        copies = written[0].is_cpu and not all(map(Tensor.is_contiguous, written))  # The kernel allocates.
        return None if copies else [state["step"] for state in optimizer.state.values() if "step" in state]
    if any(group.get("nesterov") for group in optimizer.param_groups):
        written += [weight.grad for weight in written if weight.grad is not None]
    written += chain.from_iterable(map(dict.values, optimizer.state.values()))
    return written if fused == {False} and are_plain(written) else None


def one_parameter_at_a_time(optimizer: Optimizer) -> AbstractContextManager[None]:
    """Keep only one parameter's temporaries alive.

    Unlike `foreach=False` this runs the same kernels, so ranks that do it and ranks that do not round alike.
    """
    groups = [{**group, "params": [weight]} for group in optimizer.param_groups for weight in group["params"]]
    return patched(optimizer, "param_groups", groups)


def is_stock_scaler(scaler: GradScaler) -> bool:
    return type(scaler) in (GradScaler, torch.cuda.amp.GradScaler)


def unscales_at_once(scaler: GradScaler, optimizer: Optimizer) -> bool:
    """Whether unscaling allocates only before its first write: it does so anew for each device."""
    weights = parameters_of(optimizer)
    return is_stock_scaler(scaler) and are_plain(weights) and len(set(map(Tensor.get_device, weights))) == 1
