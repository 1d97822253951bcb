"""The remedy "chunking" runs the step once on the whole batch, and parts of the model in chunks of it.

`encoders.py` cuts submodules by samples, and `logits.py` cuts a language model's head by tokens.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from oomguard.caveats import Caveat
from oomguard.compiling import uncompiled
from oomguard.errors import RetryBatch
from oomguard.remedies.base import Plan, Remedy
from oomguard.remedies.checkpointing import exempting
from oomguard.remedies.encoders import ChunkedEncoders, Encoder, find_encoders
from oomguard.remedies.logits import ChunkedHeads, Heads
from oomguard.remedies.recompute import BlockCalls, why_recomputation_failed

_LEVELS = (4, 7, 10)  # Many chunks are slow, so a failing batch tries 16 and 128 before 1,024.


class Chunking(Remedy):
    """At level n, this runs encoders and language model heads in up to 2**n chunks.

    Below the highest level, an encoder's chunks take the place of checkpointing inside it.
    """

    title = "chunking"
    participle = "chunked"
    offer = "it runs encoders and a language model's head in chunks, and the result stays the same"
    advice = (
        "use a cached contrastive loss for encoders, or a fused linear cross-entropy for a language model"
    )
    has_fixed_cost = True  # What runs in chunks is computed twice, however many they are.
    _calls: BlockCalls  # Of the present attempt.

    @functools.cached_property
    def _heads(self) -> Heads:
        return Heads(self.scope.model_index.modules)

    @functools.cached_property
    def _encoders(self) -> list[Encoder]:
        return find_encoders(self.scope.model_index)

    @classmethod
    def describe(cls, plan: Plan, level: int) -> str:
        return f"with chunking (up to {2**level:,} chunks)"

    def levels_to_try(self) -> Sequence[int]:
        return _LEVELS

    def why_unusable(self, device: torch.device) -> str | None:
        if self.scope.is_sharded:
            return "under FSDP2 each chunk would have to gather the parameters again"
        if self._heads.weights or any(encoder.may_be_independent() for encoder in self._encoders):
            return None
        return "the model has no language model head, and no submodule that treats each sample on its own"

    def shortfall(self) -> str | None:
        reasons = [self._heads.shortfall, *(encoder.shortfall for encoder in self._encoders)]
        return " ".join([reason for reason in reasons if reason][:3]) or None

    def found_caveat(self) -> Caveat | None:
        return next((encoder.caveat for encoder in self._encoders if encoder.caveat), None)

    def model_has_changed(self) -> None:
        vars(self).pop("_heads", None)
        vars(self).pop("_encoders", None)

    @contextmanager
    def around_attempt(self, level: int) -> Iterator[None]:
        self.was_idle = True
        with BlockCalls() as calls, uncompiled():  # Compiled code would miss the patches.
            self._calls = calls
            try:
                yield
            except RuntimeError as error:
                if not (calls.blocks and why_recomputation_failed(error)):
                    raise
                for encoder in (one for one in self._encoders if one in calls.blocks):
                    encoder.rule_out("it cannot be recomputed in the backward pass")
                raise RetryBatch("an encoder's chunks cannot be recomputed") from error

    @contextmanager
    def around_forward(self, level: int, device: torch.device) -> Iterator[None]:
        heads, devices = ChunkedHeads(self._heads, 2**level), [device, *self.scope.model_index.devices()]
        encoders = ChunkedEncoders(2**level, level == _LEVELS[-1], heads, self._calls, devices)
        with ExitStack() as stack:
            if self._heads.weights:
                stack.enter_context(exempting(self._heads.are_in))
            stack.enter_context(heads.active())
            stack.enter_context(encoders.active(self._encoders))
            yield
        self.was_idle &= not (heads.has_chunked or encoders.has_chunked)
