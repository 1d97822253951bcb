"""One checkpointed call of a block: run it now, and run it again, the same way, in the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from oomguard.batches import tensors
from oomguard.introspection.tensors import is_expanded, is_plain, sampled, version, without_subclass
from oomguard.remedies.base import RemedyFailed
from oomguard.remedies.checkpointing.block_state import BlockState
from oomguard.remedies.checkpointing.blocks import Block

SMALL = 2**16  # Elements.
_SAMPLED = 1024
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_statistic(buffer: Tensor) -> bool:
    """Whether a buffer is always copied, since BatchNorm's kernels write without raising the version."""
    return buffer.numel() <= SMALL or (buffer.dim() == 1 and buffer.dtype in _FLOATS)


def is_writable(tensor: Tensor) -> bool:
    return not (is_plain(tensor) and is_expanded(tensor))


def version_counter(tensor: Tensor) -> Tensor:
    """A tensor that shares the version of `tensor` and none of its memory."""
    counter = tensor.detach()
    if is_plain(tensor):
        counter.data = tensor.new_empty(0)
    return counter


def changed(tensor: Tensor, version_before: int, copy: Tensor | None) -> bool:
    """Whether the tensor was written. A write through `.data` shows only in a comparison with `copy`."""
    if version(tensor) != version_before:
        return True
    return copy is not None and is_plain(tensor) and not torch.equal(tensor, copy)


def weight_sums(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.detach().sum().nan_to_num() for parameter in parameters if _is_float(parameter)]


def sample(output: Any) -> list[Tensor]:
    """A few values from all over each tensor of a block's output."""
    found = map(without_subclass, tensors(output))
    return [sampled(tensor, _SAMPLED, any_layout=True).clone() for tensor in found if _is_float(tensor)]


def agree(first: list[Tensor], second: list[Tensor]) -> bool:
    """Whether two results of `sample` are equal up to rounding. Some GPU kernels sum in any order."""
    if [tensor.shape for tensor in first] != [tensor.shape for tensor in second]:
        return False
    return not any(map(_differs, first, second))


def _differs(one: Tensor, other: Tensor) -> bool:
    # A float32 output may have been computed in TF32, or in bf16 under autocast.
    tolerance = 1e-6 if one.dtype == torch.float64 else 2e-2
    return bool((one.float() - other.float()).norm() > tolerance * one.float().norm())


def _is_float(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.dtype in _FLOATS


class CannotCheckpoint(RemedyFailed):
    """A block cannot be run a second time with the same result."""

    def __init__(self, reason: str, *, torn: bool = False) -> None:
        way_out = 'Name other blocks with `blocks=`, or take "checkpointing" out of `remedies`.'
        super().__init__("checkpointing", reason, way_out, torn=torn)


class _Stale(Tensor):
    """Replaces an input whose value is gone. The block may never use it, as with other layers' caches."""

    refuse: Callable[[], NoReturn]

    @classmethod
    def of(cls, refuse: Callable[[], NoReturn]) -> Tensor:
        stale = torch.empty(0, device="cpu").as_subclass(cls)
        stale.refuse = refuse
        return stale

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)).refuse()


