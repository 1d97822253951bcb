"""The private names that the source takes from its dependencies.

Those of a framework belong in its `internals`. torch's are read where a step cannot afford another call,
and are pinned here, or in `tests/distributed/test_contract.py`.
"""

import ast
import ctypes
import os
import sys
import tempfile
from pathlib import Path

import numpy
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch_geometric.data import Batch, Data

import oomguard
from tests.distributed.test_contract import NAMES as DISTRIBUTED

PACKAGE = Path(oomguard.__file__).parent
WITH_CUDA = (
    "_cuda_hasPrimaryContext _host_emptyCache _cuda_clearCublasWorkspaces _cuda_setMemoryFraction "
    "_cuda_beginAllocateCurrentThreadToPool _cuda_endAllocateToPool _cuda_releasePool _cuda_customAllocator "
    "_cuda_getCurrentRawStream"
)


def owners():
    """A real object for each group of names."""
    x = torch.ones(2, 2, requires_grad=True)
    graphs = Batch.from_data_list([Data(x=x)])
    return [
        (os, "_exit"),
        (sys, "_current_frames _getframe"),
        (tempfile, "_TemporaryFileWrapper"),
        (tempfile.SpooledTemporaryFile(), "_file"),
        (torch, "_C _lazy_clone _ops"),
        (torch._ops, "_HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS _higher_order_ops"),
        (torch.cuda.memory, "_snapshot"),
        (ctypes.c_int * 1, "_type_"),
        (torch._C, "_dynamo"),
        (torch._C._dynamo.eval_frame, "_FrameAction _FrameExecStrategy"),
        (
            torch._C,
            "_DisableFuncTorch _DisableTorchDispatch _after_ADInplaceOrView_keyset _current_graph_task_id "
            "_are_functorch_transforms_active _len_torch_dispatch_stack _autograd _is_fwd_grad_enabled "
            "_storage_Use_Count _is_cow_tensor _has_storage _dispatch_key_parse "
            "_dispatch_tls_is_dispatch_key_included _dispatch_tls_set_dispatch_key_included "
            "_ExcludeDispatchKeyGuard _dispatch_tls_is_dispatch_key_excluded "
            "_accelerator_setAllocatorSettings",
        ),
        (torch._C._autograd, "_top_saved_tensors_default_hooks _unsafe_set_version_counter"),
        (torch.Tensor, "_make_wrapper_subclass"),
        (x.untyped_storage(), "_cdata"),
        (torch.utils, "_pytree"),
        (torch.ops.aten, "_foreach_add_ _local_scalar_dense _unsafe_view"),
        (torch, "_foreach_add_ _foreach_copy_ _foreach_mul_"),
        (torch.ops.aten.add.Tensor, "_op _schema"),
        (x, "_backward_hooks _base _indices _is_zerotensor _post_accumulate_grad_hooks _values _version"),
        ((x + x).grad_fn, "_input_metadata _saved_alpha _sequence_nr _set_sequence_nr"),
        (x.sort().values.grad_fn, "_saved_dim _saved_self_sym_sizes"),
        ((x * x).grad_fn, "_saved_other _saved_self"),
        (
            F.nll_loss(x, torch.arange(2)).grad_fn,
            "_saved_ignore_index _saved_reduction _saved_target _saved_total_weight _saved_weight",
        ),
        (torch.nn.Linear(1, 1), "_buffers _forward_hooks _forward_pre_hooks _modules _parameters"),
        (torch.nn.Linear(1, 1), "_non_persistent_buffers_set"),
        (torch.optim.SGD([x]), "_init_group _optimizer_step_post_hooks _optimizer_step_pre_hooks"),
        (torch.amp.GradScaler("cpu"), "_growth_tracker _per_optimizer_states _scale"),
        (torchmetrics.SumMetric(), "_computed _defaults _device _should_unsync _update_count"),
        (numpy.random.mtrand, "_rand"),
        (numpy.random.RandomState(), "_bit_generator"),
        (graphs, "_slice_dict"),
        (graphs.stores[0], "_key"),
    ]


def private_attributes(tree):
    """Those that a module reads from other objects, and does not define itself."""
    nodes = list(ast.walk(tree))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if getattr(node.value, "id", None) == "self"}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    return (
        {node.attr for node in attributes if node.attr[0] == "_" and node.attr[1] != "_"}
        - own
        - {"_asdict", "_replace"}
    )


def test_the_dependencies_still_have_them():
    missing = [name for owner, names in owners() for name in names.split() if not hasattr(owner, name)]

    assert not missing, f"With torch {torch.__version__}, {missing} are gone. Adapt the code that uses them."


@pytest.mark.cuda
def test_a_cuda_build_still_has_its_own():
    assert not [name for name in WITH_CUDA.split() if not hasattr(torch._C, name)]


def test_each_is_pinned_or_in_an_internals_module():
    pinned = {name for _, names in owners() for name in names.split()} | set(WITH_CUDA.split())
    pinned |= {step for names in DISTRIBUTED.values() for name in names for step in name.split(".")}
    files = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]

    loose = {
        str(file): names
        for file in files
        if "internals" not in file.with_suffix("").parts
        and (names := private_attributes(ast.parse((PACKAGE / file).read_text())) - pinned)
    }

    assert not loose
