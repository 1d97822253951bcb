"""Save the Python state that a block's forward pass begins with, so that it can be recomputed from there.

A block may append to a list, fill a key-value cache, count its calls or draw from `random`. Its second
run must see what the first saw, and leave no trace.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from oomguard.introspection.devices import accelerators_of
from oomguard.introspection.generators import Handle, device_generator, python_generators
from oomguard.introspection.objects import TORCHS_ATTRIBUTES, is_array
from oomguard.remedies.checkpointing.blocks import Block
from oomguard.snapshot.containers import Limits, Place, Saved, SavedLength, StandIn, as_it_is, resolved
from oomguard.snapshot.tensors import SMALL_BYTES
from oomguard.snapshot.variables import CALLABLES, CodeSaver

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
