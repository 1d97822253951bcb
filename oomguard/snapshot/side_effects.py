"""Handle a step that writes to weights, gradients or its inputs, which are too large for a snapshot.

`SideEffects` notices such a write before the step makes it twice. `Originals` copies a tensor just before it
is overwritten, so that the write can be undone.
"""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from operator import attrgetter, ne
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedParameter

from oomguard.diagnostics.host_limits import host_budget
from oomguard.errors import CannotRecover, RetryBatch
from oomguard.host_copies import HostCopies, has_same_values, host_copy
from oomguard.model_index import ModelIndex
from oomguard.operators import Call, OperatorMode, tensors_in, unobserved
from oomguard.snapshot.tensors import overwrite
from oomguard.tensors import is_dense, is_expanded, is_plain, leaves_of, overrides_dispatch, sampled
from oomguard.writes import count_pending_writes, version, versions_of

_SAMPLED_VALUES = 16
_STEADILY_SAMPLED_WEIGHTS = 4  # Enough to meet a teacher, whose moving average may begin after a warm-up.
_NO_VALUES = HostCopies(())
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
        """Ask during a forward pass. It goes by the samples, and waits for the device."""
        if self._forwards > 1:
            return False
        self._under_way.end()
        return not list(self._under_way.changed())

    def compare_samples(self, may_retry: bool = True) -> None:
        """Call before an attempt ends, and otherwise only where the host has waited for the GPU anyway."""
        while self._samples:
            samples = self._samples.pop(0)
            changed = list(samples.changed())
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
    """A few values of some weights before and after one pass, which alone show a write through `.data`."""

    def __init__(self, phase: str, weights: Sequence[Tensor]) -> None:
        self.phase, self.weights = phase, weights
        self._before = self._read()

    def end(self) -> None:
        self._after = self._read()

    def changed(self) -> Iterator[Tensor]:
        # As bytes, in which NaN equals NaN.
        before, after = (map(pickle.dumps, one.values()) for one in (self._before, self._after))
        return compress(self.weights, map(ne, before, after))

    def _read(self) -> HostCopies:
        if not self.weights:
            return _NO_VALUES
        with torch._C.DisableTorchFunction(), unobserved():  # The check's modes would make this far slower.
            return HostCopies(
                sampled(one, _SAMPLED_VALUES, any_layout=True) if is_plain(one) and not one.is_meta else None
                for one in self.weights
            )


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


Table = dict[str, Any]  # A module's parameters.


