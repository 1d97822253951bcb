"""Refuse the frameworks' settings that the guard cannot protect, before they have wrapped the model."""

from __future__ import annotations

from typing import Any

from oomguard.distributed.unsupported import refuse
from oomguard.introspection.objects import class_names

_STRATEGIES = {
    "DataParallelStrategy": "DataParallel",
    "DeepSpeedStrategy": "DeepSpeed",
    "FSDPStrategy": "FSDP1 (FSDPStrategy)",
    "SingleDeviceXLAStrategy": "XLA",
    "XLAFSDPStrategy": "XLA",
    "XLAStrategy": "XLA",
}
_DISTRIBUTED_TYPES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def refuse_unsupported_strategy(strategy: object) -> None:
    """That of a Lightning Trainer, or of Fabric."""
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
