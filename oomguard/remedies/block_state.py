"""The Python state that a block's forward pass began with, so that it can be run again from there.

A block may append to a list, fill a key-value cache, count its calls or draw from `random`. Its second
run must see what the first saw, and leave no trace.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import nn

from oomguard.introspection.devices import accelerators_of
from oomguard.introspection.generators import Handle, device_generator, handle_of, python_generators
from oomguard.introspection.modules import TORCHS_ATTRIBUTES
from oomguard.introspection.slots import Slots, slot_names
from oomguard.introspection.sources import global_names, within_reach_of
from oomguard.remedies.blocks import Block

DEEPEST = 8  # An encoder-decoder's key-value cache is 6 deep.
LONGEST = 4096  # Anything longer is a table, and is taken to be constant.
_PLAIN = frozenset({type(None), bool, int, float, str})
# Most of a module's attributes, which no step changes. It may add forward hooks for one pass.
_BOOKKEEPING = frozenset(
    name for name in TORCHS_ATTRIBUTES if not name.startswith(("_parameters", "_buffers", "_forward_"))
)

_Container = MutableMapping[Any, Any] | list[Any] | deque[Any] | set[Any]
_Contents = dict[Any, Any] | list[Any]


class _Slot(int):
    """Stands for a tensor, so that the recorded state keeps no activation alive."""


class BlockState:
    """The contents of every container that the arguments and the modules reach, and of random generators."""

    def __init__(self, arguments: tuple[Any, ...], block: Block) -> None:
        self._tensors: list[torch.Tensor] = []
        self._seen: dict[int, Any] = {}
        self._containers: list[tuple[_Container, _Contents]] = []
        # Random generators, and frozen weights. `checkpoint` keeps torch's generators only for the host
        # and for the devices of the inputs, which Accelerate moves to the block's device inside `forward`.
        self._settings = [(handle, handle.get()) for handle in python_generators().values()]
        for handle in map(device_generator, accelerators_of(block.parameters)):
            self._settings.append((handle, handle.get()))
            # cuDNN's recurrent layers keep a dropout state, which they seed anew whenever the generator is
            # set. Set here too, it gives both runs the same masks.
            handle.set(handle.get())
        self._arguments = self._record(arguments, 0, into_objects=True)
        self.first_owned = len(self._tensors)  # From here on, the tensors are the modules' own.
        for module in block.modules():
            self._record_module(module, root_hooks_run=block.span is not None)

    def take_tensors(self) -> list[torch.Tensor]:
        """Hand over the tensors that were found, other than parameters. `restored` wants them back."""
        tensors, self._tensors, self._seen = self._tensors, [], {}
        return tensors

    @contextmanager
    def restored(self, tensors: list[torch.Tensor]) -> Iterator[Any]:
        """Go back to the recorded state, yield the arguments, and return to the present."""
        contents_now = [(container, _contents(container)) for container, _ in self._containers]
        states_now = [(handle, handle.get()) for handle, _ in self._settings]
        try:
            for container, contents in self._containers:
                _fill(container, _mapped(contents, lambda item: _with_tensors(item, tensors)))
            for handle, state in self._settings:
                handle.set(state)
            yield _with_tensors(self._arguments, tensors)
        finally:
            for container, contents in contents_now:
                _fill(container, contents)
            for handle, state in states_now:
                handle.set(state)

    def _record_module(self, root: nn.Module, root_hooks_run: bool) -> None:
        for module in root.modules():
            self._record_attributes(module)
            for weight in module.parameters(recurse=False):  # A GAN's step may freeze them for one pass.
                self._settings.append((Handle.on(weight, "requires_grad"), weight.requires_grad))
            kind: type = type(module)
            for namespace, name in _shared_containers(kind):
                self._record(namespace.get(name), 1, into_objects=False)
            if module is not root or root_hooks_run:
                for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
                    self._record_hook(hook)

    def _record_hook(self, hook: object) -> None:
        for value in within_reach_of(hook):  # Such as a list of features to distil.
            self._record(value, 1, into_objects=False)
            if _is_object(value) or isinstance(value, nn.Module) or value is hook:
                self._record_attributes(value)

    def _record_attributes(self, owner: object) -> None:
        attributes = getattr(owner, "__dict__", None)
        if not isinstance(attributes, dict) or id(attributes) in self._seen:
            return
        self._seen[id(attributes)] = attributes
        contents = attributes.copy()
        for name in [name for name in attributes if name not in _BOOKKEEPING]:
            contents[name] = self._record(contents[name], 1, into_objects=False)
        self._containers.append((attributes, contents))

    def _record(self, value: Any, depth: int, into_objects: bool) -> Any:
        """Returns `value` with slots for its tensors. A module's other objects may be the whole trainer."""
        if type(value) in _PLAIN or depth > DEEPEST or isinstance(value, nn.Parameter):
            return value
        if isinstance(value, tuple):
            return _like(value, (self._record(item, depth + 1, into_objects) for item in value))
        if id(value) not in self._seen:
            is_tensor = isinstance(value, torch.Tensor)
            self._seen[id(value)] = _Slot(len(self._tensors)) if is_tensor else value
            self._record_new(value, depth, into_objects)
        return self._seen[id(value)]

    def _record_new(self, value: Any, depth: int, into_objects: bool) -> None:
        if isinstance(value, torch.Tensor):
            self._tensors.append(value)
        elif handle := handle_of(value):
            self._settings.append((handle, handle.get()))
        elif isinstance(value, dict | list | deque | set | Slots):
            if len(value) <= LONGEST:
                contents = _mapped(value, lambda item: self._record(item, depth + 1, into_objects))
                self._containers.append((value, contents))
        elif into_objects and _is_object(value):
            self._record(getattr(value, "__dict__", None), depth, into_objects)
            if slot_names(type(value)):
                self._record(Slots(value), depth, into_objects)


