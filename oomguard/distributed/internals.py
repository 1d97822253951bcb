"""This module holds the uses of `torch.distributed`'s private API.

The exceptions are the methods that `ddp.py` and `reduction.py` replace.
`tests/distributed/test_contract.py` fails when any of it changes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from oomguard.introspection.objects import is_instance
from oomguard.memory.host_tensors import host_zeros
from oomguard.patching import patched

_UNUSED_TAG = 0x00DEAD

# Process groups.


def store() -> Any:
    return distributed_c10d._get_default_store()


def store_section(name: str) -> Any:
    return torch._C._distributed_c10d.PrefixStore(name, store())


def collectives_launched() -> int:
    groups: Iterable[Any] = distributed_c10d._world.pg_map
    return sum(group._get_sequence_number_for_group() for group in groups)


def runs_on_gloo(group: Any, device: torch.device) -> bool:
    """Whether gloo carries this group's collectives on tensors of this device."""
    return f"{device.type}:gloo" in dist.get_backend_config(group)


def break_connections() -> None:
    """Make every collective that involves this rank fail, here and on its peers."""
    groups = list(distributed_c10d._world.pg_map)
    for group in groups:
        if "gloo" in dist.get_backend(group) and group.size() > 1:
            # gloo's `abort` wakes nobody, but a receive that times out closes all its connections.
            with suppress(RuntimeError):
                peer = (group.rank() + 1) % group.size()
                work = group.recv([host_zeros([1], torch.int64)], peer, _UNUSED_TAG)
                work.wait(timedelta(milliseconds=1))
    for group in groups:
        if "nccl" in dist.get_backend(group):
            group.abort()


# DDP.


def running_wrapper() -> DistributedDataParallel | None:
    """The wrapper whose forward pass is under way."""
    wrapper: DistributedDataParallel | None = DistributedDataParallel._get_active_ddp_module()
    return wrapper


def reduced_parameters(wrapper: DistributedDataParallel) -> list[Tensor]:
    return list(wrapper._module_parameters)


def exchange(parameter: Tensor, stand_in: Tensor) -> None:
    """Swap the contents of two tensors, so that every reference to one now sees the other's."""
    torch._C._swap_tensor_impl(parameter, stand_in)


# FSDP2.


def sharded_modules(model: nn.Module) -> list[Any]:
    return [m for m in model.modules() if is_instance(m, "torch.distributed.fsdp", "FSDPModule")]


def parameter_groups(modules: Sequence[Any]) -> list[Any]:
    states = dict.fromkeys(module._get_fsdp_state() for module in modules)
    return [group for state in states for group in _groups_of(state)]


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]  # Before torch 2.12.


def is_tensor_parallel(model: nn.Module) -> bool:
    """Whether any parameter is distributed by something other than `fully_shard`."""
    managed = [p for group in parameter_groups(sharded_modules(model)) for p in group.fsdp_params]
    own = {id(parameter.sharded_param) for parameter in managed}
    others = (p for p in model.parameters() if hasattr(p, "device_mesh") and id(p) not in own)
    return any(parameter.is_dtensor for parameter in managed) or next(others, None) is not None


@contextmanager
def intercepting(groups: Sequence[Any], gather: Any, scatter: Any) -> Iterator[None]:
    """Pass each group's collectives through `gather(own)` and `scatter(own)`, with gradient sync on."""
    with ExitStack() as stack:
        for group in groups:
            stack.enter_context(patched(group, "_all_gather_comm", gather(group._all_gather_comm)))
            stack.enter_context(patched(group, "_reduce_scatter_comm", scatter(group._reduce_scatter_comm)))
            # Unsynced gradients pile up inside FSDP, where a failed attempt's could not be told apart.
            stack.enter_context(patched(group, "reduce_grads", True))
            stack.enter_context(patched(group, "all_reduce_grads", True))
        yield


def reset(modules: Sequence[Any]) -> None:
    """Clear what FSDP2 keeps of a pass that failed halfway."""
    for module in modules:
        if module._get_fsdp_state()._is_root:
            module.reset_iter_state()
    # The public reset leaves these gradients, which the next reduce-scatter would add in.
    for group in parameter_groups(modules):
        for parameter in group.fsdp_params:
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
            parameter.free_unsharded_param()
