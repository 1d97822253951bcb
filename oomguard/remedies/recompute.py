"""One checkpointed call of a block: run it now, and run it again, the same way, in the backward pass."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from oomguard.batches import tensors
from oomguard.model_index import accelerators_of
from oomguard.objects import TORCHS_ATTRIBUTES, is_array
from oomguard.operators import current_listener
from oomguard.remedies.base import RemedyFailed
from oomguard.remedies.blocks import Block
from oomguard.snapshot.containers import Limits, Place, Saved, SavedLength, StandIn, as_it_is, resolved
from oomguard.snapshot.rng import Handle, device_generator, python_generators
from oomguard.snapshot.tensors import SMALL_BYTES
from oomguard.snapshot.variables import CALLABLES, CodeSaver
from oomguard.tensors import is_expanded, is_plain, sampled, version, version_counter, without_subclass

# Save the Python state that a block's forward pass begins with, so that it can be recomputed from there.
#
# A block may append to a list, fill a key-value cache, count its calls or draw from `random`. Its second
# run must see what the first saw, and leave no trace.

# An encoder-decoder's key-value cache is 6 deep. Anything longer is a table, and is taken to be constant.
_LIMITS = Limits(depth=8, length=4096, opened_length=4096, values=100_000)
# The attributes of `nn.Module` that no step changes. Forward hooks may be added for one pass.
_BOOKKEEPING = frozenset(
    name for name in TORCHS_ATTRIBUTES if not name.startswith(("_parameters", "_buffers", "_forward_"))
)
_UNNAMED = Place(None, "")


class _Slot(StandIn):
    """Stands in for a tensor by its position in a list, which is emptied to keep no activation alive."""

    def __init__(self, tensors: list[Tensor], tensor: Tensor) -> None:
        self._tensors, self._index = tensors, len(tensors)
        tensors.append(tensor)

    def resolve(self) -> Tensor:
        return self._tensors[self._index]


class BlockState(CodeSaver):
    """The contents of every container that the arguments and the modules reach, and of random generators."""

    def __init__(self, arguments: tuple[Any, ...], block: Block) -> None:
        super().__init__(_LIMITS, block.globals)
        self._tensors: list[Tensor] = []
        # `checkpoint` keeps torch's generators only for the host and for the devices of the inputs, which
        # Accelerate moves to the block's device inside `forward`.
        self.generators += [(handle, handle.get()) for handle in python_generators().values()]
        for handle in map(device_generator, accelerators_of(block.parameters)):
            self.generators.append((handle, handle.get()))
            # cuDNN's recurrent layers keep a dropout state, which they seed anew whenever the generator is
            # set. Set here too, it gives both runs the same masks.
            handle.set(handle.get())
        self._is_in_arguments = True
        self._arguments = self.save(arguments, _UNNAMED, depth=0)
        self._is_in_arguments = False
        self.first_owned = len(self._tensors)  # From here on, the tensors are the modules' own.
        for module in block.modules():
            self._save_module(module, root_hooks_run=block.span is not None)
        self.save_globals()
        self.containers = [saved for saved in self.containers if not isinstance(saved, SavedLength)]

    def take_tensors(self) -> list[Tensor]:
        """Remove and return the tensors that were found, except parameters. `restored` needs them back."""
        tensors = self._tensors.copy()
        self._tensors.clear()
        self.seen.clear()
        return tensors

    @contextmanager
    def restored(self, tensors: list[Tensor]) -> Iterator[Any]:
        """Restore the saved state and yield the arguments. Afterwards, restore the present state."""
        present = [saved.saved_again() for saved in self.containers]
        states_now = [(handle, handle.get()) for handle, _ in self.generators]
        self._tensors[:] = tensors
        try:
            _restore(self.containers, self.generators)
            yield resolved(self._arguments)
        finally:
            self._tensors.clear()
            _restore(present, states_now)

    def _keep_array(self, array: Any, place: Place) -> Any:
        return _Slot(self._tensors, array) if isinstance(array, Tensor) else array

    def _enters(self, thing: object) -> bool:
        """In a module it enters only helpers, since another object may be the whole trainer."""
        return _is_data(thing) if self._is_in_arguments else super()._enters(thing)

    def _save_module(self, root: nn.Module, root_hooks_run: bool) -> None:
        for module in root.modules():
            self.save_attributes(module, _UNNAMED, _BOOKKEEPING)
            for parameter in module.parameters(recurse=False):  # A GAN's step may freeze them for one pass.
                if parameter.is_leaf:  # Under `functional_call` it may be any tensor.
                    self.generators.append((Handle.on(parameter, "requires_grad"), parameter.requires_grad))
            self._found.add_package(type(module).__module__)  # Its layers may share a list of losses.
            self._found.add_class(type(module))
            if module is not root or root_hooks_run:
                for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
                    self.save_callable(hook)  # It may fill a list of features to distil.

    def _save_new(self, value: Any, place: Place, depth: int) -> Any:
        is_variable = not self._is_in_arguments and (place.holder is None or place.holder.view is as_it_is)
        if isinstance(value, CALLABLES):
            self.save_callable(value, depth)
        elif is_variable and isinstance(value, nn.Module):
            self._save_owner(value, depth)
        elif not (is_variable and is_array(value) and value.nbytes > SMALL_BYTES):  # It may be a dataset.
            return super()._save_new(value, place, depth)
        return value

    def _save_owner(self, owner: Any, depth: int) -> None:
        if depth and not isinstance(owner, nn.Module):
            self.save(owner, _UNNAMED, depth + 1)
        else:
            self.save_attributes(owner, _UNNAMED, _BOOKKEEPING)


def _restore(containers: list[Saved], generators: list[tuple[Handle, Any]]) -> None:
    for saved in containers:
        saved.write_back(saved.changes())
    for handle, state in generators:
        handle.set(state)


def _is_data(value: object) -> bool:
    """Whether it is neither code, a module nor a tensor. `callable` would not do: PyG's `Data` is."""
    return not (inspect.isroutine(value) or isinstance(value, type | ModuleType | nn.Module | Tensor))


