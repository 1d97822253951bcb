"""A checkpointed block runs now, and runs again in the same way in the backward pass.

`torch.utils.checkpoint` restores only torch's RNG states. But a block may also append to a list, fill a
key-value cache, update its buffers or draw from `random`. Here its second run sees what the first saw, and
leaves no trace.

A block is refused if its first recomputation gives another output or runs other operators (as under
`sdpa_kernel`), if the step uses `torch.func`, if an input is changed in place afterwards (`x += block(x)`),
or if the backward pass comes in a later guarded step.
"""

from __future__ import annotations

import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError, checkpoint

from oomguard.batches import tensors
from oomguard.model_index import accelerators_of
from oomguard.objects import TORCHS_ATTRIBUTES, is_array
from oomguard.operators import current_listener
from oomguard.remedies.base import RemedyFailed
from oomguard.snapshot.containers import Limits, Place, Saved, SavedLength, StandIn, as_it_is, resolved
from oomguard.snapshot.rng import Handle, device_generator, python_generators
from oomguard.snapshot.tensors import SMALL_BYTES
from oomguard.snapshot.variables import CALLABLES, CodeSaver, Globals
from oomguard.split.differences import HALF, distance
from oomguard.tensors import (
    Placeholder,
    is_dense,
    is_expanded,
    is_plain,
    lazy_tensors_of,
    sampled,
    without_subclass,
)
from oomguard.writes import checksum, version, version_counter

Forward = Callable[..., Any]

_SMALL_ELEMENTS = 2**16
_SAMPLED_VALUES = 1024
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# An encoder-decoder's key-value cache is 6 deep. Anything longer is a table, and is taken to be constant.
_LIMITS = Limits(depth=8, length=4096, opened_length=4096, values=100_000)
# The attributes of `nn.Module` that no step changes. Forward hooks may be added for one pass.
_BOOKKEEPING = frozenset(
    name for name in TORCHS_ATTRIBUTES if not name.startswith(("_parameters", "_buffers", "_forward_"))
)
_UNNAMED = Place(None, "")
# The hook for saved tensors that is in force directly inside the innermost `_BlockCall`.
_own_hook: ContextVar[object] = ContextVar("own_hook", default=None)


class CannotCheckpoint(RemedyFailed):
    """A block cannot be run a second time with the same result."""

    def __init__(self, reason: str, *, partly_updated: bool = False) -> None:
        way_out = 'Name other blocks with `blocks=`, or take "checkpointing" out of `remedies`.'
        super().__init__("checkpointing", reason, way_out, partly_updated=partly_updated)


@dataclass(eq=False)
class Block:
    """A block is checkpointed as one. It is a module, or a `span` of a `Sequential`'s layers."""

    path: str
    module: nn.Module
    span: tuple[int, int] | None = None
    tier: int = 0  # 0 for the innermost blocks. Higher tiers enclose others, and are checkpointed later.
    layers: Sequence[nn.Module] = ()  # The layers in the span.
    writes: bool | None = None  # Whether it changes its inputs in place. None until it has run.
    verified: bool = False  # A recomputation has been seen to give the forward pass's output.
    globals: Globals = field(default_factory=Globals)  # Those that its code names.

    @property
    def name(self) -> str:
        return f"{self.path or 'model'}{'[{}:{}]'.format(*self.span) if self.span else ''}"

    def modules(self) -> list[nn.Module]:
        return list(self.layers) or [self.module]

    def parameters(self) -> Iterator[nn.Parameter]:
        return itertools.chain.from_iterable(module.parameters() for module in self.modules())

    def has_lazy_layers(self) -> bool:
        """Whether its next call makes parameters, which a recomputation must not do again."""
        return any(map(lazy_tensors_of, self._lazy_layers))

    @cached_property
    def _lazy_layers(self) -> list[nn.Module]:
        return [one for root in self.modules() for one in root.modules() if lazy_tensors_of(one)]

    def refuse(self, because: str, partly_updated: bool = False) -> NoReturn:
        raise CannotCheckpoint(
            f"the block {self.name} cannot be checkpointed: {because}", partly_updated=partly_updated
        )


