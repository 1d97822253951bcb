"""The CUDA allocator's message, with amounts in GiB."""

import torch

MIB, GIB = 2**20, 2**30


def cuda_oom(asked=1, free=0.1, allocated=79, cached=0.1, own=None, processes=None, allowed=None):
    text = f"CUDA out of memory. Tried to allocate {asked:.2f} GiB. "
    text += f"GPU 0 has a total capacity of 80.00 GiB of which {free:.2f} GiB is free. "
    for pid, size in (processes or {}).items():
        text += f"Process {pid} has {size:.2f} GiB memory in use. "
    if own is not None:
        text += f"Including non-PyTorch memory, this process has {own:.2f} GiB memory in use. "
    if allowed is not None:
        text += f"{allowed:.2f} GiB allowed; "
    text += f"Of the allocated memory {allocated:.2f} GiB is allocated by PyTorch, "
    return torch.OutOfMemoryError(text + f"and {cached:.2f} GiB is reserved by PyTorch but unallocated.")


def async_oom(limit):
    """That of the cudaMallocAsync backend, whose limit is 17179869184 GiB where no fraction is set."""
    return torch.OutOfMemoryError(
        "Allocation on device 0 would exceed allowed memory. (out of memory)\n"
        "Currently allocated     : 10.00 GiB\nRequested               : 2.00 GiB\n"
        "Device limit            : 80.00 GiB\nFree (according to CUDA): 1.50 GiB\n"
        f"PyTorch limit (set by user-supplied memory fraction)\n                        : {limit:.2f} GiB"
    )


REJECTED = (
    "CUDA out of memory. Allocation was preemptively rejected because it would exceed "
    "per_process_memory_fraction limit. Requested size: 2.00 GiB"
)
