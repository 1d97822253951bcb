"""Notice a step that does what no retry can take back, before it does it twice."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedParameter

from oomguard.errors import CannotRecover, Restart
from oomguard.introspection.model_index import ModelIndex
from oomguard.introspection.parameters import leaves_of
from oomguard.introspection.tensors import is_plain, sampled, versions_of
from oomguard.introspection.writes import count_pending_writes
from oomguard.memory.host_tensors import has_same_values, host_copy
from oomguard.memory.readback import HostCopies

_SAMPLED_VALUES = 16


class SideEffects:
    """Watches the passes of the attempts that repeat or split one batch.

    In a steady run of split batches, one forward pass of each is enough. With `thorough` it watches every
    pass, and the first also for what leaves no mark on version counters.

    Args:
        rewritten: The ids of the weights that the step is known to write to. This adds to them.
    """

    def __init__(self, model_index: ModelIndex, parameters: Sequence[Tensor], rewritten: set[int]) -> None:
        self._rewritten = rewritten
        self._suspects: set[int] = set()
        self._model_index, self._known = model_index, parameters
        self._forwards = 0
        self._values_to_check = {"forward", "backward"}
        self._samples: list[tuple[str, HostCopies, HostCopies]] = []  # From before and after a pass.

    @cached_property
    def _parameters(self) -> list[Tensor]:
        # An embedding with `max_norm` rescales its rows in place, which is the same done twice.
        rescaled = {id(embedding.weight) for embedding in self._model_index.rescaling_embeddings}
        return [p for p in self._known if id(p) not in rescaled and type(p) is not UninitializedParameter]

    @contextmanager
    def forward(self, thorough: bool) -> Iterator[None]:
        self._forwards += 1
        # The second pass finds the first one's gradients.
        if not thorough and self._forwards != 2 and not self._suspects:
            yield
            return
        gradients, versions = self._mark_gradients(), self._mark_weights()
        values = self._sample_if_due("forward") if thorough else None
        copies = {id(p): host_copy(_values_of(p)) for p in self._parameters if id(p) in self._rewritten}
        yield
        if (parameter := self._first_change(gradients, self._mark_gradients())) is not None:
            raise CannotRecover(
                f"The step itself changed the gradient of {parameter}, by calling `backward()` or "
                "`zero_grad()`, and would do so again on each retry. Return the loss and leave both to the "
                "loop; use `torch.autograd.grad` for a gradient that the step needs."
            )
        self._allow_only_repeatable_writes(versions, copies)
        self._compare_later("forward", values)

    @contextmanager
    def backward(self, loss: Tensor, thorough: bool) -> Iterator[None]:
        self.compare_samples()
        if not thorough:
            yield
            return
        known = set(map(id, self._known))
        leaves = list(leaves_of([loss.grad_fn]))
        _reject_untracked_leaves([leaf for leaf in leaves if id(leaf) not in known])
        versions, values = self._mark_weights(), self._sample_if_due("backward")
        yield
        self._refuse_changed_weights("backward", versions, self._mark_weights())
        self._compare_later("backward", values)
        ours = [leaf for leaf in leaves if id(leaf) in known]
        if ours and all(leaf.grad is None for leaf in ours):
            self.compare_samples()  # Whether the hook has stepped too decides if a checkpoint is written.
            raise hooks_took_gradients(torn=False)

    def compare_samples(self) -> None:
        """Call before an attempt ends. Until then it is put off to where the host has waited anyway."""
        while self._samples:
            phase, *samples = self._samples.pop(0)
            # As bytes, in which NaN equals NaN.
            before, after = (list(map(pickle.dumps, sample.values())) for sample in samples)
            self._refuse_changed_weights(phase, before, after)

    def _allow_only_repeatable_writes(self, versions: list[int], copies: dict[int, Tensor]) -> None:
        """A write such as `logit_scale.clamp_()` is the same done twice, which another pass can show."""
        marks = zip(self._parameters, versions, self._mark_weights(), strict=True)
        written = {id(p): p for p, before, now in marks if before != now}
        unchanged = {
            key for key in written.keys() & copies if has_same_values(_values_of(written[key]), copies[key])
        }
        changed = written.keys() - unchanged
        if changed and not self._suspects:
            self._suspects = changed
            self._rewritten |= changed
            raise Restart(
                "the step has written to a parameter, and another pass must show that this is harmless"
            )
        if changed := changed | (self._suspects - unchanged):
            raise _changes_weights(
                self._model_index.name_of(next(p for p in self._parameters if id(p) in changed))
            )

    def _compare_later(self, phase: str, values: HostCopies | None) -> None:
        if values is not None:
            self._samples.append((phase, values, self._sample()))
            self._values_to_check.discard(phase)

    def _refuse_changed_weights(self, phase: str, before: Sequence[object], after: Sequence[object]) -> None:
        if (parameter := self._first_change(before, after)) is None:
            return
        raise hooks_took_gradients(torn=True) if phase == "backward" else _changes_weights(parameter)

    def _mark_gradients(self) -> list[object]:
        count_pending_writes(g for p in self._parameters if (g := p.grad) is not None)
        return [None if (g := p.grad) is None else (id(g), g._version) for p in self._parameters]

    def _mark_weights(self) -> list[int]:
        count_pending_writes(self._parameters)
        return versions_of(self._parameters)

    def _sample_if_due(self, phase: str) -> HostCopies | None:
        """Writes through `.data` show only in the values."""
        return self._sample() if phase in self._values_to_check else None

    def _sample(self) -> HostCopies:
        with torch._C._DisableTorchDispatch():  # A check's modes would make this many times dearer.
            readable = (p if is_plain(p) and not p.is_meta else None for p in self._parameters)
            return HostCopies(None if p is None else sampled(p, _SAMPLED_VALUES) for p in readable)

    def _first_change(self, before: Sequence[object], after: Sequence[object]) -> str | None:
        if before == after:
            return None
        changed = next(p for p, a, b in zip(self._parameters, before, after, strict=True) if a != b)
        return self._model_index.name_of(changed)


def _values_of(weight: Tensor) -> Tensor:
    return sampled(weight, weight.numel() + 1)


def _changes_weights(parameter: str) -> CannotRecover:
    return CannotRecover(
        f"The step changes the weights of {parameter} (a moving average, say), and has now done so more "
        "than once for this batch. Move that update out of the step, next to the optimizer's.",
        torn=True,
    )


def _reject_untracked_leaves(leaves: Sequence[Tensor]) -> None:
    # A leaf that the step has just made has no gradient yet. One that outlives the step collects them.
    for leaf in leaves:
        if leaf.grad is not None:
            raise CannotRecover(
                f"The loss depends on a trainable tensor of shape {tuple(leaf.shape)} that is in neither "
                "the model nor the optimizer, so the guard cannot take back its gradient. Make it part "
                "of the model (`nn.ModuleList([first, second])` joins two; under DDP, wrap them "
                "together), or freeze it."
            )


def hooks_took_gradients(torn: bool) -> CannotRecover:
    return CannotRecover(
        "A gradient hook acts on the gradients during the backward pass (an optimizer that steps there, or "
        "a hook that moves them away), and what it did cannot be taken back. Do that work after the "
        "backward pass, or set `micro_batch_size` so that no attempt fails.",
        torn=torn,
    )
