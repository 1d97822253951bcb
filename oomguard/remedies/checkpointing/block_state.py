"""Save the Python state that a block's forward pass begins with, so that it can be recomputed from there.

A block may append to a list, fill a key-value cache, count its calls or draw from `random`. Its second
run must see what the first saw, and leave no trace.
"""

from __future__ import annotations

import functools
import inspect
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from oomguard.introspection.devices import accelerators_of
from oomguard.introspection.generators import Handle, device_generator, python_generators
from oomguard.introspection.objects import TORCHS_ATTRIBUTES, global_names, within_reach_of
from oomguard.remedies.checkpointing.blocks import Block
from oomguard.rollback.objects import Limits, Place, Saved, SavedLength, Saver, StandIn, resolved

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


class BlockState(Saver):
    """The contents of every container that the arguments and the modules reach, and of random generators."""

    def __init__(self, arguments: tuple[Any, ...], block: Block) -> None:
        super().__init__(_LIMITS)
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
            kind: type = type(module)
            for namespace, name in _shared_containers(kind):
                self.save(namespace.get(name), _UNNAMED)
            if module is not root or root_hooks_run:
                for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
                    self._save_hook(hook)

    def _save_hook(self, hook: object) -> None:
        for value in within_reach_of(hook):  # Such as a list of features to distil.
            if _is_data(value) or isinstance(value, nn.Module) or value is hook:
                self.save_attributes(value, _UNNAMED, _BOOKKEEPING)
            self.save(value, _UNNAMED)


def _restore(containers: list[Saved], generators: list[tuple[Handle, Any]]) -> None:
    for saved in containers:
        saved.write_back(saved.changes())
    for handle, state in generators:
        handle.set(state)


@functools.lru_cache(maxsize=1024)
def _shared_containers(kind: type) -> list[tuple[Any, str]]:
    """The containers that a module class holds or its methods name, such as a list of auxiliary losses.

    They are given by namespace and name, since a user may start a new list for each step.
    """
    names: list[tuple[Any, str]] = []
    for base in kind.__mro__:
        if not base.__module__.startswith(("torch.", "builtins")):
            for name, member in vars(base).items():
                if not name.startswith("__"):
                    names += [(vars(base), name), *global_names(member)]
    return [(space, name) for space, name in names if isinstance(space[name], dict | list | deque)]


def _is_data(value: object) -> bool:
    """Whether it is neither code, a module nor a tensor. `callable` would not do: PyG's `Data` is."""
    return not (inspect.isroutine(value) or isinstance(value, type | ModuleType | nn.Module | Tensor))
