"""Every use of Fabric's private API is here. `tests/integrations/test_fabric.py` pins it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer

from oomguard.objects import class_names
from oomguard.patching import patched


def module_wrappers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if "_FabricModule" in class_names(module)]


def wrapped_module(wrapper: Any) -> nn.Module:
    """Return the module inside Fabric's wrapper, with its DDP wrapper if it has one."""
    inner: nn.Module = wrapper._forward_module
    return inner


def wrapped_optimizer(wrapper: Any) -> Optimizer | None:
    """Return the optimizer inside Fabric's wrapper, or None if Fabric has not set it up."""
    return wrapper.optimizer if "_FabricOptimizer" in class_names(wrapper) else None


def allowing_plain_backward(wrappers: Sequence[nn.Module]) -> ExitStack:
    """Fabric raises at any backward pass but its own, and the guard's split check runs one unscaled."""
    patches = ExitStack()
    for wrapper in wrappers:
        patches.enter_context(patched(wrapper, "_register_backward_hook", lambda tensor: tensor))
    return patches
