"""Keeps tensors of an optimizer's state on the host between its steps.

There they are ordinary CPU tensors, and still the same objects, so `state_dict()` and checkpoints are whole.
For a step, each gets back its device, with an empty storage that `HostOffload` fills while it is needed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from oomguard.introspection.tensors import is_dense, users_of
from oomguard.memory.host.budget import HostBudget, why_host_cannot_help
from oomguard.memory.host_tensors import read_bytes, write_bytes
from oomguard.memory.recognise import is_oom

# These belong to no guard, since an optimizer may outlive its guard and get another.
# For each tensor on the host: the same tensor on its device, with an empty storage.
_empty_twins = WeakIdKeyDictionary()
# For each optimizer with such tensors: the hook that returns them before a step that no guard protects.
_hooks: WeakKeyDictionary[Optimizer, RemovableHandle] = WeakKeyDictionary()
# And the keys of its state, such as "exp_avg", whose tensors belong on the device.
_device_keys: WeakKeyDictionary[Optimizer, set[object]] = WeakKeyDictionary()


def has_state_on_host(optimizer: Optimizer) -> bool:
    return bool(_hooks) and optimizer in _hooks


def any_state_is_on_host() -> bool:
    return bool(_hooks)


def state_tensors(optimizer: Optimizer) -> list[tuple[Tensor, Tensor]]:
    """Each plain tensor of more than one element in the state, after its parameter, if that is on a GPU."""
    if any(group.get("capturable") for group in optimizer.param_groups):
        return []  # A CUDA graph may hold their addresses.
    owners = [key for key in optimizer.state if isinstance(key, Tensor) and key.is_cuda]
    pairs = ((owner, leaf) for owner in owners for leaf in tree_leaves(optimizer.state[owner]))
    return [(owner, one) for owner, one in pairs if type(one) is Tensor and is_dense(one) and one.numel() > 1]


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor in _empty_twins


def can_leave(tensor: Tensor) -> bool:
    """Whether moving it would free its memory, and leave no view of it behind."""
    if not tensor.is_cuda or tensor.requires_grad or why_host_cannot_help(tensor.device):
        return False
    storage = tensor.untyped_storage()
    return storage.nbytes() in (0, tensor.nbytes) and storage.resizable() and users_of(storage) == 1


def leave_on_host(optimizer: Optimizer, tensor: Tensor, content: Tensor) -> None:
    """Make it a CPU tensor that views `content`, a copy of its storage."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    twin = _empty_twins[tensor] = tensor.data
    tensor.data = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(content.untyped_storage(), *layout)
    twin.untyped_storage().resize_(0)
    if optimizer not in _hooks:
        _hooks[optimizer] = optimizer.register_step_pre_hook(_return_all)
        _device_keys[optimizer] = {
            key for _, key, one in _entries(optimizer) if one.is_cuda or is_on_host(one)
        }


def adopt_replacements(optimizer: Optimizer) -> None:
    """A tensor computed from state on the host, such as `zeros_like(exp_avg)`, belongs on the device."""
    for parameter, key, tensor in _entries(optimizer) if has_state_on_host(optimizer) else ():
        if tensor.is_cpu and not is_on_host(tensor) and key in _device_keys[optimizer]:
            content = tensor.clone()
            tensor.data = torch.empty_like(content, device=parameter.device)
            leave_on_host(optimizer, tensor, content)


def _entries(optimizer: Optimizer) -> list[tuple[Tensor, object, Tensor]]:
    """The state tensors that are directly under a key, each after its parameter and that key."""
    plain = {id(tensor): owner for owner, tensor in state_tensors(optimizer)}
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    return [(plain[id(one)], key, one) for state in states for key, one in state.items() if id(one) in plain]


def move_to_host(optimizer: Optimizer, tensor: Tensor) -> None:
    torch.cuda.synchronize(tensor.device)  # Another stream may still be writing to it.
    leave_on_host(optimizer, tensor, read_bytes(tensor.untyped_storage()))


def take_content(tensor: Tensor) -> Tensor:
    """Give the tensor its device and an empty storage. Returns the values, which must go into that."""
    content, twin = tensor.data, _empty_twins[tensor]
    if (content.shape, content.stride(), content.dtype) != (twin.shape, twin.stride(), twin.dtype):
        raise RuntimeError(
            "The shape or dtype of the optimizer's state was changed while the guard kept it in CPU memory. "
            'Put a new tensor on the parameter\'s device in its place, or take "offload" out of `remedies`.'
        )
    tensor.data = _empty_twins.pop(tensor)
    return content if content.untyped_storage().nbytes() == content.nbytes else content.clone()


def move_to_device(tensor: Tensor) -> None:
    """If that runs out of memory, the tensor stays on the host."""
    storage = _empty_twins[tensor].untyped_storage()
    storage.resize_(tensor.nbytes)
    write_bytes(storage, take_content(tensor))


def note_return(optimizer: Optimizer) -> None:
    """Call after tensors have moved to the device, and not during the optimizer's hooks."""
    if optimizer in _hooks and not any(is_on_host(tensor) for _, tensor in state_tensors(optimizer)):
        _hooks.pop(optimizer).remove()


def _return_all(optimizer: Optimizer, *_: object) -> None:
    adopt_replacements(optimizer)
    for _owner, tensor in state_tensors(optimizer):
        if is_on_host(tensor):
            move_to_device(tensor)


@contextmanager
def loading(optimizers: Callable[[], Sequence[Optimizer]], budget: HostBudget) -> Iterator[None]:
    """Surrounds code that loads these optimizers' state. If that does not fit, it all stays on the host."""
    mode = _StayOnHost(budget)
    with mode:
        yield
    if not mode.devices:
        return
    found = [(optimizer, tensor) for optimizer in optimizers() for _, tensor in state_tensors(optimizer)]
    for optimizer, tensor in found:
        if can_leave(tensor) and budget.take(tensor.nbytes):
            move_to_host(optimizer, tensor)
    for optimizer, tensor in found:
        if tensor in mode.devices:
            content = tensor.data
            tensor.data = torch.empty_like(content, device=mode.devices[tensor])
            leave_on_host(optimizer, tensor, content)


class _StayOnHost(TorchFunctionMode):
    """Where moving a tensor to a GPU runs out of memory, returns a copy on the host instead."""

    def __init__(self, budget: HostBudget) -> None:
        super().__init__()
        self._budget = budget
        self.devices = WeakIdKeyDictionary()  # Where each of those copies should be.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not Tensor.to or type(args[0]) is not Tensor or not args[0].is_cpu:
            return func(*args, **kwargs)
        tensor = args[0]
        if tensor in self.devices:
            return tensor
        try:
            return func(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            wanted = func(tensor.new_empty(0), *args[1:], **kwargs)
            can_stay = is_oom(error) and is_dense(tensor) and not why_host_cannot_help(wanted.device)
            if not can_stay or not self._budget.take(tensor.numel() * wanted.element_size()):
                raise
        copy = torch.empty_like(tensor, dtype=wanted.dtype).copy_(tensor)
        self.devices[copy] = wanted.device
        return copy
