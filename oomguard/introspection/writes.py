"""Make a tensor's version count the writes that an accelerator's kernels leave out.

torch's dispatcher counts the writes of an ordinary in-place operator, on every device. An operator over a
list of tensors is left to count its own, and on CUDA some do not, such as `_foreach_lerp_` and
`_foreach_zero_`. Those get a kernel that does it for them, and only inside `counting_writes`.
"""

from __future__ import annotations

import functools
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd.graph import increment_version

from oomguard.introspection.tensors import PLAIN_TENSORS, version

_COUNTING_KEY = torch.DispatchKey.ADInplaceOrView  # The stage of the dispatcher that counts writes.
_library = torch.library.Library("aten", "IMPL")
_innermost: ContextVar[counting_writes | None] = ContextVar("counting_writes", default=None)


class counting_writes:
    """Inside, every foreach operator adds one to the version of each tensor that it writes to.

    Autograd refuses a saved tensor whose version has moved. So for code that must run as it does without
    a guard, `at_once=False` adds the missing counts only when the block ends.

    A class and not a generator, because every step enters it.
    """

    def __init__(self, device: torch.device, at_once: bool = True) -> None:
        _add_missing_kernels(device)
        self._at_once = at_once
        self._uncounted: list[Tensor] = []

    def __enter__(self) -> None:
        self._token = _innermost.set(self)

    def __exit__(self, *_: object) -> None:
        _innermost.reset(self._token)
        if self._uncounted:
            increment_version(self._uncounted)
            self._uncounted = []

    def add(self, written: list[Tensor]) -> None:
        if self._at_once:
            increment_version(written)
        else:
            self._uncounted += written


@functools.cache
def foreach_writers() -> tuple[OpOverload, ...]:
    """Every in-place foreach operator of this torch."""
    names = (name for name in dir(torch) if name.startswith("_foreach_") and name.endswith("_"))
    packets = (getattr(torch.ops.aten, name) for name in names)
    return tuple(getattr(packet, overload) for packet in packets for overload in packet.overloads())


def is_counted(operator: OpOverload) -> bool:
    """Whether versions show this operator's writes, inside `counting_writes`."""
    return operator in foreach_writers() or operator.has_kernel_for_dispatch_key(_COUNTING_KEY)


@functools.cache
def _add_missing_kernels(device: torch.device) -> None:
    """Asks this very torch and device which operators need one. On a CPU they loop over ordinary ones."""
    if device.type in ("cpu", "meta"):
        return
    with torch.inference_mode(False), torch.no_grad():
        for operator in foreach_writers():
            if not _counts_its_writes(operator, device):
                _add_kernel(operator)


def _counts_its_writes(operator: OpOverload, device: torch.device) -> bool:
    empty = torch.empty(0, dtype=torch.float32, device=device)  # So this takes no memory and no kernel.
    samples = {"List[Tensor]": [empty], "List[number]": [1.0], "number": 1.0}
    required = [str(one.type) for one in operator._schema.arguments if not one.has_default_value()]
    try:
        operator(*(samples[kind] for kind in required))
    except (KeyError, RuntimeError):  # An operator that cannot be asked in this way is not trusted.
        return False
    return version(empty) > 0


def _add_kernel(operator: OpOverload) -> None:
    def kernel(keys: Any, written: list[Tensor], *args: Any, **kwargs: Any) -> None:
        counter = _innermost.get()
        watched = counter is not None and bool(written) and type(written[0]) in PLAIN_TENSORS
        before = version(written[0]) if watched else None
        operator.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, written, *args, **kwargs)
        if counter is not None and watched and version(written[0]) == before:
            counter.add(written)

    if not operator.has_kernel_for_dispatch_key(_COUNTING_KEY):
        _library.impl(operator, kernel, _COUNTING_KEY.name, with_keyset=True)