@functools.lru_cache(maxsize=1024)
def _shared_containers(kind: type) -> list[tuple[Any, str]]:
    """Those that a module class holds or its methods name, such as a registry of auxiliary losses.

    By namespace and name, since a user may start a new list for each step.
    """
    names: list[tuple[Any, str]] = []
    for base in kind.__mro__:
        if not base.__module__.startswith(("torch.", "builtins")):
            for name, member in vars(base).items():
                if not name.startswith("__"):
                    names += [(vars(base), name), *global_names(member)]
    return [(space, name) for space, name in names if isinstance(space[name], dict | list | deque)]


def _is_object(value: object) -> bool:
    """Whether it is data, and not code. Being callable does not tell: a graph `Data` is."""
    return not (inspect.isroutine(value) or isinstance(value, type | ModuleType | nn.Module | torch.Tensor))


def _like(original: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of the same type. Other subclasses than named tuples cannot be rebuilt, so they stay."""
    items = tuple(items)
    if all(map(operator.is_, items, original)):
        return original
    if hasattr(original, "_fields"):
        return tuple.__new__(type(original), items)
    return items if type(original) is tuple else original


def _with_tensors(value: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(value, _Slot):
        return tensors[value]
    if isinstance(value, tuple):
        return _like(value, (_with_tensors(item, tensors) for item in value))
    return value


def _mapped(container: _Container, change: Callable[[Any], Any]) -> _Contents:
    if isinstance(container, MutableMapping):
        return {key: change(item) for key, item in container.items()}
    return [*map(change, container)]


def _contents(container: _Container) -> _Contents:
    """Never by indexing, which a subclass may have given another meaning."""
    return dict(container.items()) if isinstance(container, MutableMapping) else list(container)


def _fill(container: _Container, contents: _Contents) -> None:
    """Writes only what differs: the container may be a library's, or one that another thread reads."""
    now = _contents(container)
    if isinstance(container, MutableMapping) and isinstance(now, dict):
        for key in now.keys() - contents:
            del container[key]
        for key in contents:  # Transformers' outputs refuse `update`.
            if key not in now or now[key] is not contents[key]:
                container[key] = contents[key]
    elif len(now) != len(contents) or not all(map(operator.is_, now, contents)):
        sequence: Any = container
        sequence.clear()
        (sequence.update if isinstance(container, set) else sequence.extend)(contents)
