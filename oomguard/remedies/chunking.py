"""The remedy "chunking": the step runs once on the whole batch, and parts of the model in chunks of it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch.utils.checkpoint import CheckpointError

from oomguard.caveats import Caveat
from oomguard.compiling import uncompiled
from oomguard.errors import Restart
from oomguard.remedies.base import Plan, Remedy, RemedyScope
from oomguard.remedies.checkpointing import exempting
from oomguard.remedies.encoders import ChunkedEncoders, Encoder, find_encoders
from oomguard.remedies.logits import ChunkedHeads, Heads

_STAGES = (4, 7, 10)  # Many chunks are slow, so a failing batch tries 16 and 128 before 1,024.


class Chunking(Remedy):
    """At level n, runs encoders and language model heads in up to 2**n chunks.

    Below the highest level, an encoder's chunks take the place of checkpointing inside it.
    """

    title = "chunking"
    participle = "chunked"
    offer = "it runs encoders and a language model's head in chunks, and the result stays the same"
    advice = (
        "use a cached contrastive loss for encoders, or a fused linear cross-entropy for a language model"
    )

    def __init__(self, scope: RemedyScope) -> None:
        super().__init__(scope)
        self._chunked = ChunkedEncoders(scope.model_index)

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
        return _STAGES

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
        return self._chunked.caveat

    def model_has_changed(self) -> None:
        vars(self).pop("_heads", None)
        vars(self).pop("_encoders", None)

    @contextmanager
    def around_attempt(self, level: int) -> Iterator[None]:
        self.was_idle = True
        with self._chunked.attempt() as used:
            try:
                with uncompiled():  # Compiled code would miss the patches.
                    yield
            except (CheckpointError, RuntimeError) as error:
                if not used or not (isinstance(error, CheckpointError) or "saved tensor hooks" in str(error)):
                    raise
                for encoder in used:
                    encoder.rule_out("it cannot be recomputed in the backward pass")
                raise Restart("an encoder's chunks cannot be recomputed") from error
            self.was_idle &= not used

    @contextmanager
    def around_forward(self, level: int, device: torch.device) -> Iterator[None]:
        heads = ChunkedHeads(self._heads, 2**level, keeps_logits=self.scope.training)
        with ExitStack() as stack:
            if self._heads.weights:
                stack.enter_context(exempting(self._heads.are_in))
            stack.enter_context(heads.active())
            nests = level == _STAGES[-1]
            stack.enter_context(self._chunked.forward(self._encoders, 2**level, nests, heads, device))
            yield
        self.was_idle &= not heads.has_chunked