_SMALL_ELEMENTS = 2**16
_SAMPLED_VALUES = 1024
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# The hook for saved tensors that is in force directly inside the innermost `BlockCall`.
_own_hook: ContextVar[object] = ContextVar("own_hook", default=None)


class CannotCheckpoint(RemedyFailed):
    """A block cannot be run a second time with the same result."""

    def __init__(self, reason: str, *, torn: bool = False) -> None:
        way_out = 'Name other blocks with `blocks=`, or take "checkpointing" out of `remedies`.'
        super().__init__("checkpointing", reason, way_out, torn=torn)


class _Stale(Tensor):
    """Replaces an overwritten input, and raises if it is used. Another layer's cache, say, never is."""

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
    """One call of torch's non-reentrant `checkpoint`, which also undoes side effects and checks the rerun."""

    def __init__(
        self, block: Block, forward: Callable[..., Any], refuse: Callable[[str, bool], NoReturn] | None = None
    ) -> None:
        """`refuse` raises another error than `CannotCheckpoint`, given the reason and whether it is torn."""
        self._block, self._forward, self._on_refusal = block, forward, refuse
        self._state: BlockState | None = None
        self._first_run: Callable[[], Any] | None = None
        self._needs_grad: list[bool] = []
        self._subclasses: dict[int, tuple[type[Tensor], dict[str, Any]]] = {}  # With their attributes.
        self._overwritten: dict[int, Tensor] = {}
        self._versions: dict[int, tuple[Tensor, int]] = {}
        self._sample: list[Tensor] | None = None
        self._errors: list[Exception] = []
        self._first_collective = current_listener().position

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
        if current_listener().position != self._first_collective and _is_in_models_own_checkpoint():
            # That one's recomputation could stop at this block, and leave out what the other ranks send.
            self._refuse("it has a collective, and the model's own checkpointing surrounds it")
        return output

    def release(self) -> None:
        """Drop the saved state. An output stored in an argument makes a cycle that `gc` cannot see."""
        self._state, self._overwritten, self._versions = None, {}, {}

    def _either_run(self, *inputs: Tensor) -> Any:
        first_run, self._first_run = self._first_run, None
        token = _own_hook.set(_saving_hook())
        try:
            return self._run_again(inputs) if first_run is None else first_run()
        except Exception as error:
            if first_run is None:
                raise
            # Raised once `checkpoint` has returned, since in torch 2.11 an error leaves its hooks on.
            self._errors.append(error)
            return None
        finally:
            _own_hook.reset(token)

    def _watch(self, tensors: list[Tensor], first_owned: int, args: Any, kwargs: Any) -> Any:
        """Run the block, and keep the earlier value of each tensor that it overwrites."""
        block = self._block
        statistics = {index for index in range(first_owned, len(tensors)) if _is_statistic(tensors[index])}
        at_risk = statistics if block.writes is False else range(len(tensors))
        writable = (i for i in at_risk if not (is_plain(tensors[i]) and is_expanded(tensors[i])))
        copies = {index: tensors[index].detach().clone() for index in writable}
        versions = {index: version(tensor) for index, tensor in enumerate(tensors) if index not in statistics}
        output = self._forward(*args, **kwargs)
        written = {i for i, before in versions.items() if _was_written(tensors[i], before, copies.get(i))}
        if written - copies.keys():
            self._refuse("it changes its inputs in place in some calls and not in others")
        block.writes = bool(block.writes or written)
        self._overwritten = {index: copies[index] for index in (written | statistics) & copies.keys()}
        self._versions = {i: (version_counter(tensors[i]), versions[i]) for i in versions.keys() - written}
        self._sample = None if block.verified else _sample(output)
        return output

    def _run_again(self, inputs: tuple[Tensor, ...]) -> None:
        if self._state is None:
            self._refuse("its backward pass came after the guarded step that ran its forward pass")
        with (
            self._state.restored([*map(self._as_it_was, range(len(inputs)), inputs)]) as (args, kwargs),
            current_listener().recomputing(self._first_collective),
        ):
            if self._sample is None:
                self._forward(*args, **dict(kwargs))
            else:
                self._verify(self._sample, args, dict(kwargs))

    def _verify(self, expected: list[Tensor], args: Any, kwargs: Any) -> None:
        """A block's first recomputation runs to its end, and is checked for what `BlockState` cannot see."""
        sums = _parameter_sums(self._block)
        output = self._forward(*args, **kwargs)
        if not all(map(torch.equal, sums, _parameter_sums(self._block))):
            self._refuse("its forward pass updates its weights, and has now done so twice", torn=True)
        found = _sample(output)
        if len(found) != len(expected) or any(map(_differs, expected, found)):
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
        if self._on_refusal is not None:
            self._on_refusal(reason, torn)
        raise CannotCheckpoint(f"the block {self._block.name} cannot be checkpointed: {reason}", torn=torn)