class BlockCall:
    """Adds to torch's non-reentrant `checkpoint` what it leaves to its user: side effects, and a check."""

    def __init__(self, block: Block, forward: Callable[..., Any]) -> None:
        self._block, self._forward = block, forward
        self._state: BlockState | None = None
        self._first_run: Callable[[], Any] | None = None
        self._needs_grad: list[bool] = []
        self._subclasses: dict[int, tuple[type[Tensor], dict[str, Any]]] = {}  # With their attributes.
        self._overwritten: dict[int, Tensor] = {}
        self._versions: dict[int, tuple[Tensor, int]] = {}
        self._sample: list[Tensor] | None = None
        self._errors: list[Exception] = []

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._state = state = BlockState((args, tuple(kwargs.items())), self._block)
        found = state.take_tensors()
        tensors = list(map(without_subclass, found))
        self._subclasses = {i: (type(one), vars(one)) for i, one in enumerate(found) if one is not tensors[i]}
        self._needs_grad = [tensor.requires_grad for tensor in tensors]
        self._first_run = lambda: self._watch(tensors, state.first_owned, args, kwargs)
        # `.data` has its own version counter, so torch leaves in-place changes to this class.
        inputs = [tensor.data if is_plain(tensor) else tensor for tensor in tensors]
        try:
            stops_early = self._block.verified
            output = checkpoint(self._either_run, *inputs, use_reentrant=False, early_stop=stops_early)
        finally:
            self._first_run = None
        if self._errors:
            raise self._errors.pop()
        return output

    def release(self) -> None:
        """An output stored in an argument makes a cycle through the graph, which no collector can see."""
        self._state, self._overwritten, self._versions = None, {}, {}

    def _either_run(self, *inputs: Tensor) -> Any:
        first_run, self._first_run = self._first_run, None
        if first_run is None:
            return self._run_again(inputs)
        try:
            return first_run()
        except Exception as error:
            # Raised once `checkpoint` has returned. On an error, that of torch 2.11 leaves its hooks on.
            self._errors.append(error)
            return None

    def _watch(self, tensors: list[Tensor], first_owned: int, args: Any, kwargs: Any) -> Any:
        """Run the block, and keep the earlier value of each tensor that it overwrites."""
        block = self._block
        statistics = {index for index in range(first_owned, len(tensors)) if is_statistic(tensors[index])}
        at_risk = statistics if block.writes is False else range(len(tensors))
        copies = {index: tensors[index].detach().clone() for index in at_risk if is_writable(tensors[index])}
        versions = {index: version(tensor) for index, tensor in enumerate(tensors) if index not in statistics}
        output = self._forward(*args, **kwargs)
        written = {i for i, before in versions.items() if changed(tensors[i], before, copies.get(i))}
        if written - copies.keys():
            self._refuse("it changes its inputs in place in some calls and not in others")
        block.writes = bool(block.writes or written)
        self._overwritten = {index: copies[index] for index in (written | statistics) & copies.keys()}
        self._versions = {i: (version_counter(tensors[i]), versions[i]) for i in versions.keys() - written}
        self._sample = None if block.verified else sample(output)
        return output

    def _run_again(self, inputs: tuple[Tensor, ...]) -> None:
        if self._state is None:
            self._refuse("its backward pass came after the guarded step that ran its forward pass")
        with self._state.restored([*map(self._as_it_was, range(len(inputs)), inputs)]) as (args, kwargs):
            if self._sample is None:
                self._forward(*args, **dict(kwargs))
            else:
                self._verify(self._sample, args, dict(kwargs))

    def _verify(self, expected: list[Tensor], args: Any, kwargs: Any) -> None:
        """A block's first recomputation runs to its end, and is checked for what `BlockState` cannot see."""
        sums = weight_sums(self._block.parameters())
        output = self._forward(*args, **kwargs)
        if not all(map(torch.equal, sums, weight_sums(self._block.parameters()))):
            self._refuse("its forward pass updates its weights, and has now done so twice", torn=True)
        if not agree(expected, sample(output)):
            self._refuse("it gave another output when run again, so it depends on state outside the model")
        self._block.verified = True

    def _as_it_was(self, index: int, tensor: Tensor) -> Tensor:
        if index in self._versions and version(self._versions[index][0]) != self._versions[index][1]:
            return _Stale.of(lambda: self._refuse("one of its inputs was changed in place after it ran"))
        tensor = self._overwritten.get(index, tensor).detach().requires_grad_(self._needs_grad[index])
        tensor = tensor.clone() if index in self._overwritten else tensor
        if index in self._subclasses:
            kind, attributes = self._subclasses[index]
            tensor = tensor.as_subclass(kind)
            vars(tensor).update(attributes)
        return tensor

    def _refuse(self, reason: str, torn: bool = False) -> NoReturn:
        raise CannotCheckpoint(f"the block {self._block.name} cannot be checkpointed: {reason}", torn=torn)
