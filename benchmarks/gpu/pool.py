"""Runs each library's kernels on tensors that lie in the host pool."""

import time
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from oomguard.paging.page_table import page_table_of


def measure(small):
    pool = page_table_of(torch.device("cuda")).pool
    if obstacle := pool.why_unavailable():
        raise SystemExit(f"The pool cannot be used, because {obstacle}.")

    def values(*shape, dtype=torch.bfloat16):
        return torch.randn(
            [size // 16 if small and size > 256 else size for size in shape], device="cuda"
        ).to(dtype)

    def copy_to_pool(tensor):
        return tensor.new_empty(0).set_(pool.allocate(tensor.nbytes)).resize_(tensor.shape).copy_(tensor)

    def attention(backend, *heads):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*heads, is_causal=True)

    heads = [values(4, 16, 2048, 64) for _ in range(3)]
    kernels = {
        "cuBLAS, float32": (torch.mm, [values(2048, 2048, dtype=torch.float32) for _ in range(2)]),
        "cuBLAS, bf16": (F.linear, [values(4096, 4096), values(4096, 4096), values(4096)]),
        "cuDNN, convolution": (F.conv2d, [values(4, 64, 512, 512), values(64, 64, 3, 3)]),
        "cuDNN, attention": (partial(attention, SDPBackend.CUDNN_ATTENTION), heads),
        "flash attention": (partial(attention, SDPBackend.FLASH_ATTENTION), heads),
        "memory-efficient attention": (partial(attention, SDPBackend.EFFICIENT_ATTENTION), heads),
        "Triton": (torch.compile(lambda rows: rows.relu() * 2), [values(8192, 8192)]),
    }
    large = values(16384, 16384)
    away = copy_to_pool(large)
    out, into = (
        large.nbytes / 1e6 / _milliseconds(partial(a.copy_, b)) for a, b in [(away, large), (large, away)]
    )
    yield f"Copies run at {out:.0f} GB/s to the pool, and {into:.0f} GB/s back. The times are in ms."
    for name, (kernel, operands) in kernels.items():
        row = {"kernel": name} | dict.fromkeys(
            ["same bits", "on the card", "operands away", "results away"], ""
        )
        try:
            calls = [partial(kernel, *operands), partial(kernel, *map(copy_to_pool, operands))]
            calls[0]()  # cuBLAS takes its workspace now.
            calls.append(partial(pool.run, calls[0], guess=2**28))
            expected, *others = (call() for call in calls)
            is_same = all(torch.equal(expected, other) for other in others)
            cells = ["yes" if is_same else "no", *(f"{_milliseconds(call):.2f}" for call in calls)]
        except Exception as error:
            cells = [f"failed: {type(error).__name__}", "", "", ""]
        yield dict(zip(row, [name, *cells], strict=True))


def _milliseconds(call, repeats=3):
    call()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1000 / repeats