def _saving_hook() -> object:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None else hooks[0]


def _is_in_models_own_checkpoint() -> bool:
    hook = _saving_hook()
    return hook is not _own_hook.get() and getattr(hook, "__module__", None) == checkpoint.__module__


def _is_statistic(buffer: Tensor) -> bool:
    """Whether a buffer is always copied, since BatchNorm's kernels write without raising the version."""
    return buffer.numel() <= _SMALL_ELEMENTS or (buffer.dim() == 1 and buffer.dtype in _FLOATS)


def _was_written(tensor: Tensor, version_before: int, copy: Tensor | None) -> bool:
    """A write through `.data` shows only in a comparison with `copy`."""
    has_new_version = version(tensor) != version_before
    return has_new_version or (copy is not None and is_plain(tensor) and not torch.equal(tensor, copy))


def _parameter_sums(block: Block) -> list[Tensor]:
    return [parameter.detach().sum().nan_to_num() for parameter in block.parameters() if _is_float(parameter)]


def _sample(output: Any) -> list[Tensor]:
    """A few values from all over each tensor of a block's output."""
    found = filter(_is_float, map(without_subclass, tensors(output)))
    return [sampled(tensor, _SAMPLED_VALUES, any_layout=True).clone() for tensor in found]


def _differs(one: Tensor, other: Tensor) -> bool:
    # Some GPU kernels sum in any order, and a float32 output may have been computed in TF32 or bf16.
    allowed = (1e-6 if one.dtype == torch.float64 else 2e-2) * one.float().norm()
    return one.shape != other.shape or bool((one.float() - other.float()).norm() > allowed)


def _is_float(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.dtype in _FLOATS
