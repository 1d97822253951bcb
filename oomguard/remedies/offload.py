"""The remedy "offload" keeps what autograd saves in CPU memory until the backward pass needs it.

As under torch's own hooks, a tensor that a custom `autograd.Function` saves comes back without its Python
attributes. `torch.func` allows no such hooks, so a step that uses it goes straight on to paging.

The same name allows two more things, which `paging/` does: the optimizer's state may live in CPU memory, and
the planner's last candidates are paged.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch

from oomguard.compiling import uncompiled
from oomguard.diagnostics.host_limits import why_host_cannot_help
from oomguard.paging.activations import SavedActivations, Transfers
from oomguard.remedies.base import Plan, Remedy, RemedyFailed, RemedyScope

_SHARES = 16
_LAST_LEVEL = _SHARES + 1


class Offload(Remedy):
    """At level n, this offloads the first n sixteenths of the saved bytes.

    One more level needs the least of all. Its copies do not overlap the computation, and it replaces
    checkpointing, since a block that is recomputed has all its activations on the device at once.
    """

    title = "offloading"
    participle = "offloaded"
    offer = "it keeps tensors that do not fit in CPU memory, and the result stays the same"
    advice = "use a device with more memory, since offloaded tensors cross to the host at every step"
    helps_evaluation = False

    def __init__(self, scope: RemedyScope) -> None:
        super().__init__(scope)
        self._transfers = Transfers()

    @classmethod
    def describe(cls, plan: Plan, level: int) -> str:
        if plan.is_paged:
            return "with paging to the host"
        share = "its" if level >= _SHARES else f"{level / _SHARES:.0%} of its"
        return f"with {share} activations offloaded to the host"

    @classmethod
    def replaces(cls, level: int) -> Sequence[str]:
        return ["checkpointing"] if level == _LAST_LEVEL else []

    def levels_to_try(self) -> Sequence[int]:
        return _SHARES, _LAST_LEVEL

    def why_unusable(self, device: torch.device) -> str | None:
        return why_host_cannot_help(device)

    def shortfall(self) -> str | None:
        return self._transfers.shortfall

    @contextmanager
    def around_attempt(self, level: int) -> Iterator[None]:
        self._transfers.begin(overlaps=level < _LAST_LEVEL)
        try:
            # A compiled graph saves all its tensors only as it returns, which may be too late.
            with uncompiled() if level >= _SHARES else nullcontext():
                yield
        except RuntimeError as error:
            if "saved tensor hooks" in str(error):
                reason = "the step uses torch.func, whose activations cannot be offloaded"
                raise RemedyFailed("offload", reason, 'Take "offload" out of `remedies`.') from error
            raise
        finally:
            self._transfers.finish()

    @contextmanager
    def around_forward(self, level: int, device: torch.device) -> Iterator[None]:
        saved = SavedActivations(self._transfers, min(level / _SHARES, 1))
        try:
            with torch.autograd.graph.saved_tensors_hooks(saved.pack, saved.unpack):
                yield
            saved.offload_the_rest()  # The step has let go of its variables only now.
        finally:
            saved.close()
