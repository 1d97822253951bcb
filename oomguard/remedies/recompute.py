"""One checkpointed call of a block: run it now, and run it again, the same way, in the backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from oomguard.errors import CannotRecover
from oomguard.remedies.blocks import Block
from oomguard.remedies.snapshot import Snapshot

WAY_OUT = 'Name other blocks with `blocks=`, or take "checkpointing" out of `remedies`.'
SAMPLES_PER_DIMENSION = 8


class Call:
    """Adds to torch's non-reentrant `checkpoint` what it leaves to its user: side effects, and a check."""

    def __init__(self, block: Block, forward: Callable[..., Any]) -> None:
        self._block, self._forward = block, forward
        self._snapshot: Snapshot | None = None
        self._first_run: Callable[[], Any] | None = None
        self._needs_grad: list[bool] = []
        self._overwritten: dict[int, Tensor] = {}
        self._versions: list[tuple[Tensor, int]] = []
        self._sample: list[Tensor] | None = None

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._snapshot = snapshot = Snapshot((args, tuple(kwargs.items())), self._block.modules())
        tensors = snapshot.take_tensors()
        self._needs_grad = [tensor.requires_grad for tensor in tensors]
        self._first_run = lambda: self._watch(tensors, snapshot.first_owned, args, kwargs)
        # `.data` has its own version counter, so torch leaves in-place changes to this class.
        inputs = [tensor.data if _is_plain(tensor) else tensor for tensor in tensors]
        try:
            return checkpoint(self._either_run, *inputs, use_reentrant=False, early_stop=self._block.verified)
        finally:
            self._first_run = None

    def release(self) -> None:
        """An output stored in an argument makes a cycle through the graph, which no collector can see."""
        self._snapshot, self._overwritten, self._versions = None, {}, []

    def _either_run(self, *inputs: Tensor) -> Any:
        first_run, self._first_run = self._first_run, None
        return first_run() if first_run else self._run_again(inputs)

    def _watch(self, tensors: list[Tensor], first_owned: int, args: Any, kwargs: Any) -> Any:
        """Run the block, and keep the earlier value of each tensor that it overwrites."""
        block = self._block
        # BatchNorm's kernels write their statistics without a new version, so vectors are always kept.
        vectors = {index for index in range(first_owned, len(tensors)) if tensors[index].dim() <= 1}
        at_risk = vectors if block.writes is False else range(len(tensors))
        copies = {index: tensors[index].detach().clone() for index in at_risk if _is_writable(tensors[index])}
        versions = [_version(tensor) for tensor in tensors]
        output = self._forward(*args, **kwargs)
        written = {index for index, tensor in enumerate(tensors) if _version(tensor) != versions[index]}
        if written - copies.keys():
            self._refuse("it changes its inputs in place in some calls and not in others")
        block.writes = bool(block.writes or written - vectors)
        self._overwritten = {index: copies[index] for index in (written | vectors) & copies.keys()}
        untouched = (tensor for index, tensor in enumerate(tensors) if index not in self._overwritten)
        self._versions = [(_version_counter(tensor), _version(tensor)) for tensor in untouched]
        self._sample = None if block.verified else _sample(output)
        return output

    def _run_again(self, inputs: tuple[Tensor, ...]) -> None:
        if self._snapshot is None:
            self._refuse("its backward pass came after the guarded step that ran its forward pass")
        if any(_version(counter) != version for counter, version in self._versions):
            self._refuse("one of its inputs was changed in place after it ran")
        with self._snapshot.restored([*map(self._as_it_was, range(len(inputs)), inputs)]) as (args, kwargs):
            output = self._forward(*args, **dict(kwargs))
        if self._sample is not None:
            if not _agree(self._sample, _sample(output)):
                self._refuse(
                    "it gave another output when run again, so it depends on state outside the model"
                )
            self._block.verified = True

    def _as_it_was(self, index: int, tensor: Tensor) -> Tensor:
        tensor = self._overwritten.get(index, tensor).detach().requires_grad_(self._needs_grad[index])
        return tensor.clone() if index in self._overwritten else tensor

    def _refuse(self, reason: str) -> NoReturn:
        raise CannotRecover(f"The block {self._block.name} cannot be checkpointed: {reason}. {WAY_OUT}")


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return type(tensor) is Tensor and is_dense and not tensor.is_inference()


def _is_writable(tensor: Tensor) -> bool:
    """An expanded tensor, such as a mask, cannot be written to, and its copy would be far larger."""
    if not _is_plain(tensor):
        return True
    return all(stride or size <= 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _version_counter(tensor: Tensor) -> Tensor:
    """A tensor that shares the version of `tensor` and none of its memory."""
    counter = tensor.detach()
    if _is_plain(tensor):
        counter.data = tensor.new_empty(0)
    return counter


def _sample(output: Any) -> list[Tensor]:
    """A few values from all over each output."""
    tensors = [leaf.detach() for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
    return [
        tensor[tuple(slice(None, None, size // SAMPLES_PER_DIMENSION + 1) for size in tensor.shape)].clone()
        for tensor in tensors
        if _is_plain(tensor) and tensor.is_floating_point()
    ]


def _agree(first: list[Tensor], second: list[Tensor]) -> bool:
    """Equal but for rounding, since some GPU kernels sum in any order."""
    if [tensor.shape for tensor in first] != [tensor.shape for tensor in second]:
        return False
    return not any(
        (one.float() - other.float()).norm() > torch.finfo(one.dtype).eps ** 0.5 * one.float().norm()
        for one, other in zip(first, second, strict=True)
    )
