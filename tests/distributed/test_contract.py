"""The private parts of torch that `oomguard.distributed` counts on."""

from functools import reduce

import pytest
import torch

from oomguard.distributed import internals
from tests.distributed.jobs import Job
from tests.distributed.workers import process_group

NAMES = {
    "torch": [
        "_C._swap_tensor_impl",
        "_C._DisableTorchDispatch",
        "_C._current_autograd_node",
        "_C._current_graph_task_id",
        "_C._distributed_c10d._create_work_from_future",
        "distributed.ProcessGroup._device_types",
        "distributed.ProcessGroup._get_backend",
        "distributed.ProcessGroup.group_desc",
        "distributed.ProcessGroup.unbox",
        "distributed.ProcessGroupGloo._Options._timeout",
        "distributed.Work.unbox",
        "distributed.distributed_c10d._world.pg_coalesce_state",
        "distributed.fsdp.FSDPModule._get_fsdp_state",
        "distributed.distributed_c10d._get_default_store",
        "distributed.distributed_c10d._world.pg_map",
        "distributed.ProcessGroup._get_sequence_number_for_group",
    ],
    "DDP": [
        "_get_active_ddp_module",
        "_module_parameters",
        "_has_rebuilt_buckets",
        "_sync_buffers",
        "require_backward_grad_sync",
        "require_forward_param_sync",
        "will_sync_module_buffers",
        "reducer._check_reducer_finalized",
        "reducer._rebuild_buckets",
        "reducer.prepare_for_backward",
        "reducer.prepare_for_forward",
    ],
    "FSDP2 state": ["_device", "_is_root", "_state_ctx.is_last_backward"],
    "FSDP2 group": [
        "_all_gather_comm",
        "_reduce_scatter_comm",
        "all_reduce_grads",
        "mesh_info.mesh",
        "reduce_grads",
    ],
    "FSDP2 parameter": [
        "_unsharded_param",
        "free_unsharded_param",
        "is_dtensor",
        "unsharded_accumulated_grad",
    ],
}


def missing_names():
    with process_group():
        job = Job("fsdp")
        sharded = job.build()
        sharded(job.data()[0][0]).sum().backward()
        group = internals.parameter_groups(internals.sharded_modules(sharded))[0]
        owners = [torch, Job().build(), sharded._get_fsdp_state(), group, group.fsdp_params[0]]
        return [
            f"{kind}: {name}"
            for owner, (kind, names) in zip(owners, NAMES.items(), strict=True)
            for name in names
            if reduce(lambda thing, step: getattr(thing, step, ...), name.split("."), owner) is ...
        ]


@pytest.mark.any_device
def test_torch_still_has_what_the_protocols_use(on_ranks):
    missing = on_ranks(missing_names)[0]

    assert not missing, f"torch {torch.__version__} no longer has {missing}. Adapt oomguard/distributed/."


@pytest.mark.any_device  # The CUDA build is the newer torch.
def test_every_collective_operator_is_listened_to():
    names = torch._C._dispatch_get_all_op_names()
    operators = {name.removeprefix("c10d::") for name in names if name.startswith("c10d::")}
    listed = {*internals.KEPT_OPERATORS, *internals.OTHER_OPERATORS}

    assert operators - listed <= {"check_for_nan"} and listed - operators <= {"gather_into_tensor_"}


@pytest.mark.cuda
@pytest.mark.emulated
def test_nccl_has_what_a_stop_uses():
    nccl = torch.distributed.ProcessGroupNCCL

    assert nccl._group_start and nccl._group_end and nccl.options and nccl.Options()._timeout
