"""The controls of allocator.cpp, acting on the emulated GPU."""

import torch

from tests import emucuda


class EmulatedAllocator:
    _pooled_at_reset = 0

    def td_install(self):
        """cuBLAS takes a workspace on each thread at its first use there, which no test should count."""
        ones = torch.ones(2, 2, device="cuda", requires_grad=True)
        with torch.enable_grad():
            torch.nn.functional.linear(ones, ones, ones[0]).sum().backward()

    def td_live(self):
        return _requested_bytes()["current"] - emucuda.pooled_bytes()

    def td_peak(self):
        return _requested_bytes()["peak"] - self._pooled_at_reset

    def td_reset_peak(self):
        torch.cuda.reset_peak_memory_stats()
        self._pooled_at_reset = emucuda.pooled_bytes()

    def td_count(self):
        return emucuda.counters()["allocations"]

    def td_failures(self):
        return emucuda.counters()["refusals"]

    def td_set_capacity(self, total_bytes):
        emucuda.set_tensor_limit(None if total_bytes < 0 else total_bytes)

    def td_fail_in(self, n):
        emucuda.fail_in(None if n < 0 else n)

    td_set_smallest = staticmethod(emucuda.set_smallest)


def _requested_bytes():
    return torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"]
