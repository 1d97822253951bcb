"""Find the devices on which a model computes. With offloading, its parameters are stored elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

CPU = torch.device("cpu")


def accelerator_of(tensors: Iterable[Tensor]) -> torch.device:
    """The device of the first tensor that is not on the host. The CPU if there is none."""
    if torch.accelerator.current_accelerator() is None:  # Saves the search on a machine without one.
        return CPU
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), CPU)


def accelerators_of(tensors: Callable[[], Iterable[Tensor]]) -> list[torch.device]:
    """Each accelerator that holds one of these tensors. On a CPU-only build, `tensors` is not called."""
    kind = torch.accelerator.current_accelerator()
    if kind is None:
        return []
    indices = set(map(Tensor.get_device, tensors())) - {-1}
    return [torch.device(kind.type, index) for index in sorted(indices)]


def gpus_in_use() -> list[torch.device]:
    """The CUDA devices on which this process has done anything."""
    if not torch.cuda.is_initialized():
        return []
    bindings: Any = torch._C
    indices = filter(bindings._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
    return [torch.device("cuda", index) for index in indices]


def execution_device(modules: Iterable[nn.Module]) -> torch.device | None:
    """Where Accelerate's offloading or FSDP2 moves these modules' parameters for a forward pass."""
    declared = (device for module in modules for device in declared_devices(module) if device is not None)
    found = next(declared, None)
    return None if found is None else indexed(torch.device(found))


def indexed(device: torch.device) -> torch.device:
    """Turn `cuda` into the current device, such as `cuda:0`, which is the form that a tensor reports."""
    if device.index is None and device.type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return device


def declared_devices(module: Any) -> list[Any]:
    """The devices named by the module's Accelerate hooks or FSDP2 state. Empty if it has neither."""
    if (hook := vars(module).get("_hf_hook")) is not None:
        return [getattr(one, "execution_device", None) for one in getattr(hook, "hooks", [hook])]
    return [module._get_fsdp_state()._device] if hasattr(type(module), "_get_fsdp_state") else []
