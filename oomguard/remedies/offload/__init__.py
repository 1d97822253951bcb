"""The remedy "offload", which keeps what autograd saves on the host until the backward pass needs it.

The same name allows the optimizer's state to live on the host. That outlasts a batch, and so is not part of
a plan: see `optimizer/host_state.py`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from oomguard.memory.host.budget import HOST_IS_FULL, HostBudget, why_host_cannot_help
from oomguard.remedies.base import Plan, Remedy, RemedyFailed, RemedyScope
from oomguard.remedies.offload.activations import SavedActivations
from oomguard.remedies.offload.transfers import Transfers

_SHARES = 16
_LAST_LEVEL = _SHARES + 1


class Offload(Remedy):
    """At level n, offloads the first n sixteenths of the saved bytes.

    One more level needs the least of all. Its copies do not overlap the computation, and it replaces
    checkpointing, since a block that is recomputed has all its activations on the device at once.
    """

    title = "offloading"
    participle = "offloaded"
    offer = "it keeps activations and the optimizer's state in CPU memory, and the result stays the same"
    advice = "use a device with more memory, since offloaded tensors cross to the host at every step"
    helps_evaluation = False

    def __init__(self, scope: RemedyScope) -> None:
        super().__init__(scope)
        self._transfers = Transfers(HostBudget(scope.options.host_limit))

    @classmethod
    def describe(cls, plan: Plan, level: int) -> str:
        share = "its" if level >= _SHARES else f"{level / _SHARES:.0%} of its"
        return f"with {share} activations offloaded to the host"

    @classmethod
    def replaces(cls, level: int) -> Sequence[str]:
        return ["checkpointing"] if level == _LAST_LEVEL else []

    def levels(self) -> int:
        return _LAST_LEVEL

    def stages(self) -> Sequence[int]:
        return _SHARES, _LAST_LEVEL

    def obstacle(self, device: torch.device) -> str | None:
        return why_host_cannot_help(device)

    def shortfall(self) -> str | None:
        return HOST_IS_FULL if self._transfers.host_was_full else None

    def release(self) -> None:
        self._transfers.free_buffers()

    @contextmanager
    def around_attempt(self, level: int) -> Iterator[None]:
        self._transfers.begin(overlaps=level < _LAST_LEVEL)
        try:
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
            saved.offload_what_is_due()  # The step has let go of its variables only now.
        finally:
            saved.close()
