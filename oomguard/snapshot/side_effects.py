"""`SideEffects` notices a step that writes to weights or gradients, before it makes that write twice.

They are too large for a snapshot. `originals.py` copies the weights that a step overwrites.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from operator import attrgetter, ne
from typing import NoReturn

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedParameter

from oomguard.errors import CannotRecover, RetryBatch
from oomguard.host_copies import has_same_values, host_copy
from oomguard.model_index import ModelIndex
from oomguard.objects import are_same
from oomguard.snapshot.originals import Originals
from oomguard.snapshot.values import Samples
from oomguard.tensors import is_plain, leaves_of, sampled
from oomguard.writes import count_pending_writes, versions_of

_SAMPLED_VALUES = 16
_STEADILY_SAMPLED_WEIGHTS = 4  # Enough to meet a teacher, whose moving average may begin after a warm-up.
_grad = attrgetter("grad")


class SideEffects:
    """Watches the forward and backward passes of a batch that is repeated or split.

    In a steady run of split batches, it watches one forward pass of each, and samples a few weights. With
    `thorough` it watches every pass, and in the first samples all. `rewritten` has the ids of the parameters
    that the step is known to write to, and this class adds to it. `weights` are those that a forward pass
    must not change.

    Attributes:
        suspects: The ids of the parameters whose writes the next pass must show to be harmless.
    """

    def __init__(
        self,
        model_index: ModelIndex,
        parameters: Sequence[Tensor],
        weights: Sequence[Tensor],
        rewritten: set[int],
    ) -> None:
        self._model_index, self._known, self._rewritten = model_index, parameters, rewritten
        # An embedding with `max_norm` rescales its rows in place, and doing that twice changes nothing.
        rescaled = {id(embedding.weight) for embedding in model_index.rescaling_embeddings}
        self._parameters, self._weights = _watchable(parameters, rescaled), _watchable(weights, rescaled)
        self.suspects: set[int] = set()
        self._forwards = 0
        self._unsampled = {"forward": self._weights, "backward": self._parameters}
        self._samples: list[_SampledPass] = []

    @contextmanager
    def forward(self, thorough: bool, originals: Originals | None) -> Iterator[None]:
        """`originals` surrounds the same pass, if it does from the start."""
        self._forwards += 1
        weights = self._unsampled["forward"] if thorough else ()
        if not thorough and self._forwards == 1:
            weights = self._weights[:: -(len(self._weights) // _STEADILY_SAMPLED_WEIGHTS | 1)]
        samples = self._under_way = _SampledPass("forward", weights)
        if self._forwards == 1:
            self._held = self._model_index.held_parameters()
        # The second pass finds the first one's gradients.
        if not thorough and self._forwards != 2 and not self.suspects:
            yield
            self._compare_later(samples)
            return
        gradients, versions = self._mark_gradients(), _versions(self._weights)
        rewritten = (p for p in self._weights if id(p) in self._rewritten) if self._rewritten else ()
        copies = {id(p): (p, host_copy(_values_of(p))) for p in rewritten}
        yield
        for parameter in compress(self._parameters, map(ne, gradients, self._mark_gradients())):
            raise CannotRecover(
                f"The step itself changed the gradient of {self._model_index.name_of(parameter)}, by calling "
                "`backward()` or `zero_grad()`, and would do so again on each retry. Return the loss and "
                "leave both to the loop; use `torch.autograd.grad` for a gradient that the step needs."
            )
        written = set(map(id, compress(self._weights, map(ne, versions, _versions(self._weights)))))
        kept = {key for key, (weight, copy) in copies.items() if has_same_values(_values_of(weight), copy)}
        if self.suspects and originals is not None:
            written |= self.suspects & originals.written_in_last_call()
        self._allow_only_repeatable_writes((written | copies.keys()) - kept, repeated=written & kept)
        self._compare_later(samples)

    @contextmanager
    def backward(self, loss: Tensor, thorough: bool) -> Iterator[None]:
        self.compare_samples()
        if not thorough:
            yield
            return
        known = set(map(id, self._known))
        leaves = list(leaves_of([loss.grad_fn]))
        for leaf in leaves:
            # A leaf that the step has just made has no gradient yet. One that outlives the step has.
            if id(leaf) not in known and leaf.grad is not None:
                raise CannotRecover(
                    f"The loss depends on a trainable tensor of shape {tuple(leaf.shape)} that is in neither "
                    "the model nor the optimizer, so the guard cannot roll back its gradient. Make it part "
                    "of the model (`nn.ModuleList([first, second])` joins two; under DDP, wrap them "
                    "together), or freeze it."
                )
        versions, samples = _versions(self._parameters), _SampledPass("backward", self._unsampled["backward"])
        yield
        if _versions(self._parameters) != versions:
            raise hooks_took_gradients(partly_updated=True)
        self._compare_later(samples)
        ours = [leaf for leaf in leaves if id(leaf) in known]
        if ours and all(leaf.grad is None for leaf in ours):
            self.compare_samples()  # Whether the hook has stepped too decides if a checkpoint is written.
            raise hooks_took_gradients(partly_updated=False)

    def is_first_pass_without_writes(self) -> bool:
        """Ask during a forward pass. `functional_call` may have put other weights in for a while."""
        if self._forwards > 1 or not are_same(self._model_index.held_parameters(), self._held):
            return False
        self._under_way.end()
        return not self._under_way.changed()

    def compare_samples(self, may_retry: bool = True) -> None:
        """Call before an attempt ends, and otherwise only where the host has waited for the GPU anyway."""
        while self._samples:
            samples = self._samples.pop(0)
            changed = samples.changed()
            if changed and samples.phase == "backward":
                raise hooks_took_gradients(partly_updated=True)
            if changed and not may_retry:
                raise WeightsChanged(self._model_index.name_of(changed[0]))
            if new := set(map(id, changed)) - self._rewritten:
                self._suspect(new)

    def _allow_only_repeatable_writes(self, changed: set[int], repeated: set[int]) -> None:
        """Allow a write such as `logit_scale.clamp_()`, if a second pass shows that it changes no more."""
        if changed and not self.suspects:
            self._suspect(changed)
        if changed := changed | (self.suspects - repeated):
            parameter = next(p for p in self._weights if id(p) in changed)
            raise WeightsChanged(self._model_index.name_of(parameter))

    def _suspect(self, changed: set[int]) -> NoReturn:
        self.suspects |= changed
        self._rewritten |= changed
        raise RetryBatch("the step has written to a parameter, and another pass must show if that matters")

    def _compare_later(self, samples: _SampledPass) -> None:
        samples.end()
        self._samples.append(samples)
        if samples.weights is self._unsampled[samples.phase]:
            self._unsampled[samples.phase] = ()

    def _mark_gradients(self) -> list[tuple[int, int] | None]:
        with torch._C.DisableTorchFunction():
            gradients = list(map(_grad, self._parameters))
            count_pending_writes(one for one in gradients if one is not None)
            return [None if one is None else (id(one), one._version) for one in gradients]


class _SampledPass:
    """Samples of some weights before and after one pass, which alone show a write through `.data`.

    They are sent to the host at once, so that the pass's own wait serves for them too.
    """

    def __init__(self, phase: str, weights: Sequence[Tensor]) -> None:
        self.phase, self.weights = phase, weights
        with torch._C.DisableTorchFunction():
            self._sampled = [one for one in weights if is_plain(one) and not one.is_meta]
        self._before = self._read()

    def end(self) -> None:
        self._after = self._read()

    def changed(self) -> list[Tensor]:
        with torch._C.DisableTorchFunction():
            return [self._sampled[index] for index in sorted(self._before.changed_in(self._after))]

    def _read(self) -> Samples:
        with torch._C.DisableTorchFunction():  # The check's modes would make this far slower.
            on_host = all(one.is_cpu for one in self._sampled)
            samples = Samples(self._sampled, _SAMPLED_VALUES, on_host, any_layout=True)
            samples.send_to_host()
        return samples


def _watchable(parameters: Sequence[Tensor], skipped: set[int]) -> Sequence[Tensor]:
    if not skipped and UninitializedParameter not in map(type, parameters):
        return parameters
    return [one for one in parameters if id(one) not in skipped and type(one) is not UninitializedParameter]


def _values_of(parameter: Tensor) -> Tensor:
    return sampled(parameter, parameter.numel() + 1)


def _versions(parameters: Sequence[Tensor]) -> list[int]:
    with torch._C.DisableTorchFunction():  # Or a check's mode would be asked about each.
        count_pending_writes(parameters)
        return versions_of(parameters)


class WeightsChanged(CannotRecover):
    """The step has changed a weight twice for one batch. That stops the run unless there is a copy of it."""

    def __init__(self, parameter: str) -> None:
        super().__init__(
            f"The step changes the weights of {parameter} (a moving average, say), and had begun to before "
            "the guard could save them. Move that update out of the step, next to the optimizer's.",
            partly_updated=True,
        )
        self.parameter = parameter


def hooks_took_gradients(partly_updated: bool) -> CannotRecover:
    return CannotRecover(
        "A gradient hook acts on the gradients during the backward pass (an optimizer that steps there, or "
        "a hook that moves them away), and what it did cannot be rolled back. Do that work after the "
        "backward pass, or set `micro_batch_size` so that no attempt fails.",
        partly_updated=partly_updated,
    )
