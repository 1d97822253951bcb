"""Refuses, by name and before the first step, the set-ups in which a retry could hang or corrupt a run."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import nn

from oomguard.compiling import wraps_cuda_graphs
from oomguard.objects import class_names

# These go by class name, so that none of these libraries has to be imported.
_WRAPPERS = {
    "DeepSpeedEngine": "DeepSpeed",
    "FullyShardedDataParallel": "FSDP1 (FullyShardedDataParallel)",
    "PipelineModule": "pipeline parallelism",
    "_PipelineStageBase": "pipeline parallelism",
    "Pipe": "pipeline parallelism",
}
_STRATEGIES = {
    "DataParallelStrategy": "DataParallel",
    "DeepSpeedStrategy": "DeepSpeed",
    "FSDPStrategy": "FSDP1 (FSDPStrategy)",
    "SingleDeviceXLAStrategy": "XLA",
    "XLAFSDPStrategy": "XLA",
    "XLAStrategy": "XLA",
}
_DISTRIBUTED_TYPES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def refuse(setup: str) -> NoReturn:
    raise ValueError(
        f"oomguard cannot protect a run that uses {setup}. It supports one device, DDP (without "
        "static_graph) and FSDP2 (`fully_shard`, data parallel only). Use one of those, or remove the guard."
    )


def refuse_unsupported(model: nn.Module) -> None:
    for module in model.modules() if isinstance(model, nn.Module) else [model]:
        if setup := _unsupported_module(module):
            refuse(setup)
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, and is a {type(model).__name__}.")
    if any(parameter.device.type == "xla" for parameter in model.parameters()):
        refuse("XLA")


def _unsupported_module(module: object) -> str | None:
    for base in type(module).__mro__:
        if base.__name__ in _WRAPPERS and base.__module__.startswith(("torch.", "deepspeed.")):
            return _WRAPPERS[base.__name__]
    if isinstance(module, nn.parallel.DistributedDataParallel) and module.static_graph:
        return "DDP's static_graph"
    if isinstance(module, nn.Module) and wraps_cuda_graphs(module):
        return 'CUDA graphs (as torch.compile\'s "reduce-overhead" and "max-autotune" modes do)'
    return None


def refuse_unsupported_strategy(strategy: object) -> None:
    """Check the strategy of a Lightning Trainer or of Fabric, before it has wrapped the model."""
    for name in class_names(strategy) & _STRATEGIES.keys():
        refuse(_STRATEGIES[name])


def refuse_unsupported_accelerator(accelerator: Any) -> None:
    kind = accelerator.distributed_type.value
    if kind in _DISTRIBUTED_TYPES:
        refuse(_DISTRIBUTED_TYPES[kind])
    if kind == "FSDP" and not accelerator.is_fsdp2:
        refuse("FSDP1")
    parallelism = accelerator.parallelism_config
    if parallelism is not None and parallelism.non_data_parallel_size > 1:
        refuse("tensor, context or sequence parallelism")
