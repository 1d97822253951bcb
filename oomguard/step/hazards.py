"""Set-ups that run under the guard, but that it cannot protect in full. Each gets one warning."""

from __future__ import annotations

import sys

import torch

from oomguard.errors import CannotRecover

USES_CUDA_GRAPHS = (
    'the step uses CUDA graphs (as torch.compile\'s "reduce-overhead" and "max-autotune" modes do), which '
    "cannot safely be run again after an OOM. On a GPU, an OOM in the step will stop the run. Compile in "
    'the default mode, or with "max-autotune-no-cudagraphs".'
)
USES_DATA_PARALLEL = (
    "the model uses nn.DataParallel. Over several GPUs the guard can split its batches, but cannot turn on "
    "activation checkpointing. Use DistributedDataParallel."
)


def refuse_to_repeat_cuda_graphs(device: torch.device) -> None:
    """Raises if a graph may have run. `torch.compile` imports this module when it first makes one."""
    if device.type == "cuda" and "torch._inductor.cudagraph_trees" in sys.modules:
        raise CannotRecover(
            "The step uses CUDA graphs, which cannot safely be run again or in micro-batches: each run "
            "overwrites the outputs of the last. Compile in the default mode or with "
            '"max-autotune-no-cudagraphs", or use a smaller batch.'
        )
