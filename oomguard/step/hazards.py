"""Set-ups that run under the guard, but that it cannot protect in full. Each gets one warning."""

from __future__ import annotations

import sys

import torch
from torch import nn

from oomguard.errors import CannotRecover
from oomguard.introspection.compiled import uses_cuda_graphs

USES_CUDA_GRAPHS = (
    'the step uses CUDA graphs (as torch.compile\'s "reduce-overhead" and "max-autotune" modes do), which '
    "cannot safely be run again after an OOM. On a GPU, an OOM in the step will stop the run. Compile in "
    'the default mode, or with "max-autotune-no-cudagraphs".'
)
USES_DATA_PARALLEL = (
    "the model uses nn.DataParallel. Over several GPUs the guard can split its batches, but cannot turn on "
    "activation checkpointing. Use DistributedDataParallel."
)
REPLICAS_SHARE_FORWARD = "nn.DataParallel would run the first GPU's checkpointed blocks on every GPU"


def has_cuda_graphs(model: nn.Module) -> bool:
    return any(map(uses_cuda_graphs, model.modules()))


def data_parallel_wrappers(model: nn.Module) -> list[nn.DataParallel[nn.Module]]:
    return [module for module in model.modules() if isinstance(module, nn.DataParallel)]


def graphs_may_have_run(device: torch.device) -> bool:
    """`torch.compile` imports this module when it first makes a graph."""
    return device.type == "cuda" and "torch._inductor.cudagraph_trees" in sys.modules


def cannot_repeat_cuda_graphs() -> CannotRecover:
    return CannotRecover(
        "The step uses CUDA graphs, which cannot safely be run again or in parts: each run overwrites the "
        'outputs of the last. Compile in the default mode or with "max-autotune-no-cudagraphs", or use a '
        "smaller batch."
    )