class _Original:
    """One tensor as it was. `data` keeps its memory and shape, which the step may replace."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.data, self.version = tensor, tensor.data, version(tensor)
        self.storage = id(self.data.untyped_storage())
        self.values: Tensor | None = None
        self.is_written = self.was_undone = False  # Since it was last restored, and ever.

    @property
    def is_replaced(self) -> bool:
        now, then = self.tensor, self.data
        is_same_view = (now.shape, now.stride(), now.dtype) == (then.shape, then.stride(), then.dtype)
        return now.untyped_storage() is not then.untyped_storage() or not is_same_view

    @property
    def is_lost(self) -> bool:
        return self.values is None and version(self.tensor) != self.version

    @property
    def has_first_values(self) -> bool:
        first = self.data if self.values is None else self.values
        return not self.is_lost and has_same_values(self.tensor, first)

    def restore(self) -> None:
        self.was_undone, self.is_written = self.was_undone or self.is_written or self.is_replaced, False
        if self.values is not None:
            overwrite(self.data, self.values)
        if self.is_replaced:
            self.tensor.data = self.data


class Originals(OperatorMode):
    """Copies each weight and input that the code inside it is about to overwrite.

    Compiled code stays compiled, so what that overwrites is not saved, and a retry is then refused.
    """

    _host_has_room = True

    def __init__(self, weights: Iterable[Tensor], tables: Iterable[Table], inputs: Iterable[Tensor]) -> None:
        super().__init__()
        with torch._C.DisableTorchFunction():
            places = ((table, name, one) for table in tables for name, one in table.items())
            self._places = [place for place in places if place[2] is not None and _has_memory(place[2])]
            self._weights = list(map(_Original, filter(_has_memory, weights)))
            self._inputs = [_Original(one) for one in inputs if _has_memory(one) and not one.requires_grad]
            self._by_storage: defaultdict[int, list[_Original]] = defaultdict(list)
            for original in (*self._weights, *self._inputs):
                self._by_storage[original.storage].append(original)
        # The storages that the present call has written to, and those that any has read before that.
        self._written: set[int] = set()
        self._read_first: set[int] = set()

    def begin_call(self) -> None:
        self._written = set()

    @property
    def is_complete(self) -> bool:
        """Whether every write so far can be undone."""
        with torch._C.DisableTorchFunction():
            return self._host_has_room and not any(one.is_lost for one in self._weights)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = Call(op, args, kwargs)
        with torch._C.DisableTorchFunction():
            for storage in self._storages_among(call.targets()) if call.traits.written else ():
                self._written.add(storage)
                self._save(self._by_storage[storage])
            if not call.traits.returns_view:
                self._read_first |= self._storages_among(tensors_in(args)) - self._written
        return op(*args, **kwargs)

    def written_in_last_call(self) -> set[int]:
        """The ids of those weights."""
        with torch._C.DisableTorchFunction():
            return {
                id(one.tensor) for one in self._weights if one.storage in self._written or one.is_replaced
            }

    def used_and_changed(self, are_first: bool) -> Tensor | None:
        """A weight that the step has used before it wrote to it, so that another call sees other values.

        One that has been put back does not count, if the copies `are_first`, from before any call.
        """
        with torch._C.DisableTorchFunction():
            changed = (one for one in self._used_and_written() if not (are_first and one.has_first_values))
            return next((one.tensor for one in changed), None)

    def replaced_parameter(self) -> Tensor | None:
        """One in whose place the step has put a new `nn.Parameter`."""
        return next((one for _, _, one in self._replaced_places()), None)

    def shows_writes(self) -> bool:
        """A single number, such as a temperature that is clamped, does not count."""
        if self.replaced_parameter() is not None:
            return True
        with torch._C.DisableTorchFunction():
            originals = (*self._inputs, *(one for one in self._weights if one.data.numel() > 1))
            return any(
                one.is_written or one.was_undone or one.is_replaced or one.is_lost for one in originals
            )

    def has_lost_a_write(self) -> bool:
        """Whether a write to a weight was undone, and has not been made again."""
        with torch._C.DisableTorchFunction():
            return any(one.was_undone and not (one.is_written or one.is_replaced) for one in self._weights)

    def restore_weights(self) -> None:
        for table, name, parameter in self._replaced_places():
            table[name] = parameter
        with torch._C.DisableTorchFunction():
            for original in self._weights:
                original.restore()

    def restore_used_weights(self) -> None:
        """Only those that the step has used before it wrote to them, as it does to swap an average in."""
        with torch._C.DisableTorchFunction():
            for original in self._used_and_written():
                original.restore()

    def restore_inputs(self) -> None:
        """Their versions go back too, so that only the writes that were not seen still show."""
        with torch._C.DisableTorchFunction():
            for original in self._inputs:
                if original.is_lost or (original.values is None and not original.is_replaced):
                    continue
                original.restore()
                if not original.tensor.is_inference():
                    torch._C._autograd._unsafe_set_version_counter((original.tensor,), (original.version,))

    def _storages_among(self, tensors: Iterable[Tensor]) -> set[int]:
        dense = (one for one in tensors if torch._C._has_storage(one) and not overrides_dispatch(one))
        return {id(one.untyped_storage()) for one in dense} & self._by_storage.keys()

    def _used_and_written(self) -> Iterator[_Original]:
        """A single number does not count, since `x.copy_(x.clamp(...))` reads it too."""
        used = (one for one in self._weights if one.storage in self._read_first and one.data.numel() > 1)
        return (one for one in used if one.is_written or one.is_replaced)

    def _replaced_places(self) -> Iterator[tuple[Table, str, Tensor]]:
        places = self._places
        return ((table, name, one) for table, name, one in places if name in table and table[name] is not one)

    def _save(self, originals: Sequence[_Original]) -> None:
        for original in originals:
            original.is_written = True
            if original.values is None and not (original.is_lost or is_expanded(original.data)):
                self._host_has_room = self._host_has_room and host_budget.take(original.data.nbytes)
                with unobserved():
                    original.values = host_copy(original.data) if self._host_has_room else None


def _has_memory(tensor: Tensor) -> bool:
    is_real = not (torch.nn.parameter.is_lazy(tensor) or overrides_dispatch(tensor) or tensor.is_meta)
    return is_real and is_dense(tensor) and not tensor.is_quantized and torch._C._has_storage(tensor)