class BlockCalls(ExitStack):
    """This runs the checkpointed calls of one attempt, and on exit drops what they have saved.

    It is an `ExitStack`, so it can also hold the patches and hooks that last as long.
    """

    def __init__(self) -> None:
        super().__init__()
        self.blocks: set[Block] = set()  # Those that have been checkpointed.
        self._alive = weakref.WeakSet[_BlockCall]()
        self.callback(self._release)

    def run(self, block: Block, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or block.has_lazy_layers():
            return forward(*args, **kwargs)
        self.blocks.add(block)
        self._alive.add(call := _BlockCall(block, forward))
        return call.run(args, kwargs)

    def _release(self) -> None:
        for call in list(self._alive):
            call.release()


def why_recomputation_failed(error: RuntimeError) -> str | None:
    """Explain an error that torch raises only because something is checkpointed. None for any other."""
    if isinstance(error, CheckpointError):
        return "a checkpointed block ran differently the second time"
    if "saved tensor hooks" in str(error):
        return "the step uses torch.func, which cannot be checkpointed"
    return None


def is_in_custom_function() -> bool:
    """The `forward` of an `autograd.Function` runs with forward-mode gradients off, unlike `no_grad`."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_recomputed_later() -> bool:
    """Tell whether this code may be under a checkpoint, and so must run as it will without a remedy."""
    return is_in_custom_function() or _is_checkpoints(_saving_hook())


def _saving_hook() -> object:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None else hooks[0]


def _is_checkpoints(hook: object) -> bool:
    return getattr(hook, "__module__", None) == checkpoint.__module__


class UnavailableTensor(Placeholder):
    """This takes the place of a tensor that the step will probably not use, and raises if it does."""

    _refuse: Callable[[], NoReturn]

    @classmethod
    def like(cls, tensor: Tensor, shape: Sequence[int], refuse: Callable[[], NoReturn]) -> Tensor:
        unavailable = cls.shaped(shape, tensor.dtype, tensor.device)
        unavailable._refuse = refuse
        with torch._C.DisableTorchFunctionSubclass():
            return unavailable.requires_grad_(tensor.requires_grad)

    def on_use(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> NoReturn:
        self._refuse()


class _BlockCall:
    """This is one call of torch's non-reentrant `checkpoint`, with all that its second run needs."""

    def __init__(self, block: Block, forward: Forward) -> None:
        self._block, self._forward = block, forward
        self._state: _BlockState | None = None
        self._first_run: Callable[[], Any] | None = None
        self._needs_grad: list[bool] = []
        self._subclasses: dict[int, tuple[type[Tensor], dict[str, Any]]] = {}  # With their attributes.
        self._overwritten: dict[int, Tensor] = {}
        self._versions: dict[int, tuple[Tensor, int]] = {}
        self._sample: list[Tensor] | None = None
        self._errors: list[Exception] = []
        self._first_collective = current_listener().position

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._state = state = _BlockState((args, tuple(kwargs.items())), self._block)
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
        is_in_models_own = _is_checkpoints(hook := _saving_hook()) and hook is not _own_hook.get()
        if is_in_models_own and current_listener().position != self._first_collective:
            # That one's recomputation could stop at this block, and leave out what the other ranks send.
            self._block.refuse("it has a collective, and the model's own checkpointing surrounds it")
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
            self._block.refuse("it changes its inputs in place in some calls and not in others")
        block.writes = bool(block.writes or written)
        self._overwritten = {index: copies[index] for index in (written | statistics) & copies.keys()}
        self._versions = {i: (version_counter(tensors[i]), versions[i]) for i in versions.keys() - written}
        self._sample = None if block.verified else _sample(output)
        return output

    def _run_again(self, inputs: tuple[Tensor, ...]) -> None:
        if self._state is None:
            self._block.refuse("its backward pass came after the guarded step that ran its forward pass")
        with (
            self._state.restored([*map(self._as_it_was, range(len(inputs)), inputs)]) as (args, kwargs),
            current_listener().recomputing(self._first_collective),
        ):
            if self._sample is None:
                self._forward(*args, **dict(kwargs))
            else:
                self._verify(self._sample, args, dict(kwargs))

    def _verify(self, expected: list[Tensor], args: Any, kwargs: Any) -> None:
        """A block's first recomputation runs to its end, and is checked for what `_BlockState` cannot see."""
        weights = list(filter(_is_float, self._block.parameters()))
        before = list(map(checksum, weights))
        output = self._forward(*args, **kwargs)
        if not all(map(torch.equal, before, map(checksum, weights))):
            self._block.refuse(
                "its forward pass updates its weights, and has now done so twice", partly_updated=True
            )
        found = _sample(output)
        if len(found) != len(expected) or any(map(_differs, expected, found)):
            self._block.refuse(
                "it gave another output when run again, so it depends on state outside the model"
            )
        self._block.verified = True

    def _as_it_was(self, index: int, tensor: Tensor) -> Tensor:
        if index in self._versions and version(self._versions[index][0]) != self._versions[index][1]:
            # It may never be used, as with another layer's entry in a key-value cache.
            refuse = partial(self._block.refuse, "one of its inputs was changed in place after it ran")
            return UnavailableTensor.like(tensor, tensor.shape if is_dense(tensor) else (), refuse)
        tensor = self._overwritten.get(index, tensor).detach().requires_grad_(self._needs_grad[index])
        tensor = tensor.clone() if index in self._overwritten else tensor
        if index in self._subclasses:
            kind, attributes = self._subclasses[index]
            tensor = tensor.as_subclass(kind)
            vars(tensor).update(attributes)
        return tensor


def _is_statistic(buffer: Tensor) -> bool:
    """Such a buffer is always copied, since BatchNorm's kernels write without raising the version."""
    return buffer.numel() <= _SMALL_ELEMENTS or (buffer.dim() == 1 and buffer.dtype in _FLOATS)


def _was_written(tensor: Tensor, version_before: int, copy: Tensor | None) -> bool:
    """A write through `.data` shows only in a comparison with `copy`."""
    has_new_version = version(tensor) != version_before
    return has_new_version or (copy is not None and is_plain(tensor) and not torch.equal(tensor, copy))


def _sample(output: Any) -> list[Tensor]:
    """Copy a few values from all over each tensor of a block's output, without waiting for the device."""
    found = filter(_is_float, map(without_subclass, tensors(output)))
    return [sampled(tensor, _SAMPLED_VALUES, any_layout=True).clone() for tensor in found]


def _differs(one: Tensor, other: Tensor) -> bool:
    # Some GPU kernels sum in any order, and an output may have been computed in a lower precision.
    allowed = 1e-6 if one.dtype == torch.float64 else HALF.loss
    return one.shape != other.shape or distance(one.tolist(), other.tolist()) > allowed


def _is_float(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.dtype in _FLOATS


class _Slot(StandIn):
    """This stands in for a tensor by its position in a list, which is emptied to free activations."""

    def __init__(self, tensors: list[Tensor], tensor: Tensor) -> None:
        self._tensors, self._index = tensors, len(tensors)
        tensors.append(tensor)

    def resolve(self) -> Tensor:
        return self._tensors[self._index]


class _BlockState(CodeSaver):
    """This saves every container and generator that a block's arguments and modules reach.

    Unlike a `Snapshot`, it holds no tensor, and can be restored and then left again.
    """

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
            self._found.add_classes([type(module)])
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
    """Tell whether it is neither code, a module nor a tensor. PyG's `Data` is `callable`."""
    return not (inspect.isroutine(value) or isinstance(value, type | ModuleType | nn.Module | Tensor))
