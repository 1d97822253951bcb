"""This module holds the uses of `torch.distributed`'s private API.

The exceptions are the methods that `ddp.py` replaces.
`tests/distributed/test_contract.py` fails when any of it changes.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.distributed.constants import default_pg_timeout
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from oomguard.host_copies import host_zeros
from oomguard.objects import is_instance
from oomguard.operators import current_listener
from oomguard.patching import patched
from oomguard.tensors import is_dense

_UNUSED_TAG = 0x00DEAD

# Process groups.


def store() -> Any:
    return distributed_c10d._get_default_store()


def store_section(name: str) -> Any:
    return torch._C._distributed_c10d.PrefixStore(name, store())


def _groups() -> list[Any]:
    return list(distributed_c10d._world.pg_map)


def collectives_launched() -> int:
    return sum(group._get_sequence_number_for_group() for group in _groups())


def runs_on_gloo(group: Any, device: torch.device) -> bool:
    """Whether gloo carries this group's collectives on tensors of this device."""
    return f"{device.type}:gloo" in dist.get_backend_config(group)


def host_backend(group: Any) -> Any:
    """The group's gloo backend. Its calls bypass the dispatcher, so no mode or listener sees them."""
    return group._get_backend(torch.device("cpu"))


def shortest_timeout() -> float:
    """How many seconds a rank waits in a collective before its backend ends the job."""
    backends = (group._get_backend(kind) for group in _groups() for kind in group._device_types)
    options = [backend.options for backend in backends if hasattr(backend, "options")]
    timeouts: list[timedelta] = [one._timeout for one in options]
    return min(timeouts, default=default_pg_timeout).total_seconds()


def break_connections() -> None:
    """Make every collective that involves this rank fail, here and on its peers."""
    for group in _groups():
        if runs_on_gloo(group, torch.device("cpu")) and group.size() > 1:
            # gloo's `abort` wakes nobody, but a receive that times out closes all its connections.
            with suppress(RuntimeError):
                peer = (group.rank() + 1) % group.size()
                work = host_backend(group).recv([host_zeros([1], torch.int64)], peer, _UNUSED_TAG)
                work.wait(timedelta(milliseconds=1))
    on_nccl = [group for group in _groups() if "cuda:nccl" in dist.get_backend_config(group)]
    if on_nccl:
        # As torch does it: in one NCCL group and newest first, or the aborts could deadlock each other.
        backend = on_nccl[0]._get_backend(torch.device("cuda"))
        backend._group_start()
        for group in reversed(on_nccl):
            group.abort()
        backend._group_end()


# Collectives. Whether from Python, C++ or compiled code, each goes through an operator of `torch.ops.c10d`.

# The positions of the arguments that an operator sends and receives.
KEPT_OPERATORS = {
    "allreduce_": (0, 0),
    "broadcast_": (0, 0),
    "reduce_": (0, 0),
    "allgather_": (1, 0),
    "_allgather_base_": (1, 0),
    "gather_": (1, 0),
    "gather_into_tensor_": (1, 0),  # Since torch 2.14.
    "scatter_": (1, 0),
    "reduce_scatter_": (1, 0),
    "_reduce_scatter_base_": (1, 0),
    "alltoall_": (1, 0),
    "alltoall_base_": (1, 0),
    "barrier": None,
}
# Waiting for one of these by itself could block for ever.
OTHER_OPERATORS = (
    "allgather_coalesced_",
    "allgather_into_tensor_coalesced_",
    "allreduce_coalesced_",
    "reduce_scatter_tensor_coalesced_",
    "monitored_barrier_",
    "send",
    "recv_",
    "recv_any_source_",
)
_LAST_STAGE = torch.DispatchKey.BackendSelect  # Of the dispatcher. torch leaves it empty for these operators.


@functools.cache
def report_collectives() -> object:
    """From now on, pass each collective to its thread's listener. A dispatch mode slows every operator."""
    library = torch.library.Library("c10d", "IMPL")
    for name in filter(functools.partial(hasattr, torch.ops.c10d), (*KEPT_OPERATORS, *OTHER_OPERATORS)):
        operator = getattr(torch.ops.c10d, name).default
        kernel = torch.compiler.disable(functools.partial(_report, operator))
        library.impl(operator, kernel, _LAST_STAGE.name, with_keyset=True)
    return library  # The kernels last as long as the cache holds it.


def _report(operator: Any, keys: Any, *arguments: Any) -> Any:
    launch = functools.partial(operator.redispatch, keys.remove(_LAST_STAGE), *arguments)
    if keys.has(torch.DispatchKey.Meta):
        return launch()
    return current_listener().collective(operator, arguments, launch)


class Collective:
    """One call of an operator. `sent` and `received` are the tensors that it reads and writes."""

    def __init__(self, operator: Any, arguments: Sequence[Any]) -> None:
        self._operator, self._arguments = operator, arguments
        name, positions = operator._opname, KEPT_OPERATORS.get(operator._opname)
        self.name = name.strip("_")
        self.sent, self.received = (tree_leaves(arguments[at]) for at in positions) if positions else ([], [])
        group = next(argument for argument in arguments if isinstance(argument, torch.ScriptObject))
        self._group = dist.ProcessGroup.unbox(group)
        if name == "broadcast_" and arguments[2] != self._group.rank():
            self.sent = []
        self.is_sized_by_sender = name.startswith(("alltoall", "broadcast", "scatter"))
        is_coalesced = bool(distributed_c10d._world.pg_coalesce_state)
        are_dense = all(map(is_dense, (*self.sent, *self.received)))
        self.can_be_kept = name in KEPT_OPERATORS and are_dense and not is_coalesced

    def kind(self) -> str:
        """A description that is the same on all ranks, even if each calls it on a group of its own."""
        return f"{self.name} on {self._group.group_desc}"

    def signature(self) -> tuple[object, ...]:
        shapes = [(tensor.shape, tensor.dtype) for tensor in (*self.sent, *self.received)]
        # These are the root and the split sizes.
        numbers = [leaf for leaf in tree_leaves(self._arguments[2:]) if type(leaf) is int]
        return self.name, self._group.group_name, shapes, numbers

    def finished_result(self) -> Any:
        """What the operator would return if it had already written to `received`."""
        future: Any = torch.futures.Future()
        future.set_result(self.received)
        c10d: Any = torch._C._distributed_c10d
        work = c10d._create_work_from_future(future).boxed()
        return (self._arguments[0], work) if len(self._operator._schema.returns) > 1 else work


def wait_for(result: Any) -> None:
    """Wait for an operator's result. On NCCL only the stream waits, and a blocking call has no `Work`."""
    work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
    if work is not None:
        work.wait()


def comes_from_the_step(forward_thread: int | None) -> bool:
    """False for a collective that reduces gradients, or that a framework makes between the passes."""
    node = torch._C._current_autograd_node()
    if node is None:
        return threading.get_ident() == forward_thread
    return not isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def is_sending_objects() -> bool:
    """Whether this call comes from `all_gather_object`, `broadcast_object_list` or their like."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals is vars(distributed_c10d) and "_object" in frame.f_code.co_name:
            return True
        frame = frame.f_back
    return False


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
def intercepting(modules: Sequence[Any], groups: Sequence[Any], gather: Any, scatter: Any) -> Iterator[None]:
    """Pass each group's collectives through `gather(own)` and `scatter(own)`, with gradient sync on."""
    with ExitStack() as stack:
        for shared in {module._get_fsdp_state()._state_ctx for module in modules}:
            # Only a last backward waits for the stream that reduces, and the guard reads `.grad` after each.
            stack.enter_context(patched(shared, "is_last_backward", True))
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
